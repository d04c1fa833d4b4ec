#include "system.h"

#include <errno.h>
#include <limits.h>
#include <link.h>
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void wait_for_lock(lock *held) {
    for (unsigned tries = 0; atomic_load(held) || atomic_exchange(held, true); tries++) {
        if (tries > 200) sleep_ns(50 * MICROSECOND);
        else if (tries > 100) sched_yield();
    }
}

static i64 read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}
i64 now_ns(void) { return read_clock(CLOCK_MONOTONIC); }
i64 wall_clock_ns(void) { return read_clock(CLOCK_REALTIME); }
i64 coarse_now_ns(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

void sleep_ns(i64 duration_ns) {
    nanosleep(&(struct timespec){duration_ns / SECOND, duration_ns % SECOND}, NULL);
}

void await_count(atomic_uint *counter, unsigned seen, i64 most_ns) {
    struct timespec most = {most_ns / SECOND, most_ns % SECOND};
    syscall(SYS_futex, counter, FUTEX_WAIT_PRIVATE, seen, &most);
}

void count_and_wake(atomic_uint *counter) {
    ++*counter;
    syscall(SYS_futex, counter, FUTEX_WAKE_PRIVATE, INT_MAX, NULL);
}

void *take_pages(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}
void drop_pages(void *pages, size_t bytes) {
    if (pages) munmap(pages, bytes);
}

static size_t append(char text[PATH_BYTES], size_t length, const char *part) {
    size_t added = strnlen(part, PATH_BYTES - 1 - length);
    memcpy(text + length, part, added);
    text[length + added] = 0;
    return length + added;
}

static const char *_Atomic own_path;

static int note_if_own(struct dl_phdr_info *object, size_t size, void *unused) {
    for (int at = 0; at < object->dlpi_phnum; at++) {
        const Elf64_Phdr *segment = &object->dlpi_phdr[at];
        Elf64_Addr offset = (Elf64_Addr)&own_path - (object->dlpi_addr + segment->p_vaddr);
        if (segment->p_type == PT_LOAD && offset < segment->p_memsz) own_path = object->dlpi_name;
    }
    return own_path != NULL;
}

/* Done at load, since it takes the loader's lock, which must never be wanted under one of ours.
 * dladdr would crash in an audit library's constructor on glibc 2.31. */
static __attribute__((constructor)) void find_own_path(void) {
    if (!dl_iterate_phdr(note_if_own, NULL)) own_path = "";
}

/* No variable names the limits, so none can name others. */
char *share_path(char path[PATH_BYTES], const char *first, const char *second) {
    if (!own_path) find_own_path(); /* Another library's constructor has come first. */
    size_t length = append(path, 0, own_path);
    for (int slashes = 0; length && slashes < 2;) slashes += path[--length] == '/';
    length = append(path, append(path, length, "/"), first);
    append(path, append(path, length, "/"), second);
    return path;
}

bool is_passing_error(void) {
    return errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == EINTR;
}

bool read_number(const char **text, i64 *number) {
    bool is_negative = **text == '-';
    const char *start = *text + is_negative, *at = start;
    for (*number = 0; *at >= '0' && *at <= '9'; at++) {
        if (at - start == 18) return false;
        *number = *number * 10 + (is_negative ? '0' - *at : *at - '0');
    }
    *text = at;
    return at > start;
}

const char *write_number(char text[NUMBER_BYTES], u64 number) {
    char *at = text + NUMBER_BYTES - 1;
    *at = 0;
    do *--at = '0' + number % 10;
    while (number /= 10);
    return at;
}

void say(const char *const *parts) {
    char line[PATH_BYTES];
    size_t length = append(line, 0, "gpuyard: ");
    while (*parts) length = append(line, length, *parts++);
    line[length] = '\n';
    ssize_t unused = write(STDERR_FILENO, line, length + 1);
    (void)unused;
}
