/* What a context takes beyond its first charge: larger stacks, heap and printf buffer.
 *
 * A program sets those limits itself, and the driver widens the stacks for a kernel that needs it,
 * as NCCL's do. Each thread that the device can hold has a stack, so a little more is a lot. */
#include "cuda.h"

/* A context's first charge covers these. */
static const u64 USUAL_LIMITS[] = {
    [STACK_LIMIT] = 1024, [PRINTF_LIMIT] = MIB, [HEAP_LIMIT] = 8 * MIB};

/* One limit of the current context. */
struct growth {
    struct device *device;
    void *context;
    int limit;
};

/* False if there is no context, or none that we charge. */
static bool find_growth(struct growth *growth, int limit) {
    int ordinal;
    growth->limit = limit;
    return !api_current(&ordinal, &growth->context) && (growth->device = device_at(ordinal));
}

static u64 needed_bytes(const struct growth *growth, u64 value) {
    u64 more = value - MIN(value, USUAL_LIMITS[growth->limit]);
    return times(more, growth->limit == STACK_LIMIT ? most_threads(growth->device->ordinal) : 1);
}

static u64 key_of(const struct growth *growth) { return (u64)growth->context << 2 | growth->limit; }

static u64 charged_bytes(const struct growth *growth) {
    struct entry entry = {0};
    table_get(&this_process()->table, GROWTH, key_of(growth), &entry);
    return entry.bytes;
}

/* Makes the charge `bytes`, or leaves it if it is more and `may_shrink` is false. `held_bytes` have
 * been charged beforehand, and are given back. */
static void settle_growth(const struct growth *growth, u64 bytes, bool may_shrink, u64 held_bytes) {
    struct process *process = this_process();
    struct device *device = growth->device;
    take(&process->growth_lock);
    u64 old_bytes = charged_bytes(growth);
    if (!may_shrink) bytes = MAX(bytes, old_bytes);
    struct entry entry = {key_of(growth), bytes, growth->context, 1, GROWTH, device->position};
    if (!table_put(&process->table, entry, NULL)) bytes = old_bytes;
    budget_adjust(device, bytes - old_bytes - held_bytes);
    budget_count_overhead(device, bytes - old_bytes);
    drop(&process->growth_lock);
    budget_note_peak(device);
}

/* Charges what `bytes` are beyond the present charge. */
static status hold_growth(const struct growth *growth, u64 bytes,
                          bool (*try_charge)(struct device *, u64), u64 *held_bytes) {
    *held_bytes = bytes - MIN(bytes, charged_bytes(growth));
    if (!*held_bytes || try_charge(growth->device, *held_bytes)) return OK;
    return budget_refuse(growth->device, *held_bytes);
}

status on_set_limit(status (*real)(int, size_t), int limit, size_t value) {
    struct growth growth;
    u64 held_bytes;
    if ((unsigned)limit >= COUNT_OF(USUAL_LIMITS) || !find_growth(&growth, limit))
        return real(limit, value);
    status result = hold_growth(&growth, needed_bytes(&growth, value), charge, &held_bytes);
    if (result) return result;
    if ((result = real(limit, value))) {
        budget_adjust(growth.device, -(i64)held_bytes);
        return result;
    }
    /* The driver may have rounded it. */
    ASK(context_limit, &value, limit);
    settle_growth(&growth, needed_bytes(&growth, value), true, held_bytes);
    return OK;
}

status charge_stacks(const void *function) {
    struct growth growth;
    int own_bytes = 0;
    size_t present_bytes = 0;
    if (!find_growth(&growth, STACK_LIMIT)) return OK;
    /* A launch takes either kind of handle. */
    int mode = relax_capture();
    if (ASK(function_attribute, &own_bytes, LOCAL_BYTES, function))
        ASK(kernel_attribute, &own_bytes, LOCAL_BYTES, function, growth.device->ordinal);
    ASK(context_limit, &present_bytes, STACK_LIMIT);
    restore_capture(mode);
    /* The driver has widened them already for a kernel that we did not see, such as a graph's. */
    u64 bytes = needed_bytes(&growth, present_bytes), held_bytes;
    if (bytes > charged_bytes(&growth)) settle_growth(&growth, bytes, false, 0);

    bytes = needed_bytes(&growth, MAX(own_bytes, 0));
    if (!bytes) *place_among_modest(this_process(), function) = function;
    status result = hold_growth(&growth, bytes, charge_launch, &held_bytes);
    if (!result && held_bytes) settle_growth(&growth, bytes, false, held_bytes);
    return result;
}
