/* A GPU program for the tests: client ROUTE COMMAND... It is built for CUDA and, with HIP_CLIENT,
 * for HIP, whose calls have the same shapes. Each command prints a line.
 *
 * ROUTE is how it finds the driver: linked, dlsym, default (dlsym on everything loaded), address,
 * address-1 (the first cuGetProcAddress) or per-thread. */
#include <cuda.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SHARED(X) \
    X(cuMemAlloc, hipMalloc) X(cuMemAllocManaged, hipMallocManaged) X(cuMemFree, hipFree) \
    X(cuMemAllocPitch, hipMemAllocPitch) X(cuMemGetInfo, hipMemGetInfo) \
    X(cuDeviceTotalMem, hipDeviceTotalMem) X(cuArrayCreate, hipArrayCreate) \
    X(cuArray3DCreate, hipArray3DCreate) X(cuArrayDestroy, hipArrayDestroy) \
    X(cuMipmappedArrayCreate, hipMipmappedArrayCreate) X(cuMemAllocAsync, hipMallocAsync) \
    X(cuMipmappedArrayDestroy, hipMipmappedArrayDestroy) X(cuMemFreeAsync, hipFreeAsync) \
    X(cuMemAllocFromPoolAsync, hipMallocFromPoolAsync) X(cuMemPoolCreate, hipMemPoolCreate) \
    X(cuMemCreate, hipMemCreate) X(cuMemRelease, hipMemRelease) X(cuMemMap, hipMemMap) \
    X(cuMemUnmap, hipMemUnmap) X(cuStreamCreate, hipStreamCreateWithFlags) \
    X(cuStreamSynchronize, hipStreamSynchronize) X(cuStreamBeginCapture, hipStreamBeginCapture) \
    X(cuStreamEndCapture, hipStreamEndCapture) X(cuGraphLaunch, hipGraphLaunch) \
    X(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags) \
    X(cuGraphExecDestroy, hipGraphExecDestroy) X(cuDeviceGraphMemTrim, hipDeviceGraphMemTrim)
#define TEXT(word) #word
#define EXPANDED(word) TEXT(word)
#ifdef HIP_CLIENT
#define LIBRARY "libamdhip64.so.7"
#define FUNCTIONS SHARED
#define DECLARE(cuda, hip) extern __typeof__(cuda) hip;
SHARED(DECLARE)
int hipSetDevice(int), hipGetProcAddress(const char *, void **, int, uint64_t, int *);
#define FIND(cuda, hip) api.cuda = find(#hip, #hip, hip);
#else
#define LIBRARY "libcuda.so.1"
#define FUNCTIONS(X) \
    SHARED(X) X(cuInit, ) X(cuDevicePrimaryCtxRetain, ) X(cuDevicePrimaryCtxReset, ) \
    X(cuCtxSetCurrent, ) X(cuLaunchKernel, ) X(cuLaunchKernelEx, ) X(cuLaunchCooperativeKernel, )
#define FIND(cuda, hip) api.cuda = find(#cuda, EXPANDED(cuda), cuda);
#endif
#define FIELD(cuda, hip) __typeof__(cuda) *cuda;
static struct { FUNCTIONS(FIELD) } api;
#define MUST(call) do { int e = (call); if (e) printf("%s: %d\n", #call, e), exit(1); } while (0)
#define IS(a, b) !strcmp(a, b)
#define MIB ((size_t)1 << 20)

static const char *route;
static int device;
static CUstream stream;

static void *find(const char *name, const char *symbol, void *linked) {
    if (IS(route, "linked")) return linked;
    void *library = dlopen(LIBRARY, RTLD_NOW), *found = NULL;
    if (IS(route, "dlsym")) return dlsym(library, symbol);
    if (IS(route, "default")) return dlsym(RTLD_DEFAULT, symbol);
#ifdef HIP_CLIENT
    MUST(hipGetProcAddress(name, &found, 700, 0, NULL));
#else
    /* As the CUDA runtime does, it first asks the function for itself. */
    int is_first = IS(route, "address-1"), version = is_first ? 11080 : 13000;
    int (*get)(const char *, void **, int, uint64_t, int *) =
        dlsym(library, is_first ? "cuGetProcAddress" : "cuGetProcAddress_v2");
    MUST(get("cuGetProcAddress", (void **)&get, version, 0, NULL));
    MUST(get(name, &found, version, IS(route, "per-thread") ? 2 : 0, NULL));
#endif
    return found;
}

static int use_device(void) {
#ifdef HIP_CLIENT
    return hipSetDevice(device);
#else
    CUcontext context;
    return api.cuInit(0) ?: api.cuDevicePrimaryCtxRetain(&context, device) ?: api.cuCtxSetCurrent(context);
#endif
}

struct block {
    const char *kind;
    unsigned long long key;
    size_t bytes;
};
static _Thread_local struct block blocks[4096];
static _Thread_local int block_count;

static int run_graph_of(size_t bytes, CUgraphExec *made) {
    CUgraph graph;
    CUdeviceptr address;
    if (!stream) MUST(api.cuStreamCreate(&stream, 0));
    MUST(api.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(api.cuMemAllocAsync(&address, bytes, stream));
    MUST(api.cuStreamEndCapture(stream, &graph));
    MUST(api.cuGraphInstantiateWithFlags(made, graph, 0));
    int result = api.cuGraphLaunch(*made, stream);
    if (result) api.cuGraphExecDestroy(*made);
    return result;
}

static int allocate(const char *kind, size_t bytes) {
    static _Thread_local CUmemoryPool pool;
    struct block *block = &blocks[block_count];
    *block = (struct block){kind, 0, bytes};
    void *key = &block->key;
    CUmemLocation here = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    CUDA_ARRAY3D_DESCRIPTOR shape = {1024, 16, bytes >> 18, CU_AD_FORMAT_FLOAT, 4, 0};
    CUDA_ARRAY_DESCRIPTOR flat = {1024, bytes >> 12, CU_AD_FORMAT_UNSIGNED_INT8, 4};
    CUmemAllocationProp physical = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = here};
    size_t pitch;
    if (IS(kind, "pool") && !pool) MUST(api.cuMemPoolCreate(&pool, &(CUmemPoolProps){.location = here}));
    int result = IS(kind, "plain")     ? api.cuMemAlloc(key, bytes)
                 : IS(kind, "managed") ? api.cuMemAllocManaged(key, bytes, CU_MEM_ATTACH_GLOBAL)
                 : IS(kind, "pitched") ? api.cuMemAllocPitch(key, &pitch, 100, bytes >> 9, 4)
                 : IS(kind, "async")   ? api.cuMemAllocAsync(key, bytes, NULL)
                 : IS(kind, "pool")    ? api.cuMemAllocFromPoolAsync(key, bytes, pool, NULL)
                 : IS(kind, "array")   ? api.cuArrayCreate(key, &flat)
                 : IS(kind, "array3d") ? api.cuArray3DCreate(key, &shape)
                 : IS(kind, "mipmap")  ? api.cuMipmappedArrayCreate(key, &shape, 1)
                 : IS(kind, "graph")   ? run_graph_of(bytes, key)
                                       : api.cuMemCreate(key, bytes, &physical, 0);
    if (!result && IS(kind, "mapped")) {
        MUST(api.cuMemMap(block->key + 4096, bytes, 0, block->key, 0));
        MUST(api.cuMemRelease(block->key));
    }
    block_count += !result;
    return result;
}

static void free_all(void) {
    while (block_count) {
        struct block block = blocks[--block_count];
        const char *kind = block.kind;
        void *handle = (void *)block.key;
        MUST(IS(kind, "async") || IS(kind, "pool")
                 ? api.cuMemFreeAsync(block.key, NULL) ?: api.cuStreamSynchronize(NULL)
             : !strncmp(kind, "array", 5) ? api.cuArrayDestroy(handle)
             : IS(kind, "mipmap")         ? api.cuMipmappedArrayDestroy(handle)
             : IS(kind, "graph") ? api.cuGraphExecDestroy(handle) ?: api.cuDeviceGraphMemTrim(device)
             : IS(kind, "vmm")            ? api.cuMemRelease(block.key)
             : IS(kind, "mapped")         ? api.cuMemUnmap(block.key + 4096, block.bytes)
                                          : api.cuMemFree(block.key));
    }
}

static double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

#ifndef HIP_CLIENT
/* A short kernel has a large grid, so that counting blocks would get it backwards. */
static int launch(const char *how, long microseconds, CUstream on) {
    CUfunction kernel = (CUfunction)(microseconds * 1000 + 1);
    unsigned grid = 1000000 / (microseconds + 1) + 1;
    CUlaunchConfig config = {grid, 1, 1, 32, 1, 1, 0, on};
    if (IS(how, "ex")) return api.cuLaunchKernelEx(&config, kernel, NULL, NULL);
    if (IS(how, "cooperative"))
        return api.cuLaunchCooperativeKernel(kernel, grid, 1, 1, 32, 1, 1, 0, on, NULL);
    return api.cuLaunchKernel(kernel, grid, 1, 1, 32, 1, 1, 0, on, NULL, NULL);
}

/* HOW is kernel, ex, cooperative or graph, which never wait; sync, which waits for each kernel;
 * or rest, which then also sleeps for four times as long. */
static void spin(const char *how, long microseconds, double seconds) {
    CUgraph graph;
    CUgraphExec executable = NULL;
    if (IS(how, "graph")) {
        MUST(api.cuStreamCreate(&stream, 0));
        MUST(api.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        for (int at = 0; at < 10; at++) MUST(launch("kernel", microseconds / 10, stream) ?: usleep(1000));
        MUST(api.cuStreamEndCapture(stream, &graph));
        MUST(api.cuGraphInstantiateWithFlags(&executable, graph, 0));
    }
    for (double end = now_seconds() + seconds; now_seconds() < end;) {
        MUST(executable ? api.cuGraphLaunch(executable, stream) : launch(how, microseconds, NULL));
        if (IS(how, "sync") || IS(how, "rest")) MUST(api.cuStreamSynchronize(NULL));
        if (IS(how, "rest")) usleep(4 * microseconds);
    }
    if (executable) api.cuGraphExecDestroy(executable);
}
#endif

/* Allocates in every way until it is refused, and frees, over and over. */
static void *churn(void *seconds) {
    static const char *kinds[] = {"plain", "async", "vmm", "array", "pool", "mapped", "pitched"};
    MUST(use_device());
    size_t free_bytes, total_bytes;
    int at = 0;
    for (double end = now_seconds() + *(double *)seconds; now_seconds() < end; free_all()) {
        while (!allocate(kinds[at++ % 7], 32 * MIB)) {
        }
        MUST(api.cuMemGetInfo(&free_bytes, &total_bytes));
#ifndef HIP_CLIENT
        MUST(launch("kernel", 50, NULL));
#endif
    }
    return NULL;
}

/* The least time of several rounds, in nanoseconds. WHAT is launch; pair, which frees the newest
 * allocation and makes another; or scattered, which does that to any of those that are live. */
static void measure(const char *what, long live) {
    CUdeviceptr *held = calloc(live + 1, sizeof *held);
    for (long at = 0; at <= live; at++) MUST(api.cuMemAlloc(&held[at], 512));
    double least = 1e9;
    int is_pair = strcmp(what, "launch");
    long choices = IS(what, "scattered") ? live + 1 : 1;
    for (unsigned round = 0, random = 1; round < 15; round++) {
        double began = now_seconds();
        for (int count = 0; count < 100000; count++) {
            CUdeviceptr *each = &held[live - ((random = random * 1664525 + 1013904223) >> 8) % choices];
            if (is_pair) MUST(api.cuMemFree(*each) ?: api.cuMemAlloc(each, 512));
#ifndef HIP_CLIENT
            else MUST(api.cuLaunchKernel((CUfunction)1, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
#endif
        }
        if ((began = now_seconds() - began) < least) least = began;
    }
    printf("%.1f\n", least * 1e4);
    free(held);
}

static char **run_command(char **word) {
    const char *command = *word++;
    size_t free_bytes, total_bytes, device_bytes;
    int result = 0, count = 0;
    if (IS(command, "device")) {
        device = atoi(*word++);
        printf("%d\n", use_device());
    } else if (IS(command, "fill") || IS(command, "take")) { /* KIND MIB */
        errno = EDOM;
        while (!(result = allocate(word[0], atol(word[1]) * MIB)) && ++count < 40 && *command == 'f') {
        }
        printf("%d %d%s\n", count, result, errno == EDOM || count ? "" : " errno changed");
        word += 2;
    } else if (IS(command, "free")) {
        free_all();
        puts("freed");
    } else if (IS(command, "info")) {
        MUST(api.cuMemGetInfo(&free_bytes, &total_bytes) ?: api.cuDeviceTotalMem(&device_bytes, device));
        printf("%zu %zu %zu\n", free_bytes / MIB, total_bytes / MIB, device_bytes / MIB);
    } else if (IS(command, "pause")) {
        printf("%d\n", getpid());
        if (getchar() == EOF) exit(0);
    } else if (IS(command, "fork")) { /* The child goes on at once, and the parent after it. */
        if (fork()) wait(NULL);
    } else if (IS(command, "exec")) {
        execv(*word, word);
    } else if (IS(command, "churn")) { /* THREADS SECONDS */
        pthread_t threads[16];
        double seconds = atof(word[1]);
        for (; count < atoi(word[0]); count++) pthread_create(&threads[count], NULL, churn, &seconds);
        while (count) pthread_join(threads[--count], NULL);
        puts("churned");
        word += 2;
    } else if (IS(command, "measure")) {
        measure(word[0], atol(word[1]));
        word += 2;
#ifndef HIP_CLIENT
    } else if (IS(command, "reset")) {
        printf("%d\n", api.cuDevicePrimaryCtxReset(device) ?: use_device());
        block_count = 0;
    } else if (IS(command, "spin")) { /* HOW MICROSECONDS SECONDS */
        puts("spinning");
        spin(word[0], atol(word[1]), atof(word[2]));
        word += 3;
#endif
    } else {
        abort();
    }
    return word;
}

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    route = words[1];
    FUNCTIONS(FIND)
    if (strcmp(words[2], "device")) MUST(use_device());
    for (words += 2; *words;) words = run_command(words);
    return 0;
}
