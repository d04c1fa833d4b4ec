"""The peak and the refusals that a usage file keeps after its processes have gone."""

import pytest

from gpuyard.access import counters
from tests.support.gpu import CONTEXT_MIB


def record_mib(rig):
    (path,) = rig.share_folder().glob("usage/*")
    found = counters.charged(str(path))
    assert (found.memory_bytes, found.processes) == (0, 0)
    return found.peak_bytes >> 20, found.refusals, found.wanted_bytes >> 20


@pytest.mark.parametrize("kind", ["plain", "async", "vmm", "graph", "array"])
def test_the_peak_and_each_refusal_outlast_the_process(rig, kind):
    rig.cli.hold("w", *rig.flags())
    commands = f"take {kind} 512 take {kind} 2048 take {kind} 1024 free take {kind} 256"
    assert rig.beside(commands) == ["1 0", "0 2", "0 2", "freed", "1 0"]
    assert record_mib(rig) == (CONTEXT_MIB + 512, 2, CONTEXT_MIB + 512 + 2048)


def test_the_peak_is_of_processes_that_live_at_once(rig):
    rig.cli.hold("w", *rig.flags(memory="2Gi"))
    pair = [rig.start_beside("take plain 200 pause") for _ in range(2)]
    for running in pair:
        running.until_pause()
    for running in pair:
        running.process.communicate()
    assert record_mib(rig) == (2 * (CONTEXT_MIB + 200), 0, 0)
    rig.beside("take plain 600")
    assert record_mib(rig) == (CONTEXT_MIB + 600, 0, 0)
