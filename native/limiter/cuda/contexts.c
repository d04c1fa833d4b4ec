/* Devices and contexts. A context takes memory itself, and takes its allocations with it. */
#include "cuda.h"

/* Mostly a stack for each thread that the device can hold, and as much again. */
#define CONTEXT_BYTES_PER_THREAD 2048

const char api_vendor[] = "nvidia";

status api_current(int *ordinal, void **context) {
    *ordinal = 0;
    *context = NULL;
    ASK(current_context, context);
    status result = queries.current_device ? queries.current_device(ordinal) : OK;
    if (!*context) *context = (void *)(intptr_t)(*ordinal + 1);
    return result;
}

status api_stream_device(void *stream, int *ordinal) {
    void *current = NULL, *own = NULL;
    ASK(current_context, &current);
    if (ASK(stream_context, stream, &own) || own == current) return api_current(ordinal, &current);
    status result = ASK(push_context, own);
    if (result) return result;
    result = api_current(ordinal, &current);
    ASK(pop_context, &current);
    return result;
}

bool api_device_key(int ordinal, char key[KEY_BYTES]) {
    unsigned char uuid[16];
    /* Only the newer call tells a MIG instance from its card. */
    if (ASK(device_uuid, uuid, ordinal) && ASK(card_uuid, uuid, ordinal)) return false;
    for (int at = 0; at < 32; at++)
        key[at] = "0123456789abcdef"[uuid[at / 2] >> (at % 2 ? 0 : 4) & 15];
    key[32] = 0;
    return true;
}

void *api_implied_context(int ordinal) { return NULL; }
int api_device_position(int ordinal) { return ordinal; }
status api_out_of_memory(void) { return OUT_OF_MEMORY; }

u64 most_threads(int ordinal) {
    int multiprocessors = 0, threads = 0;
    ASK(device_attribute, &multiprocessors, MULTIPROCESSORS, ordinal);
    ASK(device_attribute, &threads, THREADS_PER_MULTIPROCESSOR, ordinal);
    return times(multiprocessors, threads);
}

/* Measuring it would take in whatever the neighbours allocate meanwhile. */
u64 api_context_bytes(int ordinal) { return times(most_threads(ordinal), CONTEXT_BYTES_PER_THREAD); }

/* A device that does not exist, or a driver that has not started, keeps its own error. */
status begin_context(struct hold *hold, int ordinal) {
    int unused;
    status result = ASK(device_attribute, &unused, MULTIPROCESSORS, ordinal);
    if (result && result != NOT_FOUND && result != INVALID_VALUE) return result;
    if (!(hold->device = device_at(ordinal))) return OUT_OF_MEMORY;
    hold->bytes = context_bytes(hold->device);
    if (charge(hold->device, hold->bytes)) return OK;
    if (this_process()->has_limits && hold->device->slot)
        SAY_ONCE("the share has no room for this process's CUDA context; ask for more GPU memory");
    return budget_refuse(hold->device, hold->bytes);
}

static status note_context(const struct hold *hold, status result, void **context) {
    struct hold own = {hold->device, result ? NULL : *context, hold->bytes};
    return hold_end(&own, result, CONTEXT, context);
}

/* It may have the address of one that another thread is destroying, which is forgotten first. */
status end_context(const struct hold *hold, status result, void **context) {
    take(&this_process()->contexts_lock);
    result = note_context(hold, result, context);
    drop(&this_process()->contexts_lock);
    return result;
}

status on_retain_primary(status (*real)(void **, int), void **context, int ordinal) {
    struct process *process = this_process();
    struct device *known = (unsigned)ordinal < MOST_DEVICES ? process->by_ordinal[ordinal] : NULL;
    struct entry entry;
    struct hold hold = {0};
    take(&process->contexts_lock);
    bool is_charged =
        known && table_get(&process->table, CONTEXT, (u64)known->primary_context, &entry);
    status result = is_charged ? real(context, ordinal) : begin_context(&hold, ordinal);
    if (!is_charged && !result && !(result = note_context(&hold, real(context, ordinal), context)))
        hold.device->primary_context = *context;
    drop(&process->contexts_lock);
    return result;
}

static status end_primary(status (*real)(int), int ordinal, bool is_reset) {
    struct process *process = this_process();
    struct device *known = (unsigned)ordinal < MOST_DEVICES ? process->by_ordinal[ordinal] : NULL;
    if (!known) return real(ordinal);
    take(&process->contexts_lock);
    struct lane *lane = pause_queries(known->primary_context);
    status result = real(ordinal);
    unsigned flags;
    int is_active = !is_reset;
    if (!result && !is_reset) ASK(primary_state, ordinal, &flags, &is_active);
    void *ended = result || is_active ? NULL : known->primary_context;
    resume_queries(lane, ended);
    if (ended) forget_context(ended);
    drop(&process->contexts_lock);
    return result;
}

status on_release_primary(status (*real)(int), int ordinal) {
    return end_primary(real, ordinal, false);
}
status on_reset_primary(status (*real)(int), int ordinal) {
    return end_primary(real, ordinal, true);
}

status on_destroy_context(status (*real)(void *), void *context) {
    take(&this_process()->contexts_lock);
    struct lane *lane = pause_queries(context);
    status result = real(context);
    resume_queries(lane, result ? NULL : context);
    if (!result) forget_context(context);
    drop(&this_process()->contexts_lock);
    return result;
}

/* False if that would leave none. */
static bool count_attachment(void *context, int change) {
    struct process *process = this_process();
    struct entry entry;
    take(&process->contexts_lock);
    bool is_left = table_get(&process->table, CONTEXT, (u64)context, &entry) &&
                   (entry.references += change) && table_put(&process->table, entry, NULL);
    drop(&process->contexts_lock);
    return is_left;
}

status on_attach_context(status (*real)(void **, unsigned), void **context, unsigned flags) {
    status result = real(context, flags);
    if (!result) count_attachment(*context, 1);
    return result;
}

/* How PyCUDA destroys a context. */
status on_detach_context(status (*real)(void *), void *context) {
    return count_attachment(context, -1) ? real(context) : on_destroy_context(real, context);
}

/* Its memory is the primary context's, so only our events end with it. */
status on_destroy_green(status (*real)(void *), void *green) {
    void *context = NULL;
    ASK(context_of_green, &context, green);
    struct lane *lane = pause_queries(context);
    status result = real(green);
    resume_queries(lane, result ? NULL : context);
    return result;
}
