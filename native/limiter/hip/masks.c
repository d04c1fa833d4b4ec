/* Compute shares on AMD, which are masks of compute units.
 *
 * ROCr applies HSA_CU_MASK to devices by their place in ROCR_VISIBLE_DEVICES, which a launcher such
 * as Ray narrows for each worker. So GPUYARD_CU_MASKS lists the workload's devices in their order,
 * each by its name in that variable and with its mask, if it has one: "GPU-5a1b:0-71;3:". */
#include <string.h>

#include "hip.h"

#define MASKS_VARIABLE "GPUYARD_CU_MASKS"

/* Part of a variable's value. `at` is NULL for one that is not there. */
struct text {
    const char *at;
    size_t length;
};

static struct text item_of(const char *list, const char *separator, int index) {
    for (; list && *list && index; index--) {
        list += strcspn(list, separator);
        list += *list != 0;
    }
    return list && *list ? (struct text){list, strcspn(list, separator)} : (struct text){0};
}

static int position_of(const char *masks, struct text name) {
    struct text item;
    for (int position = 0; (item = item_of(masks, ";", position)).at; position++)
        if (!strncmp(item.at, name.at, name.length) && item.at[name.length] == ':') return position;
    return -1;
}

/* The workload's place for the device that ROCr has at `index`, or -1. */
static int find_device(const char *masks, int index) {
    char digits[NUMBER_BYTES];
    const char *visible = programs_getenv("ROCR_VISIBLE_DEVICES");
    struct text name = item_of(visible ?: write_number(digits, index), ",", visible ? index : 0);
    if (!name.at) return -1;
    int position = position_of(masks, name);
    i64 number;
    bool has_numbers = *masks >= '0' && *masks <= '9';
    if (position >= 0 || has_numbers || !read_number(&name.at, &number)) return position;
    /* A number in place of our UUIDs counts our devices in a container. Elsewhere it says nothing. */
    return (u64)number < MOST_DEVICES && item_of(masks, ";", number).at ? number : index;
}

/* Empty if the device has none. */
static struct text mask_at(const char *masks, int position) {
    struct text item = position < 0 ? (struct text){0} : item_of(masks, ";", position);
    const char *colon = item.at ? memchr(item.at, ':', item.length) : NULL;
    return colon ? (struct text){colon + 1, item.at + item.length - colon - 1} : (struct text){0};
}

/* HIP_VISIBLE_DEVICES picks among ROCr's devices, and launchers narrow that too. */
int api_device_position(int ordinal) {
    const char *at = programs_getenv("HIP_VISIBLE_DEVICES");
    i64 index = ordinal;
    for (int each = 0; at && *at && each <= ordinal; each++, at += *at == ',')
        if (!read_number(&at, &index) || (u64)index >= MOST_DEVICES) return -1;
    const char *masks = programs_getenv(MASKS_VARIABLE);
    return masks ? find_device(masks, index) : index;
}

void renumber_masks(void) {
    char value[PATH_BYTES] = "", digits[NUMBER_BYTES];
    const char *masks = programs_getenv(MASKS_VARIABLE), *present = programs_getenv("HSA_CU_MASK");
    /* With no mask of ours, the variable is the user's. */
    bool has_any = false;
    for (int at = 0; at < MOST_DEVICES; at++) has_any |= mask_at(masks, at).length > 0;
    if (!has_any) return;
    for (int index = 0; index < MOST_DEVICES; index++) {
        struct text mask = mask_at(masks, find_device(masks, index));
        if (!mask.length) continue;
        if (strlen(value) + mask.length + NUMBER_BYTES + 2 > sizeof value) return;
        if (*value) strcat(value, ";");
        strncat(strcat(strcat(value, write_number(digits, index)), ":"), mask.at, mask.length);
    }
    if (!present || strcmp(value, present)) programs_setenv("HSA_CU_MASK", value);
}

/* By proportion, since on RDNA HIP counts pairs of units. */
void cap_multiprocessors(int *count, int ordinal) {
    struct device *device = device_at(ordinal);
    if (device && device->masked_units && device->units)
        *count = MAX(*count * device->masked_units / device->units, 1);
}
