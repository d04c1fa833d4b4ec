// The queue, with why each job waits, and the arrays' progress.

import { choice, empty, h, section, table } from "./dom.js";
import { count, duration, expected, number, percent } from "./format.js";
import { colourOf, isShown, userTag } from "./users.js";

const FIRST_ROWS = 10;
const COLUMNS = [["#", "position"], ["Job", "job"], ["User", "owner"], ["Wants", "request"], ["Waited", "waited"], ["Starts", "start"], ["Why it waits", "why"]];
const TASK_STATES = ["succeeded", "failed", "stopped", "running", "queued"];

export function queueSection(data, view) {
  const waiters = data.queue.filter((job) => isShown(job.owner, view));
  const backlogs = data.backlogs.filter((each) => isShown(each.owner, view));
  const shown = view.queue === "all" ? waiters : waiters.slice(0, FIRST_ROWS);
  const isLong = waiters.length > FIRST_ROWS;
  const unlisted = (each) => h("li", null, userTag(each.owner), ` ${number(each.count)} more`);
  const body = h(
    ".panel.flush",
    null,
    shown.length > 0 && table("queue", COLUMNS, shown.map((job) => cells(job, data))),
    (isLong || backlogs.length > 0) &&
      h(
        ".more",
        null,
        isLong && choice("queue", view.queue === "all" ? "" : "all", view.queue === "all", `Show ${number(waiters.length - FIRST_ROWS)} more`),
        backlogs.length > 0 && h("span.detail", null, "Further back:"),
        backlogs.length > 0 && h("ul", null, backlogs.map(unlisted)),
      ),
  );
  const nobody = view.user && data.queue_length ? "This user has nothing waiting." : "Nobody is waiting.";
  const aside = data.queue_length > 0 && h("span.detail", null, `${count(data.queue_length, "job")}, in the order of their turns`);
  return section("queue", "Queue", aside, shown.length || backlogs.length ? body : empty(nobody), arrays(data, view));
}

function cells(job, data) {
  const marks = [
    job.tasks && count(job.tasks.queued, "task"),
    job.priority && `priority ${job.priority}`,
    job.preemptible && "preemptible",
  ].filter(Boolean);
  const labels = (job.cards ?? []).map((at) => data.cards[at].label);
  const start = job.starts_at != null && [
    h(`span.badge${job.start_is_firm ? ".firm" : ".guess"}`, null, expected(job.starts_at, job.start_is_firm, data.now)),
    h("small", null, `${job.start_is_firm ? "firm" : "a guess"}${labels.length ? ` · GPU ${labels.join(", ")}` : ""}`),
  ];
  return [
    job.position == null ? "–" : number(job.position),
    [h("bdi", null, job.name), marks.length > 0 && h("small", null, marks.join(" · "))],
    userTag(job.owner),
    job.request,
    job.submitted_at == null ? "–" : duration(data.now - job.submitted_at),
    start || h("span.detail", null, "not known"),
    reasons(job.message ?? ""),
  ];
}

const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** A message has a clause for each kind of device. Many are folded behind the first. */
function reasons(message) {
  const [first, ...rest] = message.split("; ").map(capitalized);
  if (rest.length < 2) return capitalized(message);
  const summary = h("summary", null, first, " ", h("span.detail", null, `and ${rest.length} more reasons`));
  return h("details", null, summary, h("ul", null, rest.map((clause) => h("li", null, clause))));
}

function arrays(data, view) {
  const shown = data.arrays.filter((job) => isShown(job.owner, view));
  const hidden = data.array_count - data.arrays.length;
  if (!shown.length) return null;
  return [
    h("h3.subtitle", null, "Arrays", hidden > 0 && h("span.detail", null, ` and ${number(hidden)} more`)),
    h(".arrays", null, shown.map((job) => progress(job, data.now))),
  ];
}

function progress(job, now) {
  const { tasks } = job;
  const states = TASK_STATES.filter((state) => tasks[state] > 0);
  const total = states.reduce((sum, state) => sum + tasks[state], 0);
  const ended = tasks.succeeded + tasks.failed + tasks.stopped;
  const end = job.ends_at == null ? "" : ` · ends ${expected(job.ends_at, job.end_is_firm, now)}`;
  return h(
    "article.card.array",
    { style: colourOf(job.owner) },
    h("p.card-head", null, userTag(job.owner), h("bdi.name", { title: job.name }, job.name), h("span.detail", null, `${number(ended)} of ${number(total)}${end}`)),
    h(".meter", { "aria-hidden": "true" }, states.map((x) => h(`i.task-${x}`, { style: `width: ${percent(tasks[x], total)}` }))),
    h("ul.legend", null, states.map((x) => h("li", null, h(`i.swatch.task-${x}`), `${number(tasks[x])} ${x}`))),
  );
}
