"""The one way in which a workload is submitted, from the command line, from Python or by compat."""

from msgspec.structs import replace

from gpuyard.backends import PLACES
from gpuyard.backends.interface import Backend, Report, RunOptions, Submission
from gpuyard.model import checks
from gpuyard.model.workloads import KUBERNETES, Workload
from gpuyard.node.context import NodeContext


def plan(ctx: NodeContext, workload: Workload, options: RunOptions) -> Submission:
    """Check the workload against the backend that it is for. Nothing is booked."""
    if options.on is not None:
        checks.check_choice(options.on, "on", PLACES)
    if workload.each is not None:
        from gpuyard.inputs.task_file import read_tasks

        workload = replace(workload, each=None, tasks=read_tasks(workload.each))
    if workload.output is not None:
        options = replace(options, streams=replace(options.streams, output=workload.output))
    return _backend(ctx, workload, options.on).plan(workload, options)


def _backend(ctx: NodeContext, workload: Workload, on: str | None) -> Backend:
    if (on or (workload.has_image and ctx.settings.engine)) != KUBERNETES:
        from gpuyard.backends.host.backend import HostBackend
        from gpuyard.backends.host.reconcile import reconcile

        reconcile(ctx)
        return HostBackend(ctx)
    from gpuyard.backends.kubernetes import contexts

    contexts.require_libraries()
    from gpuyard.backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(ctx, None, workload.namespace or ctx.settings.namespace)


def start(submission: Submission, report: Report) -> int | None:
    """Create the workload, replace its namesake, or leave an equal one as it is.

    One that has run in the foreground gives its wait status.
    """
    change = submission.change()
    if change == "none":
        report.note(f"{submission.name} is unchanged")
    wait_status = submission.start(change, report)
    if change == "update":
        report.note(f"{submission.name} was updated in place")
    return wait_status
