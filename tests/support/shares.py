"""Fixtures for workloads on the stand-in CUDA and HIP drivers."""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import gpu, scenarios

VENDOR_OF = {"cuda": "nvidia", "hip": "amd"}


@pytest.fixture(scope="session")
def standins():
    """In a folder that every user and container can read."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield gpu.build(Path(name))


class Rig:
    """Runs the client of tests/support/gpu under gpuyard, on the simulated host `mixed`."""

    def __init__(self, cli, standins, cards):
        self.cli, self.standins, self.cards = cli, standins, cards
        cli.env |= {"GPUYARD_SIMULATE": "mixed", "STANDIN_GPUS": str(cards)}
        # Just what the stand-ins take, so that a test can fill a share to the byte.
        cli.env["GPUYARD_CONTEXT_MEMORY"] = f"{gpu.CONTEXT_MIB}Mi"

    def client(self, commands, api="cuda", route="address"):
        return [str(self.standins / f"{api}-client"), route, *commands.split()]

    def flags(self, api="cuda", memory="1Gi"):
        return "--device", f"{VENDOR_OF[api]}:0", "--gpu-memory", memory

    def run(self, commands, *flags, api="cuda", route="address", memory="1Gi", **options):
        words = self.client(commands, api, route)
        return self.cli("run", *self.flags(api, memory), *flags, "--", *words, **options)

    def lines(self, commands, *flags, **options):
        return self.run(commands, *flags, **options).stdout.splitlines()

    def start(self, commands, *flags, name="w", api="cuda", memory="1Gi"):
        words = self.client(commands, api)
        return Running(
            self.cli.start("run", "--name", name, *self.flags(api, memory), *flags, "--", *words)
        )

    def beside(self, commands, name="w", api="cuda"):
        """A further process of a running workload."""
        return self.cli("exec", name, "--", *self.client(commands, api)).stdout.splitlines()

    def start_beside(self, commands, name="w"):
        return Running(self.cli.start("exec", name, "--", *self.client(commands)))

    def _python_words(self, code, flags):
        flags = *(flags or self.flags()), "-e", f"LD_LIBRARY_PATH={self.standins}"
        return "run", *flags, "--", sys.executable, "-c", BINDINGS + code

    def python(self, code, *flags):
        """With NVIDIA's own bindings as `cu`."""
        return self.cli(*self._python_words(code, flags))

    def start_python(self, code, *flags):
        return Running(self.cli.start(*self._python_words(code, flags)))

    def device(self, api="cuda", index=0):
        cards = [c for c in self.cli.json("devices")["devices"] if c["vendor"] == VENDOR_OF[api]]
        return gpu.Device(self.cards, cards[index]["id"])

    def share_folder(self):
        (folder,) = Path(self.cli.env["GPUYARD_HOME"]).glob("**/users/*/shares/*")
        return folder

    def name_the_host(self):
        """Let the stand-in driver follow a program that changes CUDA_VISIBLE_DEVICES."""
        cards = [c["id"] for c in self.cli.json("devices")["devices"] if c["vendor"] == "nvidia"]
        self.cli.env["STANDIN_HOST"] = ",".join(cards)

    def virtual_job(self, number, count, **options):
        """The command of one of `count` jobs on the virtual clock, which waits for all of them."""
        if not number:
            scenarios.new_clock(self.cards)
        program = self.standins / "virtual-job"
        return "env", f"STANDIN_CLOCK={number}/{count}", program, *scenarios.job_words(options)


class Running:
    def __init__(self, process):
        self.process = process

    def line(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()

    def useful_percent(self):
        """What a job reports at its end."""
        return scenarios.Result.parse(self.line()).useful_percent

    def until_pause(self):
        """The lines before its next `pause`. That prints its pid, which is kept."""
        lines = []
        while not (line := self.line()).isdecimal():
            lines.append(line)
        self.pid = int(line)
        return lines

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        return self.until_pause()


BINDINGS = """
from cuda.bindings import driver as cu
MIB = 1 << 20
def call(function, *arguments):
    status, *results = function(*arguments)
    assert status == 0, (function.__name__, status)
    return results[0] if len(results) == 1 else results
def refused(function, *arguments):
    return function(*arguments)[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
def free_mib():
    return call(cu.cuMemGetInfo)[0] // MIB
def use(device):
    call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, device))
def physical(device):
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType(2 if device == "host" else 1)
    properties.location.id = 0 if device == "host" else device
    return properties
call(cu.cuInit, 0)
use(0)
"""


@pytest.fixture
def cards():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@pytest.fixture
def rig(cards, cli, standins):
    return Rig(cli, standins, cards)
