"""Looks at a stand-in host from the test's own process, which is quicker than the command line."""

import json

import msgspec

import gpuyard
from gpuyard.access.injection import InjectionMethod, container_edits
from gpuyard.model.devices import Inventory
from gpuyard.model.requests import Gpus, Grant


def look_at(vendor_host, monkeypatch, vendor, cards, keys=None, **options):
    cli = vendor_host.install(vendor, cards, keys, **options)
    monkeypatch.setenv("STANDIN_FOLDER", str(cli.folder))
    return gpuyard.detect(sysroot=vendor_host.sysfs.root)


def grants_of(*devices):
    usual = {"container": "main", "compute_percent": None, "isolation": "exclusive", "whole": True}
    return [
        Grant(device_id=x.id, card_id=x.id, device_label="", memory_bytes=x.index + 1, **usual)
        for x in devices
    ]


def edits_of(sysfs, inventory, *devices, **means):
    means = InjectionMethod(sysroot=str(sysfs.root), **means)
    return container_edits(grants_of(*devices), Gpus(), inventory, means, privileged=False)


def inventory_of(cli):
    snapshot = json.loads(cli("snapshot").stdout)
    parts = {key: snapshot[key] for key in ("vendors", "devices", "topology")}
    return msgspec.convert(parts, Inventory)


def state_of(cli, vendor):
    (found,) = (each for each in inventory_of(cli).vendors if each.vendor == vendor)
    return found.state, found.reason


def links_of(cli):
    """By the two cards' indexes."""
    inventory = inventory_of(cli)
    index = {card.id: card.index for card in inventory.devices}
    return {
        (index[link.a], index[link.b]): (link.pcie, link.fabric, link.fabric_links)
        for link in inventory.topology.links
    }


def planned_env(cli, *flags):
    return json.loads(cli("run", "--dry-run", *flags, "--", "true").stdout)["env"]
