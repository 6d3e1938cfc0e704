// One finding, and one run.

const BADGES = {
  error: "✕ error",
  warning: "▲ warning",
  warned: "▲ warned",
  failed: "✕ failed",
  passed: "✓ passed",
  xfailed: "○ xfailed",
  skipped: "○ skipped",
};

const badge = (name) => el(`span.badge.${name}`, BADGES[name] ?? name);

// The page's writer has laid out the fields of each finding.
function findingFacts(finding) {
  return facts(finding.facts.map(([label, text, isCode]) => [label, isCode ? el("code", text) : text]));
}

function historyView(history, findings) {
  if (!history) return el("p.quiet", "This timeline was left out, to keep the report small. Run the test alone to see it.");
  const events = () => [
    timeline(history, findings),
    history.events_left_out > 0 &&
      el("p.quiet", `${count(history.events_left_out, "event")} left out, and counted in the metrics.`),
  ];
  if (history.loads.length) {
    const plots = history.loads.map((load) => loadView(load, history.outages ?? []));
    return [plots, lazy("aside", "Timeline", events, findings.length > 0)];
  }
  const { length: flags } = history.metrics.flags;
  const title = ["Metrics", flags > 0 && el("span.quiet", ` ▲ ${count(flags, "flag")}`)];
  return [events(), history.attempts.length > 0 && lazy("aside", title, () => metricsView(history.metrics))];
}

function scenarioView(test, scenario, findings) {
  return [
    test.runs > 1 && el("h4", scenario.title),
    findings.map((finding) => [
      el("p", badge(finding.level), " ", el("code", finding.rule), " ", finding.message,
        finding.caught && el("span.quiet", " It did not fail the test.")),
      findingFacts(finding),
    ]),
    scenario.notes.map((note) => el("p.note", note)),
    historyView(scenario.history, findings),
    scenario.reproduction && [el("h4", "Reproduce"), codeBlock(scenario.reproduction)],
  ];
}

// With a `kind` of fault, a sweep shows the command for that fault, and no run with another.
function testView(test, findings, kind) {
  const command = test.command && test.command + (test.sweep_of ? kind ?? "all" : "");
  const shown = test.scenarios.filter((scenario) => !kind || !test.sweep_of || scenario.reproduction === command);
  const hidden = test.runs - shown.length;
  return [
    test.failure && (noun === "test" ? codeBlock(test.failure) : el("p.note", test.failure)),
    test.broke?.[kind] && el("p.note", `With ${kind}, the application broke ${test.broke[kind].join(", ")}.`),
    command && [el("h4", test.sweep_of ? `Sweep this test with ${kind ?? "every fault"}` : "Run this test"), codeBlock(command)],
    shown.map((scenario) => {
      const own = findings.filter((finding) => test.scenarios[finding.scenario] === scenario);
      return scenarioView(test, scenario.reproduction === command ? { ...scenario, reproduction: null } : scenario, own);
    }),
    hidden > 0 && el("p.quiet", `${count(hidden, shown.length ? "more run" : "run")} left out, and counted in the fault table.`),
  ];
}
