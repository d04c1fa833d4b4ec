"""AMD's compute shares: ranges of compute units, and the mask that names them."""

import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.access.edits import edits_for
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.requests import Gpus, Request
from gpuyard.placement.allocator import place
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal
from tests.support.compiler import compile_library

ID_LIST = r"\d+(-\d+)?(,\d+(-\d+)?)*"


def read_mask(text):
    """By the grammar in ROCr's flag.cpp. What it would drop without a word fails here."""

    def ids(listed):
        assert re.fullmatch(ID_LIST, listed)
        spans = [[int(end) for end in each.split("-")] for each in listed.split(",")]
        assert all(span[0] <= span[-1] for span in spans)
        found = [each for span in spans for each in range(span[0], span[-1] + 1)]
        assert len(found) == len(set(found))
        return found

    masks = {}
    for each in text.split(";") if text else ():
        gpus, units = each.split(":")
        for gpu in ids(gpus):
            assert gpu not in masks
            masks[gpu] = set(ids(units))
    return masks


@given(
    shape=st.sampled_from([(304, 8), (228, 6), (104, 1), (96, 2), (54, 2), (2, 2)]),
    steps=st.lists(st.tuples(st.integers(1, 100), st.integers(1, 3), st.booleans()), max_size=25),
)
def test_masks_are_well_formed_aligned_and_disjoint_as_shares_come_and_go(shape, steps):
    units, group = shape
    inventory = BUILTIN_HOSTS["mi300x"]()
    cards = [
        replace(c, compute_units=units, compute_unit_group=group) for c in inventory.devices[:3]
    ]
    inventory = replace(inventory, devices=tuple(cards))
    host, living = Host(inventory), []
    for percent, count, frees_one in steps:
        if frees_one and living:
            living.pop(percent % len(living))
        uses = {}
        for grants, _ in living:
            host.book(uses, grants, "other")
        grants = place(host, uses, Request(count=count, memory_bytes=1, compute_percent=percent))
        if isinstance(grants, Refusal):
            continue
        env = edits_for(grants, Gpus(), inventory, VENDORS, "numbers").env
        masks, seen = read_mask(env["HSA_CU_MASK"]), env["ROCR_VISIBLE_DEVICES"].split(",")
        assert sorted(masks) == list(range(count))
        for mask in masks.values():
            assert len(mask) == max(units // group * percent // 100, 1) * group
            assert max(mask) < units
            assert mask == {unit // group * group + at for unit in mask for at in range(group)}
        own = {(seen[at], unit) for at, mask in masks.items() for unit in mask}
        assert all(own.isdisjoint(taken) for _, taken in living)
        living.append((grants, own))


def mask_of(cli, *flags):
    return cli("run", *flags, "printenv", "HSA_CU_MASK").stdout.strip()


def test_ranges_are_booked_numbered_as_the_workload_sees_and_absent_for_a_whole_card(cli):
    cli.env |= {"GPUYARD_SIMULATE": "mi300x", "HSA_CU_MASK": "0:1"}
    cli.hold("w", "--device", "5", "--gpu-compute", "25")
    assert cli.json("get", "w")["grants"][0]["compute_units"] == "0-71"
    assert (
        mask_of(cli, "--gpus", "2", "--device", "3,5", "--gpu-compute", "50") == "0:0-151;1:72-223"
    )
    assert mask_of(cli) == mask_of(cli, "--gpu-memory", "1Gi") == ""
    assert mask_of(cli, "-e", "HSA_CU_MASK=0:4-7") == "0:4-7"
    own = "--gpu-compute", "5", "-e", "HSA_CU_MASK=0:0-303", "true"
    assert "sets it itself" in cli("run", *own, status=2).stderr


def test_rdna_cards_give_pairs(bare_cli, sysfs):
    sysfs.amd_card(1, 110000, 1 << 34)
    bare_cli.env["GPUYARD_SYSROOT"] = str(sysfs.root)
    assert mask_of(bare_cli, "--gpu-compute", "1") == "0:0-1"


def test_hip_reports_the_units_of_the_mask(rig):
    code = """
from ctypes import *
hip, count, other, properties = CDLL("libamdhip64.so.7"), c_int(), c_int(), (c_int * 368)()
hip.hipDeviceGetAttribute(byref(count), 63, 0), hip.hipDeviceGetAttribute(byref(other), 62, 0)
hip.hipGetDevicePropertiesR0600(properties, 0)
print(count.value, properties[388 // 4], other.value)
"""
    words = "-e", f"LD_LIBRARY_PATH={rig.standins}", "--", sys.executable, "-c", code
    assert rig.cli("run", *rig.flags("hip"), "--gpu-compute", "25", *words).stdout == "76 76 7\n"
    assert rig.cli("run", *rig.flags("hip"), *words).stdout == "304 304 7\n"


@pytest.mark.parametrize(
    ("kept", "mask"),
    [
        ("names", "0:0-151;1:72-223"),
        ("names[1:]", "0:72-223"),
        ("names[::-1]", "0:72-223;1:0-151"),
        ("['1']", "0:72-223"),
        ("['GPU-0123456789abcdef', names[0]]", "1:0-151"),
    ],
)
def test_a_mask_stays_with_its_card_when_a_launcher_narrows_the_devices(cli, tmp_path, kept, mask):
    """The stand-in ROCr shows the variable as it finds it when it starts."""
    (source := tmp_path / "rocr.c").write_text(
        "int puts(const char *); char *getenv(const char *);"
        'int hsa_init() { return puts(getenv("HSA_CU_MASK")) < 0; }'
    )
    compile_library(library := tmp_path / "libhsa-runtime64.so.1", source)
    cli.env["GPUYARD_SIMULATE"] = "mi300x"
    cli.hold("w", "--device", "5", "--gpu-compute", "25")
    code = f"""
import ctypes, os
rocr, names = ctypes.CDLL("{library}"), os.environ["ROCR_VISIBLE_DEVICES"].split(",")
os.environ["ROCR_VISIBLE_DEVICES"] = ",".join({kept})
rocr.hsa_init()
"""
    flags = "--gpus", "2", "--device", "3,5", "--gpu-compute", "50"
    assert cli("run", *flags, "--", sys.executable, "-c", code).stdout == f"{mask}\n"
