"""CPUs and RAM of local jobs."""

import os
import sys

RAM_MIB = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def test_a_job_waits_for_ram_and_for_cpus_though_cards_are_free(cli):
    most = f"{RAM_MIB * 2 // 3}Mi"
    cli.hold("a", "--memory", most, "--cpus", os.cpu_count())
    assert "RAM" in cli("run", "--no-wait", "--memory", most, "--", "true", status=75).stderr
    assert "CPU" in cli("run", "--no-wait", "--gpus=0", "--cpus=1", "--", "true", status=75).stderr
    cli("run", "-d", "--name", "b", "--cpus", "0.5", "--", "printenv", "OMP_NUM_THREADS")
    cli("run", "--no-wait", "--", "true")
    status = cli.json("get", "a")
    assert (status["cpus"], status["memory_bytes"]) == (os.cpu_count(), RAM_MIB * 2 // 3 << 20)
    assert status["enforcement"].startswith("CPUs are booked, not enforced; RAM is checked")
    cli.finish("a")
    assert cli("logs", "-f", "b").stdout == "1\n"


def test_more_than_the_host_has_is_refused(cli):
    for flag, amount in (("--memory", f"{RAM_MIB + 1}Mi"), ("--cpus", os.cpu_count() + 1)):
        assert f"{flag}: this host has only" in cli("run", flag, amount, "true", status=2).stderr


def test_a_job_that_outgrows_its_ram_is_stopped(cli):
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    code = (
        "import sys, time; kept = b'x' * (int(sys.argv[1]) << 20); time.sleep(float(sys.argv[2]))"
    )
    cli("run", "--memory", "100Mi", "--", sys.executable, "-c", code, 20, 0.5)
    flags = "--name", "j", "--memory", "100Mi"
    result = cli("run", *flags, "--", sys.executable, "-c", code, 200, 600, status=None)
    assert "over its 100 MiB of RAM" in result.stderr
    assert cli.json("get", "j")["reason"] == "out_of_memory"
