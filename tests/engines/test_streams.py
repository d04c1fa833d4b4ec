"""Logs, exec and the foreground."""

import asyncio
import fcntl
import re
import shlex
import signal
import struct
import termios
import threading
from datetime import UTC, datetime, timedelta

import pytest

from gpuyard.system.sysfs import read_table
from tests.support.cli import GPUYARD, eventually
from tests.support.engines import IMAGE, Proxy
from tests.support.terminal import Terminal

RUN = "run", "--image", IMAGE


@pytest.fixture
def terminal(engine, cli):
    opened = Terminal(cli.env)
    opened.type("", "prompt> ")
    yield opened
    opened.hang_up()


def resize(terminal, rows, columns):
    fcntl.ioctl(terminal.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def test_tail_since_and_timestamps(cli, engine):
    cli(*RUN, "--name", "w", "sh", "-c", "seq 3; sleep 1; echo late")
    assert cli("logs", "w", "--tail", "2").stdout == "3\nlate\n"
    stamp, _, word = cli("logs", "w", "-t", "-n1").stdout.partition(" ")
    moment = datetime.fromisoformat(stamp)
    assert (word, abs(datetime.now(UTC) - moment) < timedelta(minutes=5)) == ("late\n", True)
    assert cli("logs", "w", "--since", moment - timedelta(seconds=0.5)).stdout == "late\n"
    assert cli("logs", "w", "--since", "1h").stdout == "1\n2\n3\nlate\n"
    assert "--since" in cli("logs", "w", "--since", "soon", status=2).stderr


def test_following_carries_on_over_restarts_with_each_line_once(cli, engine):
    script = "echo >> /n; n=$(wc -l < /n); seq ${n}00 ${n}99; sleep 0.3; [ $n = 3 ]"
    cli(*RUN, "-d", "--name", "w", "--restart", "on-failure", "sh", "-c", script)
    assert cli("logs", "-f", "w").stdout.split() == [str(n) for n in range(100, 400)]


def test_long_lines_and_a_last_one_without_its_end(cli, engine):
    cli(*RUN, "-d", "--name", "w", "sh", "-c", "printf '%050000d\\nend' 0")
    assert cli("logs", "-f", "w").stdout == cli("logs", "w").stdout == "0" * 50000 + "\nend"


@pytest.mark.also_local
def test_async_logs_let_the_loop_run_and_can_be_cancelled(yard, engine):
    job = yard.run(["sh", "-c", "echo one; sleep 600"], image=engine and IMAGE)
    seen = []

    async def follow():
        async for chunk in job.logs_async(follow=True):
            seen.append(chunk)

    async def main():
        task = asyncio.create_task(follow())
        while not seen:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)  # A blocking reader would never let this return.
        task.cancel()

    asyncio.run(main())
    assert seen == [b"one\n"]
    eventually(lambda: not any("logs" in thread.name for thread in threading.enumerate()))


def test_exec_from_python_loses_no_early_output_and_adds_no_header(yard):
    job = yard.run(["sleep", "600"], image=IMAGE, labels={"a": "b"})
    assert {job.exec(["echo", "at once"]).stdout for _ in range(10)} == {b"at once\n"}
    data = bytes(range(256)) * 8192
    result = job.exec(["sh", "-c", "cat; id -u >&2; exit 9"], input=data, user="7")
    assert (result.stdout == data, result.stderr, result.returncode) == (True, b"7\n", 9)
    assert job.inspect()["engine"]["main"]["State"]["Running"] is True
    assert (yard.remove(labels={"a": "b"}, force=True), yard.ps(all=True)) == ([job.name], [])


def test_the_foreground_carries_any_bytes_and_stdin_only_when_asked(cli, engine):
    data = bytes(range(256)) * 64
    assert cli(*RUN, "--rm", "-i", "cat", input=data, text=False).stdout == data
    assert cli(*RUN, "--rm", "cat", input="not asked for").stdout == ""
    assert engine.leftovers() == []


def test_with_stdin_the_later_attempts_are_printed_too(cli, engine):
    flags = "-i", "--restart", "on-failure:1", "sh", "-c", "sleep 0.5; echo try; exit 4"
    assert cli(*RUN, *flags, input="", status=4).stdout == "try\ntry\n"


def test_the_words_follow_the_images_entrypoint(cli, engine):
    image = engine.derive_image("localhost/echo", 'ENTRYPOINT ["echo", "said"]', 'CMD ["default"]')
    assert cli("run", "--image", image).stdout == "said default\n"
    assert cli("run", "--image", image, "--", "--model", "x").stdout == "said --model x\n"
    assert cli("run", "--image", image, "--entrypoint", "echo").stdout == "\n"


def test_signals_reach_the_container_and_a_second_ctrl_c_kills_it(cli, engine):
    script = "trap 'echo usr1' USR1; trap 'echo int' INT; echo up; while :; do sleep 0.1; done"
    process = cli.start(*RUN, "--rm", "sh", "-c", script)
    assert process.stdout.readline() == "up\n"
    for number, word in ((signal.SIGUSR1, "usr1\n"), (signal.SIGINT, "int\n")):
        process.send_signal(number)
        assert process.stdout.readline() == word
    process.send_signal(signal.SIGINT)
    assert (process.wait(), engine.leftovers()) == (137, [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_ending_run_ends_its_container(cli, engine, number):
    process = cli.start(*RUN, "--rm", "sh", "-c", "echo up; sleep 600")
    assert process.stdout.readline() == "up\n"
    process.send_signal(number)
    process.wait()
    eventually(lambda: not engine.leftovers())
    eventually(lambda: cli.json("ps", "--all") == [])


@pytest.mark.parametrize("how", ["run", "exec"])
def test_a_terminal_with_resize(cli, terminal, how):
    words = [*RUN, "-it"]
    if how == "exec":
        cli(*RUN, "-d", "--name", "w", "sleep", "600")
        words = ["exec", "-it", "w", "--"]
    script = 'until [ "$(stty size)" = "$1" ]; do sleep 0.1; done; echo "is:$1"'
    script = f"f() {{ {script}; }}; f '30 100'; f '40 120'; read w; echo got:$w; exit 6"
    resize(terminal, 30, 100)
    terminal.type(shlex.join([GPUYARD, *words, "sh", "-c", script]) + "; echo rc=$?\n", "is:30 100")
    resize(terminal, 40, 120)
    terminal.type("", "is:40 120")
    terminal.type("typed\r", "got:typed")
    terminal.type("", "rc=6")
    terminal.type("stty -a\n", " icanon")


def test_only_the_newest_part_of_a_log_is_kept(cli, engine):
    cli.env["GPUYARD_LOG_SIZE"] = "256Ki"
    cli(*RUN, "-d", "--name", "w", "seq", "100000")
    cli("wait", "w")
    kept = cli("logs", "w").stdout
    assert (kept.endswith("\n100000\n"), len(kept) < 256 << 10) == (True, True)


def test_a_large_log_is_never_held_in_memory(cli, engine):
    cli(*RUN, "-d", "--name", "w", "sh", "-c", "yes $(printf %08000d 0) | head -n 8000")
    cli("wait", "w")
    reader = cli.start("logs", "w")
    for _ in range(7900):
        assert len(reader.stdout.readline()) == 8001
    assert read_table(f"/proc/{reader.pid}/status")["VmHWM"] < 50 << 10


@pytest.mark.only_on("docker26")
def test_no_output_is_lost_between_restarts_when_logs_have_whole_seconds(
    cli, engine, tmp_path_factory
):
    """Podman 4 stamps its logs so. Whole minutes make sure that attempts share a stamp."""

    def without_fractions(answer):
        return re.sub(rb"(T[0-9:]{5}):[0-9.]{12}Z ", rb"\1:00.000000000Z ", answer)

    coarse = Proxy(tmp_path_factory.mktemp("p") / "s", engine.socket, without_fractions)
    cli.env[engine.variable] = coarse.address
    flags = "--rm", "--image", IMAGE, "--restart", "on-failure:3"
    result = cli("run", *flags, "sh", "-c", "echo one; echo two; exit 3", status=3)
    assert result.stdout.split() == ["one", "two"] * 4
    coarse.close()
