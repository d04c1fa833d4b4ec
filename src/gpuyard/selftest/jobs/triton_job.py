"""A Triton kernel, compiled and tuned on the card, over PyTorch's tensors."""

import torch
import triton
import triton.language as tl

from .torch_job import TorchJob


def add_kernel(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Triton evaluates the annotations too, and takes only its own types there.
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    total = tl.load(left + offsets, mask=mask) + tl.load(right + offsets, mask=mask)
    tl.store(out + offsets, total, mask=mask)


class TritonJob(TorchJob):
    def compute(self) -> bool:
        configs = [triton.Config({"BLOCK": size}) for size in (256, 1024)]
        tuned = triton.autotune(configs, key=["count"])(triton.jit(add_kernel))
        count = 100_003
        left, right, out = (torch.rand(count, device="cuda") for _ in range(3))
        tuned[lambda chosen: (triton.cdiv(count, chosen["BLOCK"]),)](left, right, out, count)
        return bool(torch.equal(out, left + right))
