"""What gpustack-runtime calls each vendor's software and devices."""

from typing import NamedTuple


class Names(NamedTuple):
    backend: str
    # In a container's resources.
    resource_key: str
    # Its CDI kind, and the start of the names that GPUStack's operator gives a pod's resources.
    kind: str


# In its order, which decides the vendor that a fast detection gives.
NAMES = {
    "amd": Names("rocm", "amd.com/devices", "amd.com/gpu"),
    "ascend": Names("cann", "huawei.com/devices", "huawei.com/npu"),
    "cambricon": Names("neuware", "cambricon.com/devices", "cambricon.com/mlu"),
    "hygon": Names("dtk", "hygon.com/devices", "hygon.com/dcu"),
    "iluvatar": Names("corex", "iluvatar.ai/devices", "iluvatar.com/gpu"),
    "metax": Names("maca", "metax-tech.com/devices", "metax-tech.com/gpu"),
    "mthreads": Names("musa", "mthreads.com/devices", "mthreads.com/gpu"),
    "nvidia": Names("cuda", "nvidia.com/devices", "nvidia.com/gpu"),
    "thead": Names("hggc", "alibabacloud.com/devices", "alibabacloud.com/ppu"),
}
