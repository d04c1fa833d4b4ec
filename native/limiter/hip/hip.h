/* The calls of HIP that CUDA's driver has no match for. Layouts are those of HIP 7.1. */
#pragma once
#include "../core/memory.h"

/* This library's own libc has an environment apart from the program's. */
char *programs_getenv(const char *name);
void programs_setenv(const char *name, const char *value);

enum { MULTIPROCESSORS = 63 };

struct extent {
    size_t width, height, depth;
};
struct pitched {
    u64 address;
    size_t pitch, width, height;
};
struct channels {
    int bits[4], kind;
};

status on_malloc_pitch(status (*real)(u64 *, size_t *, size_t, size_t), u64 *address,
                       size_t *pitch, size_t width, size_t height);
status on_malloc_3d(status (*real)(struct pitched *, struct extent), struct pitched *memory,
                    struct extent extent);
status on_malloc_array(status (*real)(u64 *, const struct channels *, size_t, size_t, unsigned),
                       u64 *array, const struct channels *channels, size_t width, size_t height,
                       unsigned flags);
status on_malloc_array_3d(status (*real)(u64 *, const struct channels *, struct extent, unsigned),
                          u64 *array, const struct channels *channels, struct extent extent,
                          unsigned flags);
status on_malloc_mipmap(
    status (*real)(u64 *, const struct channels *, struct extent, unsigned, unsigned), u64 *array,
    const struct channels *channels, struct extent extent, unsigned levels, unsigned flags);
status on_reset(status (*real)(void));

/* The last arguments are where the properties of that ROCm version have the two figures. */
status on_properties(status (*real)(void *, int), void *properties, int ordinal, size_t total_at,
                     size_t multiprocessors_at);
#define on_properties_5(...) on_properties(__VA_ARGS__, 256, 336)
#define on_properties_6(...) on_properties(__VA_ARGS__, 288, 388)
status on_attribute(status (*real)(int *, int, int), int *value, int attribute, int ordinal);

/* masks.c */
/* Before ROCr starts, makes HSA_CU_MASK name the devices as this process sees them. */
void renumber_masks(void);
/* Makes a count of the whole device's multiprocessors that of its mask. Programs size grids by it,
 * and one whose blocks wait for each other hangs if they cannot all run at once. */
void cap_multiprocessors(int *count, int ordinal);
