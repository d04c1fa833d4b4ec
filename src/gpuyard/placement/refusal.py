"""Why a request was not placed, device by device."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpuyard.model.errors import NeverFits, NoDevices, NoRoom, Refused
from gpuyard.model.requests import Request
from gpuyard.model.units import format_ranges
from gpuyard.placement.filters import Rejection
from gpuyard.placement.host import Host, Slot


class Refusal(Struct, frozen=True, kw_only=True):
    host: Host
    request: Request
    rejections: Mapping[str, Rejection]
    permanent: bool
    # What stands in the way even of the devices that have nothing against them.
    rule: str = ""
    # The rule is its owner's cap, which no device has a part in.
    is_capped: bool = False
    # The rule is the whole reason, as it is for a cap. It is about the host or the queue.
    is_rule_alone: bool = False
    # Enough devices are free, but strict mode waits for closer ones.
    awaits_closer: bool = False

    def reasons(self) -> dict[str, str]:
        if self.is_capped or self.is_rule_alone:
            return {key: self.rule for key, _ in self._shown()}
        suitable = Rejection("suitable" if self.permanent else "enough room")
        return {key: self.rejections.get(x.device.id, suitable).reason for key, x in self._shown()}

    def _shown(self) -> Iterator[tuple[str, Slot]]:
        """Yield the slots to report.

        Of a card's planned partitions, the nearest fit stands for it.
        """
        yield from ((key, slot) for key, slot in self.host.by_id.items() if not slot.place)
        for card_id, slots in self.host.planned.items():
            usable = [slot for slot in slots if self.could_use(slot.device.id)]
            free = [slot for slot in usable if slot.device.id not in self.rejections]
            yield card_id, (free or usable or slots[-1:])[0]

    def _why_none_is_made(self) -> Iterator[str]:
        inventory = self.host.inventory
        for card in inventory.devices if self.request.needs_hardware else ():
            if card.layout and not card.layout.is_handed_over:
                yield "partitions are made only on cards that the setting partition_devices names"
            elif card.layout and card.layout.problem:
                yield f"none can be made on device {inventory.label(card)}: {card.layout.problem}"

    def could_use(self, device_id: str) -> bool:
        rejection = self.rejections.get(device_id)
        return not (rejection and rejection.permanent)

    def describe(self) -> str:
        """Return one line, in which devices with the same reason stand together."""
        if self.is_capped or self.is_rule_alone:
            return self.rule
        by_reason: dict[str, list[str]] = {}
        shown = dict(self._shown())
        for device_id, reason in self.reasons().items():
            by_reason.setdefault(reason, []).append(shown[device_id].label)
        clauses = [f"{_span(labels)}: {reason}" for reason, labels in by_reason.items()]
        if self.permanent:
            clauses += dict.fromkeys(self._why_none_is_made())
        for state in self.host.inventory.vendors:
            if state.state == "broken" or not self.host.slots:
                clauses.append(f"{state.vendor}: {state.reason}")
        return "; ".join(filter(None, [self.rule, *clauses]))

    def error(self) -> Refused:
        wanted, why = self.request.describe(), self.describe()
        if self.is_rule_alone:
            wanted = "this workload"
        elif not self.host.slots:
            states = self.host.inventory.vendors
            why = "; ".join(
                f"{x.vendor}: {x.reason}" for x in states if x.state != "absent" and x.reason
            )
            return NoDevices(
                f"no GPU is available ({why})" if why else "no GPU is available",
                "`gpuyard devices` says what was tried. "
                "To go on without one: export GPUYARD_SIMULATE=dgx-h100",
            )
        if self.permanent:
            never = NeverFits(
                f"{wanted} can never fit on this host ({why})",
                "Ask for less, or ask the administrator."
                if self.is_capped or self.is_rule_alone
                else "Change the request; `gpuyard devices` lists what there is.",
                self.reasons(),
            )
            never.container = self.request.container
            return never
        return NoRoom(
            f"no room now for {wanted} ({why})",
            "Try again later, or let it wait in the queue.",
            self.reasons(),
        )


def _span(labels: Sequence[str]) -> str:
    """Format labels as `devices 0-3,6`, or as `devices nvidia:0-1 amd:0` where indexes repeat."""
    by_vendor: dict[str, list[int]] = {}
    for label in labels:
        vendor, colon, index = label.rpartition(":")
        by_vendor.setdefault(vendor + colon, []).append(int(index))
    spans = " ".join(prefix + format_ranges(indexes) for prefix, indexes in by_vendor.items())
    return f"device {spans}" if len(labels) == 1 else f"devices {spans}"
