"""What `helpers.spawn` runs. The role is its argument, and the task comes on stdin."""

import json
import sys

import msgspec

from gpuyard.backends.host import daemon, launch
from gpuyard.backends.host.job_store import Charge
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.supervisor import supervise
from gpuyard.executors.process.plan import LocalPlan
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import GpuyardError
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import encode_failure
from gpuyard.system.procfs import SUPERVISOR_NAME


def _start(role: str) -> None:
    settings, fds, task = json.load(sys.stdin)
    ctx = NodeContext(msgspec.convert(settings, Settings), may_fork=True)
    if role == "supervisor":
        daemon.daemonize(
            SUPERVISOR_NAME, [ctx.files.fd, *fds], lambda ready: supervise(ctx, fds[0], ready)
        )
        return
    record, plan = msgspec.convert(task, tuple[Record, LocalPlan | None])
    files = ctx.files.workload(record.entry.name)
    files.lock_fd = fds[0]
    charge = Charge(files, record, Lifeline(fds[1], fds[2:]))
    if record.backend == "local":
        launch.start_keeper(ctx, charge, plan)
    else:
        from gpuyard.yard.containers.starting import adopt

        adopt(ctx, charge)


if __name__ == "__main__":
    try:
        _start(sys.argv[1])
    except GpuyardError as error:
        sys.stdout.buffer.write(encode_failure(error))
        sys.exit(1)
