/* Memory that belongs to a context, and what the program is told of its share. */
#include <string.h>

#include "memory.h"

#define PITCH_BYTES 512
/* For the code that a process loads as it runs, which no allocation shows. */
#define CODE_BYTES (160 * MIB)

/* Drivers pack small allocations together, and give large ones whole pages. */
static u64 taken_bytes(u64 bytes) { return round_up(bytes, bytes > MIB ? 2 * MIB : PITCH_BYTES); }

u64 pitched_bytes(u64 width_bytes, u64 rows) {
    return times(round_up(width_bytes, PITCH_BYTES), rows);
}

u64 context_bytes(struct device *device) {
    i64 configured = this_process()->context_bytes;
    return configured < 0 ? api_context_bytes(device->ordinal) + CODE_BYTES : (u64)configured;
}

static void refund(const struct entry *entry) {
    struct device *device = &this_process()->devices[entry->position];
    if (entry->kind == POOLED) release_pooled(entry);
    else budget_adjust(device, -(i64)entry->bytes);
    if (entry->kind == CONTEXT || entry->kind == GROWTH)
        budget_count_overhead(device, -(i64)entry->bytes);
    if (entry->kind == CONTEXT) device->contexts--;
}

void remember(struct device *device, enum kind kind, u64 key, u64 bytes, void *owner) {
    struct entry replaced, entry = {key, bytes, owner, 1, kind, device->position};
    if (kind == CONTEXT) {
        device->contexts++;
        budget_count_overhead(device, bytes);
    }
    table_put(&this_process()->table, entry, &replaced);
    /* The driver has used the key again, so it was freed in some way that we do not see. */
    if (replaced.kind != EMPTY && kind != POOLED) refund(&replaced);
    budget_note_peak(device);
}

void forget_context(void *context) { table_take_owned(&this_process()->table, context, refund); }

bool charge_unseen_context(struct device *device, void *context) {
    if (device->contexts || !context) return true;
    struct process *process = this_process();
    take(&process->contexts_lock);
    u64 bytes = context_bytes(device);
    if (!device->contexts && charge(device, bytes))
        remember(device, CONTEXT, (u64)context, bytes, context);
    drop(&process->contexts_lock);
    return device->contexts;
}

status hold_begin(struct hold *hold, u64 bytes) {
    int ordinal;
    status result = api_current(&ordinal, &hold->context);
    if (result) return result;
    struct device *device = hold->device = device_at(ordinal);
    hold->bytes = taken_bytes(bytes);
    if (!device) return api_out_of_memory();
    if (!charge_unseen_context(device, hold->context))
        return budget_refuse(device, context_bytes(device) + hold->bytes);
    return charge(device, hold->bytes) ? OK : budget_refuse(device, hold->bytes);
}

status hold_end(const struct hold *hold, status result, enum kind kind, const void *key) {
    u64 value = 0;
    if (!result && key) memcpy(&value, key, sizeof value);
    if (value) remember(hold->device, kind, value, hold->bytes, hold->context);
    else budget_adjust(hold->device, -(i64)hold->bytes);
    return result;
}

/* Only the driver knows the pitch, so the charge was an estimate. */
status hold_end_pitched(struct hold *hold, status result, u64 *address, u64 bytes) {
    u64 actual = taken_bytes(bytes);
    if (result) return hold_end(hold, result, LINEAR, NULL);
    if (actual <= hold->bytes) {
        budget_adjust(hold->device, actual - hold->bytes);
    } else if (!charge(hold->device, actual - hold->bytes)) {
        ASK(free, *address);
        *address = 0;
        return hold_end(hold, budget_refuse(hold->device, actual - hold->bytes), LINEAR, NULL);
    }
    hold->bytes = actual;
    return hold_end(hold, OK, LINEAR, address);
}

status on_allocate(status (*real)(u64 *, size_t), u64 *address, size_t bytes) {
    struct hold hold;
    return hold_begin(&hold, bytes) ?: hold_end(&hold, real(address, bytes), LINEAR, address);
}

status on_allocate_with_flags(status (*real)(u64 *, size_t, unsigned), u64 *address, size_t bytes,
                              unsigned flags) {
    struct hold hold;
    return hold_begin(&hold, bytes) ?: hold_end(&hold, real(address, bytes, flags), LINEAR, address);
}

status on_allocate_pitched(status (*real)(u64 *, size_t *, size_t, size_t, unsigned), u64 *address,
                           size_t *pitch, size_t width, size_t height, unsigned element_bytes) {
    struct hold hold;
    status result = hold_begin(&hold, pitched_bytes(width, height));
    if (result) return result;
    result = real(address, pitch, width, height, element_bytes);
    return hold_end_pitched(&hold, result, address, result ? 0 : times(*pitch, height));
}

/* Taken out before the driver frees it, since another thread may get the same address at once. */
static struct entry take_address(u64 address) {
    struct table *table = &this_process()->table;
    struct entry entry = {0};
    if (!table_take(table, LINEAR, address, &entry)) table_take(table, POOLED, address, &entry);
    return entry;
}

static status end_free(const struct entry *entry, status result) {
    if (entry->kind != EMPTY && result) table_put(&this_process()->table, *entry, NULL);
    else if (entry->kind != EMPTY) refund(entry);
    return result;
}

status on_free(status (*real)(u64), u64 address) {
    struct entry entry = take_address(address);
    return end_free(&entry, real(address));
}

status on_free_async(status (*real)(u64, void *), u64 address, void *stream) {
    struct entry entry = take_address(address);
    return end_free(&entry, real(address, stream));
}

status on_destroy_array(status (*real)(u64), u64 array) {
    struct entry entry = {0};
    table_take(&this_process()->table, ARRAY, array, &entry);
    return end_free(&entry, real(array));
}

/* The total leaves the overhead out, as it is a large part of a small share. vLLM refuses to start
 * unless 92% of the total is free once its context exists, and JAX takes 75% of the total. */
status on_memory_info(status (*real)(size_t *, size_t *), size_t *free_bytes, size_t *total_bytes) {
    int ordinal;
    void *context;
    status result = settle_pools(real(free_bytes, total_bytes)) ?: api_current(&ordinal, &context);
    if (result) return result;
    struct device *device = device_at(ordinal);
    bool has_room = device && charge_unseen_context(device, context);
    struct balance balance = device ? budget_balance(device) : (struct balance){0};
    if (free_bytes)
        *free_bytes = has_room ? MIN(*free_bytes, balance.limit_bytes - balance.used_bytes) : 0;
    if (total_bytes && device)
        *total_bytes = MIN(*total_bytes, balance.limit_bytes - balance.overhead_bytes);
    return OK;
}

void cap_total(size_t *bytes, int ordinal) {
    refreshed();
    struct device *device = device_at(ordinal);
    u64 limit_bytes = device ? device->limit_bytes : *bytes;
    *bytes = MIN(*bytes, limit_bytes);
}

status on_total_memory(status (*real)(size_t *, int), size_t *bytes, int ordinal) {
    status result = real(bytes, ordinal);
    if (!result) cap_total(bytes, ordinal);
    return result;
}
