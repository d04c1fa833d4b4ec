"""Which of the catalogue's images are meant."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.images import catalogue, references, runners
from gpuyard.images.catalogue import Build
from gpuyard.images.references import Reference
from gpuyard.model.devices import Device
from gpuyard.model.errors import InvalidInput, UnfitImage, quote, suggest

FIELDS = "backend", "backend_version", "backend_variant", "service", "service_version"


class Filters(Struct, frozen=True, kw_only=True):
    # By field of a build: shell patterns, of which one must match.
    patterns: dict[str, Sequence[str]]
    repositories: Sequence[str] = ()
    platform: str | None = None
    deprecated: bool = False
    # Only the builds that these would get.
    cards: Sequence[Device] | None = None


def matches(value: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatchcase(value, pattern) for pattern in patterns)


def in_repositories(name: Reference, patterns: Sequence[str]) -> bool:
    return any(matches(x, patterns) for x in (name.repository, name.repository.split("/")[-1]))


def select(filters: Filters) -> list[Build]:
    everything = catalogue.builds()
    for field in ("backend", "service"):
        known = sorted({getattr(each, field) for each in everything})
        for word in filters.patterns.get(field, ()):
            if not any(fnmatchcase(each, word) for each in known):
                cause = f"the catalogue has no {field} {quote(word)}"
                raise InvalidInput(cause, suggest(word, known))
    return [
        each
        for each in everything
        if all(matches(getattr(each, k), patterns) for k, patterns in filters.patterns.items())
        and in_repositories(references.parse(each.image), filters.repositories)
        and each.platform == (filters.platform or each.platform)
        and (filters.deprecated or not each.deprecated)
        and (filters.cards is None or any(_is_chosen(each, card) for card in filters.cards))
    ]


def _is_chosen(build: Build, card: Device) -> bool:
    with suppress(UnfitImage):
        if tag := runners.parse(build.image):
            return (
                runners.resolve(replace(tag, version="X.Y"), card, build.platform).image
                == build.image
            )
    return False
