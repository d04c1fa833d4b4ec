"""One `skopeo copy`, as steps: each yields while it waits, so that many share one thread."""

import os
import re
import shutil
import signal
import subprocess
import time
from base64 import b64encode
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import IO

import msgspec
from msgspec import Struct

from gpuyard.images.references import Reference
from gpuyard.model.errors import GpuyardError
from gpuyard.model.units import format_bytes
from gpuyard.system import libc
from gpuyard.system.libc import signal_on_parent_death
from gpuyard.system.sysfs import read_text

Steps = Generator[None, None, None]
Tell = Callable[[str], None]
_PROGRESS_SECONDS = 5
_CHECK_NAME = "Check its name, tag and platform."
# Failures that a second try would repeat, each with its remedy.
_LASTING = {
    "unauthorized|authentication required|denied: |invalid username": "Check its name and login.",
    "manifest unknown|name unknown|no image found in": _CHECK_NAME,
    "HTTP response to HTTPS client|x509: ": (
        "Trust its certificate, or give --source-insecure or --destination-insecure."
    ),
    "no space left|quota exceeded": "Make room, also under TMPDIR.",
    "trust policy|rejected by policy": "See /etc/containers/policy.json.",
}


class Failed(GpuyardError):
    """A failed copy. It has a remedy only if trying again would not help."""


class Login(Struct, frozen=True):
    user: str
    password: str

    def __repr__(self) -> str:
        return f"Login({self.user!r})"


class End(Struct, frozen=True):
    """A source or a destination, in skopeo's words."""

    address: str
    host: str = ""
    login: Login | None = None
    is_insecure: bool = False
    # An open file that the address names.
    fd: int | None = None


def in_registry(name: Reference, login: Login | None, *, is_insecure: bool) -> End:
    return End(f"docker://{name.pinned}", name.host, login, is_insecure)


def program() -> str:
    if not (path := shutil.which("skopeo")):
        raise GpuyardError("skopeo is not on the PATH", "Install it, as by: apt install skopeo")
    return os.path.abspath(path)


def platform_options(platform: str) -> list[str]:
    parts = zip(("os", "arch", "variant"), platform.split("/"), strict=False)
    return [f"--override-{name}={value}" for name, value in parts]


def copy(
    source: End,
    destination: End,
    options: Sequence[str],
    tell: Tell,
    *,
    folder: str | None = None,
) -> Steps:
    """Copy an image. `folder` is where skopeo runs and keeps its temporary files."""
    with ExitStack() as stack:

        def in_memory() -> IO[bytes]:
            return stack.enter_context(open(libc.memory_file("skopeo"), "w+b", buffering=0))

        command, passed = [program(), "copy", *options], []
        # Not by its full path, in which skopeo would refuse a colon.
        if temporary := "." if folder else os.environ.get("TMPDIR"):
            command.append(f"--tmpdir={temporary}")
        for side, end in (("src", source), ("dest", destination)):
            if end.login:  # Anyone can read an argument list, and a file could outlive us.
                (file := in_memory()).write(_auth_file(end.host, end.login))
                passed.append(file.fileno())
                command.append(f"--{side}-authfile=/proc/self/fd/{file.fileno()}")
            if end.is_insecure:
                command.append(f"--{side}-tls-verify=false")
            if end.fd is not None:
                passed.append(end.fd)
        output = in_memory()
        process = subprocess.Popen(
            [*command, source.address, destination.address],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={k: v for k, v in os.environ.items() if not k.startswith("GPUYARD_")},
            pass_fds=passed,
            preexec_fn=lambda: signal_on_parent_death(signal.SIGKILL),
        )
        stack.callback(process.wait)
        stack.callback(process.kill)

        def printed() -> str:
            size_bytes = os.fstat(output.fileno()).st_size
            return os.pread(output.fileno(), size_bytes, 0).decode(errors="replace")

        told_at = time.monotonic()
        while process.poll() is None:
            if time.monotonic() - told_at >= _PROGRESS_SECONDS:
                told_at = time.monotonic()
                tell(_progress(printed(), process.pid))
            yield
        if process.returncode:
            raise _failure(printed(), process.returncode)


def _auth_file(host: str, login: Login) -> bytes:
    token = b64encode(os.fsencode(f"{login.user}:{login.password}")).decode()
    return msgspec.json.encode({"auths": {host: {"auth": token}}})


def _progress(printed: str, pid: int) -> str:
    """Describe a copy's progress. Bytes come from the kernel: skopeo counts only on a terminal."""
    if not (layers := len(set(re.findall(r"Copying blob (\S+)", printed)))):
        return "waiting for its manifest"
    read = re.search(r"rchar: (\d+)", read_text(f"/proc/{pid}/io") or "")
    return f"at layer {layers}" + (f", {format_bytes(int(read[1]))} read" if read else "")


def _failure(printed: str, status: int) -> Failed:
    lines = printed.strip().splitlines()
    fatal = re.search(r'level=fatal msg="(.*)"', printed)
    cause = f"skopeo ended with status {status}" + (f": {lines[-1]}" if lines else "")
    if fatal:
        cause = fatal[1].replace('\\"', '"').replace("\\n", " ")
    return Failed(cause, next((v for k, v in _LASTING.items() if re.search(k, cause)), ""))
