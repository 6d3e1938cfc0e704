// A load run: its rates over time, and its metrics.

const PLOT = { width: 1100, height: 104, left: 52, right: 20, top: 8, bottom: 22 };

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((step) => step * power >= value) * power;
}

// `draw` is given the scales: from a bucket's index to x, and from a value to y.
function chart(load, title, legend, highest, format, draw) {
  const buckets = load.series.requests_ok.length;
  const x = (index) => PLOT.left + (index / Math.max(buckets, 10)) * (PLOT.width - PLOT.left - PLOT.right);
  const y = (value) => PLOT.top + (1 - value / highest) * PLOT.height;
  const levels = [0, highest / 2, highest].map((value) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.width - PLOT.right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const ticks = [];
  for (let index = 0; index <= buckets; index += roundUp(Math.max(buckets / 10, 1))) {
    const label = seconds(load.started + index * load.bucket_seconds);
    ticks.push(svg("text", { x: x(index), y: y(0) + 16, "text-anchor": "middle" }, label));
  }
  const viewBox = `0 0 ${PLOT.width} ${PLOT.top + PLOT.height + PLOT.bottom}`;
  return el(
    "figure.plot",
    el("figcaption", el("b", title), legend),
    svg("svg", { viewBox, role: "img", "aria-label": title }, levels, ticks, draw(x, y)),
  );
}

function bars(load, title, layers) {
  const rates = layers.map(([name]) => load.series[name].map((n) => n / load.bucket_seconds));
  const totals = rates[0].map((_, index) => rates.reduce((sum, rate) => sum + rate[index], 0));
  const legend = layers.map(([, label, look]) =>
    el("span", svg("svg", { width: 12, height: 12 }, svg("rect", { class: look, width: 12, height: 12 })), label),
  );
  return chart(load, title, legend, roundUp(Math.max(...totals) || 1), figure, (x, y) =>
    totals.map((_, index) => {
      let base = 0;
      return layers.map(([, label, look], layer) => {
        const rate = rates[layer][index];
        base += rate;
        const shape = { x: x(index) + 0.5, width: x(1) - x(0) - 1.5, y: y(base), height: y(0) - y(rate) };
        const hint = `${seconds(load.started + index * load.bucket_seconds)}: ${figure(rate)} ${label} a second`;
        return rate > 0 && svg("rect", { class: look, ...shape }, svg("title", {}, hint));
      });
    }),
  );
}

function success(load) {
  const { requests_ok: ok, requests_failed: failed } = load.series;
  const shares = ok.map((n, index) => [index + 0.5, n / (n + failed[index])]).filter(([, share]) => share >= 0);
  return chart(load, "Requests that succeeded", null, 1, percent, (x, y) => [
    svg("polyline", { class: "trend", points: shares.map(([at, share]) => `${x(at)},${y(share)}`).join(" ") }),
    shares.map(([at, share]) =>
      svg("circle", { class: "good", cx: x(at), cy: y(share), r: 2.5 }, svg("title", {}, percent(share))),
    ),
  ]);
}

// Patterns tell the series apart where colour does not.
function patterns() {
  const tile = { width: 5, height: 5, patternUnits: "userSpaceOnUse" };
  return svg(
    "svg",
    { class: "patterns", "aria-hidden": "true" },
    svg("pattern", { id: "hatch", patternTransform: "rotate(45)", ...tile }, svg("rect", { width: 2, height: 5 })),
    svg("pattern", { id: "dots", ...tile }, svg("circle", { cx: 2.5, cy: 2.5, r: 1.2 })),
  );
}

function metricsView(metrics) {
  const time = (value) => value != null && seconds(value);
  const tiers = Object.entries(metrics.tiers).map(([name, share]) => `${name} ${percent(share)}`);
  const figures = [
    ["Calls", figure(metrics.calls)],
    ["Attempts", figure(metrics.attempts)],
    ["Retry rate", percent(metrics.retry_rate)],
    ["Fallback rate", percent(metrics.fallback_rate)],
    ["p50", time(metrics.p50)],
    ["p95", time(metrics.p95)],
    ["p99", time(metrics.p99)],
    ["Peak", `${figure(metrics.peak_rps)}/s, ${figure(metrics.peak_concurrency)} at once`],
    ["Tokens", `${figure(metrics.tokens)}, ${figure(metrics.wasted_tokens)} wasted`],
    ["Tiers", tiers.join(", ")],
  ];
  return [
    el("dl.metrics", figures.map(([name, value]) => value && el("div", el("dt", name), el("dd", value)))),
    el("p.flags", metrics.flags.map((flag) => el("span.badge.warning", `▲ ${flag}`))),
  ];
}

function loadView(load) {
  return el(
    "div.load",
    metricsView(load.metrics),
    bars(load, "Requests a second", [
      ["requests_ok", "succeeded", "good"],
      ["requests_failed", "failed", "bad"],
    ]),
    success(load),
    bars(load, "Calls finished a second", [
      ["calls_full", "in full", "good"],
      ["calls_degraded", "degraded", "middling"],
      ["calls_failed", "failed", "bad"],
    ]),
  );
}
