"""Marker lines that replay a drawn plan."""

from collections.abc import Mapping, Sequence

from pytest_llmfault._model.plans import Script

_WIDTH = 96


def marker_lines(scripts: Sequence[Script], keywords: Mapping[str, object]) -> str:
    lines = []
    for script in scripts or [Script(())]:
        target = {"target": script.target} if script.target else {}
        written = [*map(repr, script.faults)]
        written += [f"{name}={value!r}" for name, value in {**target, **keywords}.items()]
        line = f"@pytest.mark.llm_faults({', '.join(written)})"
        if len(line) > _WIDTH:
            line = "\n    ".join(["@pytest.mark.llm_faults(", *(f"{w}," for w in written)]) + "\n)"
        lines.append(line)
        keywords = {}
    return "\n".join(lines)
