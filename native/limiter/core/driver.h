/* What the core knows of a driver. CUDA's and HIP's calls have the same shapes and constants, so
 * each library only names them, in its `calls.def`, and supplies the `api_` functions. */
#pragma once
#include "limits.h"

typedef int status;
enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, DEINITIALIZED };
enum { NOT_FOUND = 500, NOT_READY = 600 };
enum { ON_DEVICE = 1, ON_PART_OF_DEVICE = 6 };
enum { POOL_RESERVED_BYTES = 5, POOL_LOCATION_TYPE = 12, GRAPH_RESERVED_BYTES = 2 };
enum { CHILD_GRAPH_NODE = 4, ALLOCATION_NODE = 10, FREE_NODE = 11 };
enum { CAPTURE_RELAXED = 2, EVENT_WITHOUT_TIMING = 2 };
enum { ARRAY_LAYERED = 1, ARRAY_CUBEMAP = 4, ARRAY_SPARSE = 0x40, ARRAY_DEFERRED = 0x80 };
#define PER_THREAD_STREAM ((void *)2)

struct location {
    int type, id;
};
/* How the properties of a pool and of a VMM allocation both begin. */
struct placement {
    int type, handle_types;
    struct location location;
};
struct array_2d {
    size_t width, height;
    unsigned format, channels;
};
struct array_3d {
    size_t width, height, depth;
    unsigned format, channels, flags;
};
struct allocation_node {
    struct placement placement;
    char other_fields[88];
    size_t bytes;
    u64 address;
};

/* The calls that the limiter makes itself. Any may be missing from an older driver. */
extern struct queries {
    status (*current_device)(int *ordinal);
    status (*device_uuid)(unsigned char uuid[16], int ordinal);
    status (*device_count)(int *count);
    status (*free)(u64 address);
    status (*free_async)(u64 address, void *stream);
    status (*synchronize)(void *stream);
    status (*is_capturing)(void *stream, int *state);
    status (*swap_capture_mode)(int *mode);
    status (*current_pool)(void **pool, int ordinal);
    status (*default_pool)(void **pool, int ordinal);
    status (*pool_attribute)(void *pool, int attribute, void *value);
    status (*trim_pool)(void *pool, size_t kept_bytes);
    status (*graph_nodes)(void *graph, void **nodes, size_t *count);
    status (*node_type)(void *node, int *type);
    status (*child_graph)(void *node, void **graph);
    status (*allocation_node)(void *node, struct allocation_node *parameters);
    status (*graph_attribute)(int ordinal, int attribute, void *value);
    status (*trim_graphs)(int ordinal);
    /* CUDA only. */
    status (*card_uuid)(unsigned char uuid[16], int ordinal);
    status (*device_attribute)(int *value, int attribute, int ordinal);
    status (*current_context)(void **context);
    status (*push_context)(void *context);
    status (*pop_context)(void **context);
    status (*primary_state)(int ordinal, unsigned *flags, int *is_active);
    status (*context_of_green)(void **context, void *green);
    status (*stream_context)(void *stream, void **context);
    status (*create_event)(void **event, unsigned flags);
    status (*record_event)(void *event, void *stream);
    status (*query_event)(void *event);
    status (*context_limit)(size_t *value, int limit);
    status (*function_attribute)(int *value, int attribute, const void *function);
    status (*kernel_attribute)(int *value, int attribute, const void *kernel, int ordinal);
    status (*nvml_uuid)(void *device, char *text, unsigned size);
    /* HIP only. */
    status (*free_node)(void *node, u64 *address);
    status (*stream_device)(void *stream, int *ordinal);
    status (*allocate)(u64 *address, size_t bytes);
} queries;
#define ASK(query, ...) (queries.query ? queries.query(__VA_ARGS__) : NOT_FOUND)

extern const char api_vendor[];
struct device;
/* `context` is what takes its allocations with it when it is destroyed. */
status api_current(int *ordinal, void **context);
/* The context that any use of a device makes by itself, or NULL if a program must make one. */
void *api_implied_context(int ordinal);
status api_stream_device(void *stream, int *ordinal);
bool api_device_key(int ordinal, char key[KEY_BYTES]);
/* Its place among the devices as the workload was given them. */
int api_device_position(int ordinal);
/* An estimate, without the code that is loaded later. */
u64 api_context_bytes(int ordinal);
status api_out_of_memory(void);
/* Called whenever the limits have been read. */
void api_refreshed(void);

/* Set during a hook. What the driver then calls through its own exported names is not counted. */
enum { OUTSIDE, IN_HOOK, IN_PER_THREAD_HOOK };
extern THREAD_LOCAL int hook_state;

/* The stream that the caller means, for a query that is not of the per-thread kind. */
static inline void *meant_stream(void *stream) {
    return !stream && hook_state == IN_PER_THREAD_HOOK ? PER_THREAD_STREAM : stream;
}

/* True also if the driver will not say, since it then refuses the work too. */
static inline bool is_capturing(void *stream) {
    int state = 0;
    return queries.is_capturing && (queries.is_capturing(meant_stream(stream), &state) || state);
}

/* Between these two, our queries cannot spoil a graph that the program is capturing. */
static inline int relax_capture(void) {
    int mode = CAPTURE_RELAXED;
    ASK(swap_capture_mode, &mode);
    return mode;
}
static inline void restore_capture(int mode) { ASK(swap_capture_mode, &mode); }

#define UNPACK(...) __VA_ARGS__
#define CALL_HANDLER(handler, ...) APPLY_HANDLER(handler, __VA_ARGS__)
#define APPLY_HANDLER(handler, real, ...) handler(real __VA_OPT__(, ) __VA_ARGS__)
