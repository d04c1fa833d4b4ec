"""Hygon.

That its MIG variable works outside a container is checked against no source of the vendor's.
"""

from gpuyard.hardware.vendors.rows import Injection, Library, Resources, Vendor

# Either of them provides /dev/kfd and the KFD tree, as amdgpu does.
KERNEL_MODULES = ("hycu", "hydcu")
# The driver keeps a file for each partition in these.
MIG_FOLDER = "/etc/dmi_mig_config/ci"
VDEV_FOLDER = "/etc/vdev"
ROW = Vendor(
    name="hygon",
    title="Hygon",
    pci_vendor_id=0x1D94,
    detector="rsmi_like",
    library=Library(
        names=("librocm_smi64.so",),
        folders=("/opt/hyhal/lib", "/opt/dtk/.hyhal/rocm_smi/lib"),
        skips_loader_path=True,
    ),
    node_prefixes=("/dev/kfd", "/dev/mkfd"),
    runtime_title="DTK",
    selector_variable="HIP_VISIBLE_DEVICES",
    instance_variable="DMI_MIG_VISIBLE_DEVICE",
    also_obeys=("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    resources=Resources.after(
        "hygon.com/hcu",
        other_counts=("hygon.com/dcu",),
        runtime_class="hcu",
    ),
    injection=Injection(
        cdi_kind="hygon.com/hcu",
        runtime_variable="HCU_VISIBLE_DEVICES",
        # That runtime is not asked for: it would add /dev/mem, and we can give all that is needed.
        runtime_selector="{pci_address}",
        shared_nodes=("/dev/kfd", "/dev/mkfd"),
        node="/dev/dri/renderD{minor_number}",
        sibling_nodes="/sys/class/drm/renderD{minor_number}/device/drm/card*",
        mounts=("/opt/hyhal",),
        config_folders={MIG_FOLDER: MIG_FOLDER, VDEV_FOLDER: f"{VDEV_FOLDER}/docker"},
    ),
)
