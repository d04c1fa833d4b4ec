"""Every metric of our own. Dashboards depend on these names and labels."""

from gpuyard.metrics.page import Family

_NODE = ("node",)
_DEVICE = "node", "device", "index"
_PARTITION = "node", "device", "partition"
_WORKLOAD = "node", "namespace", "workload", "owner"
_GRANT = *_WORKLOAD, "container", "device", "partition"

BUILD = Family(
    "gpuyard_build_info", "The version, and which program serves this.", ("version", "component")
)
SIMULATED = Family("gpuyard_simulated", "1 if the hardware is simulated.", _NODE)
SOURCE_UP = Family(
    "gpuyard_source_up",
    "1 if the hardware, the ledger or the cluster could be read for this scrape.",
    ("node", "source"),
)
DRIVER_UP = Family("gpuyard_driver_up", "1 if a vendor's driver works.", ("node", "vendor"))

DEVICE_INFO = Family(
    "gpuyard_device_info",
    "What a card is.",
    (*_DEVICE, "vendor", "model", "pci_address", "driver_version"),
)
HEALTHY = Family("gpuyard_device_healthy", "1 if a card is healthy, 0 if it is not.", _DEVICE)
CORDONED = Family("gpuyard_device_cordoned", "1 if a card is taken out of service.", _DEVICE)
CAPACITY = Family("gpuyard_device_memory_capacity_bytes", "A card's memory.", _DEVICE)
MEMORY = Family(
    "gpuyard_device_memory_bytes",
    "A card's memory by state: used by workloads, reserved but unused, outside programs', or free.",
    (*_DEVICE, "state"),
)
MEMORY_USED = Family(
    "gpuyard_device_memory_used_bytes", "All memory in use on a card, by its driver.", _DEVICE
)
MEMORY_RESERVED = Family(
    "gpuyard_device_memory_reserved_bytes", "Memory granted on a card.", _DEVICE
)
COMPUTE_RESERVED = Family(
    "gpuyard_device_compute_reserved_ratio", "Compute granted on a card.", _DEVICE
)
UTILIZATION = Family("gpuyard_device_utilization_ratio", "How busy a card is.", _DEVICE)
TEMPERATURE = Family("gpuyard_device_temperature_celsius", "A card's temperature.", _DEVICE)
POWER = Family("gpuyard_device_power_watts", "What a card draws.", _DEVICE)
POWER_LIMIT = Family("gpuyard_device_power_limit_watts", "What a card may draw.", _DEVICE)
ECC_ERRORS = Family(
    "gpuyard_device_uncorrected_ecc_errors_total",
    "A card's memory errors that could not be corrected.",
    _DEVICE,
    "counter",
)
HOLDERS = Family("gpuyard_device_workloads", "Workloads that hold some of a card.", _DEVICE)
PARTITION_INFO = Family("gpuyard_partition_info", "What a partition is.", (*_PARTITION, "profile"))
PARTITION_MEMORY = Family(
    "gpuyard_partition_memory_bytes", "A partition's memory by state.", (*_PARTITION, "state")
)

WORKLOAD_INFO = Family(
    "gpuyard_workload_info", "A workload, lease or pod that runs.", (*_WORKLOAD, "backend")
)
STARTED = Family("gpuyard_workload_start_time_seconds", "When it started.", _WORKLOAD)
MEMORY_LIMIT = Family(
    "gpuyard_workload_memory_limit_bytes",
    "A container's grant on a device, and what holds it to that.",
    (*_GRANT, "isolation"),
)
WORKLOAD_MEMORY = Family(
    "gpuyard_workload_memory_used_bytes", "What a container uses of a device's memory.", _GRANT
)
COMPUTE_LIMIT = Family(
    "gpuyard_workload_compute_limit_ratio", "A container's share of a device's compute.", _GRANT
)
WORKLOAD_COMPUTE = Family(
    "gpuyard_workload_compute_used_ratio", "What a container uses of a device's compute.", _GRANT
)

ARRAY_TASKS = Family(
    "gpuyard_array_tasks", "The tasks of an array that has not ended.", (*_WORKLOAD, "state")
)

QUEUE_LENGTH = Family("gpuyard_queue_length", "Workloads or pods that wait for devices.", _NODE)
QUEUE_BY_OWNER = Family("gpuyard_queue_workloads", "Those of each owner.", ("node", "owner"))
LONGEST_WAIT = Family(
    "gpuyard_queue_longest_wait_seconds", "How long the oldest of them has waited.", _NODE
)
WAITS = Family(
    "gpuyard_queue_wait_seconds", "From submission until devices were granted.", _NODE, "histogram"
)
DECISIONS = Family(
    "gpuyard_decision_duration_seconds",
    "How long it took to choose devices, or to find that there are none.",
    _NODE,
    "histogram",
)

CLUSTER_CAPACITY = Family(
    "gpuyard_cluster_device_memory_capacity_bytes",
    "What the scheduler may grant of a device.",
    ("node", "device"),
)
CLUSTER_MEMORY = Family(
    "gpuyard_cluster_device_memory_reserved_bytes",
    "What it counts as granted of that.",
    ("node", "device"),
)
CLUSTER_COMPUTE = Family(
    "gpuyard_cluster_device_compute_reserved_ratio",
    "The compute that it counts as granted on a device.",
    ("node", "device"),
)
POD_MEMORY = Family(
    "gpuyard_cluster_pod_memory_limit_bytes",
    "A container's grant on a device, as the scheduler knows it.",
    ("node", "namespace", "workload", "container", "device"),
)
BINDINGS = Family(
    "gpuyard_cluster_bindings_total", "Pods bound, or failed to be.", ("result",), "counter"
)
