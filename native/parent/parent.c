/* The parent of a detached job: it stores the job's exit status and output, and decides nothing.
 *
 *   yard-standby -> yard-parent -> the job
 *
 * Both are subreapers and hold the job's pipe. If the parent is killed, the job becomes the
 * standby's child and the standby goes on with the same loop. So no single death loses anything.
 *
 * A spec without "state" is of a job in the foreground, and this process simply becomes that job.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "log.h"
#include "spec.h"

/* From the keeper: the job's own processes are gone, so whatever child is left is another job's. */
#define LET_GO SIGUSR2

/* The file that executors/process/detached.py reads. Zero means "not yet". */
struct state {
    int64_t has_begun, has_ended, wait_status, ended_at_ns, ended_boot_ns;
    /* When the standby and the parent last got SIGTERM. Only a shutdown sends it to both. */
    int64_t terminated_boot_ns[2];
    int64_t is_finished, unwritten_bytes;
};

struct shared {
    pid_t job;
    struct log_position position;
};

static int state_fd = -1, wake_fd;
static pid_t standby;

static int64_t now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void store(size_t offset, int64_t value) { pwrite(state_fd, &value, sizeof value, offset); }
#define STORE(field, value) store(offsetof(struct state, field), value)

static void note_beginning(void) {
    if (state_fd >= 0) STORE(has_begun, 1);
}

static void note_sigterm(bool is_serving) {
    /* Whichever has outlived the other speaks for both. */
    if (getppid() != standby) STORE(terminated_boot_ns[0], now_ns(CLOCK_BOOTTIME));
    if (is_serving) STORE(terminated_boot_ns[1], now_ns(CLOCK_BOOTTIME));
}

static void note_end(const siginfo_t *child) {
    sigset_t pending;
    if (!sigpending(&pending) && sigismember(&pending, SIGTERM)) note_sigterm(true);
    STORE(wait_status, child->si_code == CLD_EXITED ? child->si_status << 8 : child->si_status);
    STORE(ended_at_ns, now_ns(CLOCK_REALTIME));
    STORE(ended_boot_ns, now_ns(CLOCK_BOOTTIME));
    STORE(has_ended, 1);
}

/* Reap the children that have ended. False once there is none left, living or dead. */
static bool reap(pid_t *job, bool *has_news) {
    for (;;) {
        siginfo_t child = {0};
        /* The status is stored while the zombie still holds it for whoever comes after us. */
        if (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT)) return false;
        if (!child.si_pid) return true;
        if (child.si_pid == *job) note_end(&child), *job = 0, *has_news = true;
        waitpid(child.si_pid, NULL, 0);
    }
}

/* Take the next signal, or with a `log` some output. Returns the signal's number, or 0. */
static int await(int signals, struct log *log) {
    struct pollfd watched[] = {{signals, POLLIN}, {log ? log->pipe : -1, POLLIN}};
    struct signalfd_siginfo received;
    poll(watched, 2, -1);
    if (watched[1].revents) log_pump(log);
    if (!watched[0].revents || read(signals, &received, sizeof received) != sizeof received) return 0;
    if (received.ssi_signo == SIGTERM) note_sigterm(log);
    return received.ssi_signo;
}

static void wake_keeper(void) { write(wake_fd, "!", 1); }

static _Noreturn void serve(int signals, struct log *log, pid_t *job) {
    log_open(log);
    for (int number = SIGCHLD; !(number == LET_GO && !*job); number = await(signals, log)) {
        bool has_news = false;
        if (number == SIGCHLD && !reap(job, &has_news)) break;
        if (has_news) wake_keeper();
    }
    log_flush(log);
    STORE(unwritten_bytes, log->position->unwritten_bytes);
    STORE(is_finished, 1);
    wake_keeper();
    fdatasync(state_fd);
    _exit(0);
}

/* Fork, and return true in the child. */
static bool fork_or_fail(const struct spec *spec, pid_t *child) {
    pid_t pid = fork();
    if (pid < 0) fail(spec, "fork");
    if (pid) *child = pid;
    return !pid;
}

static void take_role(const char *name) {
    prctl(PR_SET_NAME, name);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

static void close_starters(const struct spec *spec) {
    close(number_or(spec, "control", -1));
    close(number_or(spec, "script", -1));
    int null = open("/dev/null", O_RDWR);
    for (int fd = 0; fd < 3; fd++) dup2(null, fd);
    close(null);
}

int main(int count, char **arguments) {
    if (count < 2) return 2;
    set_signal_mask(UINT64_MAX);
    const struct spec spec = read_spec(atoi(arguments[1]));
    if ((state_fd = clear_of_script(number_or(&spec, "state", -1))) < 0) become_job(&spec, "", note_beginning);

    struct shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) fail(&spec, "memory");
    struct log log = {
        .pipe = number_or(&spec, "pipe", -1),
        .folder = number_or(&spec, "log_folder", -1),
        .file = number_or(&spec, "log_file", -1),
        .name = next_value(&spec, "log_name", NULL),
        .segment_bytes = number_or(&spec, "log_bytes", 0) / (KEPT_SEGMENTS + 1) + 1,
        .position = &shared->position,
    };
    const int private[] = {state_fd, log.pipe, log.folder, log.file};
    for (size_t at = 0; at < sizeof private / sizeof *private; at++) fcntl(private[at], F_SETFD, FD_CLOEXEC);
    wake_fd = number_or(&spec, "hold", -1);
    sigset_t all;
    sigfillset(&all);
    signal(SIGCHLD, SIG_DFL);
    int signals = signalfd(-1, &all, SFD_CLOEXEC);
    if (signals < 0) fail(&spec, "descriptors");

    /* The starter reaps this first process at once, and so is left with no child. */
    pid_t child;
    if (!fork_or_fail(&spec, &child)) return 0;
    take_role("yard-standby");
    standby = getpid();
    if (fork_or_fail(&spec, &child)) {
        take_role("yard-parent");
        char pids[32];
        snprintf(pids, sizeof pids, "%d %d", standby, getpid());
        if (fork_or_fail(&spec, &shared->job)) {
            shared->job = getpid();
            setsid();
            become_job(&spec, pids, note_beginning);
        }
        close_starters(&spec);
        serve(signals, &log, &shared->job);
    }
    close_starters(&spec);
    int status = 0;
    /* Pending signals come lowest first, so a SIGTERM has been noted by the time of SIGCHLD. */
    while (await(signals, NULL) != SIGCHLD || !waitpid(child, &status, WNOHANG)) continue;
    if (WIFEXITED(status)) return 0;
    serve(signals, &log, &shared->job);
}
