"""Values with alternatives in them, and the order in which those are tried."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any


@dataclass(frozen=True, eq=False)
class OneOf:
    """A place in a JSON value or in a text that can hold any of these values, the best first."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Joined:
    """A text in pieces. A piece that is no string is written as JSON."""

    pieces: tuple[Any, ...]


def one_of(values: Iterable[Any]) -> Any:
    distinct = tuple({repr(value): value for value in values}.values())  # 1 is not True
    return distinct[0] if len(distinct) == 1 else OneOf(distinct)


def joined(separator: str, pieces: Iterable[Any]) -> Joined:
    return Joined(tuple(chain.from_iterable((separator, piece) for piece in pieces))[1:])


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def texts_of(form: Any) -> Iterator[str]:
    """Each alternative is in one of the first texts. Later texts change one place at a time."""
    places = list(dict.fromkeys(_places_in(form)))
    most = max((len(place.values) for place in places), default=1)
    together = ({p: nth for p in places if nth < len(p.values)} for nth in range(most))
    alone = ({p: nth} for nth in range(1, most) for p in places if nth < len(p.values))
    return without_repeats(as_text(_chosen(form, picks)) for picks in chain(together, alone))


def first_text_of(form: Any) -> str:
    return as_text(_chosen(form, {}))


def in_turns(sources: Iterable[Iterable[str]]) -> Iterator[str]:
    """The best text of each source, then the second best of each, and so on."""
    rounds = zip_longest(*sources)
    return without_repeats(text for texts in rounds for text in texts if text)


def without_repeats(texts: Iterable[str]) -> Iterator[str]:
    seen = set()
    for text in texts:
        if text not in seen:
            seen.add(text)
            yield text


def _places_in(form: Any) -> Iterator[OneOf]:
    match form:
        case OneOf(values):
            yield form
            yield from _places_in(list(values))
        case Joined(pieces):
            yield from _places_in(list(pieces))
        case dict():
            yield from _places_in(list(form.values()))
        case list():
            for item in form:
                yield from _places_in(item)


def _chosen(form: Any, picks: Mapping[OneOf, int]) -> Any:
    match form:
        case OneOf(values):
            return _chosen(values[picks.get(form, 0)], picks)
        case Joined(pieces):
            return "".join(as_text(_chosen(piece, picks)) for piece in pieces)
        case dict():
            return {key: _chosen(value, picks) for key, value in form.items()}
        case list():
            return [_chosen(item, picks) for item in form]
    return form
