#include "limits.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define LIMITS_VERSION 2
#define MOST_UNITS 16384
const char UNREADABLE_FOR_NOW[] = "cannot be opened for lack of descriptors or memory";
static const char DAMAGED[] = "is damaged";

static bool skip(const char **at, const char *expected) {
    size_t length = strlen(expected);
    if (strncmp(*at, expected, length)) return false;
    *at += length;
    return true;
}

static bool word(const char **at, const char *before, char *out, size_t size) {
    if (!skip(at, before)) return false;
    size_t length = strcspn(*at, " /\n");
    if (!length || length >= size) return false;
    memcpy(out, *at, length);
    out[length] = 0;
    *at += length;
    return true;
}

static bool number(const char **at, const char *before, i64 *out) {
    return skip(at, before) && read_number(at, out);
}

static i64 adler32(const char *start, const char *end) {
    uint32_t low = 1, high = 0;
    while (start < end) {
        low = (low + (unsigned char)*start++) % 65521;
        high = (high + low) % 65521;
    }
    return high << 16 | low;
}

static const char *parse(const char *vendor, struct limits *limits) {
    const char *at = limits->text;
    i64 version, checksum;
    if (!number(&at, "gpuyard-limits ", &version)) return DAMAGED;
    if (version > LIMITS_VERSION) return "was written by a newer gpuyard";
    if (version < 1 || !word(&at, "\nholder ", limits->holder, NAME_BYTES) ||
        !number(&at, " priority=", &limits->priority) ||
        !number(&at, " strict=", &limits->is_strict) ||
        !number(&at, " context=", &limits->context_bytes))
        return DAMAGED;
    char named[NAME_BYTES];
    for (limits->count = 0; word(&at, "\ndevice ", named, NAME_BYTES);) {
        struct limit each = {0};
        if (!word(&at, " ", each.name, NAME_BYTES) || !word(&at, " key=", each.key, KEY_BYTES) ||
            !number(&at, " memory=", &each.memory_bytes) || each.memory_bytes < 0 ||
            !number(&at, " compute=", &each.compute_percent) || (u64)each.compute_percent > 100)
            return DAMAGED;
        if (number(&at, " units=", &each.masked_units) &&
            (!number(&at, "/", &each.units) || (u64)each.masked_units > (u64)each.units ||
             (u64)each.units > MOST_UNITS))
            return DAMAGED;
        if (strcmp(named, vendor)) continue;
        if (limits->count == MOST_DEVICES) return "has too many devices";
        limits->devices[limits->count++] = each;
    }
    i64 expected = adler32(limits->text, at);
    bool is_whole = number(&at, "\nend ", &checksum) && checksum == expected && !strcmp(at, "\n");
    return is_whole ? NULL : DAMAGED;
}

const char *read_limits(const char *path, const char *vendor, struct limits *limits) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && is_passing_error()) return UNREADABLE_FOR_NOW;
    if (fd < 0) return errno == ENOENT ? "is missing" : "cannot be read";
    ssize_t length = read(fd, limits->text, sizeof limits->text - 1);
    close(fd);
    if (length < 0) return "cannot be read";
    limits->text[length] = 0;
    return parse(vendor, limits);
}
