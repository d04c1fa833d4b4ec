#include "neighbours.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* A higher priority keeps its turn over a gap this long. */
#define LINGER_NS (5 * MILLISECOND)
/* A workload with no compute share never quite stops. */
#define LEAST_RATE 0.01
#define MOST_REPORTS 128

struct claim own_claim(const struct device *device) {
    struct process *process = this_process();
    int percent = device->compute_percent;
    return (struct claim){percent, percent && process->is_strict, process->priority};
}

/* PERCENT_STRICT_PRIORITY_HOLDER. Gives the holder. */
static const char *parse_claim(const char *name, struct claim *claim) {
    i64 *fields[] = {&claim->percent, &claim->is_strict, &claim->priority};
    for (size_t at = 0; at < COUNT_OF(fields); at++)
        if (!read_number(&name, fields[at]) || *name++ != '_') return NULL;
    return (u64)claim->percent <= 100 ? name : NULL;
}

/* Gives how many have a compute share. */
static int list_neighbours(const struct device *device, struct neighbours *opened) {
    char path[PATH_BYTES];
    DIR *folder = opendir(share_path(path, "neighbours", device->name));
    if (!folder && opened && is_passing_error()) return 0;
    if (opened) close_neighbours(opened);
    int count = 0, sharers = 0;
    for (struct dirent *each; folder && count < MOST_NEIGHBOURS && (each = readdir(folder));) {
        struct claim claim;
        const char *holder = parse_claim(each->d_name, &claim);
        if (!holder || !strcmp(holder, this_process()->holder)) continue;
        if (opened) {
            int flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
            if ((opened->fds[count] = openat(dirfd(folder), each->d_name, flags)) < 0) continue;
            opened->claims[count] = claim;
        }
        count++;
        sharers += claim.percent > 0;
    }
    if (folder) closedir(folder);
    if (opened) opened->count = count;
    return sharers;
}

bool needs_pacing(const struct device *device) {
    return device->compute_percent || list_neighbours(device, NULL);
}

void close_neighbours(struct neighbours *neighbours) {
    while (neighbours->count) close(neighbours->fds[--neighbours->count]);
}

void open_neighbours(const struct device *device, struct neighbours *neighbours) {
    list_neighbours(device, neighbours);
}

/* Each gets what it booked. What is left goes to the highest priority: to those there who booked
 * nothing, or else in proportion. So whatever neighbours report, our own booking stays ours. */
static double rate_among(const struct claim *wanting, int count) {
    struct claim own = wanting[0];
    i64 booked = 0, top = INT64_MIN, unbooked_at_top = 0, booked_at_top = 0;
    for (int at = 0; at < count; at++) {
        booked += wanting[at].percent;
        if (!wanting[at].is_strict) top = MAX(top, wanting[at].priority);
    }
    if (!booked) return 1;
    for (int at = 0; at < count; at++) {
        if (wanting[at].is_strict || wanting[at].priority != top) continue;
        unbooked_at_top += !wanting[at].percent;
        booked_at_top += wanting[at].percent;
    }
    double part = 0;
    if (!own.is_strict && own.priority == top)
        part = unbooked_at_top ? !own.percent / (double)unbooked_at_top
                               : own.percent / (double)booked_at_top;
    return MAX((own.percent + part * MAX(100 - booked, 0)) / 100, LEAST_RATE);
}

/* Read, not mapped: a neighbour that shortens its file must not crash us. */
struct outlook read_neighbours(const struct neighbours *neighbours, struct claim own,
                               int own_turn_ms, i64 now) {
    struct outlook outlook = {0};
    struct claim wanting[1 + MOST_NEIGHBOURS];
    struct report reports[MOST_REPORTS];
    int count = 0;
    wanting[count++] = own;
    for (int at = 0; at < neighbours->count; at++) {
        struct claim claim = neighbours->claims[at];
        ssize_t bytes = pread(neighbours->fds[at], reports, sizeof reports, 0);
        bool wants = false, matters = own.percent || claim.percent;
        for (struct report *each = reports; (char *)(each + 1) - (char *)reports <= bytes; each++) {
            if (!is_within(each->at_ns, now, REPORT_LASTS_NS)) continue;
            bool is_active = each->activity != IDLE;
            wants |= is_active;
            outlook.busy_processes += each->activity == BUSY;
            outlook.is_contended |= matters && is_within(each->wanted_at_ns, now, REPORT_LASTS_NS);
            outlook.has_newer_turn |=
                matters && each->turn_ms && (!own_turn_ms || each->turn_ms < own_turn_ms);
            outlook.is_outranked |= matters && claim.priority > own.priority &&
                                    (each->activity == BUSY ||
                                     (!is_active && is_within(each->wanted_at_ns, now, LINGER_NS)));
        }
        if (wants) wanting[count++] = claim;
        outlook.is_wanted |= wants && matters;
    }
    outlook.rate = rate_among(wanting, count);
    return outlook;
}
