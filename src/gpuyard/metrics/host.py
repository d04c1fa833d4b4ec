"""One host's cards, workloads and queue."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec.structs import asdict

from gpuyard import __version__
from gpuyard.backends.host.overview import Overview, Split, overview
from gpuyard.hardware.detection import read_host
from gpuyard.ledger import timings
from gpuyard.metrics import families, hami
from gpuyard.metrics.arrays import folded_workloads
from gpuyard.metrics.page import Page, ratio
from gpuyard.metrics.queue import add_timings, add_waiting
from gpuyard.metrics.sources import Source
from gpuyard.model.devices import Inventory
from gpuyard.model.requests import at_peak
from gpuyard.model.statuses import Status
from gpuyard.node.context import NodeContext
from gpuyard.system.serving import log


class HostMetrics:
    """The collector of a host's metrics. It revives no supervisor, and asks no engine."""

    def __init__(
        self,
        ctx: NodeContext,
        node: str,
        hami_names: Collection[str] = (),
        *,
        component: str = "host",
        amend: Callable[[Inventory], Inventory] = lambda inventory: inventory,
        cordoned_elsewhere: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._ctx, self._node, self._hami_names = ctx, node, hami_names
        self._component, self._amend = component, amend
        self._cordoned_elsewhere = cordoned_elsewhere
        self._hardware: Source[Inventory] = Source("hardware")
        self._ledger: Source[Overview] = Source("ledger")
        # By vendor that has ever been here: why its driver fails now, if it does.
        self._drivers: dict[str, str] = {}

    def scrape(self) -> Page:
        page, ctx, node = Page(), self._ctx, self._node
        is_simulated = bool(ctx.settings.simulate)
        inventory = self._hardware.ask(self._look)
        shown = inventory or Inventory(simulated=is_simulated)
        seen = self._ledger.ask(lambda: overview(ctx, shown, with_forecast=False))
        page.add(families.BUILD, 1, __version__, self._component)
        page.add(families.SIMULATED, is_simulated, node)
        page.add(families.SOURCE_UP, inventory is not None, node, self._hardware.name)
        page.add(families.SOURCE_UP, seen is not None, node, self._ledger.name)
        if inventory:
            self._add_drivers(page, inventory)
            cordoned = {*ctx.cordons.read(), *self._cordoned_elsewhere()}
            _add_readings(page, node, inventory, cordoned)
        if seen:
            _add_bookings(page, node, seen)
            for status in folded_workloads(seen):
                _add_workload(page, node, status)
            _add_tasks(page, node, seen.arrays)
            _add_queue(page, node, seen.queue)
        if recorded := timings.read(ctx.folder):
            add_timings(page, node, recorded)
        if self._hami_names:
            hami.add_host(hami.Names(page, self._hami_names), node, inventory, seen)
        return page

    def _look(self) -> Inventory:
        ctx = self._ctx
        return self._amend(
            ctx.partition_records.shown_on(lambda: read_host(ctx.settings, links=False))
        )

    def _add_drivers(self, page: Page, inventory: Inventory) -> None:
        for each in inventory.vendors:
            if each.state != "absent" or each.vendor in self._drivers:
                problem = "" if each.state == "found" else each.reason
                if problem and problem != self._drivers.get(each.vendor):
                    log.warning("%s: %s", each.vendor, problem)
                self._drivers[each.vendor] = problem
                page.add(families.DRIVER_UP, each.state == "found", self._node, each.vendor)


def _add_readings(page: Page, node: str, inventory: Inventory, cordoned: Collection[str]) -> None:
    for card in inventory.devices:
        labels, reading = (node, card.id, inventory.label(card)), card.reading
        facts = card.vendor, card.name, card.pci_address or "", card.driver_version or ""
        page.add(families.DEVICE_INFO, 1, *labels, *facts)
        for family, value in (
            (families.HEALTHY, None if card.health == "unknown" else card.health == "healthy"),
            (families.CORDONED, card.id in cordoned),
            (families.CAPACITY, card.memory_bytes),
            (families.MEMORY_USED, reading.memory_used_bytes),
            (families.UTILIZATION, ratio(reading.utilization_percent)),
            (families.TEMPERATURE, reading.temperature_celsius),
            (families.POWER, reading.power_watts),
            (families.POWER_LIMIT, card.power_limit_watts),
            (families.ECC_ERRORS, reading.uncorrected_ecc_errors),
        ):
            page.add(family, value, *labels)
        for each in card.partitions:
            page.add(families.PARTITION_INFO, 1, node, card.id, each.id, each.profile or "")


def _states(memory: Split) -> Iterator[tuple[str, int | None]]:
    yield "used", memory.used_bytes
    yield "unused", memory.unused_bytes
    yield "outside", memory.outside_bytes
    yield "free", memory.free_bytes


def _add_bookings(page: Page, node: str, seen: Overview) -> None:
    """Add what is booked. Partitions have their own families, so a sum counts nothing twice."""
    holders = Counter(card for x in seen.workloads for card in {g.card_id for g in x.grants})
    whole = {g.device_id for x in seen.workloads for g in at_peak(x.grants) if g.whole}
    for view in seen.devices:
        card = view.card
        if view.device.id != card.id:
            for state, size in _states(view.memory):
                page.add(families.PARTITION_MEMORY, size, node, card.id, view.device.id, state)
            continue
        labels = node, card.id, view.label
        for state, size in _states(view.memory):
            page.add(families.MEMORY, size, *labels, state)
        page.add(families.MEMORY_RESERVED, view.booked_bytes, *labels)
        page.add(families.HOLDERS, holders[card.id], *labels)
        if not card.partition_mode:
            percent = 100 if card.id in whole else view.booked_compute_percent
            page.add(families.COMPUTE_RESERVED, ratio(percent), *labels)


def _add_workload(page: Page, node: str, status: Status) -> None:
    workload = node, status.namespace, status.name, status.owner
    page.add(families.WORKLOAD_INFO, 1, *workload, status.backend)
    if status.started_at:
        page.add(families.STARTED, status.started_at.timestamp(), *workload)
    for grant in status.grants:
        partition = "" if grant.device_id == grant.card_id else grant.device_id
        labels = *workload, grant.container, grant.card_id, partition
        page.add(families.MEMORY_LIMIT, grant.memory_bytes, *labels, grant.isolation)
        page.add(families.WORKLOAD_MEMORY, grant.memory_used_bytes, *labels)
        page.add(families.COMPUTE_LIMIT, ratio(grant.compute_percent), *labels)
        page.add(families.WORKLOAD_COMPUTE, ratio(grant.compute_used_percent), *labels)


def _add_tasks(page: Page, node: str, arrays: Sequence[Status]) -> None:
    for array in arrays:
        for state, count in asdict(array.tasks).items() if array.tasks else ():
            page.add(
                families.ARRAY_TASKS, count, node, array.namespace, array.name, array.owner, state
            )


def _add_queue(page: Page, node: str, waiters: Sequence[Status]) -> None:
    """Add those that wait for devices. An array that runs is counted as a workload instead."""
    queue = [x for x in waiters if x.state == "queued" and x.reason not in ("held", "dependency")]
    for owner, count in Counter(status.owner for status in queue).items():
        page.add(families.QUEUE_BY_OWNER, count, node, owner)
    add_waiting(page, node, [status.submitted_at.timestamp() for status in queue])
