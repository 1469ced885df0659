/* mimalloc, as a C program that has linked it in calls it. */
#include "peer.h"

/* The `mimalloc` crate builds these, and installs no header. */
void *mi_malloc_small(size_t size);
void mi_free(void *block);

static void *create_nothing(size_t entries) {
    (void)entries;
    return NULL;
}

#define MI_TAKE(way) ((void)(way), mi_malloc_small(ENTRY_BYTES))
#define MI_PUT(way, block) ((void)(way), mi_free(block))
DEFINE_LOOPS(mi, MI_TAKE, MI_PUT)

const struct pool_peer peer_mimalloc = {
    create_nothing, leave_directly, join_directly, leave_directly, mi_cycle, mi_fill, mi_drain};
