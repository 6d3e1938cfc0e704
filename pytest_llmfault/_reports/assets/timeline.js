// Lays marks out in the order in which things happened. A linear axis would not do: most events
// take no time at all, and a wait of half a second may stand beside a hang of ten minutes. So each
// instant is as wide as its events need, and time between instants is drawn on a log scale.

const AXIS = 26;
const ROW = { call: 34, step: 50, log: 28, gap: 28, outage: 24 };
// The style sheet gives the lanes' names the same widths.
const laneNames = () => (matchMedia("(max-width: 600px)").matches ? 96 : 150);

// Gives each mark's start and end an x, and returns the instants.
function place(marks, stretch) {
  for (const mark of marks) Object.assign(mark.end, { mark });
  const points = marks.flatMap((mark) => [mark.start, mark.end]).sort((a, b) => a.order - b.order);
  const instants = [];
  let x = 6;
  for (const point of points) {
    const last = instants.at(-1);
    if (!last || point.time > last.time) {
      if (last) x += (52 + 9 * Math.log1p(point.time - last.time)) * stretch;
      instants.push({ time: point.time, from: x });
    }
    x += 4;
    if (point.mark) x = Math.max(x, point.mark.start.x + point.mark.width);
    point.x = x;
    instants.at(-1).to = x + 4;
  }
  return instants;
}

// Gives each mark a y. Marks that overlap in one lane take rows of their own.
function stack(marks, top) {
  const lanes = new Map();
  for (const mark of marks) {
    if (!lanes.has(mark.lane)) lanes.set(mark.lane, { name: mark.lane, marks: [] });
    lanes.get(mark.lane).marks.push(mark);
  }
  for (const lane of lanes.values()) {
    const pitch = ROW[lane.marks[0].classes.split(".")[0]];
    const rows = [];
    for (const mark of lane.marks) {
      // A retry stays in the row of the attempt that it repeats, and keeps it during the wait.
      let row = mark.repeats ? mark.repeats.row : rows.findIndex((end) => end < mark.start.x);
      if (row < 0) row = rows.length;
      let last = mark;
      while (last.retry) last = last.retry;
      rows[row] = last.end.x;
      Object.assign(mark, { row, y: top + row * pitch + pitch / 2 });
    }
    Object.assign(lane, { top, height: rows.length * pitch });
    top += lane.height;
  }
  return { lanes, height: top };
}

function link(marks) {
  const attempts = new Map(marks.filter((m) => m.attempt).map((m) => [m.attempt.number, m]));
  for (const mark of attempts.values()) {
    mark.follows = attempts.get(mark.attempt.follows);
    if (mark.follows && mark.attempt.wait != null) {
      mark.repeats = mark.follows;
      mark.follows.retry = mark;
    }
  }
}

function box(selector, left, right, top, height, ...children) {
  const style = { left: px(left), width: px(Math.max(right - left, 0)), top: px(top), height: px(height) };
  return el(selector, { style }, children);
}

function axis(instants, height) {
  let free = 0;
  return instants.map(({ time, from, to }) => {
    const label = from >= free && seconds(time);
    if (label) free = from + textWidth(label) - 10;
    return box("div.instant", from, to, 0, height, el("span", label));
  });
}

function connector(mark) {
  const { follows, attempt } = mark;
  if (mark.repeats) {
    const label = attempt.wait > 0 && el("span", seconds(attempt.wait));
    const layer = label && attempt.role === "sdk-retry" && el("small", "SDK");
    return box("div.wait", follows.end.x, mark.start.x, mark.y - 17, 17, label, layer);
  }
  if (!follows || follows.y === mark.y) return null;
  const x = Math.min(follows.end.x, mark.start.x) - 12;
  const [side, top] = mark.y > follows.y ? ["down", follows.y] : ["up", mark.y];
  return box(`div.fallback.${side}`, x, mark.start.x, top, Math.abs(mark.y - follows.y));
}

// From the failure that opened a breaker to the next request that it let through.
function openBreakers(history, lanes, width) {
  return history.breaker_changes.map((change, index, changes) => {
    const lane = lanes.get(change.target);
    if (change.state !== "open" || !lane) return null;
    const failure = lane.marks.findLast((m) => m.attempt?.outcome !== "ok" && m.end.time === change.at);
    if (!failure) return null;
    const next = changes.slice(index + 1).find((later) => later.target === change.target);
    const probe = next && lane.marks.find((m) => m.start.x > failure.end.x && m.start.time >= next.at);
    const label = `breaker open${next ? ` ${seconds(next.at - change.at)}` : ""}`;
    const right = probe ? probe.start.x - 3 : width;
    return box("div.breaker", failure.end.x + 3, right, lane.top + 12, lane.height - 24, el("span", label));
  });
}

// Events of one instant lie on both sides of a `heal`, so the requests that it hit give its ends.
function outageBar(outage, row, instants, marks, width) {
  const hit = (time) => marks.filter((mark) => mark.attempt?.fault === outage.fault && mark.start.time === time);
  function xOf(time) {
    const index = instants.findIndex((instant) => instant.time >= time);
    if (index < 0) return width;
    const [before, after] = [instants[index - 1], instants[index]];
    if (!before || after.time === time) return after.from;
    return before.to + ((after.from - before.to) * (time - before.time)) / (after.time - before.time);
  }
  const left = hit(outage.started)[0]?.start.x ?? xOf(outage.started);
  const last = outage.ended == null ? null : hit(outage.ended).at(-1);
  const right = outage.ended == null ? width : last ? last.start.x + last.width : xOf(outage.ended);
  const bar = box("div.outage", left, Math.max(right, left + 4), AXIS + row * ROW.outage + 3, ROW.outage - 6, el("span", outageText(outage)));
  bar.title = `${outageText(outage)}, from ${seconds(outage.started)}${outage.ended == null ? " on" : ` to ${seconds(outage.ended)}`}`;
  return bar;
}

// It explains only what this timeline shows.
function legend(canvas) {
  const entries = [
    [".instant", "swatch.band", "", "one instant; the time between two is on a log scale"],
    [".call", "swatch.round", "", "a call, with the tier inferred from its traffic"],
    [".step", "sign", "✓ ✕ ⊘", "succeeded, failed, cancelled"],
    [".wait", "swatch.dotted", "", "the wait before a retry"],
    [".fallback", "swatch.bent", "", "a fallback"],
    [".breaker", "swatch.hatched", "", "an open breaker"],
    [".outage", "swatch.down", "", "an outage"],
    [".log", "swatch.dot", "", "a log record, by its level"],
    [".gap", "swatch.torn", "", "events left out"],
    [".evidence", "sign", "◆", "evidence"],
  ];
  const used = entries.filter(([selector]) => canvas.querySelector(selector));
  return el("p.legend", used.map(([, look, sign, text]) => el("span", el(`span.${look}`, sign), text)));
}

function timeline(history, findings) {
  const marks = marksOf(history, findings);
  if (!marks.length) return null;
  link(marks);
  const widthOf = (instants) => instants.at(-1).to + 44;
  const [tight, loose] = [1, 2].map((stretch) => widthOf(place(marks, stretch)));
  const room = Math.min(document.documentElement.clientWidth, 1240) - 96 - laneNames();
  const stretch = loose > tight ? Math.min(Math.max(1 + (room - tight) / (loose - tight), 1), 3) : 1;
  const instants = place(marks, stretch);
  const outages = history.outages ?? [];
  const { lanes, height } = stack(marks, AXIS + outages.length * ROW.outage);
  const width = widthOf(instants);

  const ordered = [...marks].sort((a, b) => a.start.order - b.start.order);
  const detail = el("div.detail", { "aria-live": "polite" });
  let chosen;
  function choose(mark) {
    for (const each of [chosen, mark].filter(Boolean)) {
      each.node.tabIndex = each === mark ? 0 : -1;
      each.node.setAttribute("aria-pressed", each === mark);
    }
    chosen = mark;
    detail.replaceChildren(el("p", el("b", mark.title), " ", el("span.quiet", mark.when)), facts(mark.facts));
  }
  function onkeydown(event) {
    const at = ordered.indexOf(chosen);
    const next = ordered[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: ordered.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    next.node.focus();
    choose(next);
  }
  for (const mark of ordered) {
    const label = `${mark.title}, ${mark.when}${mark.isEvidence ? ", evidence" : ""}`;
    const style = { left: px(mark.start.x), width: px(mark.end.x - mark.start.x), top: px(mark.y) };
    mark.node = el(
      `button.mark.${mark.classes}.${mark.isEvidence ? "evidence" : ""}`,
      { style, tabindex: -1, title: label, "aria-label": label, onclick: () => choose(mark), onkeydown },
      mark.content,
    );
  }
  choose(ordered.findLast((mark) => mark.isEvidence) ?? ordered[0]);

  const names = [...lanes.values()].map((lane) => {
    const [, kind, name] = lane.name.match(/^(?:([^/]*)\/)?(.*)$/s);
    return el("div", { style: { height: px(lane.height) }, title: lane.name }, el("span.quiet", kind), el("b", name));
  });
  const outageName = outages.length > 0 && el("div", { style: { height: px(outages.length * ROW.outage) } }, el("b", "Outages"));
  const canvas = el(
    "div.canvas",
    { style: { width: px(width), height: px(height) } },
    axis(instants, height),
    [...lanes.values()].map((lane) => el("div.lane", { style: { top: px(lane.top) } })),
    outages.map((outage, row) => outageBar(outage, row, instants, marks, width)),
    marks.filter((mark) => mark.classes === "gap").map((gap) => box("div.torn", gap.start.x, gap.end.x, AXIS, height - AXIS)),
    openBreakers(history, lanes, width),
    marks.map(connector),
    ordered.map((mark) => mark.node),
  );
  const scroller = el(
    "div.scroller",
    { role: "group", "aria-label": "Timeline. The left and right arrow keys move between events." },
    el("div.names", el("div.quiet", { style: { height: px(AXIS) } }, el("span", `${history.clock} time`)), outageName, names),
    canvas,
  );
  requestAnimationFrame(() => {
    if (chosen.isEvidence) scroller.scrollLeft = Math.min(chosen.end.x + 60 - room, chosen.start.x - 20);
  });
  return el("div.timeline", scroller, detail, legend(canvas));
}
