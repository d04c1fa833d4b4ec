"""Callers that look again and again at a vendor whose library is in a folder of its own."""

import signal
import sys

from tests.support.vendors import cards

PRELUDE = """
import json, os, signal, subprocess, sys, time, gpuyard
from gpuyard.hardware import forkserver
from gpuyard.system import procfs

def look():
    found = gpuyard.detect()
    (own,) = (each for each in found.vendors if each.vendor == "ascend")
    return own.reason or len(found.devices)

def children():
    return [x.pid for x in procfs.all_processes() if x.parent == os.getpid() and not x.exited]

def state(old, new):
    with open("ascend.txt") as file:
        text = file.read()
    with open("ascend.txt", "w") as file:
        file.write(text.replace(old, new))

def until_gone(pid):
    while (process := procfs.stat(pid)) and not process.exited:
        time.sleep(0.01)
"""


def test_one_child_serves_every_look_through_faults_and_a_new_driver(vendor_host, sysfs, tmp_path):
    cli = vendor_host.install("ascend", cards(2))
    cli.env["GPUYARD_DRIVER_TIMEOUT_SECONDS"] = "1"
    (tmp_path / "ascend.txt.hang").touch()
    script = """
os.set_inheritable(os.open("ascend.txt", os.O_RDONLY), True)
assert (look(), children()) == (2, [])
assert look() == 2
(pid,) = children()
assert sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"]
assert "libdcmi" not in open(f"/proc/{pid}/maps").read()
state("0.celsius 41", "0.celsius !crash")
seen = [look()]
state("!crash", "41")
seen.append(look())
os.rename(sys.argv[1], "library")
with open(sys.argv[1], "w") as file:
    file.write("half installed")
seen.append(look())
os.rename("library", sys.argv[1])
seen.append(look())
state("0.celsius 41", "0.celsius !hang")
seen.append(look())
assert children() == [pid]
print(json.dumps(seen))
"""
    seen = cli.python(PRELUDE + script, sysfs.root / "usr/local/dcmi/libdcmi.so")
    assert "dcmi_get_device_temperature crashed" in seen[0]
    assert "does not load" in seen[2]
    assert "dcmi_get_device_temperature timed out after 1 s" in seen[4]
    assert seen[1] == seen[3] == 2


def test_a_fork_server_is_replaced_when_lost_is_never_shared_and_ends(vendor_host):
    cli = vendor_host.install("ascend", cards(2))
    script = """
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
look(), look()
(first,) = children()
if not (fork := os.fork()):
    os._exit(int(look() != 2 or len(children()) != 1))
assert (os.waitpid(fork, 0)[1], look(), children()) == (0, 2, [first])

os.kill(first, signal.SIGKILL)
until_gone(first)
assert look() == 2 and procfs.stat(first) is None

(second,) = children()
os.closerange(3, 100)
files = [open(f"own{at}", "w+") for at in range(6)]
until_gone(second)
forkserver.IDLE_SECONDS = 0.2
assert look() == 2
assert [os.fstat(file.fileno()).st_size for file in files] == [0] * 6
for pid in children():
    until_gone(pid)

forkserver.IDLE_SECONDS = 600
assert look() == 2
os.environ["STANDIN_FOLDER"] = "/nowhere"
print(json.dumps(look()))
"""
    assert "init failed" in cli.python(PRELUDE + script)


def test_a_keeper_ends_its_own_and_does_not_wait_for_it_as_for_the_workload(vendor_host):
    cli = vendor_host.install("ascend", cards(1))
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    # The workload ends once its keeper has a fork server, which a SIGTERM would not end.
    script = """
import os, time
from gpuyard.system import procfs
def siblings():
    return {x.pid for x in procfs.all_processes() if x.parent == os.getppid()} - {os.getpid()}
while not any("forkserver" in (procfs.read_text(f"/proc/{x}/cmdline") or "") for x in siblings()):
    time.sleep(0.02)
"""
    cli.env["GPUYARD_GRACE_SECONDS"] = "3600"
    words = "run", "--gpu-memory", "1Gi", "--", sys.executable, "-c", script
    cli(*words, preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
