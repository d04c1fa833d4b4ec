"""Backends: where work is queued. `interface.py` says what one does."""

from gpuyard.executors import EXECUTORS, class_of
from gpuyard.model.workloads import KUBERNETES

# What `--on` takes: an executor of the host backend, or the Kubernetes backend.
PLACES = (*EXECUTORS, KUBERNETES)


def runs_containers(place: str) -> bool:
    return place == KUBERNETES or class_of(place).runs_containers
