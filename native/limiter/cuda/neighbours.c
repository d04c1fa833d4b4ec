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

static struct claim own_claim(const struct device *device) {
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

static DIR *open_folder(const char *device_name) {
    char path[PATH_BYTES];
    return opendir(share_path(path, "neighbours", device_name));
}

/* The name of the next workload's file but ours, or NULL. */
static const char *next_neighbour(DIR *folder, struct claim *claim) {
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        const char *holder = parse_claim(entry->d_name, claim);
        if (holder && strcmp(holder, this_process()->holder)) return entry->d_name;
    }
    return NULL;
}

/* Closes the folder, which may be NULL. */
static void add_neighbours(DIR *folder, struct neighbours *neighbours) {
    struct claim claim;
    const char *name;
    while (neighbours->count < MOST_NEIGHBOURS && (name = next_neighbour(folder, &claim))) {
        int fd = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
        if (fd < 0) continue;
        neighbours->holders[neighbours->count] = hash_name(parse_claim(name, &claim));
        neighbours->claims[neighbours->count] = claim;
        neighbours->fds[neighbours->count++] = fd;
    }
    if (folder) closedir(folder);
}

bool needs_pacing(const struct device *device) {
    if (device->compute_percent) return true;
    DIR *folder = open_folder(device->name);
    struct claim claim;
    bool has_share = false;
    while (!has_share && next_neighbour(folder, &claim)) has_share = claim.percent > 0;
    if (folder) closedir(folder);
    return has_share;
}

void close_neighbours(struct neighbours *neighbours) {
    while (neighbours->count) close(neighbours->fds[--neighbours->count]);
}

void open_neighbours(const struct device *device, struct neighbours *neighbours) {
    DIR *folder = open_folder(device->name);
    if (!folder && is_passing_error()) return;
    close_neighbours(neighbours);
    add_neighbours(folder, neighbours);
}

void open_all_neighbours(struct neighbours *neighbours) {
    close_neighbours(neighbours);
    DIR *devices = open_folder(".");
    for (struct dirent *entry; devices && (entry = readdir(devices));)
        if (entry->d_name[0] != '.') add_neighbours(open_folder(entry->d_name), neighbours);
    if (devices) closedir(devices);
}

/* Read, not mapped: a neighbour that shortens its file must not crash us. Gives the end. */
static struct report *read_reports(int fd, struct report reports[MOST_REPORTS]) {
    ssize_t bytes = pread(fd, reports, MOST_REPORTS * sizeof *reports, 0);
    return reports + MAX(bytes, 0) / sizeof *reports;
}

struct report latest_overdue(const struct neighbours *neighbours, i64 now) {
    struct report reports[MOST_REPORTS], latest = {0};
    for (int at = 0; at < neighbours->count; at++) {
        struct report *end = read_reports(neighbours->fds[at], reports);
        for (struct report *each = reports; each < end; each++)
            if (each->overdue_launches && each->at_ns > latest.at_ns &&
                is_within(each->at_ns, now, LINGER_NS))
                latest = *each;
    }
    return latest;
}

/* Each gets what it booked. What is left goes to the highest priority: to those there who booked
 * nothing, or else in proportion. So whatever neighbours report, our own booking stays ours. */
static double rate_among(struct claim own, const struct claim *wanting, int count) {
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

/* Adds the workload's other containers that have lately wanted the device to `outlook`, and their
 * claims to `wanting`. Gives their number. */
static int pool_members(const struct neighbours *neighbours, const struct gate *gate, i64 now,
                        struct outlook *outlook, struct claim *wanting) {
    struct report reports[MOST_REPORTS];
    int count = 0;
    for (int at = 0; at < neighbours->count; at++) {
        if (!is_member(gate, neighbours->holders[at])) continue;
        struct report *end = read_reports(neighbours->fds[at], reports);
        bool wants = false;
        for (struct report *each = reports; each < end; each++) {
            if (!is_within(each->wanted_at_ns, now, REPORT_LASTS_NS)) continue;
            wants = true;
            outlook->busy_members += each->activity == BUSY;
        }
        if (!wants) continue;
        struct claim claim = wanting[count++] = neighbours->claims[at];
        outlook->own.percent += claim.percent;
        outlook->own.is_strict |= claim.is_strict;
    }
    return count;
}

struct outlook read_neighbours(const struct neighbours *neighbours, const struct gate *gate,
                               const struct device *device, int own_turn_ms, i64 now) {
    struct outlook outlook = {.own = own_claim(device)};
    struct claim wanting[1 + MOST_NEIGHBOURS];
    struct report reports[MOST_REPORTS];
    wanting[0] = outlook.own;
    int own_count = 1 + pool_members(neighbours, gate, now, &outlook, wanting + 1), count = own_count;
    struct claim own = outlook.own;
    for (int at = 0; at < neighbours->count; at++) {
        if (is_member(gate, neighbours->holders[at])) continue;
        struct claim claim = neighbours->claims[at];
        struct report *end = read_reports(neighbours->fds[at], reports);
        bool wants = false, matters = own.percent || claim.percent;
        for (struct report *each = reports; each < end; each++) {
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
        /* The workload can change its list of members between the two loops. */
        if (wants && count <= MOST_NEIGHBOURS) wanting[count++] = claim;
        outlook.is_wanted |= wants && matters;
    }
    for (int at = 0; at < own_count; at++) outlook.rate += rate_among(wanting[at], wanting, count);
    outlook.rate = MIN(outlook.rate, 1);
    return outlook;
}
