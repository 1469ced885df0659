/* The registration cache of UCX 1.22, with no limits and no memory hooks, which is its fastest.
 * The library gets a link namespace of its own, because another UCX provides the pool peer. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>

#include <ucs/memory/rcache.h>

#include "peer.h"

struct extent {
    char *start;
    size_t len;
};

struct cache {
    ucs_rcache_t *rcache;
    const struct extent *ranges;
    size_t count, registered;
};

static __typeof__(ucs_rcache_create) *create;
static __typeof__(ucs_rcache_destroy) *destroy;
static __typeof__(ucs_rcache_get) *get;
static __typeof__(ucs_rcache_region_put) *put;

static void load(void) {
    void *library = dlmopen(LM_ID_NEWLM, LIBUCS, RTLD_NOW);
    if (!library)
        fprintf(stderr, "%s\n", dlerror());
    REQUIRE(library);
    REQUIRE(create = dlsym(library, "ucs_rcache_create"));
    REQUIRE(destroy = dlsym(library, "ucs_rcache_destroy"));
    REQUIRE(get = dlsym(library, "ucs_rcache_get"));
    REQUIRE(put = dlsym(library, "ucs_rcache_region_put"));
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

static ucs_status_t on_register(void *cache, ucs_rcache_t *rcache, void *argument,
                                ucs_rcache_region_t *region, uint16_t flags) {
    ((struct cache *)cache)->registered++;
    return UCS_OK;
}

static void on_deregister(void *cache, ucs_rcache_t *rcache, ucs_rcache_region_t *region) {}

static void on_merge(void *cache, ucs_rcache_t *rcache, void *argument,
                     ucs_rcache_region_t *region) {}

static void on_dump(void *cache, ucs_rcache_t *rcache, ucs_rcache_region_t *region, char *text,
                    size_t room) {
    *text = 0;
}

static inline void get_and_put(ucs_rcache_t *rcache, char *start, size_t len) {
    ucs_rcache_region_t *region;
    REQUIRE(get(rcache, start, len, UCS_RCACHE_MIN_ALIGNMENT, PROT_READ, NULL, &region) == UCS_OK);
    BLACK_BOX(region);
    put(rcache, region);
}

struct cache *ucx_cache_create(const struct extent *ranges, size_t count) {
    static const ucs_rcache_ops_t ops = {on_register, on_deregister, on_merge, on_dump};
    if (!create)
        load();
    struct cache *cache = malloc(sizeof *cache);
    REQUIRE(cache);
    *cache = (struct cache){.ranges = ranges, .count = count};
    const ucs_rcache_params_t parameters = {.region_struct_size = sizeof(ucs_rcache_region_t),
                                            .ops = &ops,
                                            .context = cache,
                                            .flags = UCS_RCACHE_FLAG_NO_PFN_CHECK,
                                            .max_regions = ULONG_MAX,
                                            .max_size = SIZE_MAX,
                                            .max_unreleased = SIZE_MAX};
    REQUIRE(create(&parameters, "bench", NULL, &cache->rcache) == UCS_OK);
    for (size_t index = 0; index < count; index++)
        get_and_put(cache->rcache, ranges[index].start, ranges[index].len);
    return cache;
}

void ucx_cache_destroy(struct cache *cache) {
    /* Every timed lookup was a hit. */
    REQUIRE(cache->registered == cache->count);
    destroy(cache->rcache);
    free(cache);
}

static inline size_t below(uint64_t bits, size_t limit) { return (bits & 0xFFFFF) * limit >> 20; }

/* The same sequence as `Ranges::request`. */
void ucx_cache_look_up(const struct cache *cache, uint64_t *saved_state, uint64_t count) {
    uint64_t state = *saved_state;
    while (count--) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        struct extent whole = cache->ranges[below(state >> 44, cache->count)];
        size_t offset = below(state >> 24, whole.len);
        get_and_put(cache->rcache, whole.start + offset, 1 + below(state >> 4, whole.len - offset));
    }
    *saved_state = state;
}
