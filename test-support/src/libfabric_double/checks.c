/* The double's books, and the controls that tests use. */
#include "double.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

struct object *objects;
bool stalled, overruns_forbidden;
int strongest_threading = FI_THREAD_SAFE, next_completion_error;
size_t hardware_events;
uint32_t library_version = FI_VERSION(2, 6);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *current_call = "";
static char violations[4096];

/* Calls named `name`, or all calls if it is empty, fail `times` times after `skip` have passed. */
static struct {
    char name[32];
    long skip, times;
    int code;
    const char *hit;
} fault;

static struct {
    const char *name;
    long count;
} tallies[64];

/* The next call named `name` says so on `reached`, and waits for `released`. */
static struct {
    char name[32];
    sem_t reached, released;
} hold;

static void tally(const char *name) {
    int i = 0;
    while (tallies[i].name && strcmp(tallies[i].name, name))
        i++;
    tallies[i].name = name;
    tallies[i].count++;
}

struct call enter(const char *name, struct domain *domain) {
    struct call call = {.domain = domain};
    bool overlapped = false;
    if (domain && domain->serialised) {
        overlapped = __atomic_fetch_add(&domain->callers, 1, __ATOMIC_SEQ_CST) > 0;
        sched_yield(); /* Gives a second caller the time to arrive. */
    }
    pthread_mutex_lock(&lock);
    if (!strcmp(hold.name, name)) {
        *hold.name = '\0';
        pthread_mutex_unlock(&lock);
        sem_post(&hold.reached);
        while (sem_wait(&hold.released)) {}
        pthread_mutex_lock(&lock);
    }
    current_call = name;
    tally(name);
    if (overlapped)
        violation("concurrent with another call, below FI_THREAD_SAFE");
    if (fault.times && (!*fault.name || !strcmp(fault.name, name)) && fault.skip-- <= 0) {
        fault.times--;
        fault.hit = name;
        call.injected = fault.code;
    }
    return call;
}

void leave(struct call *call) {
    pthread_mutex_unlock(&lock);
    if (call->domain && call->domain->serialised)
        __atomic_fetch_sub(&call->domain->callers, 1, __ATOMIC_SEQ_CST);
}

int violation(const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    size_t used = strlen(violations);
    if (used + sizeof text + 64 < sizeof violations)
        snprintf(violations + used, sizeof violations - used, "%s: %s\n", current_call, text);
    return -FI_EINVAL;
}

void track(struct object *object, const char *kind, struct fid *fid) {
    *object = (struct object){.next = objects, .kind = kind, .fid = fid};
    objects = object;
}

void untrack(struct object *object) {
    static struct object *closed; /* Keeps them reachable, for leak checkers. */
    struct object **link = &objects;
    while (*link != object)
        link = &(*link)->next;
    *link = object->next;
    object->next = closed;
    closed = object;
}

bool is_open(const void *fid, const char *kind) {
    for (struct object *object = objects; object; object = object->next)
        if (object->fid == fid)
            return !strcmp(object->kind, kind);
    return false;
}

/* Device memory is an address range that faults when touched, followed by the real bytes. */
static struct {
    char *base;
    size_t len;
} device_memory[64];
static size_t device_allocations;

char *host_view(const void *address) {
    for (size_t i = 0; i < device_allocations; i++) {
        size_t offset = (uintptr_t)address - (uintptr_t)device_memory[i].base;
        if (offset < device_memory[i].len)
            return device_memory[i].base + device_memory[i].len + offset;
    }
    return gpu_view(address);
}

static void unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
#define LOCKED                                                     \
    pthread_mutex_t *held __attribute__((cleanup(unlock))) = &lock; \
    pthread_mutex_lock(held)

/* `len` is whole pages. The bytes are at the returned address plus `len`. */
void *double_allocate_device(size_t len) {
    LOCKED;
    char *base = mmap(NULL, 2 * len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED || device_allocations == 64 ||
        mprotect(base + len, len, PROT_READ | PROT_WRITE))
        return NULL;
    device_memory[device_allocations].base = base;
    device_memory[device_allocations++].len = len;
    return base;
}

void double_fail(const char *name, long skip, long times, int code) {
    LOCKED;
    snprintf(fault.name, sizeof fault.name, "%s", name);
    fault.skip = skip;
    fault.times = times;
    fault.code = code;
    fault.hit = NULL;
}

const char *double_failed_call(void) {
    LOCKED;
    return fault.hit;
}

void double_fail_next_completion(int code) {
    LOCKED;
    next_completion_error = code;
}

void double_set_version(int major, int minor) {
    LOCKED;
    library_version = FI_VERSION(major, minor);
}

int double_repeat_errors(void) {
    LOCKED;
    return repeat_errors();
}

void double_forbid_overruns(void) {
    LOCKED;
    overruns_forbidden = true;
}

size_t double_hardware_events(void) {
    LOCKED;
    return hardware_events;
}

void double_hold(const char *name) {
    LOCKED;
    snprintf(hold.name, sizeof hold.name, "%s", name);
    sem_init(&hold.reached, 0, 0);
    sem_init(&hold.released, 0, 0);
}

void double_wait_until_held(void) {
    while (sem_wait(&hold.reached)) {}
}

void double_release(void) { sem_post(&hold.released); }

void double_stall(int on) {
    LOCKED;
    stalled = on;
}

void double_limit_threading(int level) {
    LOCKED;
    strongest_threading = level;
}

long double_calls(const char *name) {
    LOCKED;
    for (int i = 0; tallies[i].name; i++)
        if (!strcmp(tallies[i].name, name))
            return tallies[i].count;
    return 0;
}

/* Writes the violations so far, one to a line, and forgets them. */
void double_take_violations(char *out, size_t len) {
    LOCKED;
    snprintf(out, len, "%s", violations);
    *violations = '\0';
}

/* Writes the kind of each open object, one to a line. */
void double_open_objects(char *out, size_t len) {
    LOCKED;
    size_t used = 0;
    *out = '\0';
    for (struct object *object = objects; object && used < len; object = object->next)
        used += snprintf(out + used, len - used, "%s\n", object->kind);
}
