"""The JSON Schema for editors, judged by a validator that is not ours."""

import json
import re
import runpy
from pathlib import Path

import fastjsonschema
import pytest
import yaml

ROOT = Path(__file__).parents[2]
SCHEMA = ROOT / "docs/workload.schema.json"


@pytest.fixture(scope="module")
def validate():
    return fastjsonschema.compile(json.loads(SCHEMA.read_text()), use_default=False)


def test_the_schema_file_is_current(capsys):
    runpy.run_path(str(ROOT / "tools/workload_schema.py"), run_name="__main__")
    is_current = capsys.readouterr().out == SCHEMA.read_text()
    assert is_current, "run: python tools/workload_schema.py > docs/workload.schema.json"


def test_the_schema_accepts_every_example_and_every_workload_of_the_manual(validate):
    texts = [path.read_text() for path in ROOT.glob("examples/**/*.yaml")]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        texts += re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())
    workloads = [yaml.safe_load(x) for x in texts if re.search(r"(?m)^containers:", x)]
    assert len(workloads) >= 4
    extras = {"$schema": "workload.schema.json", "x-base": {"any": 1}, "labels": None}
    for workload in (*workloads, workloads[0] | extras):
        validate(workload)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("priority:", "priorty:"),
        ("command:", "comand:"),
        ("count:", "cuont:"),
        ("volume:", "volum:"),
        ("never", "nevre"),
        ("all", "every"),
        ("[x]", "x"),
        ("path: /a, ", ""),
    ],
)
def test_the_schema_rejects_a_misspelt_field_or_a_wrong_value(validate, right, wrong):
    mount = "mounts: [{path: /a, volume: a}]"
    text = (
        f"priority: 1\ncontainers: [{{command: [x], pull: never, gpus: {{count: all}}, {mount}}}]"
    )
    validate(yaml.safe_load(text))
    with pytest.raises(fastjsonschema.JsonSchemaValueException):
        validate(yaml.safe_load(text.replace(right, wrong)))
