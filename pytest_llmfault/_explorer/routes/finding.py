"""Tries each route of a schema, and chooses the requests that are worth exploring."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.routes import advice
from pytest_llmfault._explorer.routes.trying import TriedRequest, Trier
from pytest_llmfault._provider.outside import reaches_no_host
from pytest_llmfault._subjects.inputs import PROMPT
from pytest_llmfault._subjects.web.application import WebApplication, WebTarget
from pytest_llmfault._subjects.web.describing import Description
from pytest_llmfault._subjects.web.openapi import Draft, drafts_of, schema_for
from pytest_llmfault._subjects.web.requests import RequestTemplate

__tracebackhide__ = True

_MOST_STORING_ROUTES = 3
_MOST_NAMED = 8
_NOT_ALLOWED = (401, 403)


class Route(NamedTuple):
    target: WebTarget
    is_new: bool = True  # False if each place where it asks a model is an earlier route's too.

    @property
    def name(self) -> str:
        assert self.target.request
        return self.target.request.route

    @property
    def requests(self) -> tuple[RequestTemplate, ...]:
        assert self.target.request
        return *self.target.earlier, self.target.request

    def describe(self, spelling: advice.Spelling) -> str:
        """A sentence that gives the request, so that the user can repeat or change it."""
        assert self.target.request
        parts = [self.name]
        if (body := self.target.request.body) is not None:
            parts.append(f"with {spelling.body(body)}")
        if self.target.earlier:
            parts.append(f"after {' and '.join(each.route for each in self.target.earlier)}")
        return f"{' '.join(parts)}."


class FoundRoutes(NamedTuple):
    routes: Sequence[Route]
    notes: Sequence[str] = ()  # on the routes that are left out
    are_made_up: bool = True  # False if the only request is as the user gave it.


@dataclass(frozen=True)
class _Candidate:
    """The request that has come furthest on one route."""

    draft: Draft
    tried: TriedRequest
    sent_texts: tuple[int, ...]  # the numbers of its free texts that have reached a model

    @classmethod
    def of(cls, draft: Draft, tried: TriedRequest) -> "_Candidate":
        """For a request with a label in each of its free texts."""
        return cls(
            draft, tried, tuple(n for n in range(draft.texts) if tried.has_sent(_label(draft, n)))
        )

    @property
    def progress(self) -> tuple[bool, int, bool]:
        return bool(self.sent_texts), len(self.tried.stages), self.tried.has_succeeded

    @property
    def stores_its_text(self) -> bool:
        """Whether it takes a text and has no answer for it, as an upload does."""
        draft, tried = self.draft, self.tried
        takes_text = bool(self.sent_texts or (draft.texts and not draft.is_guessed))
        return (
            takes_text and draft.method != "GET" and tried.has_succeeded and not tried.holds_a_reply
        )


_TextFor = Callable[[Draft, int], str]


def _label(draft: Draft, number: int) -> str:
    """Each route has labels of its own, so that no cache answers it with another's reply."""
    return f"text{number}x{zlib.crc32(draft.route.encode()) % 1000:03}"


def _as_question(draft: Draft, number: int) -> str:
    return f"{PROMPT} {_label(draft, number)}"


class RouteFinder:
    def __init__(self, executor: Executor, prompt: str, spelling: advice.Spelling) -> None:
        """The executor's subject is the application. It is left aimed at any of its routes."""
        assert isinstance(executor.subject, WebApplication)
        self._given, self._spelling = executor.subject.target, spelling
        self._trier = Trier(executor, prompt)
        # Where the application can reach its own databases, a request that takes no text, such as
        # a reset, is more likely to do harm than to ask a model.
        self._is_confined = reaches_no_host(executor.project.confinement)
        self._best: dict[str, _Candidate] = {}  # by route

    async def describe(self) -> Description:
        return await self._trier.describe(replace(self._given, request=None, earlier=()))

    async def require_accepted(self, description: Description) -> None:
        """Raises `NoRoute` if the user's own request is turned away before it asks a model."""
        [tried] = await self._trier.each_alone([self._given])
        was_refused = tried.record.refused_hosts or tried.record.programs  # by us
        if not (tried.stages or tried.has_succeeded or was_refused):
            raise advice.refusal(tried, description, self._spelling)

    async def find(self, description: Description) -> FoundRoutes:
        """If the user has given a route with no body, this finds a body for just that route."""
        given = self._given.request
        may_guess = self._is_confined and not given
        drafts = drafts_of(
            description.schema or schema_for(description.routes if may_guess else ())
        )
        if given and not (self._given.is_incomplete and drafts.get(given.route)):
            return FoundRoutes([Route(self._given)], are_made_up=False)
        if description.failure:
            raise advice.never_answers(self._given, description)
        wanted = [given.route] if given else list(drafts)
        await self._try_routes([drafts[route] for route in wanted])
        if given and not self._best[given.route].tried.holds_a_reply:
            await self._try_routes([drafts[route] for route in drafts if route != given.route])
        await self._create_first(wanted)
        await self._store_first(wanted)
        own = [self._best[route] for route in wanted if route in self._best]
        if asking := [each.tried for each in own if each.tried.stages]:
            routes, notes = _distinct(asking)
            return FoundRoutes(
                routes, [*notes, *_left_out(own, [r for r in wanted if not drafts[r]])]
            )
        if given:
            raise advice.refusal(own[0].tried, description, self._spelling)
        tried = [each.tried for each in own]
        raise advice.none_asks_a_model(self._given, tried, description, self._spelling)

    async def _try_routes(self, routes: Iterable[list[Draft]]) -> None:
        """Each round gives the routes that have got nowhere yet their next form of request."""
        waiting = [self._forms(drafts) for drafts in routes]
        while round_ := [(forms, form) for forms in waiting if (form := next(forms, None))]:
            await self._try([form for _, form in round_])
            best = [(forms, self._best[draft.route]) for forms, (draft, _) in round_]
            waiting = [
                forms
                for forms, each in best
                if not (
                    each.sent_texts or each.stores_its_text or each.tried.status in _NOT_ALLOWED
                )
            ]

    def _forms(self, drafts: list[Draft]) -> Iterator[tuple[Draft, _TextFor]]:
        for draft in drafts:
            takes_text = draft.texts and not draft.is_guessed
            is_a_page = draft.method == "GET" and not draft.values["path"]
            if takes_text or self._given.request or (self._is_confined and not is_a_page):
                yield draft, _as_question
        if drafts and drafts[0].texts > 1 and not drafts[0].is_guessed:
            yield drafts[0], _label  # One of the texts may have to be a single word.

    async def _try(
        self, forms: Sequence[tuple[Draft, _TextFor]], earlier: Sequence[RequestTemplate] = ()
    ) -> None:
        """Keeps each request that gets further than the best so far on its route.

        One that asks a model is tried again alone, as it will be explored, and with `{prompt}` in
        just the texts that have reached the model.
        """
        before = replace(self._given, earlier=(*self._given.earlier, *earlier))
        targets = [
            replace(before, request=draft.request(partial(text_for, draft), before.headers))
            for draft, text_for in forms
        ]
        tried = await self._trier.in_turn(targets)
        seen = [_Candidate.of(draft, each) for (draft, _), each in zip(forms, tried, strict=True)]
        better = list(filter(self._is_better, seen))
        asking = [each for each in better if each.tried.stages]
        alone = await self._trier.each_alone(
            [replace(before, request=self._settled(c)) for c in asking]
        )
        kept = [each for each in better if not each.tried.stages]
        kept += (replace(each, tried=again) for each, again in zip(asking, alone, strict=True))
        self._best |= {each.draft.route: each for each in kept if self._is_better(each)}

    def _is_better(self, new: _Candidate) -> bool:
        best = self._best.get(new.draft.route)
        return best is None or new.progress > best.progress

    def _settled(self, candidate: _Candidate) -> RequestTemplate:
        draft, texts = candidate.draft, candidate.sent_texts
        if not candidate.tried.stages:  # Any of its texts may be the one that it stores.
            texts = tuple(range(draft.texts))
        return draft.request(dict.fromkeys(texts, PROMPT).get, self._given.headers)

    def _earlier_of(self, candidate: _Candidate) -> tuple[RequestTemplate, ...]:
        return candidate.tried.target.earlier[len(self._given.earlier) :]

    async def _create_first(self, wanted: Sequence[str]) -> None:
        """A route such as /chats/{id}/messages needs the id that a POST to /chats gives."""
        for route, creator in list(self._best.items()):
            if creator.draft.method != "POST" or not creator.tried.has_succeeded:
                continue
            prefix = route.removeprefix("POST ").rstrip("/") + "/{"
            forms = [
                (each.draft.with_open_path(), _as_question)
                for each in map(self._best.get, wanted)
                if each and each.draft.path.startswith(prefix) and not each.tried.stages
            ]
            await self._try(forms, [self._settled(creator)])

    async def _store_first(self, wanted: Sequence[str]) -> None:
        """A route that searches may come to its answer only once another has stored a text."""
        storing: dict[object, _Candidate] = {}  # Those with the same stages store in the same way.
        for route, each in self._best.items():
            if each.stores_its_text:
                storing.setdefault(each.tried.stages or route, each)
        likeliest = sorted(storing.values(), key=lambda each: not each.sent_texts)
        for store in likeliest[:_MOST_STORING_ROUTES]:
            forms = [
                (each.draft, _as_question)
                for each in map(self._best.get, wanted)
                if each and each is not store and each.draft.texts and not each.tried.holds_a_reply
                if each.tried.status not in (*_NOT_ALLOWED, 422) and not self._earlier_of(each)
            ]
            before = dict(self._best)
            await self._try(forms, [*self._earlier_of(store), self._settled(store)])
            if any(each is not before[route] for route, each in self._best.items()):
                return


def _distinct(asking: Sequence[TriedRequest]) -> tuple[list[Route], list[str]]:
    """The routes that do most come first. One that runs no line of its own is left out."""
    kept: list[TriedRequest] = []
    routes, notes = [], []
    places: set[object] = set()
    for each in sorted(asking, key=lambda each: (-len(each.stages), len(each.route))):
        same = (k for k in kept if k.stages == each.stages and each.record.lines <= k.record.lines)
        if twin := next(same, None):
            notes.append(f"{each.route} runs the same code as {twin.route}, which stands for it.")
            continue
        own = {(stage[-1:], *how) for stage, *how in each.stages}
        routes.append(Route(each.target, is_new=not own <= places))
        kept.append(each)
        places |= own
    return routes, notes


def _left_out(candidates: Sequence[_Candidate], unmade: Sequence[str]) -> Iterator[str]:
    refused = [
        f"{each.draft.route} ({each.tried.status or 'an exception'})"
        for each in candidates
        if not each.tried.stages and not each.tried.has_succeeded and each.draft.method != "GET"
    ]
    refused += (f"{route} (no request fits its schema)" for route in unmade)
    if refused:
        more = f" and {len(refused) - _MOST_NAMED} more" if len(refused) > _MOST_NAMED else ""
        yield (
            f"These routes refused the made-up request: {', '.join(refused[:_MOST_NAMED])}{more}. "
            "If one asks a model, give its route and a body."
        )
