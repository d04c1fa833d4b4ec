"""`replay --jobs`."""

import gzip
import random

import pytest
from msgspec.structs import replace

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.job_traces import TraceJob, read_jobs
from gpuyard.inputs.rules import NO_RULES
from gpuyard.model.errors import InvalidInput
from gpuyard.queueing.replay import replay

HEADER = "job,user,submit_s,duration_s,gpus,time_limit_s,priority,preemptible\n"
TRACE = HEADER + "long,ann,0,1000,8,,,true\nbrief,bob,100,50,2,600,-1,\n"


def test_a_preempted_job_saves_loads_and_keeps_its_progress(cli):
    (cli.folder / "jobs.csv").write_text(TRACE)
    document = cli.json("replay", "--jobs", "jobs.csv")
    assert document["jobs"] == [
        {
            "job": "long",
            "runs": [
                {"start_s": 0, "end_s": 160, "devices": list(range(8))},
                {"start_s": 210, "end_s": 1170, "devices": list(range(8))},
            ],
        },
        {"job": "brief", "runs": [{"start_s": 160, "end_s": 210, "devices": [0, 1]}]},
    ]
    waits = [document[key]["mean_wait_s"] for key in ("summary", "first_come_first_served")]
    assert waits == [(170 + 60) / 2, 900 / 2]
    table = cli("replay", "--jobs", "jobs.csv").stdout
    assert table.splitlines()[1].split() == ["Mean", "wait", "1m55s", "7m30s", "0.26"]


def test_rules_apply_to_the_names_and_groups_of_the_trace(cli):
    (cli.folder / "try.toml").write_text(
        'max_devices = 2\nmax_priority = 0\nmax_queued = 1\ndefault_time_limit = "60s"\n'
        '[users.ann]\nmax_devices = 4\n[groups.lab]\nmax_time_limit = "30s"'
    )
    rows = [
        *(f"a{at},ann,0,100,4,0," for at in range(3)),
        *("wide,bob,0,9,4,0,", "urgent,bob,0,9,1,1,", "huge,ann,0,9,9,0,", "cut,cy,0,99,1,0,x|lab"),
    ]
    header = "job,user,submit_s,duration_s,gpus,priority,groups"
    (cli.folder / "jobs.csv").write_text("\n".join([header, *rows]))
    arguments = "replay", "--jobs", "jobs.csv", "--rules", "try.toml"
    jobs = {each["job"]: each for each in cli.json(*arguments)["jobs"]}
    assert [jobs[name]["runs"][0]["end_s"] for name in ("a0", "a1", "cut")] == [60, 120, 30]
    for name, why in {"a2": "max_queued", "wide": "cap", "urgent": "max_priority"}.items():
        assert why in jobs[name]["refused"]
    assert "4 of the jobs never ran. The first is a2" in cli(*arguments).stderr


def test_no_decision_sees_a_duration_before_its_job_ends():
    rng, inventory = random.Random(0), BUILTIN_HOSTS["dgx-h100"]()
    jobs = [
        TraceJob(
            f"j{at}", rng.choice("abc"), at * 99, rng.uniform(9, 3000), rng.choice([1, 1, 4, 8])
        )
        for at in range(40)
    ]
    before = [outcome.runs[0] for outcome in replay(jobs, inventory, NO_RULES)]
    now = sorted(run.start_s for run in before)[25]
    longer = [
        replace(job, duration_s=job.duration_s * 9) if run.end_s > now else job
        for job, run in zip(jobs, before, strict=True)
    ]
    after = [outcome.runs[0] for outcome in replay(longer, inventory, NO_RULES)]
    starts = [[min(run.start_s, now + 1) for run in runs] for runs in (before, after)]
    assert starts[0] == starts[1] and before != after


def test_a_trace_reads_the_same_however_it_was_saved(tmp_path):
    header = "Job;User;Submit s;Duration s;GPUs;Priority;Preemptible"
    text = f"Export\r\n\r\n{header}\r\nj;Zoë;0,5;9;2;-3;TRUE\r\n"
    (tmp_path / "jobs").write_bytes(gzip.compress(text.encode("utf-16")))
    assert read_jobs(str(tmp_path / "jobs")) == [TraceJob("j", "Zoë", 0.5, 9, 2, None, -3, True)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (HEADER, "lists no job"),
        (HEADER + "j,,0,1,1", "row 2, column user: is empty"),
        (HEADER + "j,u,0,-1,1", "column duration_s"),
        (HEADER + "j,u,0,1e99,1", "column duration_s"),
        (HEADER + "j,u,0,1,0.5", "column gpus"),
        (HEADER + "j,u,0,1,1,0", "column time_limit_s"),
        (HEADER + "j,u,0,1,1,,,maybe", "column preemptible"),
        (HEADER + "j,u,0,1,1\nj,u,0,1,1", "also in row 2"),
        (HEADER + "j,ann,0,1,1\nk,Ann,0,1,1", "row 3, column user: 'Ann' is nearly"),
        (HEADER.replace("ible", "able"), "column preemptable: is unknown"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, text, complaint):
    (tmp_path / "jobs.csv").write_text(text)
    with pytest.raises(InvalidInput, match=complaint):
        read_jobs(str(tmp_path / "jobs.csv"))
