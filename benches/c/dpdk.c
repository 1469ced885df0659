/* DPDK's mempool, with a cache of the largest size on each thread. */
#include <pthread.h>
#include <sched.h>

#include <rte_eal.h>
#include <rte_log.h>
#include <rte_mempool.h>

#include "peer.h"

struct way {
    struct rte_mempool *pool;
    struct rte_mempool_cache *cache;
};

/* Memory only: build.rs links no bus or device driver, and these options open no socket. */
static void *start_runtime(void *unused) {
    char lcores[32];
    snprintf(lcores, sizeof lcores, "--lcores=0@%d", sched_getcpu());
    char *arguments[] = {"peers",          lcores,        "--no-huge", "-m", "512", "--no-pci",
                         "--no-telemetry", "--no-shconf", "--log-level=error"};
    rte_openlog_stream(stderr);
    REQUIRE(rte_eal_init(RTE_DIM(arguments), arguments) >= 0);
    return unused;
}

/* The runtime pins the thread that starts it, so it gets one of its own. */
static void start_runtime_aside(void) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, start_runtime, NULL) == 0);
    REQUIRE(pthread_join(thread, NULL) == 0);
}

static void *create(size_t entries) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_runtime_aside);
    struct rte_mempool *pool =
        rte_mempool_create("entries", entries, ENTRY_BYTES, 0, 0, NULL, NULL, NULL, NULL,
                           SOCKET_ID_ANY, RTE_MEMPOOL_F_NO_IOVA_CONTIG);
    REQUIRE(pool);
    return pool;
}

static void destroy(void *pool) { rte_mempool_free(pool); }

/* A cache that the caller holds saves looking up the thread's number on every call. */
static void *join(void *pool) {
    struct way *way = malloc(sizeof *way);
    REQUIRE(way);
    *way = (struct way){pool, rte_mempool_cache_create(RTE_MEMPOOL_CACHE_MAX_SIZE, SOCKET_ID_ANY)};
    REQUIRE(way->cache);
    return way;
}

static void leave(void *opaque) {
    struct way *way = opaque;
    rte_mempool_cache_flush(way->cache, way->pool);
    rte_mempool_cache_free(way->cache);
    free(way);
}

static __rte_always_inline void *take(struct way *way) {
    void *entry;
    return rte_mempool_generic_get(way->pool, &entry, 1, way->cache) == 0 ? entry : NULL;
}

static __rte_always_inline void put(struct way *way, void *entry) {
    rte_mempool_generic_put(way->pool, &entry, 1, way->cache);
}

DEFINE_LOOPS(single, take, put)

static void bulk_fill(void *opaque, void **held, size_t count) {
    struct way *way = opaque;
    REQUIRE(rte_mempool_generic_get(way->pool, held, count, way->cache) == 0);
    for (size_t word = 0; word < count; word++)
        *(uint64_t *)held[word] = word;
}

static void bulk_drain(void *opaque, void **held, size_t count) {
    struct way *way = opaque;
    rte_mempool_generic_put(way->pool, held, count, way->cache);
}

const struct pool_peer peer_dpdk = {create,       destroy,     join,        leave,
                                    single_cycle, single_fill, single_drain};
const struct pool_peer peer_dpdk_bulk = {create,       destroy,   join,      leave,
                                         single_cycle, bulk_fill, bulk_drain};
