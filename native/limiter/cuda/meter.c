/* A meter: a thread that samples one lane, and lives while the process launches there. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "pacing.h"

#define TICK_NS MILLISECOND
/* While others are catching up with this lane, each of their launches waits for a tick. */
#define SHORT_TICK_NS (200 * MICROSECOND)
/* Between ticks, it looks this often while a launch waits for work to finish. */
#define LOOK_NS (110 * MICROSECOND)
/* The longest that a program's thread waits for a look. */
#define ANSWER_NS (200 * MICROSECOND)
#define IDLE_UNTIL_END_NS (2 * SECOND)
#define AVERAGE_OVER_NS SECOND
/* How long the device runs one process before the next that has work. */
#define TURN_NS (2 * MILLISECOND)
/* How long work is followed turn by turn, before the order of the turns is taken as lost. */
#define FOLLOWED_NS (32 * MILLISECOND)
/* A stall that ends this soon after a held launch has gone was a wait for that launch. */
#define CAUSED_WITHIN_NS (10 * MILLISECOND)
#define WATCH_PEERS_NS (10 * SECOND)

struct meter {
    struct pacing *pacing;
    struct lane *lane;
    struct gate *gate;
    struct gate_part *part;
    /* The lane's `requests` at the last look. */
    unsigned requests;
    /* The other workloads on its device, and those anywhere that may be its peers. */
    struct neighbours neighbours, peers;
    i64 ticked_at_ns, listed_at_ns, peers_listed_at_ns, wanted_at_ns, overdue_at_ns;
    /* Time that is not charged until it is known whether it was a wait for a held rank. */
    i64 doubtful_ns;
    int activity_fd;
    /* The part of the device's time that it has used lately. */
    double used;
};

/* The container's processes that have work on the device, this one included. */
static int count_own_busy(const struct device *device, i64 now) {
    int count = 1;
    u64 slots_used = device->usage->slots_used;
    for (u64 at = 0; at < MIN(slots_used, MOST_PROCESSES); at++) {
        struct slot *other = &device->usage->slots[at];
        count += other != device->slot && is_within(other->busy_at_ns, now, REPORT_LASTS_NS);
    }
    return count;
}

/* How much of a busy tick was this process's. An event cannot tell whose turn it is, but turns go
 * round: a rival's began when we ran out of work, and new work waits for one turn of each to end.
 * That wait is most of a short job's time, and is not use. */
static i64 own_part_ns(const struct lane *lane, const struct outlook *outlook, i64 now,
                       i64 elapsed_ns) {
    int own = count_own_busy(lane->device, now) + outlook->busy_members;
    int rivals = outlook->busy_processes;
    i64 busy_at_ns = lane->busy_at_ns, gap_ns = busy_at_ns - lane->idle_at_ns;
    if (gap_ns < 0 || now - busy_at_ns > FOLLOWED_NS) return elapsed_ns / (own + rivals);
    i64 in_round_ns = (MAX(now - busy_at_ns, 0) + gap_ns % TURN_NS) % ((own + rivals) * TURN_NS);
    return in_round_ns >= rivals * TURN_NS ? elapsed_ns / own : 0;
}

static bool is_launch_held(const struct meter *meter, i64 now) {
    return is_within(meter->gate->waiting_at_ns, now, 2 * TICK_NS);
}

/* What to charge now. Overdue work beside a held launch may be spinning until that launch goes,
 * which is no debt, or may just be long. Which it was shows in when it ends. */
static i64 without_waiting(struct meter *meter, const struct sample *sample) {
    const struct gate *gate = meter->gate;
    if (sample->overdue_launches && is_launch_held(meter, sample->now)) {
        meter->doubtful_ns += sample->spent_ns;
        return 0;
    }
    if (sample->overdue_launches) return sample->spent_ns;
    i64 due_ns =
        is_within(gate->let_go_at_ns, sample->now, CAUSED_WITHIN_NS) ? 0 : meter->doubtful_ns;
    meter->doubtful_ns = 0;
    return sample->spent_ns + due_ns;
}

static void tell_neighbours(struct meter *meter, const struct sample *sample,
                            const struct verdict *verdict, bool is_contended) {
    struct device *device = meter->lane->device;
    char path[PATH_BYTES];
    if (meter->activity_fd < 0)
        meter->activity_fd = open(share_path(path, "activity", device->name), O_WRONLY | O_CLOEXEC);
    enum activity activity = sample->is_busy ? BUSY : meter->lane->waiters ? WAITING : IDLE;
    i64 overdue_launches = verdict->is_held && is_contended ? sample->overdue_launches : 0;
    struct report own = {
        .at_ns = sample->now,
        .wanted_at_ns = meter->wanted_at_ns,
        .activity = activity,
        .used_permille = meter->used * 1000 + 0.5,
        .turn_ms = verdict->turn_ms,
        .overdue_launches = MIN(overdue_launches, MOST_REPORTED_LAUNCHES),
    };
    off_t offset = (device->slot - device->usage->slots) * sizeof own;
    if (pwrite(meter->activity_fd, &own, sizeof own, offset) < 0)
        SAY_ONCE("the neighbours cannot be told of this workload, and will not make way for it");
    device->slot->busy_at_ns = sample->is_busy ? sample->now : 0;
}

/* A rank that is a workload of its own catches up with the others on this host as with its own
 * processes, or they would spin through their holds at their neighbours' cost. Who they are is not
 * known, so any held workload's overdue work counts, but only for one that has waited itself. */
static void watch_peers(struct meter *meter, const struct sample *sample,
                        const struct verdict *verdict) {
    i64 now = sample->now;
    if (sample->overdue_launches) meter->overdue_at_ns = now;
    if (verdict->is_gang || now - meter->overdue_at_ns > WATCH_PEERS_NS) {
        close_neighbours(&meter->peers);
    } else if (verdict->is_held && meter->lane->waiters) {
        if (now - meter->peers_listed_at_ns >= SECOND) {
            open_all_neighbours(&meter->peers);
            meter->peers_listed_at_ns = now;
        }
        struct report report = latest_overdue(&meter->peers, now);
        if (report.overdue_launches)
            note_overdue(meter->gate, report.overdue_launches, report.at_ns);
    }
}

void ask_meter(struct lane *lane) {
    if (is_meter_stuck(lane, now_ns())) return;
    unsigned answers = lane->answers;
    count_and_wake(&lane->requests);
    await_count(&lane->answers, answers, ANSWER_NS);
}

/* Gives whether the lane has work left. Waiters are woken if one has asked, or may now go. */
static bool look(struct meter *meter) {
    struct lane *lane = meter->lane;
    unsigned requests = lane->requests;
    bool has_progress = false;
    take(&lane->querying);
    bool is_busy = !meter->pacing->is_exiting && poll_lane(meter->pacing, lane, &has_progress);
    /* Launches have gone on while that was blocked. */
    if (has_progress && is_meter_stuck(lane, now_ns()))
        is_busy = poll_lane(meter->pacing, lane, &has_progress);
    drop(&lane->querying);
    lane->looked_at_ns = now_ns();
    if (requests != meter->requests || (has_progress && lane->waiters))
        count_and_wake(&lane->answers);
    meter->requests = requests;
    return is_busy;
}

/* Sleeps until the next tick, and meanwhile looks for the threads that wait. False if a look was
 * blocked. */
static bool serve_until(struct meter *meter, i64 tick_at_ns, bool is_busy) {
    struct lane *lane = meter->lane;
    for (i64 now = now_ns(); now < tick_at_ns; now = lane->looked_at_ns) {
        i64 left_ns = tick_at_ns - now;
        await_count(&lane->requests, meter->requests,
                    is_busy && lane->waiters ? MIN(left_ns, LOOK_NS) : left_ns);
        if ((now = now_ns()) >= tick_at_ns) break;
        is_busy = look(meter);
        if (lane->looked_at_ns - now > BLOCKED_NS) return false;
    }
    return true;
}

static struct sample take_sample(struct meter *meter, bool is_busy, i64 now, i64 elapsed_ns) {
    struct pacing *pacing = meter->pacing;
    struct lane *lane = meter->lane;
    struct sample sample = {.now = now, .is_busy = is_busy};
    take(&pacing->lock);
    FOR_EACH_TRACK(track, pacing) {
        if (track->lane != lane) continue;
        i64 queued = is_busy ? unfinished(track) : 0;
        bool is_overdue = track->stalled_ns > queued * launch_ns(track) * 3 / 2 + TURN_NS;
        if (is_overdue) sample.overdue_launches = MAX(sample.overdue_launches, queued);
        /* What may be a wait for a held launch says nothing of how long launches take. */
        if (queued && !(is_overdue && is_launch_held(meter, now))) track->stalled_ns += elapsed_ns;
        if (queued) sample.stalled_ns = MAX(sample.stalled_ns, track->stalled_ns);
        u64 in_tick = track->newly_finished * TICK_NS / MAX(elapsed_ns, TICK_NS);
        track->most_in_tick = MAX(in_tick, track->most_in_tick * 3 / 4);
        track->newly_finished = 0;
        track->is_marked = false;
        size_batches(track);
    }
    sample.is_wanted = lane->was_used || is_busy || lane->waiters;
    if (sample.is_wanted) meter->wanted_at_ns = now;
    lane->was_used = false;
    drop(&pacing->lock);
    return sample;
}

/* Under `ticking`. Gives the time until the next. */
static i64 tick(struct meter *meter, bool is_busy, i64 now) {
    struct lane *lane = meter->lane;
    struct device *device = lane->device;
    i64 elapsed_ns = MAX(now - meter->ticked_at_ns, 0);
    meter->ticked_at_ns += elapsed_ns;
    struct sample sample = take_sample(meter, is_busy, now, elapsed_ns);
    refreshed();
    if (!budget_slot(device)) return TICK_NS;
    if (now - meter->listed_at_ns >= REFRESH_NS) {
        open_neighbours(device, &meter->neighbours);
        meter->listed_at_ns = now;
    }
    struct outlook outlook =
        read_neighbours(&meter->neighbours, meter->gate, device, turn_ms(meter->gate, now), now);
    if (sample.is_busy) sample.spent_ns = own_part_ns(lane, &outlook, now, elapsed_ns);
    meter->used += (sample.spent_ns - meter->used * elapsed_ns) / (AVERAGE_OVER_NS + elapsed_ns);
    sample.used = meter->used;
    sample.spent_ns = without_waiting(meter, &sample);
    struct verdict verdict = settle_sample(meter->gate, meter->part, &sample, &outlook);

    take(&meter->pacing->lock);
    lane->is_held = verdict.is_held;
    lane->is_limited = verdict.is_limited;
    lane->has_rivals = outlook.busy_processes;
    lane->queue_ns = verdict.queue_ns;
    drop(&meter->pacing->lock);
    tell_neighbours(meter, &sample, &verdict, outlook.is_contended);
    watch_peers(meter, &sample, &verdict);
    return sample.overdue_launches && verdict.is_held ? SHORT_TICK_NS : TICK_NS;
}

void stand_in_for_meter(struct lane *lane) {
    if (!try_take(&lane->ticking)) return;
    i64 now = now_ns();
    if (lane->meter && now - lane->meter->ticked_at_ns >= TICK_NS) tick(lane->meter, true, now);
    drop(&lane->ticking);
}

/* Under `ticking`. False if the meter must end, and then counts as ended. */
static bool goes_on(struct meter *meter) {
    struct lane *lane = meter->lane;
    bool is_idle = meter->ticked_at_ns - meter->wanted_at_ns >= IDLE_UNTIL_END_NS;
    take(&meter->pacing->lock);
    lane->has_meter = !meter->pacing->is_exiting && (!is_idle || lane->was_used);
    if (!lane->has_meter) lane->meter = NULL;
    drop(&meter->pacing->lock);
    return lane->meter;
}

static void *run_meter(void *given) {
    struct process *process = this_process();
    struct lane *lane = given;
    struct meter meter = {process->pacing, lane, process->gate, .activity_fd = -1};
    meter.part = part_of(meter.gate, lane->device);
    meter.ticked_at_ns = now_ns();
    take(&lane->ticking);
    lane->meter = &meter;
    drop(&lane->ticking);
    hook_state = IN_HOOK;
    relax_capture();
    for (bool was_blocked = false;;) {
        i64 asked_at_ns = now_ns();
        bool is_busy = look(&meter);
        was_blocked |= lane->looked_at_ns - asked_at_ns > BLOCKED_NS;
        take(&lane->ticking);
        /* What was seen was so at least as late as the time that is given here. */
        i64 tick_ns = was_blocked ? tick(&meter, true, now_ns()) : tick(&meter, is_busy, asked_at_ns);
        bool is_over = !goes_on(&meter);
        drop(&lane->ticking);
        if (is_over) break;
        was_blocked = !serve_until(&meter, now_ns() + tick_ns, is_busy);
    }
    close_neighbours(&meter.neighbours);
    close_neighbours(&meter.peers);
    if (meter.activity_fd >= 0) close(meter.activity_fd);
    return NULL;
}

/* Runs before the driver's own handler, after which it must not be asked anything. */
static void end_meters(void) {
    struct pacing *pacing = this_process()->pacing;
    if (!pacing) return;
    pacing->is_exiting = true;
    for (struct lane *lane = pacing->lanes; lane < pacing->lanes + MOST_DEVICES; lane++) {
        take(&lane->querying);
        drop(&lane->querying);
    }
}

bool start_meter(struct pacing *pacing, struct lane *lane) {
    static bool will_end;
    if (pacing->is_exiting) return false;
    if (!will_end) will_end = !atexit(end_meters);
    /* The thread inherits the mask, and so never takes one of the program's signals. */
    sigset_t all, former;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &former);
    pthread_t thread;
    lane->looked_at_ns = now_ns();
    lane->has_meter = !pthread_create(&thread, NULL, run_meter, lane);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    if (lane->has_meter) pthread_detach(thread);
    else SAY_ONCE("no thread can be started, so the compute share is not held");
    return lane->has_meter;
}
