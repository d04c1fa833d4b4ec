"""The kernel's KFD topology: one node per CPU socket, card or compute partition."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from gpuyard.system.sysfs import list_names, read_int, read_table, read_text

KFD = "/sys/class/kfd/kfd"
XGMI = 11
_VRAM_HEAPS = (1, 2)


class Node(Struct, frozen=True):
    number: int
    folder: str
    properties: dict[str, int]

    def get(self, name: str) -> int:
        """Return a property, or 0.

        KFD writes 0 for unknown, and old kernels leave properties out.
        """
        return self.properties.get(name, 0)

    @property
    def gfx_target(self) -> str | None:
        if version := self.get("gfx_target_version"):
            return f"gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}"
        return None

    @property
    def can_be_partitioned(self) -> bool:
        return 90400 <= self.get("gfx_target_version") < 100000 or self.get("num_xcc") > 1

    @property
    def pci_address(self) -> str:
        """The card's address. In KFD, a partition's number takes the place of the PCI function."""
        location = self.get("location_id")
        function = 0 if self.can_be_partitioned else location & 7
        bus, slot = location >> 8 & 0xFF, location >> 3 & 0x1F
        return f"{self.get('domain'):04x}:{bus:02x}:{slot:02x}.{function}"

    @property
    def compute_units(self) -> int | None:
        per_unit = self.get("simd_per_cu")
        return self.get("simd_count") // per_unit if per_unit else None

    @property
    def compute_unit_group(self) -> int:
        """The number of compute units that must be masked together.

        RDNA pairs its units. On CDNA, a mask's bits go to the compute dies in turn.
        """
        dies = self.get("num_xcc") or 1
        return dies * (2 if self.get("gfx_target_version") >= 100000 else 1)

    def memory_bytes(self) -> int | None:
        banks = self._tables("mem_banks")
        total = sum(b.get("size_in_bytes", 0) for b in banks if b.get("heap_type") in _VRAM_HEAPS)
        return total or self.get("local_mem_size") or None

    def links(self) -> Iterator[dict[str, int]]:
        return self._tables("io_links")

    def _tables(self, kind: str) -> Iterator[dict[str, int]]:
        for name in list_names(f"{self.folder}/{kind}"):
            yield read_table(f"{self.folder}/{kind}/{name}/properties")

    def process_memory(self, root: str) -> dict[int, int] | None:
        """Return the bytes in use, by pid.

        A process has a file for every node, even an unused one.
        """
        gpu_id = read_int(f"{self.folder}/gpu_id")
        if gpu_id is None:
            return None
        folder = f"{root}{KFD}/proc"
        used = {pid: read_int(f"{folder}/{pid}/vram_{gpu_id}") for pid in list_names(folder)}
        return {int(pid): size for pid, size in used.items() if size and pid.isdecimal()}


def read_nodes(root: str) -> tuple[list[Node], list[str]]:
    """Return the readable nodes, and what is wrong with the others.

    A container may read only its own.
    """
    folder = f"{root}{KFD}/topology/nodes"
    nodes, problems = [], []
    for name in filter(str.isdecimal, list_names(folder)):
        path = f"{folder}/{name}/properties"
        properties = read_table(path)
        if "simd_count" in properties:
            nodes.append(Node(int(name), f"{folder}/{name}", properties))
        else:
            problem = "cannot be read" if read_text(path) is None else "holds unexpected data"
            problems.append(f"KFD node {name} {problem}")
    return nodes, problems


def selectors(gpu_nodes: list[Node]) -> dict[int, str]:
    """Return ROCr's name for each node: its UUID, or its position if that is missing or shared."""
    counts = Counter(node.get("unique_id") for node in gpu_nodes)
    return {
        node.number: f"GPU-{node.get('unique_id'):016x}"
        if node.get("unique_id") and counts[node.get("unique_id")] == 1
        else str(position)
        for position, node in enumerate(gpu_nodes)
    }
