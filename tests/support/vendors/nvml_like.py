"""What the vendors that share nvml_like.c have in common."""

import gpuyard
from gpuyard.access.injection import InjectionMethod, container_edits
from gpuyard.model.requests import Gpus, Grant

SOURCE = "nvml_like.c"
LISTS_PROCESSES = True
LOST = "!15"


def of_card(prefix, keys):
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def processes(listed):
    rows = {f"process.{at}": tuple(each) for at, each in enumerate(listed)}
    return {"processes": len(listed)} | rows


def shared_state(cards, first_uuid_word, own_keys):
    """`own_keys` gives a card's further keys."""
    keys = {"count": len(cards)}
    for card in cards:
        usual = {
            "handle": 0,
            "uuid": f"GPU-{first_uuid_word + card.index:08x}-4211-0208-0000-000000ab261d",
            "name": card.name,
            "pci": card.pci_address.upper(),
            "memory": (card.memory_bytes, card.used_bytes),
            "utilization": card.utilization_percent,
            "celsius": card.celsius,
            "power": card.watts * 1000,
        }
        keys |= of_card(card.index, usual | processes(card.processes) | own_keys(card))
    return keys


def edits_of(host, monkeypatch, indexes, **means):
    """What a container gets for the devices of those indexes, each granted whole."""
    monkeypatch.setenv("STANDIN_FOLDER", str(host.cli.folder))
    inventory = gpuyard.detect(sysroot=host.sysfs.root)
    grants = [
        Grant(
            container="main",
            device_id=device.id,
            card_id=card.id,
            device_label=str(device.index),
            memory_bytes=device.memory_bytes,
            compute_percent=None,
            isolation="exclusive",
            whole=True,
        )
        for card in inventory.devices
        for device in card.partitions or (card,)
        if device.index in indexes
    ]
    means = InjectionMethod(sysroot=str(host.sysfs.root), sysroot_is_host=True, **means)
    return container_edits(grants, Gpus(count=len(grants)), inventory, means, privileged=False)
