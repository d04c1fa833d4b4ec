/* The other containers on a device. Each has a file in the device's folder of neighbours, which a
 * container sees read-only. The name, which gpuyard chose, says what it booked. The content, which
 * it writes itself, says only what it is doing. */
#pragma once
#include "gate.h"

#define MOST_NEIGHBOURS 256
/* A process that has not reported for this long has been stopped or killed. */
#define REPORT_LASTS_NS (100 * MILLISECOND)

#define OLDEST_TURN_MS 16000
#define MOST_REPORTED_LAUNCHES 255

enum activity { IDLE, WAITING, BUSY };

/* One per process, at the number of its slot. */
struct report {
    i64 at_ns, wanted_at_ns;
    uint32_t activity;
    uint32_t used_permille : 10;
    /* Above 0 while a workload on several devices asks for them to itself: for how long it has. Of
     * two that ask, the one that began later has them. Always 0 in version 1, as is the next. */
    uint32_t turn_ms : 14;
    /* While it is held and in a neighbour's way: how many overdue launches it has queued. */
    uint32_t overdue_launches : 8;
};

/* No percent means no compute share. */
struct claim {
    i64 percent, is_strict, priority;
};

struct neighbours {
    int count;
    struct claim claims[MOST_NEIGHBOURS];
    int fds[MOST_NEIGHBOURS];
    /* Hashes of their names. */
    u64 holders[MOST_NEIGHBOURS];
};

/* The workload's containers that are at work on a device count as one, and the rest as neighbours. */
struct outlook {
    struct claim own;
    /* The part of the device's time that is ours at this moment. */
    double rate;
    /* Of the neighbours, and of the workload's other containers. */
    int busy_processes, busy_members;
    /* One wants the device now; one has lately; one of a higher priority has just now. */
    bool is_wanted, is_contended, is_outranked;
    /* One has a turn that goes before ours, if we have one. */
    bool has_newer_turn;
};

/* Whether anyone on the device has a compute share. One that is alone must be paced too, or a
 * neighbour would arrive behind a queue of any length. */
bool needs_pacing(const struct device *device);
void open_neighbours(const struct device *device, struct neighbours *neighbours);
/* The other workloads on all the host's devices. */
void open_all_neighbours(struct neighbours *neighbours);
/* The newest of their reports of overdue launches, or zeroes. */
struct report latest_overdue(const struct neighbours *neighbours, i64 now);
void close_neighbours(struct neighbours *neighbours);
struct outlook read_neighbours(const struct neighbours *neighbours, const struct gate *gate,
                               const struct device *device, int own_turn_ms, i64 now);

static inline bool is_within(i64 stamp_ns, i64 now, i64 span_ns) {
    return stamp_ns > now - span_ns && stamp_ns < now + span_ns;
}
