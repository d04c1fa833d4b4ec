/* Lists a mounted driver in a container's /etc/ld.so.cache, ahead of the image's own entries.
 *
 *   helper register-driver here|hook FOLDER COMPAT_FOLDER VERSION NAME...
 *
 * Each NAME is a library in FOLDER. If the image's COMPAT_FOLDER has a newer libcuda that works
 * with a kernel driver of that VERSION, that folder's libraries come before them.
 *
 * `here` works on the current root. `hook` is an OCI createContainer hook, which root runs on the
 * host. That is why the cache is edited and no ldconfig is run: nothing of the image is executed.
 * A failure leaves the image's cache as it was and still exits with 0, since a hook that fails
 * stops the container, and the loader finds the driver in its default folders anyway.
 */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;

enum { AT_FDCWD = -100, AT_REMOVEDIR = 0x200, O_WRONLY = 1, O_CREAT = 0100, O_EXCL = 0200,
       O_NOCTTY = 0400, O_NONBLOCK = 04000, CAP_DAC_OVERRIDE = 1, PT_NOTE = 4 };
enum { MOST_FILE_BYTES = 8 << 20, MOST_PATH_BYTES = 4096, MOST_ADDED = 512 };

/* glibc's format since 2.2. Until 2.32, ldconfig wrote a table in the older format before it. */
#define CACHE_MAGIC "glibc-ld.so.cache1.1"
#define OLD_CACHE_MAGIC "ld.so-1.7.0"
#define CACHE_PATH "/etc/ld.so.cache"
#define DRAFT_PATH "/.gpuyard-draft"
#if defined(__x86_64__)
enum { NATIVE_LIBRARY = 0x0303 };
#else
enum { NATIVE_LIBRARY = 0x0a03 };
#endif
enum { LITTLE_ENDIAN = 2 };

/* Every offset in a cache counts from the start of this header. */
struct cache_header {
    char magic[20];
    u32 entry_count, strings_bytes, flags, extension_offset, unused[3];
};
struct cache_entry { u32 flags, name_offset, path_offset, os_version, hwcap[2]; };
struct cache_section { u32 tag, flags, offset, bytes; };
struct cache_extension { u32 magic, section_count; struct cache_section sections[]; };
enum { HWCAPS_SECTION = 1 };

static _Alignas(8) char input[MOST_FILE_BYTES + 1];
static _Alignas(8) char output[MOST_FILE_BYTES + MOST_ADDED * (MOST_PATH_BYTES + 32)];
static _Alignas(8) char listing[16384];

/* The libraries to add, in the cache's order. */
static struct library { const char *folder, *name; } added[MOST_ADDED];
static u32 added_count;

static int is_digit(char letter) { return letter >= '0' && letter <= '9'; }

static int equal(const char *first, const char *second) {
    return starts_with(first, second) && !first[length(second)];
}

static char *append(char *end, const char *text) {
    while ((*end = *text++)) end++;
    return end;
}

static const char *find(const char *text, const char *wanted) {
    for (; *text; text++)
        if (starts_with(text, wanted)) return text + length(wanted);
    return 0;
}

static u64 take_number(const char **text) {
    u64 number = 0;
    while (is_digit(**text)) number = number * 10 + *(*text)++ - '0';
    return number;
}

/* The order that the loader's binary search expects: runs of digits compare as numbers. */
static int compare_names(const char *first, const char *second) {
    while (*first && *second) {
        if (is_digit(*first) != is_digit(*second)) return is_digit(*first) ? 1 : -1;
        if (is_digit(*first)) {
            u64 left = take_number(&first), right = take_number(&second);
            if (left != right) return left > right ? 1 : -1;
        } else if (*first != *second) {
            break;
        } else {
            first++, second++;
        }
    }
    return *first - *second;
}

/* The image could have put a pipe or a terminal there. */
static long open_to_read(const char *path) {
    return call(OPENAT, AT_FDCWD, (long)path, O_NONBLOCK | O_NOCTTY, 0);
}

/* Read to the end into `input`, with a NUL after it. Return the size, or -1. */
static long read_input(long fd) {
    long size = 0, got;
    while ((got = call(READ, fd, (long)input + size, MOST_FILE_BYTES - size, 0)) > 0) size += got;
    input[size] = 0;
    return got < 0 || size == MOST_FILE_BYTES ? -1 : size;
}

/* Write through a draft in the root folder. A rename cannot cross mounts, so no link in the image
 * and no volume over /etc can lead the write out of the container's own layer. */
static int write_file(const char *path, const char *data, long size) {
    long fd = call(OPENAT, AT_FDCWD, (long)DRAFT_PATH, O_WRONLY | O_CREAT | O_EXCL, 0644);
    if (fd < 0) return 0;
    if (call(WRITE, fd, (long)data, size, 0) == size &&
        !call(RENAMEAT, AT_FDCWD, (long)DRAFT_PATH, AT_FDCWD, (long)path))
        return 1;
    call(UNLINKAT, AT_FDCWD, (long)DRAFT_PATH, 0, 0);
    return 0;
}

static void ensure_folder(const char *path) {
    if (open_to_read(path) >= 0 || call(MKDIRAT, AT_FDCWD, (long)DRAFT_PATH, 0755, 0)) return;
    if (call(RENAMEAT, AT_FDCWD, (long)DRAFT_PATH, AT_FDCWD, (long)path))
        call(UNLINKAT, AT_FDCWD, (long)DRAFT_PATH, AT_REMOVEDIR, 0);
}

/* Return the value of a key of the JSON object that starts at `at`, not of one nested in it. */
static char *json_member(char *at, const char *key) {
    for (long depth = 0; at && *at; at++) {
        if (*at == '{' || *at == '[') depth++;
        if ((*at == '}' || *at == ']') && !--depth) break;
        if (*at != '"') continue;
        char *start = ++at;
        while (*at && *at != '"') at += at[0] == '\\' && at[1] ? 2 : 1;
        if (!*at) break;
        char *next = at + 1;
        while (*next == ' ') next++;
        if (depth == 1 && *next == ':' && at - start == length(key) && starts_with(start, key))
            return next + 1;
    }
    return 0;
}

/* Change to the folder that a JSON string names. */
static int enter_json_path(char *at) {
    while (at && *at == ' ') at++;
    if (!at || *at != '"') return 0;
    char *path = ++at, *end = path;
    for (; *at && *at != '"'; at++) *end++ = at[0] == '\\' && at[1] ? *++at : *at;
    *end = 0;
    return !call(CHDIR, (long)path, 0, 0, 0);
}

/* The runtime gives the container's state on stdin. Without its other capabilities, the hook
 * cannot follow a link through /proc back to the host's files. */
static int enter_container(void) {
    static const u32 version_3[2] = {0x20080522, 0};
    static const u32 only_files[6] = {1 << CAP_DAC_OVERRIDE, 1 << CAP_DAC_OVERRIDE};
    return read_input(0) > 0 && enter_json_path(json_member(input, "bundle")) &&
           read_input(open_to_read("config.json")) > 0 &&
           enter_json_path(json_member(json_member(input, "root"), "path")) &&
           !call(CHROOT, (long)".", 0, 0, 0) &&
           !call(CAPSET, (long)version_3, (long)only_files, 0, 0);
}

/* The cache is in descending order. Of equal names, the one added first stays first. */
static void add_library(const char *folder, const char *name) {
    if (added_count == MOST_ADDED || length(folder) + length(name) + 2 > MOST_PATH_BYTES) return;
    u32 at = added_count++;
    for (; at && compare_names(added[at - 1].name, name) < 0; at--) added[at] = added[at - 1];
    added[at] = (struct library){folder, name};
}

/* Return the list of driver branches in a libcuda's note, such as `535,570]`, or 0. */
static const char *supported_branches(long fd) {
    struct { u8 before[32]; u64 table_offset; u8 between[16]; u16 segment_count; } header;
    struct { u32 type, flags; u64 offset, addresses[2], bytes, rest[2]; } segment;
    if (call(PREAD, fd, (long)&header, sizeof header, 0) != sizeof header) return 0;
    for (u16 at = 0; at < header.segment_count; at++) {
        long offset = header.table_offset + at * sizeof segment;
        if (call(PREAD, fd, (long)&segment, sizeof segment, offset) != sizeof segment) break;
        if (segment.type != PT_NOTE || segment.bytes > 4096) continue;
        long size = call(PREAD, fd, (long)input, segment.bytes, segment.offset);
        if (size < 0) break;
        for (long index = 0; index < size; index++) input[index] = input[index] ?: ' ';
        input[size] = 0;
        const char *branches = find(input, "\"driver\":[");
        if (branches) return branches;
    }
    return 0;
}

/* Older libraries have no such note, and one of any later branch is then taken. */
static int is_usable_upgrade(long fd, const char *version, const char *host_version) {
    if (fd < 0 || compare_names(version, host_version) <= 0) return 0;
    u64 host_branch = take_number(&host_version);
    const char *branches = supported_branches(fd);
    if (!branches) return take_number(&version) > host_branch;
    for (; is_digit(*branches); branches += *branches == ',')
        if (take_number(&branches) == host_branch) return 1;
    return 0;
}

static int add_forward_compatible(const char *folder, const char *host_version) {
    struct folder_entry { u64 inode, offset; u16 bytes; u8 type; char name[]; } *entry;
    long fd = open_to_read(folder), size = call(GETDENTS, fd, (long)listing, sizeof listing, 0);
    int is_usable = 0;
    for (long at = 0; at < size; at += entry->bytes) {
        entry = (void *)(listing + at);
        const char *version = entry->name + length("libcuda.so.");
        if (starts_with(entry->name, "libcuda.so.") && find(version, ".")) {
            long library = call(OPENAT, fd, (long)entry->name, O_NONBLOCK | O_NOCTTY, 0);
            is_usable |= is_usable_upgrade(library, version, host_version);
        }
    }
    for (long at = 0; is_usable && at < size; at += entry->bytes) {
        entry = (void *)(listing + at);
        if (starts_with(entry->name, "lib") && find(entry->name, ".so"))
            add_library(folder, entry->name);
    }
    return is_usable;
}

/* Return the image's cache and its size, an empty one if it has none, or 0 if it is not valid. */
static struct cache_header *read_cache(u64 *bytes) {
    static struct cache_header empty;
    long fd = open_to_read(CACHE_PATH), size = fd < 0 ? 0 : read_input(fd), start = 0;
    *bytes = sizeof empty;
    if (!size) return &empty;
    if (starts_with(input, OLD_CACHE_MAGIC)) start = (16 + 12L * ((u32 *)input)[3] + 7) & ~7L;
    if (size - start < (long)sizeof empty || !starts_with(input + start, CACHE_MAGIC)) return 0;
    struct cache_header *header = (void *)(input + start);
    struct cache_entry *entries = (void *)(header + 1);
    *bytes = size - start;
    if (sizeof empty + header->entry_count * sizeof *entries > *bytes) return 0;
    for (u32 at = 0; at < header->entry_count; at++)
        if (entries[at].name_offset >= *bytes || entries[at].path_offset >= *bytes) return 0;
    if (start) header->extension_offset = 0; /* It would count from the older table. */
    return header;
}

/* The extension names the glibc-hwcaps folders. Return its new offset, or 0 if it is not valid. */
static u32 shift_extension(u64 offset, u32 shift, u64 bytes) {
    struct cache_extension *extension = (void *)(output + offset + shift);
    if (!offset || offset % 4 || offset + sizeof *extension > bytes ||
        offset + sizeof *extension + extension->section_count * sizeof(struct cache_section) > bytes)
        return 0;
    for (u32 at = 0, count = extension->section_count; at < count; at++) {
        struct cache_section *section = &extension->sections[at];
        if (section->offset % 4 && section->tag == HWCAPS_SECTION) return 0;
        if ((u64)section->offset + section->bytes > bytes) return 0;
        u32 *names = (void *)(output + (section->offset += shift));
        u32 name_count = section->tag == HWCAPS_SECTION ? section->bytes / 4 : 0;
        while (name_count--) *names++ += shift;
    }
    return offset + shift;
}

static int is_added(const char *path) {
    for (u32 at = 0; at < added_count; at++) {
        long size = length(added[at].folder);
        if (starts_with(path, added[at].folder) && path[size] == '/' &&
            equal(path + size + 1, added[at].name))
            return 1;
    }
    return 0;
}

/* The table grows, all that followed it moves back by as much, and the new strings come last. */
static int write_cache(void) {
    u64 old_bytes;
    struct cache_header *old = read_cache(&old_bytes), *new = (void *)output;
    if (!old) return 0;
    const char *old_base = (char *)old;
    struct cache_entry *from = (void *)(old + 1), *from_end = from + old->entry_count;
    struct cache_entry *to = (void *)(new + 1);
    u32 shift = added_count * sizeof *to;
    u64 table_end = (char *)from_end - old_base;
    for (u64 at = table_end; at < old_bytes; at++) output[at + shift] = old_base[at];
    u32 extension_offset = shift_extension(old->extension_offset, shift, old_bytes);
    char *end = output + old_bytes + shift + 1;
    for (struct library *next = added; next < added + added_count || from < from_end;) {
        if (next < added + added_count &&
            (from == from_end || compare_names(next->name, old_base + from->name_offset) >= 0)) {
            char *path = end, *name = append(append(path, next->folder), "/");
            end = append(name, next++->name) + 1;
            *to++ = (struct cache_entry){NATIVE_LIBRARY, name - output, path - output, 0, {0, 0}};
        } else if (is_added(old_base + from->path_offset)) {
            from++;
        } else {
            *to = *from++;
            to->name_offset += shift;
            to++->path_offset += shift;
        }
    }
    append(new->magic, CACHE_MAGIC);
    new->entry_count = to - (struct cache_entry *)(new + 1);
    new->strings_bytes = end - (char *)to;
    new->flags = LITTLE_ENDIAN;
    new->extension_offset = extension_offset;
    return write_file(CACHE_PATH, output, end - output);
}

static int register_driver(char **words) {
    const char *folder = words[1], *compat_folder = words[2], *version = words[3];
    if (!equal(words[0], "here") && !enter_container())
        return fail("cannot enter the container's root\n", 0);
    call(UMASK, 022, 0, 0, 0);
    ensure_folder("/etc");
    if (length(compat_folder) < MOST_PATH_BYTES && add_forward_compatible(compat_folder, version)) {
        /* So that the choice outlasts the next ldconfig, which installing any package runs. */
        ensure_folder("/etc/ld.so.conf.d");
        long size = append(append(input, compat_folder), "\n") - input;
        write_file("/etc/ld.so.conf.d/00-gpuyard-compat.conf", input, size);
    }
    for (char **name = words + 4; *name; name++) add_library(folder, *name);
    return write_cache() ? 0 : fail("cannot update " CACHE_PATH "\n", 0);
}
