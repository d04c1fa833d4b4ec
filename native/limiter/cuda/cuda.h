/* What only the hooks of CUDA and NVML do. */
#pragma once
#include "../core/memory.h"

enum { LEGACY_STREAM_SYMBOL = 1, PER_THREAD_SYMBOL = 2 };
enum { MULTIPROCESSORS = 16, THREADS_PER_MULTIPROCESSOR = 39 };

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

/* dlsym.c */
void *real_dlsym(void *handle, const char *symbol);

/* contexts.c */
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

/* nvml.c */
status on_nvml_memory(status (*real)(void *, struct nvml_memory *), void *handle,
                      struct nvml_memory *memory);
status on_nvml_memory_2(status (*real)(void *, struct nvml_memory_2 *), void *handle,
                        struct nvml_memory_2 *memory);

/* launches.c. A ticket with a track says which event to record after the launch, and for how many. */
struct ticket {
    struct track *track;
    int side, launches;
};
struct ticket wait_for_turn(struct pacing *pacing, const void *function, void *stream);
void mark_launch(struct ticket ticket, void *stream);

static inline struct ticket begin_launch(const void *function, void *stream) {
    struct process *process = refreshed();
    return process->is_paced ? wait_for_turn(process->pacing, function, stream) : (struct ticket){0};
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
#define on_launch_kernel(real, a, ...) PACED(a, stream, real(a, __VA_ARGS__))
#define on_launch_configured(real, a, b, c, d) PACED(b, a ? a->stream : NULL, real(a, b, c, d))
#define on_launch_graph(real, a, b) PACED(a, b, on_run_graph(real, a, b))
#define on_launch_by_default(real, ...) PACED(a, NULL, real(__VA_ARGS__))
#define on_launch_grid(real, a, b, c, d) PACED(a, d, real(a, b, c, d))
status on_launch_on_many(status (*real)(struct launch_parameters *, unsigned, unsigned),
                         struct launch_parameters *launches, unsigned count, unsigned flags);

/* tracks.c */
/* After a wait for the device, which is the earliest that a stream is known to have run out. */
status note_synchronized(status result);
#define on_synchronize(real, ...) settle_pools(note_synchronized(real(__VA_ARGS__)))
/* Around a call that may destroy a context, and with it our events. Launches go on meanwhile. */
struct lane *pause_queries(void *context);
void resume_queries(struct lane *lane, void *destroyed_context);
