/* NVML's view of a device on which the workload has a share. */
#include <string.h>

#include "cuda.h"

static void show_share(void *handle, u64 *total, u64 *free_bytes, u64 *used, u64 *reserved) {
    char text[96], key[KEY_BYTES] = "";
    const char *at = ASK(nvml_uuid, handle, text, sizeof text) ? NULL : strchr(text, '-');
    for (int length = 0; at && *at && length < KEY_BYTES - 1; at++)
        if (*at != '-') key[length++] = *at;
    struct device *device = device_with_key(key);
    if (!device) return;
    struct balance balance = budget_balance(device);
    if (balance.limit_bytes >= *total) return;
    *total = balance.limit_bytes;
    *used = balance.used_bytes;
    *free_bytes = MIN(*free_bytes, balance.limit_bytes - balance.used_bytes);
    if (reserved) *reserved = 0;
}

status on_nvml_memory(status (*real)(void *, struct nvml_memory *), void *handle,
                      struct nvml_memory *memory) {
    status result = real(handle, memory);
    if (!result) show_share(handle, &memory->total, &memory->free, &memory->used, NULL);
    return result;
}

status on_nvml_memory_2(status (*real)(void *, struct nvml_memory_2 *), void *handle,
                        struct nvml_memory_2 *memory) {
    status result = real(handle, memory);
    if (!result) show_share(handle, &memory->total, &memory->free, &memory->used, &memory->reserved);
    return result;
}
