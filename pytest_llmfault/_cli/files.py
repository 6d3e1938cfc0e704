"""The files that a command writes."""

from pathlib import Path

from pytest_llmfault._cli.outcome import UsageError


def check_writable(path: Path) -> None:
    """Refuses now what would fail once the work is done, and leaves the file as it is."""
    try:
        is_new = not path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
