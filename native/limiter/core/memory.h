/* What the hooks of both APIs do about memory. Each gets the driver's own function first. */
#pragma once
#include "budget.h"

/* allocations.c: a charge that is made before the driver is called, and kept if that succeeds. */
struct hold {
    struct device *device;
    void *context;
    u64 bytes;
};
status hold_begin(struct hold *hold, u64 bytes);
status hold_end(const struct hold *hold, status result, enum kind kind, const void *key);
status hold_end_pitched(struct hold *hold, status result, u64 *address, u64 bytes);
u64 pitched_bytes(u64 width_bytes, u64 rows);
u64 context_bytes(struct device *device);
/* Charges a context that was made unseen, as HIP's always is, unless the device has one or this is
 * NULL. False if there is no room. */
bool charge_unseen_context(struct device *device, void *context);
void remember(struct device *device, enum kind kind, u64 key, u64 bytes, void *owner);
void forget_context(void *context);

status on_allocate(status (*real)(u64 *, size_t), u64 *address, size_t bytes);
status on_allocate_with_flags(status (*real)(u64 *, size_t, unsigned), u64 *address, size_t bytes,
                              unsigned flags);
status on_allocate_pitched(status (*real)(u64 *, size_t *, size_t, size_t, unsigned), u64 *address,
                           size_t *pitch, size_t width, size_t height, unsigned element_bytes);
status on_free(status (*real)(u64), u64 address);
status on_free_async(status (*real)(u64, void *), u64 address, void *stream);
status on_destroy_array(status (*real)(u64), u64 array);
status on_memory_info(status (*real)(size_t *, size_t *), size_t *free_bytes, size_t *total_bytes);
status on_total_memory(status (*real)(size_t *, int), size_t *bytes, int ordinal);
void cap_total(size_t *bytes, int ordinal);

/* arrays.c */
u64 array_bytes(const struct array_3d *shape, u64 element_bytes, unsigned levels);
status on_create_array(status (*real)(u64 *, const struct array_2d *), u64 *array,
                       const struct array_2d *shape);
status on_create_array_3d(status (*real)(u64 *, const struct array_3d *), u64 *array,
                          const struct array_3d *shape);
status on_create_mipmap(status (*real)(u64 *, const struct array_3d *, unsigned), u64 *array,
                        const struct array_3d *shape, unsigned levels);

/* pools.c. `charge` makes this process's pools give up their spare memory before it refuses. */
bool charge(struct device *device, u64 bytes);
/* The same for a launch, which must not wait for a thread that has the pools' lock inside the driver.
 * It is then charged against their spare memory, and that thread trims them when it comes out. */
bool charge_launch(struct device *device, u64 bytes);
void release_pooled(const struct entry *entry);
/* After a reset that has taken them with it. */
void forget_pools(struct device *device);
status settle_pools(status result);
status on_allocate_async(status (*real)(u64 *, size_t, void *), u64 *address, size_t bytes,
                         void *stream);
status on_allocate_from_pool(status (*real)(u64 *, size_t, void *, void *), u64 *address,
                             size_t bytes, void *pool, void *stream);
status on_create_pool(status (*real)(void **, const struct placement *), void **pool,
                      const struct placement *properties);
status on_get_pool(status (*real)(void **, const struct location *, int), void **pool,
                   const struct location *location, int type);
status on_destroy_pool(status (*real)(void *), void *pool);
#define then_settle(real, ...) settle_pools(real(__VA_ARGS__))

/* graphs.c */
void settle_graphs(struct device *device);
status note_graph(status result, void **executable, void *graph);
#define on_instantiate(real, executable, graph, ...) \
    note_graph(real(executable, graph, __VA_ARGS__), executable, graph)
status on_run_graph(status (*real)(void *, void *), void *executable, void *stream);
status on_destroy_graph(status (*real)(void *), void *executable);

/* vmm.c */
status on_create_physical(status (*real)(u64 *, size_t, const struct placement *, u64),
                          u64 *handle, size_t bytes, const struct placement *properties, u64 flags);
status on_release_physical(status (*real)(u64), u64 handle);
status on_retain_physical(status (*real)(u64 *, void *), u64 *handle, void *address);
status on_map(status (*real)(u64, size_t, size_t, u64, u64), u64 address, size_t bytes,
              size_t offset, u64 handle, u64 flags);
status on_unmap(status (*real)(u64, size_t), u64 address, size_t bytes);
