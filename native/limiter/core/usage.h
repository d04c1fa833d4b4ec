/* A usage file: what the processes of one container have in common on one device. All of them map
 * it. src/gpuyard/access/counters.py reads it, and the limits file gives its version. */
#pragma once
#include "limits.h"

#define MOST_PROCESSES 1024

/* One process. */
struct slot {
    /* All that it is charged, and how much of that is its contexts' own. */
    _Atomic u64 bytes, overhead_bytes;
    /* When it last had work on the device, or 0 if it has none. */
    _Atomic i64 busy_at_ns;
    u64 unused;
};

struct usage {
    _Atomic u64 slots_used;
    u64 unused[2];
    /* The most that was charged at once, how many requests were refused, and the largest total
     * that one of those would have made. They outlast the processes. */
    _Atomic u64 peak_bytes, refusals, wanted_bytes;
    /* What the driver shows beyond the slots' charges. The keeper writes it. */
    _Atomic u64 unseen_bytes;
    /* The most that the slots were charged at once since the keeper last set this to 0. */
    _Atomic u64 recent_peak_bytes;
    _Alignas(2048) struct slot slots[MOST_PROCESSES];
};
_Static_assert(offsetof(struct usage, slots) == 2048 && sizeof(struct slot) == 32,
               "as in counters.py");
