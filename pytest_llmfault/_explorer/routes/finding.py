"""Tries each route of a schema, and chooses the requests that are worth exploring."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.routes import advice
from pytest_llmfault._explorer.routes.trying import TriedRequest, Trier
from pytest_llmfault._subjects.inputs import PROMPT
from pytest_llmfault._subjects.web.application import WebApplication, WebTarget
from pytest_llmfault._subjects.web.describing import Description
from pytest_llmfault._subjects.web.openapi import Draft, drafts_of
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
    """The request that has come furthest on one route, with a label in each of its free texts."""

    draft: Draft
    tried: TriedRequest

    @property
    def sent_texts(self) -> list[int]:
        """Those that have reached a model."""
        return [n for n in range(self.draft.texts) if self.tried.has_sent(_label(n))]

    @property
    def progress(self) -> tuple[bool, int, bool]:
        return bool(self.sent_texts), len(self.tried.stages), self.tried.has_succeeded


def _label(number: int) -> str:
    return f"text{number}x"


def _as_question(number: int) -> str:
    return f"{PROMPT} {_label(number)}"


class RouteFinder:
    def __init__(self, executor: Executor, prompt: str, spelling: advice.Spelling) -> None:
        """The executor's subject is the application. It is left aimed at any of its routes."""
        assert isinstance(executor.subject, WebApplication)
        self._given, self._spelling = executor.subject.target, spelling
        self._trier = Trier(executor, prompt)
        # Only the audit keeps an application from its own databases. Elsewhere a request that
        # takes no text, such as a reset, is more likely to do harm than to ask a model.
        self._is_confined = executor.project.confinement is not None

    async def describe(self) -> Description:
        return await self._trier.describe(replace(self._given, request=None, earlier=()))

    async def require_accepted(self, description: Description) -> None:
        """Raises `NoRoute` if the user's own request is turned away before it asks a model."""
        [tried] = await self._trier.try_all([self._given])
        was_refused = tried.record.refused_hosts or tried.record.programs  # by us
        if tried.record.calls and not (tried.stages or tried.has_succeeded or was_refused):
            raise advice.refusal(tried, description, self._spelling)

    async def find(self, description: Description) -> FoundRoutes:
        """If the user has given a route with no body, this finds a body for just that route."""
        given = self._given.request
        if description.failure and not given:
            raise advice.never_answers(self._given, description)
        drafts = drafts_of(description.schema) if description.schema else {}
        if given and not (self._given.is_incomplete and drafts.get(given.route)):
            return FoundRoutes([Route(self._given)], are_made_up=False)
        if not description.schema:
            raise advice.without_schema(self._given, description, self._spelling)
        wanted = [given.route] if given else list(drafts)
        found = await self._try_routes([drafts[route] for route in wanted])
        if given and not found[given.route].tried.holds_a_reply:  # It may need what another stores.
            found |= await self._try_routes([drafts[r] for r in drafts if r != given.route])
        await self._create_first(found)
        await self._store_first(found, wanted)
        own = [found[route] for route in wanted if route in found]
        asking = await self._settled([each for each in own if each.tried.stages])
        if not asking and given:
            raise advice.refusal(own[0].tried, description, self._spelling)
        if not asking:
            tried = [each.tried for each in own]
            raise advice.none_asks_a_model(self._given, tried, description, self._spelling)
        routes, notes = _distinct(asking)
        return FoundRoutes(routes, [*notes, *_left_out(own, [r for r in wanted if not drafts[r]])])

    async def _try_routes(self, routes: Iterable[list[Draft]]) -> dict[str, _Candidate]:
        """Each round gives the routes that have got nowhere yet their next form of request."""
        waiting = [self._forms(drafts) for drafts in routes]
        best: dict[str, _Candidate] = {}
        while round_ := [(forms, form) for forms in waiting if (form := next(forms, None))]:
            tried = await self._trier.try_all([self._target(*form) for _, form in round_])
            waiting = []
            for (forms, (draft, _)), result in zip(round_, tried, strict=True):
                new = _Candidate(draft, result)
                if draft.route not in best or new.progress > best[draft.route].progress:
                    best[draft.route] = new
                is_settled = new.sent_texts or result.status in _NOT_ALLOWED
                stores_its_text = result.has_succeeded and draft.texts and not result.stages
                if not (is_settled or stores_its_text):
                    waiting.append(forms)
        return best

    def _forms(self, drafts: list[Draft]) -> Iterator[tuple[Draft, Callable[[int], str]]]:
        for draft in drafts:
            takes_text = draft.texts and not draft.is_guessed
            is_a_page = draft.method == "GET" and not draft.values["path"] and not takes_text
            if takes_text or self._given.request or (self._is_confined and not is_a_page):
                yield draft, _as_question
        if drafts and drafts[0].texts > 1 and not drafts[0].is_guessed:
            yield drafts[0], _label  # One of the texts may have to be a single word.

    def _target(
        self,
        draft: Draft,
        text_for: Callable[[int], str | None],
        earlier: Sequence[RequestTemplate] = (),
    ) -> WebTarget:
        request = draft.request(text_for, self._given.headers)
        return replace(self._given, request=request, earlier=(*self._given.earlier, *earlier))

    def _as_earlier(self, candidate: _Candidate) -> list[RequestTemplate]:
        """The requests that have it do its work once, before the calls."""
        sent, before = candidate.sent_texts, candidate.tried.target.earlier
        request = candidate.draft.request(
            lambda number: PROMPT if number in sent or not sent else None, self._given.headers
        )
        return [*before[len(self._given.earlier) :], request]

    async def _create_first(self, found: dict[str, _Candidate]) -> None:
        """A route such as /chats/{id}/messages needs the id that a POST to /chats gives."""
        tries = []
        for route, candidate in found.items():
            parent = "POST " + candidate.draft.path.partition("{")[0].rstrip("/")
            creator = found.get(parent) or found.get(f"{parent}/")
            if (
                "{" in route
                and not candidate.tried.stages
                and creator
                and creator.tried.has_succeeded
            ):
                tries.append((candidate.draft.with_open_path(), self._as_earlier(creator)))
        await self._keep_better(found, tries)

    async def _store_first(self, found: dict[str, _Candidate], wanted: Sequence[str]) -> None:
        """A route that searches may come to its answer only once another has stored a text."""
        storing = [
            each
            for each in found.values()
            if each.draft.method != "GET" and each.draft.texts and each.tried.has_succeeded
            if not each.tried.holds_a_reply and (each.sent_texts or not each.draft.is_guessed)
        ]
        # Those that ask the same models store in the same way, and most likely something to find.
        by_stages: dict[object, _Candidate] = {}
        for each in storing:
            by_stages.setdefault(each.tried.stages or each.draft.route, each)
        likeliest = sorted(by_stages.values(), key=lambda each: not each.sent_texts)
        for store in likeliest[:_MOST_STORING_ROUTES]:
            tries = [
                (each.draft, [*self._as_earlier(each)[:-1], *self._as_earlier(store)])
                for route, each in found.items()
                if route in wanted and each.draft.texts and not each.tried.holds_a_reply
                if each.tried.status not in (*_NOT_ALLOWED, 422) and each is not store
                if each.tried.stages or not store.tried.stages or not each.draft.is_guessed
                if each.tried.stages != store.tried.stages or not store.tried.stages
            ]
            await self._keep_better(found, tries)

    async def _keep_better(
        self, found: dict[str, _Candidate], tries: Sequence[tuple[Draft, list[RequestTemplate]]]
    ) -> None:
        targets = [self._target(draft, _as_question, earlier) for draft, earlier in tries]
        for (draft, _), tried in zip(tries, await self._trier.try_all(targets), strict=True):
            new = _Candidate(draft, tried)
            if new.progress > found[draft.route].progress:
                found[draft.route] = new

    async def _settled(self, candidates: Sequence[_Candidate]) -> list[TriedRequest]:
        """The requests with `{prompt}` in just the texts that reach a model."""
        targets = []
        for each in candidates:
            texts = dict.fromkeys(each.sent_texts, PROMPT)
            request = each.draft.request(texts.get, self._given.headers)
            targets.append(replace(each.tried.target, request=request))
        settled = await self._trier.try_all(targets)
        return [
            new if len(new.stages) >= len(old.tried.stages) else old.tried
            for old, new in zip(candidates, settled, strict=True)
        ]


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
        if not each.tried.stages and not each.tried.has_succeeded
    ]
    refused += (f"{route} (no request fits its schema)" for route in unmade)
    if refused:
        more = f" and {len(refused) - _MOST_NAMED} more" if len(refused) > _MOST_NAMED else ""
        yield (
            f"These routes refused the made-up request: {', '.join(refused[:_MOST_NAMED])}{more}. "
            "If one asks a model, give its route and a body."
        )
