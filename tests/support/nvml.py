"""Building and feeding the stand-in NVML."""

import os
from importlib.metadata import files
from pathlib import Path

from tests.support.compiler import compile_library

MIB = 1 << 20
NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = (
    "!3",
    "!4",
    "!15",
    "!18",
    "!999",
)
# Each one's number in nvml.h, and the id that A100 and H100 give it.
_MIG_PROFILES = {
    "1g.10gb": (0, 19),
    "2g.20gb": (1, 14),
    "3g.40gb": (2, 9),
    "4g.40gb": (3, 5),
    "7g.80gb": (4, 0),
    "1g.20gb": (9, 15),
}


def build(folder, process_api=3, state_path=None):
    header = next(f.locate() for f in files("nvidia-nvml-dev") if f.name == "nvml.h")
    source = Path(__file__).with_name("nvml_standin.c")
    flags = ["-Wno-deprecated-declarations", f"-I{header.parent}"]
    flags += [f"-DPROCESS_API={process_api}", "-Wl,-soname,libnvidia-ml.so.1"]
    flags += [f'-DSTATE_PATH="{state_path}"'] if state_path else []
    compile_library(folder / "libnvidia-ml.so.1", source, *flags)
    return folder


def card(index, memory_mib=81559, used_mib=0, reserved_mib=479, **overrides):
    """A plain healthy card. An override of None makes that query unsupported."""
    return {
        "name": "NVIDIA H100 80GB HBM3",
        "uuid": f"GPU-{0xAAAA0000 + index:08x}-1111-2222-3333-444444444444",
        "pci": f"00000000:{0x1A + index:02X}:00.0",
        "minor": index,
        "memory": (memory_mib * MIB, reserved_mib * MIB, used_mib * MIB),
        "utilization": 0,
        "celsius": 30,
        "ecc": 0,
        "compute": processes(),
    } | overrides


def mig_card(index, model, **overrides):
    """In MIG mode and empty, with the profiles of a simulated card, and one with media engines."""
    rows = {"mig": 1, "mig_slots": 7, "name": model.name}
    for profile in model.layout.profiles:
        number, profile_id = _MIG_PROFILES[profile.name]
        mib, starts = profile.memory_bytes // MIB, sum(1 << start for start in profile.starts)
        figures = profile_id, int(profile.name[0]), profile.compute_units, mib, profile.size, starts
        rows[f"profile{number}"] = *figures, profile.name
    rows["profile7"] = 20, *rows["profile0"][1:-1], "1g.10gb+me"
    return card(index, model.memory_bytes // MIB, **rows | overrides)


def processes(*pids_and_mib):
    return (len(pids_and_mib), *(n for pid, mib in pids_and_mib for n in (pid, mib * MIB)))


def write_state(path, cards, **system):
    """`cards` are dicts of the stand-in's keys; "instances" maps MIG slots to such dicts."""
    rows = {"driver": "580.95.05", "cuda": 13000, "count": len(cards)} | system
    for index, values in enumerate(cards):
        rows |= {f"{index}.{key}": value for key, value in values.items() if key != "instances"}
        for slot, instance in values.get("instances", {}).items():
            rows |= {f"{index}.{slot}.{key}": value for key, value in instance.items()}
    lines = (
        f"{key} {' '.join(map(str, value)) if isinstance(value, tuple) else value}\n"
        for key, value in rows.items()
        if value is not None
    )
    draft = path.with_suffix(".new")
    draft.write_bytes(os.fsencode("".join(lines)))
    draft.replace(path)
