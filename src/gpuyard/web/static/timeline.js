// The timeline: a row for each card, with what ran, what runs and what is expected.

import { choice, empty, h, legend, section } from "./dom.js";
import { DAY, HOUR, MINUTE, clock, count, duration, expected, moment, percent, size, ticks, weekday } from "./format.js";
import { cardsInView, chosenNode } from "./nodes.js";
import { cardTitle, obstacle } from "./states.js";
import { colourOf, isShown } from "./users.js";

// The seconds before now, after now, and between two ticks.
export const RANGES = {
  "1 h": [20 * MINUTE, 40 * MINUTE, 10 * MINUTE],
  "6 h": [2 * HOUR, 4 * HOUR, HOUR],
  "24 h": [9 * HOUR, 15 * HOUR, 3 * HOUR],
  "10 d": [7 * DAY, 3 * DAY, DAY],
};
// Bars that overlap by less than this part of the range share a lane.
const OVERLAP = 0.004;
const MOST_UNPLACED_LANES = 8;

/** The shortest range, up to a day, that holds the running jobs. */
export function fittingRange(data) {
  const fits = ([before, after]) =>
    data.running.every((job) => data.now - job.starts_at <= before && (job.ends_at ?? 0) - data.now <= after);
  return (data.running.length && ["1 h", "6 h"].find((name) => fits(RANGES[name]))) || "24 h";
}

function endedBars({ past, now }) {
  return past.map(([card, owner, name, from, to, jobs, wait, peak, busy]) => {
    const title = jobs === 1 ? name : [name, count(jobs, "job")].filter(Boolean).join(" · ");
    const use = [peak != null && `peak ${size(peak)}`, busy != null && `${busy}% busy`].filter(Boolean);
    const facts = [
      `Ran ${moment(from, now)} to ${moment(to, now)} (${duration(to - from)})`,
      wait != null && `Waited ${duration(wait)}`,
      use.length > 0 && `Use: ${use.join(", ")}`,
    ];
    return { kind: "ended", card, owner, title, from, to, facts, id: `${name} ${from}` };
  });
}

function runningBars({ running, now }) {
  return running.flatMap((job) => {
    const from = job.starts_at ?? now;
    const facts = [
      `Running since ${moment(from, now)} on ${job.request || "its devices"}`,
      job.ends_at == null ? "No end is known" : `Ends ${foreseen(job.ends_at, job.end_is_firm, now)}`,
      job.idle_since && `Idle for ${duration(now - job.idle_since)}`,
      job.preemptible && "Preemptible",
    ];
    const to = Math.max(job.ends_at ?? Infinity, now);
    const bar = { kind: "running", owner: job.owner, title: job.name, from, to, facts, id: `${job.name} ${from}` };
    return (job.cards ?? []).map((card) => ({ ...bar, card, endIsFirm: job.end_is_firm, isIdle: job.idle_since }));
  });
}

function expectedBars({ queue, backlogs, now }) {
  const listed = queue.filter((job) => job.starts_at != null).flatMap((job) => {
    const from = Math.max(job.starts_at, now);
    const facts = [
      `Waits for ${job.request}`,
      `${job.tasks ? "Its next task starts" : "Starts"} ${foreseen(from, job.start_is_firm, now)}`,
      job.ends_at != null && `${job.tasks ? "Its last ends" : "Ends"} ${foreseen(job.ends_at, job.end_is_firm, now)}`,
    ];
    const title = job.tasks ? `${job.name} · ${count(job.tasks.queued, "task")}` : job.name;
    const kind = job.start_is_firm && (!job.tasks || job.end_is_firm) ? "firm" : "guess";
    const bar = { kind, owner: job.owner, title, from, to: job.ends_at ?? Infinity, facts, id: job.name };
    // An array's tasks go wherever there is room.
    const cards = job.cards?.length && !job.tasks ? job.cards : [null];
    return cards.map((card) => ({ ...bar, card, endIsFirm: job.end_is_firm }));
  });
  const unlisted = backlogs.filter((each) => each.starts_at != null).map((each) => {
    const facts = [`The first starts ${foreseen(each.starts_at, false, now)}`];
    const times = { from: Math.max(each.starts_at, now), to: each.ends_at ?? Infinity };
    return { kind: "guess", card: null, owner: each.owner, title: `${count(each.count, "more job")}`, facts, id: "", ...times };
  });
  return [...listed, ...unlisted];
}

function obstacleBars({ cards, now }) {
  const bar = (card, at) => ({ kind: "closed", card: at, owner: "", title: obstacle(card), from: now, to: Infinity, id: "", facts: [card.problem] });
  return cards.map(bar).filter((each) => each.title);
}

function foreseen(seconds, isFirm, now) {
  return `${expected(seconds, isFirm, now)} (${isFirm ? "firm" : "a guess"})`;
}

/** Put each bar in the first lane that has room, and return how many lanes that takes. */
function assignLanes(bars, span) {
  const ends = [];
  for (const bar of bars.sort((a, b) => a.from - b.from)) {
    const slack = Math.min(span * OVERLAP, (bar.to - bar.from) / 2) + 1;
    const free = ends.findIndex((end) => end <= bar.from + slack);
    bar.lane = free < 0 ? ends.length : free;
    ends[bar.lane] = Math.max(bar.to, ends[bar.lane] ?? 0);
  }
  return Math.max(ends.length, 1);
}

/** Make one bar of each user's waiters that have no card yet. */
function joinedByOwner(bars, now) {
  return [...Map.groupBy(bars, (bar) => bar.owner)].map(([owner, own]) => {
    if (own.length === 1) return own[0];
    const [from, to] = [Math.min(...own.map((x) => x.from)), Math.max(...own.map((x) => x.to))];
    const title = own.slice(0, 3).map((x) => x.title).join(", ") + (own.length > 3 ? ", …" : "");
    return { kind: "guess", owner, title, from, to, id: "", facts: [`The first starts ${foreseen(from, false, now)}`] };
  });
}

export function timelineSection(data, view) {
  if (!data.cards.length) return section("timeline", "Timeline", null, empty("There is no GPU to show."));
  const [before, after, step] = RANGES[view.range];
  const scale = { from: data.now - before, to: data.now + after, span: before + after, now: data.now };
  const all = [...endedBars(data), ...runningBars(data), ...expectedBars(data), ...obstacleBars(data)];
  const bars = all.filter((bar) => bar.to >= scale.from && bar.from <= scale.to);
  const byCard = Map.groupBy(bars, (bar) => bar.card);
  const rows = cardsInView(data, view).map(([at, card]) => [cardTitle(card), byCard.get(at) ?? []]);
  if (byCard.has(null)) {
    const unplaced = byCard.get(null);
    const isCrowded = assignLanes(unplaced, scale.span) > MOST_UNPLACED_LANES;
    rows.push(["Any GPU", isCrowded ? joinedByOwner(unplaced, data.now) : unplaced]);
  }
  const left = (at) => `left: ${percent(at - scale.from, scale.span)}`;
  const marks = ticks(scale.from, scale.to, step);
  const isLegible = (at) => Math.abs(at - data.now) > scale.span / 18 && at - scale.from > scale.span / 25 && scale.to - at > scale.span / 25;
  const tickText = (at) => (ticks(at, at, DAY).length ? weekday(at) : clock(at));
  const chart = h(
    ".timeline",
    {
      role: "group",
      "aria-label": "Bookings by card. The arrow keys move between them.",
      style: `--longest-label: ${Math.max(...rows.map(([title]) => title.length))}`,
    },
    h(
      ".scale",
      { "aria-hidden": "true" },
      h(".future", { style: left(data.now) }),
      marks.map((at) => h(Math.abs(at - data.now) < scale.span / 7 ? ".tick.near-now" : ".tick", { style: left(at) }, isLegible(at) && h("span", null, tickText(at)))),
      h(".now", { style: left(data.now) }, h("span", null, clock(data.now))),
    ),
    rows.map(([title, own]) => row(title, own, scale, view)),
  );
  // One bar is in the tab order: the one last visited, or else the first that runs.
  const buttons = [...chart.querySelectorAll(".bar")];
  const stop = buttons.find((x) => x.dataset.key === view.barKey) ?? chart.querySelector(".bar.running") ?? buttons[0];
  if (stop) stop.tabIndex = 0;

  const names = Object.keys(RANGES);
  const ranges = h(".segments", { role: "group", "aria-label": "Time range" }, names.map((x) => choice("range", x, x === view.range, x)));
  const kinds = [["ended", "Ended"], ["running", "Running"], ["firm", "Firm: follows from time limits"], ["guess", "A guess"]];
  const note = !bars.length && "Nothing ran, runs or is expected in this range.";
  const body = h(".panel", null, chart, note && h("p.note", null, note), legend(kinds.map(([kind, text]) => [`kind-${kind}`, text])));
  const node = chosenNode(data, view);
  return section("timeline", node ? `Timeline of ${node}` : "Timeline", ranges, body);
}

function row(title, bars, scale, view) {
  const lanes = assignLanes(bars, scale.span);
  return h(
    ".row",
    { role: "group", "aria-label": title },
    h("span.row-label", { "aria-hidden": "true", title }, title),
    h(".track", { style: `--lanes: ${lanes}` }, bars.map((bar) => barButton(bar, title, scale, view))),
  );
}

function barButton(bar, rowTitle, scale, view) {
  const [from, to] = [Math.max(bar.from, scale.from), Math.min(bar.to, scale.to)];
  const place = `left: ${percent(from - scale.from, scale.span)}; width: ${percent(to - from, scale.span)};`;
  const classes = [
    bar.kind,
    bar.kind !== "ended" && !bar.endIsFirm && "open-ended",
    bar.from < scale.from && "cut-start",
    bar.to > scale.to && "cut-end",
    bar.isIdle && "idle",
    !isShown(bar.owner, view) && "dimmed",
  ].filter(Boolean);
  const elapsed = bar.kind === "running" ? `--elapsed: ${percent(scale.now - from, to - from)};` : "";
  return h(
    `button.bar.${classes.join(".")}`,
    {
      type: "button",
      tabindex: -1,
      style: `${colourOf(bar.owner)} ${place} ${elapsed} --lane: ${bar.lane}`,
      "data-key": `${rowTitle} ${bar.owner} ${bar.id}`,
      "aria-label": [`${bar.owner} ${bar.title}`.trim(), ...bar.facts].filter(Boolean).join("\n"),
    },
    h("span", null, bar.isIdle && h("em", null, "Idle"), h("b", null, h("bdi", null, bar.owner)), " ", h("bdi", null, bar.title)),
  );
}

/** The bar that a key leads to from this one, if any. */
export function neighbour(bar, key) {
  const own = [...bar.parentElement.children];
  const along = { ArrowLeft: own.indexOf(bar) - 1, ArrowRight: own.indexOf(bar) + 1, Home: 0, End: own.length - 1 };
  if (key in along) return own[along[key]] ?? bar;
  const step = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!step) return null;
  const tracks = [...bar.closest(".timeline").querySelectorAll(".track:has(.bar)")];
  const others = [...(tracks[tracks.indexOf(bar.parentElement) + step]?.children ?? [bar])];
  const middle = (each) => each.offsetLeft + each.offsetWidth / 2;
  return others.sort((a, b) => Math.abs(middle(a) - middle(bar)) - Math.abs(middle(b) - middle(bar)))[0];
}
