"""What `isolate=True` costs, and what a second worker saves.

Wall seconds of a whole `verify`, each the median of three runs. The machine needs two idle cores.
"""

import hypothesis

from benchmarks.measuring import judge, side_by_side, wall_seconds
from fixtures import hardened_agent
from fixtures.helpdesk import test_service as helpdesk
from pytest_llmfault import LLMFault

SETTINGS = hypothesis.settings(database=None, derandomize=True)


def verifying(make_app, *policy, **options):
    def verify():
        with LLMFault() as llmfault:
            llmfault.verify(make_app, *policy, settings=SETTINGS, **options)

    return lambda: wall_seconds(verify)


def main():
    shared, one, two = side_by_side(
        verifying(hardened_agent.make_app),
        verifying(hardened_agent.make_app, isolate=True),
        verifying(hardened_agent.make_app, isolate=True, workers=2),
        rounds=3,
        warm_up=False,
    )
    detail = f"{one:.1f} s against {shared:.1f} s"
    judge("the hardened agent, isolated against not", one / shared, detail, at_most=2)
    detail = f"{two:.1f} s against {one:.1f} s"
    judge("the hardened agent, two workers against one", two / one, detail, at_most=0.65)

    # The helpdesk takes minutes, so it runs once.
    one, two = (
        verifying(helpdesk.make_app, *helpdesk.SPECS, isolate=True, workers=workers)()
        for workers in (1, 2)
    )
    detail = f"{two:.1f} s against {one:.1f} s"
    judge("the helpdesk, two workers against one", two / one, detail, at_most=0.65)
