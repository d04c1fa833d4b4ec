"""gpuyard inside a real container, starting its workloads beside it."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from tests.support.cli import GPUYARD, Cli
from tests.support.engines import ENGINES, IMAGE, LAB
from tests.support.shares import Running

pytestmark = pytest.mark.only_on("docker26", "podman")
SHOW = "env; id -G; cat /models/m /given/g /note /.gpuyard/limits/limits; ls -d /dev/* /*"
SHOW += "; cat /usr/lib64/libcuda.*"


def python_folders():
    """What a busybox needs to run this very gpuyard."""
    every = {"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, *sys.path}
    found = [Path(each) for each in every if each and os.path.isdir(each)]
    return [str(x) for x in found if not any(y in x.parents for y in found)]


@pytest.fixture
def inside(engine, tmp_path):
    """Start a container for gpuyard, with the engine's socket under another name."""

    def start(name, *flags):
        folders = python_folders()
        env = {
            engine.variable: "unix:///engine/socket",
            "GPUYARD_MIRROR": "1",
            "GPUYARD_HOME": "/state",
            "GPUYARD_SIMULATE": "dgx-h100",
            "GPUYARD_GRACE_SECONDS": "0",
            "GPUYARD_MIRROR_IGNORE_MOUNTS": ",".join([*folders, "/ignored"]),
        }
        engine(
            *("run", "-d", "--name", name, "-v", f"/{ENGINES[engine.name][1]}:/engine/socket"),
            *(f"--volume={each}:{each}:ro" for each in folders),
            *(f"--env={key}={value}" for key, value in env.items()),
            *flags,
            *(IMAGE, "sh", "-c", "echo platform is up; exec sleep 600"),
        )
        lab = "env", f"LAB_DOCKER={engine.name[-2:]}", LAB, "-d", engine.folder, "exec"
        words = engine.host, engine.host, "exec", "-i", name, GPUYARD
        return Cli(tmp_path, None, [*lab, *words], stdin=subprocess.PIPE)

    return start


def test_a_workload_takes_after_the_container_and_gets_only_its_grant(engine, inside, tmp_path):
    library = f"root/usr/lib64/libcuda.so.{BUILTIN_HOSTS['dgx-h100']().devices[0].driver_version}"
    for path in ("models/m", "models/sub/g", "all/state/keep", library):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"text of {path}\n")
    (dev := tmp_path / "root/dev").mkdir(parents=True)
    for name, minor in (("nvidia0", 5), ("nvidia1", 7), ("nvidiactl", 8), ("../../fuse", 9)):
        os.mknod(dev / name, stat.S_IFCHR | 0o666, os.makedev(1, minor))
    (tmp_path / "link").symlink_to(tmp_path / "all")
    mounts = {
        f"{tmp_path}/models": "/models:ro",
        f"{tmp_path}/models/sub": "/ignored",
        f"{tmp_path}/all/state": "/state",
        f"{tmp_path}/link": "/above-state",
        f"{tmp_path}/root": "/ignored/host",
        "/run": "/host-run",
        "cache": "/cache",
    }
    own = inside(
        "platform",
        *(f"--volume={source}:{path}" for source, path in mounts.items()),
        *("-e", "GPUYARD_SYSROOT=/ignored/host", "-e", "GPUYARD_MIRROR_IGNORE_ENV=PRIVATE_*"),
        *("-e", "HF_TOKEN=s3cret", "-e", "MODE=platform", "-e", "PRIVATE_KEY=k"),
        *("-e", "NVIDIA_VISIBLE_DEVICES=all", "-e", "CUDA_VISIBLE_DEVICES=0,1"),
        *("--device", f"{tmp_path}/fuse:/dev/extra", "--device", f"{dev}/nvidia1:/dev/renamed"),
        *("--group-add", "4321", "--hostname", "no-clue"),
    )
    workload = {
        "name": "w",
        "containers": [
            {
                "image": engine.libc_image("2.39"),
                "command": ["sh", "-c", f"({SHOW}) >/tmp/seen; httpd -f -p 80 -h /tmp; exit 7"],
                "env": {"MODE": "own"},
                "gpus": {"devices": ["0"], "memory": "1Gi"},
                "mounts": [{"host_path": "/models/sub", "path": "/given"}],
                "files": [{"path": "/note", "content": "inline\n"}],
                "ports": ["18093:80"],
                "readiness": {"http": 80, "path": "/seen"},
            }
        ],
    }
    (tmp_path / "models/w.json").write_text(json.dumps(workload))
    own("apply", "-d", "-f", "/models/w.json")
    own("wait", "w", "--for", "running")
    seen = engine.fetch("http://127.0.0.1:18093/seen")
    lines, found = set(seen.splitlines()), json.loads(own("inspect", "w").stdout)
    (grant,) = found["status"]["grants"]
    assert lines >= {"HF_TOKEN=s3cret", "MODE=own", "text of models/m", "text of models/sub/g"}
    assert lines >= {"inline", "/cache", "/dev/extra", "/dev/nvidia0", "/dev/nvidiactl"}
    assert lines >= {"NVIDIA_VISIBLE_DEVICES=void", "CUDA_VISIBLE_DEVICES=0"}
    assert f"GPUYARD_DEVICES={grant['device_id']}" in lines
    assert not lines & {"/dev/nvidia1", "/dev/renamed", "/engine", "/state", "/above-state"}
    assert not lines & {"/host-run", "/ignored", "PRIVATE_KEY=k", "GPUYARD_MIRROR=1"}
    assert f"text of {library}" in lines
    assert " 4321\n" in seen
    assert f"memory={1 << 30} " in seen
    writable = {x["Destination"]: x["RW"] for x in found["engine"]["main"]["Mounts"]}
    assert [writable[path] for path in ("/models", "/given", "/cache")] == [False, False, True]

    assert own("logs", "self").stdout == "platform is up\n"
    assert own("exec", "self", "--", "sh", "-c", "hostname; exit 3", status=3).stdout == "no-clue\n"
    described = json.loads(own("inspect", "self").stdout)
    assert described["inherited"]["env"]["HF_TOKEN"] == "***"
    assert described["withheld"]["mount /above-state"] == "it would expose the state folder"
    assert "does not manage" in own("rm", "-f", "self", status=1).stderr
    refused = own("run", "--image", IMAGE, "-v", "/bin:/b", "true", status=2).stderr
    assert "'/bin' is on no mount" in refused

    # The keeper goes with the container. The workload stays, and the next one adopts it.
    engine("rm", "-f", *["--time=0"] * (engine.host == "podman"), "platform")
    again = inside("next", f"--volume={tmp_path}/all/state:/state")
    assert again.states() == {"w": "running"}
    again("exec", "w", "--", "killall", "-9", "httpd", status=None)
    again("wait", "w", status=7)


@pytest.mark.only_on("docker26")
def test_the_limiter_holds_and_the_host_sees_the_booking(engine, inside, rig, cli):
    (state := Path(cli.env["GPUYARD_HOME"])).mkdir()
    own = inside(
        "platform",
        *(f"--volume={each}:{each}" for each in (rig.standins, rig.cards)),
        *(f"--volume={state}:/state", "--pid=host"),
        *("-e", f"STANDIN_GPUS={rig.cards}", "-e", "GPUYARD_SIMULATE=mixed"),
    )
    flags = "--name", "w", "--isolation", "library", "--image", engine.libc_image("2.39")
    client = rig.client("fill plain 256 pause")
    running = Running(own.start("run", "-i", *flags, *rig.flags(), *client))
    assert running.until_pause() == ["3 2"]
    cli("run", "--no-wait", "--device", "nvidia:0", "true", status=75)
    running.process.communicate("\n")
    cli("run", "--device", "nvidia:0", "true")


def test_without_a_mounted_state_folder_a_share_is_not_enforced(engine, inside):
    # With another's network come that one's host name and /etc/hosts.
    engine("run", "-d", "--name", "other", IMAGE, "sleep", "600")
    own = inside("platform", "--network", "container:other", "-e", "WHOSE=platform")
    result = own("run", "--image", IMAGE, "--gpu-memory", "1Gi", "sh", "-c", "echo $WHOSE")
    assert result.stdout == "platform\n"
    assert "the state folder is on no mount" in result.stderr


@pytest.mark.only_on("podman")
def test_outside_a_container_it_says_so(engine, cli):
    cli.env["GPUYARD_MIRROR"] = "true"
    assert "none of the containers" in cli("logs", "self", status=None).stderr
    cli.env["GPUYARD_MIRROR_NAME"] = "no/such one"
    assert "no container 'no/such one'" in cli("run", "--image", IMAGE, status=None).stderr


AS_GPUSTACK = """
import json, os
for name in [each for each in os.environ if each.startswith("GPUYARD_MIRROR")]:
    ignored = os.environ.pop(name).replace(",", ";") if "MOUNTS" in name else os.environ.pop(name)
    own = "_IGNORE_VOLUMES" * ("MOUNTS" in name)
    os.environ["GPUSTACK_RUNTIME_DEPLOY_MIRRORED_DEPLOYMENT" + own] = ignored
os.environ["GPUSTACK_RUNTIME_DOCKER_HOST"] = os.environ["DOCKER_HOST"]
os.environ |= {"DOCKER_HOST": "unix:///none", "GPUSTACK_RUNTIME_DEPLOY": "Docker"}
from gpuyard.compat.gpustack import deployer as api
how = api.ContainerExecution(command=["sh", "-c", "echo $MODE"])
container = api.Container("%s", "c", restart_policy="Never", execution=how)
api.create_workload(api.WorkloadPlan(name="w", containers=[container]))
seen = [b"".join(api.logs_workload("w", follow=True)), api.logs_self()]
seen.append(api.exec_self(command=["sh", "-c", "echo $MODE"]))
api.delete_workload("w")
print(json.dumps([*map(bytes.decode, seen), json.loads(api.inspect_self())[0]["Name"]]))
"""


@pytest.mark.only_on("docker26")
def test_gpustack_runtimes_settings_and_self_functions(inside):
    own = inside("platform", "-e", "MODE=inherited")
    own.program[-1] = sys.executable
    seen = json.loads(own("-c", AS_GPUSTACK % IMAGE).stdout)
    assert seen == ["inherited\n", "platform is up\n", "inherited\n", "/platform"]
