// Turns a history into marks: what each event is called, where it goes, and what is known of it.

const CHARACTER = 6.7; // pixels, in the marks' monospace font
const SIGNS = { ok: "✓", failed: "✕", cancelled: "⊘", pending: "…" };
const TIERS = { full: "●", reduced: "◕", cached: "◑", partial: "◔", static: "○", failed: "✕" };
const ROLES = { retry: "retry", "sdk-retry": "SDK retry", fallback: "fallback" };

const errorText = (error) => error && `${error.type}: ${error.message}`;
const took = ({ started, ended }) => (ended > started ? `, ${seconds(ended - started)}` : "");
const textWidth = (...lines) => Math.max(...lines.map((line) => line.length)) * CHARACTER + 18;

function spanOf(event, history) {
  const isOpen = event.ended == null;
  return {
    start: { order: event.start_order, time: event.started },
    end: isOpen
      ? { order: Number.MAX_SAFE_INTEGER, time: Math.max(history.duration, event.started) }
      : { order: event.end_order, time: event.ended },
    when: isOpen
      ? `from ${seconds(event.started)}, still open`
      : `at ${seconds(event.started)}` +
        (event.ended > event.started ? `, for ${seconds(event.ended - event.started)}` : ""),
  };
}

function instantOf({ order, at }) {
  return { start: { order, time: at }, end: { order: order + 0.5, time: at }, when: `at ${seconds(at)}` };
}

function callMark(call, history, evidence) {
  const tier = `${TIERS[call.tier] ?? ""} ${call.error?.type ?? call.tier}`;
  const name = `call ${call.number}`;
  return {
    ...spanOf(call, history),
    lane: "Calls",
    classes: `call.tier-${call.tier}`,
    content: [el("span.name", el("b", name), " ", call.arguments), el("span.tier", tier)],
    width: textWidth(`${name}   ${tier}`) + 8,
    title: `Call ${call.number}, ${call.name}: ${call.tier}`,
    isEvidence: evidence.calls.has(call.number),
    facts: [
      ["Arguments", call.arguments],
      ["Returned", call.result],
      ["Raised", errorText(call.error)],
    ],
  };
}

function twoLines(first, second) {
  return { content: [el("b", first), el("span", second)], width: textWidth(first, second) };
}

function attemptMark(attempt, history, evidence) {
  const lane = `${attempt.provider}/${attempt.model}`;
  const ending = attempt.endless ? "no timeout" : attempt.timed_out ? "timed out" : null;
  const status = attempt.status ?? ending ?? (attempt.outcome === "cancelled" ? "cancelled" : "");
  const what = attempt.fault ?? attempt.outcome;
  return {
    ...spanOf(attempt, history),
    ...twoLines(`${SIGNS[attempt.outcome]} #${attempt.number} ${status}`, what + took(attempt)),
    attempt,
    lane,
    classes: `step.${attempt.outcome}`,
    title: `Attempt #${attempt.number} to ${lane}: ${[attempt.status, what, ending].filter(Boolean).join(", ")}`,
    isEvidence: evidence.attempts.has(attempt.number),
    facts: [
      [
        "Role",
        attempt.follows &&
          `${ROLES[attempt.role]} after #${attempt.follows}` +
            (attempt.wait == null ? "" : `, waited ${seconds(attempt.wait)}`),
      ],
      ["Retry-After", attempt.retry_after != null && seconds(attempt.retry_after)],
      ["Prompt", attempt.prompt],
      [attempt.stream ? "Streamed" : "Reply", attempt.reply],
    ],
  };
}

function toolMark(run, history) {
  const what = run.fault ?? run.outcome;
  return {
    ...spanOf(run, history),
    ...twoLines(`${SIGNS[run.outcome]} run ${run.number}`, what + took(run)),
    lane: `tool/${run.name}`,
    classes: `step.${run.outcome}`,
    title: `Tool ${run.name}: ${what}`,
    facts: [
      ["Arguments", run.arguments],
      ["Returned", run.result],
      ["Raised", errorText(run.error)],
    ],
  };
}

function logMark(line) {
  return {
    ...instantOf(line),
    lane: "Logs",
    classes: `log.${/^(ERROR|CRITICAL)$/.test(line.level) ? "loud" : line.level === "WARNING" ? "warned" : ""}`,
    content: line.level[0],
    width: 18,
    isPoint: true,
    title: `${line.level} from ${line.logger}`,
    facts: [["Message", line.message], ...Object.entries(line.fields)],
  };
}

function blockMark(block) {
  return {
    ...instantOf(block),
    ...twoLines("✕ blocked", seconds(block.seconds)),
    lane: "Event loop",
    classes: "step.failed",
    title: `A sleep blocked the event loop for ${seconds(block.seconds)}`,
    facts: [],
  };
}

function gapMark(gap, history) {
  const span = spanOf(gap, history);
  span.end.order += 0.5;
  const label = `⋯ ${figure(gap.events)}`;
  return {
    ...span,
    lane: "Left out",
    classes: "gap",
    content: label,
    width: textWidth(label),
    title: `${count(gap.events, "event")} left out, to keep the report small`,
    facts: [],
  };
}

function outageText({ target, fault, rate }) {
  return `outage: ${fault} on ${target ?? "every model"}${rate < 1 ? `, ${percent(rate)} of requests` : ""}`;
}

// In the order of their lanes.
function marksOf(history, findings) {
  const evidence = {
    attempts: new Set(findings.flatMap((finding) => finding.attempts)),
    calls: new Set(findings.filter((finding) => !finding.attempts.length).map((finding) => finding.call)),
  };
  return [
    ...(history.gaps ?? []).map((gap) => gapMark(gap, history)),
    ...history.calls.map((call) => callMark(call, history, evidence)),
    ...history.attempts.map((attempt) => attemptMark(attempt, history, evidence)),
    ...history.tool_calls.map((run) => toolMark(run, history)),
    ...history.blocked_loops.map(blockMark),
    ...history.logs.map(logMark),
  ];
}
