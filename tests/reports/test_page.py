"""The page, in a real browser."""

import http.server
import json
import os
import subprocess
import sys
import threading
from itertools import combinations
from pathlib import Path

import pytest

from pytest_llmfault._reports.blocks import Code, Section, Table
from pytest_llmfault._reports.page import to_html
from tests.reports import support
from tests.reports.support import HOSTILE, build_report, exhibit, sample
from tests.sdks import chat

pytestmark = pytest.mark.slow

APP = """
import openai

client = openai.OpenAI(max_retries=1, timeout=9)

def ask(prompt):
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model="gpt-4o", messages=messages)
    return reply.choices[0].message.content

def make_app():
    return ask
"""


def audited_and_swept(folder):
    (folder / "app.py").write_text(APP)
    (folder / "test_app.py").write_text("import app\ndef test_it(llmfault): app.ask('Hi')")
    commands = {
        "audit": "pytest_llmfault audit app:make_app --policy --json audit.json",
        "sweep": "pytest --llmfault-sweep --llmfault-json=sweep.json",
    }
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    for command in commands.values():
        subprocess.run([sys.executable, "-m", *command.split()], cwd=folder, env=environment)
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in commands}


def healed(llmfault):
    """All three requests share one instant."""
    llmfault.run(chat, "Before")
    llmfault.outage()
    llmfault.run(chat, "During", max_retries=0)
    llmfault.heal()
    llmfault.run(chat, "After")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Made first, because Playwright keeps an event loop running in this thread."""
    sendable = HOSTILE.replace("\ud800", "")
    hostile = [
        exhibit(HOSTILE, lambda llmfault: support.impatient(llmfault, sendable), HOSTILE),
        exhibit("tools", lambda llmfault: support.tools(llmfault, HOSTILE)),
    ]
    blocks = [HOSTILE, Code(HOSTILE), Table([HOSTILE], [[HOSTILE]])]
    return {
        **audited_and_swept(tmp_path_factory.mktemp("app")),
        "healed": build_report("", [exhibit("healed", healed)]),
        "hostile": build_report(HOSTILE, hostile, [Section(HOSTILE, blocks)]),
        "crowd": build_report("", [exhibit("crowd", lambda llmfault: support.load(llmfault, 40))]),
    }


@pytest.fixture(scope="module")
def browser(built):
    if not os.environ.get("CI"):
        pytest.importorskip("playwright")
    from tests.reports.browser import chromium, find_chromium

    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Opens a document, and afterwards requires that the page raised and fetched nothing."""
    trouble, pages = [], []

    def open_page(document, **options):
        file = tmp_path / "report.html"
        file.write_text(to_html(document), encoding="utf-8")
        page = browser.new_page(**options)
        pages.append(page)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda r: r.url == file.as_uri() or trouble.append(r.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []


def unfold(page):
    while (closed := page.locator("details:not([open]) > summary")).count():
        closed.first.click()
        page.wait_for_function("() => !document.querySelector('details[open] > :only-child')")


def boxes(marks):
    return marks.evaluate_all("nodes => nodes.map(node => node.getBoundingClientRect().toJSON())")


def overlap(a, b):
    across = min(a["right"], b["right"]) > max(a["left"], b["left"])
    return across and min(a["bottom"], b["bottom"]) > max(a["top"], b["top"])


def test_version_1_shows_everything(show):
    page = show(sample())
    headings = page.locator("h2").all_inner_texts()
    assert headings == ["Findings", "What it did", "Faults tested", "Scenarios"]
    assert "def test_again" in page.locator("#findings").inner_text()
    unfold(page)
    text = page.locator("#tests").inner_text()
    for words in ("breaker open 60 s", "tool_error", "blocked", "retry rate 50% is above 20%"):
        assert words in text
    page.locator("#tests .plot rect.bad[x]").first.wait_for()
    assert page.locator("#tests .plot > svg").count() == 3
    assert page.locator("#tests .plot > svg > rect.bad").count() == 2


def test_a_short_wait_shows_beside_a_long_hang(show):
    timeline = show(sample()).locator(".timeline", has_text="hang").first
    first, hang, fallback = boxes(timeline.locator(".step"))
    assert timeline.locator(".wait").inner_text() == "0.5 s"
    assert 40 < hang["left"] - first["right"] < hang["width"]
    assert fallback["top"] > hang["bottom"]
    assert timeline.locator(".evidence").count() == 2


def test_concurrent_events_never_overlap(show, built):
    page = show(built["crowd"])
    unfold(page)
    marks = boxes(page.locator("#tests .mark"))
    assert len(marks) > 30
    assert not any(overlap(a, b) for a, b in combinations(marks, 2))
    assert "events left out" in page.locator("#tests").inner_text()


def test_text_stays_text(show, built):
    page = show(built["hostile"])
    unfold(page)
    for mark in page.locator(".mark").all():
        mark.click()
    assert page.locator("img").count() == 0
    assert page.evaluate("window.hit") is None
    assert page.locator("h1").inner_text().endswith(r'hit=1">\x1b[31m\u202e\ud800\x00')


def test_the_keyboard_reaches_events_and_faults(show):
    page = show(sample())
    timeline = page.locator(".timeline", has_text="hang").first
    timeline.locator(".mark[tabindex='0']").focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    assert "Retry-After\n30 s" in timeline.locator(".detail").inner_text()

    page.locator(".cell[tabindex='0']").focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    assert page.locator("#tests summary code").all_inner_texts() == ["breaker", "load"]


def test_the_theme_follows_the_system_and_the_button(show):
    page = show(sample(), color_scheme="dark")
    colour = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(colour) == "rgb(18, 20, 23)"
    page.get_by_role("button", name="Theme").click()
    assert page.evaluate(colour) == "rgb(246, 246, 243)"


def test_five_thousand_tests_build_only_what_shows(show):
    document = sample()
    document["tests"] += [document["tests"][1] | {"id": f"test_{n}_"} for n in range(5000)]
    page = show(document)
    assert page.locator("*").count() < 2000
    page.get_by_role("searchbox").fill("test_4321_")
    page.locator("#tests summary").click()
    page.locator("#tests .breaker").wait_for()
    assert page.get_by_role("status").inner_text() == "1 scenario"


def test_a_phone_needs_no_sideways_scrolling(show):
    page = show(sample(), viewport={"width": 390, "height": 800})
    unfold(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("policy", ["script-src 'self'", "default-src 'none'"])
def test_a_server_that_forbids_scripts_still_shows_the_text(browser, built, policy):
    body = to_html(built["audit"]).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Security-Policy", policy)
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            server.shutdown()
            assert page.locator(".timeline").count() == 0
            text = page.locator("main").inner_text()
            for words in (
                "bad-reply-accepted",
                "def test_bad_reply",
                "def test_policy",
                "need scripts",
            ):
                assert words in text
            folded = page.locator("article", has_text="unexpected-error")
            folded.locator("summary").first.click()
            assert "def test_unexpected_error" in folded.inner_text()


def test_an_audit_shows_no_broken_scenario_as_passed(show, built):
    page = show(built["audit"])
    for fault, outcome, is_broken in (
        ("quota_exhausted", "warned", False),
        ("html_body", "failed", True),
    ):
        row = page.locator("#tests summary", has_text=f"gpt-4o: {fault}")
        assert outcome in row.locator(".badge").inner_text()
        assert page.locator(f".cell.broken[data-kind={fault}]").count() == is_broken
    assert "passed" in page.locator("#tests summary", has_text="gpt-4o: auth_error").inner_text()
    marked = page.locator("tr.marked > th").all_inner_texts()
    assert "max_tokens ! finding" in marked
    assert not any("auth_error" in each for each in marked)


def test_findings_come_worst_first(show):
    page = show(support.ranked())
    rules = page.locator("#findings h3 code").all_inner_texts()
    assert rules == ["z-high", "y-high", "b-medium", "a-low"]


def test_each_cell_of_a_sweep_leads_to_the_command_for_its_fault(show, built):
    page = show(built["sweep"])
    cells = page.locator("button.cell").all()
    assert len(cells) > 30
    assert page.locator("button.cell", has_text="≈").count() == 0  # Each kind is really run.
    for cell in cells:
        cell.click()
        opened = page.locator("#tests details[open]").first
        name, kind = opened.locator("summary code").inner_text(), cell.get_attribute("data-kind")
        assert name == "test_app.py::test_it"
        assert opened.locator("pre").all_inner_texts() == [f"pytest {name} --llmfault-sweep={kind}"]
        if "broken" in cell.get_attribute("class"):
            assert f"With {kind}, the application broke " in opened.inner_text()
    assert "llmfault-sweep::" not in page.locator("main").inner_text()


def test_a_phone_can_read_the_plot_and_the_names_of_rows(show, built):
    page = show(built["crowd"], viewport={"width": 390, "height": 800})
    unfold(page)
    labels = page.locator("#tests .plot text")
    labels.first.wait_for()
    drawn = boxes(labels)
    assert min(box["height"] for box in drawn) >= 11
    assert not any(overlap(a, b) for a, b in combinations(drawn, 2))
    page.locator("#faults .wide").evaluate("table => table.scrollLeft = 5000")
    (name,) = boxes(page.locator(".matrix tbody th"))
    assert page.locator("#faults .wide").evaluate("table => table.scrollLeft") > 300
    assert 0 < name["left"] < name["right"] < 200


def test_an_outage_is_marked_over_the_requests_that_it_hit(show, built):
    page = show(built["healed"])
    unfold(page)
    (bar,) = boxes(page.locator("#tests .outage"))
    steps = boxes(page.locator("#tests .step"))
    inside = [bar["left"] < (step["left"] + step["right"]) / 2 < bar["right"] for step in steps]
    assert inside == [False, True, False]

    page = show(built["crowd"])
    unfold(page)
    plot = page.locator("#tests .plot > svg").first
    plot.locator("rect.down").wait_for()
    (band,), failed = boxes(plot.locator("rect.down")), boxes(plot.locator("rect.bad"))
    assert band["left"] == pytest.approx(failed[0]["left"], abs=3)
    assert band["right"] == pytest.approx(failed[-1]["right"], abs=3)


def test_events_that_are_left_out_leave_gaps(show, built):
    page = show(built["crowd"])
    unfold(page)
    gaps = [int(text.split()[1]) for text in page.locator("#tests .gap").all_inner_texts()]
    history = built["crowd"]["tests"][0]["scenarios"][0]["history"]
    assert sum(gaps) == history["events_left_out"] > 0


def test_the_filter_knows_levels_and_statuses_and_resets(show):
    page = show(sample())
    names, reset = page.locator("#tests summary code"), page.get_by_role("button", name="Reset")
    everything = names.all_inner_texts()
    assert reset.is_disabled()
    for word, expected in {"429": ["impatient"], "ERROR": ["impatient", "tools"]}.items():
        page.get_by_role("searchbox").fill(word)
        assert names.all_inner_texts() == expected
    page.get_by_role("searchbox").fill("warning")
    assert "load" in names.all_inner_texts()
    assert "breaker" not in names.all_inner_texts()
    page.locator("button.cell").first.click()
    reset.click()
    assert names.all_inner_texts() == everything


def test_each_timeline_has_its_legend_and_each_section_a_link(show):
    page = show(sample(), viewport={"width": 1240, "height": 400})
    legend = page.locator(".timeline", has_text="hang").first.locator(".legend").inner_text()
    assert "the wait before a retry" in legend
    assert "breaker" not in legend
    links = page.locator("nav a")
    assert links.all_inner_texts() == page.locator("h2").all_inner_texts()
    links.nth(2).click()
    (bar,), (title,) = boxes(page.locator("nav")), boxes(page.locator("#faults h2"))
    assert bar["top"] == 0
    assert bar["bottom"] <= title["top"] < 100


def test_copied_turns_back_into_copy(show):
    page = show(sample(), permissions=["clipboard-read", "clipboard-write"])
    block = page.locator(".code", has_text="def test_again").first
    block.get_by_role("button").click()
    block.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == "def test_again(llmfault): ..."
    block.get_by_text("Copy", exact=True).wait_for()


def test_an_empty_report_claims_nothing(show):
    assert "No test sent a request" in show(build_report("", [])).locator("main").inner_text()
