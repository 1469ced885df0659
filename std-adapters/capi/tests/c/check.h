// What the tests share. pinlane.h comes first, to show that it stands alone.
#pragma once

#include <pinlane.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void check(int holds, const char *what, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
        fprintf(stderr, "last error: %s\n", pinlane_last_error());
        exit(1);
    }
}

#define CHECK(condition) check(!!(condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == 0)
#define FAILS(call, code, text) CHECK((call) == -(code) && strstr(pinlane_last_error(), (text)))

// Declares a size-versioned struct, with the fields given.
#define SIZED(type, name, ...) type name = {.struct_size = sizeof(type), __VA_ARGS__}

// Long enough for Valgrind on a busy machine.
#define PATIENCE UINT64_C(120000000000)

// A pretend NIC behind a custom domain. Its descriptors are the addresses of its regions.
struct nic {
    int live, total, register_error, deregister_error, device;
    uint32_t access;
    size_t token_size;
};

pinlane_domain *nic_domain(struct nic *nic, uint32_t key_family);
pinlane_pool *plain_pool(size_t max_entries);

void test_allocators(void);
void test_arguments(void);
void test_domains(void);
void test_engine(void);
void test_pool(void);
void test_sources(void);
void test_stand_ins(void);
void test_libfabric(void);
void test_failed_deregistration(void);
void test_batch(void);
void test_cache(void);
void test_freelist(void);
void test_lent(void);
void test_lent_for_good(void);
void test_reentry(void);
void test_streams(void);
void test_watched(void);
