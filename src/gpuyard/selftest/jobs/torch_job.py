"""An ordinary PyTorch program."""

import itertools
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from .framework import BLOCK_BYTES, FrameworkJob
from .timing import step_ends, steps_per_second

Step = Callable[[], object]


class TorchJob(FrameworkJob):
    def open(self, device: int = 0) -> dict[str, Any]:
        torch.cuda.set_device(device)
        torch.manual_seed(0)
        self.steps: dict[str, Step] = {}
        self.ones = torch.ones(256, 256, device="cuda")
        self.count = torch.zeros((), device="cuda")
        self.allocate_block()  # Its kernel is loaded while there is room.
        allocator = torch.cuda.get_allocator_backend()
        if allocator == "native" and any(x["is_expandable"] for x in torch.cuda.memory_snapshot()):
            allocator = "expandable"
        return {
            "allocator": allocator,
            "total_bytes": torch.cuda.get_device_properties(device).total_memory,
        }

    def allocate_block(self) -> Any:
        return torch.zeros(BLOCK_BYTES, dtype=torch.uint8, device="cuda")

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.cuda.OutOfMemoryError)

    def release(self) -> None:
        super().release()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _count_one(self) -> None:
        self.count.add_((self.ones @ self.ones).mean() / 256)

    def _counts_to_20(self, step: Step) -> bool:
        self.count.zero_()
        for _ in range(20):
            step()
        return bool(abs(self.count.item() - 20) < 0.01)

    def compute(self) -> bool:
        return self._counts_to_20(self._count_one)

    def replay_graph(self) -> bool:
        """The graph allocates, so under cudaMallocAsync it has allocation nodes."""
        return self._counts_to_20(_captured(self._count_one))

    def train(self) -> list[float]:
        step = _training()
        return [step().item() for _ in range(60)]

    def load_in_forks(self) -> bool:
        """Fork loaders, twice, from a process that is at work on the card."""
        rows = torch.arange(512, dtype=torch.float64).unsqueeze(1).repeat(1, 1024)
        loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(rows),
            batch_size=32,
            num_workers=2,
            pin_memory=True,
            multiprocessing_context="fork",
        )
        total = torch.zeros((), dtype=torch.float64, device="cuda")
        for _ in range(2):
            self._count_one()
            for (batch,) in loader:
                total += batch.to("cuda", non_blocking=True).sum()
        return bool(total.item() == 2 * rows.sum().item())

    def join(self, path: str, rank: int, ranks: int) -> None:
        torch.distributed.init_process_group(
            "nccl",
            store=torch.distributed.FileStore(path, ranks),
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=30),
        )
        self._step("large")()
        # The communicator is made by the first collective.
        torch.distributed.all_reduce(torch.ones(1024, device="cuda"))
        torch.cuda.synchronize()

    def all_reduce(self, seconds: float) -> dict[str, Any]:
        """Alternate products and a collective, which also carries each rank's wish to stop."""
        ranks, began_at = torch.distributed.get_world_size(), time.monotonic()
        ends, is_right = [0.0], True
        for step in itertools.count(1):
            self.steps["large"]()
            values = torch.full((1024,), float(step), device="cuda")
            values[0] = float(time.monotonic() - began_at >= seconds)
            torch.distributed.all_reduce(values)
            stops, total = values[:2].tolist()
            ends.append(round(time.monotonic() - began_at, 6))
            is_right = is_right and total == step * ranks
            if stops:
                break
        return {"ends": ends, "is_right": is_right}

    def leave(self) -> None:
        torch.distributed.destroy_process_group()

    def _step(self, kind: str) -> Step:
        """Return work of that kind followed by a wait for it."""
        if kind not in self.steps:
            self.steps[kind] = _WORKLOADS[kind]()

        def step() -> None:
            self.steps[kind]()
            torch.cuda.synchronize()

        return step

    def rate(self, kind: str, seconds: float) -> float:
        return steps_per_second(self._step(kind), seconds)

    def keep_busy(self, kind: str, begin_at: float, end_at: float) -> list[float]:
        return step_ends(self._step(kind), begin_at, end_at)


def _captured(work: Step) -> Step:
    """PyTorch wants work to have run on a side stream before it is captured."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        work()
    # A graph holds addresses only, so the tensors of `work` must live as long as it does.
    return lambda: (graph.replay(), work)


def _products(size: int, count: int) -> Step:
    matrix = torch.randn(size, size, device="cuda", dtype=torch.float16)

    def work() -> None:
        for _ in range(count):
            (matrix @ matrix).relu_()

    return work


def _training() -> Callable[[], Any]:
    """A small network learns one batch by heart, through cuDNN and cuBLAS."""
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(4)),
        *(nn.Flatten(), nn.Linear(16 * 8 * 8, 256), nn.ReLU(), nn.Linear(256, 10)),
    ).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
    images = torch.randn(64, 3, 32, 32, device="cuda")
    labels = torch.randint(10, (64,), device="cuda")

    def step() -> Any:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


_WORKLOADS: dict[str, Callable[[], Step]] = {
    "large": lambda: _products(8192, 8),
    "large graph": lambda: _captured(_products(8192, 8)),
    "small": lambda: _products(128, 100),
    "small graph": lambda: _captured(_products(128, 100)),
    "training": _training,
}
