/* What this process has been charged for, by address or handle. */
#pragma once
#include "system.h"

enum kind {
    EMPTY,
    LINEAR,     /* owner: its context */
    ARRAY,      /* owner: its context */
    CONTEXT,    /* owner: itself. References: one, and one for each cuCtxAttach */
    GROWTH,     /* owner: the context, one of whose limits has grown */
    POOLED,     /* owner: its struct pool */
    PHYSICAL,   /* a VMM handle. owner: its serial number. References: also its mappings */
    MAPPING,    /* owner: the handle that it maps. References: that handle's serial number */
    UNMAPPING,  /* a mapping during the call that ends it, under a key of that call's own */
    GRAPH,      /* plus the device's position: a graph's need there. References: it has run */
};

struct entry {
    u64 key, bytes;
    void *owner;
    uint32_t references;
    uint8_t kind, position;
};

struct table {
    lock lock;
    struct entry *entries;
    size_t capacity, count;
};

/* Each locks the table. `replaced` gets an entry that had the same key, or an empty one. */
bool table_put(struct table *table, struct entry entry, struct entry *replaced);
bool table_get(struct table *table, unsigned kind, u64 key, struct entry *found);
bool table_take(struct table *table, unsigned kind, u64 key, struct entry *found);
/* Takes all that a context or a pool owns. */
void table_take_owned(struct table *table, void *owner, void (*each)(const struct entry *));
