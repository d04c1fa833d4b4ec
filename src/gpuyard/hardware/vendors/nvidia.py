"""NVIDIA."""

from gpuyard.hardware.vendors.rows import Injection, Library, Limiter, Resources, Vendor

_MIG_INSTANCE = "/proc/driver/nvidia/capabilities/gpu{minor_number}/mig/gi{gpu_instance_id}"
ROW = Vendor(
    name="nvidia",
    title="NVIDIA",
    pci_vendor_id=0x10DE,
    detector="nvidia",
    library=Library(names=("libnvidia-ml.so.1",), is_kept_loaded=True),
    node_prefixes=("/dev/nvidia",),
    selector_variable="CUDA_VISIBLE_DEVICES",
    pci_order_env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
    runtime_title="CUDA",
    limiter=Limiter("libgpuyard-cuda.so", "LD_PRELOAD"),
    resources=Resources.after(
        "nvidia.com/gpu",
        hami_allocated="hami.io/vgpu-devices-allocated",
        runtime_class="nvidia",
        model_label="nvidia.com/gpu.product",
        dra_driver="gpu.nvidia.com",
        partition_prefix="nvidia.com/mig-",
    ),
    injection=Injection(
        cdi_kind="nvidia.com/gpu",
        runtime_variable="NVIDIA_VISIBLE_DEVICES",
        runtime="nvidia",
        runtime_env={"NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video"},
        shared_nodes=("/dev/nvidiactl", "/dev/nvidia-uvm"),
        optional_nodes=("/dev/nvidia-uvm-tools",),
        node="/dev/nvidia{minor_number}",
        partition_capabilities=(
            f"{_MIG_INSTANCE}/access",
            f"{_MIG_INSTANCE}/ci{{compute_instance_id}}/access",
        ),
        capability_node="/dev/nvidia-caps/nvidia-cap",
        node_makers=(
            ("nvidia-modprobe", "-u", "-c", "0"),
            ("nvidia-modprobe", "-c", "255"),
        ),
        own_node_maker=("nvidia-modprobe", "-c", "{minor_number}"),
        capability_maker=("nvidia-modprobe", "-f"),
        libraries=(
            *("libcuda", "libcudadebugger", "libnvcuvid", "libnvidia-allocator"),
            *("libnvidia-cfg", "libnvidia-encode", "libnvidia-gpucomp", "libnvidia-ml"),
            *("libnvidia-nvvm", "libnvidia-pkcs11", "libnvidia-pkcs11-openssl3"),
            *("libnvidia-ptxjitcompiler", "libnvidia-tileiras"),
        ),
        library_folders=("/usr/local/nvidia/lib64",),
        programs=("nvidia-smi",),
    ),
)
