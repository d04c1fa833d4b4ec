"""The numbers and layouts that these libraries have in common."""

from ctypes import Structure, c_char, c_uint, c_ulonglong

from gpuyard.model.devices import PciePath

Number = c_uint

INVALID_ARGUMENT = 2
NOT_SUPPORTED = 3
NO_PERMISSION = 4
INSUFFICIENT_SIZE = 7
INSUFFICIENT_POWER = 8
DRIVER_NOT_LOADED = 9
TIMEOUT = 10
LOST = 15
RESET_REQUIRED = 16
BLOCKED = 17
VERSION_MISMATCH = 18
NO_DEVICE = 28
UNKNOWN = 999
ERRORS = {
    INVALID_ARGUMENT: "invalid argument",
    NOT_SUPPORTED: "not supported",
    NO_PERMISSION: "no permission",
    INSUFFICIENT_POWER: "the card lacks power",
    TIMEOUT: "timeout",
    LOST: "the card is lost",
    RESET_REQUIRED: "the card needs a reset",
    BLOCKED: "the system denies access to the device",
    VERSION_MISMATCH: "the loaded kernel module and the library differ in version",
    UNKNOWN: "unknown error",
}

NOT_AVAILABLE = 2**64 - 1
TEXT_BYTES = 96
DIE_SENSOR = 0
SAME_BOARD, ONE_SWITCH, SWITCHES, HOST_BRIDGE, NUMA_NODE, SYSTEM = 0, 10, 20, 30, 40, 50
PCIE_PATHS: dict[int | None, PciePath] = {
    SAME_BOARD: "pix",
    ONE_SWITCH: "pix",
    SWITCHES: "pxb",
    HOST_BRIDGE: "phb",
    NUMA_NODE: "node",
    SYSTEM: "sys",
}


class PciInfo(Structure):
    """A card's PCI information, without the longer address at its end, in which vendors differ."""

    _fields_ = (("address", c_char * 16), ("_rest", c_uint * 13))


class Memory(Structure):
    _fields_ = (("total_bytes", c_ulonglong), ("_free", c_ulonglong), ("used_bytes", c_ulonglong))


class Utilization(Structure):
    _fields_ = (("percent", c_uint), ("_memory", c_uint))


class ShortProcess(Structure):
    _fields_ = (("pid", c_uint), ("used_bytes", c_ulonglong))
