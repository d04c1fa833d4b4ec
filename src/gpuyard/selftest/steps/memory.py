"""Steps on memory shares, with only the driver."""

from gpuyard.model.units import GIB, MIB
from gpuyard.selftest.jobs import libcuda
from gpuyard.selftest.results import YES, Wanted
from gpuyard.selftest.testbed import GPUYARD
from gpuyard.selftest.trial import UNCHARGED_MIB, Trial
from gpuyard.selftest.workers import Worker

# Without the limiter a job goes this far past its share, which shows that the step can fail.
BEYOND_BYTES = 256 * MIB
# The most that a context and its code may leave unusable.
_OVERHEAD_MIB = 1024


def context(trial: Trial) -> None:
    """What a process takes without asking for it, beside what the limiter charges."""
    job = trial.start(trial.share())
    job.call("make_context")
    memory = trial.compare_memory(job, "context")
    trial.report("the driver lists our pids", memory.is_listed_by_pid)
    if memory.driver_mib is not None and memory.charged_mib is not None:
        excess_mib = memory.charged_mib - memory.driver_mib
        trial.report("context: overcharged MiB", excess_mib, limited=Wanted(most=2 * UNCHARGED_MIB))
    job.call("load_kernels")
    trial.compare_memory(job, "kernels")
    job.call("raise_limit", limit=libcuda.CU_LIMIT_STACK_SIZE, size_bytes=4096)
    trial.compare_memory(job, "4 KiB stacks")
    job.call("raise_limit", limit=libcuda.CU_LIMIT_MALLOC_HEAP_SIZE, size_bytes=256 * MIB)
    trial.compare_memory(job, "256 MiB heap")


def _fill(
    trial: Trial, job: Worker, title: str, share_bytes: int, allocator: str = "plain"
) -> None:
    taken_bytes = job.call("fill", most_bytes=share_bytes + BEYOND_BYTES, allocator=allocator)
    share_mib = share_bytes / MIB
    trial.report(
        f"{title}: got MiB",
        taken_bytes / MIB,
        limited=Wanted(least=share_mib - _OVERHEAD_MIB, most=share_mib),
        unlimited=Wanted(least=share_mib + 1),
    )


def allocators(trial: Trial) -> None:
    """Each of the driver's allocators fills the share in turn, so each must also give it back."""
    (job,) = trial.open(trial.share())
    (device,) = job.call("look")["devices"]
    is_supported = {
        "plain": True,
        "pool": device["memory_pools_supported"],
        "vmm": device["virtual_memory_management_supported"],
    }
    for allocator in filter(is_supported.get, is_supported):
        _fill(trial, job, allocator, trial.testbed.share_bytes, allocator)
        trial.compare_memory(job, allocator)
        job.call("release")


def brim(trial: Trial) -> None:
    """Two shares book the whole card, and each allocates until it is refused.

    Without the limiter the first takes more than its half, and the second gets less.
    """
    half_bytes = trial.testbed.room_bytes // 2
    flags = trial.share(memory_bytes=half_bytes)
    (first,) = trial.open(flags)
    _fill(trial, first, "first", half_bytes)
    if trial.is_limited:
        _check_is_full(trial, first, "first", half_bytes)
        booking = trial.command(*GPUYARD, "run", "--no-wait", *flags, "--", "true", status=None)
        trial.report("the other half can be booked", booking.returncode == 0, limited=YES)
    # The second is booked while the first is empty, so that it is measured whatever came of that.
    first.call("release")
    second = trial.start(flags)
    second.wait_until_started()
    first.call("fill", most_bytes=half_bytes + BEYOND_BYTES)
    trial.measure_from_now(second)
    second.call("open")
    if trial.is_limited:
        _fill(trial, second, "second", half_bytes)
        _check_is_full(trial, second, "second", half_bytes)
    else:
        # It stops short of the card's end, so that the driver has room for its own needs.
        free_bytes = second.call("memory_info")["free_bytes"]
        taken_bytes = second.call("fill", most_bytes=free_bytes - 64 * MIB)
        trial.report("second: got MiB", taken_bytes / MIB)
    for amount, job in enumerate((first, second)):
        job.call("write_data", amount=amount << 16)
    are_right = [job.call("has_data", amount=at << 16) for at, job in enumerate((first, second))]
    trial.report("both compute when full", all(are_right), always=YES)
    shown = {grant.isolation for job in (first, second) for grant in trial.status(job).grants}
    trial.report(
        "isolation", " ".join(sorted(shown)), limited=Wanted("library"), unlimited=Wanted("none")
    )


def _check_is_full(trial: Trial, job: Worker, title: str, share_bytes: int) -> None:
    """A share whose charge is short of its size was refused by the card, and not by the limiter."""
    memory = trial.compare_memory(job, title)
    left_mib = None if memory.charged_mib is None else share_bytes / MIB - memory.charged_mib
    trial.report(f"{title}: unusable MiB", left_mib, limited=Wanted(most=8))


def resize_memory(trial: Trial) -> None:
    small_bytes = trial.testbed.share_bytes
    large_bytes = small_bytes + min(2 * GIB, small_bytes)
    (job,) = trial.open(trial.share())

    def resize(size_bytes: int) -> int:
        words = *GPUYARD, "resize", job.name, f"--gpu-memory={size_bytes // MIB}Mi"
        return trial.command(*words, status=None).returncode

    _fill(trial, job, "at first", small_bytes)
    trial.report("it grows", resize(large_bytes) == 0, always=YES)
    _fill(trial, job, "grown", large_bytes)
    if trial.is_limited:
        trial.report("shrinking below its use is refused", resize(small_bytes) == 1, limited=YES)
    job.call("release")
    trial.report("it shrinks after freeing", resize(small_bytes) == 0, always=YES)
    _fill(trial, job, "shrunk", small_bytes)
