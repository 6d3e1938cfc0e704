"""How much a cassette may hold, and the refusal of one that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_llmfault._model.errors import HarnessError

MAX_BYTES = 256 * 2**20  # of the file, and again of all that it expands to
MAX_DEPTH = 200


class Unusable(Exception):
    """Why a cassette cannot be used, worded to follow its name."""


class TooLarge(Unusable):
    """The cassette is over a limit on size."""


def too_large(when: str = "") -> TooLarge:
    return TooLarge(f"is over the limit of {MAX_BYTES // 2**20} MiB{when}. Split it up")


def too_deep() -> Unusable:
    return Unusable(f"is nested deeper than the limit of {MAX_DEPTH} levels")


@contextmanager
def errors_named_for(path: Path) -> Iterator[None]:
    """Turns trouble with a file into an error that names it."""
    try:
        yield
    except Unusable as cause:
        raise HarnessError(f"The cassette {path} {cause}.") from None
    except RecursionError:
        raise HarnessError(f"The cassette {path} {too_deep()}.") from None
    except OSError as error:
        raise HarnessError(f"The cassette {path} cannot be used: {error}.") from None
