#include "log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define MIB (1ULL << 20)
/* Set aside ahead of a job that has begun to print, so that it can finish on a disk that fills. */
#define RESERVE_BYTES (MIB / 4)
/* The ledger is on the same disk, so logs leave it a twentieth of its size, within these. */
#define LEAST_SPARED_BYTES (2 * KEPT_SEGMENTS * RESERVE_BYTES)
#define MOST_SPARED_BYTES (1024 * MIB)

static char buffer[1 << 16];

static void name_segment(const struct log *log, uint64_t start, char name[static 256]) {
    snprintf(name, 256, start ? "%s.%llu" : "%s", log->name, (unsigned long long)start);
}

void log_open(struct log *log) {
    char name[256];
    if (!log->name) return;
    name_segment(log, log->position->starts[0], name);
    log->file = openat(log->folder, name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    log->reserved_until = 0;
}

static off_t size_of(const struct log *log) {
    off_t size = lseek(log->file, 0, SEEK_END);
    return size < 0 ? 0 : size;
}

static void return_reserve(struct log *log) {
    if (log->reserved_until) ftruncate(log->file, size_of(log));
    log->reserved_until = 0;
}

/* Begin the next segment, `skipped_bytes` after the end of this one, and drop the oldest. */
static void rotate(struct log *log, uint64_t skipped_bytes) {
    uint64_t *starts = log->position->starts, next = starts[0] + size_of(log) + skipped_bytes;
    char name[256];
    return_reserve(log);
    close(log->file);
    if (starts[KEPT_SEGMENTS - 1]) {
        name_segment(log, starts[KEPT_SEGMENTS - 1], name);
        unlinkat(log->folder, name, 0);
    }
    memmove(starts + 1, starts, (KEPT_SEGMENTS - 1) * sizeof *starts);
    starts[0] = next;
    log_open(log);
}

static bool is_disk_low(const struct log *log) {
    struct statvfs disk;
    if (fstatvfs(log->folder, &disk) || !disk.f_blocks) return false;
    uint64_t spared_bytes = disk.f_blocks * disk.f_frsize / 20;
    if (spared_bytes < LEAST_SPARED_BYTES) spared_bytes = LEAST_SPARED_BYTES;
    return disk.f_bavail * disk.f_frsize < (spared_bytes < MOST_SPARED_BYTES ? spared_bytes : MOST_SPARED_BYTES);
}

/* How many more bytes the newest segment takes, after beginning a new one if that is due. */
static uint64_t make_room(struct log *log) {
    uint64_t size = size_of(log);
    bool is_reserve_low = size + RESERVE_BYTES / 2 > log->reserved_until;
    /* On a low disk segments stay small, so the log shrinks as the large ones are dropped. */
    if (size >= log->segment_bytes || (is_reserve_low && size >= RESERVE_BYTES && is_disk_low(log))) {
        rotate(log, 0);
        size = 0, is_reserve_low = true;
    }
    if (is_reserve_low) {
        fallocate(log->file, FALLOC_FL_KEEP_SIZE, size, RESERVE_BYTES);
        log->reserved_until = size + RESERVE_BYTES;
    }
    uint64_t end = log->segment_bytes < log->reserved_until ? log->segment_bytes : log->reserved_until;
    return end - size;
}

/* Others may write to the user's file too, so it is in append mode, which takes no splice. The bytes
 * leave the pipe only once they are written: a kill in between repeats them, and loses none. */
static int64_t append(struct log *log) {
    static int copy[2] = {-1, -1};
    if (copy[0] < 0) pipe2(copy, O_NONBLOCK);
    ssize_t copied = tee(log->pipe, copy[1], sizeof buffer, SPLICE_F_NONBLOCK);
    ssize_t moved = read(copied > 0 ? copy[0] : log->pipe, buffer, sizeof buffer);
    if (moved <= 0) return 0;
    ssize_t written = write(log->file, buffer, moved);
    log->position->unwritten_bytes += moved - (written < 0 ? 0 : written);
    if (copied > 0) read(log->pipe, buffer, moved);
    return moved;
}

int64_t log_pump(struct log *log) {
    if (!log->name) return append(log);
    uint64_t most_bytes = make_room(log);
    lseek(log->file, 0, SEEK_END);
    /* A splice leaves each byte in the pipe or in the file, whenever this process is killed. */
    ssize_t moved = splice(log->pipe, NULL, log->file, NULL, most_bytes, SPLICE_F_NONBLOCK);
    if (moved >= 0 || errno == EAGAIN) return moved < 0 ? 0 : moved;
    /* The file takes no splice, or the disk is full. The job must not wait for either. */
    moved = read(log->pipe, buffer, most_bytes < sizeof buffer ? most_bytes : sizeof buffer);
    if (moved <= 0) return 0;
    ssize_t written = write(log->file, buffer, moved);
    if (written < moved) rotate(log, moved - (written < 0 ? 0 : written));
    return moved;
}

void log_flush(struct log *log) {
    int waiting_bytes = 0;
    ioctl(log->pipe, FIONREAD, &waiting_bytes);
    for (int64_t moved = 1; waiting_bytes > 0 && moved; waiting_bytes -= moved) moved = log_pump(log);
    return_reserve(log);
}
