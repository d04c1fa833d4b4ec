"""Programs that know Slurm, under `gpuyard sbatch`."""

import json
import os

from tests.clients.cards import PROGRAMS


def test_lightning_takes_its_ranks_from_srun(cli, jobs, shell):
    (cli.folder / "job.sh").write_text(f"""#!/bin/bash
#SBATCH --nodes=1 --ntasks-per-node=2 --gres=gpu:2 --time=0-00:10:00
#SBATCH --signal=SIGUSR1@90
srun python {PROGRAMS}/lightning_ranks.py
""")
    # With no network, only this name leads to the host.
    shell("unshare --uts sh -c 'hostname localhost && gpuyard sbatch --wait job.sh'")
    assert [(each["cluster"], each["total"]) for each in jobs.reports()] == [
        ("SLURMEnvironment", 3)
    ] * 2


def test_submitit_submits_an_array_and_gets_its_results(shell):
    found = shell(f"""mkdir bin; PATH=$PWD/bin:$PATH
printf '#!/bin/sh\\nexec gpuyard sbatch "$@"\\n' > bin/sbatch; touch bin/srun; chmod +x bin/*
python {PROGRAMS}/submit_to_slurm.py""")
    results, host = json.loads(found.stdout.splitlines()[-1]), os.uname().nodename.partition(".")[0]
    first, second = results
    assert results == {first: [2, first, [host], 2], second: [4, second, [host], 2]}
