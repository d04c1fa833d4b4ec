"""What a batch script's options come to. The expected values are those of Slurm's manual."""

import shlex
from pathlib import Path

import pytest

from gpuyard import InvalidInput
from gpuyard.slurm import options, translation
from gpuyard.slurm.script import read_script
from gpuyard.slurm.streams import expand

ENV = {"PATH": "/usr/bin:/bin", "HOME": "/home/me", "WORD": "own"}


def translated(*lines, flags="", env=(), save=str.encode):
    header = "".join(f"#SBATCH {line}\n" for line in lines)
    Path("job.sh").write_bytes(save(f"#!/bin/sh\n{header}echo é\n"))
    script, env = read_script("job.sh", ()), ENV | dict(env)
    given, _ = options.SBATCH.parse(shlex.split(flags))
    settings = options.merged(script.settings, options.from_variables(env), given)
    for refusal in options.SBATCH.refusals(settings):
        raise refusal
    with translation.naming_options(settings):
        return translation.translate(script, settings, 500, env, ())


@pytest.mark.parametrize(
    ("line", "count", "model"),
    [
        ("-N1", 0, None),
        ("--gres=none", 0, None),
        ("--gres=gpu", 1, None),
        ("--gres gpu:2 # two", 2, None),
        ("--gres=gpu:a100", 1, "a100"),
        ("--gres=gpu:2080ti:3", 3, "2080ti"),
        ("-G2", 2, None),
        ("-G h100_80gb:2", 2, "h100 80gb"),
        ("--gpus-per-node=4 --gres=gpu:h100:4", 4, "h100"),
        ("--gpus-per-task=2 --ntasks-per-node=3", 6, None),
        ("--ntasks=4 --ntasks-per-gpu=2", 2, None),
        ("--exclusive", "all", None),
        ("--gpu-memory=8Gi", 1, None),
    ],
)
def test_gpus_in_every_spelling(line, count, model):
    gpus = translated(line).workload.main.gpus
    assert (gpus.count, gpus.model) == (count, model)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        *(("30", 30), ("30:01", 31), ("2:30:00", 150), ("72:00:00", 4320)),
        *(("1-2", 1560), ("1-2:30", 1590), ("1-02:30:10", 1591), ("0", 0), ("unlimited", 0)),
    ],
)
def test_time_in_every_form(text, minutes):
    assert translated(f"-t {text}").workload.time_limit == (f"{minutes}m" if minutes else "none")


@pytest.mark.parametrize(
    ("line", "cpus", "memory"),
    [
        ("--mem=500", "1", "500Mi"),
        ("-n2 -c4 --mem 16gb", "8", "16384Mi"),
        ("--tasks-per-node=2 --cpus-per-task=3 --mem-per-cpu=2G", "6", "12288Mi"),
        ("-G2 --cpus-per-gpu=5 --mem-per-gpu=1T", "10", "2097152Mi"),
        ("-G4 --gpus-per-task=2", "2", None),
    ],
)
def test_cpus_and_memory(line, cpus, memory):
    main = translated(line).workload.main
    assert (main.cpus, main.memory) == (cpus, memory)


def test_the_queues_options():
    workload = translated(
        "--job 'my run' --nice --requeue --signal=B:SIGUSR2@90 --comment=a\\#b",
        "-d afterok:1:2_7,afterany:3,4",
    ).workload
    assert (workload.labels, workload.annotations) == ({"job-name": "my run"}, {"comment": "a#b"})
    assert (workload.priority, workload.preemptible) == (-100, True)
    assert workload.warn_signal == "SIGUSR2@90"
    assert (workload.after, workload.after_any) == (("1", "2[7]"), ("3", "4"))


def test_flags_go_before_variables_and_those_before_lines():
    lines = "--gres=gpu:4 --mem=1G -t 1 --requeue -J line -C a100", "-J later"
    env = {"SBATCH_TIMELIMIT": "2", "SBATCH_GPUS": "3"}
    flags = "-G1 --mem-per-cpu=5 --no-requeue -C ''"
    workload = translated(*lines, flags=flags, env=env).workload
    assert (workload.main.gpus.count, workload.main.memory, workload.time_limit) == (1, "5Mi", "2m")
    assert (workload.preemptible, workload.labels["job-name"]) == (False, "later")


def test_export_names_what_is_passed_on():
    env = {"SECRET": "1", "CUDA_VISIBLE_DEVICES": "2"}
    workload, inherited = translated(flags="""--export "WORD,A=1=2,LIST='1,2'" """, env=env)
    assert inherited.keys() == {"PATH", "HOME", "CUDA_VISIBLE_DEVICES"}
    assert [workload.main.env[name] for name in ("WORD", "A", "LIST")] == ["own", "1=2", "1,2"]
    workload, inherited = translated("--export=ALL,WORD=given", env=env)
    assert (inherited["SECRET"], workload.main.env["WORD"]) == ("1", "given")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["windows", "utf-16"],
)
def test_a_script_reads_the_same_however_it_was_saved(save):
    assert translated("-G2", "-J é", save=save) == translated("-G2", "-J é")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--nodes=2", "--nodes: asks for '2' nodes"),
        ("--begin=now+1hour", "--begin: gpuyard cannot honour"),
        ("--grse=gpu:1", "no option '--grse'\nDid you mean '--gres'"),
        ("--cpus=4", "no option '--cpus'"),
        ("\N{EN DASH}gres=gpu:1", "is no option"),
        ("-J my run", "'run' is no option"),
        ("-J 'run", "no closing quotation"),
        ("--time", "--time: needs a value"),
        ("--time=2h", "--time: '2h' is not a time"),
        ("--time=9999999-0", "--time: .* is not a possible length"),
        ("--mem=1.5G", "--mem: '1.5G' is not a size"),
        ("--mem=1G --mem-per-cpu=1G", "is given beside --mem"),
        ("--gres=shard:2", "--gres: 'shard:2' is not a number of GPUs"),
        ("-G2 --gres=gpu:4", "differs from --gpus"),
        ("-c $CPUS", "is not a count"),
        ("--array=5-1", "--array: '5-1' runs backwards"),
        ("-d afternotok:1", "cannot honour 'afternotok'"),
        ("-d afterok:1?afterok:2", "just one of several"),
        ("-d afterok:", "lacks a job's id"),
        ("--signal=KILL", "--signal: 'KILL' is not a signal that can warn"),
        ("--export=A=1,2", "'2' names no variable"),
        ("--gpu-memory=8", "--gpu-memory: '8' has no unit"),
        ("-D missing", "--chdir: 'missing' is not a folder"),
    ],
)
def test_a_mistake_is_named_with_its_line(line, cause):
    with pytest.raises(InvalidInput, match=f"^job.sh:3: .*{cause}"):
        translated("--parsable", line)


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("job%4j.out", "job0128.out"),
        ("job%J-%2t.out", "job128.0-00.out"),
        ("%x/%A_%3a", "%j/120_007"),
        ("100%%-%q%", "100%-%q%"),
        ("\\%j", "%j"),
    ],
)
def test_filename_patterns(pattern, path):
    env = {"JOB_ID": "128", "STEP_ID": "0", "PROCID": "0", "JOB_NAME": "%j"}
    env |= {"ARRAY_JOB_ID": "120", "ARRAY_TASK_ID": "7"}
    assert expand(pattern, {f"SLURM_{name}": value for name, value in env.items()}) == path
