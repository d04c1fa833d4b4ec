/* There is no lock to die with. A process adds to its own slot, then sums all slots, and takes
 * the addition back if the sum is too much: of two that race, at least one sees the other.
 *
 * The kernel says who lives, across users and PID namespaces: a slot's owner holds a lock on the
 * byte of the file that has the slot's number. */
#include "budget.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif
#define MOST_TRIES 20

static int open_usage(const struct device *device) {
    char path[PATH_BYTES];
    return open(share_path(path, "usage", device->name), O_RDWR | O_CLOEXEC);
}

static bool set_lock(int fd, int at, short type) {
    return !fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = type, .l_start = at, .l_len = 1});
}

static bool is_locked(const struct device *device, int at) {
    struct flock asked = {.l_type = F_WRLCK, .l_start = at, .l_len = 1};
    int fd = open_usage(device);
    bool is_held = fd >= 0 && !fcntl(fd, F_OFD_GETLK, &asked) && asked.l_type != F_UNLCK;
    if (fd >= 0) close(fd);
    return is_held;
}

struct usage *budget_usage(struct device *device) {
    if (device->usage) return device->usage;
    take(&device->joining);
    int fd = device->usage ? -1 : open_usage(device);
    if (fd >= 0 && lseek(fd, 0, SEEK_END) == sizeof(struct usage)) {
        void *mapped = mmap(NULL, sizeof(struct usage), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (mapped != MAP_FAILED) device->usage = mapped;
    }
    if (fd >= 0) close(fd);
    drop(&device->joining);
    if (!device->usage)
        SAY_ONCE("the usage file of ", device->name, " is unusable, so no GPU memory is given");
    return device->usage;
}

static int lock_free_slot(const struct device *device, bool keeps_descriptor) {
    int fd = open_usage(device), at = 0;
    if (fd < 0) return MOST_PROCESSES;
    while (at < MOST_PROCESSES && !set_lock(fd, at, F_WRLCK)) at++;
    if (keeps_descriptor && at < MOST_PROCESSES) return at;
    /* A mapping holds the lock as a descriptor would, but can be kept from forked children. */
    void *anchor = at < MOST_PROCESSES ? mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (anchor != MAP_FAILED) madvise(anchor, 1, MADV_DONTFORK);
    close(fd);
    return at;
}

static void raise_to(_Atomic u64 *figure, u64 value) {
    for (u64 old = *figure; old < value && !atomic_compare_exchange_weak(figure, &old, value);) {
    }
}

static void empty_slot(struct slot *slot) {
    slot->overhead_bytes = 0;
    slot->bytes = 0;
}

static void join(struct device *device, struct usage *usage) {
    int at = lock_free_slot(device, false);
    /* On overlayfs, a mapping is of the file beneath. */
    if (at < MOST_PROCESSES && !is_locked(device, at)) at = lock_free_slot(device, true);
    if (at == MOST_PROCESSES) {
        SAY_ONCE("this process cannot join the budget of ", device->name, ", so gets no memory");
        return;
    }
    empty_slot(&usage->slots[at]);
    raise_to(&usage->slots_used, at + 1);
    device->slot = &usage->slots[at];
}

struct slot *budget_slot(struct device *device) {
    if (!device->slot && budget_usage(device)) {
        take(&device->joining);
        if (!device->slot) join(device, device->usage);
        drop(&device->joining);
    }
    return device->slot;
}

static u64 sum_of_slots(const struct usage *usage) {
    u64 total = 0, count = usage->slots_used;
    for (u64 at = 0; at < MIN(count, MOST_PROCESSES); at++) {
        u64 bytes = usage->slots[at].bytes;
        total += MIN(bytes, TOO_MANY_BYTES);
    }
    return total;
}

static u64 unseen_bytes(const struct usage *usage) {
    u64 bytes = usage->unseen_bytes;
    return MIN(bytes, TOO_MANY_BYTES);
}

static u64 sum(const struct usage *usage) { return sum_of_slots(usage) + unseen_bytes(usage); }

static void clear_the_dead(struct device *device) {
    struct usage *usage = device->usage;
    int fd = -1;
    for (u64 at = 0, count = usage->slots_used; at < MIN(count, MOST_PROCESSES); at++) {
        if (!usage->slots[at].bytes || &usage->slots[at] == device->slot) continue;
        if (fd < 0 && (fd = open_usage(device)) < 0) return;
        if (set_lock(fd, at, F_WRLCK)) {
            empty_slot(&usage->slots[at]);
            set_lock(fd, at, F_UNLCK);
        }
    }
    if (fd >= 0) close(fd);
}

static bool fits(struct device *device, u64 bytes, u64 overdraft_bytes) {
    return refreshed()->has_limits &&
           sum(device->usage) + bytes <= device->limit_bytes + overdraft_bytes;
}

bool budget_overdraw(struct device *device, u64 bytes, u64 overdraft_bytes) {
    struct slot *slot = budget_slot(device);
    if (!slot || bytes >= TOO_MANY_BYTES) return false;
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        /* Asked first, so that a hopeless request never stands in another's way. */
        if (!fits(device, bytes, overdraft_bytes)) {
            clear_the_dead(device);
            if (!fits(device, bytes, overdraft_bytes)) return false;
        }
        slot->bytes += bytes;
        if (fits(device, 0, overdraft_bytes)) return true;
        slot->bytes -= bytes;
        sleep_ns(now_ns() % (200 * MICROSECOND));
    }
    return false;
}

void budget_adjust(struct device *device, i64 bytes) {
    struct slot *slot = bytes ? budget_slot(device) : NULL;
    if (slot) slot->bytes += bytes;
}

void budget_count_overhead(struct device *device, i64 bytes) {
    if (device->slot) device->slot->overhead_bytes += bytes;
}

void budget_note_peak(struct device *device) {
    struct usage *usage = device->usage;
    if (!usage) return;
    u64 bytes = sum_of_slots(usage);
    raise_to(&usage->recent_peak_bytes, bytes);
    if (bytes + unseen_bytes(usage) <= usage->peak_bytes) return;
    clear_the_dead(device);
    raise_to(&usage->peak_bytes, sum(usage));
}

status budget_refuse(struct device *device, u64 bytes) {
    if (device && device->slot && this_process()->has_limits) {
        device->usage->refusals++;
        raise_to(&device->usage->wanted_bytes, sum(device->usage) + MIN(bytes, TOO_MANY_BYTES));
    }
    return api_out_of_memory();
}

struct balance budget_balance(struct device *device) {
    bool is_usable = refreshed()->has_limits && budget_usage(device);
    u64 limit_bytes = device->limit_bytes;
    if (!is_usable) return (struct balance){limit_bytes, limit_bytes, 0};
    clear_the_dead(device);
    const struct usage *usage = device->usage;
    u64 used_bytes = sum(usage), overhead_bytes = unseen_bytes(usage);
    for (u64 at = 0, count = usage->slots_used; at < MIN(count, MOST_PROCESSES); at++)
        overhead_bytes += usage->slots[at].overhead_bytes;
    used_bytes = MIN(used_bytes, limit_bytes);
    return (struct balance){limit_bytes, used_bytes, MIN(overhead_bytes, used_bytes)};
}
