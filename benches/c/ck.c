/* Concurrency Kit's stack: as it comes, and with its own exponential back-off. */
#include <stdalign.h>
#include <string.h>

#include <ck_backoff.h>
#include <ck_stack.h>

#include "peer.h"

struct node {
    alignas(64) uint64_t words[ENTRY_BYTES / 8];
    ck_stack_entry_t link;
};

struct pool {
    alignas(128) ck_stack_t stack;
    struct node nodes[];
};

CK_STACK_CONTAINER(struct node, link, node_of)

static void *create(size_t entries) {
    size_t bytes = sizeof(struct pool) + entries * sizeof(struct node);
    struct pool *pool = aligned_alloc(alignof(struct pool), bytes);
    REQUIRE(pool);
    memset(pool, 0, bytes);
    ck_stack_init(&pool->stack);
    for (size_t index = 0; index < entries; index++)
        ck_stack_push_spnc(&pool->stack, &pool->nodes[index].link);
    return pool;
}

static inline void *take(struct pool *pool) {
    ck_stack_entry_t *link = ck_stack_pop_mpmc(&pool->stack);
    return link ? node_of(link) : NULL;
}

static inline void put(struct pool *pool, void *entry) {
    ck_stack_push_mpmc(&pool->stack, &((struct node *)entry)->link);
}

DEFINE_LOOPS(eager, take, put)

/* A failed attempt always means a race, because there are more nodes than threads. */
static inline void *take_patiently(struct pool *pool) {
    ck_backoff_t backoff = CK_BACKOFF_INITIALIZER;
    ck_stack_entry_t *link;
    while (!ck_stack_trypop_mpmc(&pool->stack, &link))
        ck_backoff_eb(&backoff);
    return node_of(link);
}

static inline void put_patiently(struct pool *pool, void *entry) {
    ck_backoff_t backoff = CK_BACKOFF_INITIALIZER;
    while (!ck_stack_trypush_mpmc(&pool->stack, &((struct node *)entry)->link))
        ck_backoff_eb(&backoff);
}

DEFINE_LOOPS(patient, take_patiently, put_patiently)

const struct pool_peer peer_ck = {create,      free,       join_directly, leave_directly,
                                  eager_cycle, eager_fill, eager_drain};
const struct pool_peer peer_ck_backoff = {create,        free,         join_directly, leave_directly,
                                          patient_cycle, patient_fill, patient_drain};
