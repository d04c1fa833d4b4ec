"""What the jobs of all frameworks have in common."""

from typing import Any

from .job import MIB, Job

BLOCK_BYTES = 128 * MIB


class FrameworkJob(Job):
    """A subclass also has `open`, which starts CUDA, and `compute`, which checks a result."""

    def __init__(self) -> None:
        self.blocks: list[Any] = []

    def allocate_block(self) -> Any:
        raise NotImplementedError

    def is_out_of_memory(self, error: Exception) -> bool:
        raise NotImplementedError

    def fill(self, most_bytes: int) -> int:
        """Allocate until a block is refused or `most_bytes` are held, and return what is held."""
        try:
            while (len(self.blocks) + 1) * BLOCK_BYTES <= most_bytes:
                self.blocks.append(self.allocate_block())
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise
            print(f"refused: {error}", flush=True)
        return len(self.blocks) * BLOCK_BYTES

    def release(self) -> None:
        self.blocks.clear()
