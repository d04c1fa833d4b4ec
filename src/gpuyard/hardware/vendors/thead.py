"""T-Head.

The device nodes are checked against no source of the vendor's.
"""

from gpuyard.hardware.vendors.rows import Injection, Library, Resources, Vendor

# Named by the card's ordinal, which is not its minor number and which its instances inherit.
_INSTANCE = "/proc/driver/alixpu/capabilities/ppu{board_number}/mig/gi{gpu_instance_id}"
ROW = Vendor(
    name="thead",
    title="T-Head",
    pci_vendor_id=0x1DED,
    detector="nvml_like",
    library=Library(names=("libhgml.so",), folders=("$PPU_SDK/lib", "/usr/local/PPU_SDK/lib")),
    runtime_title="HGGC",
    node_prefixes=("/dev/alixpu",),
    selector_variable="CUDA_VISIBLE_DEVICES",
    resources=Resources.after("alibabacloud.com/ppu"),
    injection=Injection(
        cdi_kind="alibabacloud.com/ppu",
        shared_nodes=("/dev/alixpu", "/dev/alixpu_ctl"),
        node="/dev/alixpu_ppu{board_number}",
        partition_capabilities=(
            f"{_INSTANCE}/access",
            f"{_INSTANCE}/ci{{compute_instance_id}}/access",
        ),
        capability_node="/dev/alixpu-caps/alixpu-cap",
    ),
)
