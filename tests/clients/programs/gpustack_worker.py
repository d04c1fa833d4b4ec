"""Do what a GPUStack worker does, with its own classes. Only its server's answers are made up.

`detect` prints the worker's devices. `serve NAME IMAGE INDEX...` starts a vLLM instance in a
spawned process as the worker does, reads its log, clears it away as an orphan, and prints all that.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from gpustack.detectors.detector_factory import DetectorFactory


def start_instance(name, image, indexes, devices):
    from gpustack.config.config import Config
    from gpustack.schemas.inference_backend import get_built_in_backend
    from gpustack.schemas.models import Model, ModelInstance
    from gpustack.worker.backends.vllm import VLLMServer

    os.dup2(2, 1)
    source = {"source": "local_path", "local_path": str(Path("models/tiny").absolute())}
    model = Model(id=1, name="tiny", backend="vLLM", image_name=image, **source)
    instance = ModelInstance(
        **source | {"id": 1, "name": name, "model_id": 1, "model_name": "tiny", "worker_id": 1},
        gpu_type="cuda",
        gpu_indexes=indexes,
        port=40000,
        ports=[40000],
        state="starting",
        resolved_path=source["local_path"],
    )
    server = MagicMock()
    status = SimpleNamespace(gpu_devices=devices)
    server.workers.get.return_value = SimpleNamespace(id=1, ip="127.0.0.1", status=status)
    server.models.get.return_value = model
    server.model_instances.get.return_value = instance
    event = SimpleNamespace(data=instance.model_dump())
    server.model_instances.watch = lambda stop_condition, **_: stop_condition(event)
    # With a registry named, it asks no public one whether it can be reached.
    config = Config(
        data_dir=str(Path("data").absolute()),
        gateway_mode="disabled",
        system_default_container_registry="localhost",
    )
    VLLMServer(server, instance, config, 1, get_built_in_backend()[0]).start()


def serve(name, image, indexes, devices):
    from gpustack import envs
    from gpustack.worker.container_logs import ContainerLogPersister
    from gpustack.worker.workload_cleaner import WorkloadCleaner
    from gpustack_runtime.deployer import get_workload, list_workloads, logs_workload

    process = multiprocessing.get_context("spawn").Process(
        target=start_instance, args=(name, image, indexes, devices)
    )
    process.start()
    process.join()
    assert process.exitcode == 0
    deadline = time.monotonic() + 60
    while b"ready" not in logs_workload(name):
        assert time.monotonic() < deadline, get_workload(name)
        time.sleep(0.1)
    ContainerLogPersister()._archive_container_logs(name, "container.log")
    seen = {
        "log": Path("container.log").read_text(),
        "listed": [[each.name, each.state] for each in list_workloads()],
    }
    server = MagicMock()
    server.model_instances.list.return_value.items = []
    envs.WORKER_ORPHAN_WORKLOAD_CLEANUP_GRACE_PERIOD = -1
    WorkloadCleaner(lambda: 1, lambda: server).cleanup_orphan_workloads()
    return seen | {"left": [each.name for each in list_workloads()]}


if __name__ == "__main__":
    found = DetectorFactory().detect_gpus()
    if sys.argv[1] == "detect":
        print(json.dumps([device.model_dump(mode="json") for device in found]))
    else:
        print(json.dumps(serve(*sys.argv[2:4], list(map(int, sys.argv[4:])), found)))
