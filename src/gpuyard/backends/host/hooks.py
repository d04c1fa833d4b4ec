"""`on_end`: a command that runs once when a job has ended.

The end moves a file into the user's folder of hooks, and the keeper starts a shell for each file
there. That shell removes the file before it runs the command, so no crash repeats or loses one.
"""

import json
import os
import threading
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.host.job_store import HOOK, HOOK_DUE, HOOK_LOG, JobFiles
from gpuyard.backends.host.records import Record
from gpuyard.executors.caller import Caller
from gpuyard.model.text import to_json
from gpuyard.node.context import NodeContext
from gpuyard.node.user_folder import HOOKS
from gpuyard.system.procfs import WORKLOAD_VARIABLE
from gpuyard.system.sysfs import list_names

_SCRIPT = """
command -p rm -- "$0" 2> /dev/null || exit 0
cd "$2" || cd /
/bin/sh -c "$1" || echo "gpuyard: the hook exited with status $?"
"""


class Hook(Struct, frozen=True, kw_only=True):
    command: str
    env: dict[str, str]
    working_dir: str
    umask: int
    output: str = os.devnull


def hook_for(command: str, caller: Caller) -> Hook:
    env = {name: value for name, value in caller.env.items() if name != WORKLOAD_VARIABLE}
    return Hook(command=command, env=env, working_dir=caller.working_dir, umask=caller.umask)


def make_due(ctx: NodeContext, files: JobFiles, record: Record) -> None:
    """Leave an ended job's hook to the keeper. A second call does nothing."""
    if not files.has(HOOK_DUE):
        return
    hook: Hook = files.load_json(HOOK, Hook)
    is_kept = not record.remove_when_ended
    variables = {
        "GPUYARD_NAME": record.entry.name,
        "GPUYARD_STATE": record.state,
        "GPUYARD_REASON": record.reason,
        "GPUYARD_MESSAGE": record.message.replace("\0", ""),
        "GPUYARD_EXIT_CODE": "" if record.exit_code is None else str(record.exit_code),
        "GPUYARD_LOG": (files.log_path(record) or "") if is_kept or record.output else "",
    }
    output = f"{files.shown_path}/{HOOK_LOG}" if is_kept else os.devnull
    # Made now, under the job's lock, since its folder may be being removed when the hook starts.
    if is_kept:
        with suppress(OSError):
            os.mknod(f"{files.path}/{HOOK_LOG}")
    files.write(
        HOOK_DUE, to_json(replace(hook, env=hook.env | variables, output=output)), sync=True
    )
    due = f"{ctx.user_folder.path}/{HOOKS}/{record.entry.id}-{record.attempt}"
    os.rename(f"{files.path}/{HOOK_DUE}", due)


def start_due(ctx: NodeContext) -> None:
    """Start the hooks that are due, and wait for none of them."""
    import subprocess

    for name in list_names(f"{ctx.user_folder.path}/{HOOKS}"):
        path = f"{ctx.user_folder.shown_path}/{HOOKS}/{name}"
        try:
            with open(path, "rb") as file:
                hook = msgspec.convert(json.load(file), Hook)
        except FileNotFoundError:
            continue
        except (ValueError, msgspec.ValidationError):
            os.unlink(path)
            raise
        output = None
        with suppress(OSError):  # The job may have been removed.
            output = os.open(hook.output, os.O_WRONLY | os.O_APPEND)
        try:
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, path, hook.command, hook.working_dir],
                env=hook.env,
                stdout=output,
                stderr=output,
                start_new_session=True,
                umask=hook.umask,
            )
        finally:
            if output is not None:
                os.close(output)
        threading.Thread(target=shell.wait, daemon=True).start()
