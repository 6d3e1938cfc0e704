"""Infers the application's policy, and writes it as a test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference import breakers, fallbacks, retries, tiers, timeouts
from pytest_llmfault._audit.inference.confirming import confirm
from pytest_llmfault._audit.inference.kinds import join_names
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._model.targets import Target
from pytest_llmfault._reports.printing import PrintedTest, argument, block
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation.simulation import MethodCall
from pytest_llmfault._specs import Spec
from pytest_llmfault._subjects.program import Program

# A printed policy reads best with its specs in this order.
_SPEC_ORDER = ("Retry", "Timeouts", "Breaker", "Fallback", "Degradation")


@dataclass(frozen=True, kw_only=True)
class VerifyCall:
    """What the printed test gives to `verify` beside the specs, to run as the audit did."""

    program: Program
    setup: Sequence[MethodCall]
    keywords: Mapping[str, object]  # Those with an empty value are not printed.


@dataclass(frozen=True, kw_only=True)
class InferredPolicy:
    specs: Sequence[Spec]
    test: PrintedTest
    test_breaks: Sequence[str]  # The test fails with these rules until the findings are fixed.
    notes: Sequence[str]  # These say what could not be inferred, or does not add up.

    @property
    def introduction(self) -> str:
        text = "Paste this test to keep the policy that was seen. Check first that you mean it."
        if self.test_breaks:
            text += f" Until the findings are fixed, it fails with {join_names(self.test_breaks)}."
        return text


def infer_policy(
    prober: Prober,
    profiles: Sequence[AppProfile],
    behaviours: Sequence[Behaviour],
    tier: Reader | None,
    call: VerifyCall,
) -> InferredPolicy:
    prober.progress.begin("Inferring its policy")
    models = [each for each in behaviours if not Target.parse(each.target).is_service]
    # A timeout or a breaker may excuse a missing retry or fallback, so they are confirmed first.
    inferred: list[Spec] = [
        *timeouts.infer(prober, models),
        *breakers.infer(prober, models),
        *retries.infer(prober, models),
        *fallbacks.infer(prober, profiles, models),
        *tiers.infer(prober, models, tier),
    ]
    prober.progress.begin("Running the policy as a test")
    specs = confirm(prober, inferred, profiles)
    specs.sort(key=lambda spec: _SPEC_ORDER.index(type(spec).__name__))
    return InferredPolicy(
        specs=specs,
        test=_test(call, specs),
        test_breaks=sorted(set(prober.failures_under(tuple(specs)))),
        notes=list(dict.fromkeys(prober.notes)),
    )


def _test(call: VerifyCall, specs: Sequence[Spec]) -> PrintedTest:
    source = SourceWriter()
    arguments = [f"{call.program.as_argument(source)},"]
    arguments += (argument(source.write(spec, "spec")) for spec in specs)
    arguments += (
        f"{key}={source.write(value, key)}," for key, value in call.keywords.items() if value
    )
    body = [each.printed(source) for each in call.setup]
    body += ["llmfault.verify(", block(arguments), ")"]
    return source.test("def test_policy(llmfault):", body)
