#!/bin/sh
# A learning-rate sweep with PyTorch, and an evaluation that waits for it. Run it in a copy of this
# folder. The highest rate diverges, so its task fails, and the evaluation with it. Then:
#
#   echo '{"max_gradient_norm": 0.01}' > settings.json
#   gpuyard rerun --failed tune evaluate
#   gpuyard logs --follow evaluate
set -e
gpuyard run -d --name tune --each rates.txt --gpu-memory 25% --cpus 1 -- python train.py
gpuyard run -d --name evaluate --after tune --gpu-memory 25% -- python evaluate.py
gpuyard wait tune
