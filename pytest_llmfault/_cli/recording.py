"""The audit's `--record`: makes one healthy call for real, and keeps it in the cassette."""

import sys
from pathlib import Path

from pytest_llmfault._audit.recording import record_one_call
from pytest_llmfault._cli.audit_jobs import AuditJob
from pytest_llmfault._cli.audit_setting import apply_entries, project_for, set_up_for, silenced
from pytest_llmfault._cli.console import writing
from pytest_llmfault._cli.worker import in_worker
from pytest_llmfault._explorer.prompts import checked
from pytest_llmfault._harness.harness import LLMFault, simulation_of
from pytest_llmfault._safety.files import check_writable, replace_file
from pytest_llmfault._safety.text import plain
from pytest_llmfault._simulation.project import using
from pytest_llmfault._workspace import Interrupts


def record_if_asked(job: AuditJob) -> None:
    mode, cassette = job.arguments.record, job.cassette
    if cassette is None or mode in (None, "none") or (mode == "once" and cassette.exists()):
        return
    with writing(cassette):  # This comes before the call is paid for.
        cassette.parent.mkdir(parents=True, exist_ok=True)
        check_writable(cassette)
    print(plain(f"Recording one real call of {job.named.name}..."), file=sys.stderr, flush=True)

    def work(interrupts: Interrupts) -> bytes:
        return _recorded(job, cassette)

    # The worker's changes to files are undone, so it sends back what the cassette has become.
    data, interrupt = in_worker(work, job.arguments.allow_host, needs_network=True)
    with writing(cassette):
        replace_file(cassette, data)
    print(plain(f"Wrote {job.arguments.cassette}"), file=sys.stderr)
    if interrupt:
        raise interrupt


def _recorded(job: AuditJob, cassette: Path) -> bytes:
    prompt = checked(job.arguments.prompt or None)[0]
    with set_up_for(job), silenced(), using(project_for(job)):
        with LLMFault(cassette=cassette, record=job.arguments.record) as llm:
            apply_entries(llm, job)
            record_one_call(simulation_of(llm), job.named, prompt)
        return cassette.read_bytes()
