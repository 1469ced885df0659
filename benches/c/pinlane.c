/* pinlane's C API, as a C program calls it: linked in, as mimalloc is, or with SHARED defined,
 * through pointers into the shared library. With INLINE, it uses the header's inline functions. */
#include <dlfcn.h>

#include <pinlane.h>

#include "peer.h"

#ifdef SHARED
#define PEER peer_pinlane_shared
#define CALL(name) library.name

#define FUNCTIONS(each)                                                              \
    each(pinlane_domain_create) each(pinlane_pool_create) each(pinlane_pool_destroy) \
    each(pinlane_cache_create) each(pinlane_cache_destroy) each(pinlane_cache_take)  \
    each(pinlane_cache_put)

#define DECLARE(name) __typeof__(name) *name;
static struct {
    FUNCTIONS(DECLARE)
} library;

/* Returns null, or why it failed. */
const char *peer_pinlane_load(const char *path) {
    void *handle = dlopen(path, RTLD_NOW);
    if (!handle)
        return dlerror();
#define FIND(name) REQUIRE(library.name = dlsym(handle, #name));
    FUNCTIONS(FIND)
    return NULL;
}
#else
#define PEER peer_pinlane
#define CALL(name) name
#endif

#ifdef INLINE
#define TAKE pinlane_cache_take_inline
#define PUT pinlane_cache_put_inline
#else
#define TAKE CALL(pinlane_cache_take)
#define PUT CALL(pinlane_cache_put)
#endif

static void *create(size_t entries) {
    static pinlane_domain *host;
    pinlane_domain_options domain = {.struct_size = sizeof domain, .kind = PINLANE_DOMAIN_HOST};
    REQUIRE(host || CALL(pinlane_domain_create)(&domain, &host) == 0);
    pinlane_memory_options memory = {
        .struct_size = sizeof memory, .domains = &host, .domain_count = 1};
    pinlane_pool_options options = {.struct_size = sizeof options, .entry_size = ENTRY_BYTES,
                                    .memory = &memory, .initial = entries};
    pinlane_pool *pool;
    REQUIRE(CALL(pinlane_pool_create)(&options, &pool) == 0);
    return pool;
}

static void destroy(void *pool) { REQUIRE(CALL(pinlane_pool_destroy)(pool) == 0); }

static void *join(void *pool) {
    pinlane_cache *cache;
    REQUIRE(CALL(pinlane_cache_create)(pool, &cache) == 0);
    return cache;
}

static void leave(void *cache) { REQUIRE(CALL(pinlane_cache_destroy)(cache) == 0); }

/* These are `DEFINE_LOOPS`, for a handle that is not the address. */
static inline pinlane_buffer *take(void *cache, uint64_t word) {
    pinlane_buffer *buffer;
    REQUIRE(TAKE(cache, &buffer) == 0);
    *(uint64_t *)buffer->address = word;
    return buffer;
}

static void cycle(void *cache, uint64_t count) {
    for (uint64_t word = 0; word < count; word++) {
        pinlane_buffer *buffer = take(cache, word);
        BLACK_BOX(buffer);
        REQUIRE(PUT(cache, buffer) == 0);
    }
}

static void fill(void *cache, void **held, size_t count) {
    for (size_t word = 0; word < count; word++)
        held[word] = take(cache, word);
}

static void drain(void *cache, void **held, size_t count) {
    for (size_t index = 0; index < count; index++)
        REQUIRE(PUT(cache, held[index]) == 0);
}

const struct pool_peer PEER = {create, destroy, join, leave, cycle, fill, drain};
