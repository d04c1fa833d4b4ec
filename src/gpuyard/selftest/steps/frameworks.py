"""Steps with PyTorch, JAX, CuPy and Triton, which run in the Python that has them."""

from statistics import median
from typing import Any

from gpuyard.model.units import MIB
from gpuyard.selftest.results import YES, Wanted, around
from gpuyard.selftest.steps.compute import (
    LONGEST_STEP_SECONDS,
    MARGIN_POINTS,
    Window,
    longest_step_seconds,
)
from gpuyard.selftest.steps.memory import BEYOND_BYTES
from gpuyard.selftest.trial import Trial
from gpuyard.selftest.workers import Worker

_TORCH_ALLOCATORS = {
    "native": "backend:native",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
# All ranks are on this host, so NCCL listens on no other interface.
_NCCL_ENV = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "INFO"}
_THROUGHPUT_KINDS = "large", "small", "small graph", "training"
_THROUGHPUT_ROUNDS = 6
# Or a noisy host would pass anything.
_MOST_NOISE_POINTS = 2


def _paced(trial: Trial) -> list[str]:
    """A strict share is paced even when alone, so the limiter's thread and events take part."""
    return trial.share(compute=50, is_strict=True)


def _fill(trial: Trial, job: Worker, *, again: bool = True) -> None:
    """The framework must raise its own out-of-memory error, and work on after it."""
    share_bytes = trial.testbed.share_bytes
    share_mib, most_bytes = share_bytes / MIB, share_bytes + BEYOND_BYTES
    first_mib = job.call("fill", most_bytes=most_bytes) / MIB
    held, free = Wanted(least=share_mib / 2, most=share_mib), Wanted(least=share_mib + 1)
    trial.report("got MiB", first_mib, limited=held, unlimited=free)
    trial.compare_memory(job, "full")
    job.call("release")
    if again:
        again_mib = job.call("fill", most_bytes=most_bytes) / MIB
        held = Wanted(least=first_mib - 256, most=share_mib)
        trial.report("got after freeing, MiB", again_mib, limited=held, unlimited=free)
        job.call("release")
    trial.report("it computes afterwards", job.call("compute"), always=YES)


def _train(trial: Trial, job: Worker) -> None:
    losses = job.call("train")
    trial.report("last loss, % of first", 100 * losses[-1] / losses[0], always=Wanted(most=50))
    trial.compare_memory(job, "trained")


def torch_allocator(trial: Trial, allocator: str) -> None:
    env = {"PYTORCH_CUDA_ALLOC_CONF": _TORCH_ALLOCATORS[allocator]}
    job = trial.start(_paced(trial), "torch", env)
    opened = job.call("open")
    trial.report("allocator", opened["allocator"], always=Wanted(allocator))
    at_most = Wanted(most=trial.testbed.share_bytes / MIB)
    trial.report("the device's size, MiB", opened["total_bytes"] / MIB, limited=at_most)
    trial.report("a graph replays", job.call("replay_graph"), always=YES)
    trial.compare_memory(job, "graph")
    _fill(trial, job)


def torch_training(trial: Trial) -> None:
    job = trial.start(_paced(trial), "torch")
    job.call("open")
    _train(trial, job)
    trial.report("forked loaders deliver", job.call("load_in_forks"), always=YES)
    trial.compare_memory(job, "loaders")


def torch_nccl(trial: Trial, ranks: int) -> None:
    """One workload, with a process for each rank.

    NCCL refuses two ranks on one card unless it takes them for two hosts, so there it is told that.
    """
    cards = tuple(range(min(ranks, len(trial.testbed.cards))))
    memory_bytes = trial.testbed.share_bytes * ranks // len(cards)
    flags = trial.share(memory_bytes=memory_bytes, compute=50, is_strict=True, cards=cards)
    job = trial.start(flags, "torch", _NCCL_ENV)
    store = {"path": str(trial.testbed.folder / f"{job.name}.store"), "ranks": ranks}

    def on_each_rank(name: str, own: dict[str, Any], childs: dict[str, Any]) -> list[Any]:
        if ranks == 1:
            return [job.call(name, **own)]
        job.call("tell_child", name=name, arguments=childs)
        return [job.call(name, **own), job.call("hear_child")]

    if ranks == 2:
        job.call("start_child", env={"NCCL_HOSTID": "second"} if len(cards) == 1 else {})
    on_each_rank("open", {}, {"device": cards[-1]})
    on_each_rank("join", store | {"rank": 0}, store | {"rank": 1})
    length = {"seconds": trial.terms.window_seconds}
    results = on_each_rank("all_reduce", length, length)
    ends, name = results[0]["ends"], "steps per second"
    trial.report("the sums are right", all(each["is_right"] for each in results), always=YES)
    # The control has all of the card's time, and this half of it.
    least = Wanted(least=(trial.control(name) or 0) * 0.5 * 2 / 3)
    trial.report(name, (len(ends) - 1) / ends[-1], limited=least, is_timed=True)
    longest, wanted = longest_step_seconds(ends), Wanted(most=LONGEST_STEP_SECONDS)
    trial.report("longest step, s", longest, limited=wanted, is_timed=True)
    if ranks == len(cards):
        trial.compare_memory(job, "NCCL")
    on_each_rank("leave", {}, {})
    if ranks == 2:
        trial.report("the second rank's exit status", job.call("end_child"), always=Wanted(0))


def torch_throughput(trial: Trial, compute: int | None) -> None:
    """A share against a job with no limiter, in short turns, so that heat and clocks hit both.

    Two processes never run quite alike. The run without the limiter measures by how much, and
    the share must be within 1% and that difference.
    """
    reference = trial.start(trial.share(is_limited=False), "torch")
    job = trial.start(trial.share(compute=compute), "torch")
    for each in (reference, job):
        each.call("open")
    seconds = trial.terms.window_seconds / 4 / _THROUGHPUT_ROUNDS
    for kind in _THROUGHPUT_KINDS:
        ratios = []
        # The first round loads libraries, and is not counted.
        for at in range(1 + _THROUGHPUT_ROUNDS):
            order = (reference, job) if at % 2 else (job, reference)
            rates = {each: each.call("rate", kind=kind, seconds=seconds) for each in order}
            ratios.append(100 * rates[job] / rates[reference])
        name = f"{kind}, % of an unlimited job"
        noise_points = min(abs(100 - (trial.control(name) or 100)), _MOST_NOISE_POINTS)
        wanted = Wanted(least=99 - noise_points)
        trial.report(name, median(ratios[1:]), limited=wanted, is_timed=True)
    reference.finish()
    trial.compare_memory(job, "afterwards")


def torch_shares(trial: Trial) -> None:
    """30 against 70, in percent of what the 70 gets while the other is idle."""
    jobs = {share: trial.start(trial.share(compute=share), "torch") for share in (30, 70)}
    for job in jobs.values():
        job.call("open")
    for kind in ("large", "large graph"):
        jobs[30].call("rate", kind=kind, seconds=0)
        # The card slows as it warms, so the first timing is dropped.
        seconds = trial.terms.window_seconds / 3
        *_, alone = (jobs[70].call("rate", kind=kind, seconds=seconds) for _ in range(2))
        window = Window(trial)
        for job in jobs.values():
            job.send("keep_busy", kind=kind, **window.bounds)
        for share, job in jobs.items():
            percent = 100 * window.per_second(job.receive()) / alone
            wanted = around(share, MARGIN_POINTS)
            trial.report(f"{kind}, share of {share}, %", percent, limited=wanted, is_timed=True)
        trial.log_compute_use(*jobs.values())
    jobs[30].finish()
    trial.compare_memory(jobs[70], "afterwards")


def jax_allocator(trial: Trial, allocator: str) -> None:
    """JAX's default takes three quarters of the device at once, and refuses only after 10 s."""
    env = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_ALLOCATOR": allocator}
    job = trial.start(_paced(trial), "jax", env)
    job.call("open")
    if allocator == "default":
        _train(trial, job)
    _fill(trial, job, again=allocator != "default")


def cupy_allocator(trial: Trial, is_async: bool) -> None:
    job = trial.start(_paced(trial), "cupy")
    job.call("open", is_async=is_async)
    trial.report("a graph replays", job.call("replay_graph"), always=YES)
    _fill(trial, job)


def triton(trial: Trial) -> None:
    job = trial.start(_paced(trial), "triton")
    job.call("open")
    trial.report("a tuned kernel is right", job.call("compute"), always=YES)
    trial.compare_memory(job, "tuned")
