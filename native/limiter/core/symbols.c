#include "symbols.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* GNU's hash table has no count. The last symbol ends the chain of the last bucket. */
static size_t count_in_gnu_hash(const uint32_t *table) {
    uint32_t bucket_count = table[0], first = table[1], last = 0;
    const uint32_t *buckets = table + 4 + 2 * table[2], *chain = buckets + bucket_count;
    for (uint32_t at = 0; at < bucket_count; at++) last = MAX(last, buckets[at]);
    if (last < first) return first;
    while (!(chain[last - first] & 1)) last++;
    return last + 1;
}

struct symbols symbols_of(Elf64_Addr base, const Elf64_Dyn *dynamic) {
    struct symbols found = {base};
    for (; dynamic && dynamic->d_tag != DT_NULL; dynamic++) {
        /* Some loaders have added the base already. */
        Elf64_Addr value = dynamic->d_un.d_ptr;
        void *address = (void *)(value < base ? base + value : value);
        if (dynamic->d_tag == DT_SYMTAB) found.items = address;
        if (dynamic->d_tag == DT_STRTAB) found.names = address;
        if (dynamic->d_tag == DT_HASH) found.count = ((const uint32_t *)address)[1];
        if (dynamic->d_tag == DT_GNU_HASH) found.count = count_in_gnu_hash(address);
    }
    return found;
}

Elf64_Sym *find_function(const struct symbols *symbols, const char *name, Elf64_Sym *previous) {
    for (size_t at = previous ? previous - symbols->items + 1 : 0; at < symbols->count; at++) {
        Elf64_Sym *each = &symbols->items[at];
        bool is_function = each->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(each->st_info) == STT_FUNC;
        if (is_function && !strcmp(symbols->names + each->st_name, name)) return each;
    }
    return NULL;
}

void *address_of(const struct symbols *symbols, const char *name) {
    Elf64_Sym *found = find_function(symbols, name, NULL);
    return found ? (void *)(symbols->base + found->st_value) : NULL;
}

/* The last loaded segment that begins at or before an address. They are in order of address. */
static const Elf64_Phdr *segment_at(Elf64_Addr base, Elf64_Addr address) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)base;
    const Elf64_Phdr *segments = (const Elf64_Phdr *)(base + header->e_phoff), *found = segments;
    for (const Elf64_Phdr *each = segments; each < segments + header->e_phnum; each++)
        if (each->p_type == PT_LOAD && base + each->p_vaddr <= address) found = each;
    return found;
}

Elf64_Addr end_of(const struct symbols *symbols) {
    const Elf64_Phdr *last = segment_at(symbols->base, -1);
    return symbols->base + last->p_vaddr + last->p_memsz;
}

bool redirect(const struct symbols *symbols, const char *name, void *hook) {
    Elf64_Word flags = segment_at(symbols->base, (Elf64_Addr)symbols->items)->p_flags;
    /* The page may also hold code that another thread is running. */
    int protection = PROT_READ | (flags & PF_W ? PROT_WRITE : 0) | (flags & PF_X ? PROT_EXEC : 0);
    for (Elf64_Sym *each = NULL; (each = find_function(symbols, name, each));) {
        void *page = (void *)((Elf64_Addr)&each->st_value & -(Elf64_Addr)getpagesize());
        if (mprotect(page, 1, protection | PROT_WRITE)) return false;
        __atomic_store_n(&each->st_value, (Elf64_Addr)hook - symbols->base, __ATOMIC_RELAXED);
        mprotect(page, 1, protection);
    }
    return true;
}

bool is_library(const char *path, const char *name) {
    const char *slash = strrchr(path, '/');
    return !strncmp(slash ? slash + 1 : path, name, strlen(name));
}
