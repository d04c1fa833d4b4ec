"""The parts of CNDev that are called."""

from ctypes import Structure, c_char, c_int, c_int64, c_uint, c_uint64

# For the structs that have a `version`.
API_VERSION = 6

NO_DRIVER = 1
OLD_DRIVER = 2
UNSUPPORTED_VERSION = 3
INVALID_DEVICE = 6
UNKNOWN = 7
NO_ROOM = 9
UNSUPPORTED = 10
NO_DEVICES = 12
NO_PERMISSION = 13
TIMED_OUT = 17
IN_PROBLEM = 18
ERRORS = {
    NO_DRIVER: "the driver is not loaded",
    OLD_DRIVER: "the driver is too old for this library",
    UNSUPPORTED_VERSION: "unsupported API version",
    INVALID_DEVICE: "no such device",
    UNKNOWN: "internal error",
    NO_ROOM: "insufficient space",
    UNSUPPORTED: "not supported",
    NO_DEVICES: "the driver finds no device",
    NO_PERMISSION: "not permitted",
    TIMED_OUT: "timed out",
    IN_PROBLEM: "the device has failed",
}

COMPUTE_PROHIBITED = 2
INCIDENT_FAILURE = 20
LINK_DOWN = 0
PATH_BOARD, PATH_SWITCH, PATH_SWITCHES, PATH_HOST_BRIDGE, PATH_CPU, PATH_SYSTEM = range(1, 7)


class Number(Structure):
    """The layout of the many structures that hold a version and one value."""

    _fields_ = (("version", c_int), ("value", c_int))


class Uuid(Structure):
    _fields_ = (("version", c_int), ("text", c_char * 37), ("_rest", c_uint64))


class PciInfo(Structure):
    _fields_ = (
        ("_ids", c_uint * 3),
        ("domain", c_uint),
        ("bus", c_uint),
        ("slot", c_uint),
        ("function", c_uint),
        ("_rest", c_uint * 9),
    )


class Versions(Structure):
    _fields_ = (
        ("version", c_int),
        ("_firmware", c_uint * 3),
        ("major", c_uint),
        ("minor", c_uint),
        ("build", c_uint),
    )


class Memory(Structure):
    _fields_ = (("total_mib", c_int64), ("used_mib", c_int64), ("_rest", c_int64 * 20))


class Utilization(Structure):
    _fields_ = (("version", c_int), ("percent", c_int), ("_cores", c_int * 80))


class Temperature(Structure):
    _fields_ = (
        ("version", c_int),
        ("board_celsius", c_int),
        ("_parts", c_int * 28),
        ("chip_celsius", c_int),
        ("_rest", c_int * 6),
    )


class Power(Structure):
    _fields_ = (("watts", c_int), ("limit_watts", c_int), ("_rest", c_int * 19))


class Ecc(Structure):
    _fields_ = (
        ("version", c_int),
        ("_by_kind", c_uint64 * 5),
        ("uncorrected", c_uint64),
        ("_rest", c_uint64 * 2),
    )


class Health(Structure):
    _fields_ = (("version", c_int), ("is_healthy", c_int), ("_states", c_int * 2))


class Incident(Structure):
    _fields_ = (
        ("_system", c_int),
        ("severity", c_int),
        ("message", c_char * 512),
        ("_rest", c_uint * 5),
    )


class HealthReport(Structure):
    _fields_ = (
        ("is_healthy", c_int),
        ("_states", c_int * 3),
        ("incident_count", c_uint),
        ("incidents", Incident * 64),
        ("_reserved", c_uint * 8),
    )


class ProcessMemory(Structure):
    _fields_ = (
        ("version", c_int),
        ("pid", c_uint),
        ("memory_kib", c_uint64),
        ("_virtual", c_uint64),
    )


class LinkStatus(Structure):
    _fields_ = (("state", c_int), ("_rest", c_uint * 10))


class FarEnd(Structure):
    _fields_ = (
        ("version", c_int),
        ("_place", c_uint64 * 5),
        ("uuid", c_char * 37),
        ("_rest", c_uint64 * 36),
    )
