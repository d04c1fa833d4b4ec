/* The gate: what all processes of a workload have in common about its GPU time. Each container's
 * share has a link to the one file, and each process maps it. credit.c says what the figures mean. */
#pragma once
#include "cuda.h"

#define MOST_MEMBERS 256
/* As in src/gpuyard/access/shares.py. */
#define GATE_BYTES 8192

/* The workload on one device, whichever of its containers use that. */
struct gate_part {
    /* GPU time that it may still use, and until when that has been added up. */
    _Atomic i64 credit_ns, credited_at_ns;
    _Atomic i64 lead_ns, loan_ns, owed_in_beat, period;
    /* A `held_at_ns` of 0 lets the gate open, and a `queue_ns` of 0 sets no bound. */
    _Atomic i64 wanted_at_ns, held_at_ns, queue_ns;
};

/* Each time is the last at which any process saw that state. */
struct gate {
    /* A device of the workload had a compute share on it. */
    _Atomic i64 needed_at_ns;
    /* It was open; it was closed, or there was a gap in the work. */
    _Atomic i64 open_at_ns, paused_at_ns;
    /* Work was running; work was overdue; an idle stream's launch was held; such a launch went. */
    _Atomic i64 busy_at_ns, overdue_at_ns, waiting_at_ns, let_go_at_ns;
    /* How many launches the overdue stream had queued. */
    _Atomic i64 overdue_launches;
    /* It had been closed for long, and a credit was still spent. */
    _Atomic i64 stuck_at_ns;
    /* Hashes of the containers' holder names and of the devices' names, in the order of their first
     * use. A 0 ends each list. */
    _Atomic u64 members[MOST_MEMBERS], devices[MOST_DEVICES];
    struct gate_part parts[MOST_DEVICES];
};
_Static_assert(sizeof(struct gate) <= GATE_BYTES, "the file holds it");

#define FOR_EACH_PART(part, gate) \
    for (const struct gate_part *part = gate->parts; \
         part < gate->parts + MOST_DEVICES && gate->devices[part - gate->parts]; part++)

/* Maps the gate, and lists this process's container in it. NULL if the file is unusable. */
struct gate *join_gate(void);
/* A device's part, taken at the first call. */
struct gate_part *part_of(struct gate *gate, const struct device *device);
u64 hash_name(const char *name);
/* Whether the holder with that hash is a container of this workload. */
bool is_member(const struct gate *gate, u64 holder);
