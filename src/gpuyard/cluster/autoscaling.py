"""What cluster-autoscaler is told. It calls no extender, and sees only what nodes list.

So a node lists every resource that a pod may name, or no pod that names it would seem to fit on a
new node. The kubelet holds pods to those amounts, so they are never less than can be granted.
"""

from collections.abc import Sequence

from gpuyard.hardware.vendors import Vendor
from gpuyard.model.requests import Request

SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
MILLI_PER_DEVICE = 1000


def milli_resource(vendor: Vendor) -> str:
    return f"gpuyard.io/{vendor.name}-milli"


def milli_of(requests: Sequence[Request]) -> int:
    """Return the thousandths of a device that these requests take at least, on any node.

    A size in bytes counts for none, since the vendor's memory resource tells of that.
    """
    one = (MILLI_PER_DEVICE * (x.whole or (x.memory_percent or 0) / 100) for x in requests)
    return sum(int(milli) * (x.count or 0) for milli, x in zip(one, requests, strict=True))
