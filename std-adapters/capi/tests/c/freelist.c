// What a runtime needs in order to put a pool behind its own freelist, which deals in addresses.
#define _DEFAULT_SOURCE
#include "check.h"

#include <sys/mman.h>
#include <unistd.h>

static pinlane_pool *create(pinlane_pool_options options) {
    pinlane_pool *pool;
    options.struct_size = sizeof options;
    OK(pinlane_pool_create(&options, &pool));
    return pool;
}

static size_t capacity(const pinlane_pool *pool) {
    SIZED(pinlane_pool_stats, stats, .chunks = 0);
    OK(pinlane_pool_query(pool, &stats));
    return stats.capacity;
}

static char *entry_alloc(pinlane_pool *pool) {
    pinlane_buffer *buffer;
    return pinlane_pool_take(pool, &buffer) == 0 ? buffer->address : NULL;
}

static int entry_free(pinlane_pool *pool, const char *address) {
    pinlane_buffer *buffer;
    int code = pinlane_pool_find(pool, address, &buffer);
    return code < 0 ? code : pinlane_pool_put(pool, buffer);
}

static void a_buffer_is_found_from_any_of_its_bytes_as_chunks_come_and_go(void) {
    enum { COUNT = 60, SIZE = 100 };
    pinlane_pool *pool = create((pinlane_pool_options){.entry_size = SIZE, .growth_step = 7});
    pinlane_pool *other = plain_pool(1);
    pinlane_buffer *held[COUNT + 11], *found = NULL;
    OK(pinlane_pool_take_many(pool, held, COUNT));
    // Two chunks go, and a larger one then gets their indices, which are not neighbours.
    char *gone = held[7]->address;
    for (int i = 0; i < 7; i++) {
        OK(entry_free(pool, held[7 + i]->address));
        OK(entry_free(pool, (char *)held[28 + i]->address + SIZE - 1));
    }
    FAILS(entry_free(pool, gone), EALREADY, "come back already");
    OK(pinlane_pool_trim(pool));
    CHECK(capacity(pool) == 49);
    FAILS(pinlane_pool_find(pool, gone, &found), ENOENT, "no buffer of");
    OK(pinlane_pool_grow(pool, 22));
    OK(pinlane_pool_take_many(pool, &held[7], 7));
    OK(pinlane_pool_take_many(pool, &held[28], 7));
    OK(pinlane_pool_take_many(pool, &held[COUNT], 11));

    for (int i = 0; i < COUNT + 11; i++) {
        char *address = held[i]->address;
        CHECK(pinlane_pool_find(pool, address, &found) == 0 && found == held[i]);
        CHECK(pinlane_pool_find(pool, address + SIZE - 1, &found) == 0 && found == held[i]);
        FAILS(pinlane_pool_find(pool, address + SIZE, &found), ENOENT, "no buffer of");
        FAILS(pinlane_pool_find(other, address, &found), ENOENT, "\"plain\"");
    }
    FAILS(pinlane_pool_find(pool, NULL, &found), ENOENT, "no buffer of");
    FAILS(pinlane_pool_find(pool, (void *)UINTPTR_MAX, &found), ENOENT, "no buffer of");
    OK(pinlane_pool_put_many(pool, held, COUNT + 11));
    OK(pinlane_pool_destroy(pool));
    OK(pinlane_pool_destroy(other));
}

static void an_initial_count_above_the_cap_is_cut_to_it_on_request(void) {
    SIZED(pinlane_pool_options, options, .entry_size = 1, .initial = 16, .max_entries = 8);
    pinlane_pool *pool;
    FAILS(pinlane_pool_create(&options, &pool), EINVAL, "above the cap");
    options.flags = 4;
    FAILS(pinlane_pool_create(&options, &pool), EINVAL, "unknown bits");
    options.flags = PINLANE_POOL_FLAG_CLAMP_INITIAL;
    pool = create(options);
    for (int i = 0; i < 8; i++)
        CHECK(capacity(pool) == 8 && entry_alloc(pool));
    CHECK(!entry_alloc(pool));
    OK(pinlane_pool_destroy_unchecked(pool));
}

static void chunks_fill_their_pages_on_request_but_keep_to_the_cap(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), per_page = page / 192, cap = 3 * per_page + 2;
    pinlane_pool *pool = create((pinlane_pool_options){
        .entry_size = 150, .initial = 1, .growth_step = 2, .max_entries = cap,
        .flags = PINLANE_POOL_FLAG_FILL_PAGES});
    CHECK(capacity(pool) == per_page);
    for (size_t i = 0; i <= per_page; i++)
        CHECK(entry_alloc(pool));
    CHECK(capacity(pool) == 2 * per_page);
    OK(pinlane_pool_grow(pool, 1));
    CHECK(capacity(pool) == 3 * per_page);
    OK(pinlane_pool_grow(pool, 1));
    SIZED(pinlane_pool_stats, stats, .chunks = 0);
    OK(pinlane_pool_query(pool, &stats));
    CHECK(stats.capacity == cap && stats.reserved_bytes == 4 * page);
    OK(pinlane_pool_destroy_unchecked(pool));
}

struct hooks {
    struct nic nic;
    int live, releases;
};

static int init(void *context, pinlane_buffer *buffer) {
    ((struct hooks *)context)->live++;
    buffer->user = malloc(1);
    return 0;
}

static void fini(void *context, pinlane_buffer *buffer) {
    struct hooks *hooks = context;
    CHECK(hooks->nic.live > 0);
    hooks->live--;
    free(buffer->user);
}

static void release(void *context) {
    struct hooks *hooks = context;
    CHECK(hooks->nic.live == 0);
    hooks->releases++;
}

static void an_unchecked_destroy_finishes_and_deregisters_buffers_that_are_out(void) {
    struct hooks hooks = {.live = 0};
    pinlane_domain *domain = nic_domain(&hooks.nic, 0);
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1);
    pinlane_pool *pool = create((pinlane_pool_options){
        .entry_size = 8, .memory = &memory, .growth_step = 4, .init = init, .fini = fini,
        .context = &hooks});
    pinlane_cache *cache;
    pinlane_buffer *held[12];
    OK(pinlane_cache_create(pool, &cache));
    OK(pinlane_pool_take_many(pool, held, 12));
    OK(pinlane_pool_put_many(pool, held, 5));
    OK(pinlane_pool_trim(pool));
    OK(pinlane_cache_put(cache, held[5]));
    FAILS(pinlane_pool_destroy_unchecked(pool), EBUSY, "1 caches");
    // The refusal took nothing back.
    OK(pinlane_pool_put(pool, held[6]));
    OK(pinlane_cache_destroy(cache));
    FAILS(pinlane_pool_destroy(pool), EBUSY, "5 buffers out");
    CHECK(hooks.live == 8 && hooks.nic.live == 2);
    OK(pinlane_pool_destroy_unchecked(pool));
    CHECK(hooks.live == 0 && hooks.nic.live == 0);
    OK(pinlane_domain_destroy(domain));
}

static void a_pool_on_the_callers_memory_says_when_that_is_free_again(void) {
    struct hooks hooks = {.nic.register_error = -EPERM};
    pinlane_domain *domain = nic_domain(&hooks.nic, 0);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *bytes = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(munmap(bytes + page, page));
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1);
    SIZED(pinlane_pool_options, options, .entry_size = 64, .memory = &memory, .address = bytes + 1,
          .length = page, .release = release, .context = &hooks);
    pinlane_pool *pool;
    FAILS(pinlane_pool_create(&options, &pool), EFAULT, "not all mapped");
    options.length = 63 + 3 * 64;
    FAILS(pinlane_pool_create(&options, &pool), EPERM, "pretend-nic");
    hooks.nic.register_error = 0;
    bytes[64] = 7;
    pool = create(options);
    CHECK(entry_alloc(pool) == bytes + 64 && entry_alloc(pool) && entry_alloc(pool));
    CHECK(!entry_alloc(pool) && hooks.releases == 0);
    OK(entry_free(pool, bytes + 200));
    OK(pinlane_pool_destroy_unchecked(pool));
    CHECK(hooks.releases == 1 && bytes[64] == 7);
    OK(munmap(bytes, page));
    OK(pinlane_domain_destroy(domain));
}

static void ids_come_lowest_first_on_request(uint32_t count) {
    pinlane_ids *ids;
    uint32_t id;
    OK(pinlane_ids_create_lowest_first(count, &ids));
    for (uint32_t step = 1; step < 70; step += 17) {
        for (uint32_t next = 0; next < count; next += step)
            CHECK(pinlane_ids_take(ids, &id) == 0 && id == next);
        FAILS(pinlane_ids_take(ids, &id), EAGAIN, "are out");
        for (uint32_t next = 0; next < count; next += step + 17)
            OK(pinlane_ids_put(ids, next));
    }
    FAILS(pinlane_ids_put(ids, count), ERANGE, "");
    OK(pinlane_ids_destroy(ids));
}

void test_freelist(void) {
    a_buffer_is_found_from_any_of_its_bytes_as_chunks_come_and_go();
    an_initial_count_above_the_cap_is_cut_to_it_on_request();
    chunks_fill_their_pages_on_request_but_keep_to_the_cap();
    an_unchecked_destroy_finishes_and_deregisters_buffers_that_are_out();
    a_pool_on_the_callers_memory_says_when_that_is_free_again();
    ids_come_lowest_first_on_request(0);
    ids_come_lowest_first_on_request(5);
    ids_come_lowest_first_on_request(300);
}
