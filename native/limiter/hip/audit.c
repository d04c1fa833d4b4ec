/* How HIP's calls reach the limiter, which is named in LD_AUDIT.
 *
 * When the loader has mapped HIP, and before anything binds to it, its symbol table is pointed at
 * the hooks. That catches every way of finding a function. The loader's own la_symbind would miss
 * a call without a PLT entry and, before glibc 2.35, every library that Python loads. */
#include <unistd.h>

#include "../core/symbols.h"
#include "hip.h"

static Elf64_Addr hip_start, hip_end;
static const struct link_map *programs_libc;

/* HIP calls its own exported functions, as when it starts. Those calls go straight through. */
#define QUERY(field, symbol)
#define HOOK(symbol, handler, parameters, arguments) \
    static status(*real_##symbol) parameters; \
    static status hook_##symbol parameters { \
        Elf64_Addr caller = (Elf64_Addr)__builtin_return_address(0); \
        if (hook_state || (caller >= hip_start && caller < hip_end)) \
            return real_##symbol arguments; \
        hook_state = IN_HOOK; \
        status result = CALL_HANDLER(handler, real_##symbol, UNPACK arguments); \
        hook_state = OUTSIDE; \
        return result; \
    }
#include "calls.def"

static status (*real_hsa_init)(void);
static status hook_hsa_init(void) {
    renumber_masks();
    return real_hsa_init();
}

static bool take_over_hip(const struct symbols *symbols) {
    hip_start = symbols->base;
    hip_end = end_of(symbols);
#define QUERY(field, symbol) queries.field = address_of(symbols, #symbol);
#define HOOK(symbol, ...) real_##symbol = address_of(symbols, #symbol);
#include "calls.def"
#define QUERY(field, symbol)
#define HOOK(symbol, ...) if (!redirect(symbols, #symbol, hook_##symbol)) return false;
#include "calls.def"
    return true;
}

static bool take_over_rocr(const struct symbols *symbols) {
    real_hsa_init = address_of(symbols, "hsa_init");
    return redirect(symbols, "hsa_init", hook_hsa_init);
}

static void *programs_function(const char *name) {
    if (!programs_libc) return NULL;
    struct symbols symbols = symbols_of(programs_libc->l_addr, programs_libc->l_ld);
    return address_of(&symbols, name);
}

char *programs_getenv(const char *name) {
    static char *(*_Atomic get)(const char *);
    if (!get) get = programs_function("getenv");
    return get ? get(name) : NULL;
}

void programs_setenv(const char *name, const char *value) {
    int (*set)(const char *, const char *, int) = programs_function("setenv");
    if (set) set(name, value, true);
}

static struct library {
    const char *name;
    bool (*take_over)(const struct symbols *);
    /* The loader's, while it is loaded. */
    uintptr_t *cookie;
} libraries[] = {{"libamdhip64", take_over_hip}, {"libhsa-runtime64", take_over_rocr}};

EXPORT unsigned la_version(unsigned version) { return 1; }

EXPORT unsigned la_objopen(struct link_map *object, Lmid_t list, uintptr_t *cookie) {
    if (list == LM_ID_BASE && is_library(object->l_name, "libc.so.6")) programs_libc = object;
    for (struct library *library = libraries; library < libraries + COUNT_OF(libraries); library++) {
        if (!is_library(object->l_name, library->name)) continue;
        if (library->cookie) {
            SAY_ONCE("this process loads a second ", library->name, ", ", object->l_name,
                     ", which has no limits");
            continue;
        }
        library->cookie = cookie;
        struct symbols symbols = symbols_of(object->l_addr, object->l_ld);
        if (!library->take_over(&symbols)) {
            SAY_ONCE("the limits cannot be applied to ", object->l_name);
            _exit(125);
        }
    }
    return 0;
}

/* Programs open HIP just to see that it is there, and open it again later. */
EXPORT unsigned la_objclose(uintptr_t *cookie) {
    for (struct library *library = libraries; library < libraries + COUNT_OF(libraries); library++)
        if (library->cookie == cookie) library->cookie = NULL;
    return 0;
}
