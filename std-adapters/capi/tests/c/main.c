// Runs the suites that the arguments name.
#include "check.h"

static int register_region(void *context, pinlane_region *region) {
    struct nic *nic = context;
    if (nic->register_error)
        return nic->register_error;
    nic->live++;
    nic->access = region->access;
    nic->device = region->device;
    region->handle = nic;
    region->descriptor = region->address;
    region->token[0] = (uint8_t)++nic->total;
    region->token[1] = 0xab;
    region->token_size = nic->token_size ? nic->token_size : 4;
    return 0;
}

static int deregister_region(void *context, const pinlane_region *region) {
    struct nic *nic = context;
    CHECK(region->handle == nic && region->descriptor == region->address);
    nic->live -= !nic->deregister_error;
    return nic->deregister_error;
}

pinlane_domain *nic_domain(struct nic *nic, uint32_t key_family) {
    SIZED(pinlane_custom_options, options, .register_region = register_region,
          .deregister_region = deregister_region, .context = nic, .name = "pretend-nic",
          .key_family = key_family, .flags = PINLANE_DOMAIN_FLAG_DEVICE_MEMORY);
    pinlane_domain *domain;
    OK(pinlane_domain_create_custom(&options, &domain));
    return domain;
}

pinlane_pool *plain_pool(size_t max_entries) {
    SIZED(pinlane_pool_options, options, .entry_size = 100, .name = "plain",
          .max_entries = max_entries);
    pinlane_pool *pool;
    OK(pinlane_pool_create(&options, &pool));
    return pool;
}

int main(int count, char **names) {
#define SUITE(name) {#name, test_##name}
    static const struct {
        const char *name;
        void (*run)(void);
    } suites[] = {SUITE(allocators), SUITE(arguments), SUITE(domains),
                  SUITE(engine),     SUITE(pool),      SUITE(sources),
                  SUITE(stand_ins),  SUITE(libfabric), SUITE(failed_deregistration),
                  SUITE(batch),      SUITE(cache),     SUITE(freelist),
                  SUITE(lent),       SUITE(reentry),   SUITE(lent_for_good),
                  SUITE(streams),    SUITE(watched)};
    for (int name = 1; name < count; name++)
        for (size_t suite = 0; suite < sizeof suites / sizeof *suites; suite++)
            if (strcmp(names[name], suites[suite].name) == 0) {
                suites[suite].run();
                puts(suites[suite].name);
            }
    return 0;
}
