"""The options of one harness."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_llmfault._cassette import Cassette


@dataclass(frozen=True, kw_only=True)
class Options:
    cassette: Path | None = None
    record: str = "none"
    ignore_fields: tuple[str | re.Pattern[str], ...] = ()
    upstream: str = "auto"  # "synthetic", for our own requests, asks none of the test's mocks
    virtual_time: bool = True
    seed: int = 0
    allow_unfired: bool = False
    hosts: Mapping[str, str] = field(default_factory=dict)
    # In a fork: the outer harness's cassette, so that a recording is paid for once.
    parent_cassette: "Cassette | None" = None
    # The keywords of the marker that drew the plan, which its replacement must repeat.
    marker_keywords: Mapping[str, object] = field(default_factory=dict)
