"""An ordinary CuPy program."""

from typing import Any

import cupy

from .framework import BLOCK_BYTES, FrameworkJob


class CupyJob(FrameworkJob):
    def open(self, is_async: bool = False) -> dict[str, Any]:
        self.pool = cupy.cuda.MemoryAsyncPool() if is_async else cupy.get_default_memory_pool()
        cupy.cuda.set_allocator(self.pool.malloc)
        self.values = cupy.zeros(1024, dtype=cupy.float32)
        return {"total_bytes": cupy.cuda.Device().mem_info[1]}

    def allocate_block(self) -> Any:
        return cupy.zeros(BLOCK_BYTES, dtype=cupy.uint8)

    def is_out_of_memory(self, error: Exception) -> bool:
        is_runtimes = "cudaErrorMemoryAllocation" in str(error)
        return is_runtimes or isinstance(error, cupy.cuda.memory.OutOfMemoryError)

    def release(self) -> None:
        super().release()
        cupy.cuda.Device().synchronize()
        self.pool.free_all_blocks()

    def _add_one(self) -> None:
        cupy.add(self.values, 1, out=self.values)

    def compute(self) -> bool:
        before = self.values.get()
        self._add_one()
        return bool((self.values.get() == before + 1).all())

    def replay_graph(self) -> bool:
        self._add_one()  # Its kernel is compiled before the capture.
        before = self.values.get()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            self._add_one()
            graph = stream.end_capture()
            for _ in range(20):
                graph.launch(stream)
            stream.synchronize()
        return bool((self.values.get() == before + 20).all())
