"""Documents for the tests of reports."""

import asyncio
import json
import logging
import time
from collections import namedtuple
from contextlib import suppress
from pathlib import Path

import openai
import pybreaker

from pytest_llmfault import LLMFault, SpecViolation, faults
from pytest_llmfault._reports.blocks import Code, Section, Table
from pytest_llmfault._reports.document import Report
from pytest_llmfault._reports.entries import EntryBuilder
from pytest_llmfault._reports.fault_table import FaultTally
from pytest_llmfault._safety.text import Mask
from tests.sdks import achat, chat, claude

SAMPLE = Path(__file__).with_name("report-v1.json")
HOSTILE = '</script><!--<script><img src=x onerror="window.hit=1">\x1b[31m\u202e\ud800\x00'


Exhibit = namedtuple("Exhibit", "title record findings reproduction notes", defaults=("", ()))


def entry_of(name, outcome, shown):
    tally = FaultTally()
    tally.count(shown.record)
    entry = EntryBuilder(name, outcome, tally, Mask())
    entry.show(*shown)
    return entry.data()


def build_report(title, exhibits, sections=()):
    """A report with one scenario for each exhibit, which fails if it shows an error."""
    report = Report()
    for shown in exhibits:
        levels = {finding.level for finding in shown.findings}
        outcome = "failed" if "error" in levels else "warned" if levels else "passed"
        report.add(entry_of(shown.title, outcome, shown))
    return report.document(title, source="audit", sections=sections)


def sample():
    """A report as the first release wrote it. The file is never to be changed."""
    return json.loads(SAMPLE.read_text())


def exhibit(title, play, reproduction=""):
    with LLMFault() as llmfault:
        play(llmfault)
        try:
            findings = llmfault.check()
        except SpecViolation as violation:
            findings = violation.findings
    return Exhibit(title, llmfault._simulation.provider.record(), findings, reproduction)


def impatient(llmfault, prompt="Hi"):
    def ask(prompt):
        with suppress(openai.APIError):
            return chat(prompt, max_retries=0)
        logging.getLogger("app").warning("Trying again", extra={"prompt": prompt})
        time.sleep(0.5)
        with suppress(openai.APIError):
            return chat(prompt, max_retries=0)
        return claude(prompt)

    llmfault.inject(faults.rate_limit(retry_after=30), faults.hang(), target="openai")
    llmfault.run(ask, prompt)


def breaker(llmfault):
    guarded = pybreaker.CircuitBreaker(fail_max=1, reset_timeout=60)(chat)

    def ask(prompt):
        with suppress(pybreaker.CircuitBreakerError):
            return guarded(prompt, max_retries=0)
        return claude(prompt)

    llmfault.inject(faults.unavailable(), target="openai")
    llmfault.run(ask, "One")
    llmfault.run(ask, "Two")
    llmfault.clock.advance(60)
    llmfault.run(ask, "Three")


def tools(llmfault, message="The bank is slow"):
    def refund(order):
        return order

    async def dawdle():
        time.sleep(2)
        await achat()

    tool = llmfault.tool(refund, faults.tool_error(TimeoutError(message)))
    llmfault.run(tool, order=7)
    llmfault.run(tool, order=7)
    llmfault.run(dawdle)


def load(llmfault, clients=4):
    client = openai.AsyncOpenAI(max_retries=0)

    async def ask(prompt):
        with suppress(openai.APIError):
            return await achat(prompt, client=client)
        await asyncio.sleep(2)
        return await achat(prompt, client=client)

    llmfault.simulate(latency=1)
    llmfault.outage(duration=2)
    llmfault.load(ask, clients=clients, ramp=4)


def everything():
    """A document in which every field of the format has a value somewhere."""
    exhibits = [
        exhibit("impatient", impatient, "def test_again(llmfault): ...")._replace(
            notes=["A note."]
        ),
        exhibit("breaker", breaker),
        exhibit("tools", tools),
        exhibit("load", load),
    ]
    blocks = ["A paragraph.", Table(["Fault", "Attempts"], [["hang", "2"]]), Code("specs.Retry(2)")]
    return build_report("sample", exhibits, [Section("What it did", blocks)])


def ranked():
    """Findings whose ids, levels and impacts each give another order."""
    document = sample()
    kinds = [
        ("a-low", "error", "low"),
        ("b-medium", "error", "medium"),
        ("z-high", "error", "high"),
        ("y-high", "warning", "high"),
    ]
    first = document["findings"][0] | {"owner": "application"}
    findings = [first | {"rule": r, "level": level, "impact": i} for r, level, i in kinds]
    return document | {"findings": findings}
