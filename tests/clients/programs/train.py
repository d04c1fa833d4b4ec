"""Fit y = w * x on the CPU, with the library that the argument names.

Rank r has data whose slope is r + 1, so only ranks that share their gradients find the mean slope.
"""

import os
import sys

import torch
from report import report

STEPS = 30
os.environ |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_CPU": "true"}
x = torch.ones(1, 1)
y = x * (int(os.environ["RANK"]) + 1)
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)


def with_torch():
    torch.distributed.init_process_group("gloo")
    return torch.nn.parallel.DistributedDataParallel(model), torch.Tensor.backward, optimizer.step


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    prepared, stepper = accelerator.prepare(model, optimizer)
    return prepared, accelerator.backward, stepper.step


def with_deepspeed():
    import deepspeed

    # Otherwise it spends a minute compiling a faster way to share gradients.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, engine.backward, engine.step


libraries = {"torch": with_torch, "accelerate": with_accelerate, "deepspeed": with_deepspeed}
wrapped, backward, step = libraries[sys.argv[-1]]()
for _ in range(STEPS):
    optimizer.zero_grad()
    backward(torch.nn.functional.mse_loss(wrapped(x), y))
    step()
report(slope=model.weight.item())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
# The model keeps gloo's threads alive, and one that wakes while Python exits aborts the process.
os._exit(0)
