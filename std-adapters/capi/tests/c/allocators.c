#define _POSIX_C_SOURCE 200809L
#include "check.h"

#include <sys/wait.h>
#include <unistd.h>

static void ids_are_unique_and_come_back_once(void) {
    pinlane_ids *ids;
    uint32_t first, second, third;
    FAILS(pinlane_ids_create(SIZE_MAX, &ids), EINVAL, "above the limit");
    OK(pinlane_ids_create(2, &ids));
    OK(pinlane_ids_take(ids, &first));
    OK(pinlane_ids_take(ids, &second));
    CHECK(first + second == 1);
    FAILS(pinlane_ids_take(ids, &third), EAGAIN, "all 2 ids");
    OK(pinlane_ids_put(ids, first));
    FAILS(pinlane_ids_put(ids, first), EALREADY, "already free");
    FAILS(pinlane_ids_put(ids, 2), ERANGE, "out of range");
    OK(pinlane_ids_take(ids, &third));
    CHECK(third == first);
    OK(pinlane_ids_destroy(ids));
}

static void slots_share_one_region(void) {
    struct nic nic = {0};
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1);
    SIZED(pinlane_slots_options, options, .memory = &memory, .channels = 2, .slots = 4,
          .slot_size = 1024);
    pinlane_slots *slots;
    pinlane_buffer *send, *receive, *extra;
    OK(pinlane_slots_create(&options, &slots));
    OK(pinlane_slots_take(slots, 1, PINLANE_SEND, 3000, &send));
    FAILS(pinlane_slots_take(slots, 1, PINLANE_SEND, 1, &extra), EAGAIN, "no free run");
    FAILS(pinlane_slots_take(slots, 0, PINLANE_SEND, 4097, &extra), EMSGSIZE, "4096");
    FAILS(pinlane_slots_take(slots, 2, PINLANE_SEND, 1, &extra), EINVAL, "no channel 2");
    FAILS(pinlane_slots_take(slots, 0, 7, 1, &extra), EINVAL, "direction");
    OK(pinlane_slots_take(slots, 1, PINLANE_RECEIVE, 1, &receive));
    CHECK(nic.total == 1 && nic.access == 0);
    CHECK(send->length == 3000 && send->offset != receive->offset);
    CHECK((char *)receive->descriptor + send->offset == send->address);
    memset(send->address, 1, send->length);

    FAILS(pinlane_slots_destroy(slots), EBUSY, "2 buffers out");
    OK(pinlane_slots_put(slots, send));
    FAILS(pinlane_slots_put(slots, send), EALREADY, "come back already");
    OK(pinlane_slots_take(slots, 1, PINLANE_SEND, 4096, &send));
    OK(pinlane_slots_put(slots, send));
    OK(pinlane_slots_put(slots, receive));
    OK(pinlane_slots_destroy(slots));
    CHECK(nic.live == 0);
    OK(pinlane_domain_destroy(domain));
}

static void staging_gives_any_size_under_its_cap(void) {
    SIZED(pinlane_staging_options, options, .segment_size = 1 << 20, .max_bytes = 1 << 20);
    SIZED(pinlane_staging_stats, stats, .segments = 0);
    pinlane_staging *staging;
    pinlane_buffer *large, *page, *extra;
    OK(pinlane_staging_create(&options, &staging));
    OK(pinlane_staging_take(staging, 600000, 0, &large));
    OK(pinlane_staging_take(staging, 10, 4096, &page));
    CHECK(large->length == 600000 && !large->descriptor && (uintptr_t)page->address % 4096 == 0);
    memset(large->address, 1, large->length);
    FAILS(pinlane_staging_take(staging, 600000, 0, &extra), EAGAIN, "under the cap");
    FAILS(pinlane_staging_take(staging, SIZE_MAX, 0, &extra), EMSGSIZE, "above the limit");
    FAILS(pinlane_staging_take(staging, 1, 3, &extra), EINVAL, "power of two");
    OK(pinlane_staging_query(staging, &stats));
    CHECK(stats.live_bytes == 600010 && stats.reserved_bytes == 1 << 20 && stats.segments == 1);

    pinlane_pool *pool = plain_pool(1);
    OK(pinlane_pool_take(pool, &extra));
    FAILS(pinlane_staging_put(staging, extra), EXDEV, "not one of");
    FAILS(pinlane_pool_put(pool, page), EXDEV, "not one of");
    OK(pinlane_pool_put(pool, extra));
    OK(pinlane_pool_destroy(pool));

    OK(pinlane_staging_put(staging, large));
    FAILS(pinlane_staging_put(staging, large), EALREADY, "come back already");
    FAILS(pinlane_staging_destroy(staging), EBUSY, "1 buffers out");
    OK(pinlane_staging_put(staging, page));
    OK(pinlane_staging_trim(staging));
    OK(pinlane_staging_query(staging, &stats));
    CHECK(stats.reserved_bytes == 0);
    OK(pinlane_staging_destroy(staging));
}

static void a_forked_child_is_refused_and_releases_nothing(void) {
    struct nic nic = {0};
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1);
    SIZED(pinlane_pool_options, pool_options, .memory = &memory, .entry_size = 64, .growth_step = 1);
    SIZED(pinlane_slots_options, slots_options, .memory = &memory, .slot_size = 64);
    SIZED(pinlane_staging_options, staging_options, .memory = &memory);
    pinlane_pool *pool, *other;
    pinlane_slots *slots;
    pinlane_staging *staging;
    pinlane_buffer *entry, *run, *block, *extra;
    OK(pinlane_pool_create(&pool_options, &pool));
    OK(pinlane_slots_create(&slots_options, &slots));
    OK(pinlane_staging_create(&staging_options, &staging));
    OK(pinlane_pool_take(pool, &entry));
    OK(pinlane_slots_take(slots, 0, PINLANE_SEND, 1, &run));
    OK(pinlane_staging_take(staging, 1, 0, &block));

    pid_t child = fork();
    if (child == 0) {
        FAILS(pinlane_pool_take(pool, &extra), ECHILD, "fork");
        FAILS(pinlane_slots_take(slots, 0, PINLANE_SEND, 1, &extra), ECHILD, "fork");
        FAILS(pinlane_staging_take(staging, 1, 0, &extra), ECHILD, "fork");
        FAILS(pinlane_pool_create(&pool_options, &other), ECHILD, "fork");
        OK(pinlane_staging_put(staging, block));
        OK(pinlane_staging_trim(staging));
        OK(pinlane_pool_destroy(pool));
        OK(pinlane_slots_destroy(slots));
        OK(pinlane_staging_destroy(staging));
        OK(pinlane_domain_destroy(domain));
        CHECK(nic.total == 3 && nic.live == 3);
        OK(pinlane_pool_take(plain_pool(1), &extra));
        // The child leaks by design, so it leaves without Valgrind's verdict.
        execlp("true", "true", (char *)NULL);
        _exit(1);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    OK(pinlane_pool_put(pool, entry));
    OK(pinlane_slots_put(slots, run));
    OK(pinlane_staging_put(staging, block));
    OK(pinlane_pool_destroy(pool));
    OK(pinlane_slots_destroy(slots));
    OK(pinlane_staging_destroy(staging));
    OK(pinlane_domain_destroy(domain));
    CHECK(nic.live == 0);
}

void test_allocators(void) {
    a_forked_child_is_refused_and_releases_nothing();
    ids_are_unique_and_come_back_once();
    slots_share_one_region();
    staging_gives_any_size_under_its_cap();
}
