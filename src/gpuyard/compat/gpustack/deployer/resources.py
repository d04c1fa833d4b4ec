"""A container's `resources`, which name its CPUs, its memory and its devices."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, Literal

from gpuyard.compat.gpustack import envs, settings
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.containers import CLUSTER_RESOURCE
from gpuyard.model.errors import InvalidField, quote, suggest
from gpuyard.model.requests import Gpus

# How named devices are taken: whoever holds them, when they are free, or only by their number.
Taking = Literal["overbook", "wait", "count"]
_MISSPELT_SIMILARITY = 0.87
_SLICED, _MEMORY, _COMPUTE = ".sliced", ".sliced.memory-percentage", ".sliced.cores-percentage"


def size_text(size: str | float | None) -> str | None:
    """Return the size as text with a unit. A bare number is bytes."""
    return _amount(size, "{:.0f}B")


def _amount(given: str | float | None, number_format: str) -> str | None:
    """Return a limit as text, or None for 0. Text with a unit stays as it is."""
    try:
        return number_format.format(number) if (number := float(given or 0)) else None
    except (ValueError, OverflowError):
        return str(given)


def asks_for_slice(resources: Mapping[str, Any] | None) -> bool:
    return any(key.endswith(_SLICED) for key in resources or ())


def limits_of(
    resources: Mapping[str, Any], taking: Taking, *, in_cluster: bool, offered: Collection[str]
) -> dict[str, Any]:
    """Return the fields of our container.

    `offered` names the resources of the cluster's nodes. Where GPUStack's operator offers a slice,
    its keys go into the pod as they are. Elsewhere it is one of gpuyard's shares.
    """
    rest = {key: value for key, value in resources.items() if value is not None}
    fields: dict[str, Any] = {
        "cpus": _amount(rest.pop("cpu", None), "{:.3f}"),
        "memory": size_text(rest.pop("memory", None)),
    }
    by_name: dict[str, str | None] = {key: x for x, key in settings.resource_keys().items()}
    by_name[envs.read("DEPLOY_AUTOMAP_RESOURCE_KEY")] = None
    by_count = {
        name + suffix: vendor
        for vendor, kind in settings.kinds().items()
        for name in (kind, VENDORS[vendor].resources.count, VENDORS[vendor].injection.cdi_kind)
        for suffix in ("", _SLICED)
    }
    parts = {key + x.removeprefix(_SLICED) for key in rest for x in (_MEMORY, _COMPUTE)}
    keys = [key for key in rest if not (key in parts and _SLICED in key)]
    passed = [key for key in keys if key not in by_name and key not in by_count]
    for key in passed:
        _check_passed(key, [*by_name, *by_count], in_cluster)
    for whole in (key for key in keys if key.endswith(_SLICED) and key in offered):
        passed += [key for key in rest if key.startswith(whole)]
    keys = [key for key in keys if key not in passed]
    # An operator's partition is asked for by several keys together, and HAMi's sizes go with any.
    sizes = {name for row in VENDORS.values() for name in row.resources.names()}
    others = [key for key in passed if _brings_devices(key) and key not in sizes]
    if len(asking := keys + others[:1]) > 1:
        raise InvalidField(f"resources.{asking[1]}", f"is given beside {asking[0]}", "Keep one.")
    if in_cluster:
        fields["cluster_resources"] = {key: str(rest[key]).removesuffix(".0") for key in passed}
    if not keys:
        return fields
    try:
        if (key := keys[0]) in by_count:
            return fields | {"gpus": _counted(rest, key, by_count[key])}
        return fields | {"gpus": _named(rest[key], by_name[key], taking, in_cluster)}
    except InvalidField as error:
        raise InvalidField(f"resources.{key}", error.problem, error.remedy) from None


def _brings_devices(key: str) -> bool:
    return any(row.is_device_resource(key) for row in VENDORS.values())


def is_from_a_plugin(resources: Mapping[str, Any], taking: Taking) -> bool:
    """Return whether, in a cluster, something other than the plan chooses its devices."""
    named = *settings.resource_keys().values(), envs.read("DEPLOY_AUTOMAP_RESOURCE_KEY")
    asked = (key for key, value in resources.items() if value)
    return any(taking == "count" if key in named else _brings_devices(key) for key in asked)


def _check_passed(key: str, known: list[str], in_cluster: bool) -> None:
    """Refuse a misspelt name, for which a pod would stay pending and a container would run bare."""
    field = f"resources.{key}"
    is_for_gpus = _brings_devices(key)
    is_misspelt = not is_for_gpus and get_close_matches(key, known, cutoff=_MISSPELT_SIMILARITY)
    if is_misspelt or _SLICED in key or not re.fullmatch(CLUSTER_RESOURCE, key):
        remedy = suggest(key, ["cpu", "memory", *known])
        raise InvalidField(field, "is no resource that gpuyard can give", remedy)
    if is_for_gpus and not in_cluster:
        raise InvalidField(field, "is for Kubernetes only", "Name devices, or ask for a slice.")
    if not in_cluster:
        envs.warn_once(f"the resource {key} is for Kubernetes, and has no effect here")


def _named(value: object, vendor: str | None, taking: Taking, in_cluster: bool) -> Gpus | None:
    if not isinstance(value, str):
        problem = f"{quote(value)} is not text, and would not be a count"
        raise InvalidField("devices", problem, 'Name devices, as in "0,1", or write "all".')
    ids = list(dict.fromkeys(envs.to_list(value)))
    if not ids:
        return None
    if vendor is None and envs.read("DETECT") != "Auto":
        vendor = envs.read("DETECT")
    binds_memory = not in_cluster and envs.read("DEPLOY_NUMA_AFFINITY")
    return Gpus(
        count="all" if ids == ["all"] else len(ids),
        devices=() if ids == ["all"] or taking == "count" else ids,
        vendor=vendor,
        overbook=taking == "overbook",
        pin_cpus=binds_memory or (not in_cluster and envs.read("DEPLOY_CPU_AFFINITY")),
        bind_memory=binds_memory,
    )


def _counted(resources: Mapping[str, Any], key: str, vendor: str) -> Gpus:
    """Return the request for a device plugin's key, or for a slice of GPUStack's operator."""
    base = key.removesuffix(_SLICED)
    count, memory, compute = (
        int(value) if isinstance(value, str) and value.isdecimal() else value
        for value in map(resources.get, (key, base + _MEMORY, base + _COMPUTE))
    )
    return Gpus(
        count=count or 0,
        vendor=vendor,
        memory=f"{memory}%" if memory else None,
        compute=compute or None,
    )
