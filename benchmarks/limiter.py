"""The limiter's targets on the stand-in drivers: the shares that jobs get, and a call's cost."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import gpuyard
from tests.support import gpu, scenarios
from tests.support.scenarios import alone, busy, containers, ranks

ROUNDS, STARTS = 5, 300
STEPS = {
    "10 kernels of 1 ms": {},
    "20 kernels of 0.1 ms": {"kernel_us": 100, "kernels": 20},
}


def verdict(is_met):
    return "met" if is_met else "MISSED"


def report_ranks(title, results, count, percent, least_percent, neighbours_percent=None):
    """The first `count` processes are the ranks, and the rest their neighbours."""
    processes = [process for workload in results for process in workload]
    useful = min(rank.useful_percent for rank in processes[:count])
    longest = max(rank.longest_step_seconds for rank in processes[:count])
    line = f"{title}: {useful:.1f}% of {percent}, longest step {longest:.2f} s"
    is_met = useful >= least_percent and longest <= 1
    if others := processes[count:]:
        kept = min(other.useful_percent for other in others)
        line += f", neighbours {kept:.1f}%"
        is_met &= kept >= neighbours_percent - 10
    print(f"{line}: {verdict(is_met)}", flush=True)


def report_shares(play):
    for count in (2, 4):
        for name, options in STEPS.items():
            title = f"{count} ranks, {name}"
            results = play(ranks(30, count, strict=True, **options))
            report_ranks(f"{title}, strict", results, count, 30, 20)
            for percent, least_percent in ((20, 20 * 2 / 3), (50, 50 * 2 / 3), (None, 5)):
                rest = 100 - (percent or 10)
                others = (busy(rest, card) for card in range(count))
                results = play(ranks(percent, count, **options), *others)
                beside = f"{title}, beside busy {rest}s"
                report_ranks(beside, results, count, percent or "no share", least_percent, rest)
        title = f"{count} ranks as the containers of one workload"
        job = containers(*(alone(20, card, ranks=count) for card in range(count)))
        results = play(*job, *(busy(80, card) for card in range(count)))
        report_ranks(f"{title}, beside busy 80s", results, count, 20, 20 * 2 / 3, 80)
        title = f"{count} ranks as separate workloads"
        results = play(*(alone(30, card, strict=True, ranks=count) for card in range(count)))
        report_ranks(f"{title}, strict", results, count, 30, 20)
        for every in (10, 1):
            separate = [alone(20, card, ranks=count, every=every) for card in range(count)]
            results = play(*separate, *(busy(80, card) for card in range(count)))
            beside = f"{title}, a collective after each {every} ms, beside busy 80s"
            report_ranks(f"{beside} (no target for useful time)", results, count, 20, 0, 80)

    pairs = [(30, 70, *kernels) for kernels in ((1000, 1000), (100, 50_000), (50_000, 100))]
    for small, large, small_us, large_us in (*pairs, (None, 90, 1000, 1000)):
        results = play(busy(small, kernel_us=small_us), busy(large, kernel_us=large_us))
        got = [only.useful_percent for (only,) in results]
        is_met = abs(got[0] - (100 - large)) <= 5 and abs(got[1] - large) <= 5
        title = (
            f"one card, {small or 'no share'} and {large}, kernels of {small_us} and {large_us} us"
        )
        print(f"{title}: {got[0]:.1f}% and {got[1]:.1f}%: {verdict(is_met)}", flush=True)
    for kernel_us in (100, 10_000, 200_000):
        ((only,),) = play(busy(30, strict=True, kernel_us=kernel_us))
        is_met = abs(only.useful_percent - 30) <= 5
        title = f"one card, strict 30, kernels of {kernel_us} us"
        print(f"{title}: {only.useful_percent:.1f}%: {verdict(is_met)}", flush=True)
    held, free = (
        play(alone(30, kernel_us=100, kernels=2, has_limiter=has), busy(70))[0][0].useful_percent
        for has in (True, False)
    )
    title = "one card, a sync after each 0.2 ms, beside a busy 70"
    print(f"{title}: {held:.1f}%, and {free:.1f}% with no limiter: {verdict(held >= 0.98 * free)}")


def report_cost(title, variants, measure, unit, most=None, pick=min, rounds=ROUNDS):
    """Interleaved. The first variant is the bare one."""
    samples = [[measure(env) for env in variants.values()] for _ in range(rounds)]
    bare, *others = (pick(each) for each in zip(*samples, strict=True))
    for name, figure in zip(list(variants)[1:], others, strict=True):
        added = f"{figure - bare:+.{2 if unit == 'ms' else 0}f} {unit} on {bare:.3g}"
        print(f"{title}, {name}: {added}" + (f": {verdict(figure - bare <= most)}" if most else ""))


def start_ms(env):
    began = time.perf_counter()
    os.waitpid(os.posix_spawn("/bin/true", ["true"], env), 0)
    return 1000 * (time.perf_counter() - began)


def report_costs(folder):
    with gpuyard.Yard(simulate="mixed", home=folder / "home") as yard:

        def held(device, **fields):
            lease = yard.reserve(gpuyard.Gpus(devices=[device], memory="8Gi", **fields))
            return lease.env | {"STANDIN_GPUS": str(folder)}

        def bare(env):
            return {key: value for key, value in env.items() if not key.startswith("LD_")}

        def client(api, *words):
            command = [folder / f"{api}-client", "address", "measure", *map(str, words)]
            return lambda env: float(subprocess.check_output(command, env=env))

        cuda, hip = held("nvidia:0"), held("amd:0")
        launches = {
            "bare": bare(cuda),
            "no compute share": cuda,
            "a compute share, alone": held("nvidia:1", compute=50),
            "a strict compute share": held("nvidia:2", compute=100, strict_compute=True),
        }
        report_cost("launch", launches, client("cuda", "launch", 0), "ns", 25)
        for api, env in (("cuda", cuda), ("hip", hip)):
            variants = {"bare": bare(env), api: env}
            for live in (0, 1000, 100_000):
                pair = client(api, "pair", live)
                report_cost(f"allocate and free, {live} live", variants, pair, "ns", 300)
            scattered = client(api, "scattered", 100_000)
            report_cost("free any of 100000 and allocate", variants, scattered, "ns", 300)
            title = "a process without a GPU"
            report_cost(title, variants, start_ms, "ms", None, statistics.median, STARTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["shares", "costs"])
    parser.add_argument("--real-clock", action="store_true", help="needs an idle core for each job")
    parser.add_argument("--seed", type=int, default=0, help="of the virtual clock's lateness")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = gpu.build(Path(name))
        if asked.only != "shares":
            report_costs(folder)
        if asked.only != "costs":
            options = {"seed": asked.seed, "from_ms": 2000, "until_ms": 12_000}
            report_shares(
                partial(scenarios.play, folder, is_virtual=not asked.real_clock, **options)
            )


if __name__ == "__main__":
    main()
