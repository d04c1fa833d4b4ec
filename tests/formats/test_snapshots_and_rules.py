"""Each version of a snapshot and of the rules opens in this release."""

from pathlib import Path

import pytest

import gpuyard
from tests.host.test_rules import write_rules

SAMPLES = Path(__file__).parent


def test_version_2_snapshot():
    (card,) = gpuyard.detect(simulate=SAMPLES / "v2/snapshot.json").devices
    assert (card.bookable_bytes >> 20, card.compute_mode) == (81080, "exclusive_process")
    facts = [(each.also_draws, each.utilization_percent) for each in card.reading.processes]
    assert facts == [(True, 0), (False, 70)]


@pytest.mark.parametrize(("version", "overbook_status"), [("v1", 0), ("v2", 2), ("v3", 2)])
def test_rules(cli, version, overbook_status):
    write_rules((SAMPLES / version / "rules.toml").read_text())
    assert "may hold 2 devices at once" in cli("run", "--gpus", 3, "true", status=2).stderr
    cli("run", "--overbook", "--device", 0, "true", status=overbook_status)
