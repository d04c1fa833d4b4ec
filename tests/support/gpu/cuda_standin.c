/* A stand-in libcuda.so.1, compiled against NVIDIA's own cuda.h and cudaTypedefs.h, which so check
 * each signature and version. Its devices are those that CUDA_VISIBLE_DEVICES names.
 *
 * A number there counts the UUIDs in $STANDIN_HOST. Without that variable it stands for the UUID at
 * its own place in $GPUYARD_DEVICES, which is right until a program changes the list. */
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <cudaTypedefs.h>
#include <pthread.h>
#include <string.h>

#include "device.h"

#ifndef SELECTOR
#define SELECTOR "CUDA_VISIBLE_DEVICES"
#define REUSES_ADDRESSES 1
#endif
#define OK CUDA_SUCCESS
#define MOST_GPUS 8
#define THREADS (16 * 2048)
/* With its usual limits, and before any code is loaded. */
#define CONTEXT_BYTES (64 << 20)
#define TRY(call) do { CUresult status_ = (call); if (status_) return status_; } while (0)

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)

/* A mark is a count of the kernels that a queue has been given. */
struct CUstream_st {
    CUcontext context;
    _Atomic CUgraph capture;
    int queue;
    _Atomic int64_t mark;
};
struct CUctx_st {
    struct gpu *gpu;
    struct CUstream_st legacy;
    int references, life;
    atomic_int freeing;
    _Atomic int64_t marks[QUEUES_PER_CLIENT];
    /* What it takes itself. */
    int64_t bytes;
    _Atomic size_t limits[3];
};
struct CUevent_st {
    CUcontext context;
    int life;
    /* Its mark and its queue, or -1 if it was captured. */
    _Atomic int64_t place;
};
static struct gpu gpus[MOST_GPUS];
static int gpu_count, context_count = MOST_GPUS, event_count, stream_count;
static struct CUctx_st contexts[32];
static struct CUevent_st events[1024];
static struct CUstream_st streams[1024];
static _Thread_local CUcontext current, pushed;
static _Thread_local struct CUstream_st per_thread;

static CUstream stream_of(CUstream given, CUstream by_default) {
    given = given ?: by_default;
    if (given != CU_STREAM_LEGACY && given != CU_STREAM_PER_THREAD) return given;
    per_thread.context = current;
    return !current ? NULL : given == CU_STREAM_LEGACY ? &current->legacy : &per_thread;
}
#define OF(stream) stream_of(stream, by_default)
#define ON_STREAM(name, parameters, call) \
    CUresult name parameters { CUstream by_default = CU_STREAM_LEGACY; return call; } \
    CUresult name##_ptsz parameters { CUstream by_default = CU_STREAM_PER_THREAD; return call; }

#include "cuda_graphs.h"
#include "cuda_memory.h"

/* False if the list is too short. */
static int copy_item(char item[64], const char *list, int at) {
    for (; list && at; at--) list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
    return list && sscanf(list, "%63[^,]", item) == 1;
}
CUresult cuInit(unsigned flags) {
    LOCKED;
    if (gpu_count) return OK;
    for (char *id; gpu_count < MOST_GPUS && copy_item(id = gpus[gpu_count].id, getenv(SELECTOR), gpu_count);) {
        const char *host = getenv("STANDIN_HOST");
        if (!id[strspn(id, "0123456789")])
            copy_item(id, host ?: getenv("GPUYARD_DEVICES"), host ? atoi(id) : gpu_count);
        open_gpu(&gpus[gpu_count++]);
    }
    return gpu_count ? OK : CUDA_ERROR_NO_DEVICE;
}
static CUresult check(CUdevice device) {
    if (!gpu_count) return CUDA_ERROR_NOT_INITIALIZED;
    return device >= 0 && device < gpu_count ? OK : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, OK; }
CUresult cuDeviceGetCount(int *count) { return *count = gpu_count, OK; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return check(*device = ordinal); }
CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    return *bytes = CAPACITY_BYTES, check(device);
}
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    TRY(check(device));
    const char *at = strchr(gpus[device].id, '-');
    for (int index = 0; index < 16; index++, at += 2)
        sscanf(at += *at == '-', "%2hhx", &uuid->bytes[index]);
    return OK;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 16; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: *value = THREADS / 16; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: *value = 1; break;
    default: *value = 0;
    }
    return check(device);
}

static CUresult start_context(CUcontext context, CUdevice device) {
    if (context->gpu) return OK;
    if (!take_memory(&gpus[device], CONTEXT_BYTES)) return CUDA_ERROR_OUT_OF_MEMORY;
    context->gpu = &gpus[device], context->legacy.context = context, context->bytes = CONTEXT_BYTES;
    context->limits[CU_LIMIT_STACK_SIZE] = 1024;
    context->limits[CU_LIMIT_PRINTF_FIFO_SIZE] = 1 << 20;
    context->limits[CU_LIMIT_MALLOC_HEAP_SIZE] = 8 << 20;
    return OK;
}
static CUresult take_for_context(CUcontext context, int64_t bytes) {
    return take_memory(context->gpu, bytes) ? context->bytes += bytes, OK : CUDA_ERROR_OUT_OF_MEMORY;
}
/* Each thread that the device can hold has a stack. */
static CUresult set_limit(CUcontext context, CUlimit limit, size_t value) {
    LOCKED;
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    if (limit > CU_LIMIT_MALLOC_HEAP_SIZE) return CUDA_ERROR_UNSUPPORTED_LIMIT;
    if (value > (limit == CU_LIMIT_STACK_SIZE ? 512 << 10 : CAPACITY_BYTES)) return CUDA_ERROR_INVALID_VALUE;
    int64_t more = value - context->limits[limit];
    TRY(take_for_context(context, more * (limit == CU_LIMIT_STACK_SIZE ? THREADS : 1)));
    return context->limits[limit] = value, OK;
}
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return set_limit(current, limit, value); }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    return limit > CU_LIMIT_MALLOC_HEAP_SIZE ? CUDA_ERROR_UNSUPPORTED_LIMIT : (*value = current->limits[limit], OK);
}
static CUresult end_context(CUcontext context) {
    LOCKED;
    if (!context->gpu) return CUDA_ERROR_INVALID_CONTEXT;
    for (unsigned long long at = 1; at < (unsigned)block_count; at++)
        if (blocks[at].context == context) drop_block(at << 40);
    take_memory(context->gpu, -context->bytes);
    context->gpu = NULL, context->life++;
    if (current == context) current = NULL;
    /* The next one gets its address, as it may from malloc. */
    context_count -= context_count > MOST_GPUS && context == &contexts[context_count - 1];
    return OK;
}
CUresult cuCtxDestroy_v2(CUcontext context) { return linger(end_context(context)); }
CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *more, unsigned flags, CUdevice device) {
    LOCKED;
    return check(device) ?: start_context(current = *context = &contexts[context_count++], device);
}
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    return cuCtxCreate_v4(context, NULL, flags, device);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    LOCKED;
    TRY(check(device));
    (*context = &contexts[device])->references++;
    return start_context(*context, device);
}
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    LOCKED;
    return --contexts[device].references ? OK : cuCtxDestroy_v2(&contexts[device]);
}
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) { return cuCtxDestroy_v2(&contexts[device]); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    LOCKED;
    return *flags = 0, *is_active = !!contexts[device].gpu, OK;
}
CUresult cuCtxAttach(CUcontext *context, unsigned flags) {
    return (*context = current)->references++, OK;
}
CUresult cuCtxDetach(CUcontext context) { return context->references-- ? OK : cuCtxDestroy_v2(context); }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, OK; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { return pushed = current, current = context, OK; }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { return *context = current, current = pushed, OK; }
CUresult cuCtxGetDevice(CUdevice *device) {
    return current ? (*device = current->gpu - gpus, OK) : CUDA_ERROR_INVALID_CONTEXT;
}

#include "cuda_work.h"
#if __has_include("cuda_modules.h")
#include "cuda_modules.h"
#endif

/* Each function with the version from which cuGetProcAddress gives it, oldest first. */
#define PLAIN(name, since, function) {#name, since, 0, (PFN_##name##_v##since){function}},
#define SAME(name, since) PLAIN(name, since, name)
#define V2(name, since) PLAIN(name, since, name##_v2)
#define BOTH(name, since, per_thread_since, function) \
    PLAIN(name, since, function) \
    {#name, per_thread_since, 1, (PFN_##name##_v##per_thread_since##_ptsz){function##_ptsz}},
#define STREAMED(name, since, per_thread_since) BOTH(name, since, per_thread_since, name)

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *found) {
    const struct {
        const char *name;
        int since, is_per_thread;
        void *function;
    } entries[] = {
        SAME(cuGetProcAddress, 11030) V2(cuGetProcAddress, 12000) SAME(cuInit, 2000)
        SAME(cuDriverGetVersion, 2020) SAME(cuDeviceGet, 2000) SAME(cuDeviceGetCount, 2000)
        V2(cuDeviceTotalMem, 3020) V2(cuDeviceGetUuid, 11040) SAME(cuDeviceGetAttribute, 2000)
        V2(cuCtxCreate, 3020) PLAIN(cuCtxCreate, 12050, cuCtxCreate_v4) V2(cuCtxDestroy, 4000)
        SAME(cuDevicePrimaryCtxRetain, 7000) V2(cuDevicePrimaryCtxRelease, 11000)
        V2(cuDevicePrimaryCtxReset, 11000) SAME(cuCtxSetCurrent, 4000) SAME(cuCtxSynchronize, 2000)
        V2(cuCtxSynchronize, 13000) V2(cuMemAlloc, 3020) SAME(cuMemAllocManaged, 6000)
        V2(cuMemAllocPitch, 3020) V2(cuMemFree, 3020) V2(cuMemGetInfo, 3020) V2(cuArrayCreate, 3020)
        V2(cuArray3DCreate, 3020) SAME(cuMipmappedArrayCreate, 5000) SAME(cuArrayDestroy, 2000)
        SAME(cuMipmappedArrayDestroy, 5000) SAME(cuDeviceGetDefaultMemPool, 11020)
        SAME(cuMemPoolCreate, 11020) SAME(cuMemPoolDestroy, 11020) SAME(cuMemPoolTrimTo, 11020)
        SAME(cuMemPoolSetAttribute, 11020) STREAMED(cuMemAllocAsync, 11020, 11020)
        STREAMED(cuMemAllocFromPoolAsync, 11020, 11020) STREAMED(cuMemFreeAsync, 11020, 11020)
        SAME(cuMemCreate, 10020) SAME(cuMemRelease, 10020) SAME(cuMemMap, 10020)
        SAME(cuMemUnmap, 10020) SAME(cuMemRetainAllocationHandle, 11000) SAME(cuStreamCreate, 2000)
        STREAMED(cuStreamSynchronize, 2000, 7000) STREAMED(cuStreamEndCapture, 10000, 10000)
        BOTH(cuStreamBeginCapture, 10010, 10010, cuStreamBeginCapture_v2) SAME(cuGraphCreate, 10000)
        SAME(cuGraphAddChildGraphNode, 10000) SAME(cuGraphInstantiateWithFlags, 11040)
        SAME(cuGraphExecDestroy, 10000) STREAMED(cuGraphUpload, 11010, 11010)
        STREAMED(cuGraphLaunch, 10000, 10000) SAME(cuDeviceGraphMemTrim, 11040)
        STREAMED(cuLaunchKernel, 4000, 7000) STREAMED(cuLaunchKernelEx, 11060, 11060)
        STREAMED(cuLaunchCooperativeKernel, 9000, 9000) SAME(cuCtxAttach, 2000) SAME(cuCtxDetach, 2000)
        SAME(cuCtxSetLimit, 3010) SAME(cuCtxGetLimit, 3010) SAME(cuMemGetMemPool, 13000)
        SAME(cuMemGetDefaultMemPool, 13000)
    };
    *address = NULL;
    for (size_t at = 0; at < sizeof entries / sizeof *entries; at++)
        if (!strcmp(entries[at].name, name) && entries[at].since <= version &&
            (!entries[at].is_per_thread || flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM))
            *address = entries[at].function;
    if (found) *found = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return OK;
}
CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags) {
    cuGetProcAddress_v2(name, address, version, flags, NULL);
    return *address ? OK : CUDA_ERROR_NOT_FOUND;
}
