/* One container's budget on one device: a file that all its processes map. */
#pragma once
#include "process.h"
#include "usage.h"

/* NULL, with a line on stderr, if the file is unusable. */
struct usage *budget_usage(struct device *device);
/* This process's own, taken at the first call. NULL, with a line on stderr, if there is none. */
struct slot *budget_slot(struct device *device);
/* False if that would pass the limit by more than `overdraft_bytes`. */
bool budget_overdraw(struct device *device, u64 bytes, u64 overdraft_bytes);
static inline bool budget_charge(struct device *device, u64 bytes) {
    return budget_overdraw(device, bytes, 0);
}
/* For what the driver has already taken or given back, whatever the limit. */
void budget_adjust(struct device *device, i64 bytes);
/* Says that so much more of this process's charge is overhead. */
void budget_count_overhead(struct device *device, i64 bytes);
/* Records the present total if it is the highest so far. For once the driver has given memory. */
void budget_note_peak(struct device *device);
/* Records a request that the limit has no room for, and gives the driver's error for that. A NULL
 * device is one that was not granted. */
status budget_refuse(struct device *device, u64 bytes);

/* Overhead is the part of what is used that is no allocation of the program's. */
struct balance {
    u64 limit_bytes, used_bytes, overhead_bytes;
};
/* With no valid limits or budget, all of the limit is used. */
struct balance budget_balance(struct device *device);
