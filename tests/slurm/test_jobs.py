"""Batch scripts, run as they are written for a cluster."""

import json
import os
import sys

import pytest

from tests.support.cli import eventually

UNTIL_DONE = "while [ ! -e done ]; do sleep 0.05; done"
needs_two_cpus = pytest.mark.skipif(os.cpu_count() < 2, reason="each task books a CPU")


def submit(cli, body, *flags):
    script = f"#!/bin/bash\n{body}\n"
    return cli("sbatch", "--parsable", *flags, input=script).stdout.strip()


def output_of(cli, body, *flags):
    return (cli.folder / f"slurm-{submit(cli, body, '--wait', *flags)}.out").read_text()


def test_a_script_is_copied_and_gets_its_arguments_and_variables(cli):
    text = """#!/bin/bash
#SBATCH --job-name='$(touch hacked) x' --gres=gpu:h100:2
#SBATCH --partition=gpu
#SBATCH -o logs/%x-%j.out -e logs/%j.err
  #SBATCH --time=1
echo "$SLURM_JOB_ID|$SLURM_JOB_NAME|$SLURM_GPUS_ON_NODE|$SLURM_JOB_PARTITION|$SLURM_NTASKS|$1|$2"
module load; cp "$0" copy; echo "$SLURM_SUBMIT_DIR" >&2
#SBATCH --mem=1G
"""
    (cli.folder / "job.sh").write_text(text)
    cli.hold("first", "--gpus", "all")
    cli.env["BASH_FUNC_module%%"] = '() { echo "module $1"; }'
    result = cli("sbatch", "job.sh", "a b", "--time")
    job_id = result.stdout.removeprefix("Submitted batch job ").strip()
    for note in ("job.sh:3: --partition: has no effect", "job.sh:5: is a comm", "job.sh:8: after"):
        assert note in result.stderr
    (cli.folder / "job.sh").write_text("changed")
    cli.finish("first")
    expected = f"{job_id}|$(touch hacked) x|2|gpu||a b|--time\nmodule load\n"
    assert cli("logs", "-f", job_id).stdout == expected
    assert (cli.folder / f"logs/$(touch hacked) x-{job_id}.out").read_text() == expected
    assert (cli.folder / f"logs/{job_id}.err").read_text() == f"{cli.folder}\n"
    assert (cli.folder / "copy").read_text() == text
    assert not (cli.folder / "hacked").exists()


def test_all_that_is_refused_is_named_and_nothing_is_left(cli):
    def refusal(lines):
        script = f"#!/bin/sh\n#SBATCH -o logs/%j\n{lines}\ntrue"
        return cli("sbatch", input=script, status=2).stderr

    refused = refusal("#SBATCH -C a100\n#SBATCH --hold\n#PBS -l ngpus=1")
    assert all(x in refused for x in ("stdin:3: --constraint", "stdin:4: --hold", "stdin:5: "))
    assert "stdin:3: --gres: " in refusal("#SBATCH --gres=gpu:v100:1")
    assert "stdin:3: --cpus-per-task: this host has only" in refusal("#SBATCH -c 9999")
    assert "stdin:3: --dependency: you have no workload" in refusal("#SBATCH -d afterok:7")
    assert "does not begin with #!" in cli("sbatch", input="true\n", status=2).stderr
    assert "/bin/bsah" in cli("sbatch", input="#!/bin/bsah\n", status=127).stderr
    plan = cli("sbatch", "--test-only", "-G3", "-o", "logs/%j", "--wrap", "true").stdout
    assert len(json.loads(plan)["grants"]) == 3
    assert (cli.json("ps", "--all"), (cli.folder / "logs").exists()) == ([], False)


def test_a_job_without_gpus_is_told_so_and_wait_gives_its_status(cli):
    result = cli(
        "sbatch", "-Wo", "out", "--wrap", 'echo "<$CUDA_VISIBLE_DEVICES>"; exit 3', status=3
    )
    assert "asks for no GPU" in result.stderr
    assert (cli.folder / "out").read_text() == "<>\n"


def test_each_task_of_an_array_has_its_own_id_and_files(cli):
    body = "echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID >&2; echo $SLURM_JOB_ID"
    (cli.folder / "errors").write_text("old\n")
    array = int(submit(cli, body, "-W", "-a", "3-7:4%1", "-o", "%3a/out", "-e", "errors"))
    outputs = [(cli.folder / f"{task}/out").read_text() for task in ("003", "007")]
    assert outputs == [f"{array + 1}\n", f"{array + 2}\n"]
    assert (cli.folder / "errors").read_text() == f"old\n{array} 3\n{array} 7\n"
    assert f"{cli.folder}/007/out" in cli("logs", f"{array}[7]").stdout

    body = "echo $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_COUNT"
    later = submit(cli, body, "-W", "--array=1,5")
    assert int(later) > array + 2
    assert (cli.folder / f"slurm-{later}_5.out").read_text() == "1 5 2\n"
    assert cli("logs", f"{later}[1]").stdout == "1 5 2\n"


def test_a_script_keeps_its_bytes_in_an_ascii_locale(cli):
    cli.env |= {"LC_ALL": "C", "PYTHONUTF8": "0"}
    assert output_of(cli, '#SBATCH -J é\necho "ü $SLURM_JOB_NAME"') == "ü é\n"


def test_output_is_truncated_but_not_by_a_later_attempt(cli):
    (out := cli.folder / "out").write_text("an earlier job's long output\n")
    job_id = submit(cli, 'echo "restarts: $SLURM_RESTART_COUNT"', "-W", "-o", "out")
    cli("rerun", job_id)
    cli("wait", job_id)
    submit(cli, "cat", "-W", "-o", "out", "--open-mode=append", "--input=/proc/sys/kernel/ostype")
    assert out.read_text() == "restarts: \nrestarts: 1\nLinux\n"


def test_jobs_of_one_name_depend_on_each_other_and_submit_more(cli):
    first = submit(cli, f"{UNTIL_DONE}; echo 1 >> order", "-J", "same", "-d", "singleton")
    second = submit(cli, "echo 2 >> order; exit 1", "-J", "same", "-d", f"afterok:{first}")
    nested = """sbatch -o last --wrap 'echo "task <$SLURM_ARRAY_TASK_ID>"' --parsable > next"""
    third = submit(cli, f"echo 3 >> order; {nested}", "-J", "same", "-d", "singleton", "-a", "0")
    assert sorted(cli.json("get", third)["after"]) == [first, second]
    (cli.folder / "done").touch()
    cli("wait", third)
    assert (cli.folder / "order").read_text().split() == ["1", "2", "3"]
    assert cli("logs", "-f", (cli.folder / "next").read_text().strip()).stdout == "task <>\n"


def test_a_python_script_can_spawn_itself(cli):
    script = f"""#!{sys.executable}
#SBATCH --output=out
import multiprocessing
def double(x): return 2 * x
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool: print(pool.map(double, [21]))
"""
    cli("sbatch", "--wait", input=script)
    assert (cli.folder / "out").read_text() == "[42]\n"


@needs_two_cpus
def test_srun_starts_each_task_on_its_own_gpus(cli):
    show = "sh -c 'echo $SLURM_STEP_ID $SLURM_PROCID/$SLURM_NTASKS $CUDA_VISIBLE_DEVICES'"
    body = f"""echo $CUDA_VISIBLE_DEVICES; scontrol show hostnames $SLURM_JOB_NODELIST
srun {show} | sort; srun --gpu-bind=none {show} | grep 1/
srun -K sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 600; exit 7'; echo $?
srun -N2 true; scontrol requeue 1; srun nosuch; echo $?"""
    granted, host, *lines = output_of(cli, body, "-n2", "--gpus-per-task=2").splitlines()
    a, b, c, d = granted.split(",")
    assert host == os.uname().nodename.partition(".")[0]
    assert lines[:4] == [f"0 0/2 {a},{b}", f"0 1/2 {c},{d}", f"1 1/2 {granted}", "7"]
    assert [line.split(": ")[1:3] for line in lines if line.startswith("gpuyard")] == [
        ["srun", "--nodes"],
        ["scontrol", "cannot honour 'requeue 1'"],
        ["srun", "nosuch"],
    ]
    assert lines[-1] == "127"


@needs_two_cpus
def test_steps_side_by_side_take_turns_on_the_jobs_gpus(cli):
    work = "mkdir card$CUDA_VISIBLE_DEVICES && sleep 0.5 && rmdir -v card$CUDA_VISIBLE_DEVICES"
    body = f"for i in 1 2 3 4; do srun -n1 --gres=gpu:1 --exact sh -c '{work}' & done; wait"
    lines = output_of(cli, body, "-n2", "-G2").splitlines()
    assert [line.split(":")[0] for line in lines] == ["rmdir"] * 4


@pytest.mark.parametrize(("prefix", "warned"), [("", "step"), ("B:", "script")])
def test_a_signal_reaches_the_steps_or_else_the_script(cli, prefix, warned):
    body = f"""trap 'echo script; touch done' TERM
srun sh -c 'trap "echo step; touch done" TERM; touch ready; {UNTIL_DONE}' & wait; wait"""
    job_id = submit(cli, body, "--time=60", f"--signal={prefix}TERM@600")
    eventually((cli.folder / "ready").exists)
    cli("update", job_id, "--time-limit", "601s")
    cli("wait", job_id)
    assert cli("logs", job_id).stdout == f"{warned}\n"


def test_stop_sends_each_task_one_sigterm(cli):
    task = """import signal, time
signal.signal(signal.SIGTERM, lambda *_: got.append(print("term")))
got = []; open("ready", "w")
while not got: time.sleep(0.02)
time.sleep(0.5)"""
    job_id = submit(cli, f"srun {sys.executable} -c '{task}'", "--signal=USR2")
    eventually((cli.folder / "ready").exists)
    cli("stop", job_id)
    assert cli("logs", job_id).stdout.count("term\n") == 1


def test_run_points_to_sbatch(cli):
    (cli.folder / "job.slurm").write_text("#!/bin/sh\n#SBATCH --array=0-9\necho ran\n")
    result = cli("run", "--", "sh", "job.slurm")
    assert (result.stdout, "`gpuyard sbatch` honours" in result.stderr) == ("ran\n", True)
    assert "sbatch" not in cli("run", "--", "sh", "-c", "true").stderr
