"""The page, in a real browser."""

import os
from itertools import combinations

import pytest

from pytest_llmfault._reports.document import Code, Section, Table, build_report
from pytest_llmfault._reports.page import to_html
from tests.reports import support
from tests.reports.support import HOSTILE, exhibit, sample

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built():
    """Made first, because Playwright keeps an event loop running in this thread."""
    sendable = HOSTILE.replace("\ud800", "")
    hostile = [
        exhibit(HOSTILE, lambda llmfault: support.impatient(llmfault, sendable), HOSTILE),
        exhibit("tools", lambda llmfault: support.tools(llmfault, HOSTILE)),
    ]
    blocks = [HOSTILE, Code(HOSTILE), Table([HOSTILE], [[HOSTILE]])]
    return {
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


def test_version_1_shows_everything(show):
    page = show(sample())
    headings = page.locator("h2").all_inner_texts()
    assert headings == ["Findings", "What it did", "Faults tested", "Scenarios"]
    assert "def test_again" in page.locator("#findings").inner_text()
    unfold(page)
    text = page.locator("#tests").inner_text()
    for words in ("breaker open 60 s", "tool_error", "blocked", "retry rate 50% is above 20%"):
        assert words in text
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
    for a, b in combinations(marks, 2):
        across = min(a["right"], b["right"]) > max(a["left"], b["left"])
        assert not (across and min(a["bottom"], b["bottom"]) > max(a["top"], b["top"]))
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


def test_without_scripts_it_is_text(show):
    assert "ERROR retry-after-ignored" in show(sample(), java_script_enabled=False).content()


def test_an_empty_report_claims_nothing(show):
    assert "No test sent a request" in show(build_report("", [])).locator("main").inner_text()
