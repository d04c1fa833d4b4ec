// A large cluster: every node at a glance, and the choice of the one whose cards are shown.

import { choice, h } from "./dom.js";
import { holdersOf, isFree, obstacle } from "./states.js";
import { colourOf, isShown } from "./users.js";

// As in dashboard.py.
const MOST_CARDS_AT_ONCE = 32;

const isHeldByChosen = (card, data, view) => holdersOf(card, data).some((job) => isShown(job.owner, view));

/** The node whose cards are shown, or "" if there is room for all cards. */
export function chosenNode(data, view) {
  if (!data.is_cluster || data.cards.length <= MOST_CARDS_AT_ONCE) return "";
  const card =
    data.cards.find((each) => each.node === view.node) ??
    (view.user && data.cards.find((each) => isHeldByChosen(each, data, view)));
  return (card || data.cards[0]).node;
}

/** The cards to show, each after its position. */
export function cardsInView(data, view) {
  const node = chosenNode(data, view);
  return [...data.cards.entries()].filter(([, card]) => !node || card.node === node);
}

export function nodeChooser(data, view) {
  const chosen = chosenNode(data, view);
  if (!chosen) return null;
  const mark = (card) => {
    const [holder] = holdersOf(card, data);
    if (obstacle(card)) return h("i.outside");
    return holder ? h(isHeldByChosen(card, data, view) ? "i.used" : "i.used.dimmed", { style: colourOf(holder.owner) }) : h("i.free");
  };
  const isIdle = (card) => holdersOf(card, data).some((job) => job.idle_since);
  const button = ([node, cards]) =>
    choice(
      "node",
      node,
      node === chosen,
      h("bdi.name", { title: node }, node),
      h("span.detail", null, `${cards.filter(isFree).length} of ${cards.length} free`, cards.some(isIdle) && h("b.idle-mark", null, " · idle")),
      h("span.meter", { "aria-hidden": "true" }, cards.map(mark)),
    );
  const nodes = [...Map.groupBy(data.cards, (card) => card.node)];
  return h(".nodes", { role: "group", "aria-label": "Show one node's GPUs" }, nodes.map(button));
}
