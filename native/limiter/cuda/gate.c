#include "gate.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* FNV-1a, and never 0. */
u64 hash_name(const char *name) {
    u64 hash = UINT64_C(0xcbf29ce484222325);
    while (*name) hash = (hash ^ (unsigned char)*name++) * UINT64_C(0x100000001b3);
    return hash ?: 1;
}

/* A name's place in a list, to which it is added if need be. In a full list that is the last. */
static int place_in(_Atomic u64 *list, int capacity, const char *name) {
    u64 hash = hash_name(name);
    for (int at = 0; at < capacity; at++) {
        u64 found = 0;
        if (atomic_compare_exchange_strong(&list[at], &found, hash) || found == hash) return at;
    }
    return capacity - 1;
}

struct gate *join_gate(void) {
    char path[PATH_BYTES];
    struct gate *gate = MAP_FAILED;
    int fd = open(share_path(path, ".", "gate"), O_RDWR | O_CLOEXEC);
    if (fd < 0) return NULL;
    if (lseek(fd, 0, SEEK_END) == GATE_BYTES)
        gate = mmap(NULL, GATE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (gate == MAP_FAILED) return NULL;
    place_in(gate->members, MOST_MEMBERS, this_process()->holder);
    return gate;
}

struct gate_part *part_of(struct gate *gate, const struct device *device) {
    return &gate->parts[place_in(gate->devices, MOST_DEVICES, device->name)];
}

bool is_member(const struct gate *gate, u64 holder) {
    for (int at = 0; at < MOST_MEMBERS && gate->members[at]; at++)
        if (gate->members[at] == holder) return true;
    return false;
}
