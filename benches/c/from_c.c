/* pinlane's C API and mimalloc, as a C program calls each. mimalloc is linked in, so its calls are
 * direct. Ours go through pointers into the shared library that users install. */
#include <dlfcn.h>

#include <pinlane.h>

#include "peer.h"

#define FUNCTIONS(each)                                                              \
    each(pinlane_domain_create) each(pinlane_pool_create) each(pinlane_pool_destroy) \
    each(pinlane_cache_create) each(pinlane_cache_destroy) each(pinlane_cache_take)  \
    each(pinlane_cache_put)

#define DECLARE(name) __typeof__(name) *name;
static struct {
    FUNCTIONS(DECLARE)
} library;

static pinlane_domain *host;

/* Returns null, or why it failed. */
const char *peer_pinlane_load(const char *path) {
    void *handle = dlopen(path, RTLD_NOW);
    if (!handle)
        return dlerror();
#define FIND(name) REQUIRE(library.name = dlsym(handle, #name));
    FUNCTIONS(FIND)
    pinlane_domain_options options = {.struct_size = sizeof options, .kind = PINLANE_DOMAIN_HOST};
    REQUIRE(library.pinlane_domain_create(&options, &host) == 0);
    return NULL;
}

static void *create(size_t entries) {
    pinlane_memory_options memory = {
        .struct_size = sizeof memory, .domains = &host, .domain_count = 1};
    pinlane_pool_options options = {.struct_size = sizeof options, .entry_size = ENTRY_BYTES,
                                    .memory = &memory, .initial = entries};
    pinlane_pool *pool;
    REQUIRE(library.pinlane_pool_create(&options, &pool) == 0);
    return pool;
}

static void destroy(void *pool) { REQUIRE(library.pinlane_pool_destroy(pool) == 0); }

static void *join(void *pool) {
    pinlane_cache *cache;
    REQUIRE(library.pinlane_cache_create(pool, &cache) == 0);
    return cache;
}

static void leave(void *cache) { REQUIRE(library.pinlane_cache_destroy(cache) == 0); }

/* These are `DEFINE_LOOPS`, for a handle that is not the address. */
static inline pinlane_buffer *take(void *cache, uint64_t word) {
    pinlane_buffer *buffer;
    REQUIRE(library.pinlane_cache_take(cache, &buffer) == 0);
    *(uint64_t *)buffer->address = word;
    return buffer;
}

static void cycle(void *cache, uint64_t count) {
    for (uint64_t word = 0; word < count; word++) {
        pinlane_buffer *buffer = take(cache, word);
        BLACK_BOX(buffer);
        REQUIRE(library.pinlane_cache_put(cache, buffer) == 0);
    }
}

static void fill(void *cache, void **held, size_t count) {
    for (size_t word = 0; word < count; word++)
        held[word] = take(cache, word);
}

static void drain(void *cache, void **held, size_t count) {
    for (size_t index = 0; index < count; index++)
        REQUIRE(library.pinlane_cache_put(cache, held[index]) == 0);
}

const struct pool_peer peer_pinlane = {create, destroy, join, leave, cycle, fill, drain};

/* The `mimalloc` crate builds these, and installs no header. */
void *mi_malloc(size_t size);
void mi_free(void *block);

static void *create_nothing(size_t entries) {
    (void)entries;
    return NULL;
}

#define MI_TAKE(way) ((void)(way), mi_malloc(ENTRY_BYTES))
#define MI_PUT(way, block) ((void)(way), mi_free(block))
DEFINE_LOOPS(mi, MI_TAKE, MI_PUT)

const struct pool_peer peer_mimalloc = {
    create_nothing, leave_directly, join_directly, leave_directly, mi_cycle, mi_fill, mi_drain};
