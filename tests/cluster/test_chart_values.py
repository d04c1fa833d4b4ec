"""The chart's schema, against its values and the configuration that they become."""

import json
import re

import fastjsonschema
import msgspec
import pytest
import yaml

from gpuyard.cluster.config import Autoscaler, Choosing, Config, Defaults, NodeTerms
from tests.support.kube import ROOT, VALUES

SCHEMA = json.loads((ROOT / "deploy/chart/values.schema.json").read_text())


def test_the_charts_schema_takes_every_value_and_every_field():
    for values in (yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text()), VALUES):
        fastjsonschema.validate(SCHEMA, values)
    assert set(SCHEMA["properties"]["config"]["properties"]) == set(Config.__struct_fields__)
    assert set(SCHEMA["definitions"]["node"]["properties"]) == set(NodeTerms.__struct_fields__)


def test_the_values_explain_every_field_with_its_real_default():
    text = (ROOT / "deploy/chart/values.yaml").read_text()
    shown = yaml.safe_load(re.sub(r"(?m)^  # (?=[a-z_]+: )", "  ", text))["config"]
    assert msgspec.convert(shown, Config) == Config()
    fields = (
        x for kind in (Config, Autoscaler, Choosing, Defaults) for x in kind.__struct_fields__
    )
    assert [name for name in fields if not re.search(rf"`{name}`|\b{name}: ", text)] == []


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"devicePlugin": {"deviceSplitCount": 4}}, "devicePlugin"),
        ({"agent": {"simulat": "dgx-h100"}}, "simulat"),
        ({"agent": {"simulate": True}}, "agent.simulate"),
        ({"config": {"mode": "share"}}, "config.mode"),
        ({"config": {"nodes": {"n": {"split_count": 0}}}}, "split_count"),
        ({"scheduler": {"retryAfter": "15"}}, "retryAfter"),
        ({"metrics": {"hamiNames": "current"}}, "hamiNames"),
    ],
)
def test_the_charts_schema_names_a_mistake(values, named):
    with pytest.raises(fastjsonschema.JsonSchemaValueException, match=named):
        fastjsonschema.validate(SCHEMA, values)
