"""The page's refresh beside `ps`, its calls to the driver, and what the history costs.

The queue and the history are written straight into a ledger, under other users' names. `ps` then
reads no record, which is the least that it can cost.
"""

import argparse
import ctypes
import os
import resource
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.metrics import cpu_ms
from gpuyard.ledger.history import KEPT_DAYS, MOST_ROWS, History
from tests.support import nvml
from tests.support.cli import Cli
from tests.support.sysfs import Sysfs
from tests.web.clusters import busy_cluster
from tests.web.ledgers import DAY, HOUR, Books
from tests.web.server import Server

ROUNDS, USERS, ENDS, WATCH_SECONDS = 5, 10, 300, 14
_IN_CLOSE_NOWRITE, _IN_OPEN = 0x10, 0x20


def count_rows(books: Books) -> int:
    with books.table() as table:
        return len(table.history.stored(0))


def fill_history(books: Books, tasks: int) -> None:
    began_at = time.process_time()
    with books.table():
        for at in range(KEPT_DAYS * 32):
            start = books.now - KEPT_DAYS * DAY + at // 8 * 6 * HOUR
            use = {"wait": 600, "busy": 70, "peak_gib": 30}
            books.ran(61000 + at % USERS, f"job-{at}", [at % 8], start, 5 * HOUR, **use)
        books.sweep(62000, tasks, books.now - 2 * DAY, 8 * DAY / tasks)
    each_us = (time.process_time() - began_at) / tasks * 1e6
    (sweep,) = (each for each in books.period().by_user() if each.user == "uid 62000")
    assert (sweep.jobs, round(sweep.booked_gpu_hours, 1)) == (tasks, 192), sweep
    # A full table is the most that a refresh has to read.
    more = max(MOST_ROWS - 500 - count_rows(books), 0)
    with books.table():
        books.sweep(62001, more, books.now - HOUR, 1)
    size_mb = os.path.getsize(books.ctx.folder.ledger_file) / 1e6
    print(
        f"{KEPT_DAYS} days and a sweep of {tasks:,} tasks: {count_rows(books):,} rows, "
        f"{size_mb:.1f} MB, exact totals, {each_us:.0f} us a row with the merging"
    )


def report_end(books: Books) -> None:
    def end_ms() -> float:
        with books.ctx.ledger.transaction() as ledger:
            ledger.put(booking := books.entry(1, "task", [0]))
        began_at = time.process_time()
        books.ctx.ledger.release(booking.id)
        return (time.process_time() - began_at) * 1000

    def without_ms() -> float:
        with patch.object(History, "add", lambda *_: None):
            return end_ms()

    pairs = [(end_ms(), without_ms()) for _ in range(ENDS)]
    with_row, without = map(median, zip(*pairs, strict=True))
    print(f"Ending a booking: {with_row:.2f} ms, and {without:.2f} ms without its row")


def fill_queue(books: Books, queued: int) -> None:
    with books.table() as table:
        for at in range(8):
            table.put(books.entry(61000 + at, f"running-{at}", [at]))
        for at in range(queued):
            table.put(
                books.entry(61000 + at % USERS, f"waiting-{at}", 1 + at % 2, wait=queued - at)
            )


def report_refresh(cli: Cli, title: str, *flags: str, path: str = "/dashboard.json") -> None:
    def ps_ms() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        cli("ps", "--format", "json", *flags)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000

    server, pairs, stale_at = Server(cli, *flags), [], 0.0
    for _ in range(ROUNDS):
        listing_ms = ps_ms()
        time.sleep(max(stale_at - time.monotonic(), 0))
        before_ms = cpu_ms(server.process.pid)
        status, body, headers = server.get(path)
        assert status == 200
        pairs.append((cpu_ms(server.process.pid) - before_ms, listing_ms))
        stale_at = time.monotonic() + float(headers["Next-Look-Seconds"]) + 0.05
    packed = server.get(path, **{"Accept-Encoding": "gzip"})[1]
    server.stop()
    ours, theirs = map(median, zip(*pairs, strict=True))
    print(
        f"{title}, a refresh: {ours:.0f} ms, {ours / theirs:.2f}x ps as JSON (target 2x), and "
        f"{pairs[0][0]:.0f} ms the first time; {len(body) / 1000:.0f} kB (target 200), "
        f"{len(packed) / 1000:.0f} kB gzipped"
    )


def report_cluster(folder: Path, nodes: int) -> None:
    """The lists are files behind a plain web server, whose time is not counted."""
    folder.mkdir()
    cli = Cli(folder, dict(os.environ))
    try:
        busy_cluster(nodes, waiters=10 * nodes, days=KEPT_DAYS).serve(cli)
        title = f"With {8 * nodes:,} cards and {10 * nodes:,} pending pods"
        report_refresh(cli, title, "--on", "kubernetes", path="/nodes/gpu-0/dashboard.json")
    finally:
        cli.clean_up()


def report_driver_calls(folder: Path) -> None:
    """Count the starts of the stand-in NVML, which opens its file at each."""
    nvml.write_state(state := folder / "nvml.txt", [nvml.card(at) for at in range(8)])
    env = os.environ | {
        "GPUYARD_SYSROOT": str(Sysfs(folder / "root").root),
        "LD_LIBRARY_PATH": str(nvml.build(folder)),
        "NVML_STANDIN": str(state),
    }
    libc = ctypes.CDLL(None)

    def looks(pages: int) -> int:
        def watch(page: int) -> None:
            time.sleep(page / 10)
            while time.monotonic() < until:
                time.sleep(float(server.get()[2]["Next-Look-Seconds"]) + 0.05)

        server, fd = Server(Cli(folder, env)), libc.inotify_init()
        # Equal events in a row would be reported as one.
        libc.inotify_add_watch(fd, bytes(state), _IN_OPEN | _IN_CLOSE_NOWRITE)
        until = time.monotonic() + WATCH_SECONDS
        with ThreadPoolExecutor(pages) as pool:
            list(pool.map(watch, range(pages)))
        server.stop()
        with open(fd, "rb", buffering=0) as events:
            masks = [event[1] for event in struct.iter_unpack("iIII", events.read(1 << 20))]
        return masks.count(_IN_OPEN)

    print(f"Starts of NVML in {WATCH_SECONDS} s: {looks(1)} for one page, {looks(20)} for twenty")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--queued", type=int, default=10_000)
    parser.add_argument("--nodes", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"GPUYARD_HOME": f"{name}/state", "GPUYARD_CONFIG": os.devnull}
        books, cli = Books(), Cli(Path(name), os.environ | {"GPUYARD_SIMULATE": "dgx-h100"})
        try:
            fill_history(books, options.tasks)
            fill_queue(books, options.queued)
            report_refresh(cli, f"With {options.queued:,} queued")
            report_cluster(Path(name, "cluster"), options.nodes)
            report_end(Books("mi300x"))
            report_driver_calls(Path(name))
        finally:
            cli.clean_up()


if __name__ == "__main__":
    main()
