"""The parts of DCMI's two interfaces that are called."""

from ctypes import Structure, c_char, c_int, c_ubyte, c_uint, c_ulong, c_ulonglong

from msgspec import Struct

INVALID_PARAMETER = -8001
NOT_PERMITTED = -8002
INNER_ERROR = -8005
TIMED_OUT = -8006
INVALID_DEVICE = -8007
NO_DEVICE = -8008
IOCTL_FAILED = -8009
NOT_READY = -8012
NOT_IN_CONTAINER = -8013
UPGRADING = -8017
UNSUPPORTED = -8255
ERRORS = {
    INVALID_PARAMETER: "invalid parameter",
    NOT_PERMITTED: "not permitted",
    INNER_ERROR: "internal error",
    TIMED_OUT: "timed out",
    INVALID_DEVICE: "invalid device id",
    NO_DEVICE: "no such device",
    IOCTL_FAILED: "the kernel's driver did not answer",
    NOT_READY: "the device is not ready",
    NOT_IN_CONTAINER: "not supported in a container",
    UPGRADING: "its firmware is being upgraded",
    UNSUPPORTED: "not supported",
}

MOST_BOARDS = 64
MOST_CHIPS_ON_BOARD = 16
NPU_UNIT = 0
V_DIE, D_DIE = 1, 2
DDR, HBM = 0, 2
AI_CORE_RATE = 2
ROCE_PORT = 1
IPV4, IPV6 = 0, 1
PATH_SYS, PATH_PHB, PATH_HCCS, PATH_PXB, PATH_PIX, PATH_SIO, PATH_HCCS_SWITCH, PATH_UB = range(1, 9)


class Interface(Struct, frozen=True, kw_only=True):
    """The names that differ between DCMI's two interfaces. Of several, the newest comes first."""

    prefix: str
    chip_info: tuple[str, ...]
    pci_info: str
    die: str
    unique_die: int
    error_codes: str
    processes: str
    cpus: str


# Addresses a chip by its board and its number on that board.
V1 = Interface(
    prefix="dcmi_",
    chip_info=("get_device_chip_info_v2", "get_device_chip_info"),
    pci_info="get_device_pcie_info_v2",
    die="get_device_die_v2",
    unique_die=V_DIE,
    error_codes="get_device_errorcode_v2",
    processes="get_device_resource_info",
    cpus="get_affinity_cpu_info_by_device_id",
)
# Addresses it by its logic id. The 950 answers to this one alone, and no older chip does.
V2 = Interface(
    prefix="dcmiv2_",
    chip_info=("get_device_chip_info",),
    pci_info="get_device_pcie_info",
    die="get_device_die_id",
    unique_die=D_DIE,
    error_codes="get_device_error_code_list",
    processes="get_device_proc_mem_info",
    cpus="get_affinity_cpu_info_by_dev_id",
)


class ChipInfo(Structure):
    """A chip's names. The older call fills all but the last field."""

    _fields_ = (
        ("_type", c_char * 32),
        ("name", c_char * 32),
        ("_version", c_char * 32),
        ("ai_cores", c_uint),
        ("model_number", c_char * 32),
    )


class PciInfo(Structure):
    _fields_ = (
        ("_ids", c_uint * 4),
        ("domain", c_int),
        ("bus", c_uint),
        ("slot", c_uint),
        ("function", c_uint),
        ("_reserved", c_char * 32),
    )


class Die(Structure):
    _fields_ = (("words", c_uint * 5),)


class Hbm(Structure):
    _fields_ = (
        ("total_mib", c_ulonglong),
        ("_frequency", c_uint),
        ("used_mib", c_ulonglong),
        ("_rest", c_uint * 2),
    )


class Ddr(Structure):
    _fields_ = (("total_mib", c_ulonglong), ("available_mib", c_ulonglong), ("_rest", c_char * 96))


class OldDdr(Structure):
    _fields_ = (("total_mib", c_ulonglong), ("_frequency", c_uint), ("used_percent", c_uint))


class Ecc(Structure):
    _fields_ = (
        ("is_enabled", c_int),
        ("_corrected", c_uint),
        ("uncorrected", c_uint),
        ("_rest", c_uint * 6),
    )


class ProcessMemory(Structure):
    _fields_ = (("pid", c_int), ("memory_bytes", c_ulong))


class IpAddress(Structure):
    _fields_ = (("octets", c_ubyte * 16), ("family", c_int))
