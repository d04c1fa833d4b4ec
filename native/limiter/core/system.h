/* The little that the limiter needs of the system. The core avoids malloc, stdio and pthreads:
 * as an audit library it has a libc of its own, which learns of no thread and no fork. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t u64;
typedef int64_t i64;
typedef atomic_bool lock;

#define EXPORT __attribute__((visibility("default")))
#define THREAD_LOCAL __attribute__((tls_model("initial-exec"))) _Thread_local
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define MIB (UINT64_C(1) << 20)
/* Sizes saturate here, so that no sum of them wraps. */
#define TOO_MANY_BYTES (UINT64_C(1) << 52)
#define PATH_BYTES 4096
#define NUMBER_BYTES 21

void wait_for_lock(lock *held);
static inline bool try_take(lock *held) {
    return !atomic_exchange_explicit(held, true, memory_order_acquire);
}
static inline void take(lock *held) {
    if (!try_take(held)) wait_for_lock(held);
}
static inline void drop(lock *held) { atomic_store_explicit(held, false, memory_order_release); }

static inline u64 times(u64 a, u64 b) {
    u64 product;
    return __builtin_mul_overflow(a, b, &product) ? TOO_MANY_BYTES : MIN(product, TOO_MANY_BYTES);
}
static inline u64 round_up(u64 bytes, u64 unit) {
    return (MIN(bytes, TOO_MANY_BYTES) + unit - 1) / unit * unit;
}

i64 now_ns(void);
/* The time of day, which hosts have in common. */
i64 wall_clock_ns(void);
/* Up to a timer tick behind, and several times as fast. */
i64 coarse_now_ns(void);
void sleep_ns(i64 duration_ns);
/* Sleeps while a counter is at `seen`, for so long at most. It may end early. */
void await_count(atomic_uint *counter, unsigned seen, i64 most_ns);
/* Adds one, and wakes the threads that wait for it. */
void count_and_wake(atomic_uint *counter);

/* Zeroed, or NULL. */
void *take_pages(size_t bytes);
void drop_pages(void *pages, size_t bytes);

/* The path of "first/second", counted from the folder above the one that holds this library. */
char *share_path(char path[PATH_BYTES], const char *first, const char *second);
/* Whether errno says only that the process is short of something for now. */
bool is_passing_error(void);
/* Reads a decimal number and moves past it. */
bool read_number(const char **text, i64 *number);
/* Gives the number's digits, which are at the end of `text`. */
const char *write_number(char text[NUMBER_BYTES], u64 number);

/* One line on stderr, the first time that a process comes by. */
#define SAY_ONCE(...) \
    do { \
        static atomic_bool was_said; \
        if (!atomic_exchange(&was_said, true)) say((const char *[]){__VA_ARGS__, NULL}); \
    } while (0)
void say(const char *const *parts);
