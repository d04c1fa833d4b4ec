"""What `helpers.spawn` runs. The role is its argument, and the task comes on stdin."""

import json
import sys

import msgspec

from gpuyard.backends.local.plan import LocalPlan
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import GpuyardError
from gpuyard.system.failures import encode_failure
from gpuyard.system.procfs import SUPERVISOR_NAME
from gpuyard.yard import detached, helpers
from gpuyard.yard.owner_files import Charge
from gpuyard.yard.records import Record
from gpuyard.yard.site import Site
from gpuyard.yard.supervisor import supervise


def _start(role: str) -> None:
    settings, fds, task = json.load(sys.stdin)
    site = Site(msgspec.convert(settings, Settings), may_fork=True)
    if role == "supervisor":
        helpers.daemonize(
            SUPERVISOR_NAME, [site.files.fd, *fds], lambda ready: supervise(site, fds[0], ready)
        )
        return
    record, plan = msgspec.convert(task, tuple[Record, LocalPlan | None])
    files = site.files.workload(record.entry.name)
    files.lock_fd = fds[0]
    charge = Charge(files, record, Lifeline(fds[1], fds[2:]))
    if record.backend == "local":
        detached.start_keeper(site, charge, plan)
    else:
        from gpuyard.yard.containers.starting import adopt

        adopt(site, charge)


if __name__ == "__main__":
    try:
        _start(sys.argv[1])
    except GpuyardError as error:
        sys.stdout.buffer.write(encode_failure(error))
        sys.exit(1)
