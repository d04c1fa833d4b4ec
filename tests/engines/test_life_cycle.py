"""Failures, races, SIGKILL, restarts of the engine, and other people's containers."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from gpuyard import Gpus
from gpuyard.ledger.lifelines import STUCK_SECONDS
from gpuyard.system.procfs import boot_id
from tests.support.cli import eventually, is_running
from tests.support.engines import IMAGE, Proxy
from tests.support.team import ALICE, BOB

SLEEPER = {"command": ["sleep", "600"], "gpus": {"count": "all"}}
SERVER = SLEEPER | {
    "command": ["sh", "-c", "echo hi > /index.html; exec httpd -f -p 80"],
    "ports": ["8080:80"],
    "readiness": {"tcp": 80},
}
SIDECAR = {"name": "side", "command": ["sleep", "600"], "sidecar": True}
SCRATCH = {"mounts": [{"volume": "v", "path": "/v"}, {"engine_volume": "new", "path": "/n"}]}


def assert_nothing_left(cli, engine):
    assert (cli.json("ps", "--all"), engine.leftovers()) == ([], [])
    assert not any(device["booked_bytes"] for device in cli.json("devices")["devices"])


def kill_keepers(cli):
    kill_helpers(cli, "yard-keeper")


def kill_helpers(cli, name):
    for pid in eventually(lambda: cli.helpers(name)):
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: not is_running(pid))


def container_id(cli, at=0):
    return cli.json("get", "w")["containers"][at]["id"]


@pytest.mark.parametrize("others", [(), (SIDECAR,)], ids=["alone", "with a sidecar"])
def test_a_taken_port_is_one_error_and_leaves_nothing(apply, cli, engine, others):
    taker = engine("run", "-d", "-p", "8080:80", "--stop-timeout=0", IMAGE, "sleep", "600").strip()
    stderr = apply(SERVER | SCRATCH, *others, flags=["-d"], status=1).stderr.splitlines()
    assert ("8080" in stderr[-2], "another port" in stderr[-1]) == (True, True)
    engine("rm", "-f", taker)
    assert_nothing_left(cli, engine)


def test_what_the_engine_refuses_leaves_nothing(apply, cli, engine):
    assert "nobody-here" in apply(SLEEPER | SCRATCH | {"user": "nobody-here"}, status=1).stderr
    assert "no.such" in apply(SLEEPER, SIDECAR, sysctls={"no.such": 1}, status=1).stderr
    missing = {"mounts": [{"host_path": "/no/such", "path": "/x"}]}
    assert ": containers[0].mounts[0].host_path: " in apply(SLEEPER | missing, status=2).stderr
    assert_nothing_left(cli, engine)


def test_a_queued_workload_that_cannot_start_fails_with_the_reason(apply, cli, engine):
    cli.hold("first", "--gpus", "all")
    apply(SLEEPER | SCRATCH | {"command": ["no-such"]}, flags=["-d"])
    cli.finish("first")
    cli("wait", "w", status=127)
    assert "no-such" in cli.json("get", "w")["message"]
    assert (engine.leftovers(), cli.json("ps")) == ([], [])


@pytest.mark.only_on("docker26", "podman")
@pytest.mark.parametrize("at", ["/containers/create", "/start"])
def test_a_workload_runs_once_if_the_supervisor_dies_in_its_start(
    apply, cli, engine, proxy, yard, at
):
    with yard.reserve(Gpus(count=8)):
        apply({"command": ["echo", "ran"], "gpus": {}}, flags=["-d"])
        proxy.hang_at = at
    eventually(lambda: proxy.hung)
    kill_helpers(cli, "yard-supervisor")
    proxy.hang_at, proxy.hung = None, False
    cli("wait", "w")
    assert (cli("logs", "w").stdout, len(engine.containers())) == ("ran\n", 1)


@pytest.mark.only_on("docker26")
def test_a_start_that_the_engine_never_answered_is_not_repeated(apply, cli, proxy, yard):
    with yard.reserve(Gpus(count=8)):
        apply({"command": ["echo", "ran"], "gpus": {}}, flags=["-d"])
        proxy.hang_at = "/start"
    eventually(lambda: cli.in_state("unanswered-*"))
    proxy.hang_at, proxy.hung = None, False
    cli("wait", "w", status=125)
    assert "may have begun" in cli.json("get", "w")["message"]
    assert sum("/start" in line for line in proxy.requests) == 1


@pytest.mark.only_on("docker26")
def test_a_queued_workload_stands_aside_while_its_engine_is_down(apply, cli, proxy, yard):
    socket = Path(proxy.address.removeprefix("unix://"))
    with yard.reserve(Gpus(count=8)):
        apply({"command": ["echo", "ran"], "gpus": {"count": "all"}}, flags=["-d"])
        away = socket.rename(socket.with_name("away"))
    eventually(lambda: "tried again: the container engine" in cli.json("get", "w")["message"])
    cli("run", "true")
    away.rename(socket)
    cli("wait", "w")
    assert cli("logs", "w").stdout == "ran\n"


def test_a_replacement_that_fails_leaves_the_old_one_running(apply, cli, engine):
    apply(SERVER, flags=["-d"])
    before = container_id(cli)
    cli.hold("waiter")
    apply(SERVER | {"image": "127.0.0.1:5000/absent"}, flags=["-d"], status=1)
    assert container_id(cli) == before
    stderr = apply(SERVER | {"command": ["no-such"]}, flags=["-d"], status=127).stderr
    assert "The previous w was started again" in stderr
    eventually(lambda: engine.fetch("127.0.0.1:8080") == "hi\n")
    assert "unchanged" in apply(SERVER, flags=["-d"]).stderr


@pytest.mark.only_on("docker26")
def test_a_slow_replacement_keeps_its_devices_from_those_who_wait(apply, cli, engine, tmp_path):
    def delayed(answer):
        if b" 204 " in answer and slow.requests[-1].startswith("DELETE") and delays_seconds:
            time.sleep(delays_seconds.pop())
        return answer

    delays_seconds, slow = [STUCK_SECONDS + 1], Proxy(tmp_path / "s", engine.socket, delayed)
    cli.env[engine.variable] = slow.address
    apply(SLEEPER, flags=["-d"])
    cli.hold("waiter")
    apply(SLEEPER | {"command": ["sleep", "601"]}, flags=["-d"])
    assert (cli.states(), delays_seconds) == ({"w": "running", "waiter": "queued"}, [])
    cli("rm", "-f", "waiter", "w")
    slow.close()


def test_an_interrupted_replacement_brings_the_old_one_back(apply, cli):
    old = {"command": ["sh", "-c", "trap 'echo told' TERM; echo up; while :; do sleep 0.1; done"]}
    apply(old, flags=["-d"], grace_seconds=3)
    eventually(lambda: cli("logs", "w").stdout)
    process = apply(SLEEPER, flags=["-d"], start=True)
    eventually(lambda: "told" in cli("logs", "w").stdout)
    process.send_signal(signal.SIGINT)
    assert "The previous w was started again" in process.communicate()[1]
    assert cli.until("w", "running")["command"] == old["command"]


def test_of_racing_applies_one_whole_workload_is_left(apply, cli, engine):
    for delay_seconds in (0, 0.15, 0.4):
        racers = []
        for word in "ab":
            racers.append(apply(SLEEPER, SIDECAR, labels={"by": word}, flags=["-d"], start=True))
            time.sleep(delay_seconds)
        errors = [racer.communicate()[1] for racer in racers]
        winners = [word for word, racer in zip("ab", racers, strict=True) if racer.returncode == 0]
        assert "Traceback" not in "".join(errors)
        winner = cli.until("w", "running")["labels"]["by"]
        assert winner in winners
        found = [engine.inspect(each)["Config"]["Labels"]["by"] for each in engine.containers()]
        assert found == [winner] * 3
        cli("rm", "-f", "w")


@pytest.mark.parametrize("count", [1, 2, 4, 5, 7, 9, 10, 12])
def test_after_sigkill_during_apply_the_next_command_carries_it_on(
    apply, cli, engine, proxy, count
):
    """Killed as its nth request that changes anything is on its way."""
    process = apply(SERVER | SCRATCH, SIDECAR, flags=["-d"], start=True)
    while process.poll() is None and sum(not r.startswith("GET") for r in proxy.requests) < count:
        time.sleep(0.001)
    process.kill()
    process.wait()
    cli("wait", "w", "--for", "running")
    assert (engine.fetch("127.0.0.1:8080"), len(engine.containers())) == ("hi\n", 3)
    cli("rm", "-f", "w")
    assert engine.leftovers() == ["new"]


@pytest.mark.parametrize("at", ["/_ping", "/containers/create", "/start"])
def test_an_engine_that_hangs_is_named_and_tidied_up_later(apply, cli, engine, proxy, at):
    proxy.hang_at = at
    stderr = apply(SLEEPER | SCRATCH, flags=["-d"], status=1).stderr
    assert f"engine at {proxy.address} does not answer" in stderr
    # Only a container that may have started keeps its devices.
    assert len(cli.json("ps")) == (at == "/start")
    proxy.hang_at, proxy.hung = None, False
    if at == "/start":
        eventually(lambda: cli.json("ps", "--all") == [])
        # It may have written to its named volume, which is therefore kept.
        eventually(lambda: engine.leftovers() == ["new"])
        engine("volume", "rm", "new")
    assert_nothing_left(cli, engine)


@pytest.mark.parametrize("others", [(), (SIDECAR,)], ids=["alone", "with a sidecar"])
def test_it_comes_back_after_the_engine_restarts_with_its_booking(apply, cli, engine, others):
    apply(SERVER, *others, flags=["-d"], restart="always")
    apply({"command": ["sleep", "600"]}, flags=["-d"], restart="on-failure", name="stopped")
    cli("stop", "stopped")
    grants = cli.until("w", "running")["grants"]
    try:
        engine.stop_daemon()
        assert engine.address in cli.until("w", "unhealthy")["message"]
        cli("run", "--no-wait", "true", status=75)
        assert engine.address in cli("stop", "w", status=1).stderr
    finally:
        engine.start_daemon()
    eventually(lambda: engine.fetch("127.0.0.1:8080") == "hi\n")
    assert cli.until("w", "running")["grants"] == grants
    assert len(engine("ps", "-q").split()) == (3 if others else 1)


@pytest.mark.only_on("docker26", "docker20")
def test_with_no_process_of_ours_left_a_server_returns_and_a_job_does_not(apply, cli, engine):
    apply(SERVER | {"gpus": {}}, flags=["-d"], restart="always")
    apply(SLEEPER | {"gpus": {}}, flags=["-d"], name="job")
    kill_keepers(cli)
    engine.stop_daemon()
    engine.start_daemon()
    eventually(lambda: engine.fetch("127.0.0.1:8080") == "hi\n")
    assert cli.granted("--gpus", "7") == list("1234567")
    assert cli.until("w", "running")["restarts"] == 1
    assert cli.json("get", "job")["state"] == "failed"


@pytest.mark.only_on("docker26", "docker20")
def test_work_that_the_engines_restart_cut_short_is_not_taken_as_done(apply, cli, engine):
    script = "trap 'exit 0' TERM; echo up; [ -e /again ] && exit; touch /again; sleep 600 & wait"
    polite = {"command": ["sh", "-c", script]}
    apply(SLEEPER, init=[polite | {"name": "fetch"}], flags=["-d"], restart="always")
    apply(polite, flags=["-d"], name="job")
    eventually(lambda: cli("logs", "w", "-c", "fetch").stdout and cli("logs", "job").stdout)
    engine.stop_daemon()
    engine.start_daemon()
    cli.until("w", "running")
    assert cli("logs", "w", "-c", "fetch").stdout == "up\nup\n"
    cli("wait", "job", status=143)
    assert "cut short" in cli.json("get", "job")["message"]


@pytest.mark.only_on("docker26", "docker20")
def test_work_cut_short_by_an_images_own_stop_signal_has_not_succeeded(apply, cli, engine):
    image, recipe = "localhost/stops-on-usr1", f"FROM {IMAGE}\nSTOPSIGNAL SIGUSR1"
    engine("build", "-t", image, "-", input=recipe.encode())
    script = "trap 'exit 0' USR1; echo up; sleep 600 & wait"
    apply({"image": image, "command": ["sh", "-c", script]}, flags=["-d"], grace_seconds=60)
    eventually(lambda: cli("logs", "w").stdout)
    engine.stop_daemon()
    engine.start_daemon()
    cli("wait", "w", status=143)
    assert cli.json("get", "w")["reason"] == "shutdown"


def test_a_container_that_saves_and_exits_0_as_the_host_goes_down_has_failed(apply, cli, engine):
    script = "trap 'exit 0' TERM; echo up; sleep 600 & wait"
    apply({"command": ["sh", "-c", script]}, flags=["-d"])
    eventually(lambda: cli("logs", "w").stdout)
    container = container_id(cli)
    kill_keepers(cli)
    # As an init system does it, without a word to the engine.
    engine("exec", container, "kill", "1", check=False)
    assert engine("wait", container) == "0\n"
    (path,) = cli.in_state("workloads/w/status.json")
    path.write_text(path.read_text().replace(boot_id(), "an-earlier-boot"))
    cli("wait", "w", status=143)
    assert cli.json("get", "w")["reason"] == "shutdown"


def test_status_0_is_no_success_after_a_stop_but_is_after_another_signal(apply, cli, engine):
    script = "trap 'exit 0' TERM USR1; echo up; sleep 600 & wait"
    for verb, state in ((["stop"], "stopped"), (["kill", "-s", "USR1"], "succeeded")):
        apply({"command": ["sh", "-c", script]}, flags=["-d"], grace_seconds=60)
        eventually(lambda: cli("logs", "w").stdout)
        engine(*verb, container_id(cli))
        cli("wait", "w", status=None)
        assert cli.json("get", "w")["state"] == state


def test_on_failure_counts_our_restarts_with_the_engines(apply, cli):
    # The first attempt hangs, so gpuyard restarts it. The engine restarts those that then fail.
    script = "echo try; [ -e /again ] && exit 2; touch /again /stuck; sleep 600"
    check = {"exec": ["sh", "-c", "! rm /stuck"], "interval_seconds": 0.2, "retries": 1}
    apply(
        {"command": ["sh", "-c", script], "liveness": check}, flags=["-d"], restart="on-failure:3"
    )
    cli("wait", "w", status=2)
    assert (cli("logs", "w").stdout, cli.json("get", "w")["restarts"]) == ("try\n" * 4, 3)


@pytest.mark.parametrize("exit_code", [0, 7])
def test_a_killed_keeper_loses_no_exit_status_or_output(apply, cli, engine, exit_code):
    script = f"echo before; until [ -e /go ]; do sleep 0.1; done; echo after; exit {exit_code}"
    apply({"command": ["sh", "-c", script], "gpus": {"count": "all"}}, flags=["-d"])
    container = container_id(cli)
    kill_keepers(cli)
    engine("exec", "-d", container, "touch", "/go")
    engine("wait", container)
    cli("wait", "w", status=exit_code)
    assert cli("logs", "w").stdout == "before\nafter\n"
    cli("run", "--no-wait", "--gpus", "all", "true")


def test_a_booking_returns_after_the_state_folder_is_deleted(apply, cli, engine):
    apply(SLEEPER, flags=["-d"])
    eventually(lambda: cli.in_state("watched"))
    shutil.rmtree(cli.env["GPUYARD_HOME"])
    eventually(lambda: cli.in_state("deployment.json"))
    cli("run", "--no-wait", "true", status=75)
    cli("rm", "-f", "w")
    assert_nothing_left(cli, engine)


def test_force_gives_up_on_an_engine_that_is_down_and_clears_it_later(apply, cli, engine, proxy):
    apply(SLEEPER, flags=["-d"])
    proxy.hung = True
    assert proxy.address in cli("logs", "-f", "w", status=1).stderr
    assert "no longer booked" in cli("rm", "-f", "w").stderr
    assert (cli.json("ps", "--all"), len(engine.containers())) == ([], 1)
    proxy.hung = False
    eventually(lambda: not engine.containers())
    assert_nothing_left(cli, engine)


def test_a_waiter_takes_over_from_containers_that_ended_with_no_keeper(apply, cli, engine):
    apply(SLEEPER, flags=["-d"])
    waiter = cli.start("run", "--name", "next", "true")
    cli.until("next", "queued")
    container = container_id(cli)
    cli.suspend(waiter.pid)
    kill_keepers(cli)
    engine("kill", container)
    waiter.send_signal(signal.SIGCONT)
    assert waiter.wait() == 0
    assert cli.json("get", "w")["exit_code"] == 137


def test_a_keeper_killed_during_init_is_replaced(apply, cli):
    init = {"name": "first", "command": ["sleep", "1"]}
    apply({"command": ["echo", "ran"], "gpus": {}}, init=[init], flags=["-d"])
    kill_keepers(cli)
    assert cli("logs", "-f", "w").stdout == "ran\n"


def test_losing_the_container_that_holds_the_network(apply, cli, engine):
    def kill_anchor():
        engine("kill", *engine("ps", "-q", "--filter", "label=gpuyard.container=_anchor").split())

    apply(SERVER, SIDECAR, flags=["-d"], restart="always")
    cli("wait", "w", "--for", "running")
    kill_anchor()
    eventually(lambda: cli.json("get", "w")["restarts"] and engine.fetch("127.0.0.1:8080"))
    apply(SERVER, SIDECAR, flags=["-d"])
    cli("wait", "w", "--for", "running")
    kill_anchor()
    assert "held its network" in cli.until("w", "failed")["message"]


def test_what_is_done_through_the_engine_is_seen(apply, cli, engine):
    apply(SLEEPER, flags=["-d"], restart="always")
    engine("pause", container_id(cli))
    assert "paused" in cli.until("w", "unhealthy")["message"]
    engine("unpause", container_id(cli))
    engine("restart", "-t", "0", container_id(cli))
    eventually(lambda: cli.until("w", "running")["restarts"] == 1)
    engine("stop", container_id(cli))
    assert "stopped outside gpuyard" in cli.until("w", "stopped")["message"]
    apply(SLEEPER, flags=["-d"])
    engine("rm", "-f", container_id(cli))
    cli.until("w", "failed")
    cli("rm", "w")
    assert_nothing_left(cli, engine)


def test_a_container_that_is_not_ours_is_never_adopted_or_removed(apply, cli, engine):
    foreign = [engine("create", "--name", name, IMAGE).strip() for name in ("w-", "w-main")]
    apply(SLEEPER, flags=["-d"])
    # It inherits every label of ours.
    engine("commit", container_id(cli), "localhost/committed")
    foreign.append(engine("create", "localhost/committed").strip())
    engine("rename", container_id(cli), "renamed")
    cli("rm", "-f", "w")
    assert sorted(engine.containers()) == sorted(foreign)


def test_listing_asks_the_engine_nothing_and_survives_removals(cli, engine, proxy):
    for at in range(4):
        cli("run", "-d", "--name", f"w{at}", "-l", "a=b", "--image", IMAGE, "true")
        cli("wait", f"w{at}")
    proxy.requests.clear()
    assert len(cli.json("ps", "--all")) == 4
    assert proxy.requests == []
    remover = cli.start("rm", "-l", "a")
    while remover.poll() is None:
        cli.json("ps", "--all")
    assert remover.returncode == 0
    assert_nothing_left(cli, engine)


def test_a_detached_workload_with_rm_takes_its_containers_along(cli, engine):
    cli("run", "-d", "--rm", "-v", "/scratch", "--image", IMAGE, "true")
    eventually(lambda: cli.json("ps", "--all") == [])
    assert_nothing_left(cli, engine)


def test_two_users_share_an_engine_and_one_queue(open_engine, member, engine):
    alice, bob = member(ALICE), member(BOB)
    for user in (alice, bob):
        user.env |= open_engine
    run = "run", "--name", "w", "--gpus", "all", "--image", IMAGE
    alice(*run, "-d", "sleep", "600")
    container = container_id(alice)
    assert "belongs to uid 61001" in bob("rm", "-f", "w", status=1).stderr
    bob(*run, "--no-wait", "true", status=75)
    kill_keepers(alice)
    bob(*run, "--no-wait", "true", status=75)
    engine("kill", container)
    assert bob(*run, "echo", "my turn").stdout == "my turn\n"
    assert alice.json("get", "w")["exit_code"] == 137
