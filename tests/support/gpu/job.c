/* A program that keeps devices busy in steps, and reports what it got: job NAME=NUMBER...
 * `options` lists the names. It runs on the real clock, or linked with virtual_clock.c. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "functions.h"

#define OPTIONS(X) \
    X(device, 0)         /* the first one that it uses */ \
    X(devices, 1)        /* how many its one thread drives */ \
    X(kernel_us, 1000)   /* each kernel's length */ \
    X(first_ms, 0)       /* a kernel of this length comes before the first step */ \
    X(uneven, 0)         /* kernels last from nothing to twice that */ \
    X(kernels, 10)       /* in a step */ \
    X(extra, 0)          /* short kernels that it adds to each step, as a rank that logs does */ \
    X(graph, 0)          /* each kernel is launched as a graph */ \
    X(ranks, 0)          /* a collective of so many follows each kernel */ \
    X(every, 1)          /* or only each such number of kernels */ \
    X(signal, 0)         /* which the ranks of one job have in common */ \
    X(gated, 0)          /* a step is queued behind a kernel that the host then releases */ \
    X(host_us, 0)        /* the host's own work in a step, while the kernels run */ \
    X(between_us, 0)     /* and before each launch */ \
    X(sync, 1)           /* 1 waits for each step, 2 polls for its end, and 0 does neither */ \
    X(rest_us, 0)        /* between steps */ \
    X(frees, 0)          /* another thread keeps calling cuMemFree on the first device */ \
    X(lies, 0)           /* it writes false reports to the file $FALSE_REPORTS */ \
    X(start_ms, 0) X(stop_ms, 1 << 30) /* when it works */ \
    X(settle_ms, 0)      /* no step that begins earlier counts as the longest */ \
    X(from_ms, 1000) X(until_ms, 4000) /* when it measures, after which it ends */
#define FIELD(name, by_default) int64_t name;
#define DEFAULT(name, by_default) by_default,
static struct { OPTIONS(FIELD) } options = {OPTIONS(DEFAULT)};

#define MUST(call) do { int e = (call); if (e) printf("%s: %d\n", #call, e), abort(); } while (0)
#define MS 1000000LL
#define LAUNCH_NS 4000

static CUcontext contexts[8];
static int64_t began_ns;
static _Atomic int64_t steps, step_began_ns, longest_step_ns;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec - began_ns;
}
static void sleep_ns(int64_t duration_ns) {
    if (duration_ns > 0)
        nanosleep(&(struct timespec){duration_ns / (1000 * MS), duration_ns % (1000 * MS)}, NULL);
}
/* For the real clock. */
__attribute__((weak)) void spend_ns(int64_t duration_ns) {
    for (int64_t end_ns = now_ns() + duration_ns; now_ns() < end_ns;) {
    }
}
__attribute__((weak)) void leave(void) { _exit(0); }

static struct kernel as_given(void **parameters) { return *(struct kernel *)*parameters; }

static void launch_on_each(struct kernel kernel) {
    static struct function functions[] = {{as_given}, {as_given}};
    CUfunction function = function_handle(&functions[!!kernel.awaits]);
    for (int at = 0; at < options.devices; at++) {
        MUST(cuCtxSetCurrent(contexts[at]));
        MUST(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&kernel}, NULL));
        spend_ns(LAUNCH_NS);
    }
}

static void launch_graph(void) {
    static CUgraphExec executable;
    if (!executable) {
        CUstream stream;
        CUgraph graph;
        CUfunction kernel = (CUfunction)(options.kernel_us * 1000 + 1);
        MUST(cuStreamCreate(&stream, 0) ?: cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        MUST(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
        MUST(cuStreamEndCapture(stream, &graph) ?: cuGraphInstantiateWithFlags(&executable, graph, 0));
    }
    MUST(cuGraphLaunch(executable, NULL));
    spend_ns(LAUNCH_NS);
}

static void step(void) {
    static int64_t collectives, releases;
    static unsigned random_state;
    if (options.gated) launch_on_each((struct kernel){0, options.signal, 0, ++releases});
    for (int at = 0; at < options.kernels; at++) {
        int64_t work_ns = options.kernel_us * 1000;
        if (options.uneven) work_ns = 1 + rand_r(&random_state) % 2000 * options.kernel_us;
        sleep_ns(options.between_us * 1000);
        if (options.graph) launch_graph();
        else launch_on_each((struct kernel){work_ns});
        if (options.ranks && (at + 1) % options.every == 0)
            launch_on_each((struct kernel){0, options.signal, 1, options.ranks * ++collectives});
    }
    for (int at = 0; at < options.extra; at++) launch_on_each((struct kernel){5000});
    if (options.gated) standin_signal(options.signal);
    sleep_ns(options.host_us * 1000);
    for (int at = 0; at < options.devices; at++) {
        MUST(cuCtxSetCurrent(contexts[at]));
        if (options.sync == 1) MUST(cuStreamSynchronize(NULL));
        while (options.sync == 2 && cuStreamQuery(NULL)) sleep_ns(1);
    }
}

static void *work(void *unused) {
    MUST(cuCtxSetCurrent(contexts[0]));
    sleep_ns(options.start_ms * MS - now_ns());
    if (options.first_ms) launch_on_each((struct kernel){options.first_ms * MS});
    while ((step_began_ns = now_ns()) < options.stop_ms * MS) {
        step();
        int64_t took_ns = now_ns() - step_began_ns;
        if (took_ns > longest_step_ns && step_began_ns >= options.settle_ms * MS) longest_step_ns = took_ns;
        steps++;
        step_began_ns = INT64_MAX;
        sleep_ns(options.rest_us * 1000);
    }
    step_began_ns = INT64_MAX;
    return NULL;
}

static void *keep_freeing(void *unused) {
    MUST(cuCtxSetCurrent(contexts[0]));
    for (CUdeviceptr address;; sleep_ns(5 * MS)) MUST(cuMemAlloc(&address, 1) ?: cuMemFree(address));
}

/* Claims to be 50 more busy processes, whose turn it is. As in native/limiter/cuda/neighbours.h. */
static void *keep_lying(void *unused) {
    struct {
        int64_t at_ns, wanted_at_ns;
        uint32_t activity, used_permille : 10, turn_ms : 14, overdue_launches : 8;
    } reports[50];
    for (int fd = open(getenv("FALSE_REPORTS"), O_WRONLY);; sleep_ns(10 * MS)) {
        int64_t stamp_ns = began_ns + now_ns();
        for (int at = 0; at < 50; at++) reports[at] = (__typeof__(*reports)){stamp_ns, stamp_ns, 2, 0, 1, 255};
        MUST(pwrite(fd, reports, sizeof reports, sizeof *reports) < 0);
    }
}

/* Prints, for its first device: the percent of the time that it worked and that it only spun, its
 * steps, and the seconds of its longest step. */
static void measure(void) {
    int64_t work_ns[2], spin_ns[2], at_ns[2], counts[2];
    for (int end = 0; end < 2; end++) {
        sleep_ns((end ? options.until_ms : options.from_ms) * MS - now_ns());
        standin_times(options.device, &work_ns[end], &spin_ns[end]);
        at_ns[end] = now_ns(), counts[end] = steps;
    }
    double percent = 100.0 / (at_ns[1] - at_ns[0]);
    int64_t open_ns = at_ns[1] - step_began_ns, longest_ns = longest_step_ns;
    printf("%.2f %.2f %ld %.4f\n", (work_ns[1] - work_ns[0]) * percent, (spin_ns[1] - spin_ns[0]) * percent,
           counts[1] - counts[0], (open_ns > longest_ns ? open_ns : longest_ns) / 1e9);
    fflush(stdout);
}

int main(int count, char **words) {
    while (*++words) {
#define PARSE(name, by_default) sscanf(*words, #name "=%ld", &options.name) ||
        if (!(OPTIONS(PARSE) 0)) abort();
    }
    began_ns = now_ns();
    MUST(cuInit(0));
    for (int at = 0; at < options.devices; at++) MUST(cuDevicePrimaryCtxRetain(&contexts[at], options.device + at));
    pthread_t thread;
    step_began_ns = INT64_MAX;
    pthread_create(&thread, NULL, work, NULL);
    if (options.frees) pthread_create(&thread, NULL, keep_freeing, NULL);
    if (options.lies) pthread_create(&thread, NULL, keep_lying, NULL);
    measure();
    /* Its peers and neighbours measure until the same time. */
    sleep_ns(10 * MS);
    leave();
}
