"""Signals at the moments that the soak only hits now and then."""

import os
import signal
import sys

import pytest

from gpuyard.backends.host.scheduler import schedule_pass
from tests.support.cli import UNTIL_FILE, Cli, eventually, is_running, parents_of
from tests.web.ledgers import Books

# Runs the command line, with a line of Python before or after a function of its life cycle.
_PROGRAM = """
import os, signal, sys
from gpuyard.backends.host import launch, lifecycle
from gpuyard.cli.main import run_command_line
from gpuyard.executors.process import spawn

client, real = os.getpid(), {function}
def wrapped(*arguments, **options):
    {before}
    result = real(*arguments, **options)
    {after}
    return result
{function} = wrapped
run_command_line()
"""


def intercepted(cli, function, *, before="pass", after="pass"):
    program = _PROGRAM.format(function=function, before=before, after=after)
    return Cli(cli.folder, cli.env, [sys.executable, "-c", program], start_new_session=True)


def test_a_job_whose_starter_is_killed_just_before_it_begins_is_started_again(cli):
    starter = intercepted(cli, "lifecycle.commit", after="os.kill(client, 9)")
    starter("run", "-d", "--name", "a", "sh", "-c", "echo once; exit 3", status=-9)
    cli("wait", "a", status=3)
    assert cli("logs", "a").stdout == "once\n"


def test_a_dependant_starts_though_its_news_reached_its_record_and_not_the_ledger(cli):
    cli.hold("first")
    cli("run", "-d", "--name", "next", "--after", "first", "touch", "ran")
    (supervisor,) = cli.helpers("yard-supervisor")
    cli.kill_keeper()
    os.kill(supervisor, signal.SIGKILL)
    (cli.folder / "first.done").touch()
    eventually(lambda: not cli.helpers("yard-supervisor", "yard-parent", "yard-standby"))
    # The command hears the news, or a supervisor that it has forked.
    (fuse := cli.folder / "fuse").touch()
    blow = f"os.path.exists('{fuse}') and (os.unlink('{fuse}') or os.kill(os.getpid(), 9))"
    hearer = intercepted(
        cli, "lifecycle.JobFiles.save", after=f"{blow} if 'next' in arguments[0].name else 0"
    )
    hearer("ps", status=None)
    eventually(lambda: not fuse.exists())
    cli("wait", "next")
    assert (cli.folder / "ran").exists()


def test_the_end_of_a_job_that_waited_for_another_is_passed_on_though_its_writer_is_killed(cli):
    cli.hold("first")
    cli("run", "-d", "--name", "middle", "--after", "first", "true")
    cli("run", "-d", "--name", "last", "--after-any", "middle", "true")
    stopper = intercepted(cli, "lifecycle.JobFiles.save_last", after="os.kill(client, 9)")
    stopper("stop", "middle", status=-9)
    cli("wait", "last")


def test_a_supervisor_that_is_killed_as_it_starts_the_last_waiter_is_replaced(cli):
    """No command follows, and the queue is empty."""
    cli.hold("first", "--gpus", "all")
    # The supervisor is a fork of this submitter.
    (fuse := cli.folder / "fuse").touch()
    blow = f"os.path.exists('{fuse}') and (os.unlink('{fuse}') or os.kill(os.getpid(), 9))"
    intercepted(cli, "launch.start", before=blow)("run", "-d", "touch", "ran")
    (cli.folder / "first.done").touch()
    eventually((cli.folder / "ran").exists)
    assert not fuse.exists()


@pytest.mark.parametrize("words", ["run -d --name last --after sweep[1] true", "rerun again"])
def test_a_job_hears_of_what_it_waits_for_though_whoever_queued_it_was_killed(cli, words):
    cli.hold("first")
    cli("run", "-d", "--name", "sweep", "--array", "0-1", "--after", "first", "true")
    cli("run", "-d", "--name", "again", "--after", "sweep", "true")
    cli("stop", "again")
    (cli.in_state("sweep/dependants")[0]).unlink()  # Its first attempt's line would do too.
    intercepted(cli, "lifecycle.enqueue", after="os.kill(client, 9)")(*words.split(), status=-9)
    cli.finish("first")
    cli("wait", "again" if "again" in words else "last")


def test_rm_ended_clears_the_folder_of_a_submitter_that_was_killed_at_once(cli):
    intercepted(cli, "lifecycle._is_free", before="os.kill(client, 9)")("run", "true", status=-9)
    assert cli.in_state("workloads/*")
    cli("rm", "--ended")
    assert cli.in_state("workloads/*") == []


def test_a_foreground_keeper_that_is_killed_after_the_job_has_ended_loses_no_status(cli):
    kill_keeper = "os.getpid() == client or os.kill(os.getpid(), 9)"
    client = intercepted(cli, "lifecycle.finish", before=kill_keeper)
    client("run", "--name", "a", "sh", "-c", "exit 3", status=3)
    assert cli.json("get", "a")["exit_code"] == 3


def test_a_shutdown_just_before_a_foreground_start_starts_nothing(cli):
    client = intercepted(cli, "launch.start", before="os.killpg(client, signal.SIGTERM)")
    client("run", "touch", "ran", status=143)
    assert not (cli.folder / "ran").exists()


def test_a_foreground_keeper_that_outlives_a_shutdowns_sigterm_revives_no_queue(cli):
    """Its own job had ended just before, so nothing in that job's end tells of the shutdown."""
    script = f"touch began; {UNTIL_FILE[2]}"
    client = intercepted(cli, "lifecycle.finish", before="os.killpg(client, signal.SIGTERM)")
    running = client.start("run", "--gpus", "all", "--", "sh", "-c", script, "go")
    eventually((cli.folder / "began").exists)
    cli("run", "-d", "--name", "next", "touch", "ran")
    (supervisor,) = cli.helpers("yard-supervisor")
    os.kill(supervisor, signal.SIGTERM)
    eventually(lambda: not is_running(supervisor))
    (cli.folder / "go").touch()
    running.communicate()
    assert (cli.helpers("yard-supervisor"), (cli.folder / "ran").exists()) == ([], False)
    cli("wait", "next")


def test_a_job_that_a_shutdown_has_to_kill_is_cut_short_and_not_lost(cli):
    cli("run", "-d", "--name", "a", "sleep", "1d")
    job = cli.json("get", "a")["pid"]
    parents = parents_of(job)
    (state,) = cli.in_state("a/exit")
    for pid in parents:
        before = state.read_bytes()
        os.kill(pid, signal.SIGTERM)
        eventually(lambda before=before: state.read_bytes() != before)
    for pid in (*reversed(parents), job):
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: not is_running(pid))
    assert cli.until("a", "failed")["reason"] == "shutdown"


def test_ctrl_c_just_after_a_detached_job_has_begun_leaves_nothing_running_unbooked(cli):
    # The first read has the job's pid. The second finds nothing, once the job's program runs.
    interrupt = "print(result[1], flush=True) if result else os.kill(client, signal.SIGINT)"
    starter = intercepted(cli, "spawn._read_line", after=interrupt)
    pid = int(starter("run", "-d", "--name", "a", "sleep", "90", status=None).stdout)
    eventually(lambda: cli.states() == {})
    assert not is_running(pid)


def test_a_stop_that_comes_just_after_the_end_spares_the_next_job_of_that_name(cli):
    cli("run", "--name", "a", "true")
    (record,) = cli.in_state("a/status.json")
    record.with_name("stop").touch()
    cli("run", "--name", "a", "sleep", "0.3")


_WITH_MANY_FILES_OPEN = """
import json, os, gpuyard
yard, logs = gpuyard.Yard(), []
container = gpuyard.Container(script="echo once")
while os.open("/dev/null", os.O_RDONLY) < 84:
    pass
while os.open("/dev/null", os.O_RDONLY) < 97:
    job = yard.apply(gpuyard.Workload(name=f"job-{len(logs)}", containers=[container]))
    job.wait(20)
    logs.append(b"".join(job.logs()).decode())
print(json.dumps(logs))
"""


def test_an_inline_script_runs_once_whichever_descriptors_its_starter_has_free(cli):
    assert set(cli.python(_WITH_MANY_FILES_OPEN)) == {"once\n"}


_CHANGES_ITS_SESSION = """
import json, os, gpuyard
yard = gpuyard.Yard()
with yard.reserve(gpuyard.Gpus(count="all")):
    os.nice(1)
    job = yard.run(["true"])
job.wait(20)
print(json.dumps(job.status().state))
"""


def test_a_program_whose_session_has_changed_still_gets_its_queued_job_started(cli):
    assert cli.python(_CHANGES_ITS_SESSION) == "succeeded"


def test_once_a_wait_has_returned_the_ledger_has_the_end_too(cli, yard):
    books = Books()
    slow = intercepted(cli, "lifecycle.JobFiles.save_last", after="__import__('time').sleep(2)")
    slow.hold("a", "--gpus", "8")
    (cli.folder / "a.done").touch()
    job = yard.job("a")
    eventually(lambda: job.status().ended)
    assert job.wait() == 0
    period = books.period()
    assert ([row.name for row in period.ended], period.running) == (["a"], [])


def test_exec_works_as_soon_as_the_command_runs(cli):
    wait = "__import__('subprocess').run(" + repr([*UNTIL_FILE, "go"]) + ")"
    slow = intercepted(cli, "lifecycle.publish", before=wait)
    run = slow.start("run", "--name", "a", "sh", "-c", f"echo up; {UNTIL_FILE[2]}", "go")
    assert run.stdout.readline() == "up\n"
    cli("exec", "a", "touch", "go")
    run.communicate()
    assert run.returncode == 0


def test_a_failure_is_counted_before_the_next_task_can_take_its_place(cli):
    slow = intercepted(cli, "lifecycle.JobFiles.save_last", before="__import__('time').sleep(3)")
    flags = "--array", "0-9%1", "--max-failures", "1"
    slow("run", "-d", "--name", "s", *flags, "sh", "-c", "echo >> runs; exit 1")
    cli("wait", "s", status=1)
    assert (cli.folder / "runs").read_text() == "\n"


def test_a_job_that_is_in_the_queue_is_not_reported_as_failed_for_want_of_a_supervisor(cli):
    cli.hold("all", "--gpus", "all")
    hindered = intercepted(cli, "lifecycle.daemon._fork", before="raise OSError(11, 'no process')")
    said = hindered("run", "-d", "--name", "next", "true").stderr
    assert "next waits for your next gpuyard command: cannot start a supervisor" in said
    cli.finish("all")
    cli("wait", "next")


def test_a_waiter_that_has_waited_long_for_the_ledger_takes_its_turn_once_it_has_it(cli):
    ctx = (books := Books()).ctx
    with ctx.ledger.transaction() as ledger:
        ledger.put(waiter := books.entry(0, "next", 1))
    name = waiter.holder.lifeline
    assert ctx.ledger.lifelines.wake(name)
    os.utime(f"{ctx.ledger.lifelines.path}/{name}", (0, 0))
    assert ctx.ledger.read().queue() == []
    (booking,) = schedule_pass(ctx, ctx.inventory(), own=waiter).bookings
    booking.lifeline.close()
