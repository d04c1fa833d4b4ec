"""`gpuyard report`."""

import csv
import io
from datetime import datetime

import pytest

from gpuyard.ledger import history
from tests.web.ledgers import DAY, HOUR

NOON = datetime.fromisoformat("2020-01-01T12:00+05:30").timestamp()


def rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_each_format_has_the_periods_figures(books, cli):
    with books.table() as table:
        books.ran(61001, "before", [0], books.now - 9 * DAY, HOUR)
        books.ran(61001, "pair", [0, 1], books.now - DAY, 3 * HOUR, wait=600, busy=50, peak_gib=20)
        books.ran(61001, "blind", [2], books.now - DAY, 2 * HOUR, wait=0)
        table.put(books.entry(61002, "runs", [3], began_at=books.now - HOUR, share_gib=8))
    first, second = cli.json("report")["users"]
    assert first == {
        "user": "uid 61001",
        "jobs": 2,
        "booked_gpu_hours": 8,
        "measured_gpu_hours": 6,
        "used_gpu_hours": 3,
        "utilization_percent": 50,
        "peak_memory_percent": 25.1,
        "total_wait_seconds": 600,
        "mean_wait_seconds": 300,
        "longest_wait_seconds": 600,
    }
    assert (second["booked_gpu_hours"], second["used_gpu_hours"]) == (
        pytest.approx(0.1, abs=0.01),
        None,
    )
    assert rows(cli("report", "--format", "csv"))[0] == {
        k: str(v).removesuffix(".0") for k, v in first.items()
    }
    table = [" ".join(line.split()) for line in cli("report").stdout.splitlines()]
    assert table[1] == "uid 61001 2 8.00 3.00 50% 25% 5m00s 10m00s"
    jobs = {job["name"]: job for job in cli.json("report", "--jobs")["jobs"]}
    assert (jobs["pair"]["cards"], jobs["pair"]["peak_memory_bytes"]) == (["0", "1"], 40 << 30)
    assert (list(jobs), jobs["runs"]["ended_at"]) == (["pair", "blind", "runs"], None)
    assert "running" in cli("report", "--jobs").stdout
    assert cli.json("report", "--user", "61001")["users"] == [first]
    misspelt = cli("report", "--user", "uid 6102", "--format", "csv")
    assert (rows(misspelt), "Did you mean" in misspelt.stderr) == ([], True)


def test_dates_are_local_and_a_job_is_divided_between_its_days(books, cli):
    cli.env["TZ"] = "IST-5:30"
    with books.table():
        books.ran(1, "overnight", [0], NOON, 20 * HOUR)
    for day, figures in (("2020-01-01", (1, 12)), ("2020-01-02", (0, 8))):
        total = cli.json("report", "--since", day, "--until", day)["total"]
        assert (total["jobs"], total["booked_gpu_hours"]) == figures
    result = cli("report", "--since", "2020-01-03 09:30")
    assert result.stdout.startswith("Nothing ran from 2020-01-03 09:30 to ")
    assert "kept for 90 days" in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--since", "7"], "--since: '7' is not a time"),
        (["--until", "2026-13-01"], "--until: '2026-13-01' is not a time"),
        (["--since", "1d", "--until", "2d"], "not before --until"),
    ],
)
def test_a_bad_period_is_refused(cli, flags, words):
    assert words in cli("report", *flags, status=2).stderr


def test_no_name_becomes_a_formula_or_another_row(books, cli):
    names = {
        "=1+1": "'=1+1",
        " +cmd|' /C calc'!A0": "' +cmd|' /C calc'!A0",
        "-2": "'-2",
        "@SUM(A1)": "'@SUM(A1)",
        'a;=1,"=2': "a;'=1,'\"=2",
        "\t=1\r\n=2": "\\t=1\\r\\n=2",
        "plain-name": "plain-name",
    }
    with books.table():
        for at, name in enumerate(names):
            books.ran(1, name, [0], books.now - HOUR + at, 1)
    assert [x["name"] for x in rows(cli("report", "--jobs", "--format", "csv"))] == [
        *names.values()
    ]


def test_replay_takes_the_trace_and_repeats_what_happened(books, cli, monkeypatch):
    monkeypatch.setattr(history, "MOST_ROWS", 400)
    began_at, cards = books.now - DAY, list(range(8))
    with books.table():
        books.ran(61001, "total", cards, began_at, 1000, time_limit_seconds=HOUR)
        books.ran(61002, "total", cards, began_at + 1000, 123.456, wait=900, priority=-3)
        books.ran(0, '=a,"b"', [0], began_at + 2000, 50, share_gib=8, preemptible=True)
        books.sweep(61001, 304, began_at + 3000, 10)
    result = cli("report", "--format", "trace")
    assert "1 of the jobs had shares" in result.stderr
    assert "were merged" in result.stderr
    (cli.folder / "jobs.csv").write_text(result.stdout)
    trace = rows(result)
    assert [list(row.values())[1:] for row in trace[:3]] == [
        ["61001", "0", "1000", "8", "3600", "0", "false", ""],
        ["61002", "100", "123.456", "8", "", "-3", "false", ""],
        ["root", "2000", "50", "1", "", "0", "true", "0|root"],
    ]
    assert [row["duration_s"] for row in trace[3:]] == ["10"] * 304
    replayed = cli.json("replay", "--jobs", "jobs.csv")["jobs"]
    assert [list(job["runs"][0].values())[:2] for job in replayed[:2]] == [
        [0, 1000],
        [1000, pytest.approx(1123.456)],
    ]
    assert sum(bool(job["runs"]) for job in replayed) == 307
