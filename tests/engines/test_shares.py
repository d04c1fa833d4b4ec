"""The limiter inside real containers, on the stand-in drivers."""

import shutil
from pathlib import Path

import pytest

from tests.support.cli import eventually
from tests.support.engines import IMAGE
from tests.support.scenarios import Result
from tests.support.shares import Running

STRICT_30 = {"compute": 30, "strict_compute": True}


@pytest.fixture
def inside(engine, rig):
    """The flags of `run` for a container that has the stand-ins where the host has them."""

    def flags(libc="2.39", api="cuda"):
        mounts = "-v", f"{rig.standins}:{rig.standins}:ro", "-v", f"{rig.cards}:{rig.cards}"
        return "--image", engine.libc_image(libc), *mounts, "-e", "STANDIN_GPUS", *rig.flags(api)

    return flags


def isolation_of(cli, name="w"):
    return [grant["isolation"] for grant in cli.json("get", name)["grants"]]


@pytest.mark.parametrize("libc", ["2.17", "2.31", "2.39"])
@pytest.mark.parametrize("api", ["cuda", "hip"])
def test_the_limit_holds_with_each_glibc_for_any_user(cli, rig, inside, libc, api):
    flags = "--name", "w", "--isolation", "library", "--user", "1234", "--read-only"
    clients = (rig.client("fill plain 256", api, route) for route in ("linked", "dlsym", "address"))
    script = "; ".join(map(" ".join, clients))
    first, *rest = rig.client("fill async 256 exec /bin/sh -c", api)
    result = cli("run", *inside(libc, api), *flags, "--gpu-compute", "50", first, *rest, script)
    assert (result.stdout, isolation_of(cli)) == ("3 2\n" * 4, ["library"])


def test_an_empty_environment_shares_the_budget_and_cannot_raise_it(cli, rig, inside):
    client = rig.client("take plain 600 pause")
    running = Running(cli.start("run", "-i", "--name", "w", *inside("2.31"), *client))
    assert running.until_pause() == ["1 0"]
    # The stand-in driver itself needs these two.
    bare = (
        "env",
        "-i",
        f"STANDIN_GPUS={rig.cards}",
        f"CUDA_VISIBLE_DEVICES={rig.device().path.name}",
    )
    greedy = "GPUYARD_MEMORY_BYTES=99999999999", "LD_PRELOAD=", *rig.client("take plain 600 info")
    assert cli("exec", "w", *bare, *greedy).stdout == "0 2\n296 896 1024\n"
    script = """
        for path in /.gpuyard/limits/limits /.gpuyard/limits/new /etc/ld.so.preload \\
            $(echo /.gpuyard/neighbours/*)/100_0_9_x /.gpuyard/neighbours/*/*; do
            (true >> $path) 2>&1 | grep -c Read-only
        done"""
    assert cli("exec", "w", "sh", "-c", script).stdout == "1\n" * 5


def test_an_empty_environment_escapes_on_amd_alone_and_shows_so(cli, rig, inside):
    for api, isolation in (("cuda", "library"), ("hip", "none")):
        cli("run", "--name", api, *inside(api=api), "env", "-i", *rig.client("", api), status=None)
        assert isolation_of(cli, api) == [isolation]


def test_resize_and_use_and_a_killed_process(cli, rig, inside):
    cli("run", "-d", "--name", "w", *inside(), "sleep", "600")
    words = rig.client("fill plain 256 pause fill plain 256 pause")
    running = Running(cli.start("exec", "-i", "w", *words))
    assert running.until_pause() == ["3 2"]
    assert "uses 832 MiB" in cli("resize", "w", "--gpu-memory", "512Mi", status=1).stderr
    cli("resize", "w", "--gpu-memory", "2Gi")
    assert running.resume() == ["4 2"]
    cli("exec", "w", "kill", "-9", running.pid)
    eventually(lambda: cli.json("get", "w")["grants"][0]["memory_used_bytes"] in (0, None))
    assert rig.beside("info") == ["1984 1984 2048"]
    cli("rm", "-f", "w")
    assert cli.in_state("shares/*") == []


def test_between_a_container_and_a_local_job(cli, rig, inside):
    flags = *inside("2.17"), "--user", "1234", "--gpu-compute", "30"
    contained = cli.start("run", *flags, *rig.virtual_job(0, 2, kernel_us=5000, sync=0))
    local = cli.start("run", *rig.flags(), "--gpu-compute", "70", *rig.virtual_job(1, 2, sync=0))
    percents = [Running(each).useful_percent() for each in (contained, local)]
    assert percents == pytest.approx([30, 70], abs=5)


def test_ranks_in_two_containers_are_held_and_released_together(apply, cli, engine, rig):
    """Paced apart, each spins through the other's holds, and gets about 23."""

    def rank(at):
        return {
            "name": f"rank{at}",
            "image": engine.libc_image("2.39"),
            "command": list(map(str, rig.virtual_job(at, 2, ranks=2))),
            "pass_env": ["STANDIN_GPUS"],
            "gpus": {"devices": [f"nvidia:{at}"], "memory": "1Gi"} | STRICT_30,
            "mounts": [{"host_path": str(p), "path": str(p)} for p in (rig.standins, rig.cards)],
        }

    apply(rank(0), rank(1) | {"user": "1234"}, flags=["--detach"])
    cli("wait", "w")
    for at in range(2):
        result = Result.parse(cli("logs", "w", "-c", f"rank{at}").stdout)
        assert result.useful_percent == pytest.approx(30, abs=2)
        assert (result.spinning_percent < 3, result.longest_step_seconds < 0.3) == (True, True)


def test_each_container_has_its_own_budget(apply, cli, engine, rig):
    def container(name, memory, commands):
        return {
            "name": name,
            "image": image,
            "command": rig.client(commands),
            "pass_env": ["STANDIN_GPUS"],
            "gpus": {"devices": ["nvidia:0"], "memory": memory},
            "mounts": [{"host_path": str(p), "path": str(p)} for p in (rig.standins, rig.cards)],
        }

    image = engine.libc_image("2.39")
    result = apply(container("main", "1Gi", "info"), init=[container("warm", "2Gi", "info")])
    assert result.stdout == "1984 1984 2048\n960 960 1024\n"
    assert isolation_of(cli) == ["library", "library"]


def test_a_static_program_runs_and_shows_none_or_is_refused(cli, engine):
    flags = "--name", "w", "--image", IMAGE, "--gpu-memory", "1Gi"
    refused = cli("run", *flags, "--isolation", "library", "true", status=125)
    assert "'true' is statically linked" in refused.stderr
    assert (cli.json("ps", "--all"), engine.leftovers()) == ([], [])
    assert cli.in_state("shares/*") == []
    assert "not enforced" in cli("run", *flags, "true").stderr
    assert isolation_of(cli) == ["none"]


def test_scripts_links_and_musl_are_followed(apply, cli, engine, rig, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/linked").symlink_to("real")
    program = Path(shutil.copy(rig.standins / "cuda-client", "bin/real")).read_bytes()
    (tmp_path / "bin/musl").write_bytes(program.replace(b"/ld-linux-", b"/ld-musl--"))
    (tmp_path / "bin/musl").chmod(0o755)
    fields = {
        "image": engine.libc_image("2.39"),
        "env": {"PATH": "/nowhere:/opt:/bin"},
        "gpus": {"memory": "1Gi", "isolation": "library"},
        "mounts": [{"host_path": "bin", "path": "/opt"}],
    }
    assert (
        "enforced"
        not in apply(fields | {"command": ["linked", "dlsym", "info"]}, status=None).stderr
    )
    assert isolation_of(cli) == ["library"]
    assert "'musl' uses musl" in apply(fields | {"script": "#!/bin/env musl"}, status=1).stderr
    assert "'/bin/sh' is static" in apply(fields | {"script": "true"}, status=1).stderr


@pytest.mark.only_on("docker26")
def test_a_musl_program_that_is_made_to_load_it_still_runs(cli, engine, inside):
    """As one that a local job's shell starts is. Its loader fails if a symbol is missing."""
    script = "/lib/ld-musl-* --list /.gpuyard/limits/libgpuyard-cuda.so"
    assert "libc.so.6 => /lib/ld-musl" in cli("run", *inside("musl"), "sh", "-c", script).stdout
