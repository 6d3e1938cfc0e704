"""Learns which stages and tools lie on the branches that made-up replies lead to."""

from collections.abc import Sequence

from pytest_llmfault._explorer.applicable import endpoint_for
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.playing_along.branches import Branch
from pytest_llmfault._explorer.playing_along.runs import works
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.profiles import BranchEndpoint, Endpoint, Name
from pytest_llmfault._model.scenarios import Ask, PlayAlong, Scenario

__tracebackhide__ = True


async def branches_for(explorer: Explorer, prompts: Sequence[str]) -> list[Branch]:
    """Whatever a branch's replies do to a call with no fault is excused from now on."""
    branches = [each for each in explorer.healthy_runs.branches if each.prompt in prompts]
    for branch in branches:
        if not works(branch.record):
            await explorer.excuse(Scenario((branch.replies, Ask(prompts[0]))))
    return branches


def find_branch_endpoints(
    branches: Sequence[Branch], known: Sequence[Endpoint], name: Name
) -> tuple[BranchEndpoint, ...]:
    """The stages that only a branch reaches, or that ask again only there, as after a tool."""
    stages = [stage for endpoint in known for stage in endpoint.stages]
    seen = {stage.aim(None) for stage in stages}
    repeated = {stage.aim(None) for stage in stages if len(stage.positions) > 1}
    found = []
    for branch in branches:
        by_target: dict[str, list[Attempt]] = {}
        for attempt in branch.record.calls[-1].attempts:
            by_target.setdefault(name(attempt.request), []).append(attempt)
        for target, attempts in by_target.items():
            endpoint = endpoint_for(target, attempts, attempts[:1])
            new = [stage for stage in endpoint.stages if stage.aim(None) not in seen]
            longer = [
                stage
                for stage in endpoint.stages
                if len(stage.positions) > 1 and stage.aim(None) not in repeated
            ]
            seen.update(stage.aim(None) for stage in new)
            repeated.update(stage.aim(None) for stage in longer)
            if new or longer:
                found.append(
                    BranchEndpoint(
                        target=target,
                        stages=tuple(new),
                        repeated_stages=tuple(longer),
                        setup=(branch.replies,),
                        attempts=endpoint.attempts,
                        sdk_attempts=endpoint.sdk_attempts,
                    )
                )
    return tuple(found)


def tools_on(branches: Sequence[Branch]) -> dict[str, tuple[PlayAlong]]:
    """Each watched tool that a branch runs, with the replies of the first such branch."""
    return {
        run.name: (branch.replies,)
        for branch in reversed(branches)
        for run in branch.record.tool_runs
    }
