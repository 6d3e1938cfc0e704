"""The `Degradation` spec: its arguments and its scenarios."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, final, get_args

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.tiers import (
    TIERS,
    Tier,
)
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Action, Heal, Outage, Scenario, scenario_for
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_choice, check_function
from pytest_llmfault._specs.defaults import replies
from pytest_llmfault._specs.degradation import rules
from pytest_llmfault._specs.degradation.judge import DegradationJudge, claimed_tier
from pytest_llmfault._specs.spec import (
    DOWN,
    Complaint,
    Evidence,
    Excused,
    Spec,
    required_target,
    set_fields,
)

Cache = Literal["exact", "similar"]


# The default scenarios try every fault on the last model. On all models at once, one fault for
# each class of exception is enough, with the bad replies that may end up in a cache.
_ERRORS = (
    faults.rate_limit(),
    faults.overloaded(),
    faults.connect_error(),
    faults.hang(),
    faults.context_overflow(),
    faults.malformed_body(),
)
_BAD_REPLIES = (
    faults.max_tokens(),
    faults.stream_cut(),
    faults.stream_truncated(),
    faults.empty_reply(),
    faults.filtered_reply(),
    faults.refusal(),
)


@final
@dataclass(frozen=True, repr=False, init=False)
class Degradation(Spec):
    """When providers fail, the application answers from the best of `tiers` that it can.

    `tier` reads from a result which tier it claims to be, and the claim must be true. `reduced`
    names the targets of that tier. With `cache="similar"` another prompt's reply may be served.
    """

    tiers: tuple[Tier, ...]
    tier: Callable[[Any], object] | None = None
    reduced: tuple[str, ...] = ()
    cache: Cache = "exact"

    rules = rules.RULES
    _positional = "tiers"

    def __init__(
        self,
        *tiers: Tier,
        tier: Callable[[Any], object] | None = None,
        reduced: str | Iterable[str] = (),
        cache: Cache = "exact",
    ) -> None:
        if not tiers:
            raise ValueError("Degradation needs its tiers, such as 'full', 'cached', 'static'.")
        for name in tiers:
            check_choice("tier", name, TIERS)
        if tier is not None:
            check_function("tier", tier, "from a call's result to the name of its tier")
        targets = (reduced,) if isinstance(reduced, str) else tuple(reduced)
        for target in targets:
            required_target(target)
        if targets and "reduced" not in tiers:
            raise ValueError(f"reduced={reduced!r} needs 'reduced' among the tiers.")
        check_choice("cache value", cache, get_args(Cache))
        set_fields(self, tiers=tiers, tier=tier, reduced=targets, cache=cache)

    def named_targets(self) -> Collection[Target]:
        return [Target.parse(target) for target in self.reduced]

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        new_calls, down = profile.new_calls(), Outage(DOWN)
        ask, second, third = next(new_calls), next(new_calls), next(new_calls)
        # The first two calls show what a whole answer and the static one look like.
        known = (ask, down, second)
        yield scenario_for("an outage that passes", *known, third, third, Heal(), third)
        for endpoint in profile.endpoints[1:]:
            yield scenario_for(
                "each model's answer is served", *known, Heal(), *endpoint.setup, third
            )
        answered = (ask,) if "cached" in self.tiers else ()
        for fault in profile.one_of_each_class(_ERRORS, *profile.stages):
            yield scenario_for("every model fails in the same way", *answered, Outage(fault), ask)
        for fault in _BAD_REPLIES:
            if fault in profile.faults:
                later: list[Action] = [Heal(), down, ask] if answered else []
                bad = profile.everywhere(fault)
                yield scenario_for("a bad reply, then an outage", *answered, *bad, ask, *later)
        if answered:
            for endpoint in profile.endpoints:
                yield endpoint.scenario("each model's answer is cached", ask, Heal(), down, ask)

    @property
    def readers(self) -> tuple[Reader, ...]:
        return (self.tier,) if self.tier else ()

    def how_to_exercise(self) -> str:
        return (
            "No call met a fault that it could absorb. Call llmfault.run() once, start"
            " llmfault.outage(), then run the same prompt and a new one."
        )

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        """A result that names its tier, or comes from a cache, is for this spec to judge."""
        if not isinstance(complaint, Finding) or complaint.call is None:
            return False
        if complaint.rule == replies.BAD_REPLY_ACCEPTED.id:
            claim = claimed_tier(self, analysis.provenance.by_call[complaint.call])
            return claim in ("full", "reduced", "partial")
        is_wrong = complaint.rule == replies.WRONG_ANSWER.id
        return is_wrong and not analysis.provenance.by_call[complaint.call].fresh

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        return DegradationJudge(self, analysis, excused).evidence()
