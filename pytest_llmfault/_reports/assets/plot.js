// A load run: its rates over time, and its metrics.

const PLOT = { height: 104, left: 44, right: 20, top: 8, bottom: 25, tick: 56 };

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((step) => step * power >= value) * power;
}

// `draw` is given the scales: from a bucket's index to x, and from a value to y. The plot is drawn
// at its real width, since scaling it would shrink its labels too.
function chart(load, title, legend, highest, format, draw) {
  const buckets = load.series.requests_ok.length;
  const height = PLOT.top + PLOT.height + PLOT.bottom;
  const canvas = svg("svg", { height, role: "img", "aria-label": title });
  const y = (value) => PLOT.top + (1 - value / highest) * PLOT.height;
  let drawnAt = 0;
  function redraw([{ contentRect: { width } }]) {
    if (!width || width === drawnAt) return;
    drawnAt = width;
    const room = width - PLOT.left - PLOT.right;
    const x = (index) => PLOT.left + (index / Math.max(buckets, 10)) * room;
    const levels = [0, highest / 2, highest].map((value) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: width - PLOT.right, y1: y(value), y2: y(value) }),
      svg("text", { x: PLOT.left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ]);
    const ticks = [];
    for (let index = 0; index <= buckets; index += roundUp(Math.max(PLOT.tick / (x(1) - x(0)), 1))) {
      const label = seconds(load.started + index * load.bucket_seconds);
      ticks.push(svg("text", { x: x(index), y: y(0) + 19, "text-anchor": "middle" }, label));
    }
    const xAt = (time) => x(Math.min(Math.max((time - load.started) / load.bucket_seconds, 0), buckets));
    const bands = load.outages.map((outage) => {
      const [left, right] = [xAt(outage.started), xAt(outage.ended ?? Infinity)];
      return svg("rect", { class: "down", x: left, width: right - left, y: PLOT.top, height: PLOT.height }, svg("title", {}, outageText(outage)));
    });
    canvas.replaceChildren();
    fill(canvas, {}, [bands, levels, ticks, draw(x, y)]);
  }
  const outages = [...new Set(load.outages.map(outageText))].map((text) => key("down", text));
  const figure = el("figure.plot", el("figcaption", el("b", title), legend, outages), canvas);
  new ResizeObserver(redraw).observe(figure);
  return figure;
}

const key = (look, label) => el("span", svg("svg", { width: 12, height: 12 }, svg("rect", { class: look, width: 12, height: 12 })), label);

function bars(load, title, layers) {
  const rates = layers.map(([name]) => load.series[name].map((n) => n / load.bucket_seconds));
  const totals = rates[0].map((_, index) => rates.reduce((sum, rate) => sum + rate[index], 0));
  const legend = layers.map(([, label, look]) => key(look, label));
  return chart(load, title, legend, roundUp(Math.max(...totals) || 1), figure, (x, y) =>
    totals.map((_, index) => {
      let base = 0;
      return layers.map(([, label, look], layer) => {
        const rate = rates[layer][index];
        base += rate;
        const shape = { x: x(index), width: Math.max(x(1) - x(0) - 1.5, 1), y: y(base), height: y(0) - y(rate) };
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

function loadView(given, outages) {
  const load = { ...given, outages: outages.filter(({ started, ended }) => started < given.ended && (ended ?? Infinity) > given.started) };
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
