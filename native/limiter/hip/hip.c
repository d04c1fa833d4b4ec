#include "hip.h"

#include <string.h>

/* A guess at the runtime's queues, kernels and buffers. The driver's figure corrects it upward. */
#define CONTEXT_BYTES (256 * MIB)

const char api_vendor[] = "amd";

void *api_implied_context(int ordinal) { return (void *)(intptr_t)(ordinal + 1); }

status api_current(int *ordinal, void **context) {
    *ordinal = 0;
    status result = queries.current_device ? queries.current_device(ordinal) : OK;
    *context = api_implied_context(*ordinal);
    return result;
}

status api_stream_device(void *stream, int *ordinal) {
    void *context;
    bool is_own = stream > PER_THREAD_STREAM && queries.stream_device;
    return is_own ? queries.stream_device(stream, ordinal) : api_current(ordinal, &context);
}

/* HIP's UUID is the 16 hex digits of ROCr's, as text. */
bool api_device_key(int ordinal, char key[KEY_BYTES]) {
    memset(key, 0, KEY_BYTES);
    return !ASK(device_uuid, (unsigned char *)key, ordinal);
}

u64 api_context_bytes(int ordinal) { return CONTEXT_BYTES; }
void api_refreshed(void) {}

/* Has HIP refuse a request itself, so that hipGetLastError agrees from ROCm 7 on. Before that,
 * any later call cleared the error. */
status api_out_of_memory(void) {
    u64 address;
    int mode = relax_capture();
    if (!ASK(allocate, &address, TOO_MANY_BYTES)) ASK(free, address);
    restore_capture(mode);
    return OUT_OF_MEMORY;
}

status on_malloc_pitch(status (*real)(u64 *, size_t *, size_t, size_t), u64 *address,
                       size_t *pitch, size_t width, size_t height) {
    struct hold hold;
    status result = hold_begin(&hold, pitched_bytes(width, height));
    if (result) return result;
    result = real(address, pitch, width, height);
    return hold_end_pitched(&hold, result, address, result ? 0 : times(*pitch, height));
}

status on_malloc_3d(status (*real)(struct pitched *, struct extent), struct pitched *memory,
                    struct extent extent) {
    if (!memory) return real(memory, extent);
    struct hold hold;
    u64 rows = times(extent.height, extent.depth);
    status result = hold_begin(&hold, pitched_bytes(extent.width, rows));
    if (result) return result;
    result = real(memory, extent);
    return hold_end_pitched(&hold, result, &memory->address,
                            result ? 0 : times(memory->pitch, rows));
}

static status hold_array(struct hold *hold, const struct channels *channels, struct extent extent,
                         unsigned levels, unsigned flags) {
    u64 bits = 0;
    for (int at = 0; channels && at < 4; at++) bits += (unsigned)channels->bits[at];
    struct array_3d shape = {extent.width, extent.height, extent.depth, .flags = flags};
    return hold_begin(hold, array_bytes(&shape, (bits + 7) / 8, levels));
}

status on_malloc_array(status (*real)(u64 *, const struct channels *, size_t, size_t, unsigned),
                       u64 *array, const struct channels *channels, size_t width, size_t height,
                       unsigned flags) {
    struct hold hold;
    return hold_array(&hold, channels, (struct extent){width, height, 0}, 1, flags)
               ?: hold_end(&hold, real(array, channels, width, height, flags), ARRAY, array);
}

status on_malloc_array_3d(status (*real)(u64 *, const struct channels *, struct extent, unsigned),
                          u64 *array, const struct channels *channels, struct extent extent,
                          unsigned flags) {
    struct hold hold;
    return hold_array(&hold, channels, extent, 1, flags)
               ?: hold_end(&hold, real(array, channels, extent, flags), ARRAY, array);
}

status on_malloc_mipmap(
    status (*real)(u64 *, const struct channels *, struct extent, unsigned, unsigned), u64 *array,
    const struct channels *channels, struct extent extent, unsigned levels, unsigned flags) {
    struct hold hold;
    return hold_array(&hold, channels, extent, levels, flags)
               ?: hold_end(&hold, real(array, channels, extent, levels, flags), ARRAY, array);
}

status on_reset(status (*real)(void)) {
    int ordinal;
    void *context;
    status result = api_current(&ordinal, &context) ?: real();
    struct device *device = result ? NULL : device_at(ordinal);
    if (device) forget_context(context);
    if (device) forget_pools(device);
    return result;
}

status on_properties(status (*real)(void *, int), void *properties, int ordinal, size_t total_at,
                     size_t multiprocessors_at) {
    status result = real(properties, ordinal);
    if (result) return result;
    cap_total((size_t *)((char *)properties + total_at), ordinal);
    cap_multiprocessors((int *)((char *)properties + multiprocessors_at), ordinal);
    return OK;
}

status on_attribute(status (*real)(int *, int, int), int *value, int attribute, int ordinal) {
    status result = real(value, attribute, ordinal);
    if (!result && attribute == MULTIPROCESSORS) cap_multiprocessors(value, ordinal);
    return result;
}
