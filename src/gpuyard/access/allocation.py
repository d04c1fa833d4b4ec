"""The devices that a caller has been confined to, as by Slurm or by an `export` of their own."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpuyard.access.selectors import runtime_numbers
from gpuyard.hardware.vendors import Vendor, Vendors
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import InvalidInput, quote
from gpuyard.model.requests import Request

# Given to a job whose caller had an allocation, so that what the job submits stays within it too.
ALLOWED_VARIABLE = "GPUYARD_ALLOWED_DEVICES"
# HIP reads CUDA's variable where its own is not set.
_HIP_FALLBACK = "CUDA_VISIBLE_DEVICES"


class Allocation(Struct, frozen=True):
    """The devices that a caller may use. `variable` is where the ids came from, for messages."""

    variable: str
    device_ids: tuple[str, ...]


def allocation_of(
    env: Mapping[str, str], inventory: Inventory, vendors: Vendors, only_vendor: str | None = None
) -> Allocation | None:
    """Return the devices that the caller's variables leave visible. None if they confine nothing.

    A list that gpuyard set, or that a launcher cut from it, is the parent job's and is ignored.
    """
    parents = set(env.get("GPUYARD_DEVICES", "").split(","))
    present = dict.fromkeys(card.vendor for card in inventory.devices if card.vendor in vendors)
    taken = {vendors[name].selector_variable for name in present}
    visible: dict[str, list[str]] = {}
    for row in (vendors[name] for name in present if only_vendor in (None, name)):
        names = [row.selector_variable, *row.ordinal_variables]
        if row.ordinal_variables and _HIP_FALLBACK not in taken and names[-1] not in env:
            names.append(_HIP_FALLBACK)
        if given := [name for name in names if env.get(name, "").strip() not in ("", "all")]:
            ids = _visible(inventory, row, [env[name] for name in given])
            if not (ids and parents.issuperset(ids)):
                visible.setdefault(given[0], []).extend(ids)
    if any(visible.values()):
        return Allocation(" and ".join(visible), tuple(x for ids in visible.values() for x in ids))
    # Inside a container that gpuyard started, the numbers are of another view of the host.
    if visible and "GPUYARD_DEVICES" not in env:
        name = next(iter(visible))
        raise InvalidInput(
            f"your {name} is {quote(env[name])}, which leaves no device of this host",
            "Unset it, or name a device with --device.",
        )
    known = {device.id for device in inventory.walk()}
    allowed = tuple(each for each in env.get(ALLOWED_VARIABLE, "").split(",") if each in known)
    return Allocation(ALLOWED_VARIABLE, allowed) if allowed else None


def allowed_env(request: Request) -> dict[str, str]:
    """Return the variable that passes the allocation of a request's caller on to its job."""
    return {ALLOWED_VARIABLE: ",".join(request.device_ids)} if request.narrowed_by else {}


def _visible(inventory: Inventory, row: Vendor, lists: Sequence[str]) -> list[str]:
    """List the ids that the first list names, cut down by each later one, which counts from 0."""
    devices = [device for device in inventory.walk() if device.vendor == row.name]
    by_number = {number: key for key, number in runtime_numbers(inventory, row).items()}
    ids = list(_named(lists[0], by_number, devices))
    for text in lists[1:]:
        # Slurm writes the host's numbers into every variable, so a repeat cuts nothing.
        if text != lists[0]:
            ids = list(_named(text, dict(enumerate(ids)), [d for d in devices if d.id in ids]))
    return list(dict.fromkeys(ids))


def _named(text: str, by_number: Mapping[int, str], devices: Sequence[Device]) -> Iterator[str]:
    """Yield the ids in a list of numbers and UUID prefixes. As in CUDA, a wrong entry ends it."""
    for word in (word.strip().lower() for word in text.split(",")):
        if word.isdecimal():
            found = [key for number, key in by_number.items() if str(number) == word]
        else:
            found = [
                d.id for d in devices if word and (d.selector or d.id).lower().startswith(word)
            ]
        if len(found) != 1:
            return
        yield found[0]
