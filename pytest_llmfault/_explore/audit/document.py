"""An audit as a report document, for `--json` and `--html`."""

from pytest_llmfault._explore.audit import tables
from pytest_llmfault._explore.audit.auditing import Audit
from pytest_llmfault._reports.document import Code, Exhibit, Section, Table, build_report
from pytest_llmfault._reports.figures import Data


def to_document(audit: Audit) -> Data:
    exhibits = [
        Exhibit(case.finding.rule, case.record, [case.finding], case.reproduction, case.notes)
        for case in audit.cases
    ]
    sections = [Section("Inferred policy", [about_the_test(audit), Code(audit.test), *audit.notes])]
    for conduct in audit.conducts:
        rows = [tables.cells(reaction) for reaction in conduct.reactions]
        sections.append(Section(tables.heading(conduct), [Table(tables.COLUMNS, rows)]))
        exhibits += (
            Exhibit(f"{conduct.target}: {tables.name_of(reaction.fault)}", reaction.record)
            for reaction in conduct.reactions
        )
    return build_report(f"Audit of {audit.factory}", exhibits, sections)


def about_the_test(audit: Audit) -> str:
    if audit.test_fails:
        return "As a test to paste. It fails until the findings are mended."
    return "As a test to paste. It states what the application does: check that you mean it."
