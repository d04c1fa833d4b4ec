/* What a program may know of the stand-in CUDA driver, beyond cuda.h. */
#pragma once
#include <cuda.h>
#include <stdint.h>

/* When it first runs, a kernel adds `adds` to a counter that all processes and devices share, its
 * `signal`. It spins until that has reached `awaits`, and then works. So the k-th collective of R
 * ranks adds 1 and awaits R * k, and a kernel that the host releases adds nothing. */
struct kernel {
    int64_t work_ns;
    int32_t signal, adds;
    int64_t awaits;
};

struct function {
    /* Called at each launch, with the launch's parameters. */
    struct kernel (*describe)(void **parameters);
    /* For each thread, and in all. */
    int64_t stack_bytes, code_bytes;
    /* It is a CUkernel, which a launch takes in place of a CUfunction. */
    int is_library_kernel;
    int is_loaded;
};

#define FUNCTION_BIT ((uintptr_t)1 << 62)
static inline CUfunction function_handle(struct function *function) {
    return (CUfunction)((uintptr_t)function | FUNCTION_BIT);
}
static inline struct function *function_of(CUfunction handle) {
    return (uintptr_t)handle & FUNCTION_BIT ? (void *)((uintptr_t)handle ^ FUNCTION_BIT) : NULL;
}

/* A short kernel with these needs. */
CUfunction standin_function(int stack_bytes, int code_mib, int is_library_kernel);
/* Adds 1 to a signal, from the host. */
void standin_signal(int signal);
/* How long this process's kernels have worked on a device, and how long they have only spun. */
void standin_times(int device, int64_t *work_ns, int64_t *spin_ns);
