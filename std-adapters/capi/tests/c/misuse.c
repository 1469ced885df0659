// Commits the fault that its argument names, for AddressSanitizer to report.
#include "check.h"

int main(int count, char **arguments) {
    SIZED(pinlane_pool_options, options, .entry_size = 64, .initial = 8);
    pinlane_pool *pool;
    pinlane_cache *cache;
    pinlane_buffer *buffer;
    CHECK(count == 2);
#define WANTS(fault) (strcmp(arguments[1], fault) == 0)
    OK(pinlane_pool_create(&options, &pool));
    OK(pinlane_cache_create(pool, &cache));
    // In the last round an ordinary build would not call the library.
    for (int round = 0; round < 3; round++) {
        OK(pinlane_cache_take_inline(cache, &buffer));
        volatile char *bytes = memset(buffer->address, 1, buffer->length);
        if (round == 2 && WANTS("overrun"))
            bytes[64] = 1;
        OK(WANTS("after-put") ? pinlane_pool_put(pool, buffer) : pinlane_cache_put_inline(cache, buffer));
        if (round == 2 && (WANTS("after-put") || WANTS("after-inline-put")))
            bytes[0] = 1;
    }
    OK(pinlane_cache_take(cache, &buffer));
    OK(pinlane_cache_destroy(cache));
    OK(pinlane_pool_destroy_unchecked(pool));
    return 0;
}
