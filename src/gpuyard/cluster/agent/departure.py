"""What an agent takes with it when it leaves its node for good."""

import os
import shutil
from contextlib import suppress

from msgspec import field

from gpuyard.access.loader_cache import HOOK_NAME
from gpuyard.backends.host import job_store
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Node, Object, Wire, segment
from gpuyard.cluster.agent.kubelet import Folders
from gpuyard.cluster.service import log
from gpuyard.node.context import NodeContext
from gpuyard.system.sysfs import list_names


class _PodSpec(Wire, kw_only=True):
    node_selector: dict[str, str] = field(default_factory=dict)


class _Template(Wire, kw_only=True):
    spec: _PodSpec = field(default_factory=_PodSpec)


class _Spec(Wire, kw_only=True):
    template: _Template = field(default_factory=_Template)


class _DaemonSet(Object, kw_only=True):
    spec: _Spec = field(default_factory=_Spec)


def is_leaving(api: Api, daemon_set: str, node_name: str) -> bool:
    """Return whether the DaemonSet, given as NAMESPACE/NAME, will send no agent here again."""
    namespace, _, name = daemon_set.partition("/")
    path = f"/apis/apps/v1/namespaces/{segment(namespace)}/daemonsets/{segment(name)}"
    found = api.get(path, _DaemonSet)
    labels = api.get(f"/api/v1/nodes/{segment(node_name)}", Node).metadata.labels
    is_selected = found.spec.template.spec.node_selector.items() <= labels.items()
    return bool(found.metadata.deletion_timestamp) or not is_selected


def remove_files(ctx: NodeContext, folders: Folders) -> None:
    """Remove the agent's files, unless a pod still needs them or people run local jobs here."""
    for name in list_names(folders.plugin_folder):
        if name.startswith("gpuyard-"):
            _unlink(f"{folders.plugin_folder}/{name}")
    has_users = (
        ctx.folder.shared
        or job_store.names(ctx, active=False)
        or ctx.cordons.read()
        or os.path.exists(f"{ctx.folder.root}/rules.toml")
    )
    if has_users or ctx.ledger.read().entries:
        log.warning("%s is still in use, and stays", ctx.folder.root)
        return
    # `gpuyard cdi generate` writes specs that name the same hook.
    if not any("gpuyard" in x and x != HOOK_NAME for x in list_names(folders.cdi_folder)):
        for folder in (folders.cdi_folder, ctx.folder.root):
            _unlink(f"{folder}/{HOOK_NAME}")
    for name in ("ledger", "users"):
        shutil.rmtree(f"{ctx.folder.path}/{name}", ignore_errors=True)
    for folder in (
        (ctx.folder.path, os.path.dirname(ctx.folder.path)) if ctx.settings.simulate else ()
    ):
        with suppress(OSError):
            os.rmdir(folder)


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
