"""In the foreground, `run` behaves as the bare command would."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import nvml
from tests.support.cli import (
    GPUYARD,
    UNTIL_FILE,
    eventually,
    is_running,
    keeper_of,
    parent_of,
    process_state,
    read_when_written,
)
from tests.support.terminal import Terminal

# Prints each signal that it gets, and ends at SIGTERM.
SIGNAL_PRINTER = """
import signal
wanted = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGWINCH, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print(number.name, flush=True)
"""


def start_with_pid(cli, script="exec sleep 600", *flags):
    process = cli.start("run", "--name", "job", *flags, "--", "sh", "-c", f"echo $$; {script}")
    return process, int(process.stdout.readline())


def test_stdin_stdout_stderr_and_exit_status(driver):
    result = driver([nvml.card(0)])(
        "run", "--", "sh", "-c", "cat; echo e >&2; exit 7", input="i", status=7
    )
    assert (result.stdout, result.stderr) == ("i", "e\n")


@pytest.mark.parametrize("detach", [False, True])
def test_arguments_and_environment_arrive_untouched(cli, tmp_path, detach):
    words = ["$(touch hacked)", "a b", "", "--gpus", "caf\udce9", "'\""]
    cli.env |= {"LANG": "C", "ODD": "\udcff=x"}
    for name in ("LC_ALL", "LC_CTYPE"):
        cli.env.pop(name, None)
    (tmp_path / "sub dir").mkdir()
    script = 'printf "%s|" "$@" "$ODD" "$SET" "${LC_CTYPE-unset}" "${PWD##*/}" > ../out'
    flags = ["-e", "SET=a=b", "-w", "sub dir", "--name", "job", *(["-d"] if detach else ["-it"])]
    cli("run", *flags, "sh", "-c", script, "sh", *words)
    cli("wait", "job")
    expected = "|".join([*words, "\udcff=x", "a=b", "unset", "sub dir", ""])
    assert (tmp_path / "out").read_bytes() == os.fsencode(expected)
    assert len(cli.json("get", "job")["command"]) == 4 + len(words)


def test_inherited_descriptors_umask_and_ignored_signals_are_the_bare_commands(cli, tmp_path):
    (tmp_path / "in").write_text("from fd 3\n")
    probe = "sh -c 'cat <&3; umask' 3<in; {0} grep -E '^Sig(Ign|Blk)' /proc/self/status"

    def output(prefix):
        script = f"umask 027; trap '' HUP; {prefix} " + probe.format(prefix)
        return subprocess.check_output(["sh", "-c", script], env=cli.env, text=True)

    assert output(f"{GPUYARD} run --") == output("")


def test_a_closed_pipe_ends_it_with_sigpipe(cli):
    process = cli.start("run", "--", "yes")
    process.stdout.close()
    assert process.wait() == -signal.SIGPIPE


def test_commands_that_cannot_run_give_the_shells_statuses(cli, tmp_path):
    (tmp_path / "plain").write_text("echo ran as a script")
    assert "command not found" in cli("run", "--", "no-such-program", status=127).stderr
    assert "separate words" in cli("run", "--", "echo hello", status=127).stderr
    cli("run", "--", "./plain", status=126)
    assert cli.json("ps", "--all") == []
    (tmp_path / "plain").chmod(0o755)
    assert cli("run", "--", "./plain").stdout == "ran as a script\n"
    (tmp_path / "plain").write_text("#!/no/such/interpreter\n")
    assert "needs '/no/such/interpreter'" in cli("run", "--", "./plain", status=127).stderr
    cli("run", "-d", "--", "./plain", status=127)
    assert cli.json("ps") == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_it_dies_by_the_signal_that_killed_the_command(cli, number):
    process, _ = start_with_pid(cli)
    process.send_signal(number)
    assert process.wait() == -number
    assert cli.json("get", "job")["exit_code"] == 128 + number


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to run", "to its group"])
def test_each_signal_arrives_exactly_once(cli, send):
    process = cli.start("run", "--", sys.executable, "-c", SIGNAL_PRINTER)
    assert process.stdout.readline() == "ready\n"
    cli.json("ps")  # By now the keeper has settled in.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGWINCH, signal.SIGINT):
        send(process.pid, number)
        assert process.stdout.readline() == f"{number.name}\n"
    cli.json("ps")
    process.terminate()
    assert (process.stdout.read(), process.wait()) == ("", 0)


@pytest.fixture
def terminal(cli):
    opened = Terminal(cli.env)
    opened.type("", "prompt> ")
    yield opened
    opened.hang_up()


def test_terminal_ctrl_z_fg_and_ctrl_c(cli, terminal):
    script = "import os; print('tty', os.isatty(0), os.isatty(1))\nwhile 1: print(input().upper())"
    command = shlex.join([GPUYARD, "run", "--name", "job", "--", sys.executable, "-c", script])
    terminal.type(f"{command}\n", "tty True True")
    terminal.type("one\n", "ONE")
    terminal.type("\x1a", "Stopped")
    assert process_state(cli.json("get", "job")["pid"]) == "T"
    terminal.type("bg; wait %1; echo status=$?\n", "status=149")  # Reading the terminal stops it.
    terminal.type("fg\ntwo\n", "TWO")
    # Python misses a signal that comes just before it blocks in input().
    eventually(lambda: process_state(cli.json("get", "job")["pid"]) == "S")
    terminal.type("\x03", "KeyboardInterrupt")
    terminal.type("echo status=$?\n", "status=130")
    assert cli.json("ps") == []


def test_ctrl_c_reaches_a_command_that_made_its_own_group(cli, terminal):
    terminal.type(f"{GPUYARD} run -- timeout 600 sh -c 'echo $((6*7))x; exec sleep 600'\n", "42x")
    terminal.type("\x03", "prompt> ")
    assert cli.json("ps") == []


def test_a_detached_job_outlives_the_login_and_a_foreground_one_does_not(cli, terminal):
    for name in ("running", "waiting"):
        command = shlex.join([GPUYARD, "run", "-d", "--gpus=5", "--name", name, "--", *UNTIL_FILE])
        terminal.type(f"{command} {name}.done\n", "prompt> ")
    terminal.type(f"{GPUYARD} run --name front -- sleep 600\n", "simulated")
    cli.until("front", "running")
    terminal.hang_up()
    assert cli.until("front", "failed")["exit_code"] == 128 + signal.SIGHUP
    assert cli.states() == {"running": "running", "waiting": "queued"}
    cli.finish("running")
    cli.finish("waiting")


def test_it_waits_its_turn_and_says_why(cli):
    cli.hold("all", "--gpus", "all")
    assert "in use by all" in cli("run", "--no-wait", "--", "true", status=75).stderr
    process = cli.start("run", "--name", "next", "--", "echo", "ran")
    assert "in use by all" in cli.until("next", "queued")["message"]
    cli.finish("all")
    stdout, stderr = process.communicate()
    assert (stdout, process.returncode) == ("ran\n", 0)
    assert "next waits for 1 device" in stderr
    assert set(cli.states("--all")) == {"all", "next"}


@pytest.mark.parametrize("how", ["ctrl-c", "kill", "stop"])
def test_giving_up_while_waiting_leaves_the_queue(cli, tmp_path, how):
    cli.hold("all", "--gpus", "all")
    process = cli.start("run", "--name", "next", "--", "touch", "ran")
    cli.until("next", "queued")
    if how == "stop":
        cli("stop", "next")
    else:
        process.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    assert process.wait() < 0
    assert "Traceback" not in process.stderr.read()
    cli.finish("all")
    assert cli.states("--all") == {"all": "succeeded", "next": "stopped"}
    assert not (tmp_path / "ran").exists()


def test_a_suspended_waiter_blocks_nobody_and_keeps_its_place(cli):
    cli.hold("all", "--gpus", "all")
    first = cli.start("run", "--name", "first", "--gpus", "all", "--", "true")
    first.stderr.readline(), first.stderr.readline()
    cli.until("first", "queued")
    cli.suspend(first.pid)
    second = cli.start("run", "--name", "second", "--gpus", "all", "--", "true")
    cli.until("second", "queued")
    cli.finish("all")
    assert second.wait() == 0
    first.send_signal(signal.SIGCONT)
    assert first.wait() == 0


def test_killing_run_kills_the_command_and_frees_its_devices(cli, tmp_path):
    process, pid = start_with_pid(cli, "setsid sleep 600 & echo $! > worker; wait")
    worker = int(read_when_written(tmp_path / "worker"))
    process.kill()
    assert "was killed" in cli.until("job", "failed")["message"]
    assert not is_running(pid)
    assert not is_running(worker)


def test_killing_the_keeper_harms_nothing(cli):
    process, pid = start_with_pid(cli, "trap 'exit 9' USR1; while :; do sleep 0.05; done")
    os.kill(keeper_of(pid), signal.SIGKILL)
    eventually(lambda: parent_of(pid) == process.pid)
    assert cli.until("job", "running")["pid"] == pid
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == 9
    assert cli.json("get", "job")["exit_code"] == 9


def test_pinning_to_the_cpus_of_the_devices_numa_node(driver, sysfs):
    cpu = max(os.sched_getaffinity(0))
    sysfs.write("sys/devices/system/node/node1", cpulist=cpu)
    sysfs.write("sys/devices/system/node/node0", cpulist=1000)
    cli = driver([nvml.card(0, numa=0), nvml.card(1, numa=1)])
    probe = "--pin-cpus", "--", "grep", "Cpus_allowed_list", "/proc/self/status"
    assert cli("run", "--device", "1", *probe).stdout.split()[1] == str(cpu)
    assert "none of the CPUs" in cli("run", "--device", "0", *probe, status=125).stderr


def test_binding_memory_to_the_devices_numa_node(driver, sysfs):
    cli = driver([nvml.card(0, numa=0), nvml.card(1, numa=63)])
    probe = "--", "head", "-1", "/proc/self/numa_maps"
    assert " bind:0 " in cli("run", "--device", "0", "--bind-memory", *probe).stdout
    assert " default " in cli("run", "--device", "0", *probe).stdout
    refused = cli("run", "--device", "1", "--bind-memory", *probe, status=125)
    assert "Run without --bind-memory" in refused.stderr


def test_a_stop_that_is_over_when_run_hears_of_it_does_not_stop_run(cli):
    # In a session of its own the group would be an orphan, which SIGTSTP does not stop.
    group = {"start_new_session": False, "process_group": 0}
    process = cli.start("run", "--", "sh", "-c", "echo $$; exec cat", **group)
    pid = int(process.stdout.readline())
    eventually(lambda: os.readlink(f"/proc/{process.pid}/fd/0") == os.devnull)
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: process_state(process.pid) == "T")
    os.kill(pid, signal.SIGTSTP)
    eventually(
        lambda: not re.search(r"ShdPnd:\s0+\n", Path(f"/proc/{process.pid}/status").read_text())
    )
    os.kill(pid, signal.SIGCONT)
    assert process.communicate("still here", timeout=30)[0] == "still here"
    assert process.returncode == 0
