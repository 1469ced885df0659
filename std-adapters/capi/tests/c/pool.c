#include "check.h"

#include <pthread.h>

static void it_grows_by_registered_chunks_up_to_its_cap(void) {
    struct nic nic = {0};
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1);
    SIZED(pinlane_pool_options, options, .entry_size = 100, .memory = &memory, .name = "rx",
          .alignment = 256, .initial = 2, .growth_step = 2, .max_entries = 5);
    pinlane_pool *pool;
    OK(pinlane_pool_create(&options, &pool));
    CHECK(nic.live == 1 && nic.access == 0 && nic.device == -1);
    OK(pinlane_pool_grow(pool, 1));

    pinlane_buffer *held[5], *extra = NULL;
    for (int i = 0; i < 5; i++) {
        OK(pinlane_pool_take(pool, &held[i]));
        CHECK(held[i]->length == 100 && (uintptr_t)held[i]->address % 256 == 0);
        CHECK((char *)held[i]->descriptor + held[i]->offset == held[i]->address);
        memset(held[i]->address, i, 100);
    }
    FAILS(pinlane_pool_take(pool, &extra), EAGAIN, "\"rx\" is at its cap of 5");
    SIZED(pinlane_pool_stats, stats, .chunks = 0);
    OK(pinlane_pool_query(pool, &stats));
    CHECK(!extra && stats.capacity == 5 && stats.chunks == 3 && stats.refused_at_cap == 1);

    FAILS(pinlane_pool_destroy(pool), EBUSY, "5 buffers out");
    FAILS(pinlane_domain_destroy(domain), EBUSY, "pretend-nic");
    for (int i = 0; i < 5; i++) {
        CHECK(((char *)held[i]->address)[99] == i);
        OK(pinlane_pool_put(pool, held[i]));
    }
    CHECK(nic.live == 3);
    OK(pinlane_pool_destroy(pool));
    CHECK(nic.live == 0);
    OK(pinlane_domain_destroy(domain));
}

static void a_double_or_foreign_return_is_refused_on_both_paths(size_t cap) {
    pinlane_pool *pool = plain_pool(cap), *other = plain_pool(cap);
    pinlane_cache *cache;
    pinlane_buffer *ours, *theirs;
    OK(pinlane_cache_create(pool, &cache));
    OK(pinlane_pool_take(other, &theirs));
    FAILS(pinlane_pool_put(pool, theirs), EXDEV, "not one of this pool's");
    FAILS(pinlane_cache_put(cache, theirs), EXDEV, "not one of this pool's");
    OK(pinlane_pool_put(other, theirs));
    for (int cached = 0; cached < 2; cached++) {
        OK(pinlane_cache_take(cache, &ours));
        OK(cached ? pinlane_cache_put(cache, ours) : pinlane_pool_put(pool, ours));
        FAILS(pinlane_pool_put(pool, ours), EALREADY, "come back already");
        FAILS(pinlane_cache_put(cache, ours), EALREADY, "come back already");
    }
    FAILS(pinlane_pool_destroy(pool), EBUSY, "1 caches");

    SIZED(pinlane_pool_stats, stats, .chunks = 0);
    OK(pinlane_cache_flush(cache));
    OK(pinlane_pool_query(pool, &stats));
    CHECK(stats.available == stats.capacity);
    OK(pinlane_cache_destroy(cache));
    OK(pinlane_pool_destroy(pool));
    OK(pinlane_pool_destroy(other));
}

static int init(void *inits_left, pinlane_buffer *buffer) {
    if (--*(int *)inits_left < 0)
        return -ENOSPC;
    buffer->user = malloc(sizeof(void *));
    *(void **)buffer->user = buffer->address;
    return 0;
}

static void fini(void *context, pinlane_buffer *buffer) {
    (void)context;
    free(buffer->user);
}

// Valgrind shows that each `init` has one `fini`.
static void a_failed_growth_is_undone_and_can_be_tried_again(void) {
    struct nic nic = {.register_error = -EPERM};
    int inits_left = 3;
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1);
    SIZED(pinlane_pool_options, options, .entry_size = 8, .memory = &memory, .growth_step = 4,
          .init = init, .fini = fini, .context = &inits_left);
    pinlane_pool *pool;
    pinlane_buffer *buffer;
    OK(pinlane_pool_create(&options, &pool));
    FAILS(pinlane_pool_take(pool, &buffer), EPERM, "pretend-nic: register_region");
    nic.register_error = 0;
    FAILS(pinlane_pool_take(pool, &buffer), ENOSPC, "`init` callback");
    CHECK(nic.total == 1 && nic.live == 0);
    inits_left = 4;
    OK(pinlane_pool_take(pool, &buffer));
    CHECK(*(void **)buffer->user == buffer->address);
    OK(pinlane_pool_put(pool, buffer));
    OK(pinlane_pool_destroy(pool));
    OK(pinlane_domain_destroy(domain));
}

enum { THREADS = 3, HELD = 40 };

static void *churn(void *pool) {
    CHECK(*pinlane_last_error() == 0);
    pinlane_cache *cache;
    pinlane_buffer *held[HELD];
    OK(pinlane_cache_create(pool, &cache));
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < HELD; i++) {
            OK(pinlane_cache_take(cache, &held[i]));
            *(void **)held[i]->address = &held[i];
        }
        for (int i = 0; i < HELD; i++) {
            CHECK(*(void **)held[i]->address == &held[i]);
            OK(pinlane_cache_put(cache, held[i]));
        }
    }
    OK(pinlane_cache_destroy(cache));
    return NULL;
}

static void threads_share_a_pool_but_not_a_last_error(void) {
    pinlane_pool *pool = plain_pool(256);
    pthread_t threads[THREADS];
    FAILS(pinlane_pool_put(pool, NULL), EINVAL, "`buffer` is null");
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, churn, pool));
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    OK(pinlane_pool_destroy(pool));
}

void test_pool(void) {
    it_grows_by_registered_chunks_up_to_its_cap();
    a_double_or_foreign_return_is_refused_on_both_paths(64);
    // With so low a cap, a cache parks nothing.
    a_double_or_foreign_return_is_refused_on_both_paths(2);
    a_failed_growth_is_undone_and_can_be_tried_again();
    threads_share_a_pool_but_not_a_last_error();
}
