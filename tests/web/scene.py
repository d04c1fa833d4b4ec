"""A busy host with several users, and a week behind it."""

import random

from msgspec.structs import replace

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.snapshots import snapshot_document
from gpuyard.ledger.standings import Run, Standing
from gpuyard.ledger.turns import Turn
from gpuyard.model.devices import Process, Reading
from gpuyard.model.statuses import TaskCounts
from gpuyard.model.text import to_json
from gpuyard.model.units import GIB
from tests.web.ledgers import DAY, HOUR, Books

ANN, BOB, CHEN, DARA, EVE, MARKED = range(61001, 61007)
USERS = {ANN: "ann", BOB: "bob", CHEN: "chen", DARA: "dara", EVE: "eve", MARKED: "<i>&amp;</i>"}
# Each card's GiB in use and its utilization.
_LOADS = (71, 98), (71, 97), (34, 64), (12, 0), (44, 83), (41, 79), (22, 35), (58, 91)


def write_host(path):
    """Write a snapshot of eight busy cards. Card 6 has a program that gpuyard did not start."""
    host, cards = BUILTIN_HOSTS["dgx-h100"](), []
    for card, (gib, percent) in zip(host.devices, _LOADS, strict=True):
        outside = Process(pid=48211, memory_bytes=gib * GIB, name="secret-program", uid=DARA)
        reading = Reading(
            memory_used_bytes=gib * GIB,
            utilization_percent=percent,
            temperature_celsius=32 + percent // 3,
            power_watts=70 + 6 * percent,
            processes=(outside,) * (card.index == 6),
        )
        cards.append(replace(card, reading=reading))
    path.write_bytes(to_json(snapshot_document(replace(host, devices=tuple(cards)))))
    return str(path)


def busy_host(snapshot):
    books = Books(snapshot)
    now, entry = books.now, books.entry
    sweep = entry(CHEN, "lr-sweep", wait=7 * HOUR, time_limit_seconds=2 * HOUR, max_parallel=2)
    counts = TaskCounts(queued=4, running=2, succeeded=31, failed=3)
    sweep = replace(sweep, tasks=counts, tasks_left=4)

    def running(uid, name, cards, hours, *, limit=None, guess=0, **fields):
        limit_seconds, turn = limit and limit * HOUR, Turn(expected_seconds=guess * HOUR)
        fields |= {"time_limit_seconds": limit_seconds, "turn": turn}
        return entry(uid, name, cards, began_at=now - hours * HOUR, **fields)

    task = {"limit": 2, "array_id": sweep.id, "max_parallel": 2}
    bookings = [
        running(ANN, "pretrain-7b", [0, 1], 5, limit=8),
        running(BOB, "embeddings", [2], 7, limit=16, share_gib=24),
        running(DARA, "eval-suite", [2], 1.5, guess=6, share_gib=32),
        running(EVE, "notebook", [3], 4, limit=7, idle_since=now - 1.7 * HOUR),
        running(CHEN, "lr-sweep[34]", [4], 1.4, **task),
        running(CHEN, "lr-sweep[35]", [5], 1.1, **task),
        running(BOB, "finetune-vit", [7], 2.5, guess=8.5),
    ]
    waiters = [
        entry(DARA, "ablation", 3, wait=2400, time_limit_seconds=5 * HOUR),
        sweep,
        entry(ANN, "distill", 2, wait=1500, time_limit_seconds=4 * HOUR),
        entry(BOB, "export", wait=600, dependencies=1),
        entry(EVE, "rollouts", 1, wait=300),
    ]
    with books.table() as table:
        _add_week(books, bookings)
        for each in (*bookings, *waiters):
            table.put(each)
        for uid, hours, used in ((CHEN, 0.6, 40), (EVE, 4, 500), (ANN, 6, 300), (DARA, 5, 0)):
            standing = Standing(runs=(Run(1, hours * HOUR),), last_began_at=now)
            table.put_standing(uid, standing.with_use(used * HOUR, now))
    return books


def _add_week(books, bookings):
    chance = random.Random(4)
    habits = {
        ANN: ("pretrain", 6, 93),
        BOB: ("finetune", 3.5, 71),
        CHEN: ("sweep", 1.5, 80),
        DARA: ("eval", 2.5, 52),
        EVE: ("notebook", 3, 14),
    }
    for card in range(8):
        began = (x.granted_at for x in bookings if x.grants[0].device_label == str(card))
        at = min(began, default=books.now - 5 * HOUR) - 60
        while at > books.now - 7 * DAY:
            uid = chance.choices(list(habits), (3, 3, 3, 2, 1))[0]
            name, hours, busy = habits[uid]
            seconds = hours * HOUR * chance.uniform(0.6, 1.6)
            use = {"busy": busy + chance.randint(-6, 6), "peak_gib": busy * 3 // 4}
            wait = chance.expovariate(1 / (400 * hours))
            books.ran(uid, f"{name}-{books.made}", [card], at - seconds, seconds, wait=wait, **use)
            is_quiet = 3.2 * DAY < books.now - at < 5 * DAY
            at -= seconds + chance.expovariate(1 / ((6 if is_quiet else 0.7) * HOUR))
