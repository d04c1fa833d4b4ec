"""The part of MXSML's interface that is used."""

from ctypes import Structure, c_char, c_int, c_long, c_uint, c_ulong

NO_DEVICE = 2
NOT_SUPPORTED = 3
SYSFS_ERROR = 4
INVALID_DEVICE_ID = 6
PERMISSION_DENIED = 8
ERRORS = {
    NO_DEVICE: "no device",
    NOT_SUPPORTED: "not supported",
    SYSFS_ERROR: "the driver's files cannot be read",
    INVALID_DEVICE_ID: "no such device",
    PERMISSION_DENIED: "permission denied",
}

PHYSICAL_FUNCTION = 1
DRIVER_VERSION = 1
VERSION_BYTES = 64
HOTSPOT_SENSOR = 0
# What computes on the N series, and on the others.
DLA_USAGE = 0
XCORE_USAGE = 4
MOST_RAILS = 3
MOST_LISTED_IDS = 128
MOST_USES = 64

SAME_BOARD = 0
ONE_SWITCH = 1
SEVERAL_SWITCHES = 2
HOST_BRIDGE = 3
SAME_NODE = 4
METAXLINK = 5
ACROSS_NODES = 6


class DeviceInfo(Structure):
    _fields_ = (
        ("_numbers", c_uint * 2),
        ("pci_address", c_char * 32),
        ("_kernel_ids", c_uint * 2),
        ("uuid", c_char * 96),
        ("_brand", c_uint),
        ("mode", c_uint),
        ("name", c_char * 32),
    )


class DeviceIds(Structure):
    _fields_ = (("count", c_int), ("ids", c_int * MOST_LISTED_IDS))


class UnavailableReason(Structure):
    _fields_ = (("code", c_int), ("text", c_char * 64))


class Memory(Structure):
    _fields_ = (
        ("_mapped", c_long * 2),
        ("total_kib", c_long),
        ("used_kib", c_long),
        ("_system", c_long * 2),
    )


class Rail(Structure):
    _fields_ = (("_voltage_and_current", c_uint * 2), ("milliwatts", c_uint))


class EccErrors(Structure):
    _fields_ = (
        ("_sram_corrected", c_uint),
        ("sram_uncorrected", c_uint),
        ("_dram_corrected", c_uint),
        ("dram_uncorrected", c_uint),
        ("_retired_pages", c_uint),
    )


class LinkEnd(Structure):
    _fields_ = (("_number", c_int), ("pci_address", c_char * 32))


class Use(Structure):
    """One process's use of one die. Versions 2 and 3 differ only in the padding."""

    _fields_ = (
        ("pci_address", c_char * 32),
        ("_number", c_uint),
        ("memory_bytes", c_ulong),
        ("_die", c_uint * 2),
    )


class ProcessInfo(Structure):
    _fields_ = (
        ("pid", c_uint),
        ("_name", c_char * 64),
        ("use_count", c_uint),
        ("uses", Use * MOST_USES),
    )
