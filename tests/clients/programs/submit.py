"""Run report.py under submitit's local executor. With --pass-cards, it is told the job's cards."""

import os
import sys
from pathlib import Path

import submitit

executor = submitit.LocalExecutor("submitit")
executor.update_parameters(gpus_per_node=2)
if "--pass-cards" in sys.argv:
    cards = [int(number) for number in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    executor.update_parameters(visible_gpus=cards)
command = [sys.executable, str(Path(__file__).with_name("report.py"))]
executor.submit(submitit.helpers.CommandFunction(command)).result()
