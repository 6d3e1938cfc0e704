"""The `Classifier` spec."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final, get_args

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import REQUEST_TIMEOUT, as_told_by
from pytest_llmfault._analysis.results import label_of
from pytest_llmfault._analysis.wording import describe_error, excerpt
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import SdkError
from pytest_llmfault._model.faults import Fault, Severity
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.validation import check_function
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import Evidence, Excused, Spec

_SEVERITIES = get_args(Severity)
_BY_CODE = (
    "Decide by status and error code, for both SDKs. A 429 may be an exhausted quota, a 400 may"
    " be an overflow, and any 5xx is transient."
)

RAISED = Rule(
    "classifier-raised",
    "The classifier raised an exception of its own.",
    "Read attributes with getattr: timeouts and errors in mid-stream have no status_code, and a"
    " body may be a string or None.",
    impact="low",
)
WRONG_SEVERITY = Rule("classifier-wrong-severity", "An error got the wrong severity.", _BY_CODE)
WRONG_RETRY = Rule(
    "classifier-wrong-retry", "An error got the wrong verdict on retrying.", _BY_CODE
)
NO_VERDICT = Rule(
    "classifier-no-verdict",
    "The classifier returned neither a severity nor a bool.",
    f"Return True, False or one of {', '.join(_SEVERITIES)} on every path. Map other names to"
    " these in the function that you give to the spec.",
)


@final
@dataclass(frozen=True, repr=False)
class Classifier(Spec):
    """`fn` sorts every exception that the installed SDKs raise for a fault, and never raises.

    It returns the severity, as a string or an enum, or whether to retry. It needs no traffic.
    """

    fn: Callable[[Any], object]

    rules = (RAISED, WRONG_SEVERITY, WRONG_RETRY, NO_VERDICT)
    _positional = "fn"
    needs_sdk_errors = True

    def __post_init__(self) -> None:
        check_function("fn", self.fn, "from an exception to its severity, or to whether to retry")

    def how_to_exercise(self) -> str:
        return "There were no exceptions to classify. Install openai or anthropic."

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        # No classifier can tell apart two faults for which an SDK raises the same.
        alike: dict[object, list[SdkError]] = defaultdict(list)
        for error in analysis.record.sdk_errors:
            alike[error.sdk, error.raised.classes[0], error.raised.message].append(error)
        for errors in alike.values():
            faults = [_as_judged(error) for error in errors]
            findings = (self._misjudged(error, faults) for error in errors)
            yield next(filter(None, findings), None) or errors[0].fault.kind

    def _misjudged(self, error: SdkError, faults: list[Fault]) -> Finding | None:
        case = f"{error.sdk}'s {describe_error(error.raised)}, raised for {error.fault!r}"
        if error.stream:
            case += " in a stream"
        returned = error.verdicts[id(self.fn)]
        if isinstance(returned, Raised):
            observed = f"it raised {describe_error(returned)}"
            return RAISED.broken(
                (), expected=f"a verdict on {case}", observed=observed, site=returned.site
            )
        verdict: object
        right: list[object]
        if returned.type_name == "bool":
            verdict = returned.leaves[0].value
            rule, right = WRONG_RETRY, [fault.resend == "expected" for fault in faults]
        elif (verdict := label_of(returned, _SEVERITIES)) in _SEVERITIES:
            rule, right = WRONG_SEVERITY, [fault.severity for fault in faults]
        else:
            observed = f"it returned {excerpt(verdict)}"
            return NO_VERDICT.broken((), expected=f"a verdict on {case}", observed=observed)
        if verdict in right or any(fault.resend in ("allowed", None) for fault in faults):
            return None
        return rule.broken((), expected=f"{right[0]!r} for {case}", observed=repr(verdict))


def _as_judged(error: SdkError) -> Fault:
    if error.fault.effect == REQUEST_TIMEOUT.effect:
        return REQUEST_TIMEOUT
    return as_told_by(error.sdk, error.fault)
