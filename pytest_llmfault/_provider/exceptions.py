"""Turns an exception into plain data, while its traceback is at hand."""

from traceback import walk_tb

from pytest_llmfault._model.code import Definition, Raised
from pytest_llmfault._model.snapshots import Original
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._safety.showing import message_of, name_of

_LONGEST_CHAIN = 20


def as_raised(error: BaseException, sources: Sources, *, with_causes: bool = True) -> Raised:
    """Of a long chain of causes, only the first link and the last are kept."""

    def related(other: BaseException | None) -> Raised | None:
        if other is None or not with_causes:
            return None
        return as_raised(other, sources, with_causes=False)

    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    origin_globals = frames[-1].f_globals if frames else {}
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    cause = related(error.__cause__)
    return Raised(
        name=name_of(type(error)),
        classes=_classes_of(error),
        message=message_of(error),
        identity=id(error),
        site=sources.raised_at(error),
        path=sources.raised_through(error),
        origin=Definition.of(frames[-1].f_code) if frames else None,
        origin_module=str(origin_globals.get("__name__", "")),
        origin_role=sources.owners.of_frame(frames[-1]).role if frames else None,
        cause=cause,
        context=cause if error.__context__ is error.__cause__ else related(error.__context__),
        deepest=related(_deepest_cause(error)),
        members=tuple(as_raised(member, sources, with_causes=with_causes) for member in members),
        original=Original(error),
    )


def _deepest_cause(error: BaseException) -> BaseException | None:
    """Follows the chain that a traceback would show, and the first member of a group."""
    deepest = None
    for _ in range(_LONGEST_CHAIN):
        if isinstance(error, BaseExceptionGroup):
            earlier: BaseException | None = error.exceptions[0]
        else:
            earlier = error.__cause__ if error.__suppress_context__ else error.__context__
        if earlier is None:
            break
        deepest = error = earlier
    return deepest


def as_kind_of_error(error: BaseException, *, with_context: bool = True) -> Raised:
    """Only the classes. This runs none of the application's code, and keeps none of its objects."""
    context = error.__context__ if with_context else None
    return Raised(
        name=name_of(type(error)),
        classes=_classes_of(error),
        message="",
        identity=id(error),
        context=None if context is None else as_kind_of_error(context, with_context=False),
    )


def _classes_of(error: BaseException) -> tuple[str, ...]:
    return tuple(f"{kind.__module__}.{kind.__qualname__}" for kind in type(error).__mro__)
