"""Which folder the paths in a baseline start from, so that a run may start in any."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

_NOT_THE_PROJECTS = re.compile(r"\..*|__pycache__|(site|dist)-packages|node_modules")


class Folders:
    """`root` is where a run's own paths start: pytest's rootdir, or the audit's working folder."""

    def __init__(self, baseline: Path, root: Path) -> None:
        self.root, self._beside = root.resolve(), baseline.parent.resolve()
        above = [self.root, *self.root.parents[:-1]]
        top = next((folder for folder in above if (folder / ".git").exists()), None)
        # A path from above the checkout would hold its name, which differs between machines.
        within = above[: above.index(top) + 1] if top else above
        #: Paths are written from the nearest folder that holds both the file and the root.
        self.written = next((f for f in within if self._beside.is_relative_to(f)), top or self.root)

    def holding(self, name: str) -> Iterator[tuple[Path, Path]]:
        """Each folder from which `name` leads to a file, with that file. The likeliest is first.

        A baseline may have been moved, and earlier releases wrote paths from each run's own root.
        """
        near = self.written, self._beside, self.root, *self._beside.parents, *self.root.parents
        found = {folder: file for folder in near if (file := _source(folder, name))}
        if found:
            return iter(found.items())
        return ((folder, file) for folder in self._beneath if (file := _source(folder, name)))

    @cached_property
    def _beneath(self) -> list[Path]:
        folders = []
        for folder, children, _ in os.walk(self.written):
            children[:] = sorted(c for c in children if not _NOT_THE_PROJECTS.fullmatch(c))
            folders.append(Path(folder))
        return folders


def moved(name: str, start: Path, to: Path) -> str:
    """Names from the folder `to` what `name` names from `start`.

    That is a file, a "file::function", or the audit's "module:factory".
    """
    path, colon, rest = name.partition(":")
    if start == to or not path or path.startswith("<"):  # Such as "<string>", which is no file.
        return name
    return Path(os.path.relpath(start / path, to)).as_posix() + colon + rest


def _source(folder: Path, name: str) -> Path | None:
    module, colon, _ = name.partition(":")
    files = [name]
    if colon:
        stem = re.sub(r"(?<=\w)\.", "/", module)
        files = [f"{stem}.py", f"{stem}/__init__.py"]
    return next((folder / file for file in files if os.path.isfile(folder / file)), None)
