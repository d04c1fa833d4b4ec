/* What `gpuyard selftest` needs of the stand-in driver: its kernels by name, memory that holds data,
 * and checkpoints. No PTX is run. Each kernel has a twin here, which touches memory at its launch. */
#define ROUND_NS 8
#define MEETING_SIGNAL 255
#define PARAMETER(type, at) (*(type *)parameters[at])

CUresult cuGetErrorName(CUresult status, const char **name) { return *name = "STANDIN_ERROR", OK; }

/* Host memory behind a device address, which costs only the pages that are touched. */
static uint32_t *words_at(CUdeviceptr address, size_t bytes) {
    static struct {
        char *memory;
        int64_t bytes;
    } stores[4096];
    LOCKED;
    struct block *block = block_of(address);
    size_t offset = address & ((1ULL << 40) - 1);
    if (!block || block - blocks >= 4096 || offset + bytes > (size_t)block->bytes) return NULL;
    __auto_type store = &stores[block - blocks];
    if (store->bytes != block->bytes) {
        if (store->memory) munmap(store->memory, store->bytes);
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        store->memory = mmap(NULL, store->bytes = block->bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    }
    return (uint32_t *)(store->memory + offset);
}

/* A process's checkpoint state is in a file, since another process changes it. */
static struct checkpoint {
    CUprocessState state;
    int has_lost_data;
} *checkpoint_of(int pid) {
    char name[32];
    snprintf(name, sizeof name, "checkpoint-%d", pid);
    int fd = open_shared(name, sizeof(struct checkpoint));
    struct checkpoint *checkpoint = map_shared(fd, sizeof *checkpoint);
    return close(fd), checkpoint;
}

CUresult cuMemsetD32_v2(CUdeviceptr address, unsigned value, size_t count) {
    uint32_t *words = words_at(address, 4 * count);
    for (size_t at = 0; words && at < count; at++) words[at] = value;
    return words ? OK : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    static struct checkpoint *own;
    own = own ?: checkpoint_of(getpid());
    while (own->state != CU_PROCESS_STATE_RUNNING) nap(1000000);
    uint32_t *words = words_at(from, bytes);
    if (!words) return CUDA_ERROR_INVALID_VALUE;
    if (own->has_lost_data) own->has_lost_data = 0, words[0] = ~words[0];
    return memcpy(to, words, bytes), OK;
}

/* Ranks map their page before their first meeting, so meetings are counted from then. */
static int64_t meetings_before;
CUresult cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    meetings_before = world->signals[MEETING_SIGNAL];
    return flags & CU_MEMHOSTREGISTER_DEVICEMAP ? OK : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *memory, unsigned flags) {
    return *address = (uintptr_t)memory, flags ? CUDA_ERROR_INVALID_VALUE : OK;
}
CUresult cuMemHostUnregister(void *memory) { return OK; }

static struct kernel add_kernel(void **parameters) {
    uint32_t count = PARAMETER(uint32_t, 1), *words = words_at(PARAMETER(CUdeviceptr, 0), 4 * count);
    for (uint32_t at = 0; at < count; at++) words[at] += PARAMETER(uint32_t, 2) + at;
    return (struct kernel){.work_ns = 10000};
}

static struct kernel work_kernel(void **parameters) {
    return (struct kernel){.work_ns = (int64_t)PARAMETER(uint32_t, 1) * ROUND_NS};
}

static struct kernel meet_kernel(void **parameters) {
    int64_t awaits = meetings_before + 2 * PARAMETER(uint32_t, 3);
    return (struct kernel){.signal = MEETING_SIGNAL, .adds = 1, .awaits = awaits};
}

/* It notes the turns that the model gives if those who have work now go on having it. */
static struct kernel watch_kernel(void **parameters) {
    uint32_t most = PARAMETER(uint32_t, 1), for_ns = PARAMETER(uint32_t, 3);
    uint32_t *gaps = words_at(PARAMETER(CUdeviceptr, 0), 8 * most), others = 0;
    int own = current->gpu->client;
    LOCKED;
    enter_world();
    for (int client = 0; client < world->client_count; client++)
        others += client != own && world->clients[client].device == world->clients[own].device &&
                  has_work(client);
    leave_world();
    for (uint32_t at_ns = TURN_NS; others && at_ns < for_ns && most--; at_ns += TURN_NS) {
        *gaps++ = at_ns;
        *gaps++ = at_ns += others * TURN_NS;
    }
    return (struct kernel){.work_ns = for_ns / (1 + others)};
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    return *module = (CUmodule)strdup(image), OK;
}

CUresult cuModuleGetFunction(CUfunction *handle, CUmodule module, const char *name) {
    static struct {
        const char *name;
        struct function function;
    } known[] = {
        {"add", {add_kernel}}, {"work", {work_kernel}}, {"meet", {meet_kernel}}, {"watch", {watch_kernel}},
    };
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    for (size_t at = 0; at < sizeof known / sizeof *known; at++)
        if (!strcmp(known[at].name, name) && strstr((char *)module, entry))
            return *handle = function_handle(&known[at].function), OK;
    return CUDA_ERROR_NOT_FOUND;
}

/* Only the order of the calls is modelled: the memory stays on the device. */
static CUresult move_process(int pid, CUprocessState from, CUprocessState to) {
    if (!gpu_count) return CUDA_ERROR_NOT_INITIALIZED;
    struct checkpoint *checkpoint = checkpoint_of(pid);
    return checkpoint->state == from ? checkpoint->state = to, OK : CUDA_ERROR_ILLEGAL_STATE;
}
CUresult cuCheckpointProcessGetState(int pid, CUprocessState *state) {
    return *state = checkpoint_of(pid)->state, OK;
}
CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs *arguments) {
    return move_process(pid, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED);
}
CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs *arguments) {
    if (arguments && arguments->customStorageInfo_out) return CUDA_ERROR_INVALID_VALUE;
    return move_process(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED);
}
CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs *arguments) {
    if (arguments && arguments->gpuPairs) return CUDA_ERROR_INVALID_VALUE;
    checkpoint_of(pid)->has_lost_data = !!getenv("STANDIN_RESTORE_LOSES_DATA");
    return move_process(pid, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED);
}
CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs *arguments) {
    return move_process(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING);
}
