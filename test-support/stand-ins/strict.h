/* What every stand-in shares: it aborts on misuse, counts what is held, and fails on request.
 *
 * A test in the same process drives it through the stand_in_* functions. For another process,
 * STAND_IN_FAIL=NAME:CODE fails every call of that function, and STAND_IN_DEVICES=N sets the
 * number of devices. With the code -2, a call does nothing and claims success. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t state_lock = PTHREAD_MUTEX_INITIALIZER;
static __thread const char *this_call = "exit";
static long calls, call_to_fail, held, accepted_leaks;
static int failure_code;
static bool is_uncounted;
static const char *failed_call;

__attribute__((format(printf, 2, 3))) static void require(bool holds, const char *format, ...) {
    if (holds) return;
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "stand-in: %s: ", this_call);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

static void unlock(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }

#define LOCKED \
    __attribute__((cleanup(unlock))) pthread_mutex_t *lock_ = &state_lock; \
    pthread_mutex_lock(lock_)

static int injected_failure(void) {
    const char *wanted = getenv("STAND_IN_FAIL");
    size_t length = strlen(this_call);
    if (wanted && !strncmp(wanted, this_call, length) && wanted[length] == ':')
        return atoi(wanted + length + 1);
    if (is_uncounted || ++calls != call_to_fail) return 0;
    failed_call = this_call;
    return failure_code;
}

/* Starts an entry point. */
#define ENTER \
    LOCKED; \
    this_call = __func__

/* Follows an entry point's checks, so that a failing call is held to them too. */
#define MAY_FAIL \
    do { \
        int code_ = injected_failure(); \
        if (code_) return code_ == -2 ? 0 : code_; \
    } while (0)

static int device_count(int otherwise) {
    const char *count = getenv("STAND_IN_DEVICES");
    return count ? atoi(count) : otherwise;
}

static bool is_mapped(uintptr_t start, size_t length) {
    size_t into_page = start % (size_t)sysconf(_SC_PAGESIZE);
    return msync((void *)(start - into_page), length + into_page, MS_ASYNC) == 0;
}

/* Fails the nth call from now with `code`. With 0, fails none. */
void stand_in_fail(long nth, int code) {
    LOCKED;
    call_to_fail = nth ? calls + nth : 0;
    failure_code = code;
    failed_call = NULL;
}

/* While this is on, calls are neither counted nor failed. */
void stand_in_skip_calls(bool is_on) {
    LOCKED;
    is_uncounted = is_on;
}

/* The function that was failed since then, or null. */
const char *stand_in_failed_call(void) {
    LOCKED;
    return failed_call;
}

/* How many handles, registrations and allocations are held, less the accepted leaks. */
long stand_in_held(void) {
    LOCKED;
    return held - accepted_leaks;
}

/* Accepts that what is held now will never be released. */
void stand_in_accept_leaks(void) {
    LOCKED;
    accepted_leaks = held;
}

__attribute__((destructor)) static void refuse_leaks(void) {
    this_call = "exit";
    require(held <= accepted_leaks, "leaked %ld resources", held - accepted_leaks);
}
