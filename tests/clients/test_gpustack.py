"""GPUStack, unchanged, with deploy/gpustack-runtime in place of gpustack-runtime."""

import ast
import json
import tomllib
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement

import gpuyard
from tests.clients.cards import PROGRAMS
from tests.clients.install import ROOT
from tests.support.cli import Cli

VLLM = b"""#!/bin/sh
echo "$@"; env; echo ready
trap exit TERM; sleep 600 & wait
"""
MODEL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


@pytest.fixture
def python(bare_cli, clients):
    bare_cli.env["HF_HUB_OFFLINE"] = "1"
    return Cli(bare_cli.folder, bare_cli.env, [clients / "gpustack/bin/python"])


@pytest.fixture
def worker(python):
    return lambda *words: json.loads(python(PROGRAMS / "gpustack_worker.py", *words).stdout)


def test_its_pins_suit_gpuyard_and_the_replacement(gpustack_packages):
    installed = {each.name: each for each in distributions(path=[str(gpustack_packages)])}
    assert installed["gpustack-runtime"].version.endswith("+gpuyard")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = *project["dependencies"], *project["optional-dependencies"]["runners"]
    wanted = map(Requirement, (*ours, *installed["gpustack"].requires))
    checked = [
        (x.name, installed[x.name].version in x.specifier) for x in wanted if x.name in installed
    ]
    assert checked.count(("gpustack-runner", True)) == 2 and ("gpustack-runtime", True) in checked
    assert [name for name, is_met in checked if not is_met] == []


def test_every_name_that_it_imports_exists(gpustack_packages, python):
    sources = (path.read_text() for path in (gpustack_packages / "gpustack").rglob("*.py"))
    trees = [ast.parse(text) for text in sources if "gpustack_runtime" in text]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imports = {ast.unparse(x) for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)}
    imports = [line for line in imports if "gpustack_runtime" in line]
    attributes = {ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute)}
    settings = [line for line in attributes if line.startswith("runtime_envs.")]
    assert len(imports) > 20 and settings
    python("-c", "\n".join([*imports, *settings, "assert 'gpuyard' in Container.__module__"]))


@pytest.mark.xdist_group("docker26")
def test_its_detector_lists_mig_instances_where_an_engine_runs_them(docker, bare_cli, worker):
    bare_cli.env["GPUYARD_SIMULATE"] = "a100-mig"
    cards = gpuyard.detect(simulate="a100-mig").devices
    usable = [device for card in cards for device in card.partitions or [card]]
    assert len(usable) > len(cards)
    assert [(x["type"], x["index"], x["uuid"], x["memory"]["total"]) for x in worker("detect")] == [
        ("cuda", x.index, x.id, x.memory_bytes >> 20 << 20) for x in usable
    ]


@pytest.mark.xdist_group("docker26")
def test_it_starts_vllm_on_its_cards_reads_the_log_and_clears_it_away(docker, bare_cli, worker):
    bare_cli.env |= {"GPUYARD_SIMULATE": "dgx-h100", "GPUYARD_REGISTRY_PASSWORD": "hunter2"}
    (model := bare_cli.folder / "models/tiny").mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(MODEL))
    programs = dict.fromkeys(("bin/sh", "bin/env", "bin/sleep"), docker.busybox())
    image = docker.make_image("localhost/vllm", programs | {"bin/vllm": VLLM}, "ENV PATH=/bin")
    name = "Qwen3-Coder-" + "x" * 51 + "-k3x9a"

    seen = worker("serve", name, image, 1, 3)
    command, *variables, _ = seen["log"].splitlines()
    env = dict(line.split("=", 1) for line in variables if "=" in line)
    assert command.startswith(f"serve {model} --tensor-parallel-size 2 ")
    # GPUStack's containers are privileged, so they count the host's cards.
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("1,3", "PCI_BUS_ID")
    assert "hunter2" not in seen["log"]
    assert (seen["listed"], seen["left"]) == ([[name, "Running"]], [])
    assert docker.leftovers() == []
