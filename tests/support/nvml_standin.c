/* A stand-in libnvidia-ml.so.1, compiled against NVIDIA's own nvml.h.
 *
 * It answers from the "key value" lines of the file named by NVML_STANDIN, read again at each
 * nvmlInit. A missing key is "not supported", "!N" is error N, and "!hang" blocks for as long as
 * the file "<that file>.hang" exists. Keys start with "0." for card 0, or "0.2." for its MIG slot 2.
 * "!kill" ends the process. nvml_instances.h has the MIG instances that programs make.
 *
 * PROCESS_API picks the driver generation: 1 to 3 is the newest process-list call, and 535 is
 * version 3 with the longer record of the early 535 drivers.
 */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define OK NVML_SUCCESS
#define TRY(call) do { nvmlReturn_t status_ = (call); if (status_) return status_; } while (0)
typedef unsigned long long u64;

int standin_open_sessions, standin_open_samples, standin_bad_handles;
static char text[1 << 20];

#ifdef STATE_PATH /* For a process whose variables no test can set. */
__attribute__((constructor)) static void name_state(void) { setenv("NVML_STANDIN", STATE_PATH, 1); }
#endif

/* A handle is (card + 1) * 256, plus slot + 1 for a MIG device. */
static nvmlDevice_t handle_of(unsigned card, int slot) {
    nvmlDevice_t handle;
    uintptr_t value = (card + 1) * 256 + slot + 1;
    memcpy(&handle, &value, sizeof value);
    return handle;
}
static uintptr_t raw(nvmlDevice_t handle) {
    uintptr_t value;
    memcpy(&value, &handle, sizeof value);
    return value;
}
static int card_of(nvmlDevice_t handle) { return (int)(raw(handle) / 256) - 1; }

static nvmlReturn_t find(const char *prefix, const char *key, const char **value) {
    char needle[96];
    snprintf(needle, sizeof needle, "\n%s%s ", prefix, key);
    const char *found = strstr(text, needle);
    if (!found) return NVML_ERROR_NOT_SUPPORTED;
    *value = found + strlen(needle);
    if (!strncmp(*value, "!crash", 6)) raise(SIGSEGV);
    if (!strncmp(*value, "!kill", 5)) kill(getpid(), SIGKILL);
    if (!strncmp(*value, "!hang", 5)) {
        char flag[4096];
        snprintf(flag, sizeof flag, "%s.hang", getenv("NVML_STANDIN"));
        while (access(flag, F_OK) == 0) usleep(10000);
        return NVML_ERROR_TIMEOUT;
    }
    return **value == '!' ? (nvmlReturn_t)atoi(*value + 1) : OK;
}

static nvmlReturn_t of_made_device(int card, int slot, const char *key, const char **value);

static nvmlReturn_t get(nvmlDevice_t handle, const char *key, const char **value) {
    char prefix[32];
    if (!standin_open_sessions) return NVML_ERROR_UNINITIALIZED;
    if (card_of(handle) < 0 || card_of(handle) > 255) {
        standin_bad_handles++;
        return NVML_ERROR_INVALID_ARGUMENT;
    }
    if (raw(handle) % 256) sprintf(prefix, "%d.%d.", card_of(handle), (int)(raw(handle) % 256) - 1);
    else sprintf(prefix, "%d.", card_of(handle));
    nvmlReturn_t status = find(prefix, key, value);
    if (status != NVML_ERROR_NOT_SUPPORTED || !(raw(handle) % 256)) return status;
    return of_made_device(card_of(handle), raw(handle) % 256 - 1, key, value);
}

static nvmlReturn_t get_at(nvmlDevice_t handle, const char *key, int at, const char **value) {
    char numbered[32];
    sprintf(numbered, "%s%d", key, at);
    return get(handle, numbered, value);
}

static nvmlReturn_t numbers(nvmlDevice_t handle, const char *key, int count, u64 *out) {
    const char *value;
    TRY(get(handle, key, &value));
    for (int i = 0; i < count; i++) out[i] = strtoull(value, (char **)&value, 0);
    return OK;
}

static nvmlReturn_t copy_line(const char *value, char *out, unsigned size) {
    size_t length = strcspn(value, "\n");
    if (length >= size) return NVML_ERROR_INSUFFICIENT_SIZE;
    memcpy(out, value, length);
    out[length] = 0;
    return OK;
}

#define NUMBER(function, type, key) \
    nvmlReturn_t function(nvmlDevice_t d, type *out) { \
        u64 n; TRY(numbers(d, key, 1, &n)); *out = (type)n; return OK; }
#define STRING(function, key) \
    nvmlReturn_t function(nvmlDevice_t d, char *out, unsigned size) { \
        const char *v; TRY(get(d, key, &v)); return copy_line(v, out, size); }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    const char *value;
    FILE *file = fopen(getenv("NVML_STANDIN"), "r");
    if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
    text[0] = '\n';
    text[1 + fread(text + 1, 1, sizeof text - 2, file)] = 0;
    fclose(file);
    nvmlReturn_t status = find("", "init", &value);
    if (status && status != NVML_ERROR_NOT_SUPPORTED) return status;
    standin_open_sessions++;
    return OK;
}
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlInit(void) { return nvmlInitWithFlags(0); } /* PyTorch calls this one. */
nvmlReturn_t nvmlShutdown(void) { standin_open_sessions--; return OK; }
const char *nvmlErrorString(nvmlReturn_t status) { return "stand-in error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) {
    const char *v; TRY(find("", "driver", &v)); return copy_line(v, out, size);
}
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) {
    const char *v; TRY(find("", "cuda", &v)); *out = atoi(v); return OK;
}
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *out) {
    const char *v; TRY(find("", "count", &v)); *out = atoi(v); return OK;
}
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    const char *v;
    nvmlReturn_t status = get(handle_of(index, -1), "handle", &v);
    if (status && status != NVML_ERROR_NOT_SUPPORTED) return status;
    *out = handle_of(index, -1);
    return OK;
}
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned slot, nvmlDevice_t *out) {
    const char *v;
    if (get(handle_of(card_of(d), slot), "uuid", &v)) return NVML_ERROR_NOT_FOUND;
    *out = handle_of(card_of(d), slot);
    return OK;
}

STRING(nvmlDeviceGetName, "name")
STRING(nvmlDeviceGetUUID, "uuid")
NUMBER(nvmlDeviceGetMinorNumber, unsigned, "minor")
NUMBER(nvmlDeviceGetArchitecture, nvmlDeviceArchitecture_t, "architecture")
NUMBER(nvmlDeviceGetNumGpuCores, unsigned, "cores")
NUMBER(nvmlDeviceGetPowerUsage, unsigned, "milliwatts")
NUMBER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "limit_milliwatts")
NUMBER(nvmlDeviceGetPowerManagementDefaultLimit, unsigned, "default_milliwatts")
NUMBER(nvmlDeviceGetDisplayActive, nvmlEnableState_t, "display")
NUMBER(nvmlDeviceGetComputeMode, nvmlComputeMode_t, "compute_mode")
NUMBER(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "retiring")
NUMBER(nvmlDeviceGetMaxMigDeviceCount, unsigned, "mig_slots")
NUMBER(nvmlDeviceGetGpuInstanceId, unsigned, "gpu_instance")
NUMBER(nvmlDeviceGetComputeInstanceId, unsigned, "compute_instance")

static nvmlReturn_t pci_info(const char *value, nvmlPciInfo_t *out) {
    memset(out, 0, sizeof *out);
    sscanf(value, "%x:%x:%x", &out->domain, &out->bus, &out->device);
    snprintf(out->busIdLegacy, sizeof out->busIdLegacy, "%04X:%02X:%02X.0", out->domain, out->bus, out->device);
    return copy_line(value, out->busId, sizeof out->busId);
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *out) {
    const char *v; TRY(get(d, "pci", &v)); return pci_info(v, out);
}
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t d, int *major, int *minor) {
    u64 n[2]; TRY(numbers(d, "capability", 2, n)); *major = n[0]; *minor = n[1]; return OK;
}
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned *current, unsigned *pending) {
    u64 n; TRY(numbers(d, "mig", 1, &n)); *current = *pending = n; return OK;
}
/* "memory" is total, reserved and used. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t d, nvmlMemory_t *out) {
    u64 n[3]; TRY(numbers(d, "memory", 3, n));
    *out = (nvmlMemory_t){.total = n[0], .used = n[1] + n[2], .free = n[0] - n[1] - n[2]};
    return OK;
}
#if PROCESS_API >= 3
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *out) {
    if (out->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    u64 n[3]; TRY(numbers(d, "memory", 3, n));
    out->total = n[0], out->reserved = n[1], out->used = n[2], out->free = n[0] - n[1] - n[2];
    return OK;
}
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t d, unsigned link, nvmlIntNvLinkDeviceType_t *out) {
    const char *v; TRY(get_at(d, "link", link, &v));
    *out = v[0] == 'S' ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU;
    return OK;
}
#endif
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t d, nvmlUtilization_t *out) {
    u64 n; TRY(numbers(d, "utilization", 1, &n)); out->gpu = n; out->memory = 0; return OK;
}
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t d, nvmlTemperatureSensors_t sensor, unsigned *out) {
    u64 n; TRY(numbers(d, "celsius", 1, &n)); *out = n; return OK;
}
nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t d, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, u64 *out) {
    if (type != NVML_MEMORY_ERROR_TYPE_UNCORRECTED) return numbers(d, "ecc_corrected", 1, out);
    return numbers(d, counter == NVML_VOLATILE_ECC ? "ecc" : "ecc_lifetime", 1, out);
}
nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    u64 n[4]; TRY(numbers(d, "remapped", 4, n));
    *corrected = n[0], *uncorrected = n[1], *pending = n[2], *failed = n[3];
    return OK;
}
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t d, int count, nvmlFieldValue_t *values) {
    for (int i = 0; i < count; i++) {
        u64 n = 0;
        int known = values[i].fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
        values[i].nvmlReturn = known ? numbers(d, "recovery", 1, &n) : NVML_ERROR_NOT_SUPPORTED;
        if (values[i].fieldId == NVML_FI_DEV_NVLINK_LINK_COUNT) values[i].nvmlReturn = numbers(d, "links", 1, &n);
        values[i].valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        values[i].value.uiVal = n;
    }
    return OK;
}

/* A list such as "0-23,48-71" as a bit mask. */
static nvmlReturn_t mask(nvmlDevice_t d, const char *key, unsigned words, unsigned long *out) {
    const char *v; TRY(get(d, key, &v));
    memset(out, 0, words * sizeof *out);
    do {
        unsigned long first = strtoul(v, (char **)&v, 10), last = first;
        if (*v == '-') last = strtoul(v + 1, (char **)&v, 10);
        for (; first <= last && first / 64 < words; first++) out[first / 64] |= 1UL << first % 64;
    } while (*v++ == ',');
    return OK;
}
nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t d, unsigned words, unsigned long *out) {
    return mask(d, "cpus", words, out);
}
nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t d, unsigned words, unsigned long *out, nvmlAffinityScope_t scope) {
    return mask(d, "numa", words, out);
}
/* "fabric" is state, clique and the byte that the cluster's UUID repeats. "fabric_status" is an error. */
nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t d, nvmlGpuFabricInfo_t *out) {
    u64 n[4]; TRY(numbers(d, "fabric", 3, n));
    out->state = n[0], out->cliqueId = n[1], out->status = numbers(d, "fabric_status", 1, n + 3) ? OK : n[3];
    memset(out->clusterUuid, n[2], sizeof out->clusterUuid);
    return OK;
}
#if PROCESS_API == 3
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t d, nvmlGpuFabricInfoV_t *any) {
    nvmlGpuFabricInfo_v2_t *out = (nvmlGpuFabricInfo_v2_t *)any;
    if (out->version != nvmlGpuFabricInfo_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    u64 n[4]; TRY(numbers(d, "fabric", 3, n));
    out->state = n[0], out->cliqueId = n[1], out->status = numbers(d, "fabric_status", 1, n + 3) ? OK : n[3];
    memset(out->clusterUuid, n[2], sizeof out->clusterUuid);
    return OK;
}
#endif
/* "attributes" is SMs, GPU instance slices, compute instance slices and MiB. */
nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t d, nvmlDeviceAttributes_t *out) {
    u64 n[4]; TRY(numbers(d, "attributes", 4, n));
    *out = (nvmlDeviceAttributes_t){.multiprocessorCount = n[0], .gpuInstanceSliceCount = n[1],
                                    .computeInstanceSliceCount = n[2], .memorySizeMB = n[3]};
    return OK;
}

/* "linkN" is G or S, for a GPU or a switch, then the far end's PCI address. */
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t d, unsigned link, nvmlEnableState_t *out) {
    const char *v;
    if (link >= 18) return NVML_ERROR_INVALID_ARGUMENT;
    TRY(get_at(d, "link", link, &v));
    *out = v[0] != '-';
    return OK;
}
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t d, unsigned link, nvmlPciInfo_t *out) {
    const char *v; TRY(get_at(d, "link", link, &v)); return pci_info(v + 1, out);
}
nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuTopologyLevel_t *out) {
    const char *v; TRY(get_at(a, "ancestor", card_of(b), &v));
    *out = !strncmp(v, "PIX", 3) ? NVML_TOPOLOGY_SINGLE : !strncmp(v, "PXB", 3) ? NVML_TOPOLOGY_MULTIPLE
         : !strncmp(v, "PHB", 3) ? NVML_TOPOLOGY_HOSTBRIDGE : !strncmp(v, "NODE", 4) ? NVML_TOPOLOGY_NODE
         : NVML_TOPOLOGY_SYSTEM;
    return OK;
}
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuP2PCapsIndex_t index, nvmlGpuP2PStatus_t *out) {
    const char *v; TRY(get_at(a, "p2p", card_of(b), &v)); *out = atoi(v); return OK;
}

/* "compute" and "graphics" are a count, then that many pairs of pid and bytes. */
static nvmlReturn_t processes(nvmlDevice_t d, const char *key, unsigned *count, void *out, size_t stride) {
    const char *v; TRY(get(d, key, &v));
    unsigned room = *count;
    *count = strtoul(v, (char **)&v, 10);
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        nvmlProcessInfo_v1_t *record = memset((char *)out + i * stride, 0xFF, stride);
        record->pid = strtoul(v, (char **)&v, 10);
        record->usedGpuMemory = strtoull(v, (char **)&v, 10);
    }
    return OK;
}
#define PROCESSES(suffix, type, extra_bytes) \
    nvmlReturn_t nvmlDeviceGetComputeRunningProcesses##suffix(nvmlDevice_t d, unsigned *n, type *out) { \
        return processes(d, "compute", n, out, sizeof(type) + extra_bytes); } \
    nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses##suffix(nvmlDevice_t d, unsigned *n, type *out) { \
        return processes(d, "graphics", n, out, sizeof(type) + extra_bytes); }
PROCESSES(, nvmlProcessInfo_v1_t, 0)
#if PROCESS_API >= 2
PROCESSES(_v2, nvmlProcessInfo_v2_t, 0)
#endif
#if PROCESS_API >= 3
PROCESSES(_v3, nvmlProcessInfo_t, (PROCESS_API == 535 ? 8 : 0))
nvmlReturn_t nvmlDeviceGetConfComputeMemSizeInfo(nvmlDevice_t d, nvmlConfComputeMemSizeInfo_t *out) {
    return NVML_ERROR_NOT_SUPPORTED;
}
#endif
#if PROCESS_API == 3
nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t d, nvmlProcessDetailList_t *out) {
    return NVML_ERROR_NOT_SUPPORTED;
}
#endif

/* "busy" is a count, then that many pairs of pid and percent. */
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t d, nvmlProcessUtilizationSample_t *out, unsigned *count, u64 since_us) {
    const char *v; TRY(get(d, "busy", &v));
    unsigned room = out ? *count : 0;
    if (!(*count = strtoul(v, (char **)&v, 10))) return NVML_ERROR_NOT_FOUND;
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        out[i] = (nvmlProcessUtilizationSample_t){.pid = strtoul(v, (char **)&v, 10), .timeStamp = since_us + 1};
        out[i].smUtil = strtoul(v, (char **)&v, 10);
    }
    return OK;
}

/* "gpmN" is the SM utilisation of GPU instance N. */
struct nvmlGpmSample_st { double percent, seconds; };
nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t d, nvmlGpmSupport_t *out) {
    u64 n; TRY(numbers(d, "gpm", 1, &n)); out->isSupportedDevice = n; return OK;
}
nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *out) {
    void *sample = calloc(1, sizeof(struct nvmlGpmSample_st));
    memcpy(out, &sample, sizeof sample);
    standin_open_samples++;
    return OK;
}
static struct nvmlGpmSample_st *sample_of(nvmlGpmSample_t handle) {
    struct nvmlGpmSample_st *sample;
    memcpy(&sample, &handle, sizeof sample);
    return sample;
}
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample_of(sample));
    standin_open_samples--;
    return OK;
}
nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t d, unsigned instance, nvmlGpmSample_t sample) {
    const char *v; TRY(get_at(d, "gpm", instance, &v));
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *sample_of(sample) = (struct nvmlGpmSample_st){atof(v), now.tv_sec + now.tv_nsec / 1e9};
    return OK;
}
nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *query) {
    if (query->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    int refreshed = sample_of(query->sample2)->seconds - sample_of(query->sample1)->seconds > 0.1;
    for (unsigned i = 0; i < query->numMetrics; i++) {
        int known = refreshed && query->metrics[i].metricId == NVML_GPM_METRIC_SM_UTIL;
        query->metrics[i].nvmlReturn = known ? OK : NVML_ERROR_NO_DATA;
        query->metrics[i].value = sample_of(query->sample2)->percent;
    }
    return OK;
}

/* An Xid is announced by the file "<state>.xid", which holds a card's number and the code. */
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) { return OK; }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { return OK; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t d, u64 types, nvmlEventSet_t set) {
    return types == nvmlEventTypeXidCriticalError ? OK : NVML_ERROR_INVALID_ARGUMENT;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned wait_ms) {
    char path[4096];
    unsigned card;
    snprintf(path, sizeof path, "%s.xid", getenv("NVML_STANDIN"));
    FILE *file = fopen(path, "r");
    if (!file) return usleep(wait_ms * 1000), NVML_ERROR_TIMEOUT;
    int fields = fscanf(file, "%u %llu", &card, &event->eventData);
    fclose(file);
    if (fields != 2) return NVML_ERROR_TIMEOUT;
    unlink(path);
    event->device = handle_of(card, -1);
    event->eventType = nvmlEventTypeXidCriticalError;
    return OK;
}

#include "nvml_instances.h"
