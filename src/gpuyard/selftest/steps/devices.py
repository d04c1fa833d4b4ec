"""Steps on what gpuyard finds, and on what a job is shown."""

import json
import shutil
from collections.abc import Iterator
from typing import Any

from gpuyard.model.devices import normalize_pci_address
from gpuyard.model.units import GIB, MIB
from gpuyard.selftest.results import YES, Wanted, around
from gpuyard.selftest.testbed import GPUYARD
from gpuyard.selftest.trial import Skipped, Trial

# nvidia-smi's fields that must equal ours.
_SAME_FIELDS = {
    "index": "index",
    "uuid": "id",
    "name": "name",
    "driver_version": "driver_version",
    "compute_cap": "compute_capability",
}
_FIELDS = *_SAME_FIELDS, "pci.bus_id", "memory.total", "temperature.gpu"
_CSV = "--format=csv,noheader,nounits"
_NO_ROOM = 75


def detection(trial: Trial) -> None:
    """`devices` is run inside a share, where it must still see whole cards."""
    if not shutil.which("nvidia-smi"):
        raise Skipped("nvidia-smi is not on the PATH")
    lines = trial.command("nvidia-smi", f"--query-gpu={','.join(_FIELDS)}", _CSV).stdout
    rows = [dict(zip(_FIELDS, line.split(", "), strict=True)) for line in lines.splitlines()]
    inside = *GPUYARD, "run", "--no-wait", *trial.share(), "--"
    listed = trial.command(*inside, *GPUYARD, "devices", "--format=json", is_private=True).stdout
    cards = [card for card in json.loads(listed)["devices"] if card["vendor"] == "nvidia"]
    trial.log("devices", memory_bytes=[card["memory_bytes"] for card in cards])
    trial.report("cards", len(cards), always=Wanted(len(rows)))
    differing = {name for pair in zip(cards, rows, strict=False) for name in _differences(*pair)}
    words = trial.command("nvidia-smi", "-L").stdout.split()
    instances = [part["id"] for card in cards for part in card["partitions"]]
    if instances != [word.rstrip(")") for word in words if word.startswith("MIG-")]:
        differing.add("MIG")
    trial.report("unlike nvidia-smi", " ".join(sorted(differing)) or "none", always=Wanted("none"))
    query = f"--id={trial.testbed.cards[0].id}", "--query-gpu=memory.total", _CSV
    total = trial.command(*inside, "nvidia-smi", *query).stdout.strip()
    trial.report("nvidia-smi in a share: total MiB", _number(total))


def _differences(card: dict[str, Any], row: dict[str, str]) -> Iterator[str]:
    yield from (field for field, key in _SAME_FIELDS.items() if row[field] != str(card[key]))
    if normalize_pci_address(row["pci.bus_id"]) != card["pci_address"]:
        yield "pci.bus_id"
    for field, ours, margin in (
        ("memory.total", card["memory_bytes"] and card["memory_bytes"] / MIB, 1),
        ("temperature.gpu", card["reading"]["temperature_celsius"], 10),
    ):
        theirs = _number(row[field])
        if theirs is not None and (ours is None or abs(ours - theirs) > margin):
            yield field


def _number(text: str) -> int | None:
    """nvidia-smi writes what it does not know as [N/A]."""
    return int(text) if text.isdecimal() else None


def variables(trial: Trial) -> None:
    testbed = trial.testbed
    card, share_mib = testbed.cards[0], testbed.share_bytes // MIB
    by_number = trial.start(trial.share())
    by_uuid = trial.start(trial.share(), env={"GPUYARD_DEVICE_VARIABLES": "uuids"})
    without_any = trial.start(["--gpus", "0"])
    seen = by_number.call("look")
    for how, each in (("by default", seen), ("by UUID", by_uuid.call("look"))):
        is_alone = [device["id"] for device in each["devices"]] == [card.id]
        trial.report(f"CUDA sees its card alone, {how}", is_alone, always=YES)
    given = seen["variables"]
    names_it = given["CUDA_VISIBLE_DEVICES"] in (str(card.index), card.id)
    trial.report(
        "the variables name it", names_it and given["GPUYARD_DEVICES"] == card.id, always=YES
    )
    trial.report("the limiter is loaded", seen["is_hooked"], always=Wanted(trial.is_limited))
    trial.report(
        "the device's size, MiB",
        sum(device["total_bytes"] for device in seen["devices"]) / MIB,
        limited=Wanted(least=share_mib - 1024, most=share_mib),
        # Shares that fill the card add up to this.
        unlimited=around((card.bookable_bytes or 0) / MIB, 8),
    )
    trial.report(
        "devices with --gpus 0", len(without_any.call("look")["devices"]), always=Wanted(0)
    )


def outsider(trial: Trial) -> None:
    """A program outside gpuyard keeps its card from being granted whole, or in full as a share."""
    testbed = trial.testbed
    flags = trial.share(memory_bytes=testbed.room_bytes - 64 * MIB) if trial.is_limited else None
    ask = *GPUYARD, "run", "--no-wait", *(flags or trial.whole()), "--", "true"
    program = trial.start(None, env={"CUDA_VISIBLE_DEVICES": testbed.cards[0].id})
    program.call("open")
    program.call("fill", most_bytes=min(2 * GIB, testbed.share_bytes))
    refusal = trial.command(*ask, status=None)
    is_refused = refusal.returncode == _NO_ROOM and "outside gpuyard" in refusal.stderr
    trial.report("refused while it runs", is_refused, always=YES)
    program.finish()
    trial.wait_for_idle_card()
    trial.report("granted after it", trial.command(*ask, status=None).returncode == 0, always=YES)
