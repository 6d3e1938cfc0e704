// The page. Only what is open is built, so thousands of tests cost no more than their data.

const report = JSON.parse(document.getElementById("document").textContent);
const noun = report.source === "pytest" ? "test" : "scenario";
const Nouns = report.source === "pytest" ? "Tests" : "Scenarios";
const findingsOf = Map.groupBy(report.findings, (finding) => report.tests[finding.test]);

function header() {
  const { tests, failed, runs, errors, warnings } = report.summary;
  const { targets } = report.faults;
  const tested = targets.reduce((sum, row) => sum + Object.keys(row.tested).length, 0);
  const never = targets.reduce((sum, row) => sum + row.never.length, 0);
  const tile = (href, look, value, label) => el(`a.tile.${look}`, { href }, el("b", value), el("span", label));
  function switchTheme() {
    const { style } = document.documentElement;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  }
  return el(
    "header",
    el("div.heading",
      el("h1", el("span.quiet", "llmfault report "), report.title),
      el("button", { onclick: switchTheme }, "◐ Theme")),
    el("nav.tiles",
      tile("#findings", errors ? "error" : "", figure(errors), errors === 1 ? "error" : "errors"),
      tile("#findings", warnings ? "warning" : "", figure(warnings), warnings === 1 ? "warning" : "warnings"),
      tile("#faults", "", `${figure(tested)} of ${figure(tested + never)}`, `faults tested, on ${count(targets.length, "target")}`),
      tile("#tests", "", `${figure(failed)} of ${figure(tests)}`, `${noun}s failed, in ${count(runs, "run")}`)),
  );
}

function ruleCard(findings, index) {
  const { level, rule, message, fix } = findings[0];
  const caseOf = (finding, place) => {
    const test = report.tests[finding.test];
    const build = () => [
      findingFacts(finding, finding.fix !== fix && finding.fix),
      scenarioView(test.scenarios[finding.scenario], [finding]),
    ];
    // One test may break a rule in several ways.
    const { title } = test.scenarios[finding.scenario];
    const isShared = findingsOf.get(test).some((other) => other !== finding && other.rule === rule);
    const summary = [el("code", test.id), isShared && el("span.quiet", title)];
    return lazy("row", summary, build, place === 0 && index < 2 && level === "error");
  };
  return el(
    `article.card.${level}`,
    el("div.top", el("h3", badge(level), el("code", rule), el("span", message)), facts([["Fix", fix]])),
    paged(findings, 5, caseOf),
  );
}

function findingsSection() {
  const open = report.findings.filter((finding) => !finding.caught);
  const rules = [...Map.groupBy(open, (finding) => `${finding.level} ${finding.rule}`).values()];
  const cards = rules.map(ruleCard);
  const explained = (test) => findingsOf.get(test)?.some((finding) => finding.level === "error");
  const others = report.tests.filter((test) => test.outcome === "failed" && !explained(test));
  const flagged = report.tests.filter((test) => test.flags.length);
  const card = (level, label, title, tests) =>
    el(`article.card.${level}`, el("div.top", el("h3", badge(label), title)), paged(tests, 5, testRow));
  const errors = rules.filter(([first]) => first.level === "error").length;
  if (others.length) cards.splice(errors, 0, card("error", "failed", `Other ${noun}s that failed`, others));
  if (flagged.length) cards.push(card("warning", "warning", "Load runs with high rates or slow calls", flagged));
  const nothing = report.tests.length ? "✓ No findings." : "No test sent a request through llmfault.";
  return el("section", { id: "findings" }, el("h2", "Findings"), cards.length ? cards : el("p.card.empty", nothing));
}

function faultCell(row, { kind }, show) {
  const times = row.tested[kind];
  if (!times) {
    const label = `${kind}: never tested`;
    return el("td", row.never.includes(kind) && el("span.never", { role: "img", title: label, "aria-label": label }));
  }
  const isBroken = row.broken.includes(kind);
  const label = `${kind} on ${row.target}: fired ${count(times, "time")}${isBroken ? ", and led to an error" : ""}`;
  const attributes = { title: label, "aria-label": label, tabindex: -1, onclick: () => show(row.target, kind) };
  return el("td", el(`button.cell.${isBroken ? "broken" : ""}`, attributes, isBroken ? "✕" : "●"));
}

// One tab stop for the whole table, within which the arrow keys move.
function moveBetweenCells(table) {
  const cells = [...table.querySelectorAll(".cell")];
  if (cells.length) cells[0].tabIndex = 0;
  table.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    const column = event.target.parentNode.cellIndex;
    const line = /Up|Down/.test(event.key) ? cells.filter((cell) => cell.parentNode.cellIndex === column) : cells;
    const next = line[line.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
  return table;
}

function faultsSection(show) {
  const { kinds, targets } = report.faults;
  if (!targets.length) return null;
  const groups = [...Map.groupBy(kinds, (kind) => kind.group)];
  const rows = targets.map((row) => {
    const tested = Object.keys(row.tested).length;
    return el("tr",
      el("th", { scope: "row", title: count(row.requests, "request") }, el("code", row.target)),
      el("td.share", `${tested}/${tested + row.never.length}`),
      kinds.map((kind) => faultCell(row, kind, show)));
  });
  const table = el("table.matrix",
    el("colgroup", { span: 2 }),
    groups.map(([, members]) => el("colgroup.group", { span: members.length })),
    el("thead",
      el("tr", el("td", { colspan: 2, rowspan: 2 }),
        groups.map(([name, members]) => el("th.group", { scope: "colgroup", colspan: members.length }, name))),
      el("tr", kinds.map(({ kind }) => el("th.kind", { scope: "col" }, el("span", kind))))),
    el("tbody", rows));
  const legend = el("p.legend",
    el("span", el("span.cell", "●"), "tested"),
    el("span", el("span.cell.broken", "✕"), "tested, and led to an error"),
    el("span", el("span.never"), "never tested"));
  return el("section", { id: "faults" }, el("div.heading", el("h2", "Faults tested"), legend),
    el("div.card.wide", moveBetweenCells(table)));
}

function extraSection({ title, blocks }) {
  const blockView = (block) => {
    if (block.type === "code") return codeBlock(block.text);
    if (block.type !== "table") return el("p", block.text);
    return el("div.card.wide", el("table.plain",
      el("thead", el("tr", block.columns.map((name) => el("th", { scope: "col" }, name)))),
      el("tbody", block.rows.map((row) => el("tr", row.map((text) => el("td", text)))))));
  };
  return el("section", el("h2", title), blocks.map(blockView));
}

function testRow(test) {
  const findings = findingsOf.get(test) ?? [];
  const kinds = [...new Set(test.targets.flatMap((row) => Object.keys(row.tested)))];
  const about = [test.runs > 1 && count(test.runs, "run"), kinds.length > 3 ? count(kinds.length, "fault kind") : kinds.join(", ")];
  const summary = [badge(test.outcome), el("code", test.id), el("span.quiet", about.filter(Boolean).join(" · "))];
  return lazy("row", summary, () => testView(test, findings));
}

function testsSection() {
  const words = new Map(report.tests.map((test) => {
    const faults = test.targets.flatMap((row) => [row.target, ...Object.keys(row.tested).map((kind) => `${row.target}:${kind};`)]);
    const rules = (findingsOf.get(test) ?? []).map((finding) => finding.rule);
    return [test, [test.id, test.outcome, ...faults, ...rules].join(" ").toLowerCase()];
  }));
  const ordered = [...report.tests].sort((a, b) => (b.outcome === "failed") - (a.outcome === "failed"));
  const results = el("div.card");
  const status = el("span.quiet", { role: "status" });
  const placeholder = "Filter by name, outcome, target, fault or rule";
  const search = el("input", { type: "search", placeholder, "aria-label": placeholder, oninput: filter });
  function filter() {
    const wanted = search.value.toLowerCase().split(/\s+/);
    const found = ordered.filter((test) => wanted.every((word) => words.get(test).includes(word)));
    status.textContent = count(found.length, noun);
    results.replaceChildren(found.length ? paged(found, 50, testRow) : el("p.empty", "Nothing matches."));
  }
  filter();
  const { runs, timelines } = report.summary;
  const node = el("section", { id: "tests" },
    el("div.heading", el("h2", Nouns), el("div.filter", status, search)),
    results,
    el("p.quiet",
      "In a timeline, each shaded band is one instant, with its events in order. Time passes between the bands, ",
      "on a log scale. ◆ marks evidence. Tiers and breakers are inferred from the traffic. ",
      timelines < runs && `${figure(timelines)} of ${count(runs, "run")} have a timeline here; all count in the fault table.`));
  function show(target, kind) {
    search.value = `${target}:${kind};`;
    filter();
    search.focus();
  }
  return { node, show };
}

const testList = testsSection();
document.body.append(
  patterns(),
  header(),
  el("main", findingsSection(), report.sections.map(extraSection), faultsSection(testList.show), report.tests.length > 0 && testList.node),
);
