/* The stand-in driver's launches, streams and events.
 *
 * A CUfunction is a kernel's length in nanoseconds plus one, or the handle of a struct function. Its
 * grid means nothing. */
static void nap(int64_t duration_ns) { nanosleep(&(struct timespec){0, duration_ns}, NULL); }

/* A query waits while cuMemFree waits for the device. Launches do not, so a test sees if the limiter
 * makes them. */
static void wait_for_context(CUcontext context) {
    while (context->freeing) nap(100000);
}

/* 0 once a queue has finished so many kernels. Otherwise a time before which it will not have. */
static int64_t time_left_ns(CUcontext context, int queue, int64_t mark) {
    if (!mark) return 0;
    LOCKED;
    int client = context->gpu->client;
    int64_t left_ns = 0;
    enter_world();
    for (int64_t at = world->clients[client].queues[queue].finished; at < mark && left_ns < 5000000; at++)
        left_ns += world->kernels[client][queue][at % QUEUE_DEPTH].work_ns + 1;
    leave_world();
    return left_ns;
}

static void wait_for(CUcontext context, int queue, int64_t mark) {
    for (int64_t left_ns; (left_ns = time_left_ns(context, queue, mark));)
        nap(left_ns < 5000000 ? left_ns : 5000000);
}

static void wait_for_all(CUcontext context) {
    for (int queue = 0; queue < QUEUES_PER_CLIENT; queue++)
        wait_for(context, queue, context->marks[queue]);
}

/* False if the queue is full. */
static int enqueue(struct kernel kernel, CUstream stream) {
    LOCKED;
    int client = stream->context->gpu->client;
    struct queue *queue = &world->clients[client].queues[stream->queue];
    enter_world();
    int has_room = queue->launched - queue->finished < QUEUE_DEPTH;
    if (has_room) {
        world->kernels[client][stream->queue][queue->launched++ % QUEUE_DEPTH] = kernel;
        stream->mark = stream->context->marks[stream->queue] = queue->launched;
    }
    leave_world();
    return has_room;
}

static CUresult launch(struct kernel kernel, CUstream stream) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    if (!kernel.work_ns && !kernel.adds && !kernel.awaits) return OK;
    if (stream->capture) {
        LOCKED;
        return stream->capture->work_ns += kernel.work_ns, OK;
    }
    while (!enqueue(kernel, stream)) nap(200000);
    return OK;
}

/* A function's first launch loads its code, and widens the context's stacks if it needs that. */
static CUresult prepare(struct function *function, CUcontext context) {
    LOCKED;
    if (function->stack_bytes > (int64_t)context->limits[CU_LIMIT_STACK_SIZE])
        TRY(set_limit(context, CU_LIMIT_STACK_SIZE, function->stack_bytes));
    if (!function->is_loaded) TRY(take_for_context(context, function->code_bytes));
    return function->is_loaded = 1, OK;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
    if (attribute != CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
    struct function *function = function_of(handle);
    if (function && function->is_library_kernel) return CUDA_ERROR_INVALID_HANDLE;
    return *value = function ? function->stack_bytes : 0, OK;
}
CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel handle, CUdevice device) {
    struct function *function = function_of((CUfunction)handle);
    if (!function || !function->is_library_kernel) return CUDA_ERROR_INVALID_HANDLE;
    return *value = function->stack_bytes, check(device);
}

static struct kernel short_kernel(void **parameters) { return (struct kernel){1000}; }
CUfunction standin_function(int stack_bytes, int code_mib, int is_library_kernel) {
    static struct function made[64];
    static atomic_int count;
    struct function *function = &made[count++];
    *function = (struct function){short_kernel, stack_bytes, (int64_t)code_mib << 20, is_library_kernel};
    return function_handle(function);
}

static CUresult launch_kernel(CUfunction handle, unsigned last_block_size, void **parameters,
                              CUstream stream) {
    if (last_block_size != 1) return CUDA_ERROR_INVALID_VALUE;
    struct function *function = function_of(handle);
    if (!function || !stream) return launch((struct kernel){(uintptr_t)handle - 1}, stream);
    return prepare(function, stream->context) ?: launch(function->describe(parameters), stream);
}
#define GRID CUfunction f, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c
ON_STREAM(cuLaunchKernel, (GRID, unsigned m, CUstream s, void **p, void **e), launch_kernel(f, c, p, OF(s)))
ON_STREAM(cuLaunchCooperativeKernel, (GRID, unsigned m, CUstream s, void **p), launch_kernel(f, c, p, OF(s)))
ON_STREAM(cuLaunchKernelEx, (const CUlaunchConfig *c, CUfunction f, void **p, void **e),
          launch_kernel(f, c->blockDimZ, p, OF(c->hStream)))

/* With no stream, it waits for all of the context's. */
static CUresult synchronize(CUcontext context, CUstream stream) {
    {
        LOCKED;
        TRY(refuse_during_capture());
    }
    if (stream) wait_for(context, stream->queue, stream->mark);
    else wait_for_all(context);
    LOCKED;
    return finish_frees(), OK;
}
ON_STREAM(cuStreamSynchronize, (CUstream s), synchronize(OF(s)->context, OF(s)))
ON_STREAM(cuStreamQuery, (CUstream s),
          time_left_ns(OF(s)->context, OF(s)->queue, OF(s)->mark) ? CUDA_ERROR_NOT_READY : OK)
CUresult cuCtxSynchronize(void) { return synchronize(current, NULL); }
CUresult cuCtxSynchronize_v2(CUcontext context) { return cuCtxSynchronize(); }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    LOCKED;
    *stream = &streams[stream_count++];
    (*stream)->queue = 1 + stream_count % (QUEUES_PER_CLIENT - 1);
    return (*stream)->context = current, OK;
}
ON_STREAM(cuStreamGetCtx, (CUstream s, CUcontext *c),
          OF(s) ? (*c = OF(s)->context, OK) : CUDA_ERROR_INVALID_CONTEXT)

CUresult cuMemFree_v2(CUdeviceptr address) {
    if (current && current->marks[0]) {
        current->freeing++;
        wait_for(current, 0, current->marks[0]);
        current->freeing--;
    }
    return release(address);
}

/* What a test has the event calls answer, if it is not 0. */
CUresult standin_create_error, standin_record_error, standin_query_error;

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    LOCKED;
    TRY(standin_create_error);
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    *(*event = &events[event_count++ % 1024]) = (struct CUevent_st){current, current->life};
    return OK;
}
CUresult cuEventDestroy_v2(CUevent event) { return OK; }
/* The real driver would crash on an event whose context is gone, or refuse another context's. */
static CUresult record(CUevent event, CUstream stream) {
    TRY(standin_record_error);
    if (event->life != event->context->life || event->context != stream->context) abort();
    int64_t place = stream->capture ? -1 : stream->mark * QUEUES_PER_CLIENT + stream->queue;
    return atomic_store_explicit(&event->place, place, memory_order_release), OK;
}
ON_STREAM(cuEventRecord, (CUevent e, CUstream s), record(e, OF(s)))
CUresult cuEventQuery(CUevent event) {
    TRY(standin_query_error);
    wait_for_context(event->context);
    LOCKED;
    int64_t place = event->place;
    if (event->life != event->context->life || place < 0) abort();
    TRY(refuse_during_capture());
    int is_left = !!time_left_ns(event->context, place % QUEUES_PER_CLIENT, place / QUEUES_PER_CLIENT);
    return is_left ? CUDA_ERROR_NOT_READY : OK;
}
CUresult cuEventSynchronize(CUevent event) {
    int64_t place = event->place;
    return wait_for(event->context, place % QUEUES_PER_CLIENT, place / QUEUES_PER_CLIENT), OK;
}

void standin_signal(int signal) {
    LOCKED;
    enter_world();
    world->signals[signal]++;
    leave_world();
}

void standin_times(int device, int64_t *work_ns, int64_t *spin_ns) {
    LOCKED;
    enter_world();
    *work_ns = world->clients[gpus[device].client].work_ns;
    *spin_ns = world->clients[gpus[device].client].spin_ns;
    leave_world();
}
