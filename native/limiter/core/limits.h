/* The limits file, which docs/internals.md describes. */
#pragma once
#include "system.h"

#define MOST_DEVICES 64
#define NAME_BYTES 128
#define KEY_BYTES 33

struct limit {
    char name[NAME_BYTES];
    /* The hex digits of the UUID that the driver gives, or "-" if it gives none of its own. */
    char key[KEY_BYTES];
    i64 memory_bytes, compute_percent;
    /* With a mask of compute units: how many it has, and how many the device has. Otherwise 0. */
    i64 masked_units, units;
};

struct limits {
    char holder[NAME_BYTES];
    /* A negative `context_bytes` leaves it to an estimate. */
    i64 priority, is_strict, context_bytes;
    int count;
    struct limit devices[MOST_DEVICES];
    char text[1 << 15];
};

extern const char UNREADABLE_FOR_NOW[];

/* Keeps the devices of one vendor. Gives what is wrong with the file, or NULL. */
const char *read_limits(const char *path, const char *vendor, struct limits *limits);
