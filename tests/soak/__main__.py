"""Thousands of workloads under faults. The full disk and its own Docker need root."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gpuyard
from gpuyard.executors.log_files import KEPT_ATTEMPTS
from gpuyard.ledger.folder import DRAFT_PREFIX
from gpuyard.system.libc import adopt_orphans
from tests.soak import batches, growth
from tests.soak.clients import CARD_BYTES, output_path
from tests.soak.faults import KEEPER, SUPERVISOR, VICTIMS, Faults, family, living, send
from tests.soak.journal import Journal
from tests.support.cli import Cli, eventually
from tests.support.engines import Engine

# A job that ignores SIGTERM can finish within the longer one.
_SHUTDOWN_GRACE_SECONDS = 0.2, 1.5
# The progress after which there is no shutdown, so that some processes live long enough to grow.
_GAUGED_FROM = 0.7
_DRAIN_SECONDS = 90
# Between two shutdowns.
_LEAST_ANSWERS = 30


def _set_up(folder, options, undo):
    (disk := folder / "disk").mkdir()
    (folder / "output").mkdir()
    if not options.no_full_disk:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=192m", "tmpfs", disk], check=True)
        undo.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    undo.callback(lambda: [send(process) for process in family().values()])
    engine = Engine(folder, "docker26")
    env = {
        "PATH": os.defpath,
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "GPUYARD_HOME": str(disk / "state"),
        "GPUYARD_CONFIG": os.devnull,
        "GPUYARD_ENGINE": "docker",
        "GPUYARD_GRACE_SECONDS": "0",
        "DOCKER_CONFIG": str(folder / "no-logins"),
        "DOCKER_HOST": engine.address,
        "CONTAINER_HOST": f"unix://{folder}/no-engine",
        "KUBECONFIG": str(folder / "no-kubeconfig"),
    }
    cli = Cli(folder, env, timeout=_DRAIN_SECONDS)
    (folder / "host.json").write_text(cli("--simulate", "dgx-h100", "snapshot").stdout)
    (folder / "journal").touch()
    env["GPUYARD_SIMULATE"] = str(folder / "host.json")
    if options.no_engine:
        return cli, None
    undo.callback(engine.lab, "down")
    engine.start_daemon()
    return cli, engine


def _log_in(cli, options, boot):
    """Start the submitters. The last is the one that uses the library."""
    share = 0 if options.no_engine else options.container_share
    program = sys.executable, "-m", "tests.soak.clients", cli.folder, str(options.seed)
    with open(cli.folder / "errors", "a") as errors:
        return [
            subprocess.Popen(
                [*program, f"{role}b{boot}", str(share)],
                env=cli.env,
                cwd=cli.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            for role in (*(f"lane{at}" for at in range(options.lanes)), "sweeper", "platform")
        ]


def _spare_and_gauge(cli, faults, platform):
    """Keep the keeper and the supervisor alive from here on, and return gauges of their growth."""
    # Its time limit keeps a supervisor there even when nobody waits.
    cli("run", "-d", "--name", "lasting", "--gpus", "0", "--time-limit", "1d", "sleep", "1d")
    gauges = {"library": growth.Gauge(platform.pid)}
    for role in (KEEPER, SUPERVISOR):
        (helper,) = eventually(lambda role=role: len(found := living(role)) == 1 and found)
        gauges[role] = growth.Gauge(helper.pid)
        faults.spared.add(helper.pid)
    return gauges


def _strike(cli, options, faults, dice):
    """Cause faults until enough is submitted. Return the submitters and the gauges of growth."""
    submitters, gauges = _log_in(cli, options, 0), {}

    def reboot():
        if not gauges:
            faults.shut_down(dice.choice(_SHUTDOWN_GRACE_SECONDS))
            submitters[:] = _log_in(cli, options, faults.counts["shutdown"])

    upsets = [reboot, faults.lose_card]
    if not options.no_full_disk:
        upsets.append(partial(faults.fill_disk, options.upset_seconds / 3))
    if not options.no_engine:
        upsets.append(faults.crash_engine)
    began = upset_at = time.monotonic()
    answers_at_reboot = 0
    while (elapsed := time.monotonic() - began) < options.seconds:
        answers = (text := (cli.folder / "journal").read_text()).count("answer lane")
        if answers >= options.workloads and not faults.not_yet_caused() and "warned" in text:
            break
        progress = max(answers / options.workloads, elapsed / options.seconds)
        if options.rounds and progress > _GAUGED_FROM and not gauges:
            gauges = _spare_and_gauge(cli, faults, submitters[-1])
        faults.kill_one(dice.choice(VICTIMS))
        # On a slow machine the submitters might otherwise never get past their start.
        is_held_back = upsets[0] is reboot and answers < answers_at_reboot + _LEAST_ANSWERS
        if time.monotonic() - upset_at > options.upset_seconds:
            faults.restore_card()
            if not is_held_back:
                upsets.append(upset := upsets.pop(0))
                upset()
                upset_at = time.monotonic()
                answers_at_reboot = answers if upset is reboot else answers_at_reboot
        for gauge in gauges.values():
            gauge.sample()
        faults.pause(dice.uniform(0, options.upset_seconds / 15))
    faults.restore_card()
    (cli.folder / "enough").touch()
    if gauges:
        cli("stop", "lasting")
    return submitters, gauges


def _leftovers(cli, submitters, faults):
    """Wait until everything has ended by itself, and return what has not."""
    deadline = time.monotonic() + _DRAIN_SECONDS
    while True:
        left = [f"client {each.pid} hangs" for each in submitters if each.poll() is None]
        left += [f"{s['name']} stays {s['state']}: {s['message']}" for s in cli.json("ps")]
        left += [f"{x.name} {x.pid} stays" for x in family().values() if x.is_helper]
        if not left or time.monotonic() > deadline:
            return left
        faults.pause(0.5)


def _output_of(yard, folder, job):
    if job.kind != batches.KIND and not job.kind.endswith("detached"):
        return output_path(folder, job.name).read_text()
    try:
        name, _, attempt = job.name.partition("#")
        previous = yard.get(name).attempt - int(attempt) if attempt else 0
        if previous >= KEPT_ATTEMPTS:
            return None
        return b"".join(yard.job(name).logs(previous=previous)).decode()
    except gpuyard.GpuyardError as error:
        return f"no log: {error.cause}"


def _tracebacks(cli):
    home = Path(cli.env["GPUYARD_HOME"])
    for path in (cli.folder / "errors", *home.glob("simulated/*/users/*/helpers.log*")):
        if "Traceback" in (text := path.read_text()):
            yield f"{path.name} has a traceback: {text[text.index('Traceback') :][:2000]}"


def _litter(cli, engine):
    home = Path(cli.env["GPUYARD_HOME"])
    # A killed process's draft goes once it is a minute old. This saves the wait.
    for draft in home.glob(f"simulated/*/ledger/holders/{DRAFT_PREFIX}*"):
        os.utime(draft, (0, 0))
    cli("run", "true")
    cli("rm", "--ended")
    own = "active", "started", "news", "hooks", "shares"
    kinds = "ledger/holders", "ledger/neighbours/*", *(f"users/*/{x}" for x in own)
    for kind in (*kinds, "users/*/workloads"):
        for path in home.glob(f"simulated/*/{kind}/*"):
            if not path.name.startswith(("supervisor-", "keeper-")):
                yield f"{path.relative_to(home)} is left"
    yield from (f"{each} is left in the engine" for each in (engine.containers() if engine else ()))


def soak(folder, options, undo):
    """Print the run's figures, and return what was wrong."""
    began, dice = time.monotonic(), random.Random(options.seed)
    cli, engine = _set_up(folder, options, undo)
    faults = Faults(folder, dice, engine)
    submitters, gauges = _strike(cli, options, faults, dice)
    wrong = _leftovers(cli, submitters, faults)
    wrong += [f"this never happened: {fault}" for fault in faults.not_yet_caused()]
    (folder / "ps.json").write_text(cli("ps", "--all", "--format", "json").stdout)
    statuses = {status["name"]: status for status in cli.json("ps", "--all")}
    journal, excuses = Journal((folder / "journal").read_text()), Counter()
    wrong += [*journal.overbookings(CARD_BYTES), *journal.wrong_starts()]
    wrong += journal.losses(statuses, excuses)
    os.environ.clear()
    os.environ |= cli.env
    with gpuyard.Yard() as yard:
        wrong += journal.lost_output(partial(_output_of, yard, folder), excuses)
        wrong += batches.losses(journal, statuses, lambda name: yard.job(name).tasks(), excuses)
    wrong += _tracebacks(cli)
    wrong += ["this never happened: a preemption"] * (not journal.preemptions)
    faults.counts.update({"preemption": journal.preemptions, "hook run": len(journal.hooks)})

    print(f"{len(journal.ran)} of {len(journal.jobs)} ran in {time.monotonic() - began:.0f} s")
    for counts in (Counter(job.kind for job in journal.ran), faults.counts, excuses):
        print("".join(f"{count:7}  {what}\n" for what, count in sorted(counts.items())))
    for name, gauge in gauges.items():
        (kib, fds), (later_kib, later_fds) = gauge.change()
        print(f"{name}: {kib:.0f} to {later_kib:.0f} KiB, {fds} to {later_fds} descriptors")
        wrong += [f"the {name} has grown"] * gauge.has_grown()
    if options.rounds and not wrong:
        home = Path(cli.env["GPUYARD_HOME"])
        records, ratios = growth.history_ratios(home, cli.env, options.rounds)
        for command, (processor, wall) in ratios.items():
            figures = f"{processor:.2f} times the processor time, {wall:.2f} times the wall time"
            print(f"{command} with {records} records, against a tenth: {figures}")
            wrong += [f"{command} is slower"] * growth.is_slower(processor)
    return wrong or list(_litter(cli, engine))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=3000)
    parser.add_argument("--lanes", type=int, default=6, help="how many submit at once")
    parser.add_argument("--seconds", type=float, default=360, help="the longest that it submits")
    parser.add_argument("--upset-seconds", type=float, default=6, help="between two large faults")
    parser.add_argument("--rounds", type=int, default=20, help="of timing; 0 judges no growth")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--container-share", type=float, default=0.06, help="of the workloads")
    parser.add_argument("--no-engine", action="store_true")
    parser.add_argument("--no-full-disk", action="store_true")
    options = parser.parse_args()
    if os.geteuid() != 0 and not (options.no_engine and options.no_full_disk):
        parser.error("it needs root, or else --no-engine and --no-full-disk")
    print(f"seed {options.seed}", flush=True)
    adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="soak."))
    with ExitStack() as undo:
        wrong = soak(folder, options, undo)
    if wrong:
        sys.exit("\n".join([*wrong[:40], f"{len(wrong)} faults. The journal is in {folder}"]))
    shutil.rmtree(folder)
    print("Nothing was overbooked, lost, run twice or left behind.")


if __name__ == "__main__":
    main()
