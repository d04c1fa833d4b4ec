/* From a fresh process to the job's program.
 *
 * The starter is at the other end of the socket "control". It hears "ready PID..." once everything
 * is set up, stores the pids, and answers with one byte. Without that byte nothing runs. It hears
 * "failed STEP ERRNO" if something goes wrong, and the socket closes when the program has started.
 */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "spec.h"

#define OWN_FAILURE 125
/* Above the descriptors that shell scripts redirect by number. */
#define LOWEST_HELD_FD 100
#define MASK_BITS 8192
#define WORD_BITS (8 * sizeof(unsigned long))
#define MPOL_DEFAULT 0
#define MPOL_BIND 2

struct spec read_spec(int fd) {
    struct stat found;
    if (fstat(fd, &found)) _exit(OWN_FAILURE);
    const char *start = mmap(NULL, found.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (start == MAP_FAILED) _exit(OWN_FAILURE);
    close(fd);
    return (struct spec){start, start + found.st_size};
}

const char *next_value(const struct spec *spec, const char *key, const char *after) {
    const char *at = after ? after + strlen(after) + 1 : spec->start;
    while (at < spec->end) {
        const char *value = at + strlen(at) + 1;
        if (!strcmp(at, key)) return value;
        at = value + strlen(value) + 1;
    }
    return NULL;
}

int64_t number_or(const struct spec *spec, const char *key, int64_t missing) {
    const char *value = next_value(spec, key, NULL);
    return value ? (int64_t)strtoull(value, NULL, 10) : missing;
}

/* The socket to the starter, once the job's process has arranged its descriptors. */
static int control = -1;

int clear_of_script(int fd) {
    int copy = fd == SCRIPT_FD ? dup(fd) : -1;
    if (copy < 0) return fd;
    close(fd);
    return copy;
}

_Noreturn void fail(const struct spec *spec, const char *step) {
    dprintf(control < 0 ? number_or(spec, "control", -1) : control, "failed %s %d\n", step, errno);
    _exit(OWN_FAILURE);
}

/* By system call, since each libc hides a few signals of its own. */
void set_signal_mask(uint64_t mask) { syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, 8); }

static void reset_signal(int number) {
    const uint64_t default_action[4] = {0};
    syscall(SYS_rt_sigaction, number, default_action, NULL, 8);
}

/* The bits that the values of `key` name. False if there is none. */
static bool read_mask(const struct spec *spec, const char *key, unsigned long *mask) {
    memset(mask, 0, MASK_BITS / 8);
    FOR_EACH_VALUE(value, spec, key) {
        unsigned long bit = strtoul(value, NULL, 10) % MASK_BITS;
        mask[bit / WORD_BITS] |= 1UL << bit % WORD_BITS;
    }
    return next_value(spec, key, NULL);
}

static void place(const struct spec *spec) {
    unsigned long mask[MASK_BITS / WORD_BITS];
    /* A simulated host's CPUs and NUMA nodes need not exist here. */
    bool is_strict = !number_or(spec, "simulated", 0);
    if (read_mask(spec, "caller_cpu", mask)) sched_setaffinity(0, sizeof mask, (cpu_set_t *)mask);
    if (read_mask(spec, "cpu", mask) && sched_setaffinity(0, sizeof mask, (cpu_set_t *)mask) && is_strict)
        fail(spec, "cpus");
    if (number_or(spec, "unbind_memory", 0)) syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0);
    /* The kernel reads one bit fewer than it is told. */
    if (read_mask(spec, "memory_node", mask) && syscall(SYS_set_mempolicy, MPOL_BIND, mask, MASK_BITS + 1) && is_strict)
        fail(spec, "memory_nodes");
}

/* Each value is "RESOURCE SOFT HARD NAME". */
static void limit(const struct spec *spec) {
    FOR_EACH_VALUE(value, spec, "limit") {
        char *rest;
        int resource = strtol(value, &rest, 10);
        struct rlimit limits = {.rlim_cur = strtoull(rest, &rest, 10)};
        limits.rlim_max = strtoull(rest, &rest, 10);
        if (setrlimit(resource, &limits)) fail(spec, rest + 1);
    }
}

/* The job keeps its booking's descriptors open, so that the booking outlives our processes. */
static void arrange_descriptors(const struct spec *spec) {
    control = clear_of_script(number_or(spec, "control", -1));
    int script = number_or(spec, "script", -1);
    FOR_EACH_VALUE(value, spec, "hold") {
        int fd = atoi(value);
        if (fcntl(fd, F_DUPFD, LOWEST_HELD_FD) >= 0) close(fd);
    }
    fcntl(control, F_SETFD, FD_CLOEXEC);
    if (script >= 0 && script != SCRIPT_FD) {
        if (dup2(script, SCRIPT_FD) < 0) fail(spec, "descriptors");
        close(script);
    }
}

/* The values of `key` as a list that ends in NULL, with `room` for more in front of it. */
static const char **list_of(const struct spec *spec, const char *key, int room) {
    int count = 0;
    FOR_EACH_VALUE(value, spec, key) count++;
    const char **list = calloc(room + count + 1, sizeof *list);
    if (!list) fail(spec, "memory");
    count = room;
    FOR_EACH_VALUE(value, spec, key) list[count++] = value;
    return list + room;
}

_Noreturn void become_job(const struct spec *spec, const char *pids, void (*has_begun)(void)) {
    static const char *const through_shell[] = {"sh", "-c", "exec \"$@\"", "sh"};
    const int shell_words = sizeof through_shell / sizeof *through_shell;
    const char **command = list_of(spec, "word", shell_words);
    environ = (char **)list_of(spec, "env", 0);
    arrange_descriptors(spec);
    if (chdir(next_value(spec, "working_dir", NULL))) fail(spec, "working_dir");
    if (next_value(spec, "umask", NULL)) umask(number_or(spec, "umask", 0));
    if (next_value(spec, "niceness", NULL)) setpriority(PRIO_PROCESS, 0, number_or(spec, "niceness", 0));
    limit(spec);
    place(spec);

    char go;
    dprintf(control, "ready %d %s\n", getpid(), pids);
    if (read(control, &go, 1) != 1) _exit(OWN_FAILURE);
    has_begun();

    FOR_EACH_VALUE(value, spec, "reset_signal") reset_signal(atoi(value));
    set_signal_mask(number_or(spec, "signal_mask", 0));
    execvp(command[0], (char **)command);
    if (errno == ENOEXEC) { /* A script with no "#!" line, which musl does not hand to sh. */
        memcpy(command - shell_words, through_shell, sizeof through_shell);
        execv("/bin/sh", (char **)(command - shell_words));
    }
    fail(spec, "program");
}
