"""Times one call of `verify`, with whichever version of the plugin is on the path."""

import importlib
import json
import logging
import mmap
import os
import re
import time
from pathlib import Path

import httpx2
import hypothesis

from pytest_llmfault import LLMFault, SpecViolation

SETTINGS = hypothesis.settings(database=None, derandomize=True)
LAZY_IMPORTS = ["pytest_llmfault._verify.verify", "openai.resources", "anthropic.resources"]
MODEL_HOSTS = {"api.openai.com", "api.anthropic.com"}


def count_requests():
    """Counts every request that is built for a model, in memory that the forks share.

    A failed `verify` does not give their number. Wrapping `send` instead would put this file on
    the stack of each request, where it would be taken for the application.
    """
    counter, build = memoryview(mmap.mmap(-1, 8)).cast("Q"), httpx2.Request.__init__

    def counting(request, *args, **kwargs):
        build(request, *args, **kwargs)
        if request.url.host in MODEL_HOSTS:
            counter[0] += 1

    httpx2.Request.__init__ = counting
    return lambda: counter[0]


def cpu_with_forks():
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def verify(subject, options):
    with LLMFault() as llmfault:
        try:
            summary = llmfault.verify(
                subject.make_app, *subject.SPECS, settings=SETTINGS, **options
            )
        except SpecViolation as violation:
            scenarios = re.search(r"([\d,]+) scenario", str(violation))[1].replace(",", "")
            return "failed", int(scenarios), violation.findings
    # The search of 0.2.0 has no bound, so its summary has no such field.
    verdict = "passed" if getattr(summary, "complete", True) else "incomplete"
    return verdict, summary.scenarios, summary.warnings


def main(module, options, report):
    logging.disable()
    subject = importlib.import_module(module)
    for name in LAZY_IMPORTS:
        importlib.import_module(name)
    requests = count_requests()
    wall, cpu = time.monotonic(), cpu_with_forks()
    verdict, scenarios, findings = verify(subject, json.loads(options))
    result = {
        "call_wall": time.monotonic() - wall,
        "call_cpu": cpu_with_forks() - cpu,
        "verdict": verdict,
        "scenarios": scenarios,
        "requests": requests(),
        "rules": sorted({finding.rule for finding in findings}),
    }
    Path(report).write_text(json.dumps(result))
