/* When a workload is held.
 *
 * It has a credit on each device, which grows at its rate there and is spent by its work. While any
 * credit is spent, all processes of all its containers are held on all devices, since ranks that
 * wait for each other get nothing done unless they run together.
 *
 * They also get little done while each shares its card turn by turn. So a workload on several
 * devices, a gang, takes its share as one long turn in each round, and busy neighbours make way.
 *
 * All meters of the workload update this state at once, with no lock to die with. Sums change by
 * compare-and-swap, and the rest is times, which are harmless when stale. */
#include "pacing.h"

/* Credit is saved up to cover a neighbour's long kernels. With none at work, the most is the booked
 * part of that. */
#define MOST_CREDIT_NS (500 * MILLISECOND)
#define LEAST_SAVINGS_NS (20 * MILLISECOND)
#define MOST_DEBT_NS (500 * MILLISECOND)
/* A workload starts as if it had been idle for this long. */
#define HEAD_START_NS (50 * MILLISECOND)
/* While a higher priority is at work, a workload waits until it is owed this much. */
#define YIELD_NS (50 * MILLISECOND)
/* A hold that no meter renews ends after this. */
#define HOLD_LASTS_NS (50 * MILLISECOND)
/* Of a rate. */
#define NEARLY 0.8

#define ROUND_NS (300 * MILLISECOND)
/* A gang's turn lasts over a gap in its work this long, and this far into a hold, while its ranks
 * catch up. Its age counts from the last gap of PAUSE_NS. */
#define GAP_NS (3 * MILLISECOND)
#define CATCHING_UP_NS (40 * MILLISECOND)
#define PAUSE_NS (1500 * MICROSECOND)
/* A workload's lead is what it has had beyond this part of its rate. It makes way for a turn only
 * while it has a lead, so a light job never does, and no neighbour can take more than the rest. */
#define KEPT_PART 0.9
#define MOST_LEAD_NS (150 * MILLISECOND)
#define LEAST_LEAD_NS (-50 * MILLISECOND)

/* Ranks that are separate workloads have no gate in common, only the time of day, on any host. So
 * a hold for debt ends at a beat, and a loan starts with a period. */
#define BEAT_NS (50 * MILLISECOND)
#define PERIOD_NS (14 * BEAT_NS)
#define LONG_HOLD_NS (100 * MILLISECOND)

#define MOST_QUEUE_NS (200 * MILLISECOND)
#define LEAST_QUEUE_NS (8 * MILLISECOND)
#define LEAST_GANG_QUEUE_NS MILLISECOND

/* One device's sums, after a sample. */
struct account {
    bool is_limited;
    i64 credit_ns, lead_ns, loan_ns;
};

static i64 clamp(i64 value, i64 least, i64 most) { return MAX(MIN(value, most), least); }

/* Adds to a sum, and keeps it within the bounds. One that is above `most` only stops growing. */
static i64 add(_Atomic i64 *sum, i64 change, i64 least, i64 most) {
    i64 old = *sum, next;
    do {
        /* The workload can write anything in its file. */
        i64 sane = clamp(old, -SECOND, SECOND);
        next = clamp(sane + change, least, MAX(most, sane));
    } while (!atomic_compare_exchange_weak(sum, &old, next));
    return next;
}

bool is_held(const struct gate *gate, i64 now) {
    FOR_EACH_PART(part, gate)
        if (is_within(part->held_at_ns, now, HOLD_LASTS_NS)) return true;
    return false;
}

void note_overdue(struct gate *gate, i64 launches, i64 at_ns) {
    gate->overdue_launches = launches;
    gate->overdue_at_ns = at_ns;
}

static bool is_in_use(const struct gate_part *part, i64 now) {
    return is_within(part->wanted_at_ns, now, REPORT_LASTS_NS);
}

static bool is_gang(const struct gate *gate, i64 now) {
    int in_use = 0;
    FOR_EACH_PART(part, gate) in_use += is_in_use(part, now);
    return in_use > 1;
}

int turn_ms(const struct gate *gate, i64 now) {
    if (!is_gang(gate, now) || !is_within(gate->busy_at_ns, now, GAP_NS)) return 0;
    if (is_held(gate, now))
        return is_within(gate->open_at_ns, now, CATCHING_UP_NS) ? OLDEST_TURN_MS : 0;
    i64 began_ns = clamp(gate->paused_at_ns, now - OLDEST_TURN_MS * MILLISECOND, now);
    return MAX((now - began_ns) / MILLISECOND, 1);
}

/* The time since any meter last did this. A time far ahead is of an earlier boot. */
static i64 claim_elapsed_ns(struct gate_part *part, i64 now) {
    i64 last_ns = part->credited_at_ns;
    if (last_ns > now && last_ns < now + SECOND) return 0;
    if (!atomic_compare_exchange_strong(&part->credited_at_ns, &last_ns, now)) return 0;
    return last_ns > 0 && last_ns <= now ? now - last_ns : HEAD_START_NS;
}

/* A rank that is a workload of its own pays for spinning while another is held, and would be held
 * ever longer in its turn. So a workload that has lately been held long for debt may run for nearly
 * its share at the start of each period, whatever it owes, and all such ranks then run together.
 * Gives what is left of that loan. */
static i64 lend(struct gate *gate, struct gate_part *part, const struct sample *sample, double rate) {
    i64 now = sample->now, period = wall_clock_ns() / PERIOD_NS, most_ns = NEARLY * rate * PERIOD_NS;
    if (atomic_exchange(&part->period, period) != period)
        part->loan_ns = is_within(gate->stuck_at_ns, now, 2 * PERIOD_NS) ? most_ns : 0;
    /* The debt that a loan leaves is no reason for the next, or they would never end. */
    bool has_loans = is_within(gate->stuck_at_ns, now, 3 * PERIOD_NS);
    i64 usual_debt_ns = has_loans && !sample->overdue_launches ? most_ns : 0;
    if (part->credit_ns < -usual_debt_ns && !is_within(gate->open_at_ns, now, LONG_HOLD_NS))
        gate->stuck_at_ns = now;
    i64 left_ns = add(&part->loan_ns, -sample->spent_ns, 0, 0);
    /* Another launch as long as the one that is running would overrun it. */
    if (left_ns < MIN(sample->stalled_ns, most_ns / 2)) part->loan_ns = left_ns = 0;
    return left_ns;
}

static struct account charge_time(struct gate *gate, struct gate_part *part,
                                  const struct sample *sample, const struct outlook *outlook) {
    struct claim claim = outlook->own;
    struct account account = {.is_limited = claim.is_strict || outlook->is_contended};
    i64 elapsed_ns = claim_elapsed_ns(part, sample->now), gained_ns = outlook->rate * elapsed_ns;
    i64 most_ns = MAX(MOST_CREDIT_NS * claim.percent / 100, LEAST_SAVINGS_NS);
    if (outlook->is_wanted && elapsed_ns < REPORT_LASTS_NS) most_ns = MOST_CREDIT_NS;
    /* Time that nobody else wanted is not owed. */
    i64 least_ns = account.is_limited ? -MOST_DEBT_NS : 0;
    account.credit_ns = add(&part->credit_ns, gained_ns - sample->spent_ns, least_ns, most_ns);
    i64 beyond_ns = sample->spent_ns - KEPT_PART * gained_ns;
    account.lead_ns = add(&part->lead_ns, beyond_ns, LEAST_LEAD_NS, MOST_LEAD_NS);
    account.loan_ns = lend(gate, part, sample, outlook->rate);
    return account;
}

/* Once held, a gang stays so for the rest of a round. Its turn ends with its credit, or when it is
 * over time and a neighbour no longer makes way, which needs the card for a while to do so again. */
static bool is_between_turns(const struct gate *gate, const struct sample *sample,
                             const struct outlook *outlook) {
    i64 now = sample->now, turn_ns = outlook->rate * ROUND_NS;
    if (is_held(gate, now)) return is_within(gate->open_at_ns, now, ROUND_NS - turn_ns);
    return outlook->busy_processes && sample->used > NEARLY * outlook->rate &&
           !is_within(gate->paused_at_ns, now, turn_ns + CATCHING_UP_NS);
}

static bool must_hold(const struct gate *gate, struct gate_part *part, const struct account *account,
                      const struct sample *sample, const struct outlook *outlook) {
    i64 beat = wall_clock_ns() / BEAT_NS;
    if (!account->is_limited || account->loan_ns) return false;
    if (account->credit_ns < 0) part->owed_in_beat = beat;
    return account->credit_ns < (outlook->is_outranked ? YIELD_NS : 0) ||
           (part->owed_in_beat == beat && outlook->rate < 1) ||
           (outlook->has_newer_turn && account->lead_ns > 0) ||
           (is_gang(gate, sample->now) && is_between_turns(gate, sample, outlook));
}

/* Work is queued as far as the credit pays for it, so a gang's ranks are close together when its
 * turn ends. One that may have to make way keeps its queue short. 0 for no bound. */
static i64 own_queue_ns(const struct account *account, const struct outlook *outlook, bool in_gang) {
    if (!account->is_limited) return 0;
    i64 queue_ns = MAX(account->credit_ns, account->loan_ns);
    if (outlook->is_contended && account->lead_ns > LEAST_LEAD_NS / 2)
        queue_ns = MIN(queue_ns, LEAST_QUEUE_NS);
    return MAX(queue_ns, in_gang ? LEAST_GANG_QUEUE_NS : LEAST_QUEUE_NS);
}

/* The least that any device in use allows, or 0 if none has a bound. */
static i64 least_queue_ns(const struct gate *gate, i64 now) {
    i64 least_ns = 0;
    FOR_EACH_PART(part, gate) {
        i64 each_ns = is_in_use(part, now) ? part->queue_ns : 0;
        if (each_ns > 0 && (!least_ns || each_ns < least_ns)) least_ns = each_ns;
    }
    return MIN(least_ns, MOST_QUEUE_NS);
}

struct verdict settle_sample(struct gate *gate, struct gate_part *own, const struct sample *sample,
                             const struct outlook *outlook) {
    i64 now = sample->now;
    if (sample->is_wanted) own->wanted_at_ns = now;
    if (sample->is_busy) gate->busy_at_ns = now;
    if (sample->overdue_launches) note_overdue(gate, sample->overdue_launches, now);

    struct account account = charge_time(gate, own, sample, outlook);
    /* A device that the workload has left alone for a while has no say. */
    bool has_say = is_in_use(own, now);
    own->held_at_ns = has_say && must_hold(gate, own, &account, sample, outlook) ? now : 0;
    own->queue_ns = own_queue_ns(&account, outlook, is_gang(gate, now));

    bool is_closed = is_held(gate, now);
    if (!is_closed) gate->open_at_ns = now;
    if (is_closed || !is_within(gate->busy_at_ns, now, PAUSE_NS)) gate->paused_at_ns = now;
    i64 queue_ns = least_queue_ns(gate, now);
    return (struct verdict){
        .is_held = is_closed,
        .is_limited = account.is_limited || queue_ns,
        .is_gang = is_gang(gate, now),
        .queue_ns = queue_ns ?: MOST_QUEUE_NS,
        .turn_ms = has_say ? turn_ms(gate, now) : 0,
    };
}
