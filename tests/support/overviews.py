"""A made-up busy host, with several users, for drawing."""

import math
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from gpuyard.backends.host.overview import DeviceView, Overview, Split
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.model.devices import Reading
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Status
from gpuyard.model.units import GIB

# Name, owner, cards, and GiB used and granted on each. None is the whole card.
_WORK = [
    ("pretrain-7b", "ann", (0, 1, 2, 3), 71, None),
    ("chat-server", "serving", (4,), 36, 40),
    ("embedder", "serving", (4,), 5, 12),
    ("notebook", "bo", (5,), 3, 40),
    ("sweep-lr-3", "chen", (6,), 17, 20),
]
_WHY = (
    "devices 0-3: held by pretrain-7b (ann); device 4: shared by chat-server (serving) and "
    "embedder (serving); device 5: shared by notebook (bo); device 7: enough room"
)


def status(name, owner, minutes=5, **fields):
    since = datetime.now(UTC) - timedelta(minutes=minutes)
    usual = {"state": "running", "request": "1 device", "submitted_at": since}
    return Status(name=name, owner=owner, **usual | fields)


def busy_host(cards=8, moment=0, more_workloads=0):
    inventory = replace(BUILTIN_HOSTS["dgx-h100"](), simulated=True)
    model = inventory.devices[0]
    total_bytes = model.memory_bytes
    work = _WORK + [(f"job-{n}", "chen", (cards - 1,), 0.3, 0.5) for n in range(more_workloads)]
    workloads = []
    for at, (name, owner, indexes, used_gib, granted_gib) in enumerate(work):
        grants = tuple(
            Grant(
                container="main",
                device_id=f"GPU-{index}",
                card_id=f"GPU-{index}",
                device_label=str(index),
                memory_bytes=int(granted_gib * GIB) if granted_gib else total_bytes,
                memory_used_bytes=int(used_gib * GIB),
                compute_percent=None,
                isolation="library" if granted_gib else "exclusive",
                whole=not granted_gib,
            )
            for index in indexes
        )
        workloads.append(status(name, owner, 3000 // (at + 1) ** 3, grants=grants))
    views = []
    for index in range(cards):
        grants = [g for each in workloads for g in each.grants if g.device_label == str(index)]
        used = sum(grant.memory_used_bytes for grant in grants)
        booked = sum(grant.memory_bytes for grant in grants)
        outside = 22 * GIB * (index == 6)
        wave = abs(math.sin(moment / 3 + index))
        percent = min(70 + 60 * wave, 100) if index < 4 else 80 * wave * (used > 4 * GIB)
        reading = Reading(
            utilization_percent=percent,
            temperature_celsius=31 + percent * 0.4,
            power_watts=70 + percent * 6,
        )
        card = replace(model, id=f"GPU-{index}", index=index, reading=reading)
        memory = Split(
            total_bytes=total_bytes,
            used_bytes=used,
            unused_bytes=booked - used,
            outside_bytes=outside,
            free_bytes=total_bytes - booked - outside,
        )
        views.append(
            DeviceView(
                device=card,
                card=card,
                label=str(index),
                memory=memory,
                booked_bytes=booked,
                booked_compute_percent=0,
                outside_programs=("pid 48211 (dee, python, 22 GiB)",) * bool(outside),
            )
        )
    waiting = {"state": "queued", "queue_position": 1, "request": "4 devices", "message": _WHY}
    return Overview(
        inventory=replace(inventory, devices=tuple(view.card for view in views)),
        devices=tuple(views),
        workloads=tuple(workloads),
        queue=(status("finetune", "bo", 12, **waiting),),
    )
