/* dlsym, which gives a hook in place of the driver's function.
 *
 * The loader looks at its return address to know who asks, which decides what RTLD_NEXT and
 * RTLD_DEFAULT mean. So ours only chooses where to go, and then jumps there. So does dlopen,
 * which we only watch.
 *
 * A library that is opened with RTLD_DEEPBIND, as Julia's all are, looks in its own dependencies
 * before it looks in us, and so would find libc's dlsym and the driver's functions. In a process
 * that does this, the symbol tables of those two are pointed at ours. */
#include <dlfcn.h>
#include <errno.h>

#include "../core/symbols.h"
#include "cuda.h"

/* A sanitizer calls dlsym before it is ready to check anything. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))
typedef void *lookup(void *handle, const char *symbol);

/* musl lacks these, and a workload's shell may start such a program, which must still run. */
#pragma weak dlvsym
#pragma weak dladdr1

static int find_in_musl(struct dl_phdr_info *object, size_t size, void *found) {
    for (int at = 0; at < object->dlpi_phnum && is_library(object->dlpi_name, "ld-musl"); at++) {
        const Elf64_Phdr *segment = &object->dlpi_phdr[at];
        if (segment->p_type != PT_DYNAMIC) continue;
        Elf64_Addr base = object->dlpi_addr;
        struct symbols symbols = symbols_of(base, (const Elf64_Dyn *)(base + segment->p_vaddr));
        *(lookup **)found = address_of(&symbols, "dlsym");
    }
    return 0;
}

static lookup *found_in_musl(void) {
    lookup *found = NULL;
    dl_iterate_phdr(find_in_musl, &found);
    return found;
}

#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#define BODY(choose) \
    "endbr64; push %rdi; .cfi_adjust_cfa_offset 8; push %rsi; .cfi_adjust_cfa_offset 8\n" \
    "push %rdx; .cfi_adjust_cfa_offset 8; call " #choose "\n" \
    "pop %rdx; .cfi_adjust_cfa_offset -8\n" \
    "pop %rsi; .cfi_adjust_cfa_offset -8; pop %rdi; .cfi_adjust_cfa_offset -8; jmp *%rax\n"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#define BODY(choose) \
    "hint 34\n stp x29, x30, [sp, -32]!\n .cfi_def_cfa_offset 32\n .cfi_offset x30, -24\n" \
    "stp x0, x1, [sp, 16]\n bl " #choose "\n mov x16, x0\n ldp x0, x1, [sp, 16]\n" \
    "ldp x29, x30, [sp], 32\n .cfi_def_cfa_offset 0\n .cfi_restore x30\n br x16\n"
#endif
/* `own_` is the same function under a name that no other library can take over. */
#define JUMPING(name, choose) \
    __asm__(".pushsection .text\n .balign 16\n .globl " #name ", own_" #name "\n .hidden own_" #name "\n" \
            ".type " #name ", %function\n" #name ": own_" #name ": .cfi_startproc\n" BODY(choose) \
            ".cfi_endproc\n .size " #name ", . - " #name "\n .popsection"); \
    __attribute__((visibility("hidden"))) void own_##name(void)
JUMPING(dlsym, choose_lookup);
JUMPING(dlopen, choose_opener);

static bool has_deep_binding;

EARLY static lookup *next_dlsym(void) {
    static lookup *known;
    lookup *next = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!next) {
        next = dlvsym ? (lookup *)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC) : found_in_musl();
        __atomic_store_n(&known, next, __ATOMIC_RELAXED);
    }
    return next;
}

EARLY void *real_dlsym(void *handle, const char *symbol) {
    void *volatile found = next_dlsym()(handle, symbol); /* No tail call: here it is we who ask. */
    return found;
}

static void *find_hooked(void *handle, const char *symbol) {
    int former_error = errno;
    void *real = NULL, *hook = hook_for(symbol, &real), *found = real_dlsym(handle, symbol);
    Dl_info own, definer;
    /* We export every hook, but must not seem to be a driver that is absent or lacks it. */
    if (!hook && found && dladdr(found, &definer) && dladdr((void *)find_hooked, &own) &&
        own.dli_fbase == definer.dli_fbase)
        found = real_dlsym(RTLD_NEXT, symbol);
    errno = former_error;
    return hook && found == real ? hook : found;
}

EARLY __attribute__((used)) lookup *choose_lookup(void *handle, const char *symbol) {
    if (__atomic_load_n(&has_deep_binding, __ATOMIC_RELAXED)) redirect_driver();
    bool may_be_ours = handle != RTLD_NEXT && symbol &&
                       ((symbol[0] == 'c' && symbol[1] == 'u') ||
                        (symbol[0] == 'n' && symbol[1] == 'v' && symbol[2] == 'm'));
    return may_be_ours && is_hooked(symbol) ? find_hooked : next_dlsym();
}

void redirect_in(void *definition, const char *symbol, void *hook) {
    static lock redirecting;
    struct link_map *object;
    Dl_info unused;
    if (!dladdr1 || !dladdr1(definition, &unused, (void **)&object, RTLD_DL_LINKMAP)) return;
    struct symbols symbols = symbols_of(object->l_addr, object->l_ld);
    take(&redirecting);
    bool is_done = redirect(&symbols, symbol, hook);
    drop(&redirecting);
    if (!is_done) SAY_ONCE("libraries that are opened with RTLD_DEEPBIND cannot be limited here");
}

EARLY __attribute__((used)) void *choose_opener(const char *path, int flags) {
    static void *known;
    if (flags & RTLD_DEEPBIND) {
        if (!__atomic_load_n(&has_deep_binding, __ATOMIC_RELAXED))
            redirect_in(next_dlsym(), "dlsym", own_dlsym);
        __atomic_store_n(&has_deep_binding, true, __ATOMIC_RELAXED);
        redirect_driver();
    }
    void *next = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!next) __atomic_store_n(&known, next = real_dlsym(RTLD_NEXT, "dlopen"), __ATOMIC_RELAXED);
    return next;
}
