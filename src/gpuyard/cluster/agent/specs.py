"""The CDI spec that gives one container its devices and its limits."""

import os
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.access import cdi
from gpuyard.access.injection import InjectionMethod, container_edits
from gpuyard.access.loader_cache import hook_path
from gpuyard.access.shares import with_libraries
from gpuyard.clients.kube.objects import Container, Pod
from gpuyard.cluster import dialect
from gpuyard.cluster.agent.kubelet import Assignment, Folders
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import CannotStart, GpuyardError
from gpuyard.model.requests import Gpus
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.system.sysfs import list_names

_PREFIX = "gpuyard-pod_"


def path_of(folders: Folders, assigned: Assignment) -> str:
    name = (assigned.cdi_name or "").partition("=")[2]
    return f"{folders.cdi_folder}/{_PREFIX}{assigned.pod_uid}_{name}.json"


def write(
    ctx: NodeContext,
    folders: Folders,
    inventory: Inventory,
    entry: Entry,
    assigned: Assignment,
    container: Container,
    pod: Pod,
) -> None:
    """Write a container's CDI spec. It is done at every start, since a reboot loses it."""
    grants = [grant for grant in entry.grants or () if grant.container == assigned.container]
    if not grants:
        raise GpuyardError(f"its grant has nothing for container {assigned.container}")
    present = {device.id for device in inventory.walk()}
    for grant in (each for each in grants if each.device_id not in present):
        raise GpuyardError(f"its device {grant.device_id} is no longer on this node")
    gpus = Gpus(nics=dialect.flag(pod.metadata.annotations, dialect.NICS))
    means = InjectionMethod(
        method="own",
        sysroot=ctx.settings.sysroot,
        sysroot_is_host=bool(folders.host_root),
        vendors=ctx.settings.vendors,
        device_variables=ctx.settings.device_variables,
    )
    edits = container_edits(grants, gpus, inventory, means, privileged=container.is_privileged)

    share = shares.plan_share(ctx, entry, ctx.settings.share_terms(), grants, gpus, inventory)
    if share and not share.limiters:
        share = None
    libraries = {}
    if share:
        if obstacle := share.host_obstacle(""):
            raise CannotStart(f"its share cannot be enforced: {obstacle}")
        if os.path.exists(f"{share.folder}/limits/limits"):
            shares.join_gate(ctx, share, in_container=True)  # Release 0.1 made none.
        else:
            shares.create(ctx, share, in_container=True)
        libraries = with_libraries(container.variables, share.variables(in_container=True))
    nodes, mounts = (
        {path: _on_host(source, folders.host_root) for path, source in sources.items()}
        for sources in (edits.nodes, edits.mounts)
    )
    edits = replace(edits, env=edits.env | libraries, nodes=nodes, mounts=mounts, share=share)
    # The agent's pod has both folders under the host's names.
    helper = hook_path([folders.cdi_folder, ctx.settings.state_root()])
    spec = cdi.spec_of(edits, assigned.cdi_name or "", edits.cache_update, helper)
    cdi.save(spec, path_of(folders, assigned))


def _on_host(path: str, host_root: str) -> str:
    return path.removeprefix(host_root) if path.startswith(f"{host_root}/") else path


def sweep(folders: Folders, booked_uids: Collection[str]) -> None:
    for name in list_names(folders.cdi_folder):
        if name.startswith(_PREFIX) and name.split("_")[1] not in booked_uids:
            with suppress(OSError):
                os.unlink(f"{folders.cdi_folder}/{name}")
