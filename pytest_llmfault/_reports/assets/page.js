// Adds to the page what needs a script. Only what is open is built, so thousands of tests cost no
// more than their data.

const report = JSON.parse(document.getElementById("document").textContent);
const noun = report.source === "pytest" ? "test" : "scenario";
const findingsByTest = Map.groupBy(report.findings, (finding) => report.tests[finding.test]);
const findingsOf = (test) => findingsByTest.get(test) ?? [];
const kindsOf = (row) => [...Object.keys(row.tested), ...(row.alike ?? [])];

function addThemeButton() {
  function switchTheme() {
    const { style } = document.documentElement;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  }
  document.querySelector("header .heading").append(el("button", { onclick: switchTheme }, "◐ Theme"));
}

function addTimelines() {
  for (const slot of document.querySelectorAll(".scripted")) {
    const row = slot.closest("details");
    const finding = report.findings[slot.dataset.finding];
    const test = report.tests[finding?.test ?? slot.dataset.test];
    const build = () => {
      if (!row.open) return;
      row.removeEventListener("toggle", build);
      const view = finding ? historyView(test.scenarios[finding.scenario].history, [finding]) : testView(test, findingsOf(test));
      slot.replaceChildren(el("div", view));
    };
    row.addEventListener("toggle", build);
    build();
  }
}

// One tab stop for the whole table, within which the arrow keys move.
function addCellKeys(cells) {
  if (cells.length) cells[0].tabIndex = 0;
  document.querySelector(".matrix")?.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    const column = event.target.parentNode.cellIndex;
    const line = /Up|Down/.test(event.key) ? cells.filter((cell) => cell.parentNode.cellIndex === column) : cells;
    const next = line[line.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
}

// With a `cell` of the fault table, the row is about that fault alone.
function testRow(test, cell, isOpen) {
  const findings = findingsOf(test);
  const kinds = [...new Set(test.targets.flatMap(kindsOf))];
  const about = [
    test.sweep_of && "sweep",
    test.runs > 1 && count(test.runs, "run"),
    kinds.length > 3 ? count(kinds.length, "fault kind") : kinds.join(", "),
  ];
  const summary = [
    badge(test.outcome),
    el("code", test.sweep_of ?? test.id),
    el("span.quiet", about.filter(Boolean).join(" · ")),
  ];
  return lazy("row", summary, () => testView(test, findings, cell?.kind), isOpen);
}

// Whether a test matches one word of the filter.
function matcher(test) {
  const findings = findingsOf(test);
  // A report of release 0.1.0 has the statuses only in its timelines.
  const attempts = test.scenarios.flatMap((scenario) => scenario.history?.attempts ?? []);
  const statuses = [...test.targets.flatMap((row) => row.statuses ?? []), ...attempts.map((attempt) => attempt.status)];
  const name = test.id.toLowerCase();
  const text = [
    name,
    test.sweep_of,
    test.outcome,
    test.failure,
    statuses,
    test.targets.map((row) => [row.target, kindsOf(row)]),
    findings.map((each) => [each.rule, each.impact && `${each.impact} impact`, each.owner, each.at?.file, each.site?.file, each.observed]),
  ].flat(3).join(" ").toLowerCase();
  const levels = new Set(findings.map((finding) => finding.level));
  if (test.outcome === "failed") levels.add("error");
  if (test.outcome === "warned" || test.flags.length) levels.add("warning");
  return (word) => {
    // As mere text, "error" would match every test that met a server_error and handled it.
    const level = word.match(/^(error|warning)s?$/)?.[1];
    return level ? levels.has(level) : text.includes(word);
  };
}

function addTestList(section) {
  const matchers = new Map(report.tests.map((test) => [test, matcher(test)]));
  const weight = (test) => (test.outcome === "failed" ? 0 : findingsOf(test).length ? 1 : 2);
  const ordered = [...report.tests].sort((a, b) => weight(a) - weight(b));
  const results = el("div.card");
  const status = el("span.quiet", { role: "status" });
  const placeholder = "Filter by name, level, rule, fault, status or target";
  const search = el("input", { type: "search", placeholder, "aria-label": placeholder, oninput: () => filter() });
  const reset = el("button", { onclick: () => show(null) }, "Reset");
  let cell = null;
  const rowOf = (test) => test.targets.find((row) => row.target === cell.target && kindsOf(row).includes(cell.kind));
  function filter() {
    const wanted = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = ordered.filter((test) => wanted.every(matchers.get(test)) && (!cell || rowOf(test)));
    if (cell) found.sort((a, b) => rowOf(b).broken.includes(cell.kind) - rowOf(a).broken.includes(cell.kind));
    status.textContent = count(found.length, noun) + (cell ? ` with ${cell.kind} on ${cell.target}` : "");
    reset.disabled = !wanted.length && !cell;
    const row = (test, index) => testRow(test, cell, Boolean(cell) && index === 0);
    results.replaceChildren(found.length ? paged(found, 50, row) : el("p.empty", "Nothing matches."));
  }
  function show(chosen) {
    [cell, search.value] = [chosen, ""];
    filter();
    section.scrollIntoView();
    (results.querySelector("details[open] > summary") ?? search).focus({ preventScroll: true });
  }
  filter();
  const { runs, timelines } = report.summary;
  const rest = `${figure(timelines)} of ${count(runs, "run")} have a timeline here. All of them count in the fault table.`;
  section.querySelector(".scriptless").replaceWith(
    el("div", el("div.filter", search, reset, status), results, timelines < runs && el("p.quiet", rest)),
  );
  return show;
}

document.body.prepend(patterns());
addThemeButton();
for (const block of document.querySelectorAll(".code")) addCopyButton(block);
addTimelines();
if (report.tests.length) {
  const show = addTestList(document.getElementById("tests"));
  const cells = [...document.querySelectorAll("button.cell")];
  for (const cell of cells) cell.addEventListener("click", () => show(cell.dataset));
  addCellKeys(cells);
}
