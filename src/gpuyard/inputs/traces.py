"""A cluster's node and pod lists, in CSV."""

from gpuyard.inputs.csv_rows import Row, read_rows
from gpuyard.model.errors import InvalidInput
from gpuyard.model.requests import MOST_DEVICES
from gpuyard.model.traces import TraceNode, TracePod

_MOST_CARDS = 64


def read_nodes(path: str, *, needs_sizes: bool = False) -> list[TraceNode]:
    nodes = []
    for row in read_rows(path, ("name", "cpu_milli", "memory_mib", "gpu")):
        cards, size_mib = row.number("gpu", _MOST_CARDS), row.optional("gpu_memory_mib", 1, 1 << 24)
        if needs_sizes and cards and size_mib is None:
            raise row.error(
                "gpu_memory_mib", "is missing", "Pods ask for sizes, so give each card's."
            )
        nodes.append(
            TraceNode(
                name=row.text("name"),
                cpu_milli=row.number("cpu_milli"),
                memory_mib=row.number("memory_mib"),
                gpu=cards,
                model=row.text("model"),
                gpu_memory_mib=size_mib,
            )
        )
    if not any(node.gpu for node in nodes):
        raise InvalidInput(f"{path} lists no GPU", "Add a row with a gpu of 1 or more.")
    return nodes


def read_pods(path: str, *, needs_times: bool = False) -> list[TracePod]:
    required = "name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"
    times = ("creation_time", "deletion_time") if needs_times else ()
    return [_pod(row, needs_times) for row in read_rows(path, (*required, *times))]


def _pod(row: Row, needs_times: bool) -> TracePod:
    cards, size_mib = (
        row.number("num_gpu", MOST_DEVICES),
        row.optional("gpu_memory_mib", 0, 1 << 24),
    )
    milli = row.optional("gpu_milli", 0, 1000) or 0
    if cards and not (milli or size_mib):
        raise row.error("gpu_milli", f"asks for nothing of {cards} cards", "Use 1 to 1000.")
    if milli and not cards:
        raise row.error("num_gpu", f"is 0, but gpu_milli is {milli}", "Make both 0, or neither.")
    began = row.decimal("creation_time") if needs_times else None
    ended = row.decimal("deletion_time") if needs_times else None
    if needs_times and began is None:
        raise row.error("creation_time", "is empty", "Write when it arrives, in seconds.")
    if began is not None and ended is not None and ended < began:
        raise row.error(
            "deletion_time", "is before its creation_time", "Correct it, or leave it empty."
        )
    return TracePod(
        name=row.text("name"),
        cpu_milli=row.number("cpu_milli"),
        memory_mib=row.number("memory_mib"),
        num_gpu=cards,
        gpu_milli=milli,
        gpu_spec=tuple(sorted({each.strip() for each in row.text("gpu_spec").split("|")} - {""})),
        gpu_memory_mib=size_mib or None,
        gpu_compute_percent=row.optional("gpu_compute_percent", 0, 100),
        creation_time=began,
        deletion_time=ended,
    )
