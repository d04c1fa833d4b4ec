/* The model of GPUs that both stand-in drivers share between processes, in files under
 * $STANDIN_GPUS. It knows nothing of the limiter.
 *
 * A device's memory is counted in a file named after it. The work of all devices is in one file,
 * `world`, since kernels on several may wait for each other. It runs by the clock: whoever looks
 * brings it up to date. Processes with work take turns of 2 ms on a device, as contexts do on a real
 * card, and a turn can end in the middle of a kernel. A process's streams run side by side. */
#pragma once
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "functions.h"

#ifndef TURN_NS
#define TURN_NS 2000000
#endif
#define MOST_CLIENTS 512
#define QUEUES_PER_CLIENT 4
#define QUEUE_DEPTH 1024
#define CAPACITY_BYTES (80LL << 30)

struct queue {
    int64_t finished, launched;
};

/* One process on one device. */
struct client {
    _Atomic int64_t device, pid, used_bytes;
    int64_t work_ns, spin_ns;
    /* Only for the client that has the same number as its device: whose turn it is there. */
    int64_t current, turn_left_ns;
    struct queue queues[QUEUES_PER_CLIENT];
};

struct world {
    _Atomic int64_t client_count;
    int64_t clock_ns, swept_at_ns, signals[256];
    struct client clients[MOST_CLIENTS];
    struct kernel kernels[MOST_CLIENTS][QUEUES_PER_CLIENT][QUEUE_DEPTH];
};

struct hardware {
    _Atomic int64_t used_bytes, peak_bytes;
    /* One more than the number of its first client, which is the device's number in the world. */
    _Atomic int64_t first_client;
};

struct gpu {
    struct hardware *hardware;
    int client;
    char id[64];
};

static struct world *world;
static int world_fd;

static int64_t clock_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int open_shared(const char *name, size_t bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_GPUS") ?: "/tmp", name);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || ftruncate(fd, bytes)) abort();
    fchmod(fd, 0666);
    return fd;
}

static void *map_shared(int fd, size_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

/* A client lives while the byte with its number is locked. */
static struct flock byte_of(int client) {
    return (struct flock){.l_type = F_RDLCK, .l_start = client, .l_len = 1};
}

static int is_gone(int client) {
    struct flock asked = byte_of(client);
    asked.l_type = F_WRLCK;
    return !fcntl(world_fd, F_OFD_GETLK, &asked) && asked.l_type == F_UNLCK;
}

/* The driver takes back the memory of a process that has gone. */
static void reclaim_memory(struct gpu *gpu) {
    for (int at = 0; at < world->client_count; at++) {
        struct client *client = &world->clients[at];
        if (client->used_bytes && client->device == world->clients[gpu->client].device && is_gone(at))
            gpu->hardware->used_bytes -= atomic_exchange(&client->used_bytes, 0);
    }
}

static void open_gpu(struct gpu *gpu) {
    if (!world) world = map_shared(world_fd = open_shared("world", sizeof *world), sizeof *world);
    int fd = open_shared(gpu->id, sizeof *gpu->hardware);
    gpu->hardware = map_shared(fd, sizeof *gpu->hardware);
    close(fd);
    if ((gpu->client = world->client_count++) >= MOST_CLIENTS) abort();
    struct flock alive = byte_of(gpu->client);
    fcntl(open_shared("world", sizeof *world), F_OFD_SETLK, &alive);
    atomic_compare_exchange_strong(&gpu->hardware->first_client, &(int64_t){0}, gpu->client + 1);
    world->clients[gpu->client].device = gpu->hardware->first_client - 1;
    world->clients[gpu->client].pid = getpid();
    reclaim_memory(gpu);
}

static int take_memory(struct gpu *gpu, int64_t bytes) {
    struct hardware *hardware = gpu->hardware;
    if (hardware->used_bytes + bytes > CAPACITY_BYTES) reclaim_memory(gpu);
    int64_t used = hardware->used_bytes += bytes, peak = hardware->peak_bytes;
    if (bytes > 0 && used > CAPACITY_BYTES) return hardware->used_bytes -= bytes, 0;
    world->clients[gpu->client].used_bytes += bytes;
    while (used > peak && !atomic_compare_exchange_weak(&hardware->peak_bytes, &peak, used)) {
    }
    return 1;
}

/* The kernel at the head of a queue, or NULL. */
static struct kernel *head_of(int client, int queue) {
    struct queue *own = &world->clients[client].queues[queue];
    if (own->finished == own->launched) return NULL;
    return &world->kernels[client][queue][own->finished % QUEUE_DEPTH];
}

static int has_work(int client) {
    for (int queue = 0; queue < QUEUES_PER_CLIENT; queue++)
        if (head_of(client, queue)) return 1;
    return 0;
}

static int is_waiting(const struct kernel *kernel) {
    return world->signals[kernel->signal] < kernel->awaits;
}

/* The client that has the device now, or -1. */
static int take_turns(int device, int count) {
    struct client *turn = &world->clients[device];
    for (int tries = 0; tries <= count; tries++) {
        int client = turn->current;
        if (turn->turn_left_ns && world->clients[client].device == device && has_work(client))
            return client;
        turn->current = (client + 1) % count;
        turn->turn_left_ns = TURN_NS;
    }
    return -1;
}

/* Starts and ends what takes no time. Gives how long the client then runs with nothing changing,
 * or 0 if something has. */
static int64_t next_change_ns(int client) {
    int64_t least_ns = world->clients[world->clients[client].device].turn_left_ns;
    for (int queue = 0; queue < QUEUES_PER_CLIENT; queue++) {
        struct kernel *kernel = head_of(client, queue);
        if (kernel && kernel->adds) {
            world->signals[kernel->signal] += kernel->adds;
            kernel->adds = least_ns = 0;
        }
        if (!kernel || is_waiting(kernel)) continue;
        if (kernel->work_ns < least_ns) least_ns = kernel->work_ns;
        if (!kernel->work_ns) world->clients[client].queues[queue].finished++;
    }
    return least_ns;
}

static void run_client(int client, int64_t step_ns) {
    struct client *own = &world->clients[client];
    int works = 0;
    for (int queue = 0; queue < QUEUES_PER_CLIENT; queue++) {
        struct kernel *kernel = head_of(client, queue);
        if (kernel && !is_waiting(kernel)) kernel->work_ns -= step_ns, works = 1;
    }
    *(works ? &own->work_ns : &own->spin_ns) += step_ns;
    world->clients[own->device].turn_left_ns -= step_ns;
}

/* The driver ends the work of a process that has gone. */
static void sweep(int count) {
    for (int client = 0; client < count; client++) {
        if (!has_work(client) || !is_gone(client)) continue;
        struct queue *queues = world->clients[client].queues;
        for (int at = 0; at < QUEUES_PER_CLIENT; at++) queues[at].finished = queues[at].launched;
    }
    world->swept_at_ns = world->clock_ns;
}

static void run_until(int64_t now_ns) {
    int count = world->client_count, running[MOST_CLIENTS];
    if (now_ns - world->swept_at_ns > 50000000) sweep(count);
    for (;;) {
        int64_t step_ns = now_ns - world->clock_ns, change_ns = INT64_MAX;
        int running_count = 0;
        for (int device = 0; device < count; device++) {
            int client = world->clients[device].device == device ? take_turns(device, count) : -1;
            if (client < 0) continue;
            running[running_count++] = client;
            int64_t own_ns = next_change_ns(client);
            if (own_ns < change_ns) change_ns = own_ns;
        }
        if (!running_count || (change_ns && step_ns <= 0)) break;
        if (change_ns < step_ns) step_ns = change_ns;
        if (step_ns <= 0) continue;
        for (int at = 0; at < running_count; at++) run_client(running[at], step_ns);
        world->clock_ns += step_ns;
    }
    world->clock_ns = now_ns;
}

/* The world is up to date between these. The caller keeps its own process's other threads out. */
static void enter_world(void) {
    flock(world_fd, LOCK_EX);
    run_until(clock_now_ns());
}
static void leave_world(void) { flock(world_fd, LOCK_UN); }
