"""How fast the audits of two real applications are beside 0.2.0.

Each is one run of a whole process, in wall time, on two idle cores. `make bench` installs each
application in an environment of its own. They run with no network, which needs Linux's `unshare`.
"""

import shutil
import subprocess

from benchmarks.comparing import ROOT, both_versions, judge_bounds, judge_speed, show_findings
from benchmarks.measuring import not_measured

LIMIT = 300  # seconds, after which either version is stopped
# Unlike a hook in Python, a network namespace also holds native code and subprocesses.
WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net")
# tiktoken would download its vocabularies. LiteLLM, which comes with aider, has copies.
VOCABULARIES = ".venv-aider/lib/*/site-packages/litellm/litellm_core_utils/tokenizers"


def obstacle(name):
    for needed in (f".venv-{name}/installed", ".venv-aider/installed"):
        if not (ROOT / needed).exists():
            return f"run `make {needed}` first"
    if not shutil.which("unshare") or subprocess.run([*WITHOUT_NETWORK, "true"]).returncode:
        return "`unshare` cannot take the network away on this machine"
    return None


def audit(name, *, seconds=None):
    work = f"the audit of {name}"
    if reason := obstacle(name):
        not_measured(work, reason)
        return
    with both_versions(
        python=ROOT / f".venv-{name}" / "bin" / "python",
        wrapper=WITHOUT_NETWORK,
        TIKTOKEN_CACHE_DIR=str(next(ROOT.glob(VOCABULARIES))),
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        AIDER_ANALYTICS="false",
        DO_NOT_TRACK="1",
    ) as versions:
        ours, released = (each.audit(f"{name}_app:make_app", limit=LIMIT) for each in versions)
    judge_speed(work, ours, released, by="wall", at_least=5)
    if seconds:
        judge_bounds(work, ours, seconds=seconds)
    show_findings(ours, released)


def aider():
    audit("aider")


def lightrag():
    audit("lightrag", seconds=30)


def main():
    aider()
    lightrag()
