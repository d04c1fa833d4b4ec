/* Holding a workload to its share of GPU time.
 *
 * tracks.c    Events after launches tell whether a stream has unfinished work.
 * meter.c     For each device that a process uses, a thread samples that and counts the time.
 * credit.c    The time is charged to the workload, whose one gate closes while a credit is spent.
 * launches.c  A launch waits while the gate is closed, or its stream has too much queued.
 *
 * No launch waits for a thread that is inside the driver. A query of an event can, so only meters
 * make one, and a program's thread waits for a meter's answer only briefly. While a meter is stuck,
 * waiting launches keep its accounts, and streams go on at their known pace. `pacing.lock`, "the lock"
 * below, is never held across a call of the driver. */
#pragma once
#include "neighbours.h"

#define MOST_TRACKS 256
/* A query that takes this long has waited for a thread that was waiting for the device. */
#define BLOCKED_NS (10 * MILLISECOND)

/* One process's work on one device. */
struct lane {
    struct device *device;
    /* Held while the meter queries events, and by whoever may destroy them. */
    lock querying;
    /* How often the meter has been asked to look, and how often it has had news for a waiter. */
    atomic_uint requests, answers;
    _Atomic i64 looked_at_ns;
    /* Held during a tick, which makes no call of the driver. It guards `meter`. */
    lock ticking;
    struct meter *meter;
    /* Threads whose launch is waiting. */
    atomic_int waiters;
    /* The meter's last view of the gate, and whether a neighbour was busy then. */
    atomic_bool is_held, is_limited, has_rivals;
    /* When it last ran out of work, and when it last got work again. The later one is its state. */
    _Atomic i64 idle_at_ns, busy_at_ns;
    /* The rest is under the lock. */
    bool has_meter, was_used;
    i64 queue_ns;
};

/* One stream. Launches record one event for a batch and then the other, so that waiting for the
 * older one bounds the work that is queued without letting the device run dry. While the workload is
 * not limited the bound is all that is needed, and only some launches record. */
struct track {
    /* NULL for an unused track. The context and the events are fixed while it is set. */
    struct lane *_Atomic lane;
    void *context, *events[2];
    /* How many launches each event has been recorded after, and how many of those have finished. */
    _Atomic u64 recorded[2], finished[2];

    /* The rest is under the lock. `thread` tells apart the per-thread default streams. */
    void *stream, *thread;
    int side, in_batch, batch_size, unmarked;
    /* A launch has recorded since the meter's last sample; launches are so long that they go
     * singly. */
    bool is_marked, is_single;
    /* The function of the last launch, and how many launches in a row have had it. */
    const void *function;
    u64 repeats;
    /* How long it has been busy since anything last finished. */
    i64 stalled_ns;
    /* Of the launches that finished lately: their number, and their time. */
    double recent_launches, recent_ns;
    /* How many have finished since the meter's last sample, and the most that lately did in a tick. */
    u64 newly_finished, most_in_tick;
    /* How often a stall has outlasted a waiter's patience, and the launches that may still pass for
     * it. */
    int reliefs, passes;
    /* The launches that it has had during this hold. */
    int catch_ups;
};

struct pacing {
    lock lock;
    atomic_bool is_exiting;
    atomic_int track_count;
    struct track tracks[MOST_TRACKS];
    struct lane lanes[MOST_DEVICES];
};

/* Of those that have ever been used. */
#define FOR_EACH_TRACK(track, pacing) \
    for (struct track *track = pacing->tracks; track < pacing->tracks + pacing->track_count; track++)

/* tracks.c */

/* The track of a stream in a context, made if need be. NULL, with a line on stderr, if the driver
 * gives none. Otherwise the caller gets the lock with it. */
struct track *lock_track(struct pacing *pacing, void *context, void *stream);
/* For the lane's meter, under `querying` and without the lock. Asks the driver what has finished,
 * and gives whether work is left. Sets `has_progress` if anything has finished. */
bool poll_lane(struct pacing *pacing, struct lane *lane, bool *has_progress);
/* Under the lock. Fits the batches to the lane's `queue_ns`. */
void size_batches(struct track *track);
/* Says on stderr that a call of the driver has failed, and what that means for the share. */
void report_failure(const char *call, status result);

static inline u64 unfinished(const struct track *track) {
    u64 finished = track->finished[0] + track->finished[1];
    return track->recorded[0] + track->recorded[1] - finished;
}
/* Under the lock. What a launch takes, other processes' turns included. 0 until one has finished. */
static inline i64 launch_ns(const struct track *track) {
    return track->recent_launches ? track->recent_ns / track->recent_launches : 0;
}

/* meter.c */

/* Under the lock. False, with a line on stderr, if the lane can have no meter. */
bool start_meter(struct pacing *pacing, struct lane *lane);
/* Without the lock. Has the meter look at the lane now, and waits briefly for that. */
void ask_meter(struct lane *lane);
/* Without the lock. Takes the tick of a meter that is stuck, if one is due, with the lane as busy. */
void stand_in_for_meter(struct lane *lane);

static inline bool is_meter_stuck(const struct lane *lane, i64 now) {
    return now - lane->looked_at_ns > BLOCKED_NS;
}

/* credit.c */

/* What a meter has seen of its lane since its last tick. */
struct sample {
    /* `stalled_ns` is the longest that a stream has been busy with nothing finishing. */
    i64 now, spent_ns, stalled_ns;
    bool is_busy, is_wanted;
    /* The most that a stream has queued which has run for longer than its launches take, and so may
     * be waiting for something. */
    i64 overdue_launches;
    /* The part of the device's time that the lane has used lately. */
    double used;
};

struct verdict {
    bool is_held, is_limited, is_gang;
    /* How much work a stream may have queued. */
    i64 queue_ns;
    /* For the neighbours: see struct report. */
    int turn_ms;
};

bool is_held(const struct gate *gate, i64 now);
/* Lets the workload's held streams catch up with work that was overdue at that time. */
void note_overdue(struct gate *gate, i64 launches, i64 at_ns);
/* The age of the workload's turn as the neighbours are told it, or 0 if it has none. */
int turn_ms(const struct gate *gate, i64 now);
/* Charges a sample to the device's credit, and closes or opens the gate for that device. */
struct verdict settle_sample(struct gate *gate, struct gate_part *own, const struct sample *sample,
                             const struct outlook *outlook);
