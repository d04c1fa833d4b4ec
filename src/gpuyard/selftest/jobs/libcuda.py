"""The calls of NVIDIA's driver API that the self-test makes, through ctypes."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

# By exported symbol, as cuda.h declares them. A test compiles these and the constants against it.
SIGNATURES = {
    "cuInit": "unsigned",
    "cuGetErrorName": "CUresult, const char**",
    "cuDriverGetVersion": "int*",
    "cuDeviceGetCount": "int*",
    "cuDeviceGet": "CUdevice*, int",
    "cuDeviceGetUuid_v2": "CUuuid*, CUdevice",
    "cuDeviceGetAttribute": "int*, CUdevice_attribute, CUdevice",
    "cuDeviceTotalMem_v2": "size_t*, CUdevice",
    "cuDevicePrimaryCtxRetain": "CUcontext*, CUdevice",
    "cuCtxSetCurrent": "CUcontext",
    "cuCtxSynchronize": "",
    "cuCtxGetLimit": "size_t*, CUlimit",
    "cuCtxSetLimit": "CUlimit, size_t",
    "cuMemGetInfo_v2": "size_t*, size_t*",
    "cuMemAlloc_v2": "CUdeviceptr*, size_t",
    "cuMemFree_v2": "CUdeviceptr",
    "cuMemAllocAsync": "CUdeviceptr*, size_t, CUstream",
    "cuMemFreeAsync": "CUdeviceptr, CUstream",
    "cuMemCreate": (
        "CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long"
    ),
    "cuMemRelease": "CUmemGenericAllocationHandle",
    "cuMemsetD32_v2": "CUdeviceptr, unsigned, size_t",
    "cuMemcpyDtoH_v2": "void*, CUdeviceptr, size_t",
    "cuMemHostRegister_v2": "void*, size_t, unsigned",
    "cuMemHostGetDevicePointer_v2": "CUdeviceptr*, void*, unsigned",
    "cuMemHostUnregister": "void*",
    "cuModuleLoadData": "CUmodule*, const void*",
    "cuModuleGetFunction": "CUfunction*, CUmodule, const char*",
    "cuLaunchKernel": f"CUfunction, {'unsigned, ' * 7}CUstream, void**, void**",
    "cuEventCreate": "CUevent*, unsigned",
    "cuEventRecord": "CUevent, CUstream",
    "cuEventQuery": "CUevent",
    "cuCheckpointProcessGetState": "int, CUprocessState*",
    "cuCheckpointProcessLock": "int, CUcheckpointLockArgs*",
    "cuCheckpointProcessCheckpoint": "int, CUcheckpointCheckpointArgs*",
    "cuCheckpointProcessRestore": "int, CUcheckpointRestoreArgs*",
    "cuCheckpointProcessUnlock": "int, CUcheckpointUnlockArgs*",
}
SCALARS: dict[str, Any] = {
    "unsigned": c_uint,
    "size_t": c_size_t,
    **dict.fromkeys(("int", "CUresult", "CUdevice", "CUdevice_attribute", "CUlimit"), c_int),
    **dict.fromkeys(("CUcontext", "CUstream", "CUmodule", "CUfunction", "CUevent"), c_void_p),
    **dict.fromkeys(
        ("unsigned long long", "CUdeviceptr", "CUmemGenericAllocationHandle"), c_uint64
    ),
}

CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NO_DEVICE = 100
CUDA_ERROR_NOT_READY = 600
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20
CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39
CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED = 90
CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115
CU_LIMIT_STACK_SIZE = 0
CU_LIMIT_MALLOC_HEAP_SIZE = 2
CU_EVENT_DISABLE_TIMING = 2
CU_MEMHOSTREGISTER_DEVICEMAP = 2
CU_MEM_ALLOCATION_TYPE_PINNED = 1
CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_PROCESS_STATE_RUNNING = 0
CU_PROCESS_STATE_CHECKPOINTED = 2


class CUmemAllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", c_int * 2),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_ubyte * 8),
    )


class CUcheckpointLockArgs(ctypes.Structure):
    """Zeroed, it also serves for the other three calls, whose arguments are as large."""

    _fields_ = (("timeoutMs", c_uint), ("reserved0", c_uint), ("reserved1", c_uint64 * 7))


class CudaError(Exception):
    def __init__(self, symbol: str, status: int) -> None:
        name = c_char_p()
        function("cuGetErrorName")(status, byref(name))
        super().__init__(f"{symbol} gave {status} ({(name.value or b'unknown').decode()})")
        self.status = status


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _typed(symbol: str, address: int | None) -> Callable[..., int]:
    names = filter(None, SIGNATURES[symbol].split(", "))
    types = (c_void_p if name.endswith("*") else SCALARS[name] for name in names)
    return ctypes.CFUNCTYPE(c_int, *types)(address or 0)


def address_of(symbol: str) -> int | None:
    """Return what any program finds under this name: the limiter's hook, if there is one."""
    return ctypes.cast(library()[symbol], c_void_p).value


def unhooked_address_of(symbol: str) -> int | None:
    """Return the driver's own function, found by glibc's dlsym and not the limiter's."""
    dlsym = ctypes.CDLL("libdl.so.2").dlsym
    dlsym.argtypes, dlsym.restype = (c_void_p, c_char_p), c_void_p
    address: int | None = dlsym(library()._handle, symbol.encode())
    return address


@cache
def function(symbol: str, *, hooked: bool = True) -> Callable[..., int]:
    return _typed(symbol, address_of(symbol) if hooked else unhooked_address_of(symbol))


def call(symbol: str, *arguments: object) -> None:
    if status := function(symbol)(*arguments):
        raise CudaError(symbol, status)


def get(kind: Any, symbol: str, *arguments: object) -> int:
    """Make a call whose first parameter receives the result, and return that."""
    result = kind()
    call(symbol, byref(result), *arguments)
    return int(result.value or 0)
