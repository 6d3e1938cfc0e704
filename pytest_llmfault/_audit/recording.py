"""Makes the one healthy call that `--record` sends to the real provider."""

from pytest_llmfault._audit import advice, startup
from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.functions import MadeWebApplication
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Conditions, Play
from pytest_llmfault._subjects.web.application import WebApplication

_NEEDS_A_ROUTE = "it takes --route to say which one request of a web application to record"
_MOST_ROUNDS = 50  # of a loop that healthy replies keep going, each of which is paid for


def record_one_call(simulation: Simulation, named: NamedSubject, prompt: str) -> None:
    """The simulation has a cassette that records, and saves it unless this raises."""
    play = Play(Scenario((Ask(prompt),)), recording="nothing", most_rounds=_MOST_ROUNDS)
    program = load(named)
    if isinstance(program, WebApplication) and not named.route:
        raise _failure(_NEEDS_A_ROUTE)
    try:
        with Executor(program, Conditions(simulation)) as executor:
            record = finish(executor.observe(play)).record
    except MadeWebApplication:
        raise _failure(_NEEDS_A_ROUTE) from None
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        raise _failure(f"the application raised {advice.describe(raised_by(error))}") from None
    refusals = advice.notes_on_refusals([record], simulation.project.confinement)
    if not record.calls:
        raise _failure("the call did not end", *refusals)
    if raised := record.calls[-1].raised:
        raise _failure(f"the call raised {advice.describe(raised)}", *refusals)
    real = [each for each in record.attempts if each.source in ("live", "mock", "cassette")]
    if not real:
        raise _failure("the call sent no request that could be passed on to a provider", *refusals)
    if not any(each.status == 200 for each in real):
        raise _failure(f"the provider answered with status {real[-1].status}")


def _failure(cause: str, *further: str) -> startup.Unauditable:
    return startup.Unauditable(f"Nothing was recorded, since {cause}.", *further, shows_shape=False)
