"""An executor that shares no code with the others. A shell stores the output and exit status."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuyard.executors.interface import Executor, Handle, JobSpec, Task
from gpuyard.model.statuses import Observation
from gpuyard.system.procfs import ProcessId

SCRIPT = (
    'read go || exit; "$@" > "$0/out" 2>&1; echo $? > "$0/code.new"; mv "$0/code.new" "$0/code"'
)


class ShellPlan(Struct):
    command: tuple[str, ...]
    working_dir: str
    env: dict[str, str]
    shares: dict = {}
    obstacles: dict = {}

    def describe(self):
        return {"command": self.command, "working_dir": self.working_dir, "env": self.env}


class ShellExecutor(Executor):
    def prepare(self, workload, caller, streams):
        return JobSpec(workload, caller, executor=self.name)

    def place_of(self, spec):
        return spec.caller.working_dir

    def plan(self, spec, granted):
        main, ids = spec.workload.main, ",".join(each.device_id for each in granted.grants or ())
        command = (*main.program("(script)"), *main.args)
        return ShellPlan(command, spec.caller.working_dir, {"CARDS": ids})

    def start(self, plan, launch):
        shell = subprocess.Popen(
            ["sh", "-c", SCRIPT, launch.folder.shown_path, *plan.command],
            cwd=plan.working_dir,
            env=os.environ | plan.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=launch.held_fds,
            start_new_session=True,
        )
        with shell.stdin:
            launch.commit(Handle(main=ProcessId.of(shell.pid)), {})
            shell.stdin.write(b"\n")
        return Observation("running")

    def recover(self, known):
        return ShellTask(Path(known.folder.shown_path, "code"), known.handle.main)

    def alive(self, job_id, handle):
        return handle.main.liveness() == "alive"

    def logs(self, job, query):
        yield Path(job.folder.shown_path, "out").read_bytes()


class ShellTask(Task):
    def __init__(self, code_path, shell):
        self.code_path, self.shell = code_path, shell

    def poll(self):
        if not self.code_path.exists():
            return None
        code = int(self.code_path.read_text())
        return Observation("failed" if code else "succeeded", "", code)

    def wait(self, seconds):
        time.sleep(min(seconds, 0.05))

    def stop(self, end, grace_seconds):
        with suppress(ProcessLookupError):
            os.killpg(self.shell.pid, signal.SIGKILL)
        return end
