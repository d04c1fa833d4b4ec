/* What to run, and how: the words that executors/process/spawn.py writes. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Where a job finds its inline script, as in plan.py. */
#define SCRIPT_FD 99

/* Pairs of a key and a value, each ended by a NUL. A key may repeat. */
struct spec {
    const char *start, *end;
};

struct spec read_spec(int fd);
/* The first value of `key` after the value `after`, or from the start if that is NULL. */
const char *next_value(const struct spec *spec, const char *key, const char *after);
int64_t number_or(const struct spec *spec, const char *key, int64_t missing);

#define FOR_EACH_VALUE(value, spec, key) \
    for (const char *value = NULL; (value = next_value(spec, key, value));)

/* Become the job. `has_begun` is called just before its program runs. */
_Noreturn void become_job(const struct spec *spec, const char *pids, void (*has_begun)(void));
/* Tell whoever started us that `step` failed with errno, and exit. */
_Noreturn void fail(const struct spec *spec, const char *step);
/* `fd`, or a copy in its place if it has the number that the script is to get. */
int clear_of_script(int fd);
void set_signal_mask(uint64_t mask);
