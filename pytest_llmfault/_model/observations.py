"""The result of running one scenario."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from pytest_llmfault._model.events import Record
from pytest_llmfault._model.scenarios import Action, Scenario
from pytest_llmfault._model.snapshots import Reader


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A scenario and its history. Once released, it is plain data that any process can judge."""

    scenario: Scenario
    # The actions that were played, with each wait at the length that it actually had.
    played: tuple[Action, ...]
    record: Record
    before_epilogue: "Observation | None" = None  # set if it had an epilogue, and reached it
    unjudgeable: str = ""  # why no rule can be applied, as when a call was stopped in real time
    skipped_rounds: bool = False  # Workers that only poll missed some rounds in a long wait.
    # With `Play.reads_files`: the text of each file that the program wrote, by its absolute path.
    written: Mapping[str, str] = field(default_factory=dict)
    work: int = 0  # With `Play.counts_work`: about how many functions were called.

    @property
    def skipped_epilogue(self) -> bool:
        """Whether it got as far as its epilogue, which then turned out not to be needed."""
        return self.before_epilogue is not None and self.before_epilogue.scenario == self.scenario

    @property
    def body(self) -> "Observation":
        """The observation without its epilogue."""
        return self.before_epilogue or self

    def compared_with(self, control: Record | None) -> Self:
        body = self.before_epilogue and self.before_epilogue.compared_with(control)
        return replace(self, record=replace(self.record, control=control), before_epilogue=body)

    def release(self, readers: Collection[Reader]) -> None:
        self.record.release(readers)
        self.body.record.release(readers)
