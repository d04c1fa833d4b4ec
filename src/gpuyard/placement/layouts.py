"""Where a new partition can go on a card, and which of those places costs the least."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuyard.model.devices import Device, Place, Profile


def profiles_by_size(card: Device) -> list[Profile]:
    profiles = card.layout.profiles if card.layout else ()
    return sorted(profiles, key=lambda each: (each.memory_bytes, each.compute_units))


def planned_partitions(card: Device) -> Iterator[tuple[Place, Device]]:
    """Yield each partition that could be made on the idle card, smallest first. They overlap."""
    if not (card.layout and card.layout.is_handed_over):
        return
    lasting = [each.place for each in card.layout.instances if not each.is_temporary]
    for profile in profiles_by_size(card):
        # The last slice serves the fewest profiles, so whoever takes the first free one does well.
        for start in sorted(profile.starts, reverse=True):
            place = Place(profile=profile.name, start=start, size=profile.size)
            if not any(map(place.overlaps, lasting)):
                yield place, replace(card.partition(profile), id=place.id_on(card.id))


def losses(place: Place, free: Sequence[Place], profiles: Sequence[str]) -> tuple[int, ...]:
    """Count for each of `profiles` how many of its `free` places this one would take away."""
    lost = [each.profile for each in free if each.overlaps(place)]
    return tuple(map(lost.count, profiles))


def larger_profiles(card: Device, place: Place) -> list[str]:
    """List the profiles that are larger than this place's, largest first."""
    names = [each.name for each in reversed(profiles_by_size(card))]
    return names[: names.index(place.profile)]


def harm(card: Device, place: Place, free: Sequence[Place]) -> tuple[int, tuple[int, ...]]:
    """Count the larger profiles that a place would make impossible, and what each would lose."""
    larger = larger_profiles(card, place)
    kept = {each.profile for each in free if not each.overlaps(place)}
    ended = {each.profile for each in free}.intersection(larger) - kept
    return len(ended), losses(place, free, larger)


def memory_percent(partition: Device, card: Device) -> float:
    """Return a partition's percent of its card's memory.

    Cards are cut in eighths, of each of which the driver keeps a little.
    """
    part = (partition.memory_bytes or 0) / (card.memory_bytes or 1 << 60)
    eighths = round(8 * part)
    return 100 * (eighths / 8 if 0.85 * eighths / 8 < part < eighths / 8 else part)


def compute_percent(partition: Device, card: Device) -> int | None:
    """Return a partition's percent of its card's compute, rounded up as HAMi does."""
    units = card.compute_units or max((x.compute_units for x in profiles_by_size(card)), default=0)
    if not (units and partition.compute_units):
        return None
    return -(-100 * partition.compute_units // units)
