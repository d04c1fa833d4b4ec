"""What a pod asks for, in the words of HAMi, of Katalyst and of the vendors' plugins."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.kubernetes.pooling import POOL_FIELD, pool_of
from gpuyard.clients.kube.objects import Container, Pod, quantity
from gpuyard.cluster import aliases
from gpuyard.cluster.autoscaling import milli_resource
from gpuyard.cluster.config import Config, Defaults
from gpuyard.cluster.hami import device_id_of
from gpuyard.hardware.vendors import VENDORS, Vendor, Vendors
from gpuyard.model.errors import InvalidField, quote, suggest
from gpuyard.model.requests import MOST_DEVICES, Request, Role
from gpuyard.model.units import MIB

KATALYST_MEMORY = "resource.katalyst.kubewharf.io/gpu_memory"
PRIORITY, MOST_PRIORITY = "nvidia.com/priority", 1000
IGNORE_LABEL = "hami.io/webhook"
NICS, STRICT = "gpuyard.io/nics", "gpuyard.io/strict"
NUMA_BIND, MODE = "nvidia.com/numa-bind", "nvidia.com/vgpu-mode"
MODES = ("hami-core", "mig")
NODE_POLICY, DEVICE_POLICY = "hami.io/node-scheduler-policy", "hami.io/gpu-scheduler-policy"
_DEVICE_POLICIES = ("binpack", "spread", "numa", "mutex", "topology-aware")
_INT32 = (1 << 31) - 1
# A memory figure is MiB up to the first, and bytes from the second.
MOST_MIB, _LEAST_BYTES, _MOST_BYTES = 999_999, 64 * MIB, 1 << 50
# A card's memory that is not given is all of it, and so is the compute of any but NVIDIA's.
_OTHERS_DEFAULTS = Defaults(compute_percent=100)
_TRUTH = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("", "0", "f", "false"), False)


class Wish(Struct, frozen=True, kw_only=True):
    requests: tuple[Request, ...] = ()
    # Whether nodes are packed, and whether devices are. None leaves both to the cluster's policy.
    packs: tuple[bool, bool] | None = None
    # By vendor: parts of a model's name of which one must match, and those of which none may.
    types: dict[str, tuple[list[str], list[str]]] = {}
    nics: bool = False

    def allows(self, vendor: str, model: str) -> bool:
        wanted, unwanted = self.types.get(vendor, ([], []))
        name = _plain(f"{vendor}-{model}")
        is_wanted = not wanted or any(part in name for part in wanted)
        return is_wanted and not any(part in name for part in unwanted)

    def among(self, kinds: Iterable[tuple[str, str]]) -> tuple[Request, ...]:
        """Return its requests, held to the allowed models among pairs of vendor and model."""
        models = tuple(sorted({model for vendor, model in kinds if self.allows(vendor, model)}))
        return tuple(replace(each, models=models or ("",)) for each in self.requests)


class Amounts(Struct, frozen=True, kw_only=True):
    """One container's limits for one vendor. None where it gives none."""

    count: int | None
    memory_bytes: int | None
    memory_percent: float | None
    compute_percent: int | None


def _plain(text: str) -> str:
    return text.lower().replace("_", " ")


def resource_names(config: Config) -> list[str]:
    names = [name for vendor in config.rows.values() for name in vendor.resources.names()]
    return [*names, *map(milli_resource, config.rows.values()), KATALYST_MEMORY, PRIORITY]


def _field(place: str, name: str) -> str:
    return f"{place}.resources.limits[{name}]"


def _number(place: str, container: Container, name: str | None, most: int) -> int | None:
    given = container.resources.limits.get(name or "", container.resources.requests.get(name or ""))
    if name is None or given is None:
        return None
    value = quantity(given)
    if value is None or value != int(value) or not 0 <= value <= most:
        remedy = f"Use a whole number from 0 to {most}."
        if most == _MOST_BYTES:
            remedy = "Write MiB, such as 8000, or a size, such as 8Gi."
        raise InvalidField(_field(place, name), f"{quote(given)} is not possible", remedy)
    return int(value)


def _size(place: str, container: Container, name: str | None) -> int:
    value = _number(place, container, name, _MOST_BYTES) or 0
    if MOST_MIB < value < _LEAST_BYTES:
        problem = f"{value} is too much as MiB, and too little as bytes"
        raise InvalidField(_field(place, name or ""), problem, "Write 64Mi or more, or plain MiB.")
    return value


def as_mib(value: int) -> int:
    return value if value <= MOST_MIB else -(-value // MIB)


def amounts_of(place: str, container: Container, vendor: Vendor, config: Config) -> Amounts | None:
    """Read what a container asks of a vendor, or None. Memory and compute of 0 count as unset."""
    names, given = vendor.resources, container.resources
    if {*given.limits, *given.requests}.isdisjoint((*names.names(), KATALYST_MEMORY)):
        return None
    found = Amounts(
        count=_number(place, container, names.count, MOST_DEVICES),
        memory_bytes=as_mib(_size(place, container, names.memory)) * MIB or None,
        memory_percent=_number(place, container, names.memory_percent, 100) or None,
        compute_percent=_number(place, container, names.compute, _INT32),
    )
    if vendor is _katalyst_vendor(container, config.rows):
        found = _with_total(place, container, found, config)
    wants_share = found.memory_bytes or found.memory_percent or found.compute_percent
    if found.count == 0 and wants_share:
        problem = "is 0, but the container asks for GPU memory or compute"
        raise InvalidField(_field(place, names.count), problem, "Raise it, or remove those.")
    return found if found.count or wants_share else None


def _katalyst_vendor(container: Container, rows: Vendors) -> Vendor | None:
    limits = container.resources.limits
    if KATALYST_MEMORY not in limits:
        return None
    counted = (each for each in rows.values() if quantity(limits.get(each.resources.count, 0)))
    return next(counted, rows["nvidia"])


def _with_total(place: str, container: Container, found: Amounts, config: Config) -> Amounts:
    total, field = _size(place, container, KATALYST_MEMORY), _field(place, KATALYST_MEMORY)
    count, units = found.count or config.defaults.count, config.katalyst_units_per_gpu
    if not total:
        return found
    if found.memory_bytes or found.memory_percent:
        raise InvalidField(field, "is given beside a memory for each device", "Keep one of them.")
    if total > MOST_MIB:
        return replace(found, memory_bytes=-(-total // count))
    if total > units * count:
        problem = f"{total} is more than {count} of {units} units each"
        raise InvalidField(field, problem, "Ask for more devices, or write a size such as 8Gi.")
    return replace(found, memory_percent=max(100 * total / units / count, 0.01))


def _request(
    container: Container, role: Role, vendor: str, given: Amounts, config: Config, pod: Pod
) -> Request:
    defaults = config.defaults if vendor == "nvidia" else _OTHERS_DEFAULTS
    if vendor == "nvidia" and is_ignored(pod):
        defaults = Defaults()
    memory_bytes = given.memory_bytes
    if not (memory_bytes or given.memory_percent):
        memory_bytes = defaults.memory_mib * MIB or None
    percent = None if memory_bytes else given.memory_percent or 100
    compute = given.compute_percent
    if compute is None:
        compute = 100 if percent == 100 else defaults.compute_percent
    if KATALYST_MEMORY in container.resources.limits and percent != 100:
        compute = given.compute_percent or 0
    is_whole = percent == 100 and compute >= 100
    choosing, count = config.choosing(vendor), given.count or defaults.count
    filters = (*choosing.filters, "compute-left")
    has_mig = bool(VENDORS[vendor].resources.partition_prefix)
    modes = modes_of(pod.metadata.annotations).intersection(MODES if vendor == "nvidia" else ())
    # A process can use one instance, so several are given only to a pod that insists.
    if has_mig and modes != {"mig"} and (count > 1 or modes == {"hami-core"}):
        filters += ("no-partitions",)
    request = Request(
        container=container.name,
        role=role,
        vendor=vendor,
        count=count,
        memory_bytes=memory_bytes,
        memory_percent=None if is_whole else percent,
        compute_percent=None if is_whole else min(compute, 100) or None,
        strict_compute=bool(compute) and not is_whole and caps_compute(container),
        steps=replace(choosing.steps, filters=filters),
        strict=choosing.strict,
        may_make_partitions=vendor == "nvidia" and "no-partitions" not in filters,
    )
    if modes != {"mig"}:
        return request
    # What it leaves out, any profile has enough of.
    return replace(
        request,
        needs_hardware=True,
        memory_percent=None if memory_bytes else given.memory_percent,
        compute_percent=min(given.compute_percent or 0, 100) or None,
    )


def alias_requests(
    place: str, container: Container, role: Role, vendor: Vendor, config: Config
) -> Iterator[tuple[str, Request]]:
    """Yield what a container asks for under the names of the vendor's plugin, with each name."""
    for name in (each for each in container.resources.limits if aliases.is_alias(each, vendor)):
        if not (count := _number(place, container, name, MOST_DEVICES)):
            continue
        if amounts_of(place, container, vendor, config):
            problem = f"is given beside {vendor.resources.count}, or a share of that"
            raise InvalidField(_field(place, name), problem, "Keep one of them.")
        choosing, profiles = config.choosing(vendor.name), vendor.resources.profiles
        request = Request(
            container=container.name,
            role=role,
            vendor=vendor.name,
            count=count,
            steps=choosing.steps,
            strict=choosing.strict,
        )
        profile = aliases.profile_in(name, vendor)
        if profiles and profile and profile != profiles.uncut:
            model = profiles.in_name.format(profile)
            yield name, replace(request, model=model, needs_hardware=True, may_make_partitions=True)
            continue
        if not profile:
            # The vendor's plugin promises no distinct cards for several replicas.
            cards = math.ceil(count / config.split_count)
            percent = math.floor(10_000 * count / cards / config.split_count) / 100
            request = replace(request, count=cards, memory_percent=percent)
        filters = (*choosing.filters, "compute-left", "no-partitions")
        yield name, replace(request, steps=replace(choosing.steps, filters=filters))


def is_ignored(pod: Pod) -> bool:
    """Whether it has the label by which HAMi passes a pod over. Its count means whole cards."""
    return pod.metadata.labels.get(IGNORE_LABEL) == "ignore"


def modes_of(annotations: Mapping[str, str]) -> set[str]:
    return {word.lower() for word in words(annotations, MODE)}


def caps_compute(container: Container) -> bool:
    return container.variables.get("GPU_CORE_UTILIZATION_POLICY", "").lower() == "force"


def priority_of(place: str, container: Container) -> int:
    """Convert HAMi's priority, where less wins and 1 is usual, to ours: more wins, 0 is usual."""
    given = _number(place, container, PRIORITY, MOST_PRIORITY)
    return 0 if given is None else 1 - given


def flag(annotations: Mapping[str, str], key: str) -> bool:
    if (found := _TRUTH.get(annotations.get(key, "").strip().lower())) is None:
        problem = f"{quote(annotations[key])} is not true or false"
        raise InvalidField(_annotation(key), problem, 'Write "true" or "false".')
    return found


def _annotation(key: str) -> str:
    return f"metadata.annotations[{key}]"


def words(annotations: Mapping[str, str], key: str) -> list[str]:
    return [word for each in annotations.get(key, "").split(",") if (word := each.strip())]


def _policies(annotations: Mapping[str, str], key: str, known: Iterable[str]) -> list[str]:
    given = [word.lower() for word in words(annotations, key)]
    for word in (word for word in given if word not in known):
        raise InvalidField(_annotation(key), f"{quote(word)} is unknown", suggest(word, known))
    return given


def _negated(key: str) -> str:
    return re.sub("/use-", "/nouse-", key)


def _narrowed(request: Request, vendor: Vendor, annotations: Mapping[str, str]) -> Request:
    key = vendor.resources.id_filter
    allowed, excluded = (
        dict.fromkeys(map(device_id_of, words(annotations, each))) for each in (key, _negated(key))
    )
    left = [each for each in allowed if each not in excluded]
    if allowed and not left:
        problem = f"rules out every device that {key} allows"
        raise InvalidField(_annotation(_negated(key)), problem, "Keep one of the two.")
    return replace(
        request,
        device_ids=tuple(left),
        excluded_ids=tuple(excluded),
        one_numa_node=flag(annotations, NUMA_BIND),
        strict=request.strict or flag(annotations, STRICT),
    )


def requests_of(pod: Pod, config: Config) -> Iterator[Request]:
    """Yield a pod's requests, by its resources and its mode alone."""
    roles = pod.device_roles()
    for place, container, _ in pod.members():
        priority_of(place, container)
        for name, vendor in config.rows.items():
            if vendor.resources.profiles:
                found = alias_requests(place, container, roles[container.name], vendor, config)
                yield from (request for _, request in found)
            if given := amounts_of(place, container, vendor, config):
                yield _request(container, roles[container.name], name, given, config, pod)


def _booked(pod: Pod, requests: list[Request]) -> list[Request]:
    """Return the requests that book anything. Of a pool's containers, only the first does."""
    if not (pool := pool_of(pod.metadata.annotations)):
        return requests
    owner, *others = pool
    own = [each for each in requests if each.container == owner]
    if len(own) != 1 or not own[0].whole or own[0].count != len(own[0].device_ids):
        problem = f"its first container, {quote(owner)}, does not book whole devices by their ids"
        raise InvalidField(POOL_FIELD, problem, "Name as many as it asks for.")
    for name, ids in pool.items():
        asked = [(each.vendor, each.whole) for each in requests if each.container == name]
        if asked != [(own[0].vendor, True)] or not ids or not set(ids) <= set(own[0].device_ids):
            problem = f"{quote(name)} must ask only for a whole device, and name some of {owner}'s"
            raise InvalidField(POOL_FIELD, problem)
    return [each for each in requests if each.container not in others]


def wish_of(pod: Pod, config: Config) -> Wish:
    """Read all that a pod asks for. A pod that cannot mean anything raises, naming the field."""
    annotations = pod.metadata.annotations
    requests = [
        _narrowed(each, VENDORS[each.vendor or ""], annotations)
        for each in requests_of(pod, config)
    ]
    if not requests:
        return Wish()
    requests = _booked(pod, requests)
    of_nodes = _policies(annotations, NODE_POLICY, ("binpack", "spread"))
    of_devices = _policies(annotations, DEVICE_POLICY, _DEVICE_POLICIES)
    order = [each for each in of_devices if each in ("binpack", "spread")]
    packs = None
    if of_nodes or order:
        packs = of_nodes[:1] != ["spread"], order[:1] == ["binpack"]
        scores = ("binpack" if packs[1] else "spread",)
        requests = [replace(each, steps=replace(each.steps, scores=scores)) for each in requests]
    if "mutex" in of_devices:
        requests = [
            replace(each, steps=replace(each.steps, filters=(*each.steps.filters, "idle")))
            for each in requests
        ]
    types = {}
    for name, vendor in VENDORS.items():
        if all(each.vendor != name for each in requests):
            continue
        key = vendor.resources.type_filter
        wanted, unwanted = (list(map(_plain, words(annotations, k))) for k in (key, _negated(key)))
        if wanted or unwanted:
            types[name] = wanted, unwanted
    return Wish(requests=tuple(requests), packs=packs, types=types, nics=flag(annotations, NICS))


def honoured_annotations() -> set[str]:
    filters = [
        key for v in VENDORS.values() for key in (v.resources.type_filter, v.resources.id_filter)
    ]
    return {*filters, *map(_negated, filters), NUMA_BIND, MODE, NODE_POLICY, DEVICE_POLICY}
