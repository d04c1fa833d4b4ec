#include "process.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_WIPEONFORK
#define MADV_WIPEONFORK 18
#endif

struct queries queries;
THREAD_LOCAL int hook_state;

struct process *_Atomic current_process;
_Atomic pid_t checked_pid;

static struct process *start_over(struct process *old) {
    struct process *made = take_pages(sizeof *made);
    if (!made) {
        SAY_ONCE("there is no memory left to keep the limits in");
        _exit(125);
    }
    bool is_wiped = !madvise(made, sizeof *made, MADV_WIPEONFORK);
    if (!atomic_compare_exchange_strong(&current_process, &old, made))
        drop_pages(made, sizeof *made);
    else if (!is_wiped) checked_pid = getpid();
    return current_process;
}

struct process *find_process(void) {
    pid_t pid = checked_pid;
    struct process *process = current_process;
    return process && (!pid || pid == getpid()) ? process : start_over(process);
}

/* A running process keeps its devices. Only the figures can change. */
static const char *adopt(struct process *process, const struct limits *limits) {
    if (process->count && process->count != limits->count) return "names other devices now";
    if (!process->count) strcpy(process->holder, limits->holder);
    for (int at = 0; at < limits->count; at++) {
        const struct limit *limit = &limits->devices[at];
        struct device *device = &process->devices[at];
        if (!process->count) {
            strcpy(device->name, limit->name);
            strcpy(device->key, limit->key);
            device->position = at;
            device->masked_units = limit->masked_units;
            device->units = limit->units;
        } else if (strcmp(device->name, limit->name)) {
            return "names other devices now";
        }
        device->limit_bytes = MIN((u64)limit->memory_bytes, TOO_MANY_BYTES - 1);
        device->compute_percent = limit->compute_percent;
    }
    process->priority = limits->priority;
    process->is_strict = limits->is_strict;
    process->context_bytes = limits->context_bytes;
    process->count = limits->count;
    return NULL;
}

static __attribute__((noinline)) void refresh(struct process *process) {
    take(&process->refreshing);
    i64 began_ns = coarse_now_ns();
    if (began_ns >= process->fresh_until_ns) {
        char path[PATH_BYTES];
        share_path(path, "limits", "limits");
        const char *problem = read_limits(path, api_vendor, &process->latest);
        if (!problem) problem = adopt(process, &process->latest);
        if (problem != UNREADABLE_FOR_NOW || !process->has_limits) {
            if (problem)
                SAY_ONCE("the limits file ", path, " ", problem, ", so no GPU memory is given");
            process->has_limits = !problem;
            api_refreshed();
        }
        process->fresh_until_ns = began_ns + REFRESH_NS;
    }
    drop(&process->refreshing);
}

struct process *refreshed(void) {
    struct process *process = this_process();
    if (coarse_now_ns() >= process->fresh_until_ns) refresh(process);
    return process;
}

struct device *device_with_key(const char *key) {
    struct process *process = refreshed();
    for (int at = 0; at < process->count; at++)
        if (!strcmp(process->devices[at].key, key)) return &process->devices[at];
    return NULL;
}

static struct device *identify(int ordinal) {
    struct process *process = refreshed();
    char key[KEY_BYTES];
    bool has_key = api_device_key(ordinal, key);
    struct device *device = has_key ? device_with_key(key) : NULL;
    int position = api_device_position(ordinal);
    if (!device && position >= 0 && position < process->count) {
        device = &process->devices[position];
        if (has_key && strcmp(device->key, "-")) device = NULL;
    }
    if (!device && process->has_limits)
        SAY_ONCE("this workload was not granted the device that it uses, so gets no memory there");
    return device;
}

struct device *device_at(int ordinal) {
    if (ordinal < 0 || ordinal >= MOST_DEVICES) return NULL;
    struct process *process = this_process();
    struct device *device = process->by_ordinal[ordinal];
    if (!device && (device = identify(ordinal))) {
        device->ordinal = ordinal;
        process->by_ordinal[ordinal] = device;
    }
    return device;
}

bool is_on_device(const struct location *location, int *ordinal) {
    int type = location->type;
    *ordinal = type == ON_PART_OF_DEVICE ? location->id & 0xff : location->id;
    return type == ON_DEVICE || type == ON_PART_OF_DEVICE;
}
