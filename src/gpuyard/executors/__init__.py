"""Executors: the ways in which this host can run a workload. `interface.py` says what one does."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from gpuyard.model.errors import StateError

if TYPE_CHECKING:
    from gpuyard.executors.interface import Executor
    from gpuyard.inputs.settings import Settings

# By the name that `--on` takes and a status shows. Each is imported when it is first used.
EXECUTORS = {
    "local": "gpuyard.executors.process.executor:ProcessExecutor",
    "docker": "gpuyard.executors.engine.executor:EngineExecutor",
    "podman": "gpuyard.executors.engine.executor:EngineExecutor",
}
# Nothing is submitted to this one, so `--on` does not offer it.
LEASE, _LEASE_PATH = "lease", "gpuyard.executors.process.lease:LeaseExecutor"
_FOR_COMMANDS, _FOR_IMAGES = "local", "docker"
# The setting `engine` leaves it to the engine executor which engine to use.
_ANY_ENGINE = "auto"


def default_name(settings: "Settings", *, has_image: bool) -> str:
    """Name the executor of a workload whose submitter has named none."""
    return settings.engine if has_image else _FOR_COMMANDS


def load(name: str, settings: "Settings", env: Mapping[str, str]) -> "Executor":
    """Make the executor of that name. `env` has variables that count before the caller's."""
    return class_of(name)(name, settings, env)


def class_of(name: str) -> type["Executor"]:
    path = (EXECUTORS | {LEASE: _LEASE_PATH}).get(_FOR_IMAGES if name == _ANY_ENGINE else name)
    if path is None:
        raise StateError(f"this gpuyard has no executor named {name!r}", "Upgrade gpuyard.")
    module, _, kind = path.partition(":")
    found: type[Executor] = getattr(import_module(module), kind)
    return found
