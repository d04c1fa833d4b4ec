"""The chart's schema, against its values and the configuration that they become."""

import json

import fastjsonschema
import pytest
import yaml

from gpuyard.cluster.config import Config, NodeTerms
from tests.support.kube import ROOT, VALUES

SCHEMA = json.loads((ROOT / "deploy/chart/values.schema.json").read_text())


def test_the_charts_schema_takes_every_value_and_every_field():
    for values in (yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text()), VALUES):
        fastjsonschema.validate(SCHEMA, values)
    assert set(SCHEMA["properties"]["config"]["properties"]) == set(Config.__struct_fields__)
    assert set(SCHEMA["definitions"]["node"]["properties"]) == set(NodeTerms.__struct_fields__)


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
