/* UCX's mpool, which is for one thread: through the library's calls, and inlined. */
#include <limits.h>

#include <ucs/datastruct/mpool.h>

#include "peer.h"

static void *create(size_t entries) {
    static ucs_mpool_ops_t ops = {.chunk_alloc = ucs_mpool_chunk_malloc,
                                  .chunk_release = ucs_mpool_chunk_free};
    ucs_mpool_t *pool = malloc(sizeof *pool);
    REQUIRE(pool);
    REQUIRE(ucs_mpool_init(pool, 0, ENTRY_BYTES, 0, 64, entries, UINT_MAX, &ops, "entries") ==
            UCS_OK);
    ucs_mpool_grow(pool, entries);
    return pool;
}

static void destroy(void *pool) {
    ucs_mpool_cleanup(pool, 1);
    free(pool);
}

static inline void put_by_call(void *pool, void *entry) {
    (void)pool;
    ucs_mpool_put(entry);
}

DEFINE_LOOPS(called, ucs_mpool_get, put_by_call)

/* UCX inlines these two steps in its own code, from a header that it does not install. The word
 * before an entry links it while it is free, and names its pool while it is out. */
static inline void *take_inlined(ucs_mpool_t *pool) {
    ucs_mpool_elem_t *header = pool->freelist;
    if (__builtin_expect(!header, 0))
        return ucs_mpool_get_grow(pool);
    pool->freelist = header->next;
    header->mpool = pool;
    return header + 1;
}

static inline void put_inlined(void *unused, void *entry) {
    (void)unused;
    ucs_mpool_elem_t *header = (ucs_mpool_elem_t *)entry - 1;
    ucs_mpool_t *pool = header->mpool;
    header->next = pool->freelist;
    pool->freelist = header;
}

DEFINE_LOOPS(inlined, take_inlined, put_inlined)

const struct pool_peer peer_ucx = {create,       destroy,     join_directly, leave_directly,
                                   called_cycle, called_fill, called_drain};
const struct pool_peer peer_ucx_inlined = {create,        destroy,      join_directly, leave_directly,
                                           inlined_cycle, inlined_fill, inlined_drain};
