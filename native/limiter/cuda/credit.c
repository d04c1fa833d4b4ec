/* When a workload is held.
 *
 * It has a credit on each device, which grows at its rate there and is spent by its work. While any
 * credit is too low, all its processes are held on all devices, since ranks that wait for each other
 * get nothing done unless they run together.
 *
 * All meters of the workload update this state at once, with no lock to die with. Sums change by
 * compare-and-swap, and the rest is times, which are harmless when stale. */
#include "pacing.h"

/* Credit is saved up to cover a neighbour's long kernels. With none at work, only for this long. */
#define MOST_CREDIT_NS (500 * MILLISECOND)
#define LEAST_SAVINGS_NS (20 * MILLISECOND)
#define FIRST_SAVINGS_NS (50 * MILLISECOND)
#define MOST_DEBT_NS (500 * MILLISECOND)
#define REOPEN_NS (5 * MILLISECOND)
/* While a higher priority is at work, a workload waits until it is owed this much. */
#define YIELD_NS (50 * MILLISECOND)
/* A hold that no meter renews ends after this. */
#define HOLD_LASTS_NS (50 * MILLISECOND)

/* A workload on several devices, a gang, takes its share as one turn in a round of this length. */
#define ROUND_NS (300 * MILLISECOND)
/* Its turn lasts over a gap in its work this long, and into a hold for this long while ranks catch up. */
#define GAP_NS (3 * MILLISECOND)
#define CATCHING_UP_NS (40 * MILLISECOND)
/* A workload's lead is what it has had beyond this part of its rate. It makes way for a gang's turn
 * only while it has one, so a light job never does, and no neighbour can take more than the rest. */
#define KEPT_PART 0.9
#define MOST_LEAD_NS (150 * MILLISECOND)
#define LEAST_LEAD_NS (-50 * MILLISECOND)

/* No hold outlasts the end of a period by more than the second figure. See `lend`. */
#define PERIOD_NS (700 * MILLISECOND)
#define LONG_HOLD_NS (100 * MILLISECOND)

/* Of a rate. */
#define NEARLY 0.8

/* Work is queued as far as the credit pays for it, within these. */
#define MOST_QUEUE_NS (200 * MILLISECOND)
#define LEAST_QUEUE_NS (8 * MILLISECOND)
#define LEAST_GANG_QUEUE_NS MILLISECOND

static i64 clamp(i64 value, i64 least, i64 most) { return MAX(MIN(value, most), least); }

/* Adds to a sum, which ends up within the bounds. One that is above `most` only stops growing. */
static i64 add(_Atomic i64 *sum, i64 change, i64 least, i64 most) {
    i64 old = *sum, next;
    do {
        /* The workload can write anything in its file. */
        i64 sane = clamp(old, -SECOND, SECOND);
        next = clamp(sane + change, least, MAX(most, sane));
    } while (!atomic_compare_exchange_weak(sum, &old, next));
    return next;
}

struct gate *workload_gate(void) {
    struct usage *usage = budget_usage(&this_process()->devices[0]);
    return usage ? &usage->gate : NULL;
}

bool is_held(const struct gate *gate, i64 now) {
    for (int at = 0, count = this_process()->count; at < count; at++)
        if (is_within(gate->devices[at].held_at_ns, now, HOLD_LASTS_NS)) return true;
    return false;
}

static bool is_in_use(const struct gate *gate, int position, i64 now) {
    return is_within(gate->devices[position].wanted_at_ns, now, REPORT_LASTS_NS);
}

static bool is_gang(const struct gate *gate, i64 now) {
    int in_use = 0;
    for (int at = 0, count = this_process()->count; at < count; at++) in_use += is_in_use(gate, at, now);
    return in_use > 1;
}

int turn_ms(const struct gate *gate, i64 now) {
    if (!is_gang(gate, now) || !is_within(gate->busy_at_ns, now, GAP_NS)) return 0;
    if (is_held(gate, now)) return is_within(gate->open_at_ns, now, CATCHING_UP_NS) ? OLDEST_TURN_MS : 0;
    if (!is_within(gate->paused_at_ns, now, OLDEST_TURN_MS * MILLISECOND)) return OLDEST_TURN_MS;
    return clamp((now - gate->paused_at_ns) / MILLISECOND, 1, OLDEST_TURN_MS);
}

/* Once held, a gang stays so for the rest of a round. Its turn ends with its credit, or when it is over
 * time and a neighbour no longer makes way, which needs the card for a while to do so again. */
static bool is_between_turns(const struct gate *gate, const struct sample *sample,
                             const struct outlook *outlook) {
    i64 now = sample->now;
    if (is_held(gate, now)) return is_within(gate->open_at_ns, now, (1 - outlook->rate) * ROUND_NS);
    i64 longest_ns = outlook->rate * ROUND_NS + CATCHING_UP_NS;
    return outlook->busy_processes && !is_within(gate->paused_at_ns, now, longest_ns) &&
           sample->used > NEARLY * outlook->rate;
}

/* The time since any meter last did this. A time far ahead is of an earlier boot. */
static i64 claim_elapsed_ns(struct usage *usage, i64 now) {
    i64 last_ns = usage->credited_at_ns;
    if (last_ns > now && last_ns < now + SECOND) return 0;
    if (!atomic_compare_exchange_strong(&usage->credited_at_ns, &last_ns, now)) return 0;
    return last_ns > 0 && last_ns < now ? now - last_ns : FIRST_SAVINGS_NS;
}

/* Ranks that are separate workloads have no gate in common. Each pays for spinning while another is
 * held, and would be held ever longer in its turn. So at the start of each period, a workload that
 * is stuck may run for nearly a period's share whatever its debt. Periods go by the time of day, so
 * all such ranks run together, on any host. Gives what is left of that loan. */
static i64 lend(struct gate *gate, struct usage *usage, const struct sample *sample, double rate) {
    i64 period = wall_clock_ns() / PERIOD_NS, now = sample->now;
    bool is_stuck = !is_within(gate->open_at_ns, now, LONG_HOLD_NS) || sample->overdue_launches;
    if (atomic_exchange(&usage->period, period) != period && usage->credit_ns < 0 && is_stuck)
        gate->lent_in_period = period;
    if (gate->lent_in_period != period) return 0;
    if (atomic_exchange(&usage->lent_in_period, period) != period)
        usage->loan_ns = NEARLY * rate * PERIOD_NS;
    return add(&usage->loan_ns, -sample->spent_ns, 0, 0);
}

/* The least that any device in use allows, or 0 if none is limited. */
static i64 least_queue_ns(const struct gate *gate, i64 now) {
    i64 least_ns = 0;
    for (int at = 0, count = this_process()->count; at < count; at++) {
        i64 each_ns = is_in_use(gate, at, now) ? gate->devices[at].queue_ns : 0;
        if (each_ns > 0 && (!least_ns || each_ns < least_ns)) least_ns = each_ns;
    }
    return MIN(least_ns, MOST_QUEUE_NS);
}

struct verdict settle_sample(struct gate *gate, struct device *device, struct sample sample,
                             const struct outlook *outlook) {
    struct usage *usage = device->usage;
    struct gate_part *own = &gate->devices[device->position];
    struct claim claim = own_claim(device);
    i64 now = sample.now;
    if (sample.is_wanted) own->wanted_at_ns = now;
    if (sample.is_busy) gate->busy_at_ns = now;
    if (sample.overdue_launches) {
        gate->overdue_launches = sample.overdue_launches;
        gate->overdue_at_ns = now;
    }

    bool is_limited = claim.is_strict || outlook->is_contended;
    double rate = outlook->rate;
    i64 elapsed_ns = claim_elapsed_ns(usage, now), gained_ns = rate * elapsed_ns;
    i64 most_ns = MAX(MOST_CREDIT_NS * claim.percent / 100, LEAST_SAVINGS_NS);
    if (outlook->is_wanted && elapsed_ns < REPORT_LASTS_NS) most_ns = MOST_CREDIT_NS;
    /* Time that nobody else wanted is not owed. */
    i64 credit_ns = add(&usage->credit_ns, gained_ns - sample.spent_ns, is_limited ? -MOST_DEBT_NS : 0, most_ns);
    i64 lead_ns = add(&usage->lead_ns, sample.spent_ns - KEPT_PART * gained_ns, LEAST_LEAD_NS, MOST_LEAD_NS);
    i64 loan_ns = lend(gate, usage, &sample, rate);

    bool gang = is_gang(gate, now);
    i64 needed_ns = (outlook->is_outranked ? YIELD_NS : 0) + (is_held(gate, now) ? REOPEN_NS : 0);
    bool makes_way = outlook->has_newer_turn && lead_ns > 0;
    bool rests = gang && is_between_turns(gate, &sample, outlook);
    /* A device that the workload has left alone for a while has no say. */
    bool holds = is_limited && is_in_use(gate, device->position, now) && !loan_ns &&
                 (credit_ns < MIN(needed_ns, most_ns) || makes_way || rests);
    own->held_at_ns = holds ? now : 0;

    /* One that has a lead keeps its queue short, so as to make way at once. A gang's shrinks to nearly
     * nothing by the end of its turn, so that its ranks are close together then. */
    i64 queue_ns = MAX(credit_ns, loan_ns);
    if (lead_ns > 0 && outlook->is_contended) queue_ns = MIN(queue_ns, LEAST_QUEUE_NS);
    own->queue_ns = is_limited ? MAX(queue_ns, gang ? LEAST_GANG_QUEUE_NS : LEAST_QUEUE_NS) : 0;

    queue_ns = least_queue_ns(gate, now);
    struct verdict verdict = {is_held(gate, now), is_limited || queue_ns, queue_ns ?: MOST_QUEUE_NS};
    if (!verdict.is_held) gate->open_at_ns = now;
    if (verdict.is_held || !is_within(gate->busy_at_ns, now, GAP_NS)) gate->paused_at_ns = now;
    verdict.turn_ms = turn_ms(gate, now);
    return verdict;
}
