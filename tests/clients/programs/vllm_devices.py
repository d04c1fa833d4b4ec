"""Report the card that vLLM finds for each of its two device numbers, as it does at start-up."""

import sys
from types import ModuleType

from report import report

# Its kernels, which need a CUDA build of PyTorch.
for name in "vllm._C", "vllm._C_stable_libtorch":
    sys.modules[name] = ModuleType(name)

import vllm  # noqa: E402
from vllm.platforms import current_platform as platform  # noqa: E402

report(
    version=vllm.__version__,
    ids=[platform.get_device_uuid(number) for number in (0, 1)],
    memory_bytes=[platform.get_device_total_memory(number) for number in (0, 1)],
)
