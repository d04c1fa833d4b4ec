/* Linked into a program, this gives it, the limiter and the stand-in driver a clock that only sleeping
 * moves. One thread of all the programs that share the clock runs at a time: the one whose sleep
 * ends first. So a run gives the same figures each time, whatever else the machine is doing.
 *
 * $STANDIN_CLOCK is "NUMBER/COUNT". The clock starts when all COUNT programs have come, and they
 * begin in the order of their numbers. A thread must wait for another only by sleeping, or on a
 * futex with a time limit. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MOST_THREADS 64
#define START_NS 1000000000000LL
/* A sleep lasts Linux's timer slack longer than asked, and up to as much again. */
#define SLACK_NS 50000
/* Until a thread runs that another has woken. */
#define WAKING_NS 20000

static struct {
    atomic_int arrived;
    int64_t now_ns;
    struct thread {
        /* A `wake_ns` of 0 marks a free place. */
        int64_t wake_ns, program;
        atomic_int may_run;
        void *awaited;
    } threads[MOST_THREADS];
} *shared;
static int program;
static uint64_t random_state;
static _Thread_local struct thread *self;
static long (*real_syscall)(long, ...);

static void run_next(void) {
    struct thread *next = NULL;
    for (struct thread *each = shared->threads; each < shared->threads + MOST_THREADS; each++)
        if (each->wake_ns && (!next || each->wake_ns < next->wake_ns)) next = each;
    if (!next) return;
    shared->now_ns = next->wake_ns;
    next->may_run = 1;
    if (next != self) real_syscall(SYS_futex, &next->may_run, FUTEX_WAKE, 1);
}

static void wait_to_run(void) {
    while (!atomic_exchange(&self->may_run, 0)) real_syscall(SYS_futex, &self->may_run, FUTEX_WAIT, 0, NULL);
}

/* Time that the host works. */
void spend_ns(int64_t duration_ns) {
    self->wake_ns = shared->now_ns + duration_ns;
    run_next();
    wait_to_run();
}

int nanosleep(const struct timespec *duration, struct timespec *left) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    int64_t late_ns = SLACK_NS + (random_state >> 33) % SLACK_NS;
    spend_ns(duration->tv_sec * 1000000000LL + duration->tv_nsec + late_ns);
    return 0;
}

/* The limiter calls this only for its futexes. */
long syscall(long number, ...) {
    va_list rest;
    va_start(rest, number);
    atomic_uint *counter = va_arg(rest, atomic_uint *);
    int operation = va_arg(rest, int);
    unsigned seen = va_arg(rest, unsigned);
    const struct timespec *most = va_arg(rest, const struct timespec *);
    va_end(rest);
    if (number != SYS_futex) abort();
    if (operation == FUTEX_WAKE_PRIVATE) {
        int64_t woken_ns = shared->now_ns + WAKING_NS;
        for (struct thread *each = shared->threads; each < shared->threads + MOST_THREADS; each++)
            if (each->program == program && each->awaited == counter && each->wake_ns > woken_ns)
                each->wake_ns = woken_ns;
    } else if (*counter == seen) {
        self->awaited = counter;
        nanosleep(most, NULL);
        self->awaited = NULL;
    }
    return 0;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    *now = (struct timespec){shared->now_ns / 1000000000, shared->now_ns % 1000000000};
    return 0;
}

struct start {
    struct thread *thread;
    void *(*function)(void *), *argument;
};

static void *run_thread(void *given) {
    struct start start = *(struct start *)given;
    free(given);
    self = start.thread;
    wait_to_run();
    void *result = start.function(start.argument);
    self->wake_ns = 0;
    run_next();
    return result;
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *),
                   void *argument) {
    struct start *start = malloc(sizeof *start);
    *start = (struct start){shared->threads, function, argument};
    while (start->thread->wake_ns) start->thread++;
    *start->thread = (struct thread){shared->now_ns + SLACK_NS, program};
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    return create(thread, attributes, run_thread, start);
}

static __attribute__((constructor)) void arrive(void) {
    char path[4096];
    int count;
    real_syscall = dlsym(RTLD_NEXT, "syscall");
    if (sscanf(getenv("STANDIN_CLOCK"), "%d/%d", &program, &count) != 2) abort();
    snprintf(path, sizeof path, "%s/clock", getenv("STANDIN_GPUS"));
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || ftruncate(fd, sizeof *shared)) abort();
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    random_state = program + 1000 * atol(getenv("STANDIN_SEED") ?: "0");
    *(self = &shared->threads[program]) = (struct thread){START_NS + program, program};
    if (++shared->arrived == count) run_next();
    wait_to_run();
}

/* Ends the program, and lets the others go on. */
void leave(void) {
    for (struct thread *each = shared->threads; each < shared->threads + MOST_THREADS; each++)
        if (each->program == program) each->wake_ns = 0;
    run_next();
    _exit(0);
}
