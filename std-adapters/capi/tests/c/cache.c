// The inline functions and the bulk calls.
#include "check.h"

#include <pthread.h>

static size_t free_outside_caches(const pinlane_pool *pool) {
    SIZED(pinlane_pool_stats, stats, .chunks = 0);
    OK(pinlane_pool_query(pool, &stats));
    return stats.available;
}

static void the_inline_functions_make_every_check(void) {
    pinlane_pool *pool = plain_pool(256), *other = plain_pool(256);
    SIZED(pinlane_staging_options, options, .segment_size = 1 << 16);
    pinlane_staging *staging;
    pinlane_cache *cache, *second;
    pinlane_buffer *ours, *again, *theirs, *block;
    OK(pinlane_staging_create(&options, &staging));
    OK(pinlane_staging_take(staging, 8, 0, &block));
    OK(pinlane_pool_take(other, &theirs));
    OK(pinlane_cache_create(pool, &cache));
    OK(pinlane_cache_create(pool, &second));
    for (int round = 0; round < 3; round++) {
        OK(pinlane_cache_take_inline(cache, &ours));
        FAILS(pinlane_cache_take_inline(NULL, &again), EINVAL, "is null");
        FAILS(pinlane_cache_take_inline(cache, NULL), EINVAL, "is null");
        FAILS(pinlane_cache_put_inline(NULL, ours), EINVAL, "is null");
        FAILS(pinlane_cache_put_inline(cache, NULL), EINVAL, "is null");
        FAILS(pinlane_cache_put_inline(cache, theirs), EXDEV, "not one of this pool's");
        FAILS(pinlane_cache_put_inline(cache, block), EXDEV, "not one of this pool's");
        FAILS(pinlane_staging_put(staging, ours), EXDEV, "not one of this pool's");
        OK(pinlane_cache_put_inline(cache, ours));
        FAILS(pinlane_cache_put_inline(cache, ours), EALREADY, "come back already");
        FAILS(pinlane_cache_put_inline(second, ours), EALREADY, "come back already");
        FAILS(pinlane_cache_put(cache, ours), EALREADY, "come back already");
        FAILS(pinlane_pool_put(pool, ours), EALREADY, "come back already");
        OK(pinlane_cache_take(cache, &again));
        CHECK(again == ours);
        OK(pinlane_cache_put_inline(cache, again));
    }
    // So the last round ran in the header's code.
    CHECK(((pinlane_cache_front *)(void *)cache)->count > 0);
    OK(pinlane_cache_destroy(cache));
    OK(pinlane_cache_destroy(second));
    OK(pinlane_pool_put(other, theirs));
    OK(pinlane_staging_put(staging, block));
    OK(pinlane_staging_destroy(staging));
    OK(pinlane_pool_destroy(pool));
    OK(pinlane_pool_destroy(other));
}

// Each way in and out, at random, with every buffer accounted for after each step.
static void a_cache_loses_and_doubles_nothing_and_parks_two_magazines_at_most(size_t magazine) {
    enum { ALL = 400 };
    SIZED(pinlane_pool_options, options, .entry_size = 8, .initial = ALL, .max_entries = ALL,
          .magazine_size = magazine);
    pinlane_pool *pool;
    pinlane_cache *cache;
    pinlane_buffer *held[ALL];
    size_t count = 0;
    OK(pinlane_pool_create(&options, &pool));
    OK(pinlane_cache_create(pool, &cache));
    for (uint32_t step = 0, seed = 1; step < 120; step++) {
        seed = seed * 1103515245 + 12345;
        size_t way = (seed >> 8) % 3, target = seed >> 30 ? (seed >> 12) % ALL : count + 1;
        for (size_t next; count < target && target <= ALL; count = next) {
            next = way == 2 ? target : count + 1;
            OK(way == 0   ? pinlane_cache_take_inline(cache, &held[count])
               : way == 1 ? pinlane_cache_take(cache, &held[count])
                          : pinlane_cache_take_many(cache, &held[count], target - count));
            for (size_t i = count; i < next; i++)
                *(size_t *)held[i]->address = i;
        }
        for (size_t i = 0; i < count; i++)
            CHECK(*(size_t *)held[i]->address == i);
        for (size_t next; count > target; count = next) {
            next = way == 2 ? target : count - 1;
            OK(way == 0   ? pinlane_cache_put_inline(cache, held[next])
               : way == 1 ? pinlane_cache_put(cache, held[next])
                          : pinlane_cache_put_many(cache, &held[next], count - next));
        }
        CHECK(ALL - count - free_outside_caches(pool) <= 2 * magazine);
    }
    OK(pinlane_cache_put_many(cache, held, count));
    OK(pinlane_cache_flush(cache));
    CHECK(free_outside_caches(pool) == ALL);
    OK(pinlane_cache_destroy(cache));
    OK(pinlane_pool_destroy(pool));
}

static void idle_caches_leave_half_of_a_capped_pool(void) {
    enum { CAP = 256, CACHES = 12, USED = 40 };
    pinlane_pool *pool = plain_pool(CAP);
    pinlane_cache *caches[CACHES];
    pinlane_buffer *held[CAP];
    for (int i = 0; i < CACHES; i++) {
        OK(pinlane_cache_create(pool, &caches[i]));
        for (int j = 0; j < USED; j++)
            OK(pinlane_cache_take_inline(caches[i], &held[j]));
        for (int j = 0; j < USED; j++)
            OK(pinlane_cache_put_inline(caches[i], held[j]));
    }
    OK(pinlane_pool_take_many(pool, held, CAP / 2));
    OK(pinlane_pool_put_many(pool, held, CAP / 2));
    for (int i = 0; i < CACHES; i++)
        OK(pinlane_cache_destroy(caches[i]));
    OK(pinlane_pool_destroy(pool));
}

static void a_bulk_call_does_all_or_nothing(int cached) {
    pinlane_pool *pool = plain_pool(64), *other = plain_pool(1);
    pinlane_cache *cache;
    pinlane_buffer *held[65], *theirs;
    OK(pinlane_cache_create(pool, &cache));
    OK(pinlane_pool_take(other, &theirs));
#define BULK(call, ...) \
    (cached ? pinlane_cache_##call(cache, __VA_ARGS__) : pinlane_pool_##call(pool, __VA_ARGS__))
    OK(BULK(take_many, NULL, 0));
    OK(BULK(put_many, NULL, 0));
    FAILS(BULK(take_many, NULL, 1), EINVAL, "is null");
    FAILS(BULK(take_many, held, SIZE_MAX), EINVAL, "elements");
    FAILS(BULK(take_many, held, 65), EAGAIN, "at its cap");
    OK(BULK(take_many, held, 64));
    held[64] = held[3];
    FAILS(BULK(put_many, held, 65), EALREADY, "come back already");
    held[64] = theirs;
    FAILS(BULK(put_many, held, 65), EXDEV, "not one of this pool's");
    held[64] = NULL;
    FAILS(BULK(put_many, held, 65), EINVAL, "is null");
    CHECK(free_outside_caches(pool) == 0);
    OK(BULK(put_many, held, 64));
    OK(pinlane_cache_destroy(cache));
    OK(pinlane_pool_put(other, theirs));
    OK(pinlane_pool_destroy(pool));
    OK(pinlane_pool_destroy(other));
}

enum { CONTESTED = 200 };

struct contest {
    pinlane_pool *pool;
    pinlane_buffer *buffers[CONTESTED];
};

static void *put_all(void *argument) {
    struct contest *contest = argument;
    uintptr_t won = 0;
    for (int i = 0; i < CONTESTED; i++) {
        int code = pinlane_pool_put(contest->pool, contest->buffers[i]);
        CHECK(code == 0 || code == -EALREADY);
        won += code == 0;
    }
    return (void *)won;
}

static void of_two_threads_that_return_a_buffer_one_succeeds(void) {
    struct contest contest = {.pool = plain_pool(CONTESTED)};
    pthread_t other;
    void *theirs;
    OK(pinlane_pool_take_many(contest.pool, contest.buffers, CONTESTED));
    OK(pthread_create(&other, NULL, put_all, &contest));
    uintptr_t ours = (uintptr_t)put_all(&contest);
    OK(pthread_join(other, &theirs));
    CHECK(ours + (uintptr_t)theirs == CONTESTED && free_outside_caches(contest.pool) == CONTESTED);
    OK(pinlane_pool_destroy(contest.pool));
}

void test_cache(void) {
    the_inline_functions_make_every_check();
    a_cache_loses_and_doubles_nothing_and_parks_two_magazines_at_most(1);
    a_cache_loses_and_doubles_nothing_and_parks_two_magazines_at_most(20);
    a_cache_loses_and_doubles_nothing_and_parks_two_magazines_at_most(100);
    idle_caches_leave_half_of_a_capped_pool();
    a_bulk_call_does_all_or_nothing(0);
    a_bulk_call_does_all_or_nothing(1);
    of_two_threads_that_return_a_buffer_one_succeeds();
}
