"""How the rules for a user, their groups and everyone combine."""

import grp
import math
import os

import pytest

from gpuyard.inputs.rules import Allowance, Rules, parse_rules
from gpuyard.model.errors import InvalidField, InvalidInput


@pytest.fixture
def parse(tmp_path):
    def parse(text):
        (tmp_path / "rules.toml").write_text(text)
        return parse_rules(str(tmp_path / "rules.toml"))

    return parse


def test_a_users_own_key_wins_and_then_their_most_generous_groups(parse):
    rules = parse(
        """
        max_devices = 4
        max_queued = 100
        max_priority = -1
        idle_limit = "1h"
        [groups.guests]
        max_devices = 1
        weight = 0.5
        idle_limit = "10m"
        [groups.staff]
        weight = 2
        idle_limit = "none"
        [users.ann]
        weight = 1.5
        """
    )
    common = {"max_queued": 100, "max_priority": -1}
    assert rules.of_member(["cy"], []) == Allowance(devices=4, idle_seconds=3600, **common)
    both = "guests", "staff"
    assert rules.of_member(["bob"], both) == Allowance(devices=1, weight=2, **common)
    assert rules.of_member(["ann"], both).weight == 1.5


def test_a_unix_group_is_found_by_name_or_gid(parse):
    for group in (grp.getgrgid(os.getgid()).gr_name, os.getgid()):
        rules = parse(f'[groups."{group}"]\nmax_queued = 0')
        assert (rules.of(os.getuid()).max_queued, rules.of(61000).max_queued) == (0, None)


@pytest.mark.parametrize(
    "line",
    [
        "weight = 0",
        "weight = nan",
        'weight = "none"',
        "max_queued = -1",
        "max_priority = 1.5",
        "idle_limit = 5",
    ],
)
def test_a_bad_value_is_named_with_its_line(parse, line):
    with pytest.raises(InvalidInput, match=f"rules.toml:2: groups.lab.{line.split()[0]}"):
        parse(f"[groups.lab]\n{line}")


def test_no_time_limit_is_for_those_who_have_no_maximum():
    assert Rules(default_time_limit="1h").of(0).time_limit_seconds(math.inf) is None
    with pytest.raises(InvalidField, match="more than the 1d"):
        Rules(max_time_limit="1d").of(0).time_limit_seconds(math.inf)
