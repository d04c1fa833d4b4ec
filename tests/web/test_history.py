"""What the ledger remembers of bookings that have ended."""

import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from gpuyard.cluster.agent.usage import UsageReports
from gpuyard.ledger import history
from gpuyard.ledger.entries import Holder, Measured
from gpuyard.ledger.periods import read_period
from gpuyard.model.units import GIB, MIB
from gpuyard.model.usage import GrantUsage
from gpuyard.node import usage_history
from tests.support import nvml
from tests.support.cli import UNTIL_FILE, eventually, is_running, keeper_of
from tests.web.ledgers import DAY, HOUR, Books


def sql(books, statement, *values):
    with closing(sqlite3.connect(books.ctx.folder.ledger_file)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def test_a_wait_counts_from_the_end_of_a_dependency_or_of_an_earlier_attempt(cli, books):
    cli.hold("first", "--gpus", "8")
    cli("run", "-d", "--name", "waiter", "--device", "2,3", "--gpus", "2", "--", "true")
    cli("run", "-d", "--name", "later", "--after", "first", "--retries", "1", "--", "false")
    submitted_at = time.time()
    cli.finish("first")
    cli("wait", "waiter", "later", status=1)
    rows = books.period().ended
    (first,), (waiter,), tries = (
        [x for x in rows if x.name == n] for n in ["first", "waiter", "later"]
    )
    assert (len(first.cards), list(waiter.cards.values())) == (8, ["2", "3"])
    assert waiter.began_at - waiter.wait_seconds < submitted_at < first.ended_at
    eligible_at = [row.began_at - row.wait_seconds + 0.001 for row in tries]
    assert submitted_at < eligible_at[0] < tries[0].ended_at < eligible_at[1] + 0.1
    (hours,) = cli.json("ps", "--hours")
    assert books.period().total().booked_gpu_hours == pytest.approx(hours["gpu_hours"], abs=2e-6)


def test_a_booking_whose_holders_were_all_killed_has_its_row(cli, books):
    run = cli.start("run", "--name", "doomed", "--", *UNTIL_FILE, "never")
    pid = cli.until("doomed", "running")["pid"]
    victims = run.pid, keeper_of(pid), pid
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            os.kill(victim, number)
    eventually(lambda: not any(map(is_running, victims)) and not books.ctx.ledger.read().entries)
    assert [row.name for row in books.period().ended] == ["doomed"]


def test_the_keeper_adds_the_peak_and_the_utilization(driver, visible):
    cli = driver([nvml.card(0)])
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    cli.hold("train")
    listed = nvml.processes((visible(cli.until("train", "running")["pid"]), 20270))
    driver([nvml.card(0, used_mib=20270, utilization=60, compute=listed)])
    eventually(lambda: any(x["peak_memory_bytes"] for x in cli.json("get", "train")["usage"]))
    books = Books(simulate=None)
    eventually(lambda: books.period().total().peak_memory_percent == 25)
    assert 0 < books.period().total().utilization_percent <= 60
    cli.finish("train")
    (usage,) = cli.json("get", "train")["usage"]
    (row,) = books.period().ended
    assert row.peak_memory_bytes == usage["peak_memory_bytes"] >= 20270 * MIB
    assert 100 * row.busy.total / row.gpu_seconds == pytest.approx(
        usage["mean_utilization_percent"]
    )


def test_the_agent_adds_a_pods_figures_after_its_release(books, monkeypatch, tmp_path):
    pod = books.entry(0, "lab/pod", [1], began_at=books.now - HOUR, share_gib=20)
    pod = replace(pod, holder=Holder(lifeline="test-held", pods_folder=str(tmp_path)))
    figures = {"peak_memory_bytes": 5 * GIB, "mean_utilization_percent": 10}
    usage = (GrantUsage(container="main", device_id=books.cards[1].id, **figures),)
    monkeypatch.setattr(usage_history, "with_counters", lambda *_: usage)
    with books.ctx.ledger.transaction() as ledger:
        ledger.put(pod)
    (reports := UsageReports(books.ctx, None)).track([pod])
    books.ctx.ledger.release(pod.id)
    reports.close_all_but(())
    total = books.period().total()
    # A tenth of the card is 40% of a quarter of it.
    assert (total.utilization_percent, total.peak_memory_percent) == (40, 25)


def test_a_running_booking_has_its_use_so_far_and_keeps_it_if_nobody_sees_its_end(books):
    measured = Measured(mean_utilization_percent=10, peak_memory_bytes=20 * GIB)
    with books.ctx.ledger.transaction() as ledger:
        ledger.put(job := books.entry(1, "a", [0], began_at=books.now - DAY, measured=measured))
    (row,) = books.period().running
    later = row.lasting_until(row.began_at + 2 * DAY)
    assert (later.busy.total, later.filled.gpu_seconds) == pytest.approx((0.2 * DAY, 2 * DAY))
    books.ctx.ledger.release(job.id)
    total = books.period().total()
    assert (total.used_gpu_hours, total.peak_memory_percent) == pytest.approx((2.4, 25), abs=0.2)


def test_wild_readings_cannot_make_an_entry_unreadable():
    figures = {"mean_utilization_percent": 4e9, "peak_memory_bytes": 1 << 64}
    measured = Measured.of([GrantUsage(container="main", device_id="a", **figures)])
    assert msgspec.json.decode(msgspec.json.encode(measured), type=Measured) == measured


def test_a_resized_share_counts_each_size_for_its_time(books):
    small = books.entry(1, "share", [0], began_at=books.now - 8 * HOUR, share_gib=10)
    with books.ctx.ledger.transaction() as ledger:
        ledger.put(small)
        ledger.put(replace(small, weight=0.5))
    books.ctx.ledger.release(small.id)
    total = books.period().total()
    assert (total.jobs, total.booked_gpu_hours) == (1, pytest.approx(1, abs=0.01))


def test_a_sweep_loses_its_own_detail_but_no_total_and_nobody_elses_row(books, monkeypatch):
    monkeypatch.setattr(history, "MOST_ROWS", 1000)
    with books.table():
        for day in range(89, 0, -1):
            books.ran(1, f"job-{day}", [0, 1], books.now - day * DAY + 1, HOUR, wait=60)
        for at in range(6000):
            began_at = books.now - DAY + at // 4 * 30
            books.ran(2, f"sweep[{at}]", [at % 4], began_at, 30, wait=at, busy=50, peak_gib=8)
    assert sql(books, "SELECT count(*) FROM history")[0][0] <= 1000
    kept = [row.name for row in books.period(90 * DAY).ended if row.uid == 1]
    assert kept == [f"job-{day}" for day in range(89, 0, -1)]
    sweep, other = books.period().by_user()
    assert (sweep.jobs, sweep.booked_gpu_hours, sweep.used_gpu_hours) == (6000, 50, 25)
    assert (sweep.mean_wait_seconds, sweep.longest_wait_seconds) == (2999.5, 5999)
    assert (other.jobs, other.booked_gpu_hours, other.used_gpu_hours) == (7, 14, None)
    assert all(len(row.cards) == 1 for row in books.period().ended if row.family == "sweep")


@pytest.mark.parametrize("users", [3, 3000])
def test_the_size_is_bounded_whoever_runs_whenever(books, monkeypatch, users):
    monkeypatch.setattr(history, "MOST_ROWS", 1000)
    with books.table():
        for at in range(3000):
            books.ran(at % users, "j", [at % 8], books.now - (3000 - at) * 2400, 360)
    assert sql(books, "SELECT count(*) FROM history")[0][0] <= 1000
    assert books.period(7 * DAY + 1).total().jobs == 252
    assert (books.period(90 * DAY).total().booked_gpu_hours == 300) == (users == 3)


def test_rows_go_after_90_days(books):
    with books.table():
        for days in (92, 89, 1):
            books.ran(1, f"{days} days", [0], books.now - days * DAY + DAY / 2, 1)
        books.ran(1, "now", [0], books.now - 1, 1)
    assert [row.name for row in books.period(99 * DAY).ended] == ["89 days", "1 days", "now"]


def test_damaged_rows_and_a_lost_table_keep_no_booking_from_ending(books, monkeypatch):
    monkeypatch.setattr(history, "MOST_ROWS", 260)
    times = f'"began_at": {books.now - 5!r}, "ended_at": {books.now - 9!r}'
    backwards = f'{{"uid": 1, "name": "x", "gpu_seconds": 1, {times}}}'
    for text in ("{", b"\xff", 7, "[" * 9999, backwards, backwards.replace(": 1,", ": 1e999,")):
        sql(books, "INSERT INTO history (ended_at, ended) VALUES ('soon', ?)", text)
    assert books.period().ended == []
    with books.table():
        for _ in range(250):
            books.ran(1, "good", [0], books.now - 99, 36)
    assert books.period().total().booked_gpu_hours == 2.5
    assert sql(books, "SELECT * FROM history WHERE ended_at = 'soon'") == []
    sql(books, "DROP TABLE history")
    with books.ctx.ledger.transaction() as ledger:
        ledger.put(booking := books.entry(1, "last", [0]))
    assert books.ctx.ledger.release(booking.id).entries == {}


def test_a_row_of_version_2_is_read(books):
    stored = (Path(__file__).parents[1] / "formats/v2/history.json").read_text()
    sql(books, "INSERT INTO history VALUES (1, 'id', 1790007200, ?)", stored)
    total = read_period(books.ctx.folder, 0, books.now).total()
    assert (total.booked_gpu_hours, total.used_gpu_hours, total.mean_wait_seconds) == (0.5, 0.2, 90)
