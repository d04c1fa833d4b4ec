/* A loaded object's own symbol table. */
#pragma once
#include <link.h>

#include "system.h"

struct symbols {
    Elf64_Addr base;
    Elf64_Sym *items;
    const char *names;
    size_t count;
};

struct symbols symbols_of(Elf64_Addr base, const Elf64_Dyn *dynamic);
/* The next definition of a function after `previous`, which is NULL for the first. */
Elf64_Sym *find_function(const struct symbols *symbols, const char *name, Elf64_Sym *previous);
/* NULL if it has no such function. */
void *address_of(const struct symbols *symbols, const char *name);
/* Where the object's last segment ends. */
Elf64_Addr end_of(const struct symbols *symbols);
/* Makes every later lookup of a function find `hook`, however it is made. False if the system
 * forbids that. Only one thread may do this to an object at a time. */
bool redirect(const struct symbols *symbols, const char *name, void *hook);
/* Whether the file's name begins so, as libcuda.so.580.95.05 does with libcuda.so. */
bool is_library(const char *path, const char *name);
