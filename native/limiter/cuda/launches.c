/* The launching thread's side of pacing.
 *
 * Work that is already queued may be waiting for the launch that we hold back, so there are two ways
 * past: catching up, for a stream that another is waiting for, and relief, for a stream that is
 * waiting for its own thread. Both are limited, and what passes is charged like any other work. */
#include "pacing.h"

/* The work that a stream may add during one hold, in order to catch up. */
#define CATCH_UP_NS (20 * MILLISECOND)
#define LEAST_CATCH_UPS 2
#define MOST_CATCH_UPS 512
/* Each relief in one stall lets twice as many launches pass, after four times the wait. */
#define FIRST_PATIENCE_NS (25 * MILLISECOND)
#define LONGEST_PATIENCE_NS SECOND
#define FIRST_PASSES 8
#define MOST_RELIEFS 6
/* The workload's other containers are paced for this long after one has needed it. */
#define NEED_LASTS_NS SECOND
/* Not in step with the meter, whose samples would otherwise be biased. */
#define SHORT_SLEEP_NS (110 * MICROSECOND)
#define LONG_SLEEP_NS (730 * MICROSECOND)

/* One launch that cannot go at once. */
struct wait {
    /* When its stream was first seen idle, and last seen to get anywhere. */
    i64 idle_at_ns, progress_at_ns;
    u64 finished;
};

void api_refreshed(void) {
    struct process *process = this_process();
    bool is_paced = false;
    for (int at = 0; at < process->count && !is_paced; at++)
        is_paced = needs_pacing(&process->devices[at]);
    struct gate *gate = process->gate ?: process->count ? join_gate() : NULL;
    process->gate = gate;
    if (is_paced && !gate) SAY_ONCE("the gate file is unusable, so the compute share is not held");
    if (!gate) return;
    if (is_paced) gate->needed_at_ns = now_ns();
    else is_paced = gate->needed_at_ns && is_within(gate->needed_at_ns, now_ns(), NEED_LASTS_NS);
    if (is_paced && !process->pacing) process->pacing = take_pages(sizeof *process->pacing);
    if (is_paced && !process->pacing)
        SAY_ONCE("there is no memory left, so the compute share is not held");
    process->is_paced = is_paced && process->pacing;
}

/* This and the next five are called under the lock. It starts a new batch if one is due and the
 * last but one has finished. */
static bool has_room(struct track *track) {
    if (track->is_single && unfinished(track)) return false;
    if (track->in_batch < track->batch_size) return true;
    int other = !track->side;
    if (track->recorded[other] != track->finished[other]) return false;
    track->side = other;
    track->in_batch = 0;
    return true;
}

static struct ticket admit(struct track *track, const void *function) {
    struct ticket ticket = {0};
    track->repeats = function == track->function ? track->repeats + 1 : 1;
    track->function = function;
    track->in_batch++;
    track->unmarked++;
    if (track->lane->is_limited || !track->is_marked || track->in_batch >= track->batch_size) {
        ticket = (struct ticket){track, track->side, track->unmarked};
        track->unmarked = 0;
    }
    track->is_marked = true;
    return ticket;
}

/* The gate finds ranks at different places, and one that is ahead spins in a collective until the
 * others get there. So a stream that has run out while other work is still overdue gets more: half
 * of what that has queued, since how much of it is left cannot be seen. That leaves all ranks at
 * the same place, and the devices free. */
static bool may_catch_up(struct track *track, const struct gate *gate, const struct wait *wait) {
    i64 most = LEAST_CATCH_UPS + MIN(CATCH_UP_NS / (launch_ns(track) + 1), MOST_CATCH_UPS);
    if (!wait->idle_at_ns || gate->overdue_at_ns < wait->idle_at_ns || track->catch_ups >= most)
        return false;
    int count = MAX(MIN(gate->overdue_launches / 2, most - track->catch_ups), 1);
    track->catch_ups += count;
    track->passes = count - 1;
    return true;
}

/* An autotuner queues its launches behind a kernel that the host releases afterwards. So a stream
 * that gets nowhere for much longer than its launches take is given more. If all that it has queued
 * are the same as this launch, they are far more likely just to be long. */
static bool is_relieved(struct track *track, const void *function, struct wait *wait, i64 now) {
    u64 queued = unfinished(track);
    bool is_uniform = function == track->function && track->repeats >= queued;
    i64 patience_ns = MIN(FIRST_PATIENCE_NS << 2 * track->reliefs, LONGEST_PATIENCE_NS);
    if (is_uniform) patience_ns = LONGEST_PATIENCE_NS;
    if (!queued || now - wait->progress_at_ns < patience_ns + 2 * (i64)queued * launch_ns(track))
        return false;
    track->passes = (FIRST_PASSES << track->reliefs) - 1;
    track->reliefs = MIN(track->reliefs + 1, MOST_RELIEFS);
    /* If that was what it waited for, the wait says nothing of how long its launches take. */
    track->stalled_ns = 0;
    return true;
}

/* While the meter is stuck in the driver, nothing is seen to finish. A stream then gets a batch in
 * the time that one has lately taken, which keeps its queue about as long as it was. */
static bool keeps_pace(struct track *track, const struct wait *wait, i64 now) {
    if (!is_meter_stuck(track->lane, now) || !track->recent_launches ||
        now - wait->progress_at_ns < track->batch_size * launch_ns(track))
        return false;
    track->passes = track->batch_size - 1;
    return true;
}

static bool may_go(struct track *track, const void *function, struct gate *gate, struct wait *wait,
                   i64 now) {
    u64 finished = track->finished[0] + track->finished[1];
    if (!wait->progress_at_ns || finished != wait->finished) wait->progress_at_ns = now;
    wait->finished = finished;
    wait->idle_at_ns = unfinished(track) ? 0 : wait->idle_at_ns ?: now;
    if (track->passes) {
        track->passes--;
        return true;
    }
    if (!is_held(gate, now)) {
        track->catch_ups = 0;
        return has_room(track) || keeps_pace(track, wait, now) ||
               is_relieved(track, function, wait, now);
    }
    /* A batch that has begun to run is completed, in case its first kernel waits for the host. */
    if (!wait->idle_at_ns && !track->catch_ups && track->in_batch < track->batch_size) return true;
    if (wait->idle_at_ns) gate->waiting_at_ns = now;
    return may_catch_up(track, gate, wait) || is_relieved(track, function, wait, now);
}

static __attribute__((noinline)) struct ticket wait_at_gate(struct pacing *pacing,
                                                            struct track *track,
                                                            const void *function) {
    struct gate *gate = this_process()->gate;
    struct lane *lane = track->lane;
    struct wait wait = {0};
    struct ticket ticket = {0};
    lane->waiters++;
    if (unfinished(track)) ask_meter(lane);
    for (bool was_held = false;;) {
        unsigned answers = lane->answers;
        i64 now = now_ns();
        if (is_meter_stuck(lane, now)) stand_in_for_meter(lane);
        take(&pacing->lock);
        bool goes = pacing->is_exiting || may_go(track, function, gate, &wait, now);
        if (goes) ticket = admit(track, function);
        drop(&pacing->lock);
        if (goes && was_held) gate->let_go_at_ns = now;
        if (goes) break;
        was_held = is_held(gate, now);
        bool is_quiet = was_held && !is_within(gate->overdue_at_ns, now, 2 * MILLISECOND);
        if (!wait.idle_at_ns) await_count(&lane->answers, answers, LONG_SLEEP_NS);
        else sleep_ns(is_quiet ? LONG_SLEEP_NS : SHORT_SLEEP_NS);
    }
    lane->waiters--;
    return ticket;
}

struct ticket wait_for_turn(struct pacing *pacing, const void *function, void *stream) {
    struct ticket ticket = {0};
    void *context = NULL;
    stream = meant_stream(stream);
    if (is_capturing(stream)) return ticket;
    if (ASK(stream_context, stream, &context)) ASK(current_context, &context);
    /* With no context, the driver refuses the launch. */
    struct track *track = context ? lock_track(pacing, context, stream) : NULL;
    if (!track) return ticket;
    struct lane *lane = track->lane;
    lane->was_used = true;
    bool is_metered = lane->has_meter || start_meter(pacing, lane);
    /* The first launch after each sample asks whether the stream has run out meanwhile, which tells
     * whose turn it is. */
    bool must_look = lane->is_held || (lane->is_limited && lane->has_rivals && !track->is_marked);
    bool goes = is_metered && !must_look && has_room(track);
    if (goes) ticket = admit(track, function);
    drop(&pacing->lock);
    return goes || !is_metered ? ticket : wait_at_gate(pacing, track, function);
}

void mark_launch(struct ticket ticket, void *stream) {
    struct track *track = ticket.track;
    status result = queries.record_event(track->events[ticket.side], meant_stream(stream));
    if (result) return report_failure("cuEventRecord", result);
    track->recorded[ticket.side] += ticket.launches;
    struct lane *lane = track->lane;
    i64 idle_at_ns = lane->idle_at_ns;
    if (lane->busy_at_ns <= idle_at_ns) lane->busy_at_ns = MAX(now_ns(), idle_at_ns + 1);
}

status on_launch_on_many(status (*real)(struct launch_parameters *, unsigned, unsigned),
                         struct launch_parameters *launches, unsigned count, unsigned flags) {
    struct ticket tickets[MOST_DEVICES];
    unsigned paced = launches ? MIN(count, MOST_DEVICES) : 0;
    for (unsigned at = 0; at < paced; at++)
        tickets[at] = begin_launch(launches[at].function, launches[at].config.stream);
    status result = real(launches, count, flags);
    for (unsigned at = 0; at < paced; at++)
        end_launch(tickets[at], launches[at].config.stream, result);
    return result;
}
