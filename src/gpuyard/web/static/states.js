// What a card is called, who holds it, and whether it can be had.

export const cardTitle = (card) => (/^\d+$/.test(card.label) ? `GPU ${card.label}` : card.label);
export const holdersOf = (card, data) => card.holdings.map((holding) => data.running[holding.job]);
export const isFree = (card) => !(card.holdings.length || card.problem || hasOutsider(card));
// A desktop or an idle context takes a little of a card that can still be granted whole.
const hasOutsider = (card) => (card.memory.outside_bytes ?? 0) > (card.memory.total_bytes ?? 0) / 50;

/** Why nothing can be expected on a card, if that is so. */
export function obstacle(card) {
  if (card.problem) return "Out of service";
  return !card.holdings.length && hasOutsider(card) ? "Used outside gpuyard" : "";
}
