"""The ways in which `docker run` lines ask for GPUs, turned into one request.

None of them gives a container a device by itself. They only say what to book.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpuyard.cli.docker_flags import fields_of
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import CannotStart, InvalidField, quote

# Returns this host's devices, or None if the workload goes to a cluster.
Look = Callable[[], Inventory | None]
_ID_LIST = r"[\w:.-]+(,[\w:.-]+)*"
_DIGITS = "0123456789"


def gpu_request(
    flags: Mapping[str, Any], env: Mapping[str, str], look: Look
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the request's count, devices and vendor, and the variables that were no part of it."""
    count, named = _read_gpus(flags["count"])
    nodes = [each.partition(":")[0] for each in flags["devices"] if each.startswith("/")]
    cdi_names = [each for each in flags["devices"] if "=" in each and not each.startswith("/")]
    choices = [each for each in flags["devices"] if not (each.startswith("/") or "=" in each)]
    vendors = _vendors_meant(nodes, cdi_names, flags["runtime"])
    inventory = look() if vendors or nodes else None
    if inventory:
        vendors = [x for x in vendors if any(card.vendor == x for card in inventory.devices)]
    named += [name.partition("=")[2] for name in cdi_names]
    if nodes and not (named or choices or count == "0"):
        named = _cards_of(nodes, inventory)
    if "all" in named:
        count, named = count or "all", []
    rest = dict(env)
    for name in _selecting_variables(env) if flags["image"] else ():
        ids, known_count = env[name].split(","), count or str(len(named) or 1)
        is_relative = name not in _runtime_variables()
        repeats_request = _is_every_ordinal(ids, known_count) if is_relative else ids == named
        if repeats_request or ids == ["all"]:
            del rest[name]
        elif not (named or choices or count == "0") and ids not in (["none"], ["void"]):
            named = rest.pop(name).split(",")
    named = list(dict.fromkeys(named))
    return {
        "count": str(len(named) or 1) if count is None else count,
        "devices": (*choices, *named),
        "vendor": flags["vendor"] or next(iter(vendors), None),
    }, rest


def _read_gpus(text: str | None) -> tuple[str | None, list[str]]:
    """Return the count and the devices of --gpus, as in `2`, `all` or `"device=0,1"`."""
    if text is None or "=" not in text:
        return text, []
    count, named, key = None, [], "count"
    for field in (part for each in fields_of(text) for part in each.split(",")):
        # A value without a key goes on with the list before it.
        key, _, value = field.partition("=") if "=" in field else (key, "", field)
        if key == "count" and count is None:
            count = value
        elif key == "device" and value:
            named.append(value.strip())
        elif key not in ("capabilities", "driver"):
            remedy = "Write a number, all, or device=0,1."
            raise InvalidField("gpus.count", f"{quote(text)} names no devices", remedy)
    return count, named


def _vendors_meant(
    nodes: Sequence[str], cdi_names: Sequence[str], runtime: str | None
) -> list[str]:
    """Return the vendors that the options point to, the likeliest first."""
    kinds = {row.injection.cdi_kind: row.name for row in VENDORS.values()}
    meant = [row.name for row in VENDORS.values() if row.has_runtime(runtime)]
    for name in cdi_names:
        if (kind := name.partition("=")[0]) not in kinds:
            remedy = "Name a GPU, as in nvidia.com/gpu=0, or a node by its path."
            raise InvalidField("gpus.devices", f"{quote(name)} is no vendor's GPU", remedy)
        meant.append(kinds[kind])
    if nodes:
        from gpuyard.access.extra_nodes import vendors_of_node

        meant += [vendor for node in nodes for vendor in vendors_of_node(node, VENDORS)]
    return sorted(dict.fromkeys(meant), key=meant.count, reverse=True)


def _cards_of(nodes: Sequence[str], inventory: Inventory | None) -> list[str]:
    """Return the ids of the devices whose own nodes are among these, such as /dev/nvidia3."""
    from gpuyard.access.host_files import HostFiles

    by_node: dict[str, str] = {}
    patterns = [row.injection.node or "" for row in VENDORS.values()]
    stems = {pattern.partition("{")[0] for pattern in patterns}
    if inventory:
        files = HostFiles(inventory, None, VENDORS)
        # A partition with a node of its own comes after its card, and takes the card's place.
        for device in (each for each in inventory.walk() if each.gpu_instance_id is None):
            with suppress(CannotStart):  # A lost card's node has no name.
                by_node |= dict.fromkeys(files.node_names(device), device.id)
        stems = {name.rstrip(_DIGITS) for name in by_node}
    wanted = [node for node in nodes if node[-1] in _DIGITS and node.rstrip(_DIGITS) in stems]
    for node in wanted:
        if node not in by_node:
            where = "of this host" if inventory else "that a cluster could be asked for"
            remedy = "Name it by its index or id, or leave it out."
            raise InvalidField("gpus.devices", f"{node} is no GPU {where}", remedy)
    return [by_node[node] for node in wanted]


def _runtime_variables() -> list[str]:
    return [name for row in VENDORS.values() if (name := row.injection.runtime_variable)]


def _selecting_variables(env: Mapping[str, str]) -> list[str]:
    """Return those that list devices, each before any that counts among its devices."""
    names = _runtime_variables()
    names += [row.selector_variable for row in VENDORS.values()]
    names += [name for row in VENDORS.values() for name in row.ordinal_variables]
    return [x for x in dict.fromkeys(names) if re.fullmatch(_ID_LIST, env.get(x, ""), re.ASCII)]


def _is_every_ordinal(ids: list[str], count: str) -> bool:
    """Whether the list is 0 to count - 1, which is how a container numbers its devices anyway."""
    return count == str(len(ids)) and ids == [str(at) for at in range(len(ids))]
