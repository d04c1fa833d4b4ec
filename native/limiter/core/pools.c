/* Stream-ordered allocation. All of it happens under the process's lock of the pools. */
#include "memory.h"

/* Less than this is only the rest of a step by which a pool grew. */
#define LEAST_SPARE_BYTES (32 * MIB)

/* What the pool holds. If the driver cannot say, what has been allocated from it. */
static u64 reserved_bytes(const struct pool *pool) {
    u64 bytes = 0;
    if (!pool->is_destroyed) ASK(pool_attribute, pool->handle, POOL_RESERVED_BYTES, &bytes);
    return MAX(bytes, pool->live_bytes);
}

static void settle(struct pool *pool) {
    u64 bytes = reserved_bytes(pool);
    budget_adjust(pool->device, bytes - pool->charged_bytes);
    pool->charged_bytes = bytes;
}

/* With a device, its pools are also made to give back what they keep for later. */
static void settle_all(struct device *trimmed) {
    struct process *process = this_process();
    int mode = relax_capture();
    for (struct pool *pool = process->pools; pool < process->pools + process->pool_count; pool++) {
        if (pool->charged_bytes <= pool->live_bytes) continue;
        if (pool->device == trimmed && !pool->is_destroyed) ASK(trim_pool, pool->handle, 0);
        settle(pool);
    }
    if (trimmed && trimmed->graph_bytes) ASK(trim_graphs, trimmed->ordinal);
    for (int at = 0; at < process->count; at++)
        if (process->devices[at].graph_bytes) settle_graphs(&process->devices[at]);
    restore_capture(mode);
}

/* Pays back what a launch has overdrawn meanwhile. Memory that a stream has yet to free cannot be
 * trimmed, and is tried again the next time. */
static void unlock_pools(struct process *process) {
    const struct pool *end = process->pools + process->pool_count;
    for (int at = 0; at < process->count; at++) {
        struct device *device = &process->devices[at];
        if (device->is_overdrawn) {
            device->is_overdrawn = false;
            settle_all(device);
            if (!budget_charge(device, 0)) device->is_overdrawn = true;
        }
        u64 spare_bytes = 0;
        for (const struct pool *pool = process->pools; pool < end; pool++)
            if (pool->device == device && pool->charged_bytes > pool->live_bytes)
                spare_bytes += pool->charged_bytes - pool->live_bytes;
        atomic_store_explicit(&device->spare_bytes, spare_bytes, memory_order_relaxed);
    }
    drop(&process->pools_lock);
}

/* A pool shrinks when it is trimmed, and when the program synchronises. */
status settle_pools(status result) {
    struct process *process = this_process();
    if (!result && process->has_pools) {
        take(&process->pools_lock);
        settle_all(NULL);
        unlock_pools(process);
    }
    return result;
}

static bool charge_with_pools_locked(struct device *device, u64 bytes) {
    if (budget_charge(device, bytes)) return true;
    settle_all(device);
    return budget_charge(device, bytes);
}

bool charge(struct device *device, u64 bytes) {
    if (budget_charge(device, bytes)) return true;
    struct process *process = this_process();
    if (!process->has_pools) return false;
    take(&process->pools_lock);
    bool is_charged = charge_with_pools_locked(device, bytes);
    unlock_pools(process);
    return is_charged;
}

bool charge_launch(struct device *device, u64 bytes) {
    if (budget_charge(device, bytes)) return true;
    struct process *process = this_process();
    if (!process->has_pools) return false;
    if (try_take(&process->pools_lock)) {
        bool is_charged = charge_with_pools_locked(device, bytes);
        unlock_pools(process);
        return is_charged;
    }
    /* The graphs' store needs no lock. */
    if (device->graph_bytes) {
        int mode = relax_capture();
        ASK(trim_graphs, device->ordinal);
        settle_graphs(device);
        restore_capture(mode);
    }
    if (!budget_overdraw(device, bytes, device->spare_bytes)) return false;
    device->is_overdrawn = true;
    return true;
}

void release_pooled(const struct entry *entry) {
    struct process *process = this_process();
    struct pool *pool = entry->owner;
    take(&process->pools_lock);
    pool->live_bytes -= entry->bytes;
    int mode = relax_capture();
    settle(pool);
    restore_capture(mode);
    unlock_pools(process);
}

static struct pool *find_pool(void *handle) {
    struct process *process = this_process();
    for (struct pool *pool = process->pools; pool < process->pools + process->pool_count; pool++)
        if (pool->handle == handle && !pool->is_destroyed) return pool;
    return NULL;
}

static struct pool *add_pool(void *handle, struct device *device) {
    struct process *process = this_process();
    struct pool *pool = process->pools, *end = pool + process->pool_count;
    while (pool < end && !(pool->is_destroyed && !pool->live_bytes)) pool++;
    if (pool == process->pools + MOST_POOLS) return NULL;
    process->pool_count += pool == end;
    process->has_pools = true;
    *pool = (struct pool){.handle = handle, .device = device};
    return pool;
}

/* One that the program did not create: a device's default pool, or the host's. */
static struct pool *adopt_pool(void *handle, int ordinal) {
    int count = 0, type = ON_DEVICE;
    void *own = NULL;
    if (ASK(default_pool, &own, ordinal) || own != handle) ASK(device_count, &count);
    for (int each = 0; each < count && own != handle; each++)
        if (!ASK(default_pool, &own, each) && own == handle) ordinal = each;
    if (count && own != handle) ASK(pool_attribute, handle, POOL_LOCATION_TYPE, &type);
    if (type != ON_DEVICE && type != ON_PART_OF_DEVICE) return add_pool(handle, NULL);
    struct device *device = device_at(ordinal);
    return device ? add_pool(handle, device) : NULL;
}

struct request {
    status (*from_current)(u64 *, size_t, void *);
    status (*from_named)(u64 *, size_t, void *, void *);
    u64 *address;
    size_t bytes;
    void *handle, *stream;
    /* Set by a try that the limit had no room for: where, and how much more it needed. */
    struct device *refused_on;
    u64 refused_bytes;
};

static status note_no_room(struct request *asked, struct device *device, u64 bytes) {
    asked->refused_on = device;
    asked->refused_bytes = bytes;
    return OUT_OF_MEMORY;
}

static status call_driver(const struct request *asked) {
    if (asked->from_current) return asked->from_current(asked->address, asked->bytes, asked->stream);
    return asked->from_named(asked->address, asked->bytes, asked->handle, asked->stream);
}

/* Sets `is_too_much` if the pool grew past the limit, which can only be seen afterwards. */
static status allocate(struct pool *pool, struct request *asked, bool *is_too_much) {
    struct device *device = pool->device;
    u64 held_bytes = round_up(asked->bytes, 2 * MIB), former_bytes = pool->charged_bytes;
    if (!budget_charge(device, held_bytes)) {
        /* The pool will most likely use what it has spare, and grow only by the rest. */
        u64 spare_bytes = MIN(pool->charged_bytes - pool->live_bytes, asked->bytes);
        u64 rest_bytes = round_up(asked->bytes - spare_bytes, 2 * MIB);
        if (spare_bytes && budget_charge(device, rest_bytes)) held_bytes = rest_bytes;
        else if (!charge_with_pools_locked(device, held_bytes))
            return note_no_room(asked, device, held_bytes);
    }
    status result = call_driver(asked);
    if (result) {
        budget_adjust(device, -(i64)held_bytes);
        return result;
    }
    pool->charged_bytes += held_bytes;
    pool->live_bytes += asked->bytes;
    int mode = relax_capture();
    u64 bytes = reserved_bytes(pool);
    if (bytes > pool->charged_bytes && !budget_charge(device, bytes - pool->charged_bytes)) {
        ASK(trim_pool, pool->handle, 0);
        bytes = reserved_bytes(pool);
        *is_too_much =
            bytes > pool->charged_bytes && !budget_charge(device, bytes - pool->charged_bytes);
        if (*is_too_much) {
            budget_adjust(device, bytes - pool->charged_bytes);
            note_no_room(asked, device, bytes - former_bytes);
        }
    }
    if (bytes < pool->charged_bytes) budget_adjust(device, bytes - pool->charged_bytes);
    pool->charged_bytes = bytes;
    restore_capture(mode);
    if (*is_too_much) pool->live_bytes -= asked->bytes;
    else remember(device, POOLED, *asked->address, asked->bytes, pool);
    return OK;
}

static status take_back(struct device *device, const struct request *asked) {
    struct process *process = this_process();
    int mode = relax_capture();
    ASK(free_async, *asked->address, meant_stream(asked->stream));
    ASK(synchronize, meant_stream(asked->stream));
    restore_capture(mode);
    *asked->address = 0;
    take(&process->pools_lock);
    settle_all(device);
    unlock_pools(process);
    return OUT_OF_MEMORY;
}

static status try_ordered(struct request *asked) {
    asked->refused_on = NULL;
    /* A captured allocation is a node of a graph, and is charged when that runs. */
    if (!asked->bytes || is_capturing(asked->stream)) return call_driver(asked);
    int ordinal;
    status result = api_stream_device(meant_stream(asked->stream), &ordinal);
    if (result) return result;
    void *context = api_implied_context(ordinal);
    struct device *device = context ? device_at(ordinal) : NULL;
    if (device && !charge_unseen_context(device, context))
        return note_no_room(asked, device, context_bytes(device) + asked->bytes);
    if (asked->from_current && ASK(current_pool, &asked->handle, ordinal))
        asked->handle = device_at(ordinal); /* With no pool to ask, this names the device's. */

    struct process *process = this_process();
    bool is_too_much = false;
    take(&process->pools_lock);
    struct pool *pool = find_pool(asked->handle) ?: adopt_pool(asked->handle, ordinal);
    device = pool ? pool->device : NULL;
    if (!pool) result = api_out_of_memory();
    else result = device ? allocate(pool, asked, &is_too_much) : call_driver(asked);
    unlock_pools(process);
    return is_too_much ? take_back(device, asked) : result;
}

static bool has_spare(void) {
    struct process *process = this_process();
    bool found = false;
    take(&process->pools_lock);
    for (struct pool *pool = process->pools; pool < process->pools + process->pool_count; pool++)
        found |= pool->charged_bytes - pool->live_bytes >= LEAST_SPARE_BYTES;
    unlock_pools(process);
    return found;
}

/* A trim cannot give up what the stream has yet to free, so a second try waits for the stream. */
static status allocate_ordered(struct request asked) {
    status result = try_ordered(&asked);
    if (result == OUT_OF_MEMORY && has_spare() && !is_capturing(asked.stream)) {
        int mode = relax_capture();
        ASK(synchronize, meant_stream(asked.stream));
        restore_capture(mode);
        result = try_ordered(&asked);
    }
    return asked.refused_on ? budget_refuse(asked.refused_on, asked.refused_bytes) : result;
}

static void ignore(const struct entry *entry) {}

void forget_pools(struct device *device) {
    struct process *process = this_process();
    take(&process->pools_lock);
    for (struct pool *pool = process->pools; pool < process->pools + process->pool_count; pool++) {
        if (pool->device != device) continue;
        table_take_owned(&process->table, pool, ignore);
        pool->is_destroyed = true;
        pool->live_bytes = 0;
        settle(pool);
    }
    settle_graphs(device);
    unlock_pools(process);
}

status on_allocate_async(status (*real)(u64 *, size_t, void *), u64 *address, size_t bytes,
                         void *stream) {
    return allocate_ordered((struct request){real, NULL, address, bytes, NULL, stream});
}

status on_allocate_from_pool(status (*real)(u64 *, size_t, void *, void *), u64 *address,
                             size_t bytes, void *pool, void *stream) {
    return allocate_ordered((struct request){NULL, real, address, bytes, pool, stream});
}

status on_create_pool(status (*real)(void **, const struct placement *), void **pool,
                      const struct placement *properties) {
    int ordinal;
    struct device *device = NULL;
    if (properties && is_on_device(&properties->location, &ordinal) &&
        !(device = device_at(ordinal)))
        return api_out_of_memory();
    struct process *process = this_process();
    take(&process->pools_lock);
    status result = real(pool, properties);
    if (!result) add_pool(*pool, device);
    unlock_pools(process);
    return result;
}

/* Only the request says where such a pool is: driver 580 cannot be asked. */
status on_get_pool(status (*real)(void **, const struct location *, int), void **pool,
                   const struct location *location, int type) {
    int ordinal;
    status result = real(pool, location, type);
    if (result || is_on_device(location, &ordinal)) return result;
    struct process *process = this_process();
    take(&process->pools_lock);
    if (!find_pool(*pool)) add_pool(*pool, NULL);
    unlock_pools(process);
    return OK;
}

status on_destroy_pool(status (*real)(void *), void *handle) {
    struct process *process = this_process();
    take(&process->pools_lock);
    status result = real(handle);
    struct pool *pool = result ? NULL : find_pool(handle);
    if (pool) pool->is_destroyed = true;
    if (pool && pool->device) settle(pool);
    unlock_pools(process);
    return result;
}
