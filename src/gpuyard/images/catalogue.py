"""The runner images that the gpustack-runner package lists."""

import os
from functools import cache

from msgspec import Struct

from gpuyard.model.errors import GpuyardError

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class NoCatalogue(GpuyardError):
    """The optional package is missing."""


class Build(Struct, frozen=True, kw_only=True):
    image: str
    platform: str
    backend: str
    backend_version: str
    backend_variant: str
    service: str
    service_version: str
    deprecated: bool


def own_platform() -> str:
    machine = os.uname().machine
    return f"linux/{_ARCHITECTURES.get(machine, machine)}"


@cache
def builds() -> tuple[Build, ...]:
    try:
        from gpustack_runner import list_runners
    except ImportError as error:
        raise NoCatalogue(
            f"the catalogue of runner images is not installed ({error})",
            "In gpuyard's source folder, run: pip install '.[runners]'",
        ) from None
    return tuple(
        Build(
            image=each.docker_image,
            platform=each.platform,
            backend=each.backend,
            backend_version=each.backend_version,
            backend_variant=each.backend_variant or "",
            service=each.service,
            service_version=each.service_version,
            deprecated=each.deprecated,
        )
        for each in list_runners()
    )
