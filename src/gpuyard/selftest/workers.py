"""The self-test's side of a job: starting it, calling it, and ending it within a deadline."""

import json
import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuyard.selftest.testbed import GPUYARD, Testbed

_EXIT_SECONDS = 20.0
_STDERR_END_BYTES = 128 << 10


class StepFailure(Exception):
    """A run cannot go on. Its text is for the table."""


class Worker:
    """A program of `jobs`. `log` takes an event's kind and its facts, for the archive."""

    def __init__(
        self,
        testbed: Testbed,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        deadline: float,
        log: Callable[..., None],
    ) -> None:
        self.name, self.pid = name, 0
        self._testbed, self._deadline, self._log = testbed, deadline, log
        self._stderr_path = testbed.folder / f"{name}.stderr"
        self._calling, self._unread = "start", b""
        log("start", job=name, command=shlex.join(command), env=dict(env))
        with self._stderr_path.open("wb") as stderr:
            self._process = subprocess.Popen(
                command,
                cwd=testbed.folder,
                env={**testbed.env, **env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                start_new_session=True,
            )

    def wait_until_started(self) -> None:
        if not self.pid:
            self.pid = self.receive()["pid"]

    def call(self, name: str, /, **arguments: object) -> Any:
        self.send(name, **arguments)
        return self.receive()

    def send(self, name: str, /, **arguments: object) -> None:
        """Begin a call without waiting for it, so that several jobs can work at once."""
        self.wait_until_started()
        assert self._process.stdin
        self._calling = name
        self._log("call", job=self.name, name=name, arguments=arguments)
        with suppress(BrokenPipeError):  # `receive` says how it ended.
            self._process.stdin.write(json.dumps([name, arguments]).encode() + b"\n")

    def receive(self) -> Any:
        assert self._process.stdout
        pipe = self._process.stdout
        while b"\n" not in self._unread:
            if not select.select([pipe], [], [], max(self._deadline - time.monotonic(), 0))[0]:
                raise StepFailure(f"{self.name} was still in {self._calling} at the time limit")
            if not (chunk := pipe.read(1 << 16)):
                last_words = " ".join(self.stderr().strip().splitlines()[-2:])[-300:]
                ending = f"ended in {self._calling} with status {self._wait()}"
                raise StepFailure(f"{self.name} {ending}: {last_words}".removesuffix(": "))
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        reply = json.loads(line)
        self._log("reply", job=self.name, **reply)
        called, self._calling = self._calling, ""
        if "error" in reply:
            raise StepFailure(f"{called} failed: {reply['error'].splitlines()[0][:300]}")
        return reply["result"]

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def finish(self) -> None:
        """Let it exit. A crash or a hang on the way out is a failure like any other."""
        assert self._process.stdin
        self.wait_until_started()
        self._process.stdin.close()
        self._calling = "its exit"
        if (status := self._wait()) != 0:
            ending = "did not exit" if status is None else f"exited with status {status}"
            raise StepFailure(f"{self.name} {ending} after its work")

    def _wait(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            left_seconds = max(self._deadline - time.monotonic(), 2)
            return self._process.wait(min(left_seconds, _EXIT_SECONDS))
        return None

    def close(self) -> None:
        """End it and its children, whatever they are doing, after noting where it is stuck."""
        if not self.has_ended:
            if self._calling and self.pid:
                self._log("threads", job=self.name, threads=_threads_of(self.pid))
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGUSR1)
                time.sleep(0.3)
            stop = [*GPUYARD, "stop", "--grace", "0", self.name]
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(stop, env=self._testbed.env, capture_output=True, timeout=10)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            pipe.close()
        self._log("end", job=self.name, status=self._process.returncode)

    def stderr(self) -> str:
        """Return what it printed, without the middle if that is very much."""
        with self._stderr_path.open("rb") as file:
            printed = file.read(_STDERR_END_BYTES)
            if self._stderr_path.stat().st_size > 2 * _STDERR_END_BYTES:
                printed += b"\n[...]\n"
                file.seek(-_STDERR_END_BYTES, os.SEEK_END)
            return (printed + file.read()).decode(errors="replace")


def _threads_of(pid: int) -> list[dict[str, str]]:
    """Each thread's name, and where in the kernel it waits."""
    threads: list[dict[str, str]] = []
    with suppress(OSError):
        for folder in Path(f"/proc/{pid}/task").iterdir():
            threads.append({})
            for name in ("comm", "wchan", "stack"):
                with suppress(OSError):
                    threads[-1][name] = (folder / name).read_text(errors="replace").strip()
    return threads
