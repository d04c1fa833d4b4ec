/* All that the limiter knows in one process. It is made at the first use of a GPU, starts as
 * zeroes, and is zeroes again in a forked child. */
#pragma once
#include <sys/types.h>

#include "driver.h"
#include "table.h"

#define MOST_POOLS 1024
#define MODEST_BITS 14
/* How stale a process's view of its limits may be. `resize` waits this out. */
#define REFRESH_NS (100 * MILLISECOND)

/* The driver keeps a pool's freed memory, so a pool is charged for what it reserves. */
struct pool {
    void *handle;
    /* NULL for a pool of host memory. */
    struct device *device;
    u64 live_bytes, charged_bytes;
    bool is_destroyed;
};

struct device {
    char name[NAME_BYTES], key[KEY_BYTES];
    int position, masked_units, units;
    _Atomic u64 limit_bytes;
    atomic_int compute_percent, ordinal, contexts;

    lock joining;
    struct usage *_Atomic usage;
    struct slot *_Atomic slot;

    void *primary_context;
    /* What the driver's store for graphs is charged. */
    _Atomic u64 graph_bytes;
    /* What its pools kept for later when their lock was last dropped. */
    _Atomic u64 spare_bytes;
    /* A launch has been charged against that, so the pools must be trimmed. */
    atomic_bool is_overdrawn;
};

struct process {
    _Atomic i64 fresh_until_ns;
    atomic_bool has_limits, is_strict, has_pools, has_graphs, is_paced;
    _Atomic i64 priority, context_bytes;
    atomic_int count;
    lock refreshing, contexts_lock, pools_lock, vmm_lock, growth_lock;
    uint32_t vmm_serial;
    _Atomic u64 unmap_serial;
    struct table table;
    struct pacing *_Atomic pacing;
    struct gate *_Atomic gate;
    struct device *_Atomic by_ordinal[MOST_DEVICES];
    char holder[NAME_BYTES];
    struct device devices[MOST_DEVICES];
    int pool_count;
    struct pool pools[MOST_POOLS];
    struct limits latest;
    /* Kernels that are known to need no more than the usual stack, each at its hash. */
    const void *_Atomic modest_functions[1 << MODEST_BITS];
};

/* Only for `this_process`. The pid is set only on a kernel before 4.14, which cannot wipe pages at a
 * fork. */
extern struct process *_Atomic current_process;
extern _Atomic pid_t checked_pid;
struct process *find_process(void);

static inline struct process *this_process(void) {
    struct process *process = current_process;
    return process && !checked_pid ? process : find_process();
}
/* The same, with limits no older than REFRESH_NS. */
struct process *refreshed(void);

/* NULL, with a line on stderr, for a device on which this process may have nothing. */
struct device *device_at(int ordinal);
struct device *device_with_key(const char *key);
/* False for memory of the host. */
bool is_on_device(const struct location *location, int *ordinal);
