/* Mounted into containers, so that checks and shared namespaces need nothing of the image.
 *
 *   helper hold                          own the workload's namespaces until SIGTERM
 *   helper limit MILLISECONDS COMMAND... run a command that SIGALRM ends
 *   helper connect MILLISECONDS HEX...   open the first of these sockaddrs that answers
 *   helper relay MILLISECONDS HEX...     the same, then join it to stdin and stdout
 *   helper register-driver ...           list a driver in the loader's cache: see loader_cache.h
 *
 * It uses no libc: it must run in any image, and building one would slow every install.
 */

#include "bare.h"
#include "loader_cache.h"

enum { SIGINT = 2, SIGTERM = 15, SIGCHLD = 17, WNOHANG = 1, SOCK_STREAM = 1, POLLIN = 1 };

static char buffer[16384];

/* Where the PID namespace is shared it is process 1, and reaps the orphans. */
static int hold(void) {
    unsigned long set = 1 << (SIGINT - 1) | 1 << (SIGTERM - 1) | 1 << (SIGCHLD - 1);
    call(SIGPROCMASK, 0, (long)&set, 0, sizeof set);
    for (;;) {
        long number = call(SIGTIMEDWAIT, (long)&set, 0, 0, sizeof set);
        if (number == SIGINT || number == SIGTERM) return 0;
        while (call(WAIT4, -1, 0, WNOHANG, 0) > 0) {}
    }
}

/* The timer survives exec. No engine can end a command that it started in a container. */
static void end_after(const char *digits) {
    long ms = 0;
    while (*digits) ms = ms * 10 + *digits++ - '0';
    long timer[4] = {0, 0, ms / 1000, ms % 1000 * 1000};
    call(SETITIMER, 0, (long)timer, 0, 0);
}

static int run(char **command, char **environment) {
    const char *folders = "/usr/bin:/bin";
    for (char **entry = environment; *entry; entry++)
        if (starts_with(*entry, "PATH=")) folders = *entry + 5;
    for (const char *at = command[0]; *at; at++)
        if (*at == '/') folders = "";
    if (length(folders) + length(command[0]) + 2 > (long)sizeof buffer)
        return fail("PATH is too long", 126);
    do {
        char *end = buffer;
        while (*folders && *folders != ':') *end++ = *folders++;
        if (end > buffer) *end++ = '/';
        for (const char *at = command[0]; (*end++ = *at++);) {}
        call(EXECVE, (long)buffer, (long)command, (long)environment, 0);
    } while (*folders++);
    return fail("command not found", 127);
}

static int nibble(char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; }

static long open_first(char **addresses) {
    for (; *addresses; addresses++) {
        long size = 0;
        for (const char *at = *addresses; at[0] && at[1] && size < 128; at += 2)
            buffer[size++] = (char)(nibble(at[0]) << 4 | nibble(at[1]));
        long fd = call(SOCKET, buffer[0], SOCK_STREAM, 0, 0);
        if (fd >= 0 && call(CONNECT, fd, (long)buffer, size, 0) == 0) return fd;
    }
    return -1;
}

static int copy_once(long from, long to) {
    long size = call(READ, from, (long)buffer, sizeof buffer, 0);
    for (long done = 0, wrote; done < size; done += wrote)
        if ((wrote = call(WRITE, to, (long)buffer + done, size - done, 0)) <= 0) return 0;
    return size > 0;
}

static int relay(long fd) {
    struct { int fd; short wanted, ready; } ends[2] = {{0, POLLIN, 0}, {(int)fd, POLLIN, 0}};
    while (call(PPOLL, (long)ends, 2, 0, 0) > 0)
        if ((ends[0].ready && !copy_once(0, fd)) || (ends[1].ready && !copy_once(fd, 1))) break;
    return 0;
}

static int dispatch(long count, char **words) {
    if (count == 2 && starts_with(words[1], "hold")) return hold();
    if (count > 5 && starts_with(words[1], "register-driver")) return register_driver(words + 2);
    if (count < 4) return fail("this is gpuyard's helper, and is not for use by hand\n", 2);
    end_after(words[2]);
    if (starts_with(words[1], "limit")) return run(words + 3, words + count + 1);
    long fd = open_first(words + 3);
    if (fd < 0) return fail("no connection", 1);
    return starts_with(words[1], "relay") ? relay(fd) : 0;
}

__attribute__((used)) void begin(long *stack) {
    call(EXIT, dispatch(stack[0], (char **)(stack + 1)), 0, 0, 0);
}
