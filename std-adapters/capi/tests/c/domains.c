#include "check.h"

static pinlane_domain *open_domain(uint32_t kind) {
    SIZED(pinlane_domain_options, options, .kind = kind);
    pinlane_domain *domain;
    OK(pinlane_domain_create(&options, &domain));
    return domain;
}

// Takes a buffer that does not start its region, and gives its key as a peer would see it.
static pinlane_key round_trip(const pinlane_memory_options *memory, const pinlane_domain *issuer) {
    SIZED(pinlane_pool_options, options, .entry_size = 128, .memory = memory, .max_entries = 2);
    SIZED(pinlane_key, key, .base = 0);
    pinlane_pool *pool;
    pinlane_buffer *first, *second;
    char packed[PINLANE_PACKED_KEY_SIZE];
    OK(pinlane_pool_create(&options, &pool));
    OK(pinlane_pool_take(pool, &first));
    OK(pinlane_pool_take(pool, &second));
    OK(pinlane_key_pack(second, issuer, packed, sizeof packed));
    OK(pinlane_key_unpack(issuer, packed, sizeof packed, &key));
    CHECK(second->offset > 0 && key.length == 128 && key.access == memory->access);
    CHECK(key.base == (uintptr_t)second->address || key.base == second->offset);
    OK(pinlane_pool_put(pool, first));
    OK(pinlane_pool_put(pool, second));
    OK(pinlane_pool_destroy(pool));
    return key;
}

static void keys_are_checked_on_both_sides(void) {
    struct nic nic = {0}, stranger = {0};
    pinlane_domain *domains[] = {nic_domain(&nic, 1), open_domain(PINLANE_DOMAIN_HOST_LOCKED)};
    pinlane_domain *foreign = nic_domain(&stranger, 2);
    SIZED(pinlane_memory_options, memory, .domains = domains, .domain_count = 2,
          .access = PINLANE_ACCESS_REMOTE_READ);
    pinlane_key key = round_trip(&memory, domains[0]);
    CHECK(key.value == 0xab01 && key.token_size == 4 && key.token[1] == 0xab);

    SIZED(pinlane_staging_options, options, .memory = &memory, .segment_size = 4096);
    pinlane_staging *staging;
    pinlane_buffer *buffer;
    void *descriptor;
    char packed[PINLANE_PACKED_KEY_SIZE];
    OK(pinlane_staging_create(&options, &staging));
    OK(pinlane_staging_take(staging, 77, 0, &buffer));
    OK(pinlane_buffer_descriptor(buffer, domains[0], &descriptor));
    CHECK((char *)descriptor + buffer->offset == buffer->address && !buffer->descriptor);
    FAILS(pinlane_buffer_descriptor(buffer, foreign, &descriptor), ENOKEY, "lacks this buffer");
    FAILS(pinlane_key_pack(buffer, domains[1], packed, sizeof packed), ENOKEY, "no key");
    FAILS(pinlane_key_pack(buffer, domains[0], packed, 63), EMSGSIZE, "needs 64 bytes");
    OK(pinlane_key_pack(buffer, domains[0], packed, sizeof packed));
    OK(pinlane_key_unpack(domains[0], packed, sizeof packed, &key));
    CHECK(key.base == (uintptr_t)buffer->address && key.length == 77);
    CHECK(key.access == PINLANE_ACCESS_REMOTE_READ && nic.access == key.access);
    FAILS(pinlane_key_unpack(foreign, packed, sizeof packed, &key), EXDEV, "family");
    FAILS(pinlane_key_unpack(domains[0], packed, 63, &key), EINVAL, "64 bytes long");
    packed[20] ^= 1;
    FAILS(pinlane_key_unpack(domains[0], packed, sizeof packed, &key), EINVAL, "checksum");
    OK(pinlane_staging_put(staging, buffer));

    nic.token_size = PINLANE_MAX_TOKEN_SIZE + 1;
    FAILS(pinlane_staging_take(staging, 8192, 0, &buffer), EOPNOTSUPP, "25 bytes");
    OK(pinlane_staging_destroy(staging));
    CHECK(nic.live == 0);
    OK(pinlane_domain_destroy(domains[0]));
    OK(pinlane_domain_destroy(domains[1]));
    OK(pinlane_domain_destroy(foreign));
}

void test_domains(void) { keys_are_checked_on_both_sides(); }

static void trim_spares_memory_whose_key_was_packed(pinlane_memory_options *memory) {
    SIZED(pinlane_pool_options, pool_options, .entry_size = 64, .memory = memory);
    SIZED(pinlane_staging_options, staging_options, .memory = memory, .segment_size = 4096);
    SIZED(pinlane_pool_stats, chunks, .chunks = 0);
    SIZED(pinlane_staging_stats, segments, .segments = 0);
    pinlane_pool *pool;
    pinlane_staging *staging;
    OK(pinlane_pool_create(&pool_options, &pool));
    OK(pinlane_staging_create(&staging_options, &staging));
    enum { NO_KEY, KEY, VOUCHED };
    for (int round = NO_KEY; round <= VOUCHED; round++) {
        pinlane_buffer *both[2];
        char packed[PINLANE_PACKED_KEY_SIZE];
        OK(pinlane_pool_take(pool, &both[0]));
        OK(pinlane_staging_take(staging, 1, 0, &both[1]));
        for (int i = 0; i < 2 && round != NO_KEY; i++)
            OK(pinlane_key_pack(both[i], memory->domains[0], packed, sizeof packed));
        OK(pinlane_pool_put(pool, both[0]));
        OK(pinlane_staging_put(staging, both[1]));
        OK((round == VOUCHED ? pinlane_pool_trim_unchecked : pinlane_pool_trim)(pool));
        OK((round == VOUCHED ? pinlane_staging_trim_unchecked : pinlane_staging_trim)(staging));
        OK(pinlane_pool_query(pool, &chunks));
        OK(pinlane_staging_query(staging, &segments));
        CHECK(chunks.chunks == (round == KEY) && segments.segments == (round == KEY));
    }
    OK(pinlane_pool_destroy(pool));
    OK(pinlane_staging_destroy(staging));
    CHECK(pinlane_retired_bytes() == 0);
}

void test_libfabric(void) {
    pinlane_domain *domain = open_domain(PINLANE_DOMAIN_LIBFABRIC);
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1,
          .access = PINLANE_ACCESS_REMOTE_READ | PINLANE_ACCESS_REMOTE_WRITE);
    trim_spares_memory_whose_key_was_packed(&memory);
    CHECK(round_trip(&memory, domain).token_size == 8);
    CHECK(pinlane_retired_bytes() > 0);
    OK(pinlane_domain_destroy(domain));
    CHECK(pinlane_retired_bytes() == 0);

    SIZED(pinlane_domain_options, options, .kind = PINLANE_DOMAIN_LIBFABRIC,
          .interface = "no-such-nic");
    FAILS(pinlane_domain_create(&options, &domain), ENODEV, "no-such-nic");
}

// Each stand-in aborts at exit if anything of its own has leaked.
void test_stand_ins(void) {
    pinlane_domain *ugni = open_domain(PINLANE_DOMAIN_UGNI);
    for (uint32_t kind = PINLANE_DOMAIN_CUDA; kind <= PINLANE_DOMAIN_HIP; kind++) {
        struct nic nic = {0};
        pinlane_domain *gpu = open_domain(kind), *both[] = {gpu, ugni};
        pinlane_domain *custom = nic_domain(&nic, 0);
        SIZED(pinlane_memory_options, pinned, .domains = both, .domain_count = 2,
              .access = PINLANE_ACCESS_REMOTE_READ | PINLANE_ACCESS_REMOTE_WRITE);
        CHECK(round_trip(&pinned, ugni).token_size == 16);
        SIZED(pinlane_memory_options, on_gpu, .domains = &custom, .domain_count = 1,
              .access = PINLANE_ACCESS_REMOTE_WRITE, .device = gpu);
        round_trip(&on_gpu, custom);
        CHECK(nic.total == 1 && nic.device == 0);
        OK(pinlane_domain_destroy(custom));
        OK(pinlane_domain_destroy(gpu));
    }
    OK(pinlane_domain_destroy(ugni));
}

// It leaks on purpose, so it is a suite apart.
void test_failed_deregistration(void) {
    static struct nic nic = {.deregister_error = -EIO};
    pinlane_domain *domain = nic_domain(&nic, 0);
    SIZED(pinlane_memory_options, memory, .domains = &domain, .domain_count = 1);
    SIZED(pinlane_pool_options, options, .entry_size = 1 << 16, .memory = &memory,
          .max_entries = 1);
    pinlane_pool *pool;
    pinlane_buffer *buffer;
    OK(pinlane_pool_create(&options, &pool));
    OK(pinlane_pool_take(pool, &buffer));
    volatile char *bytes = buffer->address;
    *bytes = 7;
    OK(pinlane_pool_put(pool, buffer));
    OK(pinlane_pool_destroy(pool));
    CHECK(pinlane_leaked_bytes() >= 1 << 16 && *bytes == 7);
    FAILS(pinlane_domain_destroy(domain), EBUSY, "failed to deregister");
}
