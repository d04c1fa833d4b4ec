/* The stand-in driver's memory: plain, arrays, pools and VMM. */
#define POOL_CHUNK_BYTES (32LL << 20)

struct CUmemPoolHandle_st {
    struct gpu *gpu;
    int64_t used, reserved, pending, kept;
    int is_destroyed;
};
static struct CUmemPoolHandle_st pools[64];
static int pool_count = MOST_GPUS;

/* An address or handle is its block's number, shifted. Numbers are used again at once. */
static struct block {
    struct gpu *gpu;
    CUcontext context;
    CUmemoryPool pool;
    int64_t bytes;
    int references, next_free;
} blocks[1 << 18];
static int block_count = 1, first_free;
static struct {
    CUdeviceptr address;
    size_t bytes;
    CUmemGenericAllocationHandle handle;
} mappings[1024];

/* Lets a test act, once, between the driver's work and the return to its caller. */
void (*standin_meanwhile)(void);
static CUresult linger(CUresult result) {
    void (*act)(void) = standin_meanwhile;
    if (act) standin_meanwhile = NULL, act();
    return result;
}

static struct block *block_of(unsigned long long key) {
    unsigned long long at = key >> 40;
    return at < (unsigned)block_count && blocks[at].references ? &blocks[at] : NULL;
}

static CUresult new_block(void *key, struct block block, size_t bytes) {
    if (!key || !bytes) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > CAPACITY_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
    if (block.gpu && !block.pool && !take_memory(block.gpu, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    int at = first_free ?: block_count++;
    first_free = blocks[at].next_free;
    block.bytes = bytes, block.references = 1;
    blocks[at] = block;
    *(unsigned long long *)key = (unsigned long long)at << 40;
    return OK;
}

static void shrink_pool(CUmemoryPool pool, int64_t kept) {
    int64_t needed = pool->used + pool->pending > kept ? pool->used + pool->pending : kept;
    if (needed >= pool->reserved) return;
    needed = (needed + POOL_CHUNK_BYTES - 1) / POOL_CHUNK_BYTES * POOL_CHUNK_BYTES;
    if (pool->gpu) take_memory(pool->gpu, needed - pool->reserved);
    pool->reserved = needed;
}

static void finish_frees(void) {
    for (CUmemoryPool pool = pools; pool < pools + pool_count; pool++)
        pool->pending = 0, shrink_pool(pool, pool->kept);
}

static CUresult drop_block(unsigned long long key) {
    struct block *block = block_of(key);
    if (!block) return CUDA_ERROR_INVALID_VALUE;
    if (--block->references) return OK;
    if (block->pool) block->pool->used -= block->bytes, block->pool->pending += block->bytes;
    else if (block->gpu) take_memory(block->gpu, -block->bytes);
    if (block->pool && block->pool->is_destroyed) finish_frees();
    block->next_free = first_free, first_free = block - blocks;
    return OK;
}

static CUresult allocate(void *key, size_t bytes) {
    LOCKED;
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    return new_block(key, (struct block){.gpu = current->gpu, .context = current}, bytes);
}
static CUresult release(unsigned long long key) {
    LOCKED;
    return drop_block(key);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) { return allocate(address, bytes); }
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    return flags == CU_MEM_ATTACH_GLOBAL ? allocate(address, bytes) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element_bytes) {
    size_t unit = 128 * element_bytes; /* Only 4 gives what the limiter expects. */
    *pitch = (width + unit - 1) / unit * unit;
    return allocate(address, *pitch * height);
}
CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    reclaim_memory(current->gpu);
    *total_bytes = CAPACITY_BYTES, *free_bytes = CAPACITY_BYTES - current->gpu->hardware->used_bytes;
    return OK;
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR_v2 *shape,
                                unsigned levels) {
    size_t bytes = 0, element = shape->NumChannels * (shape->Format == CU_AD_FORMAT_FLOAT ? 4 : 1);
    for (unsigned at = 0; at < levels; at++)
        bytes += element * (shape->Width >> at) * (shape->Height >> at) * (shape->Depth >> at ?: 1);
    return allocate(array, bytes);
}
CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR_v2 *shape) {
    return cuMipmappedArrayCreate((CUmipmappedArray *)array, shape, 1);
}
CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR_v2 *flat) {
    CUDA_ARRAY3D_DESCRIPTOR_v2 shape = {flat->Width, flat->Height, 0, flat->Format, flat->NumChannels};
    return cuArray3DCreate_v2(array, &shape);
}
CUresult cuArrayDestroy(CUarray array) { return release((uintptr_t)array); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return release((uintptr_t)array); }

static struct gpu *gpu_of(CUmemLocation location) {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? &gpus[location.id] : NULL;
}
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    LOCKED;
    (*pool = &pools[device])->gpu = &gpus[device];
    return OK;
}
CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    return cuDeviceGetDefaultMemPool(pool, device);
}
/* As with driver 580, a pool does not tell where it is. */
CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    static CUmemoryPool of_host;
    LOCKED;
    if (gpu_of(*location)) return cuDeviceGetDefaultMemPool(pool, location->id);
    return *pool = of_host = of_host ?: &pools[pool_count++], OK;
}
CUresult cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    return cuMemGetDefaultMemPool(pool, location, type);
}
CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    {
        LOCKED;
        (*pool = &pools[pool_count++])->gpu = gpu_of(properties->location);
    }
    return linger(OK);
}
CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    LOCKED;
    pool->is_destroyed = 1, pool->kept = 0, finish_frees();
    return OK;
}
CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept) {
    LOCKED;
    TRY(refuse_during_capture());
    shrink_pool(pool, kept);
    return OK;
}
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    LOCKED;
    if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_INVALID_VALUE;
    pool->kept = *(cuuint64_t *)value < CAPACITY_BYTES ? *(int64_t *)value : CAPACITY_BYTES;
    return OK;
}
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    LOCKED;
    if (pool->is_destroyed) abort();
    if (attribute != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) return CUDA_ERROR_INVALID_VALUE;
    *(cuuint64_t *)value = pool->reserved;
    return OK;
}

static CUresult allocate_ordered(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
    LOCKED;
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    if (!pool) cuDeviceGetMemPool(&pool, stream->context->gpu - gpus);
    if (stream->capture) return add_allocation(stream->capture, pool->gpu - gpus, bytes, address);
    if (bytes > CAPACITY_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
    int64_t lacking = pool->used + bytes - pool->reserved;
    lacking = lacking > 0 ? (lacking + POOL_CHUNK_BYTES - 1) / POOL_CHUNK_BYTES * POOL_CHUNK_BYTES : 0;
    if (pool->gpu && !take_memory(pool->gpu, lacking)) return CUDA_ERROR_OUT_OF_MEMORY;
    pool->reserved += lacking, pool->used += bytes;
    pool->pending = pool->pending > (int64_t)bytes ? pool->pending - bytes : 0;
    return new_block(address, (struct block){.gpu = pool->gpu, .pool = pool}, bytes);
}
static CUresult free_ordered(CUdeviceptr address, CUstream stream) {
    LOCKED;
    return stream && stream->capture ? add_free(stream->capture, address) : drop_block(address);
}
ON_STREAM(cuMemAllocAsync, (CUdeviceptr *a, size_t b, CUstream s), allocate_ordered(a, b, NULL, OF(s)))
ON_STREAM(cuMemAllocFromPoolAsync, (CUdeviceptr *a, size_t b, CUmemoryPool p, CUstream s),
          allocate_ordered(a, b, p, OF(s)))
ON_STREAM(cuMemFreeAsync, (CUdeviceptr a, CUstream s), free_ordered(a, OF(s)))

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    LOCKED;
    return new_block(handle, (struct block){.gpu = gpu_of(properties->location)}, bytes);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return release(handle); }
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    LOCKED;
    if (!block_of(handle)) return CUDA_ERROR_INVALID_VALUE;
    __auto_type mapping = mappings;
    while (mapping->handle) mapping++;
    mapping->address = address, mapping->bytes = bytes, mapping->handle = handle;
    block_of(handle)->references++;
    return OK;
}
static CUresult unmap(CUdeviceptr address, size_t bytes) {
    LOCKED;
    if (bytes % 4096) return CUDA_ERROR_INVALID_VALUE;
    for (__auto_type each = mappings; each < mappings + 1024; each++)
        if (each->handle && each->address - address < bytes) drop_block(each->handle), each->handle = 0;
    return OK;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) { return linger(unmap(address, bytes)); }
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    LOCKED;
    for (__auto_type each = mappings; each < mappings + 1024; each++)
        if (each->handle && (uintptr_t)address - each->address < each->bytes)
            return block_of(*handle = each->handle)->references++, OK;
    return CUDA_ERROR_INVALID_VALUE;
}
