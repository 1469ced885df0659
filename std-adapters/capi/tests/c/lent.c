// Loans and the registration cache.
#define _GNU_SOURCE
#include "check.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LENGTH = 1 << 16 };

static char *map(void *at) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    char *bytes = mmap(at, LENGTH, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(bytes != MAP_FAILED);
    return bytes;
}

static pinlane_key key_of(const pinlane_buffer *buffer, const pinlane_domain *domain) {
    SIZED(pinlane_key, key, .base = 0);
    char packed[PINLANE_PACKED_KEY_SIZE];
    OK(pinlane_key_pack(buffer, domain, packed, sizeof packed));
    OK(pinlane_key_unpack(domain, packed, sizeof packed, &key));
    return key;
}

static pinlane_regcache_stats count(const pinlane_regcache *cache) {
    SIZED(pinlane_regcache_stats, stats, .hits = 0);
    OK(pinlane_regcache_query(cache, &stats));
    return stats;
}

static void use(pinlane_regcache *cache, char *address, size_t length) {
    pinlane_buffer *buffer;
    OK(pinlane_regcache_get(cache, address, length, 0, NULL, &buffer));
    CHECK(buffer->address == address && buffer->length == length);
    OK(pinlane_regcache_put(cache, buffer));
}

static void a_loan_registers_once_for_views_that_overlap(void) {
    struct nic nic = {0};
    pinlane_domain *domain = nic_domain(&nic, 0);
    char tensor[1001];
    SIZED(pinlane_loan_options, options, .address = tensor + 1, .length = 1000, .domains = &domain,
          .domain_count = 1, .access = PINLANE_ACCESS_REMOTE_READ | PINLANE_ACCESS_READ_ONLY);
    pinlane_loan *loan;
    pinlane_buffer *whole, *part, *extra;
    void *descriptor;
    OK(pinlane_loan_create(&options, &loan));
    OK(pinlane_loan_view(loan, 0, 1000, &whole));
    OK(pinlane_loan_view(loan, 300, 50, &part));
    FAILS(pinlane_loan_view(loan, 300, 701, &extra), ERANGE, "1000");
    FAILS(pinlane_loan_view(loan, 1, SIZE_MAX, &extra), ERANGE, "");
    CHECK(nic.total == 1 && nic.access == options.access);
    CHECK(part->address == tensor + 301 && part->offset == 300 && part->descriptor == tensor + 1);
    CHECK(pinlane_buffer_descriptor(part, domain, &descriptor) == 0 && descriptor == tensor + 1);
    pinlane_key key = key_of(part, domain);
    CHECK(key.base == (uintptr_t)part->address && key.length == 50);

    OK(pinlane_loan_put(loan, whole));
    FAILS(pinlane_loan_put(loan, whole), EALREADY, "come back already");
    FAILS(pinlane_loan_destroy(loan), EBUSY, "1 buffers out");
    FAILS(pinlane_domain_destroy(domain), EBUSY, "pretend-nic");
    OK(pinlane_loan_put(loan, part));
    CHECK(nic.live == 1);
    OK(pinlane_loan_destroy(loan));
    CHECK(nic.live == 0);
    OK(pinlane_domain_destroy(domain));
}

static void a_loan_takes_a_dmabuf_that_covers_it(void) {
    char bytes[100];
    SIZED(pinlane_loan_options, options, .address = bytes, .length = sizeof bytes,
          .flags = PINLANE_LOAN_FLAG_DMABUF, .dmabuf_fd = -1, .dmabuf_offset = 4000);
    pinlane_loan *loan;
    FAILS(pinlane_loan_create(&options, &loan), EBADF, "dmabuf_fd");
    options.dmabuf_fd = memfd_create("dmabuf", 0);
    OK(ftruncate(options.dmabuf_fd, 4096));
    FAILS(pinlane_loan_create(&options, &loan), EOPNOTSUPP, "4096 bytes");
    options.dmabuf_offset = 3996;
    OK(pinlane_loan_create(&options, &loan));
    OK(close(options.dmabuf_fd));
    OK(pinlane_loan_destroy(loan));
}

static void bad_ranges_and_rights_are_refused_and_register_nothing(void) {
    struct nic nic = {0};
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_regcache_options, settings, .domains = &domain, .domain_count = 1, .retention = 3);
    pinlane_regcache *cache;
    pinlane_loan *loan;
    pinlane_buffer *buffer;
    FAILS(pinlane_regcache_create(&settings, &cache), EINVAL, "retention");
    settings.retention = PINLANE_RETAIN_WHILE_IN_USE;
    OK(pinlane_regcache_create(&settings, &cache));
    char *bytes = map(NULL), *hole = bytes + LENGTH - getpagesize();
    const struct {
        char *address;
        size_t length;
        uint32_t access;
        pinlane_domain *device;
        int code;
        const char *text;
    } cases[] = {
        {NULL, 1, 0, NULL, EINVAL, "is null"},
        {bytes, 0, 0, NULL, EINVAL, "empty"},
        {bytes, SIZE_MAX, 0, NULL, EINVAL, "overflow"},
        {hole - 1, 2, 0, NULL, EFAULT, "not all mapped"},
        {bytes, 1, 1, NULL, EINVAL, "unknown bits"},
        {bytes, 1, PINLANE_ACCESS_READ_ONLY | PINLANE_ACCESS_REMOTE_WRITE, NULL, EINVAL, "read-only"},
        {bytes, 1, 0, domain, EINVAL, "no CUDA or HIP domain"},
    };
    // This maps what the cache needs, which might otherwise fill the hole.
    use(cache, bytes, 1);
    OK(munmap(hole, (size_t)getpagesize()));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        SIZED(pinlane_loan_options, options, .address = cases[i].address, .length = cases[i].length,
              .domains = &domain, .domain_count = 1, .access = cases[i].access,
              .device = cases[i].device);
        FAILS(pinlane_loan_create(&options, &loan), cases[i].code, cases[i].text);
        FAILS(pinlane_regcache_get(cache, options.address, options.length, options.access,
                                   options.device, &buffer),
              cases[i].code, cases[i].text);
    }
    CHECK(nic.total == 1 && nic.live == 0);
    OK(pinlane_regcache_destroy(cache));
    OK(pinlane_domain_destroy(domain));
    OK(munmap(bytes, (size_t)(hole - bytes)));
}

static void a_cache_hits_evicts_and_is_invalidated(void) {
    struct nic nic = {0};
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_regcache_options, options, .domains = &domain, .domain_count = 1,
          .retention = PINLANE_RETAIN_UNTIL_INVALIDATED, .max_entries = 2, .max_bytes = 5000);
    pinlane_regcache *cache;
    pinlane_buffer *held, *wider, *extra;
    char *bytes = map(NULL);
    OK(pinlane_regcache_create(&options, &cache));
    use(cache, bytes + 1, 1000);
    use(cache, bytes + 500, 10);
    CHECK(nic.total == 1 && nic.live == 1 && count(cache).hits == 1 && count(cache).bytes == 1000);
    FAILS(pinlane_regcache_get(cache, bytes, 5001, 0, NULL, &extra), EAGAIN, "max_bytes");

    OK(pinlane_regcache_get(cache, bytes + 500, 10, PINLANE_ACCESS_REMOTE_WRITE, NULL, &wider));
    CHECK(nic.total == 2 && key_of(wider, domain).access == PINLANE_ACCESS_REMOTE_WRITE);
    OK(pinlane_regcache_get(cache, bytes + 2000, 10, 0, NULL, &held));
    CHECK(nic.live == 2 && count(cache).evictions == 1 && held->descriptor == bytes + 2000);
    FAILS(pinlane_regcache_get(cache, bytes + 3000, 1, 0, NULL, &extra), EAGAIN, "max_entries");
    FAILS(pinlane_regcache_destroy(cache), EBUSY, "2 buffers out");

    pid_t child = fork();
    if (child == 0) {
        FAILS(pinlane_regcache_get(cache, bytes + 2000, 1, 0, NULL, &extra), ECHILD, "fork");
        OK(pinlane_regcache_destroy(cache));
        CHECK(nic.live == 2);
        // Not exit, at which Valgrind would report what a child must leave alone.
        execl("/bin/true", "true", (char *)NULL);
        _exit(1);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    FAILS(pinlane_regcache_invalidate(cache, bytes + 2009, 1), EBUSY, "still has");
    OK(pinlane_regcache_put(cache, held));
    FAILS(pinlane_regcache_put(cache, held), EALREADY, "come back already");
    OK(pinlane_regcache_put(cache, wider));
    CHECK(nic.live == 1 && count(cache).idle_entries == 1);
    OK(pinlane_regcache_invalidate(cache, bytes, LENGTH));
    CHECK(nic.live == 0 && count(cache).invalidations == 2);
    use(cache, bytes, 1);
    OK(pinlane_regcache_trim(cache));
    CHECK(nic.live == 0);
    use(cache, bytes, 1);
    OK(pinlane_regcache_destroy(cache));
    CHECK(nic.live == 0);
    OK(pinlane_domain_destroy(domain));
    OK(munmap(bytes, LENGTH));
}

void test_lent(void) {
    a_loan_registers_once_for_views_that_overlap();
    a_loan_takes_a_dmabuf_that_covers_it();
    bad_ranges_and_rights_are_refused_and_register_nothing();
    a_cache_hits_evicts_and_is_invalidated();
}

// Valgrind has no userfaultfd, so this is a suite apart.
void test_watched(void) {
    SIZED(pinlane_domain_options, kind, .kind = PINLANE_DOMAIN_LIBFABRIC, .interface = "lo");
    pinlane_domain *domain;
    OK(pinlane_domain_create(&kind, &domain));
    SIZED(pinlane_regcache_options, options, .domains = &domain, .domain_count = 1,
          .retention = PINLANE_RETAIN_WATCHED);
    pinlane_regcache *cache;
    char *bytes = map(NULL);
    OK(pinlane_regcache_create(&options, &cache));
    use(cache, bytes, LENGTH);
    use(cache, bytes, 100);
    CHECK(count(cache).hits == 1 && count(cache).misses == 1);
    use(cache, map(bytes), 100);
    CHECK(count(cache).hits == 1 && count(cache).misses == 2);
    OK(pinlane_regcache_destroy(cache));
    OK(pinlane_domain_destroy(domain));
}

// It leaks on purpose, so it is a suite apart.
void test_lent_for_good(void) {
    static struct nic nic = {.deregister_error = -EIO};
    static char bytes[100];
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_loan_options, terms, .address = bytes, .length = 100, .domains = &domain,
          .domain_count = 1);
    SIZED(pinlane_regcache_options, options, .domains = &domain, .domain_count = 1);
    pinlane_loan *loan;
    pinlane_regcache *cache;
    OK(pinlane_loan_create(&terms, &loan));
    FAILS(pinlane_loan_destroy(loan), ENOTEMPTY, "never free");
    OK(pinlane_regcache_create(&options, &cache));
    use(cache, bytes, 100);
    FAILS(pinlane_regcache_invalidate(cache, bytes, 1), ENOTEMPTY, "never be freed");
    FAILS(pinlane_regcache_destroy(cache), ENOTEMPTY, "failed to deregister");
}
