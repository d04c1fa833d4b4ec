"""The `GPUSTACK_RUNTIME_*` variables, each an attribute that is read when it is used."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gpuyard.compat.gpustack.errors import InvalidValue
from gpuyard.compat.gpustack.vendors import NAMES
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.errors import quote, suggest

PREFIX = "GPUSTACK_RUNTIME_"
Parser = Callable[[str], Any]


def to_bool(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on")


def to_list(value: str | None, sep: str = ",") -> list[str]:
    return list(filter(None, map(str.strip, (value or "").split(sep))))


def to_set(value: str | None, sep: str = ",") -> set[str]:
    return set(to_list(value, sep))


def to_dict(value: str, sep: str = ";", list_sep: str | None = None) -> dict[str, Any]:
    pairs = (term.partition("=") for term in to_list(value, sep))
    return {k.strip(): to_list(x, list_sep) if list_sep else x.strip() for k, _, x in pairs}


def _choice(*choices: str) -> tuple[Parser, str]:
    """Return a parser for these choices, and the first as the default."""

    def parse(text: str) -> str:
        for choice in (each for each in choices if each.lower() == text.lower()):
            return choice
        raise ValueError(suggest(text, choices))

    return parse, choices[0]


def _flag(text: str) -> bool:
    return to_bool(_choice("1", "0", "true", "false", "yes", "no", "on", "off")[0](text))


def _names(text: str) -> set[str]:
    return to_set(text.replace(";", ","))


def _pairs(pairs: Iterable[tuple[str, str | None]]) -> str:
    return ";".join(f"{key}={value}" for key, value in pairs if value)


_ROWS = {names.resource_key: VENDORS[vendor] for vendor, names in NAMES.items()}
_TEXT: tuple[Parser, None] = str, None
_ON, _OFF = (_flag, "1"), (_flag, "0")
# A parser, and the default's text.
_HONOURED: dict[str, tuple[Parser, str | None]] = {
    "LOG_LEVEL": (str, "INFO"),
    "LOG_TO_FILE": (Path, None),
    "DETECT": _choice("Auto", *NAMES),
    "DETECT_NO_HEALTH_CHECK": _OFF,
    "DETECT_BACKEND_MAP_RESOURCE_KEY": (
        to_dict,
        _pairs((names.backend, names.resource_key) for names in NAMES.values()),
    ),
    "DEPLOY": _choice("Auto", "Docker", "Kubernetes", "Podman"),
    "DEPLOY_PRINT_CONVERSION": _OFF,
    "DEPLOY_MIRRORED_DEPLOYMENT": _OFF,
    "DEPLOY_MIRRORED_NAME": _TEXT,
    "DEPLOY_MIRRORED_DEPLOYMENT_IGNORE_ENVIRONMENTS": (_names, ""),
    "DEPLOY_MIRRORED_DEPLOYMENT_IGNORE_VOLUMES": (_names, ""),
    "DEPLOY_CORRECT_RUNNER_IMAGE": _ON,
    "DEPLOY_DEFAULT_CONTAINER_REGISTRY": _TEXT,
    "DEPLOY_DEFAULT_CONTAINER_REGISTRY_USERNAME": _TEXT,
    "DEPLOY_DEFAULT_CONTAINER_REGISTRY_PASSWORD": _TEXT,
    "DEPLOY_DEFAULT_CONTAINER_NAMESPACE": _TEXT,
    "DEPLOY_IMAGE_PULL_POLICY": _choice("IfNotPresent", "Always", "Never"),
    "DEPLOY_LABEL_PREFIX": (str, "runtime.gpustack.ai"),
    "DEPLOY_CDI_SPECS_DIRECTORY": (Path, "/var/run/cdi"),
    "DEPLOY_AUTOMAP_RESOURCE_KEY": (str, "gpustack.ai/devices"),
    "DEPLOY_RESOURCE_KEY_MAP_CDI": (
        to_dict,
        _pairs((names.resource_key, names.kind) for names in NAMES.values()),
    ),
    "DEPLOY_RESOURCE_KEY_MAP_RUNTIME_CLASS": (
        to_dict,
        _pairs((NAMES[row.name].kind, row.resources.runtime_class) for row in _ROWS.values()),
    ),
    "DEPLOY_RESOURCE_KEY_MAP_RUNTIME_VISIBLE_DEVICES": (
        to_dict,
        _pairs((key, row.injection.runtime_variable) for key, row in _ROWS.items()),
    ),
    "DEPLOY_RESOURCE_KEY_MAP_BACKEND_VISIBLE_DEVICES": (
        lambda text: to_dict(text, list_sep=","),
        _pairs((key, row.selector_variable) for key, row in _ROWS.items()),
    ),
    "DEPLOY_CPU_AFFINITY": _OFF,
    "DEPLOY_NUMA_AFFINITY": _OFF,
    "DOCKER_HOST": _TEXT,
    "DOCKER_RESOURCE_INJECTION_POLICY": _choice("Env", "CDI"),
    "PODMAN_HOST": _TEXT,
    "KUBERNETES_NODE_NAME": _TEXT,
    "KUBERNETES_NAMESPACE": (str, "default"),
    "KUBERNETES_SERVICE_TYPE": _choice("ClusterIP", "NodePort", "LoadBalancer"),
    "KUBERNETES_RESOURCE_INJECTION_POLICY": _choice("Auto", "Env", "KDP"),
}
# These can still be read, and change no workload.
_WITHOUT_EFFECT: dict[str, tuple[Parser, str | None]] = {
    **dict.fromkeys(("LOG_WARNING", "DETECT_NO_PCI_CHECK", "KUBERNETES_QUORUM_READ"), _OFF),
    **dict.fromkeys(("LOG_EXCEPTION", "DEPLOY_API_CALL_ERROR_DETAIL", "DEPLOY_ASYNC"), _ON),
    "DETECT_PCI_CLASS_PREFIXES": (to_set, "02,03,0b,12"),
    "DEPLOY_ASYNC_THREADS": (int, None),
    "DEPLOY_RUNTIME_VISIBLE_DEVICES_VALUE_UUID": (to_set, "NVIDIA_VISIBLE_DEVICES"),
    "DEPLOY_BACKEND_VISIBLE_DEVICES_VALUE_ALIGNMENT": (
        to_set,
        "ASCEND_RT_VISIBLE_DEVICES,NPU_VISIBLE_DEVICES",
    ),
    "KUBERNETES_DOMAIN_SUFFIX": (str, "cluster.local"),
    "KUBERNETES_DELETE_PROPAGATION_POLICY": (str, "Foreground"),
    "KUBERNETES_KDP_NO_KUEUE_ADMISSION": _OFF,
    **{
        f"{engine}_{name}": row
        for engine in ("DOCKER", "PODMAN")
        for name, row in (
            ("PAUSE_IMAGE", (str, "gpustack/runtime:pause")),
            ("UNHEALTHY_RESTART_IMAGE", (str, "gpustack/runtime:health")),
            ("MIRRORED_NAME_FILTER_LABELS", (to_dict, "")),
            ("IMAGE_NO_PULL_VISUALIZATION", _OFF),
            ("MUTE_ORIGINAL_HEALTHCHECK", _ON),
            ("CDI_SPECS_GENERATE", _OFF),
        )
    },
}
_ALL = _HONOURED | _WITHOUT_EFFECT
_warned: set[str] = set()


def is_set(name: str) -> bool:
    """Return whether the variable is set. Here and in `read`, the name is without its prefix."""
    return bool(os.environ.get(PREFIX + name, "").strip())


def read(name: str) -> Any:
    parse, default = _ALL[name]
    text = os.environ.get(PREFIX + name, "").strip() or default
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InvalidValue(f"{PREFIX}{name}: {quote(text)} is not possible\n{error}") from None


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_of_the_unused() -> None:
    for name in (each.removeprefix(PREFIX) for each in list(os.environ) if each.startswith(PREFIX)):
        if name not in _HONOURED:
            why = "has no effect in gpuyard" if name in _ALL else "is not a setting"
            warn_once(f"{PREFIX}{name} {why}")


def __getattr__(name: str) -> Any:
    if name.startswith(PREFIX) and name.removeprefix(PREFIX) in _ALL:
        return read(name.removeprefix(PREFIX))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [PREFIX + name for name in _ALL]
