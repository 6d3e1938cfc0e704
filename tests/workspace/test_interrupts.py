"""SIGTERM is treated as Ctrl-C only where the user has not said otherwise."""

import multiprocessing
import signal

import pytest

from pytest_llmfault._workspace import Interrupts, Terminated, uninterrupted


def test_sigterm_waits_for_clean_up_and_is_raised_once():
    steps = []

    def clean_up():
        with uninterrupted():
            for step in range(2):
                signal.raise_signal(signal.SIGTERM)
                steps.append(step)

    with Interrupts(raises=2).handling(signal.SIGTERM), pytest.raises(Terminated):
        clean_up()
    assert steps == [0, 1]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_the_users_own_handler_stays():
    heard = []
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    try:
        with Interrupts(raises=1).handling(signal.SIGTERM):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert heard == [signal.SIGTERM]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_that_the_application_forks_still_dies_of_sigterm():
    with Interrupts(raises=0).handling(signal.SIGTERM):
        child = multiprocessing.get_context("fork").Process(
            target=signal.raise_signal, args=[signal.SIGTERM]
        )
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGTERM
