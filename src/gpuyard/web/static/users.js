// Each user's colour, and the filter by user. A colour never stands without the name.

import { choice, h } from "./dom.js";

const COLOURS = 10;
const slots = new Map();

/** List the users in view. Each keeps a colour for as long as the page is open. */
export function usersIn(data) {
  const owners = [...data.running, ...data.queue, ...data.backlogs, ...data.arrays].map((x) => x.owner);
  const users = [...new Set([...owners, ...(data.week?.users ?? []).map((x) => x.user)])].sort();
  for (const user of users) {
    if (!slots.has(user)) slots.set(user, slots.size % COLOURS);
  }
  return users;
}

export function colourOf(user) {
  return `--user: var(${slots.has(user) ? `--colour-${slots.get(user)}` : "--faint"});`;
}

export function userTag(user) {
  return h("span.user", { style: colourOf(user) }, h("i.dot"), h("bdi", null, user));
}

export function isShown(user, view) {
  return !view.user || view.user === user;
}

export function userFilter(users, view) {
  const offered = view.user && !users.includes(view.user) ? [...users, view.user] : users;
  if (!offered.length) return null;
  return h(
    ".filter",
    { role: "group", "aria-label": "Show one user's work" },
    choice("user", "", !view.user, "Everyone"),
    offered.map((user) => choice("user", user, view.user === user, userTag(user))),
  );
}
