"""What is decided before any engine is asked, or when none answers."""

import json

import pytest
from msgspec.structs import replace

import gpuyard
from gpuyard import Check, Container, Mount, Workload
from gpuyard.access import cdi
from gpuyard.access.host_files import HostFiles
from gpuyard.access.injection import ContainerEdits, InjectionMethod
from gpuyard.clients.engine.discovery import Engine, candidates
from gpuyard.executors.engine import plan, validate
from gpuyard.hardware.vendors import VENDORS
from gpuyard.images.names import full_name
from gpuyard.model.parts import parse_ports
from gpuyard.model.secrets import masked
from tests.support.engines import Proxy

PODMAN = Engine(name="podman", address="unix:///x", version="5.8", cpus=4)


def test_an_engine_that_is_down_or_hung_is_named(cli, tmp_path_factory):
    stderr = cli("run", "--image", "app", status=125).stderr
    assert f"{cli.env['DOCKER_HOST']} is not running" in stderr
    hung = Proxy(tmp_path_factory.mktemp("p") / "s")
    cli.env["DOCKER_HOST"] = hung.address
    cli("--help"), cli("devices"), cli("run", "true")
    assert hung.requests == []
    stderr = cli("run", "--image", "app", status=125).stderr
    assert (f"{hung.address} does not answer" in stderr, len(stderr.splitlines())) == (True, 2)
    assert len(cli.json("ps", "--all")) == 1
    hung.close()


@pytest.mark.parametrize("address", ["ssh://me@gpu.invalid", "tcp://gpu.invalid:2376"])
def test_an_engine_on_another_machine_is_refused_unasked(cli, address):
    cli.env["DOCKER_HOST"] = address
    assert "cannot use this host's ledger" in cli("run", "--image", "app", status=125).stderr


def test_the_usual_sockets_are_tried_only_when_none_is_named(tmp_path):
    env = {"DOCKER_CONFIG": str(tmp_path), "XDG_RUNTIME_DIR": "/r"}
    assert candidates("podman", env)[0] == "unix:///r/podman/podman.sock"
    assert len(candidates("auto", env)) == 4
    assert candidates("auto", env | {"CONTAINER_HOST": "unix:///p"}) == ["unix:///p"]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("ports: [99999]", "ports[0]: '99999' is not a port mapping"),
        ("ports: ['1.2.3:80:80']", "'1.2.3' is not an IP address"),
        ("privileged: maybe", "privileged: 'maybe' is not valid"),
        ("command: sleep 5", "command: 'sleep 5' is not valid"),
        ("resorces: {}", "resorces: unknown field"),
        ("cpus: lots", "cpus: 'lots' is not a number of CPUs"),
        ("memory: 512", "memory: '512' has no unit"),
        ("restart: alwys", "Did you mean 'always'"),
        ("cluster_resources: {cpu: 1}", "cluster_resources.cpu: is no resource of a cluster"),
        ("ulimits: {nofile: '9:3'}", "ulimits.nofile: '9:3' is not a limit"),
        ("mounts: [{path: /a}]", "a mount needs exactly one source"),
        ("mounts: [{path: a, volume: v}]", "mounts[0].path: 'a' is no place to mount"),
        ("mounts: [{path: /a, volume: v, subpath: ../b}]", "'../b' leaves its source"),
        ("files: [{path: /.gpuyard/helper, content: x}]", "is gpuyard's own"),
        ("files: [{path: /a, content: x, mode: 999}]", "'999' is not a mode"),
        ("readiness: {tcp: 1, http: 2}", "exactly one kind"),
        ('liveness: {http: 1, headers: {A: "x\\r\\nB: y"}}', "not one line of ASCII"),
        ("liveness: {tcp: 1, interval_seconds: 0}", "0.1 or more"),
    ],
)
def test_a_bad_field_gets_its_line(cli, field, expected):
    text = f"containers:\n- image: app\n  {field}\n"
    stderr = cli("apply", "-f", "-", input=text, status=2).stderr
    assert stderr.startswith("gpuyard: stdin:3: containers[0].")
    assert expected in stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--image", "../containers/x"], "--image: "),
        (["--image", "app", "-v", "/a:/b:rx"], "--volume: "),
        (["--image", "app", "-p", "80:x"], "--publish: "),
        (["--image", "app", "-m", "1"], "--memory: "),
        (["--image", "app", "--gpu-memory", "1"], "--gpu-memory: "),
        (["--image", "app", "-l", "gpuyard.id=1"], "--label: "),
        (["--privileged", "true"], "--privileged: the local backend cannot honour"),
    ],
)
def test_a_bad_flag_is_named(cli, flags, expected):
    assert cli("run", *flags, status=2).stderr.startswith(f"gpuyard: {expected}")


@pytest.mark.parametrize(
    ("facts", "fields", "expected"),
    [
        (replace(PODMAN, unenforced=("memory",)), {"memory": "1Gi"}, "memory: Podman 5.8 cannot"),
        (PODMAN, {"cluster_resources": {"rdma/hca": "1"}}, "cluster_resources: Podman .* has none"),
        (replace(PODMAN, rootless=True), {"ulimits": {"core": 0}}, "ulimits: rootless Podman"),
        (PODMAN, {"mounts": [Mount(path="/a,ro=false", volume="v")]}, "a path with ',' in it"),
        (PODMAN, {"cpus": 5}, "cpus: this host has only 4"),
        (PODMAN, {"env": {"NVIDIA_VISIBLE_DEVICES": "all"}}, "gpuyard sets NVIDIA_VISIBLE"),
        (PODMAN, {"args": ["caf\udce9"]}, "args: is not UTF-8"),
    ],
)
def test_what_an_engine_would_drop_is_refused_by_name(facts, fields, expected):
    with pytest.raises(gpuyard.InvalidInput, match=expected):
        validate.check(Workload(containers=[Container(image="app", **fields)]), facts)


def test_rootless_podman_keeps_the_users_groups():
    target = plan.Target(
        engine=replace(PODMAN, rootless=True), injection=InjectionMethod(), log_bytes=1 << 20
    )
    who = plan.Identity(id="0" * 16, name="w", grace_seconds=1)
    workload = Workload(containers=[Container(image="app")])
    planned = plan.plan(workload, who, target, {"main": ContainerEdits(env={}, groups=(106,))})
    (config,) = (request["HostConfig"] for request in planned.requests.values())
    assert config["Annotations"] == {"run.oci.keep_original_groups": "1"}
    assert "GroupAdd" not in config


def test_constructors_check_their_input():
    for make in (
        lambda: Container(image="app", privileged="no"),
        lambda: Container(image="app", mounts=["/a:/b"]),
        lambda: Check(tcp=80, delay_seconds=None),
        lambda: Workload(containers=[Container(image="app")], host_network="false"),
    ):
        with pytest.raises(gpuyard.InvalidInput):
            make()


def test_port_notation():
    def short(text):
        return [
            (p.address, p.host_port, p.container_port, p.protocol) for p in parse_ports(text, "")
        ]

    assert short("22:22") == [("", 22, 22, "tcp")]
    assert short("127.0.0.1::53/UDP") == [("127.0.0.1", None, 53, "udp")]
    assert short("[::1]:90-91:80-81") == [("::1", 90, 80, "tcp"), ("::1", 91, 81, "tcp")]


def test_the_default_registry_is_only_for_images_without_one():
    names = "app:1", "team/app", "reg.local/app:1", "localhost/app", "reg:5000/app"
    assert [full_name(name, "mirror.local") for name in names] == [
        "mirror.local/app:1",
        "mirror.local/team/app",
        *names[2:],
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"HF_TOKEN": "x", "MAX_TOKENS_SEEN": "9"}, {"HF_TOKEN": "***", "MAX_TOKENS_SEEN": "9"}),
        (["AWS_SECRET_ACCESS_KEY=a b", "PATH=/bin"], ["AWS_SECRET_ACCESS_KEY=***", "PATH=/bin"]),
        (
            ["--api-key", "x", "--token=x", "--port", "1"],
            ["--api-key", "***", "--token=***", "--port", "1"],
        ),
        ("DB=postgres://me:p@ss@db/x", "DB=postgres://me:***@db/x"),
        ("postgres://u:p/ss@h/db http://h:80/a@b", "postgres://u:***@h/db http://h:80/a@b"),
        (
            ["SECRET_KEY_BASE=x", "MYSQL_PWD=x", "PWD=/"],
            ["SECRET_KEY_BASE=***", "MYSQL_PWD=***", "PWD=/"],
        ),
        ("curl -H 'Authorization: Bearer x'", "curl -H 'Authorization: Bearer ***'"),
        ("git clone https://x@host/r", "git clone https://***@host/r"),
        ("U=https://host/f?sig=x&a=1&api_key=x", "U=https://host/f?sig=***&a=1&api_key=***"),
        ("export TOKEN='a b'; serve --password x", "export TOKEN=***; serve --password ***"),
        ({"Authorization": "Bearer x"}, {"Authorization": "***"}),
    ],
)
def test_masking(given, expected):
    assert masked(given) == expected


@pytest.fixture
def nodes(cli, sysfs):
    cli.env["GPUYARD_SYSROOT"] = str(sysfs.root)
    sysfs.write("dev", **dict.fromkeys(["nvidiactl", *(f"nvidia{n}" for n in range(8))], ""))
    return sysfs.root / "var/run/cdi"


def test_cdi_generate_rewrites_only_on_change_and_spares_the_vendors_spec(cli, sysfs, nodes):
    path = nodes / "gpuyard-nvidia.com-gpu.json"
    assert cli("cdi", "generate").stdout == f"{path}\n"
    inode = path.stat().st_ino
    cli("cdi", "generate")
    assert path.stat().st_ino == inode
    (sysfs.root / "dev/nvidia7").unlink()
    cli("cdi", "generate")
    assert (path.stat().st_ino != inode, list(nodes.iterdir())) == (True, [path])
    assert len(json.loads(path.read_text())["devices"]) == 7 * 2 + 1

    (nodes / "nvidia.yaml").write_text("kind: nvidia.com/gpu\ndevices: []")
    assert "nvidia.yaml already defines" in cli("cdi", "generate", status=1).stderr


def test_a_hosts_cdi_entry_is_matched_by_its_nodes_and_never_by_its_index(sysfs, nodes):
    host = gpuyard.detect(simulate="dgx-h100")
    entries = {"0": [1], "1": [0], "all": range(8), host.devices[2].id: [3]}
    paths = {name: [{"path": f"/dev/nvidia{n}"} for n in each] for name, each in entries.items()}
    lines = [f"- {{name: {k}, containerEdits: {{deviceNodes: {v}}}}}" for k, v in paths.items()]
    sysfs.write(
        "var/run/cdi", **{"n.yaml": "\n".join(["kind: nvidia.com/gpu", "devices:", *lines])}
    )
    sysfs.write("var/run/cdi", **{"broken.json": "{"})
    specs = [spec for _, spec in cdi.read_specs([str(nodes)], "nvidia.com/gpu")]
    found = [
        cdi.name_in(specs, card, host, HostFiles(host, None, VENDORS)) for card in host.devices[:3]
    ]
    assert found == ["nvidia.com/gpu=1", "nvidia.com/gpu=0", None]
