"""One suite of workloads, with one meaning on every backend."""

import pytest

from tests.support.cli import eventually
from tests.support.engines import IMAGE

also_local = pytest.mark.also_local
not_on_kubernetes = pytest.mark.not_on_kubernetes
DETACH = ["-d"]


def is_cluster(engine):
    return engine and engine.name == "kubernetes"


def sh(script, **fields):
    return {"command": ["sh", "-c", script], **fields}


@also_local
def test_command_args_environment_folder_and_exit_status(apply, cli, engine):
    words = ["a b", "", "$(id)", "Zürich", '"']
    script = 'echo oops >&2; sleep 0.1; printf "%s|" "$@" "$A" "$EMPTY" "$PASSED" "$PWD"; exit 5'
    cli.env["PASSED"] = "mine"
    result = apply(
        {
            "command": ["sh", "-c", script, "sh"],
            "args": words,
            "env": {"A": "x=y", "EMPTY": ""},
            "pass_env": ["PASSED", "UNSET"],
            "working_dir": "/tmp",
        },
        status=5,
    )
    printed = "|".join([*words, "x=y", "", "mine", "/tmp", ""])
    if is_cluster(engine):  # A pod's log is one stream.
        assert result.stdout == f"oops\n{printed}"
    else:
        assert (result.stdout, result.stderr[-5:]) == (printed, "oops\n")
    status = cli.json("get", "w")
    assert (status["state"], status["exit_code"]) == ("failed", 5)
    assert cli.json("ps") == []


@also_local
def test_an_inline_script_as_windows_saves_it(apply):
    script = "\ufeff#!/bin/sh -e\r\necho $1\r\nfalse\r\necho never\r\n"
    assert apply({"script": script, "args": ["first"]}, status=1).stdout == "first\n"
    assert apply({"script": "echo no first line"}).stdout == "no first line\n"


@also_local
@not_on_kubernetes("it is in its node's ledger, as tests/kube shows")
def test_its_grants_are_in_its_environment_and_in_the_ledger(apply, cli, engine):
    script = "echo $GPUYARD_DEVICES $CUDA_VISIBLE_DEVICES $GPUYARD_MEMORY_BYTES; sleep 600"
    apply(sh(script, gpus={"count": 2, "memory": "8Gi", "devices": [2, 5]}), flags=DETACH)
    devices = cli.json("devices")["devices"]
    ids = f"{devices[2]['id']},{devices[5]['id']}"
    seen = eventually(lambda: cli("logs", "w").stdout).split()
    assert seen == [ids, "0,1" if engine else "2,5", f"{8 << 30},{8 << 30}"]
    assert [device["booked_bytes"] >> 30 for device in devices] == [0, 0, 8, 0, 0, 8, 0, 0]
    assert "in use by w" in cli("run", "--device", "2", "--no-wait", "true", status=75).stderr


@also_local
@not_on_kubernetes("it waits for the cluster's scheduler, as tests/kube shows")
def test_it_waits_in_the_same_queue(apply, cli):
    cli.hold("local", "--gpus", "all")
    apply(sh("echo my turn", gpus={}), flags=DETACH)
    assert cli.states() == {"local": "running", "w": "queued"}
    follower = cli.start("logs", "-f", "w")
    cli.finish("local")
    assert follower.communicate()[0] == "my turn\n"
    cli("wait", "w")


@also_local
def test_the_grace_period(apply, cli):
    script = "trap 'echo saved; exit 0' TERM; echo up; while :; do sleep 0.1; done"
    apply(sh(script), flags=DETACH, grace_seconds=60)
    eventually(lambda: cli("logs", "w").stdout)
    cli("stop", "w")
    assert cli("logs", "w").stdout.split()[-1] == "saved"
    apply(sh("trap '' TERM; echo up; sleep 600"), flags=DETACH, grace_seconds=0.5)
    eventually(lambda: cli("logs", "w").stdout)
    cli("stop", "w")
    status = cli.json("get", "w")
    assert (status["state"], status["exit_code"]) == ("stopped", 137)


@also_local
@not_on_kubernetes("refused by name")
def test_ulimits(apply):
    result = apply(sh("ulimit -Sn; ulimit -Hn", ulimits={"nofile": "200:300"}))
    assert result.stdout.split() == ["200", "300"]


@also_local
def test_labels_annotations_and_namespaces(apply, cli):
    sleeper = {"command": ["sleep", "600"]}
    apply(sleeper, flags=DETACH, labels={"app": "a"}, annotations={"note": "hello, world"})
    apply(sleeper, flags=DETACH, labels={"app": "a"}, namespace="team")
    apply(sleeper, flags=DETACH, labels={"app": "b"}, name="other")
    status = cli.json("get", "w")
    assert (status["labels"], status["annotations"]) == ({"app": "a"}, {"note": "hello, world"})
    assert [s["namespace"] for s in cli.json("ps", "-l", "app=a")] == ["default", "team"]
    cli("rm", "-f", "w", "--namespace", "elsewhere", status=1)
    cli("rm", "-f", "-l", "app=a")
    left = {(s["namespace"], s["name"]) for s in cli.json("ps", "-a")}
    assert left == {("team", "w"), ("default", "other")}
    cli("stop", "team/w")
    assert cli.json("get", "w", "--namespace", "team")["state"] == "stopped"


@also_local
def test_the_same_file_changes_nothing_and_a_changed_one_replaces(apply, cli):
    apply(sh("echo one; sleep 600", gpus={"count": "all"}), flags=DETACH)
    before = cli.json("get", "w")["submitted_at"]
    assert (
        "unchanged" in apply(sh("echo one; sleep 600", gpus={"count": "all"}), flags=DETACH).stderr
    )
    assert cli.json("get", "w")["submitted_at"] == before
    apply(sh("echo two; sleep 600", gpus={"count": "all"}), flags=[*DETACH, "--no-wait"])
    assert eventually(lambda: cli("logs", "w").stdout) == "two\n"


@also_local
def test_the_log_from_before_an_apply_is_kept_to_its_last_line(apply, cli, engine):
    script = "trap 'echo saved; exit' TERM; echo one; sleep 600 & wait"
    apply(sh(script), flags=DETACH, grace_seconds=60)
    eventually(lambda: cli("logs", "w").stdout)
    assert "has no log of" in cli("logs", "w", "--previous", status=1).stderr
    apply(sh("echo two; exit 1"), flags=DETACH)
    cli("wait", "w", status=1)
    assert cli("logs", "w", "--previous").stdout == "one\nsaved\n"
    assert cli("logs", "w", "--previous", "-n", 1).stdout == "saved\n"
    apply(sh("echo three"), flags=DETACH)
    cli("wait", "w")
    assert (cli("logs", "w", "--previous").stdout, cli("logs", "w").stdout) == ("two\n", "three\n")
    cli("rm", "w")
    assert not (cli.in_state("output*") or (engine and engine.leftovers()))


@also_local
@not_on_kubernetes("the kubelet counts a pod's restarts")
def test_each_apply_is_a_new_attempt(apply, cli):
    for attempt in "12":
        apply(sh("echo $GPUYARD_ATTEMPT"), flags=DETACH)
        cli("wait", "w")
        assert cli("logs", "w").stdout == f"{attempt}\n"


@also_local
def test_writing_to_dev_stderr_erases_nothing(apply, cli):
    apply(sh("echo one; echo two > /dev/stderr; echo three > /dev/stdout"), flags=DETACH)
    cli("wait", "w")
    result = cli("logs", "w")
    assert sorted(result.stdout.split()) == ["one", "three", "two"]


@also_local
@not_on_kubernetes("a new pod is scheduled like any other")
def test_a_replacement_keeps_its_devices_from_those_who_wait(apply, cli):
    apply(sh("sleep 600", gpus={"count": "all"}), flags=DETACH)
    cli.hold("waiter", "--priority", "5")
    apply(sh("sleep 601", gpus={"count": "all"}), flags=[*DETACH, "--no-wait"])
    assert cli.states() == {"w": "running", "waiter": "queued"}
    apply(sh("sleep 602", gpus={"count": 7}), flags=DETACH)
    cli.until("waiter", "running")


@also_local
def test_exec_and_inspect(apply, cli):
    env = {"HF_TOKEN": "s3cret", "DB": "postgres://me:s3cret@db/x", "PLAIN": "shown"}
    apply({"command": ["sh", "-c", "sleep 600", "--api-key", "s3cret"], "env": env}, flags=DETACH)
    script = 'cat; echo "$PLAIN $MORE" >&2; exit 7'
    result = cli("exec", "-i", "-e", "MORE=too", "w", "sh", "-c", script, input="in", status=7)
    assert (result.stdout, result.stderr) == ("in", "shown too\n")
    result = cli("exec", "w", "no-such", status=127)
    assert (result.stdout, "no-such" in result.stderr, len(result.stderr.splitlines())) == (
        "",
        True,
        2,
    )
    cli("exec", "w", "echo", "caf\udce9", status=None, errors="replace")
    shown = cli("inspect", "w").stdout
    assert "s3cret" not in shown
    assert "postgres://me:***@db/x" in shown
    assert '"PLAIN": "shown"' in shown
    cli("stop", "w")
    assert "not running" in cli("exec", "w", "--", "true", status=125).stderr


@also_local
def test_a_command_that_does_not_exist(apply, cli, engine):
    assert "no-such" in apply({"command": ["no-such"], "gpus": {}}, status=127).stderr
    assert cli.json("ps", "--all") == []
    assert not (engine and engine.leftovers())


def test_the_callers_environment_stays_outside(apply, cli, engine):
    cli.env |= {"MY_SECRET": "s3cret", "http_proxy": "http://s3cret"}
    apply(sh("env; sleep 600"), flags=DETACH)
    assert "s3cret" not in eventually(lambda: cli("logs", "w").stdout)
    assert all(b"s3cret" not in path.read_bytes() for path in cli.in_state("*.json"))
    assert len(engine.leftovers()) == 1  # One container, and nothing else.


def test_init_containers_run_in_order_and_share_a_scratch_volume(apply, cli, engine):
    mounts = [{"volume": "work", "path": "/w"}]
    result = apply(
        sh("cat /w/order", mounts=mounts, user=1000),
        init=[
            sh("sleep 0.5; echo 1 >> /w/order; echo first", name="a", mounts=mounts, user=2000),
            sh("echo 2 >> /w/order", name="b", mounts=mounts),
        ],
    )
    assert result.stdout == "first\n1\n2\n"
    assert cli("logs", "w").stdout == "1\n2\n"
    assert cli("logs", "w", "-c", "a").stdout == "first\n"
    assert "Choose from: a, b, main" in cli("logs", "w", "-c", "zzz", status=2).stderr
    cli("rm", "w")
    assert engine.leftovers() == []


def test_a_failed_init_container_stops_the_rest(apply, cli):
    inits = [sh("echo why; exit 3", name="a"), sh("true", name="b")]
    assert "init container a exited" in apply(sh("true", gpus={}), init=inits, status=3).stderr
    states = [(c["state"], c["exit_code"]) for c in cli.json("get", "w")["containers"]]
    assert states == [("exited", 3), ("waiting", None), ("waiting", None)]
    assert (cli("logs", "w").stdout, cli.json("ps")) == ("why\n", [])


@pytest.mark.parametrize("share_pid", [False, True])
def test_containers_share_network_ipc_and_optionally_pid(apply, share_pid):
    server = sh("echo hi > /dev/shm/index.html; exec httpd -f -p 80 -h /dev/shm", name="web")
    script = "wget -qO- 127.0.0.1; cat /dev/shm/index.html; ps -o comm | grep -c httpd; true"
    result = apply(
        sh(script + "; df -k /dev/shm | awk 'END {print $2}'"),
        init=[server | {"sidecar": True, "readiness": {"tcp": 80}}],
        share_pid=share_pid,
        shm_size="128Mi",
    )
    lines = [line.removeprefix("main | ") for line in result.stdout.splitlines()]
    assert (lines[:2], int(lines[2]) > 0, lines[3]) == (["hi", "hi"], share_pid, "131072")


def test_a_sidecar_restarts_and_ends_with_the_main_container(apply, cli, engine):
    mounts = [{"volume": "v", "path": "/v"}]
    sidecar = sh("echo >> /v/n; [ $(wc -l < /v/n) = 1 ] || sleep 600", name="side", sidecar=True)
    main = sh('until [ "$(wc -l < /v/n)" = 2 ]; do sleep 0.1; done 2> /dev/null', mounts=mounts)
    apply(main, sidecar | {"mounts": mounts})
    status = cli.json("get", "w")
    assert (status["state"], status["containers"][1]["restarts"]) == ("succeeded", 1)
    assert not engine.running_containers()


def test_one_failed_main_container_ends_the_others(apply, cli):
    apply(sh("sleep 600", name="a"), sh("exit 4", name="b"), status=4)
    assert [c["exit_code"] for c in cli.json("get", "w")["containers"]] == [137, 4]


def test_inline_files_under_a_read_only_root(apply):
    files = [
        {"path": "/etc/app/a.conf", "content": "größe: 1\n", "mode": "600"},
        {"path": "/bin/tool", "content": "#!/bin/sh\necho ran\n", "mode": "0755"},
    ]
    script = "cat /etc/app/a.conf; tool; touch /tmp/x || exit; exec 2> /dev/null; "
    script += "! touch /x && ! echo > /etc/app/a.conf"
    result = apply({"script": script, "files": files, "read_only_root": True}, user=1000)
    assert result.stdout == "größe: 1\nran\n"


def test_mounts_with_subpaths_and_modes(apply, engine, tmp_path):
    data = str(tmp_path / "data") if is_cluster(engine) else "data"
    (tmp_path / "data/sub").mkdir(parents=True)
    (tmp_path / "data/sub/in").write_text("from the host\n")
    mounts = [
        {"host_path": data, "subpath": "sub", "path": "/in", "read_only": True},
        {"host_path": str(tmp_path / "data"), "path": "/out"},
        {"volume": "v", "subpath": "a/b", "path": "/part"},
        {"volume": "v", "path": "/whole", "read_only": True},
    ]
    script = (
        "cp /in/in /part/x && cp /whole/a/b/x /out/copy && ! touch /in/y && ! touch /whole/a/b/y"
    )
    apply(sh(script, mounts=mounts))
    assert (tmp_path / "data/copy").read_text() == "from the host\n"


@not_on_kubernetes("the kubelet refuses to start a container with such a link")
def test_a_subpath_cannot_be_swapped_for_a_link_to_the_host(apply):
    whole, part = {"volume": "v", "path": "/v"}, {"volume": "v", "subpath": "s", "path": "/s"}
    swap = sh("rm -rf /v/s; ln -sn /etc /v/s; echo ours > /v/s/mark", name="swap", mounts=[whole])
    assert "passwd" not in apply(sh("cat /s/mark; ls /s/", mounts=[part]), init=[swap]).stdout


@not_on_kubernetes("the lab has no storage for a volume claim")
def test_an_engine_volume_outlives_the_workload(cli, engine):
    cli("run", "--rm", "--image", IMAGE, "-v", "cache:/c", "--", "sh", "-c", "echo kept > /c/x")
    assert (
        cli("run", "--rm", "--image", IMAGE, "-v", "cache:/c:ro", "cat", "/c/x").stdout == "kept\n"
    )
    assert engine.leftovers() == ["cache"]


@not_on_kubernetes("ports are a Service's, as tests/kube shows")
def test_ports_with_a_bind_address(apply, cli, engine):
    server = sh("echo hi > /index.html; exec httpd -f -p 80", readiness={"http": 80})
    apply(server | {"ports": ["127.0.0.2:8081:80", "53/udp"]}, flags=DETACH)
    cli("wait", "w", "--for", "running")
    udp, tcp = cli.json("get", "w")["ports"]
    assert tcp == {
        "address": "127.0.0.2",
        "host_port": 8081,
        "container_port": 80,
        "protocol": "tcp",
    }
    assert (udp["protocol"], udp["host_port"] > 1024) == ("udp", True)
    assert [engine.fetch(f"127.0.0.{n}:8081") for n in (2, 1)] == ["hi\n", ""]


def test_cpu_and_memory_limits_and_an_oom_kill(apply, cli):
    quota = "cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us || cut -d' ' -f1 /sys/fs/cgroup/cpu.max"
    result = apply(sh(f"{quota}; exec tail /dev/zero", cpus="500m", memory="32Mi"), status=137)
    assert (result.stdout, "ran out of memory" in result.stderr) == ("50000\n", True)
    (container,) = cli.json("get", "w")["containers"]
    assert (container["oom_killed"], container["started_at"] <= container["ended_at"]) == (
        True,
        True,
    )


def test_user_groups_capabilities_and_sysctls(apply):
    result = apply(
        sh("id -u; id -G; cat /proc/sys/net/ipv4/tcp_fin_timeout", extra_groups=[44]),
        user=1000,
        group=2000,
        extra_groups=[33],
        sysctls={"net.ipv4.tcp_fin_timeout": 777},
    )
    assert result.stdout.split() == ["1000", "2000", "33", "44", "777"]
    script = "grep CapEff /proc/self/status"
    assert int(apply(sh(script, cap_drop=["ALL"], cap_add=["ipc_lock"])).stdout[8:], 16) == 1 << 14


# Docker 20.10 asks for every capability, and the lab's machine lacks one.
@pytest.mark.only_on("docker26", "podman")
def test_privileged(apply):
    apply(sh("! mount -t tmpfs x /root"))
    apply(sh("mount -t tmpfs x /root", privileged=True))


@pytest.mark.parametrize("count", [1, 2])
def test_host_network_and_ipc(apply, engine, count):
    links = "readlink /proc/self/ns/net; readlink /proc/self/ns/ipc"
    hosts = engine.on_host("sh", "-c", links)
    init = [sh("true", name="first")][: count - 1]
    assert apply(sh(links), init=init, host_network=True, host_ipc=True).stdout == hosts
    assert set(apply(sh(links), init=init).stdout.split()).isdisjoint(hosts.split())


@not_on_kubernetes("refused by name")
def test_on_failure_gives_up_after_its_count(apply, cli):
    assert apply(sh("echo try; exit 2"), restart="on-failure:2", status=2).stdout == "try\n" * 3
    assert cli.json("get", "w")["restarts"] == 2


def test_a_sidecar_gets_time_after_a_main_container_that_used_up_the_grace(apply, cli):
    script = "trap 'sleep 0.2; echo flushed; exit' TERM; echo up; sleep 600 & wait"
    apply(sh("sleep 600"), sh(script, name="s", sidecar=True), flags=DETACH, grace_seconds=2)
    eventually(lambda: cli("logs", "w", "-c", "s").stdout)
    cli("stop", "w")
    assert cli("logs", "w", "-c", "s").stdout == "up\nflushed\n"


def test_threads_are_not_limited_and_lines_are_prefixed_once(apply):
    script = "printf a; sleep 0.3; cat /sys/fs/cgroup/pids/pids.max || cat /sys/fs/cgroup/pids.max"
    assert apply(sh(script), sh("true", name="b")).stdout == "main | amax\n"


@not_on_kubernetes("ports are a Service's, as tests/kube shows")
def test_the_default_bind_address(apply, cli, engine):
    cli.env["GPUYARD_BIND_ADDRESS"] = "127.0.0.2"
    server = sh("echo hi > /index.html; exec httpd -f -p 80", readiness={"http": 80})
    apply(server | {"ports": ["8081:80", "127.0.0.3:8082:80"]}, flags=DETACH)
    cli("wait", "w", "--for", "running")
    places = "127.0.0.2:8081", "127.0.0.1:8081", "127.0.0.3:8082"
    assert [engine.fetch(place) for place in places] == ["hi\n", "", "hi\n"]


@not_on_kubernetes("refused by name")
def test_a_relabelled_mount(cli, engine, tmp_path):
    """The lab has no SELinux, so this shows only that the engine takes it and keeps its mode."""
    (tmp_path / "in").mkdir()
    (tmp_path / "in/x").write_text("read")
    script = "sh", "-c", "cat /in/x && ! touch /in/y"
    assert cli("run", "--image", IMAGE, "-v", "./in:/in:ro,z", *script).stdout == "read"


@also_local
def test_an_env_file(cli, engine, tmp_path):
    (tmp_path / "vars").write_bytes(b'\xef\xbb\xbf# note\r\nA="x y"\r\n\r\nPASSED\r\nB=old')
    cli.env["PASSED"] = "mine"
    flags = *(["--image", IMAGE] if engine else []), "--env-file", "vars", "-e", "B=new"
    assert cli("run", *flags, "sh", "-c", "echo $A $PASSED $B").stdout == "x y mine new\n"


@pytest.mark.also_local
@pytest.mark.only_on("docker26", "podman")
def test_a_time_limit_ends_it(apply, cli):
    ended = apply({"command": ["sleep", "600"]}, time_limit="3s", status=124)
    status = cli.json("get", "w")
    assert status["message"] == "stopped for being over its time limit of 3s"
    assert (status["state"], status["time_limit_seconds"]) == ("failed", 3)
    assert status["message"] in ended.stderr
