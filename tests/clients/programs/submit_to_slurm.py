"""Run an array through submitit's Slurm executor, and print what each task found."""

import json
import os

import submitit


def task(number):
    job = submitit.JobEnvironment()
    return number * 2, job.job_id, job.hostnames, len(os.environ["GPUYARD_DEVICES"].split(","))


executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(gpus_per_node=2, timeout_min=5, mem_gb=1, slurm_partition="learn")
print(json.dumps({job.job_id: job.result() for job in executor.map_array(task, [1, 2])}))
