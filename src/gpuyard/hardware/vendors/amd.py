"""AMD."""

from gpuyard.hardware.vendors.rows import Injection, Limiter, Profiles, Resources, Vendor

ROW = Vendor(
    name="amd",
    title="AMD",
    pci_vendor_id=0x1002,
    detector="amd",
    kernel_driver=("amdgpu", "/sys/class/kfd"),
    node_prefixes=("/dev/kfd",),
    selector_variable="ROCR_VISIBLE_DEVICES",
    # Without it HIP would obey CUDA_VISIBLE_DEVICES, which is NVIDIA's.
    ordinal_variables=("HIP_VISIBLE_DEVICES",),
    also_obeys=("GPU_DEVICE_ORDINAL",),
    # With an audit library, glibc sets thread storage aside before it knows the need,
    # and programs that use jemalloc, as Ray does, would not start.
    limiter=Limiter("libgpuyard-hip.so", "LD_AUDIT", "glibc.rtld.optional_static_tls=16384"),
    mask_variable="HSA_CU_MASK",
    resources=Resources.after(
        "amd.com/gpu",
        id_filter="amd.com/use-gpu-uuid",
        hami_allocated="hami.io/amd-devices-allocated",
        slot_id="{pci_address}#{slot}",
        runtime_class="amd",
        model_label="amd.com/gpu.product-name",
        dra_driver="gpu.amd.com",
        profiles=Profiles(
            resource_prefix="amd.com/",
            pattern=r"[a-z]px_nps\d",
            in_name="({})",
            uncut="spx_nps1",
            uncut_architectures="gfx9[45].",
        ),
    ),
    injection=Injection(
        cdi_kind="amd.com/gpu",
        runtime_variable="AMD_VISIBLE_DEVICES",
        shared_nodes=("/dev/kfd",),
        node="/dev/dri/renderD{minor_number}",
        sibling_nodes="/sys/class/drm/renderD{minor_number}/device/drm/card*",
    ),
)
