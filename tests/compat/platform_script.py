"""A serving platform's use of gpustack-runtime. Takes an image, and the devices to ask for."""

import asyncio
import json
import os
import sys
import time
from datetime import datetime

from gpustack_runtime import deployer as api

IMAGE, DEVICES = sys.argv[1:]
State = api.WorkloadStatusStateEnum
SERVER = """#!/bin/sh
echo "$GREETING $1 $(cat /etc/model)"
echo "devices $GPUYARD_DEVICES"
exec httpd -f -p 8080 -h /etc
"""


def text(output):
    return output.decode() if isinstance(output, bytes) else output


def until(name, state):
    deadline = time.monotonic() + 90
    while (status := api.get_workload(name)).state != state:
        assert time.monotonic() < deadline, status
        time.sleep(0.1)
    return status


server = api.Container(
    image=IMAGE,
    name="default",
    execution=api.ContainerExecution(command_script=SERVER, args=["from"]),
    envs=[api.ContainerEnv("GREETING", "hello"), api.ContainerEnv("HF_TOKEN", "hunter2")],
    resources=api.ContainerResources(**{"nvidia.com/devices": DEVICES}, memory="64Mi"),
    files=[api.ContainerFile("/etc/model", content="qwen")],
    ports=[api.ContainerPort(8080, 18080)],
    checks=[
        api.ContainerCheck(0, 1, 1, 30, False, http=api.ContainerCheckHTTP(8080, path="/model"))
    ],
)
failing = api.Container(
    image=IMAGE,
    name="once",
    restart_policy=api.ContainerRestartPolicyEnum.NEVER,
    execution=api.ContainerExecution(command=["sh", "-c"], args=["echo one; echo two; exit 3"]),
)
for name, container in ("serve", server), ("fail", failing):
    api.create_workload(api.WorkloadPlan(name=name, labels={"kind": name}, containers=[container]))

status = until("serve", State.RUNNING)
datetime.strptime(status.created_at[:19], "%Y-%m-%dT%H:%M:%S")
assert (status.labels, status.annotations, status.exits) == ({"kind": "serve"}, {}, []), status
assert [each.name for each in status.loggable + status.executable] == ["default"] * 2
assert sorted(each.name for each in api.list_workloads()) == ["fail", "serve"]
assert [each.name for each in api.list_workloads(labels={"kind": "fail"})] == ["fail"]
token = status.loggable[0].token
greeting, devices = text(api.logs_workload("serve", token=token)).splitlines()
assert greeting == "hello from qwen"
assert text(next(api.logs_workload("serve", tail=-1, follow=True))) == "hello from qwen\n"
assert text(api.exec_workload("serve", token=token, command=["cat"], args=["/etc/model"])) == "qwen"
with api.exec_workload("serve", detach=False) as terminal:
    os.write(terminal.fileno(), b"test -t 0 && echo $((6 * 7))x; exit\n")
    shown = b""
    while b"42x" not in shown:
        more = terminal.read(4096)
        assert more, shown
        shown += more
inspected = api.inspect_workload("serve")
assert "HF_TOKEN" in inspected and "hunter2" not in inspected

(ended,) = until("fail", State.FAILED).exits
assert (ended.name, ended.exit_code, ended.reason) == ("once", 3, "Error"), ended
assert ended.started_at and ended.finished_at
assert text(api.logs_workload("fail", tail=1)) == "two\n"


async def followed():
    return [text(line) async for line in await api.async_logs_workload("fail", follow=True)]


assert asyncio.run(followed()) == ["one\n", "two\n"]
assert api.delete_workload("serve", grace_period_seconds=0).state == State.RUNNING
assert api.delete_workload("fail").state == State.FAILED
assert api.get_workload("serve") is api.delete_workload("serve") is None
assert api.list_workloads() == []
try:
    api.logs_workload("serve")
except api.OperationError:
    print(json.dumps({"deployer": api.supported_list()[0].name, "devices": devices.split()[1:]}))
