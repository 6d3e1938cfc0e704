"""How far and how fast the audit goes on published applications.

Each is one run of a whole process, in wall time, on two idle cores. `make bench` installs them in
environments of their own. They run with no network, which needs Linux's `unshare`.
"""

import shlex
import shutil
import subprocess

from benchmarks.comparing import ROOT, both_versions, judge_bounds, judge_speed, show_findings
from benchmarks.measuring import judge, not_measured

LIMIT = 300  # seconds, after which either version is stopped
# Unlike a hook in Python, a network namespace also holds native code and subprocesses.
WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net")
# tiktoken would download its vocabularies. LiteLLM, which comes with aider, has copies.
VOCABULARIES = ".venv-aider/lib/*/site-packages/litellm/litellm_core_utils/tokenizers"
# The environment of each, and the arguments of its audit.
COMMANDS = {
    "shell-gpt": ("commands", "-- sgpt --no-cache {prompt}"),
    "smolagents": (
        "commands",
        "-- smolagent {prompt} --model-type OpenAIModel --model-id gpt-4o --tools",
    ),
    "gpt-po-translator": ("translator", "-- gpt-po-translator --folder locale --lang fr --bulk -y"),
    "aider": (
        "aider",
        "-- aider --model gpt-4o --yes-always --no-git --no-check-update --no-analytics "
        "--no-show-release-notes --message {prompt} one_request.py",
    ),
    "LightRAG": ("lightrag", "--own lightrag -- python lightrag_script.py {prompt}"),
}


def obstacle(name):
    for needed in (f".venv-{name}/installed", ".venv-aider/installed"):
        if not (ROOT / needed).exists():
            return f"run `make {needed}` first"
    if not shutil.which("unshare") or subprocess.run([*WITHOUT_NETWORK, "true"]).returncode:
        return "`unshare` cannot take the network away on this machine"
    return None


def versions_in(environment):
    return both_versions(
        python=ROOT / f".venv-{environment}" / "bin" / "python",
        wrapper=WITHOUT_NETWORK,
        TIKTOKEN_CACHE_DIR=str(next(ROOT.glob(VOCABULARIES))),
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        AIDER_ANALYTICS="false",
        DO_NOT_TRACK="1",
    )


def one_command():
    """Each application by its own command. LightRAG is a library, and so has a script."""
    for name, (environment, arguments) in COMMANDS.items():
        if reason := obstacle(environment):
            not_measured(name, reason)
            continue
        with versions_in(environment) as (ours, _):
            run = ours.audit(*shlex.split(arguments), limit=LIMIT)
        judge_bounds(name, run, seconds=30)
        if not run.stopped:
            reached = [handler["reached"] for handler in run.reach["handlers"]]
            counts = f"{sum(reached)} of {len(reached)}"
            judge(f"{name}, % of handlers", 100 * sum(reached) / len(reached), counts, at_least=80)
            judge(f"{name}, files changed", run.changed_files, run, at_most=0)


def beside_the_release():
    """0.2.0 takes no command, so both versions get a small factory."""
    for name in ("aider", "lightrag"):
        work = f"the audit of {name}'s factory"
        if reason := obstacle(name):
            not_measured(work, reason)
            continue
        with versions_in(name) as versions:
            ours, released = (each.audit(f"{name}_app:make_app", limit=LIMIT) for each in versions)
        judge_speed(work, ours, released, by="wall", at_least=5)
        show_findings(ours, released)


def main():
    one_command()
    beside_the_release()
