"""Says whose objects `flags_in` may look into, for a traced call."""

import sys
from collections.abc import Iterable

from pytest_llmfault._model.values import Leaf, flags_in
from pytest_llmfault._sweep.stacks import OwnCode


def signs_in(values: Iterable[object], own: OwnCode) -> frozenset[Leaf]:
    def is_own(kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return bool(file and own.is_application(file))

    return flags_in(values, is_own)
