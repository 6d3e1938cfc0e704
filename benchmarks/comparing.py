"""Runs the same `verify` or audit with this checkout and with 0.2.0, each in a new process.

Both get the applications in `benchmarks/subjects` and the fixtures of 0.2.0. That release comes
from the repository's history, which a shallow clone lacks.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.measuring import judge, not_measured

ROOT = Path(__file__).parents[1]
RELEASE, RELEASE_COMMIT = "0.2.0", "0c1e4a2"
OFFLINE = f"{(ROOT / 'tests' / 'offline.py').read_text()}\nblock_network()\n"
AUDIT = """
from pytest_llmfault._cli import main
*arguments, report = sys.argv[1:]
sys.exit(main(["audit", "--json", report, *arguments]))
"""
VERIFY = "import timed_verify; timed_verify.main(*sys.argv[1:])"


@dataclass(frozen=True)
class Run:
    """What a whole process and its forks cost, and what it found unless it was stopped."""

    wall: float
    cpu: float
    peak_mib: float  # of the largest process
    stopped: bool
    # The call of `verify` alone. For an audit or a stopped run, these are the whole process's too.
    call_wall: float
    call_cpu: float
    verdict: str = ""
    scenarios: int = 0
    requests: int = 0
    rules: list[str] = field(default_factory=list)
    reach: dict | None = None  # as in the JSON report
    changed_files: int = 0  # in its working folder and its home

    def __str__(self):
        if self.stopped:  # The forks that were killed are missing from what it used.
            return (
                f"stopped after {self.wall:.0f} s with no report; {self.peak_mib:,.0f} MiB or more"
            )
        cost = f"{self.wall:.1f} s, {self.cpu:.1f} s of CPU, {self.peak_mib:,.0f} MiB"
        work = f"{self.scenarios:,} scenarios, {self.requests:,} requests"
        return f"{self.verdict}; {work}; whole process {cost}"


@dataclass(frozen=True)
class Version:
    """One version of the plugin, and the Python that runs it."""

    package: Path
    subjects: Path
    python: str
    wrapper: tuple[str, ...]
    variables: dict[str, str]

    def verify(self, module, *, limit, **options):
        """Verifies the `make_app` of a module against its `SPECS`."""
        run, _, report = self._run(VERIFY, module, json.dumps(options), limit=limit)
        return run if run.stopped else replace(run, **report)

    def audit(self, *arguments, limit):
        run, output, report = self._run(AUDIT, *arguments, limit=limit)
        if run.stopped:
            return run
        scenarios, requests = counts_of_audit(report["summary"], output)
        rules = sorted({finding["rule"] for finding in report["findings"]})
        run = replace(run, reach=report.get("reach"))
        return replace(run, verdict="audited", scenarios=scenarios, requests=requests, rules=rules)

    def _run(self, code, *arguments, limit):
        """The code gets one more argument, the path for its report. No run sees another's files."""
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            work = shutil.copytree(self.subjects, scratch / "work")
            report, cost_file = scratch / "report.json", scratch / "cost.json"
            stopwatch = [
                sys.executable,
                ROOT / "benchmarks" / "stopwatch.py",
                cost_file,
                str(limit),
            ]
            command = [self.python, "-c", OFFLINE + code, *arguments, report]
            environment = self._environment(scratch)
            before = files_in(work, scratch / "home")
            process = subprocess.run(
                [*self.wrapper, *stopwatch, *command],
                cwd=work,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert process.returncode == 0, process.stderr
            cost = json.loads(cost_file.read_text())
            run = Run(**cost, call_wall=cost["wall"], call_cpu=cost["cpu"])
            run = replace(run, changed_files=len(before ^ files_in(work, scratch / "home")))
            if run.stopped:
                return run, process.stdout, None
            assert report.exists(), process.stdout + process.stderr
            return run, process.stdout, json.loads(report.read_text())

    def _environment(self, scratch):
        """It is built from nothing, so that no real key reaches an application."""
        (scratch / "home").mkdir()
        (scratch / "tmp").mkdir()
        return self.variables | {
            "PATH": os.environ["PATH"],
            "HOME": str(scratch / "home"),
            "TMPDIR": str(scratch / "tmp"),
            "PYTHONPATH": str(self.package),
            "PYTHONUTF8": "1",
            "ANTHROPIC_API_KEY": "dummy",
            "OPENAI_API_KEY": "dummy",
        }


def files_in(*folders):
    """Each path with its content, apart from Python's own caches."""
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {(path, path.read_bytes()) for path in paths if "__pycache__" not in path.parts}


def counts_of_audit(summary, output):
    """Its scenarios and requests, which 0.2.0 gives only in its text."""
    if "scenarios" in summary:
        return summary["scenarios"], summary["requests"]
    counts = re.search(r"([\d,]+)\s+scenarios,\s+with\s+([\d,]+)\s+simulated", output)
    return [int(count.replace(",", "")) for count in counts.groups()]


@contextmanager
def both_versions(python=sys.executable, wrapper=(), **variables):
    """Yields this checkout and the release. `wrapper` is a command that starts each process."""
    with tempfile.TemporaryDirectory() as folder:
        ours, released, subjects = (Path(folder, name) for name in ("ours", "released", "subjects"))
        shutil.copytree(ROOT / "pytest_llmfault", ours / "pytest_llmfault")
        shutil.copytree(ROOT / "benchmarks" / "subjects", subjects)
        extract_from_release(released, "pytest_llmfault")
        extract_from_release(subjects, "fixtures")
        # pip compiles what it installs, so users do not wait for that.
        subprocess.run([python, "-m", "compileall", "-q", folder], check=True)
        yield [
            Version(package, subjects, python, wrapper, variables) for package in (ours, released)
        ]


def extract_from_release(folder, path):
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, path], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def median_runs(versions, work, *, by, rounds):
    """Each version's median run by one measure. They take turns, so a busy spell slows both."""
    samples = [[work(version) for version in versions] for _ in range(rounds)]
    columns = zip(*samples, strict=True)
    return [sorted(runs, key=lambda run: getattr(run, by))[rounds // 2] for runs in columns]


def judge_speed(work, ours, released, *, by, at_least):
    """If the release was stopped, the true ratio is higher than the one shown."""
    now, then = getattr(ours, by), getattr(released, by)
    shown = [
        f"over {seconds:.0f} s" if run.stopped else f"{seconds:.1f} s"
        for run, seconds in ((ours, now), (released, then))
    ]
    judge(f"{work}, times as fast", then / now, " against ".join(shown), at_least=at_least)


def judge_bounds(work, run, *, seconds, mib=None):
    if run.stopped:
        not_measured(work, f"it was stopped after {run.wall:.0f} s")
        return
    judge(f"{work}, seconds", run.call_wall, "wall time", at_most=seconds)
    if mib:
        judge(f"{work}, MiB", run.peak_mib, "peak of the largest process", at_most=mib)


def require_verdict(work, run, verdict):
    """A search that was cut short, or that came to the wrong end, may be fast for that reason."""
    if run.verdict != verdict:
        not_measured(work, f"the result was {run.verdict or 'no report'}, and not {verdict}")


def show_findings(ours, released):
    """Shows whether speed was bought with findings."""
    for name, run in (("ours", ours), (RELEASE, released)):
        print(f"       {name + ':':<7}{run}")
        if not run.stopped:
            print(f"{'':14}rules: {', '.join(run.rules) or 'none'}")
    if not ours.stopped and (lost := sorted(set(released.rules) - set(ours.rules))):
        print(f"       Only {RELEASE} finds {', '.join(lost)}.")
    sys.stdout.flush()
