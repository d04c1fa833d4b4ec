"""gpuyard inside a real pod, starting its workloads beside it."""

import base64
import json

from tests.support.cli import Cli
from tests.support.kube import ROOT, Seen
from tests.support.pods import IMAGE, SHOW, STAY, container, pod

# Runs in the pod. One process does it all, since each start of Python there is slow.
SCRIPT = """
import json, sys, gpuyard
yard = gpuyard.Yard()
mounts = [gpuyard.Mount(host_path="/models/sub", path="/given")]
job = yard.run(["sh", "-c", sys.argv[2]], image=sys.argv[1], name="w", mounts=mounts,
               env={"MODE": "own"}, gpus=gpuyard.Gpus(memory="1Gi"))
own = yard.job("self")
found = {"own_log": b"".join(own.logs()).decode(), "inspected": own.inspect()}
found["whose"] = own.exec(["sh", "-c", "echo $MODE"]).stdout.decode()
try:
    yard.run(["true"], image=sys.argv[1], mounts=[gpuyard.Mount(host_path="/scratch", path="/s")])
except gpuyard.GpuyardError as error:
    found["refused"] = str(error)
print(json.dumps(found | {"status": job.wait(), "log": b"".join(job.logs()).decode()}))
"""


def allow(kube):
    """With the role that the manual gives."""
    example = (ROOT / "examples/kubernetes/platform-role.yaml").read_text()
    role = example.replace("platform", kube.namespace)
    kube.kubectl("apply", "-n", kube.namespace, "-f", "-", input=role)


def test_a_workload_takes_after_the_pod_and_gets_only_its_grant(kube, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/g").write_text("text of g\n")
    tmp_path.chmod(0o755)
    allow(kube)
    token = kube.kubectl("create", "token", "default", "-n", kube.namespace).stdout
    secrets = {"hub": {"token": "s3cret"}, "account": {"jwt": token}}
    for name, data in secrets.items():
        encoded = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
        kube.create({"kind": "Secret", "metadata": {"name": name}, "data": encoded})
    volumes = {
        "models": {"hostPath": {"path": str(tmp_path)}},
        "hub": {"secret": {"secretName": "hub"}},
        "account": {"secret": {"secretName": "account"}},
        "scratch": {"emptyDir": {}},
        "host-run": {"hostPath": {"path": "/run"}},
    }
    env = {
        "GPUYARD_MIRROR": "1",
        "GPUYARD_ENGINE": "kubernetes",
        "GPUYARD_HOME": "/scratch/state",
        "MODE": "platform",
        "PLAIN": "inherited",
        "NVIDIA_VISIBLE_DEVICES": "all",
    }
    from_secrets = {"HF_TOKEN": ("hub", "token"), "ACCOUNT": ("account", "jwt")}
    fields = {
        "image": "localhost/gpuyard:lab",
        "env": [
            *({"name": name, "value": value} for name, value in env.items()),
            *(
                {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
                for name, (secret, key) in from_secrets.items()
            ),
        ],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in volumes],
    }
    spec = {
        "serviceAccountName": "gpuyard",
        "automountServiceAccountToken": True,
        # Neither its host name nor its first container says which it is.
        "hostname": "no-clue",
        "securityContext": {"supplementalGroups": [4321]},
        "volumes": [{"name": name, **source} for name, source in volumes.items()],
    }
    platform = container("platform", f"echo platform is up; {STAY}", fields)
    kube.create(pod("p", container("first", STAY), platform, node="node2", spec=spec))
    kube.running("p")
    words = "kubectl", "exec", "-n", kube.namespace, "p", "-c", "platform", "--", "python", "-c"
    show = "cat /given/g /models/sub/g /hub/token; echo; id -G; "
    show += f"ls -d /* /run/secrets/* 2>&1; {SHOW}"
    inside = Cli(ROOT, None, [*kube.command, "exec", "kube", *words])
    found = json.loads(inside(SCRIPT, IMAGE, show).stdout)

    seen, lines = Seen(found["log"]), found["log"].splitlines()
    assert (found["status"], lines[:3]) == (0, ["text of g", "text of g", "s3cret"])
    assert "4321" in lines[3].split()
    assert not {"/account", "/scratch", "/host-run", "/run/secrets/kubernetes.io"} & set(lines)
    assert [seen.env[x] for x in ("MODE", "PLAIN", "HF_TOKEN")] == ["own", "inherited", "s3cret"]
    assert not {"ACCOUNT", "GPUYARD_MIRROR"} & seen.env.keys()
    assert seen.env.get("NVIDIA_VISIBLE_DEVICES") != "all"
    assert (list(seen.memory_bytes.values()), len(seen.minors)) == ([1 << 30], 1)
    assert kube.pod("w")["spec"]["nodeName"] == "node2"
    assert (found["own_log"], found["whose"]) == ("platform is up\n", "platform\n")
    assert found["inspected"]["engine"]["pod"]["metadata"]["name"] == "p"
    assert "token" in found["inspected"]["withheld"]["mount /account"]
    assert "'/scratch' is on no mount" in found["refused"]
