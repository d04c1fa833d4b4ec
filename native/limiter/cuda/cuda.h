/* What only the hooks of CUDA and NVML do. */
#pragma once
#include "../core/memory.h"

enum { LEGACY_STREAM_SYMBOL = 1, PER_THREAD_SYMBOL = 2 };
enum { MULTIPROCESSORS = 16, THREADS_PER_MULTIPROCESSOR = 39, LOCAL_BYTES = 3 };
enum { STACK_LIMIT, PRINTF_LIMIT, HEAP_LIMIT };

struct launch_config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
};
struct launch_parameters {
    void *function;
    struct launch_config config;
    void **arguments;
};
struct nvml_memory {
    u64 total, free, used;
};
struct nvml_memory_2 {
    unsigned version;
    u64 total, reserved, free, used;
};

/* hooks.c */
bool is_hooked(const char *symbol);
/* Our function for a symbol, if the driver is loaded and has it. */
void *hook_for(const char *symbol, void **real);
/* Points the driver's own symbol table at the hooks, if it is loaded. */
void redirect_driver(void);

/* dlsym.c */
void *real_dlsym(void *handle, const char *symbol);
/* Redirects a symbol of the object that holds `definition`. */
void redirect_in(void *definition, const char *symbol, void *hook);

/* contexts.c */
/* How many the device can hold at once. */
u64 most_threads(int ordinal);
status begin_context(struct hold *hold, int ordinal);
status end_context(const struct hold *hold, status result, void **context);
#define CREATE_CONTEXT(ordinal, context, call) \
    ({ \
        struct hold hold; \
        begin_context(&hold, ordinal) ?: end_context(&hold, call, context); \
    })
#define on_create_2(real, a, b, c) CREATE_CONTEXT(c, a, real(a, b, c))
#define on_create_3(real, a, b, c, d, e) CREATE_CONTEXT(e, a, real(a, b, c, d, e))
#define on_create_4(real, a, b, c, d) CREATE_CONTEXT(d, a, real(a, b, c, d))
status on_retain_primary(status (*real)(void **, int), void **context, int ordinal);
status on_release_primary(status (*real)(int), int ordinal);
status on_reset_primary(status (*real)(int), int ordinal);
status on_destroy_context(status (*real)(void *), void *context);
status on_attach_context(status (*real)(void **, unsigned), void **context, unsigned flags);
status on_detach_context(status (*real)(void *), void *context);
status on_destroy_green(status (*real)(void *), void *green);

/* growth.c */
status on_set_limit(status (*real)(int, size_t), int limit, size_t value);
/* Before a kernel's launch, charges the wider stacks that it needs, or refuses it. */
status charge_stacks(const void *function);

static inline const void *_Atomic *place_among_modest(struct process *process,
                                                      const void *function) {
    return &process->modest_functions[(u64)function * UINT64_C(0x9e3779b97f4a7c15) >>
                                      (64 - MODEST_BITS)];
}
static inline status make_room_for(const void *function) {
    return *place_among_modest(this_process(), function) == function ? OK : charge_stacks(function);
}

/* nvml.c */
status on_nvml_memory(status (*real)(void *, struct nvml_memory *), void *handle,
                      struct nvml_memory *memory);
status on_nvml_memory_2(status (*real)(void *, struct nvml_memory_2 *), void *handle,
                        struct nvml_memory_2 *memory);

/* launches.c. A ticket with a track names the event to record after the launch. */
struct ticket {
    struct track *track;
    int side, launches;
};
struct ticket wait_for_turn(struct pacing *pacing, const void *function, void *stream);
void mark_launch(struct ticket ticket, void *stream);

static inline struct ticket begin_launch(const void *function, void *stream) {
    struct process *process = this_process();
    /* While launches are paced, a meter keeps the limits fresh. */
    if (!process->is_paced && !(process = refreshed())->is_paced) return (struct ticket){0};
    return wait_for_turn(process->pacing, function, stream);
}
static inline status end_launch(struct ticket ticket, void *stream, status result) {
    if (ticket.track && !result) mark_launch(ticket, stream);
    return result;
}
#define PACED(function, stream, call) \
    ({ \
        struct ticket ticket = begin_launch(function, stream); \
        end_launch(ticket, stream, call); \
    })
#define KERNEL(function, stream, call) (make_room_for(function) ?: PACED(function, stream, call))
#define on_launch_kernel(real, a, ...) KERNEL(a, stream, real(a, __VA_ARGS__))
#define on_launch_configured(real, a, b, c, d) KERNEL(b, a ? a->stream : NULL, real(a, b, c, d))
#define on_launch_graph(real, a, b) PACED(a, b, on_run_graph(real, a, b))
#define on_launch_by_default(real, ...) KERNEL(a, NULL, real(__VA_ARGS__))
#define on_launch_grid(real, a, b, c, d) KERNEL(a, d, real(a, b, c, d))
status on_launch_on_many(status (*real)(struct launch_parameters *, unsigned, unsigned),
                         struct launch_parameters *launches, unsigned count, unsigned flags);

/* tracks.c */
/* After a wait for the device, which is the earliest that a stream is known to have run out. */
status note_synchronized(status result);
#define on_synchronize(real, ...) settle_pools(note_synchronized(real(__VA_ARGS__)))
/* Around a call that may destroy a context, and with it our events. Launches go on meanwhile. */
struct lane *pause_queries(void *context);
void resume_queries(struct lane *lane, void *destroyed_context);
