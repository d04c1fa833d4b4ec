/* A stand-in libamdhip64.so on the same model, with only the hip names exported. Like the real one,
 * it calls its own exported functions, and its hipGetProcAddress is dlsym. */
#define SELECTOR "ROCR_VISIBLE_DEVICES"
#define REUSES_ADDRESSES 0
#include <dlfcn.h>

#include "cuda_standin.c"

typedef struct {
    size_t width, height, depth;
} extent;
typedef struct {
    CUdeviceptr address;
    size_t pitch, width, height;
} pitched;
typedef struct {
    int x, y, z, w, kind;
} channels;
static _Thread_local int chosen;
static _Thread_local CUresult last_error;

/* HIP_VISIBLE_DEVICES picks among ROCr's devices. One digit each is enough here. */
static int visible(int ordinal) {
    const char *list = getenv("HIP_VISIBLE_DEVICES");
    return list && *list ? list[2 * ordinal] - '0' : ordinal;
}
static CUresult begin(void) {
    CUcontext context;
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, visible(chosen)) ?: cuCtxSetCurrent(context);
}
#define HIP(name, parameters, ...) \
    CUresult name parameters { \
        CUresult result = begin() ?: ({ __VA_ARGS__; }); \
        return result ? last_error = result : OK; \
    }

CUresult hipGetLastError(void) {
    CUresult former = last_error;
    return last_error = OK, former;
}
CUresult hipSetDevice(int ordinal) { return chosen = ordinal, OK; }
HIP(hipGetDevice, (int *ordinal), *ordinal = chosen, OK)
HIP(hipGetDeviceCount, (int *count), cuDeviceGetCount(count))
HIP(hipDeviceGetUuid, (char *uuid, int ordinal), const char *id = gpus[visible(ordinal)].id;
    strncpy(uuid, *id == 'G' ? id + 4 : "XX", 16), OK)
HIP(hipDeviceTotalMem, (size_t *a, int b), cuDeviceTotalMem_v2(a, b))
HIP(hipDeviceGetAttribute, (int *a, int b, int c), *a = b == 63 ? 304 : 7, OK)
HIP(hipGetDevicePropertiesR0600, (size_t *a, int b), hipDeviceGetAttribute((int *)a + 388 / 4, 63, b),
    hipDeviceTotalMem(a + 288 / 8, b))
HIP(hipDeviceReset, (void), pools[visible(chosen)].is_destroyed = 1;
    cuDevicePrimaryCtxReset_v2(visible(chosen)))
HIP(hipMemGetInfo, (size_t *a, size_t *b), cuMemGetInfo_v2(a, b))
HIP(hipMalloc, (CUdeviceptr *a, size_t b), cuMemAlloc_v2(a, b))
HIP(hipMallocManaged, (CUdeviceptr *a, size_t b, unsigned c), hipMalloc(a, b))
HIP(hipExtMallocWithFlags, (CUdeviceptr *a, size_t b, unsigned c), hipMalloc(a, b))
HIP(hipMemAllocPitch, (CUdeviceptr *a, size_t *b, size_t c, size_t d, unsigned e),
    cuMemAllocPitch_v2(a, b, c, d, e))
HIP(hipMallocPitch, (CUdeviceptr *a, size_t *b, size_t c, size_t d), hipMemAllocPitch(a, b, c, d, 4))
HIP(hipMalloc3D, (pitched *a, extent b),
    hipMallocPitch(&a->address, &a->pitch, b.width, b.height * b.depth))
HIP(hipFree, (CUdeviceptr a), a ? cuMemFree_v2(a) : OK)
HIP(hipArrayCreate, (CUarray *a, const CUDA_ARRAY_DESCRIPTOR_v2 *b), cuArrayCreate_v2(a, b))
HIP(hipArray3DCreate, (CUarray *a, const CUDA_ARRAY3D_DESCRIPTOR_v2 *b), cuArray3DCreate_v2(a, b))
HIP(hipMipmappedArrayCreate, (CUmipmappedArray *a, const CUDA_ARRAY3D_DESCRIPTOR_v2 *b, unsigned c),
    cuMipmappedArrayCreate(a, b, c))
HIP(hipMalloc3DArray, (CUdeviceptr *a, const channels *b, extent c, unsigned d),
    hipMalloc(a, (b->x + b->y + b->z + b->w) / 8 * c.width * c.height * (c.depth ?: 1)))
HIP(hipMallocArray, (CUdeviceptr *a, const channels *b, size_t c, size_t d, unsigned e),
    hipMalloc3DArray(a, b, (extent){c, d}, e))
HIP(hipArrayDestroy, (CUarray a), cuArrayDestroy(a))
HIP(hipFreeArray, (CUarray a), hipArrayDestroy(a))
HIP(hipMipmappedArrayDestroy, (CUmipmappedArray a), cuMipmappedArrayDestroy(a))
HIP(hipMallocAsync, (CUdeviceptr *a, size_t b, CUstream c), cuMemAllocAsync(a, b, c))
HIP(hipMallocFromPoolAsync, (CUdeviceptr *a, size_t b, CUmemoryPool c, CUstream d),
    cuMemAllocFromPoolAsync(a, b, c, d))
HIP(hipFreeAsync, (CUdeviceptr a, CUstream b), cuMemFreeAsync(a, b))
HIP(hipDeviceGetMemPool, (CUmemoryPool *a, int b), cuDeviceGetMemPool(a, visible(b)))
HIP(hipDeviceGetDefaultMemPool, (CUmemoryPool *a, int b), hipDeviceGetMemPool(a, b))
HIP(hipMemPoolCreate, (CUmemoryPool *a, const CUmemPoolProps *b), cuMemPoolCreate(a, b))
HIP(hipMemPoolDestroy, (CUmemoryPool a), cuMemPoolDestroy(a))
HIP(hipMemPoolTrimTo, (CUmemoryPool a, size_t b), cuMemPoolTrimTo(a, b))
HIP(hipMemPoolGetAttribute, (CUmemoryPool a, int b, void *c), cuMemPoolGetAttribute(a, b, c))
HIP(hipMemCreate, (CUdeviceptr *a, size_t b, const CUmemAllocationProp *c, unsigned long long d),
    cuMemCreate(a, b, c, d))
HIP(hipMemRelease, (CUdeviceptr a), cuMemRelease(a))
HIP(hipMemMap, (CUdeviceptr a, size_t b, size_t c, CUdeviceptr d, unsigned long long e),
    cuMemMap(a, b, c, d, e))
HIP(hipMemUnmap, (CUdeviceptr a, size_t b), cuMemUnmap(a, b))
HIP(hipStreamCreateWithFlags, (CUstream *a, unsigned b), cuStreamCreate(a, b))
HIP(hipStreamSynchronize, (CUstream a), cuStreamSynchronize(a))
HIP(hipStreamBeginCapture, (CUstream a, int b), cuStreamBeginCapture_v2(a, b))
HIP(hipStreamEndCapture, (CUstream a, CUgraph *b), cuStreamEndCapture(a, b))
HIP(hipStreamIsCapturing, (CUstream a, CUstreamCaptureStatus *b), cuStreamIsCapturing(a, b))
HIP(hipThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *a), cuThreadExchangeStreamCaptureMode(a))
HIP(hipGraphGetNodes, (CUgraph a, CUgraphNode *b, size_t *c), cuGraphGetNodes(a, b, c))
HIP(hipGraphNodeGetType, (CUgraphNode a, CUgraphNodeType *b), cuGraphNodeGetType(a, b))
HIP(hipGraphMemAllocNodeGetParams, (CUgraphNode a, CUDA_MEM_ALLOC_NODE_PARAMS *b),
    cuGraphMemAllocNodeGetParams(a, b))
HIP(hipGraphMemFreeNodeGetParams, (CUgraphNode a, CUdeviceptr *b), *b = a->address, OK)
HIP(hipGraphInstantiateWithFlags, (CUgraphExec *a, CUgraph b, unsigned long long c),
    cuGraphInstantiateWithFlags(a, b, c))
HIP(hipGraphLaunch, (CUgraphExec a, CUstream b), cuGraphLaunch(a, b))
HIP(hipGraphExecDestroy, (CUgraphExec a), cuGraphExecDestroy(a))
HIP(hipDeviceGraphMemTrim, (int a), cuDeviceGraphMemTrim(a))
HIP(hipDeviceGetGraphMemAttribute, (int a, int b, void *c), cuDeviceGetGraphMemAttribute(a, b, c))

CUresult hipGetProcAddress(const char *name, void **address, int version, uint64_t flags, int *found) {
    *address = dlsym(dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD), name);
    return *address ? OK : CUDA_ERROR_INVALID_VALUE;
}
