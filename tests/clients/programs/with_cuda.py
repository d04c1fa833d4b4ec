"""Run a launcher as it runs beside a CUDA build of PyTorch: `with_cuda.py LAUNCHER ARGUMENT...`.

That build counts cards through NVML, with the code that is used here. The ranks keep the CPU build.
"""

import os
import runpy
import shutil
import sys

import torch

torch.cuda.device_count = torch.cuda._device_count_nvml
torch.cuda.is_available = lambda: torch.cuda.device_count() > 0
torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
# For the second process of DeepSpeed's launcher.
os.environ["DS_ACCELERATOR"] = "cuda"
del sys.argv[0]
runpy.run_path(shutil.which(sys.argv[0]), run_name="__main__")
