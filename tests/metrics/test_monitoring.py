"""The dashboard, the alerts and the unit that ship in deploy/monitoring."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from gpuyard.metrics import families
from gpuyard.metrics.page import Family
from tests.cluster.conftest import free_port
from tests.support.cli import GPUYARD, Cli, eventually
from tests.support.kube import ROOT
from tests.support.metrics import PROGRAMS, assert_promtool_passes, get

FOLDER = ROOT / "deploy/monitoring"
FAMILIES = [each for each in vars(families).values() if isinstance(each, Family)]
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
needs_lab = pytest.mark.skipif(
    not os.environ.get("GPUYARD_TEST_LAB"), reason="GPUYARD_TEST_LAB names no lab; run `make e2e`"
)


def test_every_metric_and_label_that_they_use_exists():
    known = {each.name: {*each.labels, "instance"} for each in FAMILIES}
    known |= {f"{x.name}_bucket": {*x.labels, "le"} for x in FAMILIES if x.kind == "histogram"}
    texts = [f"{each['expr']} {each.get('legendFormat', '')}" for each in TARGETS]
    texts += [f"{rule['expr']} {rule['annotations']['summary']}" for rule in RULES]
    texts += [each["query"] for each in DASHBOARD["templating"]["list"][1:]]
    for text in texts:
        selectors = re.findall(r"(gpuyard_\w+)(?:\{(.*?)\})?", text)
        for name, matchers in selectors:
            assert set(re.findall(r"(\w+)[=!]", matchers)) <= known[name], text
        named = re.findall(
            r"\b(?:by|on|ignoring) \((.*?)\)|\{\{(\w+)|\$labels\.(\w+)|, (\w+)\)$", text
        )
        labels = set(re.findall(r"\w+", " ".join(map(" ".join, named))))
        assert selectors
        assert labels <= set().union(*(known[name] for name, _ in selectors)), text


def test_the_manual_has_every_metric_and_alert():
    page = (ROOT / "docs/metrics.md").read_text()
    names = [x.name.removeprefix("gpuyard_") for x in FAMILIES] + [x["alert"] for x in RULES]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize(("name", "flag"), [("metrics", "--once"), ("web", "--help")])
def test_a_systemd_unit_is_valid_and_its_command_is_taken(cli, tmp_path, name, flag):
    unit = tmp_path / f"gpuyard-{name}.service"
    text = (FOLDER / unit.name).read_text()
    unit.write_text(text.replace("/usr/local/bin/gpuyard", GPUYARD))
    assert unit.name not in Cli(tmp_path, cli.env, ["systemd-analyze"])("verify", unit).stderr
    cli(*re.search("ExecStart=(.*)", text)[1].split()[1:], flag)


@pytest.mark.e2e
@needs_lab
def test_with_promtool_and_prometheus(busy_host, exporter, tmp_path):
    assert_promtool_passes(exporter.scrape().text)
    rules = FOLDER / "alerts.yaml"
    subprocess.run([PROGRAMS / "promtool", "check", "rules", "--lint-fatal", rules], check=True)
    cases = Path(__file__).with_name("alerts_test.yaml")
    subprocess.run([PROGRAMS / "promtool", "test", "rules", cases], check=True)

    job = {"job_name": "gpuyard", "static_configs": [{"targets": [f"127.0.0.1:{exporter.port}"]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()
    server = Cli(tmp_path, busy_host.env, [PROGRAMS / "prometheus"])
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    busy_host.started.append(server.start(*flags, f"--web.listen-address=127.0.0.1:{port}"))

    def query(text):
        given = urlencode({"query": re.sub(r"\$\w+", ".*", text)})
        return json.loads(get(port, f"/api/v1/query?{given}")[1])["data"]["result"]

    def has_scraped_twice():
        with suppress(OSError, ValueError):
            return query("count_over_time(gpuyard_queue_length[1m]) > 1")

    eventually(has_scraped_twice)
    # No kernel runs here, so no compute is metered.
    empty = [each["expr"] for each in TARGETS if not query(each["expr"])]
    assert [each for each in empty if "compute_used" not in each] == []
    firing = {rule["alert"]: query(rule["expr"]) for rule in RULES}
    (idle,) = firing.pop("GpuyardReservedButIdle")
    assert idle["metric"]["index"] == "2"
    assert not any(firing.values())
