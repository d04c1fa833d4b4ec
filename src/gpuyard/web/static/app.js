// Keeps the page up to date, and answers the pointer and the keyboard.

import { cardsSection, headline } from "./cards.js";
import { choice, empty, h, update, withCode } from "./dom.js";
import { moment } from "./format.js";
import { chosenNode } from "./nodes.js";
import { queueSection } from "./queue.js";
import { RANGES, fittingRange, neighbour, timelineSection } from "./timeline.js";
import { userFilter, usersIn } from "./users.js";
import { weekSection } from "./week.js";

const RETRY_SECONDS = 3;
const PATIENCE_SECONDS = 20;
const THEMES = ["auto", "light", "dark"];
const byId = (id) => document.getElementById(id);

// What the viewer has chosen. It is kept in the address, so that a link or a reload shows the same.
const given = new URLSearchParams(location.search);
const view = {
  user: given.get("user") ?? "",
  range: Object.hasOwn(RANGES, given.get("range")) ? given.get("range") : "",
  theme: THEMES.includes(given.get("theme")) ? given.get("theme") : "auto",
  node: given.get("node") ?? "",
  queue: given.get("queue") ?? "",
  paused: "",
  barKey: "",
};
let data = null;
let problem = "";
let timer = 0;
let isAsking = false;
let tipOwner = null;

function draw() {
  document.documentElement.dataset.theme = view.theme;
  const state = problem ? "Not updating" : view.paused ? "Paused" : "Live";
  const nextTheme = THEMES[(THEMES.indexOf(view.theme) + 1) % THEMES.length];
  const live = choice("paused", view.paused ? "" : "yes", Boolean(view.paused), h(`i.dot.${problem ? "bad" : view.paused ? "off" : "good"}`), state);
  const theme = choice("theme", nextTheme, false, h("i.dot.half"), view.theme);
  live.title = view.paused ? "Resume the updates" : "Pause the updates";
  theme.removeAttribute("aria-pressed");
  theme.ariaLabel = theme.title = `Theme: ${view.theme}`;
  [live.dataset.key, theme.dataset.key] = ["paused", "theme"];
  update(byId("controls"), live, theme);
  const age = data && ` This is how it was at ${moment(data.now, Date.now() / 1000)}.`;
  update(byId("problem"), problem && h("p.notice.bad", null, withCode(problem), age, " The page keeps trying."));
  if (!data) {
    if (problem) update(byId("content"), empty("There is nothing to show yet."));
    return;
  }
  const isFirst = !byId("now");
  view.range ||= fittingRange(data);
  document.title = `${data.title} · gpuyard`;
  update(byId("title"), h("bdi", null, data.title), data.simulated && h("span.badge", null, "simulated"));
  const users = usersIn(data);
  update(
    byId("content"),
    h(".notices", null, data.notices.map((text) => h("p.notice", null, withCode(text)))),
    headline(data),
    h("div", null, userFilter(users, view)),
    cardsSection(data, view),
    timelineSection(data, view),
    queueSection(data, view),
    weekSection(data, view),
  );
  if (isFirst) byId(location.hash.slice(1) || "title")?.closest("section")?.scrollIntoView();
  showTip(tipOwner?.isConnected ? tipOwner : null);
}

/** Whether another node has been chosen than the one whose past has been sent. */
const lacksPast = () => !problem && data?.past_node != null && data.past_node !== chosenNode(data, view);

async function refresh() {
  clearTimeout(timer);
  // A hidden page asks nothing, so the server reads nothing for it.
  if (isAsking || view.paused || (document.hidden && data)) return;
  isAsking = true;
  let seconds = RETRY_SECONDS;
  const asked = data ? chosenNode(data, view) : view.node;
  try {
    const reply = await fetch(`${asked ? `nodes/${encodeURIComponent(asked)}/` : ""}dashboard.json`, { signal: AbortSignal.timeout(PATIENCE_SECONDS * 1000) });
    const body = await reply.json();
    seconds = Number(reply.headers.get("Next-Look-Seconds") ?? RETRY_SECONDS);
    problem = reply.ok ? "" : `The figures cannot be read: ${body.error}`;
    if (reply.ok && !view.paused) data = body;
  } catch {
    problem = "`gpuyard web` does not answer.";
  }
  isAsking = false;
  if (lacksPast() && chosenNode(data, view) !== asked) seconds = 0;
  timer = setTimeout(refresh, seconds * 1000 + 50);
  draw();
}

function showTip(owner) {
  const tip = byId("tip");
  const text = owner?.dataset.tip ?? owner?.getAttribute("aria-label");
  [tipOwner, tip.hidden] = [owner, !text];
  if (!text) return;
  const [title, ...lines] = text.split("\n");
  update(tip, h("b", null, title), lines.map((line) => h("div", null, line)));
  const box = owner.getBoundingClientRect();
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const left = Math.max(Math.min(box.left + (box.width - tip.offsetWidth) / 2, rightmost), 8);
  const isBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
  const top = isBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6;
  tip.style.cssText = `left: ${left + scrollX}px; top: ${top + scrollY}px`;
}

document.addEventListener("click", (event) => {
  const { field, value } = event.target.closest("[data-field]")?.dataset ?? {};
  if (!field) return;
  view[field] = value;
  if (field === "paused" || lacksPast()) refresh();
  if (field !== "paused") {
    const address = new URL(location);
    if (value) address.searchParams.set(field, value);
    else address.searchParams.delete(field);
    history.replaceState(null, "", address);
  }
  draw();
});
document.addEventListener("pointerover", (event) => showTip(event.target.closest(".bar, [data-tip]")));
document.addEventListener("focusin", ({ target }) => {
  const isBar = target.matches(".bar");
  if (isBar) {
    document.querySelector(".bar[tabindex='0']")?.setAttribute("tabindex", -1);
    [target.tabIndex, view.barKey] = [0, target.dataset.key];
  }
  showTip(isBar ? target : null);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") showTip(null);
  const isPlain = !(event.altKey || event.ctrlKey || event.metaKey);
  const next = isPlain && event.target.matches(".bar") && neighbour(event.target, event.key);
  if (next) {
    event.preventDefault();
    next.focus();
  }
});
document.addEventListener("visibilitychange", refresh);
draw();
refresh();
