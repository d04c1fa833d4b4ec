/* Virtual memory management. The memory lives until its handle is released and its last mapping
 * is gone, and programs commonly release first.
 *
 * These calls can wait for other threads, so no lock is held during one. The driver may so give a
 * handle out again before its end is noted here; a serial number tells the two apart. */
#include "memory.h"

/* 0 for memory that is imported or the host's. */
static uint32_t serial_of(u64 handle) {
    struct process *process = this_process();
    struct entry entry = {0};
    take(&process->vmm_lock);
    table_get(&process->table, PHYSICAL, handle, &entry);
    drop(&process->vmm_lock);
    return (uintptr_t)entry.owner;
}

static void count_reference(u64 handle, uint32_t serial, int change) {
    struct process *process = this_process();
    struct entry entry;
    take(&process->vmm_lock);
    if (table_get(&process->table, PHYSICAL, handle, &entry) && (uintptr_t)entry.owner == serial) {
        if ((entry.references += change)) table_put(&process->table, entry, NULL);
        else if (table_take(&process->table, PHYSICAL, handle, &entry))
            budget_adjust(&process->devices[entry.position], -(i64)entry.bytes);
    }
    drop(&process->vmm_lock);
}

/* The request names the device: the thread may have no context, or another device's. */
status on_create_physical(status (*real)(u64 *, size_t, const struct placement *, u64),
                          u64 *handle, size_t bytes, const struct placement *properties, u64 flags) {
    int ordinal;
    if (!properties || !is_on_device(&properties->location, &ordinal))
        return real(handle, bytes, properties, flags);
    struct hold hold = {device_at(ordinal), NULL, bytes};
    if (!hold.device || !charge_unseen_context(hold.device, api_implied_context(ordinal)) ||
        !charge(hold.device, bytes))
        return budget_refuse(hold.device, bytes);
    status result = real(handle, bytes, properties, flags);
    struct process *process = this_process();
    take(&process->vmm_lock);
    hold.context = (void *)(uintptr_t)(++process->vmm_serial ?: ++process->vmm_serial);
    hold_end(&hold, result, PHYSICAL, handle);
    drop(&process->vmm_lock);
    return result;
}

status on_release_physical(status (*real)(u64), u64 handle) {
    uint32_t serial = serial_of(handle);
    status result = real(handle);
    if (!result) count_reference(handle, serial, -1);
    return result;
}

status on_retain_physical(status (*real)(u64 *, void *), u64 *handle, void *address) {
    status result = real(handle, address);
    if (!result) count_reference(*handle, serial_of(*handle), 1);
    return result;
}

status on_map(status (*real)(u64, size_t, size_t, u64, u64), u64 address, size_t bytes,
              size_t offset, u64 handle, u64 flags) {
    /* Memory that is not charged is noted too, since one call may unmap across it. */
    struct entry mapping = {address, bytes, (void *)handle, serial_of(handle), MAPPING};
    count_reference(handle, mapping.references, 1);
    status result = real(address, bytes, offset, handle, flags);
    if (result) count_reference(handle, mapping.references, -1);
    else table_put(&this_process()->table, mapping, NULL);
    return result;
}

/* The mappings are set aside first, since another thread may map the same addresses at once. */
status on_unmap(status (*real)(u64, size_t), u64 address, size_t bytes) {
    struct process *process = this_process();
    struct table *table = &process->table;
    struct entry mapping;
    u64 key = ++process->unmap_serial << 32, end_key = key;
    for (u64 at = address; at - address < bytes; at += mapping.bytes) {
        if (!table_take(table, MAPPING, at, &mapping)) break;
        mapping.kind = UNMAPPING, mapping.key = end_key++;
        table_put(table, mapping, NULL);
    }
    status result = real(address, bytes);
    for (u64 at = address; table_take(table, UNMAPPING, key++, &mapping); at += mapping.bytes) {
        mapping.kind = MAPPING, mapping.key = at;
        if (result) table_put(table, mapping, NULL);
        else count_reference((u64)mapping.owner, mapping.references, -1);
    }
    return result;
}
