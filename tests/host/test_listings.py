"""What `ps`, `get` and `devices` show of the queue, of arrays and of leases."""

import os
import time
from datetime import UTC, datetime, timedelta

import pytest
from rich.cells import cell_len

import gpuyard
from gpuyard import Gpus, TaskCounts
from gpuyard.cli import times
from gpuyard.cli.workload_details import status_rows
from gpuyard.cli.workload_tables import print_statuses
from tests.support.cli import GPUYARD, eventually
from tests.support.overviews import busy_host, status
from tests.support.terminal import Window

FOREVER = ["sleep", "600"]


def rows_of(text):
    """By its first word, each line with single spaces."""
    return {words[0]: " ".join(words[1:]) for words in map(str.split, text.splitlines()) if words}


def later(**span):
    return datetime.now(UTC) + timedelta(**span)


@pytest.mark.parametrize(
    ("seconds", "guess", "bound"),
    [
        (1.5, "in about 5s", "within 2s"),
        (599, "in about 10m", "within 10m"),
        (2221, "in about 35m", "within 38m"),
        (5000, "in about 1h30m", "within 1h24m"),
        (7 * 86400 - 1, "in about 7d", "within 7d"),
    ],
)
def test_a_guess_is_rounded_and_a_firm_start_is_never_too_early(seconds, guess, bound):
    at = time.time() + seconds + 0.4
    assert times.expected_start(at, is_firm=False) == f"{guess} (a guess)"
    assert times.format_bound(seconds) == bound.removeprefix("within ")


def test_idleness_preemption_and_other_members_waiters(capfd):
    idle = status("idle", "ann", idle_since=later(minutes=-75), preemptible=True)
    victim = status("victim", "ann", state="queued", reason="preempted", queue_position=2)
    held = status("held", "bo", state="queued", reason="held", message="it is held")
    dependant = status("next", "bo", state="queued", reason="dependency")
    unlimited = status("open", "bo", ends_at=later(minutes=10))
    print_statuses([held, dependant, victim, idle, unlimited], [], simulated=False)
    rows = rows_of(capfd.readouterr().out)
    assert list(rows) == ["NAME", "idle", "open", "victim", "held", "next"]
    assert rows["idle"].endswith("idle 1h15m; preemptible")
    assert rows["open"] == "bo running 5m00s - - - - -"
    assert rows["victim"].endswith("preempted, #2; wants 1 device")
    assert rows["held"].endswith("- held; wants 1 device")
    assert "waits for other work" in rows["next"]
    assert {("GPUs idle for:", "1h15m"), ("Preemptible:", "yes")} <= set(status_rows(idle))


@pytest.mark.parametrize("columns", [60, 80, 100])
def test_rows_fit_a_terminal_and_a_pipe_gets_everything(capfd, monkeypatch, columns):
    tasks = TaskCounts(queued=150, running=8, succeeded=40, failed=2)
    statuses = [
        *busy_host().workloads,
        status("sweep", "日本", tasks=tasks, ends_at=later(hours=2)),
        status("wide", "bo", command=("echo", "語" * 50)),
        status("big", "bo", state="queued", queue_position=1, starts_at=later(seconds=599)),
    ]
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("NO_COLOR", "1")
    print_statuses(statuses, [], simulated=False)
    piped = capfd.readouterr().out
    assert "ISOLATION" in piped and "wants 1 device" in piped
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_statuses(statuses, [], simulated=False)
    shown = capfd.readouterr().out
    assert max(map(cell_len, shown.splitlines())) <= columns
    assert len({cell_len(x.partition("running")[0]) for x in shown.splitlines()[1:-1]}) == 1
    if columns >= 80:
        assert "#1, starts in about 10m" in shown and "42/200 done, 2 failed" in shown


def test_a_waiter_its_kept_cards_and_the_time_left_of_what_it_waits_for(cli, yard):
    (script := cli.folder / "eval.sh").write_text("true\n")
    yard.run(FOREVER, name="week", time_limit="7d", cpus=0.5, memory="64Mi")
    yard.reserve(name="nb", time_limit="2h")
    yard.run(["true"], name="big", gpus=Gpus(count=8))
    yard.run(["sh", script], name="eval", after="week")
    yard.run(["true"], name="paused", gpus=Gpus(count=8)).hold(reason="until Monday")
    script.write_text("false\n")
    rows = rows_of(cli("ps").stdout)
    assert " 6d23h " in rows["week"]
    assert rows["nb"].endswith(f"lease of pid {os.getpid()}")
    assert rows["big"].endswith("#1, starts within 7d (firm); wants 8 devices")
    assert "waits for week" in rows["eval"]
    assert "held by its owner: until Monday" in rows["paused"]

    table = cli("devices").stdout
    assert [" kept " in rows_of(table)[str(at)] for at in range(8)].count(True) == 6
    assert "GPUs 0-7 are kept for big (" in table and "starts within 7d (firm)" in table
    assert {card["kept_for"]["name"] for card in cli.json("devices")["devices"]} == {"big"}

    assert rows_of(cli("get", "big").stdout)["Starts:"] == "within 7d (firm)"
    week = rows_of(cli("get", "week").stdout)
    assert (week["Folder:"], week["CPUs:"], week["RAM:"]) == (str(cli.folder), "0.5", "64 MiB")
    assert os.path.exists(week["Log:"]) and "not enforced" in week["Enforcement:"]
    assert rows_of(cli("get", "eval").stdout)["Script:"].startswith(f"{script} changed")


def test_an_arrays_row_failures_and_tasks(cli, yard):
    script = '[ "$GPUYARD_TASK" -lt 12 ] || exec sleep 600; exit $((GPUYARD_TASK ? 3 : 0))'
    job = yard.run(["sh", "-c", script], name="s", each=list(map(str, range(100))), max_parallel=2)
    eventually(
        lambda: job.status().tasks == TaskCounts(queued=86, running=2, succeeded=1, failed=11)
    )
    row = rows_of(cli("ps").stdout)["s"]
    assert " ~" in row and row.endswith("12/100 done, 11 failed, 2 running")
    shown = cli("get", "s").stdout
    assert (
        "86 queued, 2 running, 1 succeeded, 11 failed (of 100)" in shown and "Time left:" in shown
    )
    assert "s[10]: exit status 3 (10)" in shown and "1 more; see: gpuyard ps --tasks s" in shown
    running = cli.json("ps", "--tasks", "s", "--state", "running", "--state", "starting")
    assert [task["name"] for task in running] == ["s[12]", "s[13]"]
    assert rows_of(cli("ps", "--tasks", "s").stdout)["s[11]"].endswith("exit 3: 11")


def test_a_listing_is_narrowed_by_owner_and_state(cli, yard):
    yard.run(["false"], name="bad").wait()
    yard.run(FOREVER, name="busy", gpus=Gpus(count="all"))
    yard.run(["true"], name="next")

    def names(**filters):
        return [each.name for each in yard.ps(**filters)]

    assert names(mine=True) == names(user=str(os.geteuid())) == ["busy", "next"]
    assert (names(user="61001"), names(state=["failed", "queued"])) == ([], ["bad", "next"])
    assert cli.states("--mine", "--state", "failed") == {"bad": "failed"}
    assert cli.states("--user", "61001") == {}
    assert "--user: there is no user" in cli("ps", "--user", "no-such", status=2).stderr
    with pytest.raises(gpuyard.InvalidInput, match="state"):
        yard.ps(state="pending")


def test_closing_the_terminal_of_a_sweep_stops_it_with_its_grace_period(cli, yard):
    script = "trap 'sleep 0.3; touch saved; exit' TERM; touch ready; sleep 600 & wait"
    words = "run", "--name", "s", "--array", "0-9%1", "--", "sh", "-c", script
    window = Window([GPUYARD, *words], cli.env)
    window.type(b"", expect=b"1 running")
    eventually((cli.folder / "ready").exists)
    os.close(window.fd)
    assert window.process.wait() == -1
    assert yard.get("s").tasks == TaskCounts(stopped=10)
    assert (cli.folder / "saved").exists()
