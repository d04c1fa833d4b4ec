"""`top`: what it draws at each size, its keys, and what it survives."""

import asyncio
import os
import signal
import termios
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from rich.cells import cell_len

from gpuyard.backends.host.overview import overview
from gpuyard.cli.common import Options
from gpuyard.cli.top.app import Top
from gpuyard.cli.top.board import Board
from gpuyard.cli.top.children import Children
from gpuyard.cli.top.drawing import Pen, apportion
from gpuyard.cli.top.pages import Log
from gpuyard.inputs.settings import load_settings
from gpuyard.model.devices import VendorState
from gpuyard.model.statuses import TaskCounts
from gpuyard.node.context import NodeContext
from gpuyard.system import procfs
from tests.support import nvml
from tests.support.cli import GPUYARD, eventually, is_running
from tests.support.overviews import busy_host, status
from tests.support.terminal import Window

HOSTILE = "[b]'\"\x1b[2J\x9b\x07\n\u202e[/]"
ESCAPED = r"""[b]'"\x1b[2J\x9b\x07\n\u202e[/]"""


def texts(lines):
    return ["".join(span.text for span in line) for line in lines]


def board_of(look, **pen):
    board = Board(Pen(**pen))
    board.take(look)
    return board


def simulated(host):
    return overview(NodeContext(load_settings(simulate=host)))


@asynccontextmanager
async def opened(children=None, size=(80, 24)):
    """Gives `press`, which types keys and returns the screen once that shows the text."""
    app = Top(children or Children(Options()), Pen(), 0.1)
    async with app.run_test(size=size) as pilot:

        async def press(*keys, until):
            await pilot.press(*keys)
            for _ in range(3000):
                if until in (screen := "\n".join(texts(app.canvas.lines))):
                    return screen
                await asyncio.sleep(0.01)
            raise AssertionError(screen)

        yield press


@pytest.mark.parametrize("cards", [8, 16])
def test_80x24_shows_every_card_and_list_without_colour(cards):
    board = board_of(busy_host(cards, more_workloads=95), has_colour=False)
    lines = board.draw(80, 23)
    assert not any(span.style.color for line in lines for span in line)
    screen = texts(lines)
    words = [word.lstrip(">") for line in screen[2:10] for word in line.split()]
    assert set(map(str, range(cards))) <= set(words)
    # 17 used, 3 unused, 22 outside and 37.6 free.
    bar = next(word for word in screen[8].split() if "▞" in word)
    exact = [size / 79.6 * len(bar) for size in (17, 3, 22, 37.6)]
    assert [bar.count(fill) for fill in "▇░▞·"] == pytest.approx(exact, abs=1)
    for part in ("pretrain-7b", "284G  319G", "exclusive", "of 100", "pid 48211", "held by"):
        assert part in "\n".join(screen)
    board.move(99)
    assert any(line.startswith(">job-94") for line in texts(board.draw(80, 23)))


def test_no_size_overflows_and_no_host_loses_its_cursor():
    looks = [busy_host(16, more_workloads=20), *map(simulated, ["mi300x-cpx", "mixed"])]
    for board in map(board_of, looks):
        for width in (1, 20, 40, 60, 79, 80, 132, 300):
            for height in (1, 5, 12, 23, 70):
                screen = texts(board.draw(width, height))
                if width >= 40 and height >= 12:
                    assert len(screen) <= height and max(map(cell_len, screen)) <= width
                    assert not board.chosen or any(x.startswith(">pretrain") for x in screen)


def test_80x24_shows_arrays_kept_cards_idleness_and_times():
    look, now = busy_host(), datetime.now(UTC)
    train, *others, task = look.workloads
    soon = now + timedelta(minutes=90, seconds=30)
    tasks = TaskCounts(queued=150, running=1, succeeded=47, failed=2)
    array = status("sweep", "chen", tasks=tasks, ends_at=soon, queue_position=2, starts_at=soon)
    kept = {"starts_at": soon, "start_is_firm": True, "kept_devices": ("GPU-0", "GPU-7")}
    idle = {"idle_since": now - timedelta(minutes=41), "ends_at": soon, "end_is_firm": True}
    look = replace(
        look,
        workloads=(
            replace(train, **idle),
            replace(others[0], preemptible=True),
            replace(task, name="sweep[49]", array="sweep"),
        ),
        arrays=(array,),
        queue=(replace(look.queue[0], **kept), array),
    )
    board = board_of(look)
    rows = [" ".join(line.lstrip(">").split()) for line in texts(board.draw(80, 23))]
    for start, part in (
        ("7 H100", "kept for finetune"),
        ("pretrain-7b", "1h30m 41m"),
        ("chat-server", "preemptible"),
        ("sweep chen", "~1h30m 49/200 done, 2 failed, 1 running"),
        ("1 finetune", "1h31m firm"),
        ("2 sweep", "1h30m guess"),
    ):
        assert any(row.startswith(start) and part in row for row in rows), (part, rows)
    assert sum("kept" in row for row in rows) == 1
    # The array is in two lists, and the cursor stays in the one that it is in.
    for _ in range(2):
        board.next_listing()
        before = board.chosen
        board.take(look)
        assert board.chosen == before
    board.move(99)
    board.take(look)
    assert (board.chosen.status, board.chosen.device_ids) == (array, ())


def test_a_long_name_keeps_its_end():
    task = status("a-very-long-name-of-a-sweep[17]", "ann", namespace="research")
    screen = "".join(texts(board_of(replace(busy_host(), workloads=(task,))).draw(60, 23)))
    assert ">rese" in screen and "sweep[17] " in screen and "very-long" not in screen


def test_a_lease_can_be_stopped(cli, yard, monkeypatch):
    monkeypatch.setenv("GPUYARD_SIMULATE", "dgx-h100")
    lease = yard.reserve(name="nb")

    async def use():
        async with opened(size=(120, 24)) as press:
            await press(until=f"lease of pid {os.getpid()}")
            await press("s", "y", until="Stopped nb.")

    asyncio.run(use())
    assert lease.released


def test_partitions_fold_into_their_cards_only_when_they_must():
    board = board_of(simulated("mi300x-cpx"))
    assert "cpx" not in "".join(texts(board.draw(80, 23)))
    assert "".join(texts(board.draw_cards(80))).count(" cpx") == 64
    assert "3g.40gb" in "".join(texts(board_of(simulated("a100-mig")).draw(80, 23)))
    assert " amd:1 " in "".join(texts(board_of(simulated("mixed")).draw(80, 23)))


@given(st.lists(st.integers(0, 1 << 40), min_size=4, max_size=4), st.integers(4, 64))
def test_a_bar_fills_its_width_and_hides_no_part(sizes, width):
    cells = apportion(sizes, width)
    assert sum(cells) == width
    for size, count in zip(sizes, cells, strict=True) if any(sizes) else ():
        assert count if size > sum(sizes) / 1000 else size or not count


def test_other_peoples_text_stays_plain():
    look = busy_host()
    card = replace(look.devices[0].card, name=HOSTILE, health="unhealthy", health_reason=HOSTILE)
    broken = VendorState(vendor="amd", state="broken", reason=HOSTILE)
    look = replace(
        look,
        inventory=replace(look.inventory, devices=(card,), vendors=(broken,)),
        devices=(replace(look.devices[0], device=card, card=card, outside_programs=(HOSTILE,)),),
        workloads=(status(HOSTILE, HOSTILE, message=HOSTILE),),
        queue=(status(HOSTILE, "日本", state="queued", message=HOSTILE),),
    )
    screen = "".join(texts(board_of(look, only_ascii=True).draw(400, 40)))
    assert screen.isascii() and screen.isprintable()
    assert screen.count(ESCAPED) == 10


def test_a_log_is_plain_and_keeps_a_progress_bars_last_state():
    log = Log()
    data = "\x1b[31m[b]é\x1b[0m\r\n10%\r90%\n\x1b]0;title\x07\n".encode() + b"\xffrest"
    for byte in data:
        log.add(bytes([byte]))
    assert texts(log.draw(Pen(), 80)) == ["[b]é", "90%", r"\x1b]0;title\x07", "\ufffdrest"]


def test_the_tables_of_other_commands_stay_plain_too(driver, sysfs, tmp_path):
    sysfs.process(4194000, "[b]\x1b[2J", 0, open_file="/dev/nvidia0")
    name = HOSTILE.replace("\n", "")
    cli = driver([nvml.card(0, name=name, compute=nvml.processes((4194000, 100)))])
    share = "--gpu-memory", "1Gi"
    cli("run", "-d", "--name", "a", "-l", f"k={HOSTILE}", *share, "sh", "-c", "sleep 99", HOSTILE)
    cli.hold("b")
    for words in (["devices"], ["ps"], ["get", "a"], ["get", "b"], ["top"]):
        shown = cli(*words, env=cli.env | {"COLUMNS": "200"}).stdout
        assert shown.replace("\n", "").isprintable() and r"\x1b[2J" in shown and "[b]" in shown


def test_keys_read_logs_resize_and_stop(cli, monkeypatch):
    monkeypatch.setenv("GPUYARD_SIMULATE", "dgx-h100")
    script = "echo '[b]hello'; sleep 600"
    cli("run", "-d", "--name", "a", "--gpu-memory", "8Gi", "sh", "-c", script, "\udcff")
    cli.hold("b", "--gpus", "8")

    async def use():
        async with opened() as press:
            assert "device 0: " in await press(until="1 running, 1 queued")
            await press("l", until="[b]hello")
            await press("q", "r", "9", "enter", "enter", until="Write 9Gi or 9Mi.")
            await press("r", *"9Gi", "enter", *"30", "enter", until="Resized a.")
            await press("enter", until="9 GiB, 30%")
            await press("q", "tab", "r", until="b has not started")
            await press("s", "n", "/", *"zz", "enter", until="Nothing has 'zz'")
            await press("escape", "s", until="Stop a? [y/N]")
            assert cli.states() == {"a": "running", "b": "queued"}
            await press("y", until="1 running, 0 queued")

    asyncio.run(use())
    cli.until("b", "running")  # While it starts, `top` counts it as running already.
    assert cli.states("--all") == {"a": "stopped", "b": "running"}


def test_what_is_not_the_callers_is_refused_with_the_reason():
    me = procfs.user_name(os.geteuid())
    others = status("a", "ann"), status("a", me), status("p", me, backend="kubernetes")

    class Showing(Children):
        async def look(self):
            return replace(busy_host(), workloads=others)

    async def use():
        async with opened(Showing(Options())) as press:
            await press(until="3 running")
            await press("s", until="a belongs to ann. Only its owner")
            await press("down", "l", until="a has no record")
            await press("down", "r", until="only kubectl reaches")
            await press("down", "s", until="gpuyard did not start that program")

    asyncio.run(use())


def test_keys_work_while_the_driver_hangs_and_it_recovers_from_a_crash(
    driver, monkeypatch, tmp_path
):
    for name, value in driver([nvml.card(0)]).env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GPUYARD_DRIVER_TIMEOUT_SECONDS", "600")
    monkeypatch.setattr("gpuyard.cli.top.app._SLOW_LOOK_SECONDS", 0.2)
    hang = tmp_path / "nvml.txt.hang"

    async def use():
        async with opened() as press:
            await press(until="30C")
            hang.touch()
            driver([nvml.card(0, celsius="!hang")])
            assert "30C" in await press(until="Not up to date: no answer")
            await press("?", until="follow its log")
            driver([nvml.card(0, celsius="!kill")])
            hang.unlink()
            await press("q", until="nvidia is broken: nvmlDeviceGetTemperature crashed")
            driver([nvml.card(0, celsius=41, ecc=2)])
            await press(until="GPU 0 is unhealthy: 2 uncorrected ECC errors")

    asyncio.run(use())


def test_the_driver_stays_started_until_a_card_needs_a_reset(driver):
    script = """
import ctypes, gpuyard, pathlib
from gpuyard.hardware.nvidia.session import Session
session, state, counts = Session(), pathlib.Path("nvml.txt"), []
for before, after in ("00", "00", "02", "22", "20"):
    state.write_text(state.read_text().replace(f"ecc {before}", f"ecc {after}"))
    session.after(gpuyard.detect())
    library = ctypes.CDLL("libnvidia-ml.so.1")
    counts.append(ctypes.c_int.in_dll(library, "standin_open_sessions").value)
print(counts)
"""
    assert driver([nvml.card(0)]).python(script) == [1, 1, 0, 0, 1]


@pytest.mark.parametrize("end", ["q", signal.SIGTERM])
def test_on_a_terminal_that_is_not_utf8(cli, end):
    cli.hold("job")
    env = cli.env | {"LC_ALL": "C", "NO_COLOR": "1", "COLUMNS": "80", "LINES": "24"}
    with Window([GPUYARD, "top", "--interval", "0.1"], env) as window:
        window.type(b"", expect=b"79.6G")
        (feed,) = procfs.descendants([window.process.pid], procfs.all_processes())
        window.resize(160, 40)
        window.type(b"", expect=b"OUTSIDE")
        os.write(window.fd, b"\xe9\xe9")
        while b"follow its log" not in window.output:  # A key that arrives with those is lost.
            os.write(window.fd, b"?")
            assert window.process.poll() is None
            window.read(0.1)
        window.type(b"q", expect=b"? help")
        window.type(b"\x0c", expect=b"WORKLOAD")  # Ctrl-L
        if end != "q":
            window.process.send_signal(end)
        window.type(b"syq" * (end == "q"), expect=b"\x1b[?1049l")
        assert window.process.wait() == (0 if end == "q" else 128 + end)
        assert termios.tcgetattr(window.fd)[3] & termios.ECHO
        assert window.output.isascii() and b"Traceback" not in window.output
        eventually(lambda: not is_running(feed.pid))
    cli.until("job", "stopped" if end == "q" else "running")


def test_into_a_pipe_it_prints_one_look(bare_cli, sysfs):
    bare_cli.env["GPUYARD_SYSROOT"] = str(sysfs.root)
    shown = bare_cli("--simulate", "mixed", "top").stdout
    assert "simulated host" in shown and "L40S" in shown and "\x1b" not in shown
    assert "nan" in bare_cli("top", "--interval", "nan", status=2).stderr
