/* The functions that stand in for the driver's, and finding the driver's own. */
#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "../core/symbols.h"
#include "cuda.h"

#define NEWEST_KNOWN_VERSION 13050
enum { NVML_UNINITIALIZED = 1, NVML_FUNCTION_NOT_FOUND = 13 };

#define QUERY(...)
#define HOOK(symbol, ...) ID_##symbol,
#define PER_THREAD_HOOK HOOK
enum {
#include "calls.def"
    HOOK_COUNT
};

static struct hook {
    const char *symbol, *name;
    int since;
    u64 flags;
    void *own;
} const hooks[HOOK_COUNT];
static void *_Atomic reals[HOOK_COUNT];

static bool is_nvml(const char *symbol) { return symbol[0] == 'n'; }

struct search {
    const char *name;
    char path[PATH_BYTES];
};

static int match_library(struct dl_phdr_info *object, size_t size, void *wanted) {
    struct search *search = wanted;
    if (!is_library(object->dlpi_name, search->name)) return 0;
    strncpy(search->path, object->dlpi_name, PATH_BYTES - 1);
    return 1;
}

/* The program loads the driver, never we. Our reference then keeps it where it is. The loader's
 * lock is never wanted while ours is held, since a library's constructor may call a hook. */
static bool bind_driver(bool wants_nvml) {
    static atomic_bool is_bound[2];
    static lock binding;
    if (is_bound[wants_nvml]) return true;
    struct search search = {wants_nvml ? "libnvidia-ml.so" : "libcuda.so", ""};
    if (!dl_iterate_phdr(match_library, &search)) return false;
    void *library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    struct queries found = {0};
#define QUERY(field, symbol) \
    if (is_nvml(#symbol) == wants_nvml) found.field = real_dlsym(library, #symbol);
#define HOOK(...)
#define PER_THREAD_HOOK HOOK
#include "calls.def"
    take(&binding);
#define QUERY(field, symbol) \
    if (found.field && !queries.field) queries.field = found.field;
#define HOOK(...)
#define PER_THREAD_HOOK HOOK
#include "calls.def"
    drop(&binding);
    for (int id = 0; id < HOOK_COUNT; id++) {
        void *real =
            is_nvml(hooks[id].symbol) == wants_nvml ? real_dlsym(library, hooks[id].symbol) : NULL;
        /* Another thread may have bound the driver meanwhile, and redirected it. */
        if (real && real != hooks[id].own) reals[id] = real;
    }
    dlerror(); /* What an older driver lacks is no error of the program's. */
    is_bound[wants_nvml] = true;
    return true;
}

static __attribute__((noinline)) status bind_hook(int id) {
    bool wants_nvml = is_nvml(hooks[id].symbol);
    if (!bind_driver(wants_nvml)) return wants_nvml ? NVML_UNINITIALIZED : NOT_INITIALIZED;
    return reals[id] ? OK : wants_nvml ? NVML_FUNCTION_NOT_FOUND : NOT_FOUND;
}

static int id_of(const char *symbol) {
    for (int id = 0; id < HOOK_COUNT; id++)
        if (!strcmp(hooks[id].symbol, symbol)) return id;
    return -1;
}

bool is_hooked(const char *symbol) { return id_of(symbol) >= 0; }

void *hook_for(const char *symbol, void **real) {
    int id = id_of(symbol);
    if (bind_hook(id)) return NULL;
    *real = reals[id];
    return hooks[id].own;
}

void redirect_driver(void) {
    static atomic_bool is_done;
    int former_error = errno;
    if (!is_done && bind_driver(false)) {
        for (int id = 0; id < HOOK_COUNT; id++)
            if (reals[id] && !is_nvml(hooks[id].symbol))
                redirect_in(reals[id], hooks[id].symbol, hooks[id].own);
        is_done = true;
    }
    errno = former_error;
}

static void *driver_address(const struct hook *hook) {
    status (*get)(const char *, void **, int, u64, int *) =
        reals[ID_cuGetProcAddress_v2] ?: reals[ID_cuGetProcAddress];
    void *address = NULL;
    return get(hook->name, &address, hook->since, hook->flags, NULL) ? NULL : address;
}

/* One name stands for several functions. The driver's answer is ours to replace if it gives the
 * same for the version and the stream kind of one of our hooks. */
static status replace_address(status result, const char *name, void **address, int version) {
    if (result || !name || !address || !*address) return result;
    bool is_known = false;
    for (int id = 0; id < HOOK_COUNT; id++) {
        bool is_named = !strcmp(hooks[id].name, name);
        is_known |= is_named;
        if (*address == hooks[id].own || *address == reals[id] ||
            (is_named && reals[id] && *address == driver_address(&hooks[id]))) {
            *address = hooks[id].own;
            return OK;
        }
    }
    if (is_known && version > NEWEST_KNOWN_VERSION)
        SAY_ONCE("this CUDA's ", name, " is newer than gpuyard and has no limit; upgrade gpuyard");
    return OK;
}
#define on_get_address(real, a, b, c, ...) replace_address(real(a, b, c, __VA_ARGS__), a, b, c)

/* `own_` is the same function under a name that no other library can take over. */
#define DEFINE(state, symbol, name, since, handler, parameters, arguments) \
    static status own_##symbol parameters { \
        int *error = &errno, former_error = *error; \
        status result = reals[ID_##symbol] ? OK : bind_hook(ID_##symbol); \
        status(*real) parameters = reals[ID_##symbol]; \
        if (!result && hook_state) return real arguments; \
        if (!result) { \
            hook_state = state; \
            result = CALL_HANDLER(handler, real, UNPACK arguments); \
            hook_state = OUTSIDE; \
        } \
        *error = former_error; \
        return result; \
    } \
    EXPORT status symbol parameters __attribute__((alias("own_" #symbol)));
#define QUERY(...)
#define HOOK(...) DEFINE(IN_HOOK, __VA_ARGS__)
#define PER_THREAD_HOOK(...) DEFINE(IN_PER_THREAD_HOOK, __VA_ARGS__)
#include "calls.def"

#define QUERY(...)
#define HOOK(symbol, name, since, ...) {#symbol, #name, since, LEGACY_STREAM_SYMBOL, own_##symbol},
#define PER_THREAD_HOOK(symbol, name, since, ...) \
    {#symbol, #name, since, PER_THREAD_SYMBOL, own_##symbol},
static const struct hook hooks[HOOK_COUNT] = {
#include "calls.def"
};

/* For the thread on which gpuyard reads the hardware, when a workload runs gpuyard. */
EXPORT void gpuyard_see_whole_devices(void) { hook_state = IN_HOOK; }
