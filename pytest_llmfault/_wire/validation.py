"""Refuses the requests that the real provider would."""

import json
import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from pytest_llmfault._model.catalogue import KINDS
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Defect, Message, Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.dialects import ORPHAN
from pytest_llmfault._wire.documents import Json, as_object
from pytest_llmfault._wire.errors import catalogued, worded, write_worded
from pytest_llmfault._wire.hosts import LOCAL_PORTS, Hosts
from pytest_llmfault._wire.models import base_name
from pytest_llmfault._wire.rules import RULES, RequestRule, Sent
from pytest_llmfault._wire.rules.base import Facts

_STAMP = re.compile(r"sim(\d{1,9})x[0-9a-f]{5}")
_OFFICIAL = Hosts()


def orphaned_tool_calls(request: Request) -> tuple[str, ...]:
    """The ids of the calls that the conversation has moved on from without a result."""
    messages = request.messages
    ends_open = bool(messages) and messages[-1].role == "assistant"
    is_prefill = ends_open and APIS[request.api].allows_open_call(request)
    return _unanswered(messages[:-1] if is_prefill else messages)


def _unanswered(messages: Sequence[Message]) -> tuple[str, ...]:
    waiting: dict[str, None] = {}
    for message in messages:
        for call in message.tool_calls:
            if call.id:
                waiting[call.id] = None
        if message.tool_call_id:
            waiting.pop(message.tool_call_id, None)
    return tuple(waiting)


def _orphans(sent: Sent) -> Iterator[Facts]:
    request = sent.request
    if (ids := orphaned_tool_calls(request)) and not APIS[request.api].is_stateful(request):
        yield {"ids": ", ".join(ids)}


_ORPHAN = RequestRule(
    "A tool call has no result", _orphans, ORPHAN, "reported", None, is_orphan=True
)


class Validator:
    """Applies the providers' rules to the requests of one run.

    `attempts` is the run's growing list. Unless `strict`, only an orphaned tool call is refused.
    `tolerated` holds the conditions of the rules that are not applied.
    """

    def __init__(
        self,
        hosts: Hosts,
        attempts: Sequence[Attempt] = (),
        strict: bool = True,
        tolerated: Collection[str] = (),
    ) -> None:
        self._tolerated = tolerated
        self._hosts = hosts
        self._attempts = attempts
        self._strict = strict
        # A conversation is sent whole at every turn, and only what is new in it is judged.
        self._accepted: dict[Hashable, list[Json]] = {}

    def rejection(self, request: Request, *, via_server: bool = False) -> Response | None:
        """The error that the provider would answer with, if any.

        `via_server` means that the request came through our server, which counts as the
        provider's own host.
        """
        api = APIS[request.api]
        is_known = via_server or self._hosts.provider_of(request.host) is not None
        rules = _rules_for(api.name, request.provider, base_name(request.model), is_known)
        given = request.body.get(api.turns_key)
        turns = list(map(as_object, given)) if isinstance(given, list) else []
        key = request.host, request.provider, api.name, request.model, request.messages[:2]
        is_conversation = len(turns) > 2
        sent = Sent(
            request,
            turns,
            _first_to_judge(self._accepted.get(key, []), turns) if is_conversation else 0,
            via_server or _OFFICIAL.is_guarded(request.host),
            self._issuer,
            api.parts_key,
        )
        if not self._strict:
            rules = [rule for rule in rules if rule is _ORPHAN]
        for rule in rules:
            if rule.condition in self._tolerated:
                continue
            for facts in rule.check(sent):
                return _response(sent, rule, facts)
        if is_conversation:
            self._accepted[key] = turns
        return None

    def _issuer(self, id: object) -> Attempt | None:
        stamp = _STAMP.search(id) if isinstance(id, str) else None
        if stamp is None or not 0 < int(stamp[1]) <= len(self._attempts):
            return None
        attempt = self._attempts[int(stamp[1]) - 1]
        return attempt if attempt.stamp == stamp[0] else None


@lru_cache(maxsize=256)
def _rules_for(api: str, provider: str, model: str, is_known: bool) -> list[RequestRule]:
    def applies(rule: RequestRule) -> bool:
        if rule.providers is None:  # A local server only fills in a chat template.
            return provider not in LOCAL_PORTS.values()
        is_for_model = rule.models is None or model in rule.models
        return is_known and provider in rule.providers and is_for_model

    return list(filter(applies, (_ORPHAN, *RULES.get(api, ()))))


def _first_to_judge(accepted: list[Json], turns: list[Json]) -> int:
    """Where the last reply begins in the turns that were accepted before, or else 0."""
    if turns[: len(accepted)] != accepted:
        return 0
    for index in range(len(accepted) - 1, 0, -1):
        if _is_reply(turns[index]) and not _is_reply(turns[index - 1]):
            return index
    return 0


def _is_reply(turn: Json) -> bool:
    return turn.get("role") in ("assistant", "model")


def _response(sent: Sent, rule: RequestRule, facts: Facts) -> Response:
    request, error, fault = sent.request, catalogued(rule.kind), KINDS[rule.kind]()
    wording = worded(request, rule.wording, error, facts)
    response = write_worded(request, wording, error, stamp_for(0, request, rule.kind))
    if fault.severity != "permanent":
        return replace(response, fault=fault)
    defect = Defect(condition=rule.condition, message=wording.message, is_orphan=rule.is_orphan)
    if isinstance(index := facts.get("turn"), int):
        place = f"{APIS[request.api].turns_key}[{index}]"
        defect = replace(
            defect, place=place, turn=json.dumps(sent.turns[index], ensure_ascii=False)
        )
    return replace(response, fault=fault, defect=defect)
