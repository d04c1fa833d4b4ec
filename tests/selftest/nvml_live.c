/* Makes the stand-in NVML show what the stand-in CUDA driver's processes use now.
 *
 * That NVML is compiled with this in place of fopen, and takes the first line that has a key. So the
 * live figures go before the lines of its file. With STANDIN_HIDES_PIDS it lists no process, as in
 * a container. */
#undef fopen
#include <inttypes.h>
#include <string.h>

#include "../support/gpu/device.h"

#define RESERVED_BYTES (479LL << 20)

/* Detection names a process if its sysroot shows it with a card's node open. */
static void show_process(int pid) {
    char path[4096], real[64];
    char *end = path + snprintf(path, sizeof path - 64, "%s/proc", getenv("GPUYARD_SYSROOT"));
    mkdir(path, 0755);
    end += sprintf(end, "/%d", pid), mkdir(path, 0755);
    strcpy(end, "/fd"), mkdir(path, 0755);
    strcpy(end, "/fd/3"), symlink("/dev/nvidia0", path);
    for (const char **name = (const char *[]){"/stat", "/status", NULL}; *name; name++)
        sprintf(real, "/proc/%d%s", pid, *name), strcpy(end, *name), symlink(real, path);
}

static void write_card(FILE *out, int index, const char *id) {
    int fd = open_shared(id, sizeof(struct hardware)), count = 0;
    struct hardware *hardware = map_shared(fd, sizeof *hardware);
    char listed[4096] = "";
    int64_t used_bytes = 0;
    for (int at = 0; at < world->client_count; at++) {
        struct client *client = &world->clients[at];
        if (client->device + 1 != hardware->first_client || is_gone(at)) continue;
        used_bytes += client->used_bytes;
        if (!client->used_bytes || getenv("STANDIN_HIDES_PIDS")) continue;
        show_process(client->pid);
        sprintf(strchr(listed, 0), " %d %" PRId64, (int)client->pid, (int64_t)client->used_bytes);
        count++;
    }
    fprintf(out, "%d.memory %lld %lld %" PRId64 "\n", index, CAPACITY_BYTES + RESERVED_BYTES,
            RESERVED_BYTES, used_bytes);
    fprintf(out, "%d.compute %d%s\n", index, count, listed);
    munmap(hardware, sizeof *hardware);
    close(fd);
}

FILE *live_fopen(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file || strcmp(path, getenv("NVML_STANDIN"))) return file;
    if (!world) world = map_shared(world_fd = open_shared("world", sizeof *world), sizeof *world);
    FILE *out = tmpfile();
    char line[4096], id[64];
    for (int index; fgets(line, sizeof line, file);)
        if (sscanf(line, "%d.uuid %63s", &index, id) == 2) write_card(out, index, id);
    for (rewind(file); fgets(line, sizeof line, file);) fputs(line, out);
    fclose(file);
    rewind(out);
    return out;
}
