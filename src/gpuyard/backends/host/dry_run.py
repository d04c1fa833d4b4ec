"""What a real run would do now."""

from typing import Any, Literal

from msgspec import field
from msgspec.structs import asdict, replace

from gpuyard.backends.host.scheduler import preview
from gpuyard.backends.host.submission import Submission, plan_for
from gpuyard.executors.process.plan import LocalPlan
from gpuyard.model.containers import ImageChoice
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant
from gpuyard.node.context import NodeContext
from gpuyard.node.shares import with_isolation
from gpuyard.placement.host import Host

Change = Literal["create", "replace", "none"]


class Plan(LocalPlan, frozen=True, kw_only=True):
    """`state` is "starting", or "queued" with the reasons: by device id, and as one `message`."""

    name: str
    simulated: bool
    state: str
    message: str
    reasons: dict[str, str]
    grants: tuple[Grant, ...]
    change: Change
    # In an engine: its address, and the body of each create request, by the container's name there.
    engine: str | None = None
    containers: dict[str, dict[str, Any]] = field(default_factory=dict)
    # In a cluster, whose address is `engine`: the pod, and then the objects that it will own.
    manifests: tuple[dict[str, Any], ...] = ()
    # For the containers that have a runner image, or one that may not suit their cards.
    images: tuple[ImageChoice, ...] = ()


def change_by(ctx: NodeContext, submission: Submission) -> Change:
    """What applying it would do to a live workload of the same name."""
    new = submission.record
    old = ctx.files.workload(new.entry.name).load()
    if old is None or old.ended:
        return "create"
    if not old.digest:
        raise InvalidField(
            "name",
            f"{new.entry.name} is {old.state}, and came from `run`, not from a file",
            "Choose another name, or stop that one first.",
        )
    return "none" if old.digest == new.digest else "replace"


def dry_run(
    ctx: NodeContext, submission: Submission, *, no_wait: bool = False, replacing: bool = False
) -> Plan:
    if submission.record.backend != "local":
        from gpuyard.backends.host import images
        from gpuyard.executors.engine import prepare

        submission = images.fitted(ctx, submission, prepare.images_here(submission.spec))
    entry = submission.record.entry
    view = ctx.ledger.read()
    if replacing and (old := ctx.files.workload(entry.name).load()):
        gone = view.entries.pop(old.entry.id, None)
        entry = replace(entry, is_placeholder=bool(gone and gone.grants))
    outlook = preview(view, submission.inventory, ctx.rules(), entry)
    grants, refusal = outlook.admitted.get(entry.id), outlook.refused.get(entry.id)
    if refusal and no_wait:
        raise refusal.error()
    inventory = Host(submission.inventory).as_if_made(grants or ())
    planned = _planned(ctx, replace(submission, inventory=inventory), grants)
    if grants and "limiter_obstacle" in planned:
        grants = with_isolation(grants, grants[0].container, planned["limiter_obstacle"])
    elif grants:
        for container in {grant.container for grant in grants}:
            grants = with_isolation(grants, container, "a dry run makes no container to look into")
    return Plan(
        **planned,
        name=entry.name,
        simulated=submission.inventory.simulated,
        state="queued" if refusal else "starting",
        message=refusal.describe() if refusal else "",
        reasons=refusal.reasons() if refusal else {},
        grants=grants or (),
        images=submission.images,
        change=change_by(ctx, submission) if replacing else "create",
    )


def _planned(
    ctx: NodeContext, submission: Submission, grants: tuple[Grant, ...] | None
) -> dict[str, Any]:
    entry, spec = replace(submission.record.entry, grants=grants), submission.spec
    record = replace(submission.record, entry=entry)
    if record.backend == "local":
        return asdict(plan_for(ctx, record, spec, submission.inventory))
    from gpuyard.executors.engine import prepare

    plan = prepare.plan_for(ctx, record, spec, submission.inventory)
    main = plan.requests[plan.deployment.main.engine_name]
    return {
        "backend": record.backend,
        "command": (*main.get("Entrypoint", ()), *main.get("Cmd", ())),
        "working_dir": main.get("WorkingDir", ""),
        "env": dict(text.split("=", 1) for text in main["Env"]),
        "engine": plan.deployment.address,
        "containers": plan.requests,
    }
