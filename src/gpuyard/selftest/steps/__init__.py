"""Every step, in the order in which they run: the most telling first, in case time runs out."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial

from msgspec import Struct

from gpuyard.model.errors import InvalidInput, quote, suggest
from gpuyard.selftest.steps import checkpoint, compute, devices, frameworks, memory
from gpuyard.selftest.trial import Trial


class Step(Struct, frozen=True):
    name: str
    run: Callable[[Trial], None]
    # The module that it needs, if any.
    framework: str | None = None
    # With fewer cards than this it is a probe, which never fails the self-test.
    judged_from_cards: int | None = 1

    def limit_seconds(self, window_seconds: float) -> float:
        """For each of its two runs. A framework's first import from a cold disk can be slow."""
        return (60 if self.framework else 30) + 5 * window_seconds

    def is_probe(self, cards: int) -> bool:
        return self.judged_from_cards is None or cards < self.judged_from_cards


STEPS = (
    Step("detection", devices.detection),
    Step("variables", devices.variables),
    Step("outsider", devices.outsider),
    Step("context", memory.context),
    Step("allocators", memory.allocators),
    Step("brim", memory.brim),
    Step("resize-memory", memory.resize_memory),
    Step("shares", compute.shares),
    Step("resize-compute", compute.resize_compute),
    Step("syncs", compute.syncs),
    Step("ranks", compute.ranks),
    Step("turns", compute.turns),
    Step("launch", compute.launch),
    Step("torch-native", partial(frameworks.torch_allocator, allocator="native"), "torch"),
    Step("torch-expandable", partial(frameworks.torch_allocator, allocator="expandable"), "torch"),
    Step("torch-async", partial(frameworks.torch_allocator, allocator="cudaMallocAsync"), "torch"),
    Step("torch-training", frameworks.torch_training, "torch"),
    Step("torch-throughput", partial(frameworks.torch_throughput, compute=None), "torch"),
    Step("torch-throughput-paced", partial(frameworks.torch_throughput, compute=50), "torch"),
    Step("torch-shares", frameworks.torch_shares, "torch"),
    Step("torch-nccl", partial(frameworks.torch_nccl, ranks=1), "torch"),
    Step("jax-default", partial(frameworks.jax_allocator, allocator="default"), "jax"),
    Step("jax-async", partial(frameworks.jax_allocator, allocator="cuda_async"), "jax"),
    Step("jax-platform", partial(frameworks.jax_allocator, allocator="platform"), "jax"),
    Step("cupy-pool", partial(frameworks.cupy_allocator, is_async=False), "cupy"),
    Step("cupy-async", partial(frameworks.cupy_allocator, is_async=True), "cupy"),
    Step("triton", frameworks.triton, "triton"),
    Step("torch-nccl-pair", partial(frameworks.torch_nccl, ranks=2), "torch", 2),
    Step("checkpoint", checkpoint.checkpoint, judged_from_cards=None),
)


def selected(only: Sequence[str], skip: Sequence[str]) -> list[Step]:
    """Choose steps by names or patterns such as `torch-*`. One that matches none is a mistake."""
    names = [step.name for step in STEPS]

    def matching(patterns: Sequence[str]) -> set[str]:
        found: set[str] = set()
        for pattern in (word for each in patterns for word in each.split(",")):
            if not (matches := {name for name in names if fnmatchcase(name, pattern.strip())}):
                raise InvalidInput(f"there is no step {quote(pattern)}", suggest(pattern, names))
            found |= matches
        return found

    chosen = matching(only or ["*"]) - matching(skip)
    if not chosen:
        raise InvalidInput("--skip leaves no step to run", "Skip fewer.")
    return [step for step in STEPS if step.name in chosen]
