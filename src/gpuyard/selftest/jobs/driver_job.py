"""A CUDA program that needs only the driver."""

import ctypes
import itertools
import mmap
import os
import time
import uuid
from array import array
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from . import libcuda as cu
from .job import MIB, Job
from .libcuda import call, get
from .timing import step_ends

KERNELS = Path(__file__).with_name("kernels.ptx")
# The words of the page that two ranks share, a cache line apart: theirs are at 0 and 32.
_RANK_WORDS, _GAVE_UP_WORD, _LAST_STEP_WORD = 32, 64, 96
_THREADS = 128
_DATA_WORDS = 1 << 18
_MOST_GAPS = 256
# Far above a tick of the card's clock, and below a switch to another process and back.
_LEAST_GAP_NS = 20_000


class DriverJob(Job):
    def __init__(self) -> None:
        # Each block's allocator, its address or handle, and its size.
        self.blocks: list[tuple[str, int, int]] = []

    def look(self) -> dict[str, Any]:
        """Say what this process is shown, without making a context."""
        status = cu.function("cuInit")(0)
        if status not in (0, cu.CUDA_ERROR_NO_DEVICE):
            raise cu.CudaError("cuInit", status)
        prefixes = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GPUYARD_DEVICES", "GPUYARD_MEMORY"
        count = 0 if status else get(c_int, "cuDeviceGetCount")
        return {
            "variables": {
                name: os.environ[name] for name in os.environ if name.startswith(prefixes)
            },
            "devices": [_describe(get(c_int, "cuDeviceGet", at)) for at in range(count)],
            "cuda_version": get(c_int, "cuDriverGetVersion"),
            "is_hooked": cu.address_of("cuMemAlloc_v2") != cu.unhooked_address_of("cuMemAlloc_v2"),
        }

    def make_context(self) -> dict[str, int]:
        call("cuInit", 0)
        self.device = get(c_int, "cuDeviceGet", 0)
        call("cuCtxSetCurrent", get(c_void_p, "cuDevicePrimaryCtxRetain", self.device))
        return self.memory_info()

    def load_kernels(self) -> None:
        module = get(c_void_p, "cuModuleLoadData", KERNELS.read_bytes())
        self.kernels = {
            name: get(c_void_p, "cuModuleGetFunction", module, name.encode())
            for name in ("add", "work", "meet", "watch")
        }
        attribute = cu.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessors = get(c_int, "cuDeviceGetAttribute", attribute, self.device)
        self.data = get(c_uint64, "cuMemAlloc_v2", 4 * _DATA_WORDS)
        self._work(1)()
        call("cuCtxSynchronize")

    def open(self) -> None:
        self.make_context()
        self.load_kernels()

    def memory_info(self) -> dict[str, int]:
        free, total = c_size_t(), c_size_t()
        call("cuMemGetInfo_v2", byref(free), byref(total))
        return {"free_bytes": free.value, "total_bytes": total.value}

    def raise_limit(self, limit: int, size_bytes: int) -> dict[str, int]:
        """Set a limit of the context, and run a kernel, since the driver may act only then."""
        before = get(c_size_t, "cuCtxGetLimit", limit)
        call("cuCtxSetLimit", limit, size_bytes)
        self._work(1)()
        call("cuCtxSynchronize")
        return {"before_bytes": before, "after_bytes": get(c_size_t, "cuCtxGetLimit", limit)}

    def fill(self, most_bytes: int, allocator: str = "plain") -> int:
        """Allocate until 2 MiB are refused or `most_bytes` are held, and return what is held."""
        held_bytes, size_bytes = sum(size for _, _, size in self.blocks), 1024 * MIB
        while size_bytes >= 2 * MIB:
            if held_bytes + size_bytes <= most_bytes and self._allocate(allocator, size_bytes):
                held_bytes += size_bytes
            else:
                size_bytes //= 2
        call("cuCtxSynchronize")
        return held_bytes

    def _allocate(self, allocator: str, size_bytes: int) -> bool:
        properties = cu.CUmemAllocationProp(
            type=cu.CU_MEM_ALLOCATION_TYPE_PINNED,
            location=(cu.CU_MEM_LOCATION_TYPE_DEVICE, self.device),
        )
        calls: dict[str, tuple[Any, ...]] = {
            "plain": ("cuMemAlloc_v2", size_bytes),
            "pool": ("cuMemAllocAsync", size_bytes, None),
            "vmm": ("cuMemCreate", size_bytes, byref(properties), 0),
        }
        try:
            self.blocks.append((allocator, get(c_uint64, *calls[allocator]), size_bytes))
        except cu.CudaError as error:
            if error.status != cu.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            return False
        return True

    def release(self) -> None:
        for allocator, key, _ in self.blocks:
            if allocator == "pool":
                call("cuMemFreeAsync", key, None)
            else:
                call("cuMemFree_v2" if allocator == "plain" else "cuMemRelease", key)
        self.blocks.clear()
        call("cuCtxSynchronize")

    def write_data(self, amount: int) -> None:
        """Have a kernel compute 1 MiB, and mark both ends of each block that has an address."""
        call("cuMemsetD32_v2", self.data, 7, _DATA_WORDS)
        parameters = c_uint64(self.data), c_uint(_DATA_WORDS), c_uint(amount)
        self._launcher("add", _DATA_WORDS // _THREADS, _THREADS, *parameters)()
        for number, address in enumerate(self._block_ends()):
            call("cuMemsetD32_v2", address, amount + number, 1)
        call("cuCtxSynchronize")

    def has_data(self, amount: int) -> bool:
        marks = [_read_words(address, 1)[0] for address in self._block_ends()]
        computed = _read_words(self.data, _DATA_WORDS)
        return marks == list(range(amount, amount + len(marks))) and computed == list(
            range(7 + amount, 7 + amount + _DATA_WORDS)
        )

    def compute(self) -> bool:
        self.write_data(1000)
        return self.has_data(1000)

    def _block_ends(self) -> list[int]:
        blocks = ((key, size) for allocator, key, size in self.blocks if allocator != "vmm")
        return [address for key, size in blocks for address in (key, key + size - 4)]

    def _launch_arguments(self, name: str, blocks: int, threads: int, *values: Any) -> list[Any]:
        """The driver reads the values at each launch, so they may be changed in between."""
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        pointers.kept_alive = values  # type: ignore[attr-defined]
        return [self.kernels[name], blocks, 1, 1, threads, 1, 1, 0, None, pointers, None]

    def _launcher(self, name: str, blocks: int, threads: int, *values: Any) -> Callable[[], None]:
        arguments = self._launch_arguments(name, blocks, threads, *values)
        return lambda: call("cuLaunchKernel", *arguments)

    def _work(self, rounds: int) -> Callable[[], None]:
        """Every multiprocessor takes part, so that a switch of process has each one to save."""
        values = c_uint64(self.data), c_uint(rounds)
        return self._launcher("work", self.multiprocessors, _THREADS, *values)

    def calibrate(self) -> int:
        """Return the rounds of `work` that take 1 ms. The first timings raise the card's clock."""

        def seconds_of(rounds: int) -> float:
            began_at = time.monotonic()
            self._work(rounds)()
            call("cuCtxSynchronize")
            return time.monotonic() - began_at

        rounds = 1 << 14
        while min(seconds_of(rounds), seconds_of(rounds)) < 0.02:
            rounds *= 2
        return round(rounds / min(seconds_of(rounds) for _ in range(10)) / 1000)

    def keep_busy(self, rounds: int, batch: int, begin_at: float, end_at: float) -> list[float]:
        """Keep four batches of kernels queued, and return when each batch ended."""
        launch = self._work(rounds)
        events = deque(get(c_void_p, "cuEventCreate", cu.CU_EVENT_DISABLE_TIMING) for _ in range(4))

        def queue(event: int) -> None:
            for _ in range(batch):
                launch()
            call("cuEventRecord", event, None)

        def replace_oldest() -> None:
            while status := cu.function("cuEventQuery")(events[0]):
                if status != cu.CUDA_ERROR_NOT_READY:
                    raise cu.CudaError("cuEventQuery", status)
                time.sleep(0.0005)
            queue(events[0])
            events.rotate(-1)

        for event in events:
            queue(event)
        ends = step_ends(replace_oldest, begin_at, end_at)
        call("cuCtxSynchronize")
        return ends

    def sync_often(self, rounds: int, batch: int, begin_at: float, end_at: float) -> list[float]:
        """Wait for each batch before launching the next, and return when each ended."""
        launch = self._work(rounds)

        def step() -> None:
            for _ in range(batch):
                launch()
            call("cuCtxSynchronize")

        return step_ends(step, begin_at, end_at)

    def join(self, path: str, rank: int) -> None:
        """Map a page of shared memory into the card, as NCCL does between processes."""
        with open(path, "r+b") as file:
            self.page = (c_uint * (mmap.PAGESIZE // 4)).from_buffer(mmap.mmap(file.fileno(), 0))
        call("cuMemHostRegister_v2", self.page, mmap.PAGESIZE, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        base = get(c_uint64, "cuMemHostGetDevicePointer_v2", self.page, 0)
        words = rank * _RANK_WORDS, (1 - rank) * _RANK_WORDS, _GAVE_UP_WORD
        self.rank, self.meeting = rank, c_uint(0)
        addresses = (c_uint64(base + 4 * word) for word in words)
        self.meet = self._launcher("meet", 1, 1, *addresses, self.meeting)

    def work_in_step(
        self, rounds: int, batch: int, begin_at: float, end_at: float
    ) -> dict[str, Any]:
        """Alternate kernels and a meeting with the other rank, and return when each step ended.

        Rank 0 announces the last step before it launches it. Rank 1 cannot finish that step
        earlier, and so both stop after the same one.
        """
        launch, ends = self._work(rounds), [time.monotonic() - begin_at]
        for step in itertools.count(1):
            if self.rank == 0 and time.monotonic() >= end_at:
                self.page[_LAST_STEP_WORD] = step
            for _ in range(batch):
                launch()
            self.meeting.value = step
            self.meet()
            call("cuCtxSynchronize")
            ends.append(round(time.monotonic() - begin_at, 6))
            if self.page[_LAST_STEP_WORD] == step or self.page[_GAVE_UP_WORD]:
                break
        call("cuMemHostUnregister", self.page)
        return {"ends": ends, "gave_up": bool(self.page[_GAVE_UP_WORD])}

    def watch(self, seconds: float) -> list[list[int]]:
        """Return the start and end, in nanoseconds, of each gap in one long kernel's running."""
        call("cuMemsetD32_v2", self.data, 0, 2 * _MOST_GAPS)
        limits = map(c_uint, (_MOST_GAPS, _LEAST_GAP_NS, round(seconds * 1e9)))
        self._launcher("watch", 1, 1, c_uint64(self.data), *limits)()
        call("cuCtxSynchronize")
        words = _read_words(self.data, 2 * _MOST_GAPS)
        return [words[at : at + 2] for at in range(0, len(words), 2) if words[at + 1]]

    def time_calls(self, kind: str, batch: int, seconds: float) -> dict[str, list[float]]:
        """Time batches of calls as a program finds them, and straight to the driver, in turns.

        Two processes differ by more than the limiter adds, so both are timed in this one.
        """
        arguments = self._launch_arguments("work", 1, 1, c_uint64(self.data), c_uint(0))
        address = c_uint64()

        def launches(hooked: bool) -> int:
            launch = cu.function("cuLaunchKernel", hooked=hooked)
            return max(launch(*arguments) for _ in range(batch))

        def allocations(hooked: bool) -> int:
            allocate = cu.function("cuMemAlloc_v2", hooked=hooked)
            free = cu.function("cuMemFree_v2", hooked=hooked)
            return max(allocate(byref(address), 4096) or free(address) for _ in range(batch))

        calls = {"launch": launches, "allocation": allocations}[kind]
        times_ns: dict[bool, list[float]] = {True: [], False: []}
        end_at = time.monotonic() + seconds
        while not times_ns[True] or time.monotonic() < end_at:
            for hooked in (True, False, False, True):
                began_ns = time.perf_counter_ns()
                status = calls(hooked)
                times_ns[hooked].append(round((time.perf_counter_ns() - began_ns) / batch, 1))
                if status:
                    raise cu.CudaError(kind, status)
                call("cuCtxSynchronize")
        return {"as_found_ns": times_ns[True], "direct_ns": times_ns[False]}

    def can_checkpoint(self) -> bool:
        call("cuInit", 0)
        return hasattr(cu.library(), "cuCheckpointProcessLock")

    def checkpoint_child(self, action: str) -> dict[str, float]:
        """`action` is Lock, Checkpoint, Restore or Unlock."""
        arguments = cu.CUcheckpointLockArgs(timeoutMs=5000 if action == "Lock" else 0)
        began_at, state = time.monotonic(), c_int()
        call(f"cuCheckpointProcess{action}", self.child.pid, byref(arguments))
        seconds = time.monotonic() - began_at
        call("cuCheckpointProcessGetState", self.child.pid, byref(state))
        return {"seconds": seconds, "state": state.value}


def _describe(device: int) -> dict[str, Any]:
    identity = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", identity, device)
    prefix = "CU_DEVICE_ATTRIBUTE_"
    return {
        "id": f"GPU-{uuid.UUID(bytes=identity.raw)}",
        "total_bytes": get(c_size_t, "cuDeviceTotalMem_v2", device),
        **{
            name.removeprefix(prefix).lower(): get(c_int, "cuDeviceGetAttribute", number, device)
            for name, number in vars(cu).items()
            if name.startswith(prefix)
        },
    }


def _read_words(address: int, count: int) -> list[int]:
    words = array("I", bytes(4 * count))
    call("cuMemcpyDtoH_v2", words.buffer_info()[0], address, 4 * count)
    return words.tolist()
