"""Huawei Ascend.

The list of Huawei's libraries is checked against no source of the vendor's.
"""

from gpuyard.hardware.vendors.rows import Injection, Library, Resources, Vendor

_310B_NODES = "svm0 ts_aisle upgrade sys vdec vpc pngd venc log_drv acodec ai ao vo hdmi"
_310B_LIBRARIES = (
    "aicpu_processer aicpu_prof aicpu_scheduler aicpu_sharder adump dcmi drvdsmi mmpa "
    "mpi_dvpp_adapter stackcore tsd_eventclient"
)
# Huawei's own, and not its copies of the likes of OpenSSL, which would hide an image's.
_OWN_LIBRARIES = "ascend* drv* dsmi* devm* dcmi* c_sec mmpa slog"
ROW = Vendor(
    name="ascend",
    title="Huawei Ascend",
    pci_vendor_id=0x19E5,
    pci_classes=("0x12",),
    detector="ascend",
    library=Library(
        names=("libdcmi.so",),
        folders=("/usr/local/dcmi", "/usr/local/Ascend/driver/lib64/driver"),
        needs_folders=("/usr/local/Ascend/driver/lib64/common",),
    ),
    runtime_title="CANN",
    node_prefixes=("/dev/davinci",),
    selector_variable="ASCEND_RT_VISIBLE_DEVICES",
    selectors_must_ascend=True,
    idle_memory_bytes=4 << 30,
    resources=Resources.after(
        "huawei.com/npu",
        other_counts=("huawei.com/Ascend910", "huawei.com/Ascend310P", "huawei.com/Ascend310"),
        runtime_class="ascend",
    ),
    injection=Injection(
        cdi_kind="ascend.com/npu",
        runtime_variable="ASCEND_VISIBLE_DEVICES",
        runtime_selector="{minor_number}",
        runtime="ascend",
        shared_nodes=("/dev/davinci_manager",),
        node_stand_ins={"/dev/davinci_manager": "/dev/davinci_manager_docker"},
        optional_nodes=(
            *("/dev/devmm_svm", "/dev/hisi_hdc", "/dev/dvpp_cmdlist"),
            *("/dev/uburma/*", "/dev/ummu/*"),
            *(f"/dev/{name}" for name in _310B_NODES.split()),
        ),
        node="/dev/davinci{minor_number}",
        mounts=(
            *("/usr/local/Ascend/driver", "/usr/local/dcmi"),
            *("/usr/local/bin/npu-smi", "/usr/local/sbin/npu-smi"),
            *("/var/queue_schedule", "/etc/hccl_rootinfo.json"),
        ),
        loadable=tuple(
            f"/usr/local/Ascend/driver/lib64/{folder}/lib{name}.so"
            for folder in ("common", "driver")
            for name in _OWN_LIBRARIES.split()
        ),
        variant_mounts={
            # UnifiedBus.
            "950": (
                *(f"/usr/lib64/{name}" for name in ("libummu*", "liburma*", "urma", "libnl*")),
                *(f"/usr/bin/urma_{name}" for name in ("admin", "perftest", "ping")),
            ),
            # The chip is the host, so its system's files are the driver's.
            "310b": (
                *("/etc/sys_version.conf", "/etc/hdcBasic.cfg", "/var/slogd", "/var/dmp_daemon"),
                *(f"/usr/lib64/lib{name}.so" for name in _310B_LIBRARIES.split()),
                "/usr/lib64/aicpu_kernels",
            ),
        },
    ),
)
