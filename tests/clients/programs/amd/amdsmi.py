"""A stand-in for AMD's library, as far as Ray uses it. Like the real one, it sees every card."""

from enum import Enum

AmdSmiInitFlags = Enum("AmdSmiInitFlags", "INIT_AMD_GPUS")
AmdSmiMemoryType = Enum("AmdSmiMemoryType", "VRAM")


class AmdSmiLibraryException(Exception):
    pass


def amdsmi_init(flags):
    pass


def amdsmi_shut_down():
    pass


def amdsmi_get_processor_handles():
    return list(range(8))


def amdsmi_get_gpu_id(handle):
    return 0x74A1  # MI300X
