// Numbers and times as people read them, in the browser's locale and time zone.

export const MINUTE = 60;
export const HOUR = 3600;
export const DAY = 86400;
const GIB = 2 ** 30;

const formatter = (options) => {
  const format = new Intl.DateTimeFormat(undefined, options);
  return (seconds) => format.format(seconds * 1000);
};
export const clock = formatter({ hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
export const weekday = formatter({ weekday: "short" });
const date = formatter({ day: "numeric", month: "short" });

export function number(value, decimals = 0) {
  return value.toLocaleString(undefined, { maximumFractionDigits: decimals });
}

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function gib(bytes) {
  return number(bytes / GIB, bytes < 10 * GIB ? 1 : 0);
}

export function size(bytes) {
  if (bytes && bytes < GIB) return `${number((1024 * bytes) / GIB)} MiB`;
  return `${gib(bytes)} GiB`;
}

export function duration(seconds) {
  if (seconds < MINUTE) return `${Math.max(Math.round(seconds), 0)} s`;
  const minutes = Math.round(seconds / MINUTE);
  if (minutes < 60) return `${minutes} min`;
  const pair = (large, unit, small, smaller) => `${large} ${unit}${small ? ` ${small} ${smaller}` : ""}`;
  if (minutes < 24 * 60) return pair(Math.floor(minutes / 60), "h", minutes % 60, "min");
  const hours = Math.round(minutes / 60);
  return pair(Math.floor(hours / 24), "d", hours % 24, "h");
}

/** A time, with as much of its date as tells it from today's. */
export function moment(seconds, now) {
  if (Math.abs(seconds - now) > 300 * DAY) return seconds > now ? "next year or later" : "long ago";
  if (Math.abs(seconds - now) > 6 * DAY) return date(seconds);
  return weekday(seconds) === weekday(now) ? clock(seconds) : `${weekday(seconds)} ${clock(seconds)}`;
}

/** A time to come. A firm one follows from time limits alone. */
export function expected(seconds, isFirm, now) {
  return `${isFirm ? "by" : "about"} ${moment(Math.max(seconds, now), now)}`;
}

/** The local times between two others that are multiples of a step of at most a day. */
export function ticks(from, to, step) {
  const day = new Date(from * 1000);
  const found = new Set();
  for (let minutes = 0; ; minutes += step / MINUTE) {
    const at = new Date(day.getFullYear(), day.getMonth(), day.getDate(), 0, minutes) / 1000;
    if (at > to) return [...found];
    if (at >= from) found.add(at);
  }
}

export function percent(part, whole) {
  return `${(whole > 0 ? (100 * part) / whole : 0).toFixed(3)}%`;
}
