/* What each stream has queued, as far as events can tell. */
#include "pacing.h"

#define FIRST_BATCH 4
/* Two of the first fill the driver's own queue. The second is for a workload that is limited, where
 * long launches that follow short ones would be queued beyond all control. */
#define LARGEST_BATCH 512
#define LARGEST_LIMITED_BATCH 128
/* Between launches this long, a moment with nothing queued costs little. */
#define LONG_LAUNCH_NS (15 * MILLISECOND)
/* What a launch takes is averaged over this much time or this many launches, whichever is less. */
#define RECENT_NS (25.0 * MILLISECOND)
#define RECENT_LAUNCHES 256.0

/* Where this thread last launched. A number, since a forked child has other tracks. */
static THREAD_LOCAL int last_track;

void report_failure(const char *call, status result) {
    char code[NUMBER_BYTES];
    if (result == DEINITIALIZED) return; /* The process is ending. */
    SAY_ONCE(call, " failed with error ", write_number(code, result),
             ", and the compute share is not held while it does");
}

void size_batches(struct track *track) {
    i64 each_ns = launch_ns(track), queue_ns = track->lane->queue_ns;
    /* A few short launches say little about the next, so batches grow only as launches finish. */
    u64 largest = MIN(FIRST_BATCH + track->finished[0] + track->finished[1],
                      track->lane->is_limited ? LARGEST_LIMITED_BATCH : LARGEST_BATCH);
    /* Launches that finish faster than that would have to ask the meter between its ticks. */
    largest = MAX(largest, track->most_in_tick);
    u64 fitting = each_ns ? (u64)(queue_ns / each_ns / 2) : largest;
    track->batch_size = MAX(MIN(fitting, largest), 1);
    track->is_single = track->lane->is_limited && each_ns > MAX(queue_ns / 2, LONG_LAUNCH_NS);
}

/* Under the lock. */
static void note_finished(struct track *track, int side, u64 recorded) {
    u64 launches = recorded - track->finished[side];
    /* A meter that was stuck has not seen when they finished, which is better only than nothing. */
    if (!track->recent_launches || !is_meter_stuck(track->lane, now_ns())) {
        double kept = 1 - MIN(MAX(track->stalled_ns / RECENT_NS, launches / RECENT_LAUNCHES), 1);
        track->recent_launches = kept * track->recent_launches + launches;
        track->recent_ns = kept * track->recent_ns + track->stalled_ns;
    }
    track->finished[side] = recorded;
    track->newly_finished += launches;
    track->stalled_ns = track->reliefs = track->passes = 0;
    if (!unfinished(track)) track->in_batch = track->unmarked;
    size_batches(track);
}

static bool poll_track(struct pacing *pacing, struct track *track, bool *has_progress) {
    bool is_busy = false;
    for (int side = 0; side < 2; side++) {
        /* Read first, so that the event is of these launches or later ones. */
        u64 recorded = track->recorded[side];
        if (recorded == track->finished[side]) continue;
        status result = queries.query_event(track->events[side]);
        is_busy |= result == NOT_READY;
        if (result == NOT_READY) continue;
        /* After a kernel's fault the error lasts, and a launch must get to see it too. */
        if (result) report_failure("cuEventQuery", result);
        take(&pacing->lock);
        note_finished(track, side, recorded);
        drop(&pacing->lock);
        *has_progress = true;
    }
    return is_busy;
}

/* Notes the time if the lane, which had work, is now known to have none. */
static void note_if_idle(struct pacing *pacing, struct lane *lane) {
    if (lane->idle_at_ns >= lane->busy_at_ns) return;
    FOR_EACH_TRACK(track, pacing)
        if (track->lane == lane && unfinished(track)) return;
    lane->idle_at_ns = now_ns();
}

bool poll_lane(struct pacing *pacing, struct lane *lane, bool *has_progress) {
    bool is_busy = false;
    FOR_EACH_TRACK(track, pacing)
        if (track->lane == lane) is_busy |= poll_track(pacing, track, has_progress);
    if (!is_busy) note_if_idle(pacing, lane);
    return is_busy;
}

status note_synchronized(status result) {
    struct pacing *pacing = this_process()->pacing;
    struct lane *lane = pacing ? pacing->tracks[last_track].lane : NULL;
    if (lane && lane->is_limited && lane->has_rivals && unfinished(&pacing->tracks[last_track]))
        ask_meter(lane);
    return result;
}

/* Without the lock. Makes the events of a new track, and gives their device. */
static struct device *make_events(void *context, void *events[2]) {
    int ordinal, mode = relax_capture();
    void *popped;
    bool is_pushed = !ASK(push_context, context);
    status result = queries.record_event && queries.query_event ? OK : NOT_FOUND;
    result = result ?: ASK(current_device, &ordinal);
    for (int side = 0; side < 2; side++)
        result = result ?: ASK(create_event, &events[side], EVENT_WITHOUT_TIMING);
    if (is_pushed) ASK(pop_context, &popped);
    restore_capture(mode);
    if (result) report_failure("cuEventCreate", result);
    return result ? NULL : device_at(ordinal);
}

/* Under the lock. */
static struct track *find_unused(struct pacing *pacing) {
    for (struct track *track = pacing->tracks; track < pacing->tracks + MOST_TRACKS; track++)
        if (!track->lane) return track;
    return NULL;
}

/* Under the lock. Streams come and go, so a new one takes over an idle track of its context, or if
 * no track is unused, any. */
static struct track *find_track(struct pacing *pacing, void *context, void *stream, void *thread) {
    struct track *idle = NULL, *any = NULL;
    FOR_EACH_TRACK(track, pacing) {
        if (!track->lane || track->context != context) continue;
        if (track->stream == stream && track->thread == thread) return track;
        any = track;
        if (!unfinished(track)) idle = track;
    }
    return idle ?: find_unused(pacing) ? NULL : any;
}

/* Under the lock. The lane is set last, since others look at it without the lock. */
static struct track *add_track(struct pacing *pacing, void *context, void *const events[2],
                               struct device *device) {
    struct track *track = find_unused(pacing);
    if (!track) return NULL;
    struct lane *lane = &pacing->lanes[device->position];
    if (!lane->device) lane->device = device;
    track->context = context;
    for (int side = 0; side < 2; side++) {
        track->events[side] = events[side];
        track->recorded[side] = track->finished[side] = 0;
    }
    track->in_batch = track->unmarked = track->reliefs = track->passes = track->catch_ups = 0;
    track->recent_launches = track->recent_ns = track->stalled_ns = 0;
    track->newly_finished = track->most_in_tick = 0;
    track->lane = lane;
    size_batches(track);
    pacing->track_count = MAX(pacing->track_count, track + 1 - pacing->tracks);
    return track;
}

struct track *lock_track(struct pacing *pacing, void *context, void *stream) {
    void *thread = stream == PER_THREAD_STREAM ? &last_track : NULL, *events[2];
    struct track *track = &pacing->tracks[last_track];
    take(&pacing->lock);
    if (track->lane && track->context == context && track->stream == stream &&
        track->thread == thread)
        return track;
    if (!(track = find_track(pacing, context, stream, thread))) {
        bool has_room = find_unused(pacing);
        drop(&pacing->lock);
        struct device *device = has_room ? make_events(context, events) : NULL;
        if (!has_room)
            SAY_ONCE("this process has too many streams, so the compute share is not held");
        if (!device) return NULL;
        take(&pacing->lock);
        if (!(track = add_track(pacing, context, events, device))) {
            drop(&pacing->lock);
            return NULL;
        }
    }
    track->stream = stream;
    track->thread = thread;
    last_track = track - pacing->tracks;
    return track;
}

struct lane *pause_queries(void *context) {
    struct pacing *pacing = this_process()->pacing;
    struct lane *lane = NULL;
    if (!pacing) return NULL;
    take(&pacing->lock);
    FOR_EACH_TRACK(track, pacing)
        if (track->lane && track->context == context) lane = track->lane;
    drop(&pacing->lock);
    if (lane) take(&lane->querying);
    return lane;
}

void resume_queries(struct lane *lane, void *destroyed_context) {
    if (!lane) return;
    struct pacing *pacing = this_process()->pacing;
    take(&pacing->lock);
    FOR_EACH_TRACK(track, pacing)
        if (track->context == destroyed_context) track->lane = NULL;
    drop(&pacing->lock);
    drop(&lane->querying);
}
