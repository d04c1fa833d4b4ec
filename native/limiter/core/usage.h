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

/* The one gate of all the container's processes and devices: see cuda/credit.c. Each time is the
 * last at which any of them saw that state. */
struct gate {
    /* It was open; it was closed, or there was a gap in the work. */
    _Atomic i64 open_at_ns, paused_at_ns;
    /* Work was running; work was overdue; an idle stream's launch was held; such a launch went. */
    _Atomic i64 busy_at_ns, overdue_at_ns, waiting_at_ns, let_go_at_ns;
    /* How many launches the overdue stream had queued. */
    _Atomic i64 overdue_launches;
    /* It had been closed for long, and a credit was still spent. */
    _Atomic i64 stuck_at_ns;
    struct gate_part {
        /* A `held_at_ns` of 0 lets the gate open, and a `queue_ns` of 0 sets no bound. */
        _Atomic i64 wanted_at_ns, held_at_ns, queue_ns;
    } devices[MOST_DEVICES];
};

struct usage {
    _Atomic u64 slots_used;
    /* GPU time that the container may still use, and until when it has been added up. */
    _Atomic i64 credit_ns, credited_at_ns;
    /* The most that was charged at once, how many requests were refused, and the largest total
     * that one of those would have made. They outlast the processes. */
    _Atomic u64 peak_bytes, refusals, wanted_bytes;
    /* What the driver shows beyond the slots' charges. The keeper writes it. */
    _Atomic u64 unseen_bytes;
    /* The most that the slots were charged at once since the keeper last set this to 0. */
    _Atomic u64 recent_peak_bytes;
    /* See cuda/credit.c. */
    _Atomic i64 lead_ns, loan_ns, owed_in_beat, period;
    /* Only the first device's is used. */
    struct gate gate;
    _Alignas(2048) struct slot slots[MOST_PROCESSES];
};
_Static_assert(offsetof(struct usage, slots) == 2048 && sizeof(struct slot) == 32,
               "as in counters.py");
