/* A job's output, from its pipe into a log of bounded size.
 *
 * The log is a row of files. The first is NAME, and stays. Each later one is NAME.OFFSET, where
 * OFFSET is how many bytes the job had written before it, and only the newest few stay. So a reader
 * learns from the names and sizes alone what was dropped.
 */
#pragma once
#include <stdint.h>

#define KEPT_SEGMENTS 3

/* In memory that the standby shares, so that it can go on where the parent was killed. */
struct log_position {
    /* Of the newest segments, the newest first. 0 is the first file, or none. */
    uint64_t starts[KEPT_SEGMENTS];
    /* What a file of the user's did not take, as on a full disk. */
    uint64_t unwritten_bytes;
};

struct log {
    int pipe, folder, file;
    /* NULL for a file of the user's, which is neither bounded nor cut into segments. */
    const char *name;
    uint64_t segment_bytes, reserved_until;
    struct log_position *position;
};

/* Go on with the newest segment. */
void log_open(struct log *log);
/* Move some of what waits in the pipe, and return how many bytes left the pipe. Never blocks. */
int64_t log_pump(struct log *log);
/* Move all that waits now, and give back the disk space that was set aside. */
void log_flush(struct log *log);
