// The week: who held how many GPUs when, and each user's hours, use and waits.

import { empty, h, legend, section, table } from "./dom.js";
import { DAY, duration, moment, number, percent, ticks, weekday } from "./format.js";
import { colourOf, isShown, userTag } from "./users.js";

const COLUMNS = [["User", "owner"], ["Booked against used", "comparison"], ["GPU-hours", "figure"], ["Used", "figure"], ["Peak memory", "figure"], ["Jobs", "figure"], ["Mean wait", "figure"], ["Longest wait", "figure"]];

export function weekSection(data, view) {
  const { week } = data;
  if (!week?.users.length) {
    const why = week ? "Nothing has run in the last 7 days." : "The history cannot be read.";
    return section("week", "Last 7 days", null, empty(why));
  }
  const most = Math.max(...week.users.map((each) => each.booked_gpu_hours));
  const rows = week.users.filter((each) => isShown(each.user, view)).map((each) => [userTag(each.user), comparison(each, most), ...figures(each)]);
  rows.push([h("b", null, "Everyone"), "", ...figures(week.total)]);
  const key = legend([["hours-used", "Used: computing"], ["hours-unused", "Booked, not computing"], ["hours-unknown", "Not measured"]]);
  return section(
    "week",
    "Last 7 days",
    h("span.detail", null, `${hours(week.total.booked_gpu_hours)} GPU-hours booked`),
    h(".panel", null, h("h3.subtitle", null, "GPUs held, on average over four hours"), heldChart(data, view)),
    h(".panel.flush", null, table("totals", COLUMNS, rows), h(".more", null, key)),
  );
}

function hours(value) {
  if (value > 0 && value < 0.01) return `< ${number(0.01, 2)}`;
  return number(value, value < 1 ? 2 : value < 100 ? 1 : 0);
}

const known = (value, format) => (value == null ? "–" : format(value));

function figures(totals) {
  return [
    hours(totals.booked_gpu_hours),
    known(totals.used_gpu_hours, (used) => [hours(used), h("span.detail", null, ` (${number(totals.utilization_percent)}%)`)]),
    known(totals.peak_memory_percent, (peak) => `${number(peak)}%`),
    number(totals.jobs),
    known(totals.mean_wait_seconds, duration),
    known(totals.longest_wait_seconds, duration),
  ];
}

function comparison(totals, most) {
  const used = totals.used_gpu_hours ?? 0;
  const parts = [
    ["used", used],
    ["unused", totals.measured_gpu_hours - used],
    ["unknown", totals.booked_gpu_hours - totals.measured_gpu_hours],
  ];
  const part = ([name, value]) => value > most / 1000 && h(`i.hours-${name}`, { style: `width: ${percent(value, most)}` });
  return h(".meter.open", { style: colourOf(totals.user), "aria-hidden": "true" }, parts.map(part));
}

function heldChart({ week, now, cards }, view) {
  const series = week.users.map(({ user }) => [user, week.held_gpus[user]]);
  const steps = series[0][1].map((_, at) => series.map(([user, held]) => [user, held[at]]).filter(([, gpus]) => gpus > 0));
  const top = Math.max(cards.length, ...steps.map((step) => step.reduce((sum, [, gpus]) => sum + gpus, 0) - 0.01), 1);
  const span = now - week.since;
  const column = (step, at) => {
    const [from, to] = [at, at + 1].map((each) => week.since + (each * span) / steps.length);
    const lines = [`${moment(from, from - 2 * DAY)} to ${moment(to, from)}`, ...step.map(([user, gpus]) => `${user}: ${number(gpus, 2)}`)];
    const part = ([user, gpus]) => h(isShown(user, view) ? "i" : "i.dimmed", { style: `${colourOf(user)} height: ${percent(gpus, top)}` });
    return h(".column", { "data-tip": lines.join("\n") }, step.map(part));
  };
  const day = (at) => h("span", { style: `left: ${percent(at - week.since, span)}` }, now - at > DAY / 2 && weekday(at));
  return h(
    ".held",
    { role: "img", "aria-label": "GPUs held by each user over the last 7 days. The table below has the totals." },
    h(".levels", null, [top, top / 2, 0].map((level) => h("span", null, number(level, 1)))),
    h(".columns", null, steps.map(column)),
    h(".days", null, ticks(week.since, now, DAY).map(day)),
  );
}
