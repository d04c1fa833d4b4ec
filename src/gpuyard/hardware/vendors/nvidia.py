"""NVIDIA."""

from gpuyard.hardware.vendors.rows import (
    DriverFiles,
    Injection,
    Library,
    Limiter,
    Paravirtual,
    Profiles,
    Resources,
    Vendor,
)

_MIG_INSTANCE = "/proc/driver/nvidia/capabilities/gpu{minor_number}/mig/gi{gpu_instance_id}"
_DRIVER_FILES = DriverFiles(
    other_libraries=("libnvidia-nvvm70.so.*", "libnvidia-api.so.*", "libnvidia-egl-*.so.*.*"),
    library_aliases={
        "libcuda": ("libcuda.so", "libcuda.so.1"),
        "libnvidia-ml": ("libnvidia-ml.so.1",),
        "libnvidia-opticalflow": ("libnvidia-opticalflow.so",),
        "libGLX_nvidia": ("libGLX_indirect.so.0",),
    },
    plugin_folders=("vdpau",),
    programs=(
        *("nvidia-smi", "nvidia-debugdump", "nvidia-persistenced", "nvidia-imex"),
        *("nvidia-imex-ctl", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"),
    ),
    configs={
        "/etc": (
            "OpenCL/vendors/nvidia.icd",
            *(f"vulkan/icd.d/nvidia_icd{each}.json" for each in ("", ".x86_64", ".aarch64")),
            "vulkan/implicit_layer.d/nvidia_layers.json",
        ),
        "/usr/share": (
            "glvnd/egl_vendor.d/10_nvidia.json",
            "egl/egl_external_platform.d/10_nvidia_wayland.json",
            "egl/egl_external_platform.d/15_nvidia_gbm.json",
            "egl/egl_external_platform.d/20_nvidia_xcb.json",
            "egl/egl_external_platform.d/20_nvidia_xlib.json",
            "nvidia/nvoptix.bin",
        ),
    },
    # Not the MPS daemon's pipes: its clients compute on whichever cards the daemon has.
    host_files=(
        "/lib/firmware/nvidia/{version}/gsp*.bin",
        "/run/nvidia-persistenced/socket",
        "/run/nvidia-fabricmanager/socket",
    ),
    compat_folder="/usr/local/cuda/compat",
    compat_excludes=("GeForce", "TITAN"),
)
ROW = Vendor(
    name="nvidia",
    title="NVIDIA",
    pci_vendor_id=0x10DE,
    detector="nvidia",
    library=Library(
        names=("libnvidia-ml.so.1",),
        # GKE's and NixOS's.
        folders=("/home/kubernetes/bin/nvidia/lib64", "/run/opengl-driver/lib"),
        is_kept_loaded=True,
    ),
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
        profiles=Profiles(
            resource_prefix="nvidia.com/mig-", pattern=r"\d+g\.\d+gb[a-z.+-]*", in_name="MIG {}"
        ),
        replica="nvidia.com/gpu.shared",
    ),
    injection=Injection(
        cdi_kind="nvidia.com/gpu",
        runtime_variable="NVIDIA_VISIBLE_DEVICES",
        runtime="nvidia",
        runtime_env={"NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video"},
        shared_nodes=("/dev/nvidiactl", "/dev/nvidia-uvm"),
        optional_nodes=(
            "/dev/nvidia-uvm-tools",
            "/dev/nvidia-modeset",
            # The channel that the driver makes for all users. Any other is one user's.
            "/dev/nvidia-caps-imex-channels/channel0",
        ),
        auxiliary_nodes=("/dev/nvidia-fs", "/dev/nvidia-caps-imex-channels"),
        render_nodes="/sys/bus/pci/devices/{pci_address}/drm/renderD*",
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
        libraries=("libcuda", "libnvidia-ml", "libnvidia-nvvm", "libnvidia-ptxjitcompiler"),
        driver_files=_DRIVER_FILES,
        paravirtual=Paravirtual(
            node="/dev/dxg", library_folder="/usr/lib/wsl/lib", mounts=("/usr/lib/wsl/drivers",)
        ),
    ),
)
