#include "check.h"

#define NULL_IS_REFUSED(call) FAILS(call, EINVAL, "is null")

static void no_calls(void *context) { CHECK(!context && 0); }

static void every_null_handle_is_refused(void) {
    pinlane_buffer *buffer;
    pinlane_domain *domain;
    pinlane_pool *pool;
    pinlane_cache *cache;
    pinlane_slots *slots;
    pinlane_staging *staging;
    pinlane_engine *engine;
    pinlane_lane *lane;
    pinlane_counter *counter;
    pinlane_outcome outcome;
    uint32_t id;
    NULL_IS_REFUSED(pinlane_domain_create(NULL, &domain));
    NULL_IS_REFUSED(pinlane_domain_create_borrowed(NULL, &domain));
    NULL_IS_REFUSED(pinlane_domain_create_custom(NULL, &domain));
    NULL_IS_REFUSED(pinlane_domain_exclusively(NULL, no_calls, NULL));
    NULL_IS_REFUSED(pinlane_domain_destroy(NULL));
    NULL_IS_REFUSED(pinlane_buffer_descriptor(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_key_pack(NULL, NULL, NULL, 64));
    NULL_IS_REFUSED(pinlane_key_unpack(NULL, NULL, 64, NULL));
    NULL_IS_REFUSED(pinlane_pool_create(NULL, &pool));
    NULL_IS_REFUSED(pinlane_pool_take(NULL, &buffer));
    NULL_IS_REFUSED(pinlane_pool_put(NULL, NULL));
    NULL_IS_REFUSED(pinlane_pool_grow(NULL, 1));
    NULL_IS_REFUSED(pinlane_pool_trim(NULL));
    NULL_IS_REFUSED(pinlane_pool_destroy_unchecked(NULL));
    NULL_IS_REFUSED(pinlane_pool_find(NULL, NULL, &buffer));
    NULL_IS_REFUSED(pinlane_pool_take_many(NULL, &buffer, 1));
    NULL_IS_REFUSED(pinlane_pool_put_many(NULL, NULL, 0));
    NULL_IS_REFUSED(pinlane_pool_put_after(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_slots_put_after(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_staging_put_after(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_stream_create(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_stream_destroy(NULL));
    NULL_IS_REFUSED(pinlane_loan_create(NULL, NULL));
    NULL_IS_REFUSED(pinlane_loan_destroy(NULL));
    NULL_IS_REFUSED(pinlane_loan_view(NULL, 0, 0, &buffer));
    NULL_IS_REFUSED(pinlane_loan_put(NULL, NULL));
    NULL_IS_REFUSED(pinlane_loan_put_after(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_regcache_create(NULL, NULL));
    NULL_IS_REFUSED(pinlane_regcache_destroy(NULL));
    NULL_IS_REFUSED(pinlane_regcache_get(NULL, &id, 1, 0, NULL, &buffer));
    NULL_IS_REFUSED(pinlane_regcache_put(NULL, NULL));
    NULL_IS_REFUSED(pinlane_regcache_put_after(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_regcache_invalidate(NULL, NULL, 1));
    NULL_IS_REFUSED(pinlane_regcache_trim(NULL));
    NULL_IS_REFUSED(pinlane_regcache_query(NULL, NULL));
    NULL_IS_REFUSED(pinlane_ids_create_lowest_first(1, NULL));
    NULL_IS_REFUSED(pinlane_engine_submit(NULL, NULL, NULL, 0, NULL));
    NULL_IS_REFUSED(pinlane_pool_trim_unchecked(NULL));
    NULL_IS_REFUSED(pinlane_pool_query(NULL, NULL));
    NULL_IS_REFUSED(pinlane_pool_destroy(NULL));
    NULL_IS_REFUSED(pinlane_cache_create(NULL, &cache));
    NULL_IS_REFUSED(pinlane_cache_take(NULL, &buffer));
    NULL_IS_REFUSED(pinlane_cache_put(NULL, NULL));
    NULL_IS_REFUSED(pinlane_cache_flush(NULL));
    NULL_IS_REFUSED(pinlane_cache_destroy(NULL));
    NULL_IS_REFUSED(pinlane_slots_create(NULL, &slots));
    NULL_IS_REFUSED(pinlane_slots_take(NULL, 0, PINLANE_SEND, 1, &buffer));
    NULL_IS_REFUSED(pinlane_slots_put(NULL, NULL));
    NULL_IS_REFUSED(pinlane_slots_destroy(NULL));
    NULL_IS_REFUSED(pinlane_staging_create(NULL, &staging));
    NULL_IS_REFUSED(pinlane_staging_take(NULL, 1, 0, &buffer));
    NULL_IS_REFUSED(pinlane_staging_put(NULL, NULL));
    NULL_IS_REFUSED(pinlane_staging_trim(NULL));
    NULL_IS_REFUSED(pinlane_staging_trim_unchecked(NULL));
    NULL_IS_REFUSED(pinlane_staging_query(NULL, NULL));
    NULL_IS_REFUSED(pinlane_staging_destroy(NULL));
    NULL_IS_REFUSED(pinlane_ids_create(1, NULL));
    NULL_IS_REFUSED(pinlane_ids_take(NULL, &id));
    NULL_IS_REFUSED(pinlane_ids_put(NULL, 0));
    NULL_IS_REFUSED(pinlane_ids_destroy(NULL));
    NULL_IS_REFUSED(pinlane_engine_create(NULL, &engine));
    NULL_IS_REFUSED(pinlane_engine_attach(NULL, NULL));
    NULL_IS_REFUSED(pinlane_engine_poll(NULL));
    NULL_IS_REFUSED(pinlane_engine_wake(NULL, 0));
    NULL_IS_REFUSED(pinlane_engine_drain(NULL, 0));
    NULL_IS_REFUSED(pinlane_engine_shutdown(NULL, 0));
    NULL_IS_REFUSED(pinlane_engine_destroy(NULL));
    NULL_IS_REFUSED(pinlane_lane_create(NULL, PINLANE_SEND, 0, &lane));
    NULL_IS_REFUSED(pinlane_lane_submit(NULL, NULL, NULL));
    NULL_IS_REFUSED(pinlane_lane_reset(NULL));
    NULL_IS_REFUSED(pinlane_lane_destroy(NULL));
    NULL_IS_REFUSED(pinlane_counter_create(NULL, &counter));
    NULL_IS_REFUSED(pinlane_counter_release(NULL, 1));
    NULL_IS_REFUSED(pinlane_counter_destroy(NULL));
    NULL_IS_REFUSED(pinlane_ticket_wait(NULL, 0, &outcome));
    NULL_IS_REFUSED(pinlane_ticket_cancel(NULL));
    NULL_IS_REFUSED(pinlane_ticket_release(NULL));
}

static void a_null_output_or_field_is_refused_and_nothing_is_lost(void) {
    pinlane_pool *pool = plain_pool(64);
    pinlane_cache *cache;
    pinlane_domain *domain = NULL;
    pinlane_buffer *buffer;
    NULL_IS_REFUSED(pinlane_cache_create(pool, NULL));
    OK(pinlane_cache_create(pool, &cache));
    OK(pinlane_cache_take(cache, &buffer));
    OK(pinlane_cache_put(cache, buffer));
    NULL_IS_REFUSED(pinlane_cache_take(cache, NULL));
    NULL_IS_REFUSED(pinlane_cache_put(cache, NULL));
    NULL_IS_REFUSED(pinlane_pool_take(pool, NULL));
    NULL_IS_REFUSED(pinlane_pool_query(pool, NULL));
    OK(pinlane_cache_destroy(cache));
    OK(pinlane_pool_destroy(pool));

    SIZED(pinlane_custom_options, custom, .name = "no callbacks");
    SIZED(pinlane_borrowed_options, borrowed, .domain = NULL);
    SIZED(pinlane_memory_options, memory, .domain_count = 1);
    SIZED(pinlane_pool_options, options, .entry_size = 1, .memory = &memory);
    NULL_IS_REFUSED(pinlane_domain_create_custom(&custom, &domain));
    NULL_IS_REFUSED(pinlane_domain_create_borrowed(&borrowed, &domain));
    NULL_IS_REFUSED(pinlane_pool_create(&options, &pool));
    memory.domains = &domain;
    NULL_IS_REFUSED(pinlane_pool_create(&options, &pool));
}

static void a_bad_option_is_named(void) {
    pinlane_pool *pool;
    pinlane_domain *domain;
    pinlane_engine *engine;
    SIZED(pinlane_memory_options, memory, .flags = 2);
    SIZED(pinlane_pool_options, options, .entry_size = 0);
    SIZED(pinlane_domain_options, kind, .kind = 99);
    SIZED(pinlane_engine_options, idle, .idle = 99);
    FAILS(pinlane_pool_create(&options, &pool), EINVAL, "`entry_size` is 0");
    options.entry_size = SIZE_MAX;
    FAILS(pinlane_pool_create(&options, &pool), EINVAL, "overflows");
    options.memory = &memory;
    FAILS(pinlane_pool_create(&options, &pool), EINVAL, "`memory->flags` has the unknown bits 0x2");
    FAILS(pinlane_domain_create(&kind, &domain), EINVAL, "`kind`");
    FAILS(pinlane_engine_create(&idle, &engine), EINVAL, "`idle`");

    kind.kind = PINLANE_DOMAIN_HOST;
    OK(pinlane_domain_create(&kind, &domain));
    memory.flags = 0;
    memory.device = domain;
    FAILS(pinlane_pool_create(&options, &pool), EINVAL, "no CUDA or HIP domain");
    FAILS(pinlane_domain_exclusively(domain, no_calls, NULL), EINVAL, "not a borrowed");
    OK(pinlane_domain_destroy(domain));
}

// On the heap and no longer than they say, so that Valgrind sees any access past the end.
static void older_and_shorter_structs_work(void) {
    size_t *options = malloc(2 * sizeof(size_t)), *stats = malloc(2 * sizeof(size_t));
    options[0] = stats[0] = 2 * sizeof(size_t);
    options[1] = 4096;
    pinlane_pool *pool;
    OK(pinlane_pool_create((void *)options, &pool));
    OK(pinlane_pool_grow(pool, 3));
    OK(pinlane_pool_query(pool, (void *)stats));
    CHECK(stats[0] == 2 * sizeof(size_t) && stats[1] == 3);
    OK(pinlane_pool_destroy(pool));

    const size_t never_set[] = {0, 4, 12, 8192, SIZE_MAX};
    for (size_t i = 0; i < sizeof never_set / sizeof *never_set; i++) {
        options[0] = never_set[i];
        FAILS(pinlane_pool_create((void *)options, &pool), EINVAL, "`options->struct_size`");
    }
    free(options);
    free(stats);
}

static void newer_and_longer_structs_work_unless_they_ask_for_more(void) {
    struct {
        pinlane_pool_options known;
        uint64_t added;
    } options = {{.struct_size = sizeof options, .entry_size = 64, .initial = 3}, 1};
    struct {
        pinlane_pool_stats known;
        uint64_t added;
    } stats = {{.struct_size = sizeof stats}, 1};
    pinlane_pool *pool;
    FAILS(pinlane_pool_create(&options.known, &pool), E2BIG, pinlane_version());
    options.added = 0;
    OK(pinlane_pool_create(&options.known, &pool));
    OK(pinlane_pool_query(pool, &stats.known));
    CHECK(stats.known.struct_size == sizeof stats && stats.known.capacity == 3 && stats.added == 0);
    OK(pinlane_pool_destroy(pool));
}

void test_arguments(void) {
    every_null_handle_is_refused();
    a_null_output_or_field_is_refused_and_nothing_is_lost();
    a_bad_option_is_named();
    older_and_shorter_structs_work();
    newer_and_longer_structs_work_unless_they_ask_for_more();
}
