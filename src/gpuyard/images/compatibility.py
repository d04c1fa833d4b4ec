"""Whether what an image says it was built for can run on a card."""

import operator
import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from gpuyard.images.versions import Version, numbers
from gpuyard.model.devices import Device

_COMPARISONS: dict[str, Callable[[Version, Version], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FIRST_WITH_MINOR_COMPATIBILITY = 11
# Forward compatibility is not for these.
_CONSUMER_BRANDS = ("geforce", "titan")
_GFX_VARIABLES = (
    *("PYTORCH_ROCM_ARCH", "GPU_ARCHS", "GPU_ARCH_LIST", "GPU_TARGETS"),
    *("AMDGPU_TARGETS", "HCC_AMDGPU_TARGET", "ROCM_ARCHS"),
)
# As LLVM's AMDGPU backend defines them.
_GENERIC_TARGETS = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx9[45].",
    "gfx10-1-generic": "gfx101.",
    "gfx10-3-generic": "gfx103.",
    "gfx11-generic": "gfx11[05].",
    "gfx11-7-generic": "gfx117.",
    "gfx12-generic": "gfx120.",
    "gfx12-5-generic": "gfx125.",
}


class Doubt(Struct, frozen=True):
    """A reason why an image may not run on a card. `problem` follows the image's name."""

    problem: str
    remedy: str
    is_certain: bool = False


def doubts(env: Mapping[str, str], card: Device) -> list[Doubt]:
    """List why an image may not run on a card.

    `env` is the image's, under the container's own. What cannot be read raises no doubt.
    """
    checks = (_cuda, _capability) if card.vendor == "nvidia" else (_gfx,)
    return [doubt for check in checks if (doubt := check(env, card))]


def _holds(condition: str, card: Device) -> bool:
    """Whether one term of NVIDIA_REQUIRE_CUDA holds. One about an unknown fact does."""
    if not (match := re.fullmatch(r"(\w+)([<>!]?=|[<>])(.+)", condition.lower())):
        return True
    name, comparison, wanted = match.groups()
    if name == "brand":
        return comparison != "=" or not _is_consumer(card) or wanted.startswith(_CONSUMER_BRANDS)
    facts = {"cuda": card.runtime_version, "driver": card.driver_version}
    ours = numbers({**facts, "arch": card.compute_capability}.get(name), 4)
    theirs = numbers(wanted, 4)
    return not (ours and theirs) or _COMPARISONS[comparison](ours, theirs)


def _is_consumer(card: Device) -> bool:
    return any(brand in card.name.lower() for brand in _CONSUMER_BRANDS)


def _cuda(env: Mapping[str, str], card: Device) -> Doubt | None:
    requirement = env.get("NVIDIA_REQUIRE_CUDA", "")
    least = re.search(r"\bcuda>=([\d.]+)", requirement, re.IGNORECASE)
    needed = numbers(least[1] if least else env.get("CUDA_VERSION"))
    offered = numbers(card.runtime_version)
    is_waived = env.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true")
    if is_waived or not (needed and offered) or needed <= offered:
        return None
    problem = (
        f"is built for CUDA {needed[0]}.{needed[1]}, and the driver of {card.name} "
        f"({card.driver_version}) has CUDA {card.runtime_version}"
    )
    # Spaces separate alternatives, and commas the terms of each.
    is_allowed = any(all(_holds(x, card) for x in each.split(",")) for each in requirement.split())
    if needed[0] == offered[0] >= _FIRST_WITH_MINOR_COMPATIBILITY:
        remedy = "Within one major version only newer calls and PTX fail."
        if not is_allowed:
            remedy += " If NVIDIA's runtime refuses it, add -e NVIDIA_DISABLE_REQUIRE=1."
        return Doubt(problem, remedy)
    brings_driver = "compat" in env.get("LD_LIBRARY_PATH", "") or any(
        "CUDA_COMPAT" in name and value.lower() not in ("", "0", "false")
        for name, value in env.items()
    )
    if is_allowed or (brings_driver and not _is_consumer(card)):
        remedy = "It needs its cuda-compat libraries, as by LD_LIBRARY_PATH=/usr/local/cuda/compat."
        return Doubt(problem, remedy)
    return Doubt(problem, f"Upgrade the driver, or use an image for CUDA {offered[0]}.", True)


def _capability(env: Mapping[str, str], card: Device) -> Doubt | None:
    """Doubt an image that lacks kernels for the card.

    That is never certain: the list is for what the image compiled itself, and not for its wheels.
    """
    listed, ours = env.get("TORCH_CUDA_ARCH_LIST", ""), numbers(card.compute_capability)
    words = re.findall(r"[^\s;,\"']+", listed)
    for word in words:
        match = re.fullmatch(r"(\d+\.\d+)([af]?)(\+PTX)?", word)
        if not (match and ours and (built := numbers(match[1]))):
            return None
        reaches = built[0] == ours[0] or (match[3] and not match[2])
        if built == ours or (built < ours and match[2] != "a" and reaches):
            return None
    problem = (
        f"has kernels for {' '.join(words)} (TORCH_CUDA_ARCH_LIST), "
        f"and {card.name} is {card.compute_capability}"
    )
    return Doubt(problem, "Those that it compiled itself will not load.") if words else None


def _gfx(env: Mapping[str, str], card: Device) -> Doubt | None:
    target = card.architecture or ""
    if not target.startswith("gfx"):
        return None
    if override := numbers(env.get("HSA_OVERRIDE_GFX_VERSION"), 3):
        target = f"gfx{override[0]}{override[1]:x}{override[2]:x}"
    lists = {
        name: [word.partition(":")[0] for word in words]
        for name in _GFX_VARIABLES
        if (words := re.findall(r"[^\s;,\"']+", env.get(name, "").lower()))
    }
    lacking = [name for name, built in lists.items() if not any(_covers(x, target) for x in built)]
    if not lacking:
        return None
    built_for = ", ".join(lists[lacking[0]])
    problem = f"is built for {built_for} ({lacking[0]}), and {card.name} is {target}"
    # Other vendors' compilers need not name a chip as its kernel driver does.
    if len(lacking) < len(lists) or card.vendor != "amd":
        return Doubt(problem, "Some of its kernels may not load.")
    return Doubt(problem, f"Use an image built for {target}.", True)


def _covers(built: str, target: str) -> bool:
    if built in _GENERIC_TARGETS:
        return bool(re.fullmatch(_GENERIC_TARGETS[built], target))
    # Such words as native, amdgcnspirv and gfx94x-dcgpu may mean this chip.
    return built == target or not re.fullmatch(r"gfx[0-9a-f]+", built)
