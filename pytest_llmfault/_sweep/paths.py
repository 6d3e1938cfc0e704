"""Decides whether a fault at a request could show anything that earlier runs have not.

One probe, a lasting server error, shows how the application handles a request's failure. Requests
from one line that fare alike under it share a *handling*. A fault that ends in an exception is
tried once for each handling. A fault whose damage travels on is tried again for each new caller,
and for each new line that the healthy run reaches after the request.
"""

import hashlib
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from math import inf
from traceback import walk_tb

from pytest_llmfault import _wire
from pytest_llmfault._model.events import Attempt, Frame
from pytest_llmfault._model.faults import ErrorStatus, Fault, NoResponse
from pytest_llmfault._sweep.ledger import Ledger
from pytest_llmfault._sweep.tracing import Line, Stretch
from pytest_llmfault._sweep.verdicts import Rerun

# A test's own assertion may end a run before a later call. So many tests get a chance to reach it.
_CHANCES = 3
_SWEPT = -1  # This stands among the lines, for a path that has none.


def route_of(attempt: Attempt, rerun: Rerun) -> Hashable:
    """Two requests of one test that have the same route need only one probe."""
    return _stack(attempt, rerun), _form(attempt), _turn(attempt)


class RequestPath:
    """The way of one healthy request through the application."""

    def __init__(
        self, number: int, control: Rerun, probed: int, probe: Rerun | None, ledger: Ledger
    ) -> None:
        """`probe` is the run in which request `probed`, which has the same route, failed."""
        self._number, self._ledger = number, ledger
        attempt = self._attempt = control.record.attempts[number - 1]
        outside, self._stack = _stack(attempt, control)
        self._test = control.stacks.own.name.partition("[")[0]
        self._later = _lines(control.trace.after(attempt))
        handler, sent = _handling_in(probe, probed) if probe else ([], [])
        self._handler = set(handler)
        site = max((i for i, f in enumerate(self._stack) if f.role == "application"), default=0)
        # A library between the application's lines may handle errors where no trace sees it.
        is_wrapped = any(frame.role != "application" for frame in self._stack[:site])
        is_wrapped |= any(frame.role == "retrier" for frame in outside)
        has_library = any(f.role in ("library", "retrier") for f in (*outside, *self._stack))
        is_unseen = probe is None or control.trace.has_gaps or probe.trace.has_gaps
        self._tells_errors_apart = (
            bool(handler) or has_library or is_unseen or not _sdk_raised(probe)
        )
        is_resent = any(not by_sdk for *_, by_sdk in sent[1:])
        self._handling = _digest(
            (attempt.site, outside, self._stack[0 if is_wrapped else site :], _form(attempt)),
            (sorted(handler), sent, is_resent and _turn(attempt), probe and bool(probe.raised)),
            is_unseen and (control.stacks.own.name, probed),
        )

    def groups(self, faults: Iterable[Fault]) -> list[list[Fault]]:
        """Without a handler of the application's, only the SDK tells one error from another."""
        groups: dict[Hashable, list[Fault]] = {}
        for fault in faults:
            name = fault.kind if self._tells_errors_apart else self._to_an_sdk(fault)
            groups.setdefault(name, []).append(fault)
        return list(groups.values())

    def claim(self, fault: Fault) -> bool:
        """Returns False if another worker has taken on the very same runs."""
        self._ledger.catch_up()
        # A test's own assertions may keep the fault from its later calls, and another's may not.
        test = len(set(self._later.values())) > 1 and self._test
        mark, claims = _digest(self._stack, list(self._later), test), f"claims {self._key(fault)}"
        is_free = mark not in self._ledger[claims]
        if is_free:
            self._ledger.add(claims, [mark])
        return is_free

    def is_new(self, fault: Fault) -> bool:
        self._ledger.catch_up()
        key, later = self._key(fault), [_SWEPT, *self._later]
        for name in key, f"{key} {_digest(self._stack)}":
            known = takewhile(self._ledger[f"leads {name}"].__contains__, later)
            if not self._ledger[f"ends {name}"].keys().isdisjoint(known):
                return False
        own, shared = self._ledger[self._travels(key)], self._ledger[self._travels(self._fate(key))]
        return any(max(own[line], shared[line]) < _CHANCES for line in later)

    def note(self, fault: Fault, rerun: Rerun | None, *, is_finding: bool) -> None:
        """Enters how far the fault got in `rerun`. One that was not judged leaves it untried.

        A baseline lists each caller and fault of a finding. So a finding stands for no other
        caller or fault, or the list would depend on which test came first.
        """
        if rerun is None:
            return
        key, (attempt, *others) = self._key(fault), rerun.record.attempts[self._number - 1 :]
        entry, ran = rerun.trace.reader_of(attempt), _lines(rerun.trace.after(attempt))
        is_whole = not _wire.needs_reply(attempt.request, fault)
        if entry and entry.error and rerun.raised:
            reached = ran.keys() - self._handler
            length = max((n for n, line in enumerate(self._later, 1) if line in reached), default=0)
            self.note_end(fault, length, for_all=_began_at(attempt, entry.error) and not is_finding)
            return
        if is_whole and rerun.passed and others and _is_mended_by(others[0], attempt):
            self.note_end(fault, 0, for_all=not is_finding)
            return
        if isinstance(fault.effect, ErrorStatus | NoResponse) and entry and entry.snapshot:
            kinds = [(leaf.path, type(leaf.value)) for leaf in entry.snapshot.leaves]
            classes = [leaf.value for leaf in entry.snapshot.leaves if isinstance(leaf.value, type)]
            handled = _handling_in(rerun, self._number)
            fate = _digest(self._handling, handled, kinds, classes, fault.times)
            self._ledger.add(f"fate {key}", [fate])
        entered = {stretch.entry for stretch in rerun.trace.after(attempt)}
        travels = self._travels(key if is_finding else self._fate(key))
        met = self._ledger[travels]
        marks = [
            line
            for line, name in {_SWEPT: None, **self._later}.items()
            for _ in range(_CHANCES - met[line] if name is None or name in entered else 1)
        ]
        self._ledger.add(travels, marks)

    def note_end(self, fault: Fault, lines: int, *, for_all: bool) -> None:
        """Enters that an exception or a retry ended the matter after so many of the usual lines."""
        name = self._key(fault) if for_all else f"{self._key(fault)} {_digest(self._stack)}"
        way = [_SWEPT, *self._later][: lines + 1]
        self._ledger.add(f"leads {name}", way)
        self._ledger.add(f"ends {name}", way[-1:])

    def _key(self, fault: Fault) -> str:
        damages_reply = _wire.needs_reply(self._attempt.request, fault)
        content = damages_reply and _content(self._attempt)
        return _digest(self._handling, fault.kind, fault.times, content)

    def _travels(self, key: str) -> str:
        return f"travels {key} {_digest(self._stack)}"

    def _fate(self, key: str) -> str:
        """Errors that one handler turns into the same result are one fault to the code beyond."""
        return str(min(self._ledger[f"fate {key}"], default=key))

    def _to_an_sdk(self, fault: Fault) -> Hashable:
        match fault.effect:
            case ErrorStatus():
                response = _wire.apply(self._attempt.request, fault, None, "")
                is_page = response.body.lstrip().startswith(b"<")
                return fault.resend, fault.retry_after, is_page, _is_resent(response.status or 0)
            case NoResponse(ending="refused" | "reset"):
                return NoResponse
            case NoResponse(ending=ending):
                return NoResponse, ending
        return fault.kind


def _handling_in(rerun: Rerun, number: int) -> tuple[list[int], list[tuple[object, ...]]]:
    """The lines that ran and the requests that were sent, from the fault to its call's end."""
    attempts = rerun.record.attempts[number - 1 :]
    entry = rerun.trace.sender_of(attempts[0])
    end = entry.end_order if entry else inf
    stretches = rerun.trace.after(attempts[0], end)
    lines = (_number(line) for each in stretches for line in each.lines if line[0])
    sent = [
        (a.site, a.model == attempts[0].model, a.provider, a.sdk_retry > 0)
        for a in attempts
        if a.start_order < end
    ]
    return list(dict.fromkeys(lines)), list(sent)


def _sdk_raised(probe: Rerun | None) -> bool:
    """Otherwise the application was handed the response itself, and may read its status."""
    paths = [probe.record.raised_through(error) for error in probe.raised] if probe else []
    return any(path[-1].role == "sdk" for path in paths if path)


def _is_resent(status: int) -> bool:
    return status == 429 or status >= 500


def _is_mended_by(retry: Attempt, failed: Attempt) -> bool:
    return retry.outcome == "ok" and (retry.site, retry.request) == (failed.site, failed.request)


def _began_at(attempt: Attempt, error: BaseException | None) -> bool:
    """Whether the function that sent the request raised, so that its callers saw no result."""
    seen, site = set(), attempt.site
    while site and error is not None and id(error) not in seen:
        seen.add(id(error))
        codes = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
        if any((code.co_filename, code.co_name) == (site.file, site.function) for code in codes):
            return True
        error = error.__cause__ or error.__context__
    return False


def _stack(attempt: Attempt, rerun: Rerun) -> tuple[Sequence[Frame], Sequence[Frame]]:
    """The libraries' lines between the test and the application, and those from there on."""
    entry, path = rerun.trace.sender_of(attempt), attempt.path
    name = entry and entry.code.co_name
    starts: Iterator[int] = (
        index
        for index, frame in enumerate(path)
        if (frame.role == "application" and frame.site.function == name)
        or frame.site == attempt.site
    )
    start = next(starts, 0)
    test = max(
        (i for i, frame in enumerate(path[:start]) if frame.role == "application"), default=-1
    )
    return path[test + 1 : start], path[start:]


def _form(attempt: Attempt) -> Hashable:
    limits = tuple(timeout is None for timeout in attempt.timeouts)
    return attempt.provider, attempt.api, attempt.stream, limits


def _turn(attempt: Attempt) -> Hashable:
    roles = [turn.role for turn in attempt.request.messages]
    return "assistant" in roles, "tool" in roles


def _content(attempt: Attempt) -> Hashable:
    """What decides how a fault damages this reply."""
    request, reply = attempt.request, attempt.reply
    held = reply and (min(len(reply.parts), 2), bool(reply.tool_calls), reply.opaque)
    return request.schema is None, bool(request.required_tools), held


def _lines(stretches: Iterable[Stretch]) -> dict[int, str]:
    """Numbers the lines in order, and gives each with the entry that led to it."""
    return {_number(line): each.entry for each in stretches for line in each.lines}


def _number(line: Line) -> int:
    return zlib.crc32(ascii(line).encode())


def _digest(*parts: object) -> str:
    """Unlike `hash`, this is the same in each of xdist's workers."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
