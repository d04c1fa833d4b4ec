/* Allocation nodes of graphs. They take memory when the graph is uploaded or launched, from a
 * store that the driver keeps for each device. */
#include "memory.h"

#define DEEPEST_NESTING 32

struct span {
    u64 start, end;
    struct device *device;
};
struct spans {
    struct span *items;
    size_t count, capacity;
    bool is_refused;
    /* By the position of the device, with the nodes taken in their order. */
    u64 live_bytes[MOST_DEVICES], peak_bytes[MOST_DEVICES];
};

/* Kept in order of address. Nodes come nearly in that order. */
static void add_span(struct spans *spans, struct span span) {
    if (spans->count == spans->capacity) {
        size_t capacity = MAX(2 * spans->capacity, 128);
        struct span *grown = take_pages(capacity * sizeof span);
        if ((spans->is_refused |= !grown)) return drop_pages(grown, capacity * sizeof span);
        for (size_t at = 0; at < spans->count; at++) grown[at] = spans->items[at];
        drop_pages(spans->items, spans->capacity * sizeof span);
        spans->items = grown;
        spans->capacity = capacity;
    }
    size_t at = spans->count++;
    for (; at && spans->items[at - 1].start > span.start; at--)
        spans->items[at] = spans->items[at - 1];
    spans->items[at] = span;
}

static void count_live(struct spans *spans, const struct span *span, int sign) {
    if (!span->device) return;
    int at = span->device->position;
    spans->live_bytes[at] += sign * (span->end - span->start);
    spans->peak_bytes[at] = MAX(spans->peak_bytes[at], spans->live_bytes[at]);
}

static void note_free(struct spans *spans, void *node) {
    u64 address;
    for (size_t at = ASK(free_node, node, &address) ? 0 : spans->count; at--;)
        if (spans->items[at].start == address) return count_live(spans, &spans->items[at], -1);
}

static void collect(void *graph, struct spans *spans, int depth) {
    size_t capacity = 0;
    if (depth > DEEPEST_NESTING || ASK(graph_nodes, graph, NULL, &capacity) || !capacity) return;
    void **nodes = take_pages(capacity * sizeof *nodes), *child;
    size_t count = capacity;
    spans->is_refused |= !nodes;
    if (!nodes || queries.graph_nodes(graph, nodes, &count)) count = 0;
    for (size_t at = 0; at < count; at++) {
        int type = -1, ordinal;
        struct allocation_node node;
        ASK(node_type, nodes[at], &type);
        if (type == CHILD_GRAPH_NODE && !ASK(child_graph, nodes[at], &child))
            collect(child, spans, depth + 1);
        if (type == FREE_NODE) note_free(spans, nodes[at]);
        if (type != ALLOCATION_NODE || ASK(allocation_node, nodes[at], &node)) continue;
        if (!is_on_device(&node.placement.location, &ordinal)) continue;
        struct span span = {node.address, node.address + node.bytes, device_at(ordinal)};
        spans->is_refused |= !span.device;
        add_span(spans, span);
        count_live(spans, &span, 1);
    }
    drop_pages(nodes, capacity * sizeof *nodes);
}

/* Nodes that are never alive together get the same memory. CUDA shows that by giving them the same
 * addresses, and HIP does not. */
static u64 needed_bytes(const struct spans *spans, const struct device *device) {
    if (queries.free_node) return round_up(spans->peak_bytes[device->position], 2 * MIB);
    u64 total = 0, end = 0;
    for (size_t at = 0; at < spans->count; at++) {
        const struct span *span = &spans->items[at];
        if (span->device != device || span->end <= end) continue;
        total += span->end - MAX(span->start, end);
        end = span->end;
    }
    return round_up(total, 2 * MIB);
}

status note_graph(status result, void **executable, void *graph) {
    if (result) return result;
    struct process *process = refreshed();
    struct spans spans = {0};
    collect(graph, &spans, 0);
    for (int at = 0; at < process->count && (spans.count || spans.is_refused); at++) {
        u64 bytes = spans.is_refused ? TOO_MANY_BYTES : needed_bytes(&spans, &process->devices[at]);
        if (!bytes) continue;
        process->has_graphs = process->has_pools = true;
        struct entry need = {(u64)*executable, bytes, .kind = GRAPH + at, .position = at};
        table_put(&process->table, need, NULL);
    }
    drop_pages(spans.items, spans.capacity * sizeof *spans.items);
    return OK;
}

void settle_graphs(struct device *device) {
    u64 bytes, old_bytes;
    /* If the charge has changed meanwhile, the driver's answer may be older than it. */
    do {
        old_bytes = device->graph_bytes;
        if (ASK(graph_attribute, device->ordinal, GRAPH_RESERVED_BYTES, &bytes)) return;
    } while (!atomic_compare_exchange_strong(&device->graph_bytes, &old_bytes, bytes));
    budget_adjust(device, bytes - old_bytes);
}

static status run_with_memory(status (*real)(void *, void *), void *executable, void *stream) {
    struct process *process = this_process();
    u64 held_bytes[MOST_DEVICES] = {0};
    struct entry need;
    status result = OK;
    for (int at = 0; at < process->count && !result; at++) {
        struct device *device = &process->devices[at];
        if (!table_get(&process->table, GRAPH + at, (u64)executable, &need)) continue;
        /* A graph that runs again finds its memory in the store. */
        if (need.references && device->graph_bytes >= need.bytes) continue;
        if (charge_launch(device, need.bytes)) held_bytes[at] = need.bytes;
        else result = budget_refuse(device, need.bytes);
    }
    if (!result) result = real(executable, stream);
    for (int at = 0; at < process->count; at++) {
        struct device *device = &process->devices[at];
        if (result) {
            budget_adjust(device, -(i64)held_bytes[at]);
        } else if (table_get(&process->table, GRAPH + at, (u64)executable, &need)) {
            need.references = 1;
            table_put(&process->table, need, NULL);
            device->graph_bytes += held_bytes[at];
            int mode = relax_capture();
            settle_graphs(device);
            restore_capture(mode);
            budget_note_peak(device);
        }
    }
    return result;
}

status on_run_graph(status (*real)(void *, void *), void *executable, void *stream) {
    struct process *process = this_process();
    struct entry need;
    bool allocates = false;
    for (int at = 0; process->has_graphs && at < process->count && !allocates; at++)
        allocates = table_get(&process->table, GRAPH + at, (u64)executable, &need);
    return allocates ? run_with_memory(real, executable, stream) : real(executable, stream);
}

status on_destroy_graph(status (*real)(void *), void *executable) {
    struct process *process = this_process();
    struct entry need;
    for (int at = 0; process->has_graphs && at < process->count; at++)
        table_take(&process->table, GRAPH + at, (u64)executable, &need);
    return real(executable);
}
