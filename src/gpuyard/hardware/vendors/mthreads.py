"""Moore Threads.

Checked against no source of the vendor's: the runtime's name, its value `void`, and the list of
driver files.
"""

from gpuyard.hardware.vendors.rows import Injection, Library, Resources, Vendor

ROW = Vendor(
    name="mthreads",
    title="Moore Threads",
    pci_vendor_id=0x1ED5,
    detector="mthreads",
    library=Library(names=("libmtml.so.2", "libmtml.so")),
    node_prefixes=("/dev/mtgpu",),
    runtime_title="MUSA",
    selector_variable="MUSA_VISIBLE_DEVICES",
    resources=Resources.after(
        "mthreads.com/gpu",
        runtime_class="mthreads",
    ),
    injection=Injection(
        cdi_kind="mthreads.com/gpu",
        runtime_variable="MTHREADS_VISIBLE_DEVICES",
        runtime="mthreads",
        runtime_env={"MTHREADS_DRIVER_CAPABILITIES": "compute,utility"},
        shared_nodes=(),
        node="{render_node}",
        # Its images lack the driver's own libraries.
        mounts=(
            *(f"/usr/lib/*-linux-gnu/{name}" for name in ("musa", "lib*_MUSA.so*", "libmusa.so*")),
            *("/usr/lib/*-linux-gnu/libmtml.so*", "/usr/lib/libmtml.so*", "/usr/bin/mthreads-gmi"),
        ),
    ),
)
