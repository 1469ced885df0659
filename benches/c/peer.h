/* What a C pool gives the harness. `PoolPeer` in src/c_peers/pool.rs mirrors it. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define ENTRY_BYTES 256

struct pool_peer {
    void *(*create)(size_t entries);
    void (*destroy)(void *pool);
    /* Gives a thread its own way into the pool, which the three loops take. */
    void *(*join)(void *pool);
    void (*leave)(void *way);
    void (*cycle)(void *way, uint64_t count);
    void (*fill)(void *way, void **held, size_t count);
    void (*drain)(void *way, void **held, size_t count);
};

#define REQUIRE(condition)                                                           \
    do {                                                                             \
        if (__builtin_expect(!(condition), 0)) {                                     \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);  \
            abort();                                                                 \
        }                                                                            \
    } while (0)

/* What `black_box(&mut variable)` does to the Rust contenders. */
#define BLACK_BOX(variable) __asm__ volatile("" : : "r"(&(variable)) : "memory")

/* Defines name_cycle, name_fill and name_drain around an inlined take and put. */
#define DEFINE_LOOPS(name, take, put)                                \
    static void name##_cycle(void *way, uint64_t count) {            \
        for (uint64_t word = 0; word < count; word++) {              \
            uint64_t *entry = take(way);                             \
            REQUIRE(entry);                                          \
            *entry = word;                                           \
            BLACK_BOX(entry);                                        \
            put(way, entry);                                         \
        }                                                            \
    }                                                                \
    static void name##_fill(void *way, void **held, size_t count) {  \
        for (size_t word = 0; word < count; word++) {                \
            uint64_t *entry = take(way);                             \
            REQUIRE(entry);                                          \
            *entry = word;                                           \
            held[word] = entry;                                      \
        }                                                            \
    }                                                                \
    static void name##_drain(void *way, void **held, size_t count) { \
        for (size_t index = 0; index < count; index++)               \
            put(way, held[index]);                                   \
    }

/* For pools that keep nothing per thread. */
static inline void *join_directly(void *pool) { return pool; }
static inline void leave_directly(void *way) { (void)way; }
