/* What to run, and how: the words that executors/process/spawn.py writes. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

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
void set_signal_mask(uint64_t mask);
