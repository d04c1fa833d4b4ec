"""From a runner image's tag to the build that suits a card."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.images import catalogue
from gpuyard.images.catalogue import Build
from gpuyard.images.versions import Version, numbers
from gpuyard.model.containers import ImageChoice
from gpuyard.model.devices import Device
from gpuyard.model.errors import UnfitImage

BACKENDS = {
    "amd": "rocm",
    "ascend": "cann",
    "cambricon": "neuware",
    "hygon": "dtk",
    "iluvatar": "corex",
    "metax": "maca",
    "mthreads": "musa",
    "nvidia": "cuda",
    "thead": "hggc",
}
ANY_BACKEND = "Host"
# CoreX is numbered like its driver. The runtime version there is of the CUDA that it imitates.
_NUMBERED_LIKE_THE_DRIVER = ("corex",)
_FIRST_VERSION_FOR = {"gfx950": (7, 0), "Blackwell": (12, 8)}
_TAG = re.compile(
    rf"((?:.+/)?runner:)({'|'.join((ANY_BACKEND, *BACKENDS.values()))})(X\.Y|\d+(?:\.\d+)*)"
    r"(?:-(\w+))??-([a-z]{3,})(\d[\w.]*)(-\w+)?",
    re.ASCII,
)
_AS_WRITTEN = "set GPUYARD_RUNNER_IMAGES=false to run it as written."
_SEE = "See `gpuyard images list --here`."


class Tag(Struct, frozen=True):
    prefix: str
    backend: str
    version: str
    variant: str
    service: str
    service_version: str
    suffix: str

    def __str__(self) -> str:
        build = f"{self.backend}{self.version}{self.variant and '-'}{self.variant}"
        return f"{self.prefix}{build}-{self.service}{self.service_version}{self.suffix}"

    @property
    def is_open(self) -> bool:
        """Whether the tag leaves the backend or its version open, so that no image has it."""
        return self.backend == ANY_BACKEND or self.version == "X.Y"


class Resolved(Struct, frozen=True):
    image: str
    reason: str

    def as_choice(self, container: str, asked: Tag) -> ImageChoice:
        return ImageChoice(
            container=container, asked=str(asked), image=self.image, reason=self.reason
        )


def parse(image: str) -> Tag | None:
    match = _TAG.fullmatch(image)
    return Tag(*match.groups("")) if match else None


def resolve(tag: Tag, card: Device, platform: str) -> Resolved:
    backend = BACKENDS.get(card.vendor, card.vendor)
    if tag.backend not in (ANY_BACKEND, backend):
        remedy = f"Write {ANY_BACKEND}X.Y for {tag.backend}{tag.version}, or {_AS_WRITTEN}"
        raise UnfitImage(
            f"{tag} is built for {tag.backend}, and {card.name} needs {backend}", remedy
        )
    try:
        known = [x for x in catalogue.builds() if (x.backend, x.platform) == (backend, platform)]
    except catalogue.NoCatalogue as error:
        if tag.is_open:
            raise
        return Resolved(str(tag), f"as written, since {error.cause}")
    variant = card.variant or tag.variant
    of_service = [x for x in known if x.service == tag.service]
    of_release = [x for x in of_service if x.service_version == tag.service_version]
    if not any(each.backend_variant for each in known):
        variant = ""
    elif not variant:
        remedy = f"Write it in the tag, as in {backend}X.Y-910b-{tag.service}{tag.service_version}."
        raise UnfitImage(f"the chip variant of {card.name} is unknown", remedy)
    if not (fitting := [x for x in of_release if x.backend_variant == variant]):
        if not tag.is_open and variant == tag.variant:
            return Resolved(str(tag), "as written, since the catalogue does not list it")
        others = dict.fromkeys(
            x.service_version for x in of_service if x.backend_variant == variant
        )
        raise UnfitImage(
            f"the catalogue has no {tag.service} {tag.service_version} for {card.name} "
            f"({' '.join(filter(None, (backend, variant)))} on {platform})",
            f"It has {', '.join(others)}." if others else _SEE,
        )
    build, reason = _best(fitting, tag, card)
    chosen = replace(tag, backend=backend, version=build.backend_version, variant=variant)
    chip = f"{card.name} ({variant})" if variant else card.name
    return Resolved(str(chosen), f"{chip} {reason}{', and is deprecated' * build.deprecated}")


def _version(build: Build) -> Version:
    return numbers(build.backend_version) or ()


def _best(builds: Sequence[Build], tag: Tag, card: Device) -> tuple[Build, str]:
    backend = builds[0].backend
    text = card.driver_version if backend in _NUMBERED_LIKE_THE_DRIVER else card.runtime_version
    offered = numbers(text)
    asked = None if tag.is_open else numbers(tag.version)
    first = _FIRST_VERSION_FOR.get(card.architecture or "", (0, 0))
    if not (usable := sorted((x for x in builds if _version(x) >= first), key=_version)):
        cause = f"{card.name} needs {backend} {first[0]}.{first[1]}, and {tag} has no such build"
        raise UnfitImage(cause, f"Choose a later {tag.service}, or {_AS_WRITTEN}")
    has = f"has {backend} {text}" if offered else f"does not say which {backend} it has"
    if not (limit := min(filter(None, (offered, asked)), default=None)):
        current = [each for each in usable if not each.deprecated] or usable
        return current[0], f"{has}; this build asks least of its driver"
    bound = "that" if limit == offered else f"the tag's {tag.version}"
    if within := [each for each in usable if _version(each) <= limit]:
        return within[-1], f"{has}; this is the newest build up to {bound}"
    return usable[0], f"{has}; every build for it is newer than {bound}, and this is the oldest"
