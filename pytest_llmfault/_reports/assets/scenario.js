// One finding, and one run.

const BADGES = {
  error: "✕ error",
  warning: "▲ warning",
  failed: "✕ failed",
  passed: "✓ passed",
  xfailed: "○ xfailed",
  skipped: "○ skipped",
};

const badge = (name) => el(`span.badge.${name}`, BADGES[name] ?? name);

function findingFacts(finding, fix) {
  const { site, cases } = finding;
  return facts([
    ["Expected", finding.expected],
    ["Observed", finding.observed + (cases > 1 ? ` (and ${count(cases - 1, "more case")})` : "")],
    ["At", site && el("code", `${site.file}:${site.line} in ${site.function}`)],
    ["Fix", fix],
  ]);
}

function historyView(history, findings) {
  const events = () => [
    timeline(history, findings),
    history.events_left_out > 0 &&
      el("p.quiet", `${count(history.events_left_out, "event")} left out, and counted in the metrics.`),
  ];
  if (history.loads.length) {
    return [history.loads.map(loadView), lazy("aside", "Timeline", events, findings.length > 0)];
  }
  const { length: flags } = history.metrics.flags;
  const title = ["Metrics", flags > 0 && el("span.quiet", ` ▲ ${count(flags, "flag")}`)];
  return [events(), history.attempts.length > 0 && lazy("aside", title, () => metricsView(history.metrics))];
}

function scenarioView(scenario, findings) {
  return [
    scenario.notes.map((note) => el("p.note", note)),
    scenario.history
      ? historyView(scenario.history, findings)
      : el("p.quiet", "This timeline was left out, to keep the report small. Run the test alone to see it."),
    scenario.reproduction && lazy("aside", "Reproduce", () => codeBlock(scenario.reproduction), true),
  ];
}

function testView(test, findings) {
  const hidden = test.runs - test.scenarios.length;
  return [
    test.failure && codeBlock(test.failure),
    test.scenarios.map((scenario, index) => {
      const own = findings.filter((finding) => finding.scenario === index);
      return [
        test.runs > 1 && el("h4", scenario.title),
        own.map((finding) => [
          el("p", badge(finding.level), " ", el("code", finding.rule), " ", finding.message,
            finding.caught && el("span.quiet", " It did not fail the test.")),
          findingFacts(finding, finding.fix),
        ]),
        scenarioView(scenario, own),
      ];
    }),
    hidden > 0 && el("p.quiet", `${count(hidden, "more run")} left out, and counted in the fault table.`),
  ];
}
