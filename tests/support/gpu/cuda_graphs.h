/* The stand-in driver's graphs, which are made by capture. */
struct CUgraphNode_st {
    CUgraphNodeType type;
    CUgraph child;
    CUdevice device;
    CUdeviceptr address;
    size_t bytes;
    int is_freed;
};
struct CUgraph_st {
    struct CUgraphNode_st nodes[64];
    size_t count;
    int64_t work_ns, bytes[MOST_GPUS];
    int is_spoilt;
};
struct CUgraphExec_st {
    struct CUgraph_st graph;
    int64_t lasting[MOST_GPUS];
};
static struct CUgraph_st graphs[64], *capture;
static int graph_count;
/* What the driver holds for graphs, and how much of it is allocations that outlast their graph. */
static int64_t graph_store[MOST_GPUS], graph_lasting[MOST_GPUS];
static _Thread_local CUstreamCaptureMode capture_mode;

/* As the real driver does with a call that is unsafe while any thread captures. */
static CUresult refuse_during_capture(void) {
    if (!capture || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return OK;
    capture->is_spoilt = 1;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode former = capture_mode;
    capture_mode = *mode, *mode = former;
    return OK;
}

/* The memory of one that has been freed is used again, and on CUDA its address too. */
static CUresult add_allocation(CUgraph graph, CUdevice device, size_t bytes, CUdeviceptr *address) {
    CUgraphNode node = graph->nodes, end = node + graph->count++;
    while (node < end && !(node->is_freed && node->bytes == bytes)) node++;
    *address = node < end && REUSES_ADDRESSES ? node->address : (1ULL << 62) + ((uintptr_t)(end - graphs->nodes) << 40);
    if (node == end) graph->bytes[device] += bytes;
    node->is_freed = 0;
    *end = (struct CUgraphNode_st){CU_GRAPH_NODE_TYPE_MEM_ALLOC, NULL, device, *address, bytes};
    return OK;
}
static CUresult add_free(CUgraph graph, CUdeviceptr address) {
    for (size_t at = graph->count; at--;)
        if (graph->nodes[at].address == address) {
            graph->nodes[at].is_freed = 1;
            graph->nodes[graph->count++] =
                (struct CUgraphNode_st){CU_GRAPH_NODE_TYPE_MEM_FREE, .address = address};
            return OK;
        }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    LOCKED;
    *graph = &graphs[graph_count++];
    return OK;
}
CUresult cuGraphAddChildGraphNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *needs,
                                  size_t count, CUgraph child) {
    *(*node = &graph->nodes[graph->count++]) = (struct CUgraphNode_st){CU_GRAPH_NODE_TYPE_GRAPH, child};
    for (int at = 0; at < MOST_GPUS; at++) graph->bytes[at] += child->bytes[at];
    return OK;
}
static CUresult begin_capture(CUstream stream) {
    LOCKED;
    cuGraphCreate(&capture, 0);
    stream->capture = capture;
    return OK;
}
static CUresult end_capture(CUstream stream, CUgraph *graph) {
    LOCKED;
    *graph = stream->capture, stream->capture = capture = NULL;
    return (*graph)->is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : OK;
}
static CUresult capture_state(CUstream stream, CUstreamCaptureStatus *state) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    *state = stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return OK;
}
ON_STREAM(cuStreamBeginCapture_v2, (CUstream s, CUstreamCaptureMode m), begin_capture(OF(s)))
ON_STREAM(cuStreamEndCapture, (CUstream s, CUgraph *g), end_capture(OF(s), g))
ON_STREAM(cuStreamIsCapturing, (CUstream s, CUstreamCaptureStatus *c), capture_state(OF(s), c))

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    for (size_t at = 0; nodes && at < *count && at < graph->count; at++) nodes[at] = &graph->nodes[at];
    *count = graph->count;
    return OK;
}
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) { return *type = node->type, OK; }
CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph *graph) {
    return *graph = node->child, OK;
}
CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS *parameters) {
    *parameters = (CUDA_MEM_ALLOC_NODE_PARAMS){.bytesize = node->bytes, .dptr = node->address};
    parameters->poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    parameters->poolProps.location.id = node->device;
    return OK;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    (*made = calloc(1, sizeof **made))->graph = *graph;
    return OK;
}
/* For brevity, this stands for freeing what outlasted it too. */
CUresult cuGraphExecDestroy(CUgraphExec executable) {
    LOCKED;
    for (int at = 0; at < MOST_GPUS; at++) graph_lasting[at] -= executable->lasting[at];
    return free(executable), OK;
}

static CUresult upload(CUgraphExec executable) {
    LOCKED;
    for (int at = 0; at < gpu_count; at++) {
        CUgraph graph = &executable->graph;
        int64_t others = graph_lasting[at] - executable->lasting[at];
        int64_t lacking = others + graph->bytes[at] - graph_store[at];
        if (lacking > 0 && !take_memory(&gpus[at], lacking)) return CUDA_ERROR_OUT_OF_MEMORY;
        if (lacking > 0) graph_store[at] += lacking;
        int frees = graph->count && graph->nodes[graph->count - 1].type == CU_GRAPH_NODE_TYPE_MEM_FREE;
        executable->lasting[at] = frees ? 0 : graph->bytes[at];
        graph_lasting[at] = others + executable->lasting[at];
    }
    return OK;
}
static CUresult launch(struct kernel kernel, CUstream stream);
ON_STREAM(cuGraphUpload, (CUgraphExec e, CUstream s), upload(e))
ON_STREAM(cuGraphLaunch, (CUgraphExec e, CUstream s), upload(e) ?: launch((struct kernel){e->graph.work_ns}, OF(s)))

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    LOCKED;
    take_memory(&gpus[device], graph_lasting[device] - graph_store[device]);
    graph_store[device] = graph_lasting[device];
    return OK;
}
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute, void *value) {
    LOCKED;
    if (attribute != CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT) return CUDA_ERROR_INVALID_VALUE;
    return *(cuuint64_t *)value = graph_store[device], OK;
}
