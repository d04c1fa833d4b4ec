"""Cambricon.

Checked against no source of the vendor's: the runtime's name and its value `void`.
"""

from gpuyard.hardware.vendors.rows import Injection, Library, Resources, Vendor

ROW = Vendor(
    name="cambricon",
    title="Cambricon",
    pci_vendor_id=0xCABC,
    detector="cambricon",
    library=Library(
        names=("libcndev.so",), folders=("$NEUWARE_HOME/lib64", "/usr/local/neuware/lib64")
    ),
    node_prefixes=("/dev/cambricon",),
    selector_variable="MLU_VISIBLE_DEVICES",
    overriding_variables=("CN_VISIBLE_DEVICES",),
    resources=Resources.after("cambricon.com/mlu", runtime_class="cambricon"),
    injection=Injection(
        cdi_kind="cambricon.com/mlu",
        runtime_variable="CAMBRICON_VISIBLE_DEVICES",
        runtime_selector="{index}",
        runtime="cambricon",
        shared_nodes=("/dev/cambricon_ctl",),
        optional_nodes=("/dev/cambricon_gdr",),
        node="/dev/cambricon_dev{minor_number}",
        # Which of these a card has goes by its generation.
        optional_own_nodes=tuple(
            f"/dev/{stem}{{minor_number}}"
            for stem in ("cambricon_ipcm", "cambr-msgq:", "cambr-rpc:", "cmsg_ctrl", "commu")
        ),
        mounts=("/usr/bin/cnmon",),
    ),
)
