// Now: the headline figures, and each card with its holders.

import { empty, h, legend, section } from "./dom.js";
import { count, duration, expected, gib, number, percent, size } from "./format.js";
import { cardsInView, nodeChooser } from "./nodes.js";
import { cardTitle, holdersOf, isFree, obstacle } from "./states.js";
import { isShown, userTag } from "./users.js";

const PARTS = [
  ["used", "used_bytes", "Used"],
  ["reserved", "unused_bytes", "Reserved"],
  ["outside", "outside_bytes", "Outside"],
  ["free", "free_bytes", "Free"],
];

const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const soonest = (jobs) => jobs.filter((job) => job.starts_at != null).sort((a, b) => a.starts_at - b.starts_at)[0];

/** When all of a card's holders should have left, or null if nobody can tell. */
function freeAt(card, data) {
  const holders = holdersOf(card, data);
  if (!holders.length || holders.some((job) => job.ends_at == null)) return null;
  const at = Math.max(...holders.map((job) => job.ends_at));
  return { at, isFirm: holders.every((job) => job.end_is_firm) };
}

export function headline(data) {
  const { cards, now } = data;
  if (!cards.length) return null;
  const total = (field, among = cards) => sum(among.map((card) => card.memory[field]));
  const working = cards.filter((card) => !card.problem);
  const isMeasured = cards.some((card) => card.memory.used_bytes);
  const ends = working.map((card) => freeAt(card, data));
  const next = ends.filter(Boolean).sort((a, b) => a.at - b.at)[0];
  const idle = data.running.filter((job) => job.idle_since);
  const idleCards = new Set(idle.flatMap((job) => job.cards ?? [])).size;
  const first = soonest(data.queue);
  const free = cards.filter(isFree).length;
  const tile = (title, value, unit, note, isAlarming) =>
    h(
      `.tile${isAlarming ? ".alarming" : ""}`,
      null,
      h("dt", null, title),
      h("dd", null, h("b", null, value), " ", h("span", null, unit), h("small", null, note)),
    );
  return h(
    "dl.tiles",
    null,
    tile(
      "Free GPUs",
      number(free),
      `of ${number(cards.length)}${working.length < cards.length ? `, ${number(cards.length - working.length)} out of service` : ""}`,
      next && !free ? `the first ends ${expected(next.at, next.isFirm, now)}` : `${count(data.running.length, "job")} running`,
    ),
    tile(
      "Memory booked",
      gib(total("used_bytes") + total("unused_bytes")),
      `of ${size(total("total_bytes"))}`,
      isMeasured ? `${size(total("used_bytes"))} of it is used` : `${size(total("free_bytes", working))} is free`,
    ),
    tile(
      "Waiting",
      number(data.queue_length),
      data.queue_length === 1 ? "job" : "jobs",
      first ? `the next starts ${expected(first.starts_at, first.start_is_firm, now)}` : "in the queue",
    ),
    tile(
      "Idle",
      number(idle.length),
      idle.length === 1 ? "job" : "jobs",
      idle.length ? `holding ${count(idleCards, "GPU")}` : "booked, but not computing",
      idle.length > 0,
    ),
  );
}

export function cardsSection(data, view) {
  const key = legend(PARTS.map(([part, , title]) => [part, title]));
  const body = data.cards.length
    ? h(".cards", null, cardsInView(data, view).map(([at, card]) => cardPanel(card, at, data, view)))
    : empty(`No GPU was found. \`gpuyard devices${data.is_cluster ? " --on kubernetes" : ""}\` says what was tried.`);
  return section("now", "Now", data.cards.length > 0 && key, nodeChooser(data, view), body);
}

function cardPanel(card, at, data, view) {
  const holders = holdersOf(card, data);
  const isIdle = holders.some((job) => job.idle_since);
  const isDimmed = view.user && !holders.some((job) => isShown(job.owner, view));
  const readings = [
    card.utilization_percent != null && `${number(card.utilization_percent)}% busy`,
    card.temperature_celsius != null && `${number(card.temperature_celsius)} °C`,
    card.power_watts != null && `${number(card.power_watts)} W`,
  ].filter(Boolean);
  const inPartitions = new Set(card.partitions.flatMap((part) => part.holdings.map((x) => x.job)));
  return h(
    `article.card${isIdle ? ".idle" : ""}${card.problem ? ".faulty" : ""}${isDimmed ? ".dimmed" : ""}`,
    null,
    h(".card-head", null, h("h3", null, cardTitle(card)), stateBadge(card, data)),
    h("p.model", null, h("span.name", { title: card.name }, card.name.replace(/^(NVIDIA|AMD) /, "")), h("span", null, readings.join(" · "))),
    meter(card.memory),
    PARTS.some(([, field]) => card.memory[field]) && memoryFigures(card.memory),
    card.problem && h("p.fault", null, card.problem),
    holderList(card.holdings.filter((x) => !inPartitions.has(x.job)), card.partitions.length ? [] : card.outside_programs, data),
    card.partitions.filter((part) => !isFree(part)).map((part) =>
      h(
        ".partition",
        null,
        h("p.model", null, h("b", null, `${part.label} · ${part.name}`)),
        part.problem !== card.problem && part.problem && h("p.fault", null, part.problem),
        meter(part.memory),
        holderList(part.holdings, part.outside_programs, data),
      ),
    ),
    freePartitions(card),
    nextLine(at, data),
  );
}

/** One line for each kind of free partition, since a card can have eight. */
function freePartitions(card) {
  const kindOf = ({ name, memory }) => (memory.total_bytes ? `${name} of ${size(memory.total_bytes)}` : name);
  const line = ([kind, parts]) =>
    h("p.model", null, h("b", null, kind), h("span", { title: parts.map((x) => x.label).join(", ") }, `${parts.length} free`));
  const kinds = [...Map.groupBy(card.partitions.filter(isFree), kindOf)];
  return kinds.length > 0 && h(".partition", null, kinds.map(line));
}

function stateBadge(card, data) {
  if (obstacle(card)) return h(card.problem ? "span.badge.bad" : "span.badge", null, obstacle(card));
  if (isFree(card)) return h("span.badge.good", null, "Free");
  const end = freeAt(card, data);
  const text = end ? `Ends ${expected(end.at, end.isFirm, data.now)}` : "Booked";
  return h(`span.badge${end && !end.isFirm ? ".guess" : ""}`, null, text);
}

function meter(memory) {
  const parts = PARTS.filter(([, field]) => memory[field]);
  const total = memory.total_bytes ?? sum(parts.map(([, field]) => memory[field]));
  const words = parts.map(([, field, title]) => `${title} ${size(memory[field])}`).join(", ");
  return h(
    ".meter",
    { role: "img", "aria-label": words || "Its memory is unknown" },
    parts.map(([part, field]) => h(`i.${part}`, { style: `width: ${percent(memory[field], total)}` })),
  );
}

function memoryFigures(memory) {
  const figure = ([, field, title]) =>
    h(
      memory[field] ? "div" : ".none",
      null,
      h("dt", null, title),
      h("dd", null, memory[field] == null ? "–" : size(memory[field])),
    );
  return h("dl.figures", null, PARTS.map(figure));
}

function holderList(holdings, programs, data) {
  const holder = (holding) => {
    const job = data.running[holding.job];
    const booked = holding.is_whole || holding.booked_bytes == null ? "" : size(holding.booked_bytes);
    const used = booked && holding.used_bytes != null ? `${gib(holding.used_bytes)} of ` : "";
    const compute = holding.compute_percent && !holding.is_whole ? ` · ${holding.compute_percent}%` : "";
    const age = job.starts_at == null ? "" : `for ${duration(data.now - job.starts_at)}`;
    return h(
      "li",
      null,
      userTag(job.owner),
      h("bdi.name", { title: job.name }, job.name),
      job.idle_since
        ? h("span.badge.warn", null, `Idle ${duration(data.now - job.idle_since)}`)
        : h("span.detail", null, booked ? `${used}${booked}${compute}` : age),
      job.message && h("small", null, job.message),
    );
  };
  const outsider = (text) => h("li.outsider", null, h("i.swatch.outside"), h("span.name", { title: text }, text));
  if (!holdings.length && !programs.length) return null;
  return h("ul.holders", null, holdings.map(holder), programs.map(outsider));
}

function nextLine(at, data) {
  const kept = data.queue.find((job) => job.kept_cards?.includes(at));
  const job = soonest(data.queue.filter((each) => each.cards?.includes(at))) ?? kept;
  if (!job) return null;
  return h(
    "p.next",
    null,
    h("span.detail", null, job === kept ? "Kept for" : "Next"),
    userTag(job.owner),
    h("bdi.name", { title: job.name }, job.name),
  );
}
