/* The streams and events of a pretend GPU.
 *
 * Each stream has a thread that runs its work later, and reads and writes the bytes only then. So a
 * missing wait, or a buffer that is reused early, gives wrong bytes. A test can pause a stream for
 * as long as it likes; otherwise work runs STAND_IN_LATENCY microseconds (200) after it is queued,
 * and takes STAND_IN_NS_PER_BYTE (0). A copy of pageable memory makes its caller wait.
 *
 * What a real driver allows, but answers by waiting or by spoiling a graph, aborts here: a copy of
 * pageable memory on a stream that has had other work, freeing or unpinning under queued work, and
 * disturbing a stream capture. */

#include <signal.h>
#include <time.h>

enum { NOT_READY = 600, STREAM_NON_BLOCKING = 1, EVENT_DISABLE_TIMING = 2 };
enum { CAPTURE_GLOBAL = 0, CAPTURE_RELAXED = 2, MAX_STREAMS = 256, MAX_QUEUED = 4096 };
enum { EVENT_MAGIC = 0x45564e54 };

/* A point in a stream, which has been reached once that many pieces of its work are done. */
struct point {
    struct stream *stream;
    uint64_t count;
};

struct work {
    int64_t due;
    struct point after;
    uintptr_t to, from;
    size_t length;
};

/* So that a stale handle is noticed, a slot is reused only if its stream did no more than fill. The
 * first ones are the default streams. */
static struct stream {
    bool is_open, is_paused, is_capturing, is_the_applications, has_thread, has_filled;
    int device;
    uint64_t queued, done;
    struct work *ring;
    pthread_cond_t wake;
} streams[MAX_STREAMS];
static int stream_count = DEVICES, captures;
static bool are_own_streams_paused;
static long copies, queries;
static pthread_cond_t work_done = PTHREAD_COND_INITIALIZER;
static __thread int capture_mode = CAPTURE_GLOBAL;

struct event {
    int magic, device;
    struct point point;
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static bool is_reached(struct point point) { return !point.stream || point.stream->done >= point.count; }

static void require_relaxed(void) {
    require(!captures || capture_mode == CAPTURE_RELAXED, "this spoils a graph that is being captured");
}

/* HIP refuses its synchronous copies and fills during a capture, whatever the thread's mode. */
static void require_no_capture(void) {
    require(!captures, "the default stream spoils a graph that is being captured");
}

static struct stream *stream_of(int device, struct stream *handle) {
    if (!handle) {
        streams[device].device = device;
        streams[device].is_open = streams[device].is_the_applications = true;
        return &streams[device];
    }
    require(handle >= streams + DEVICES && handle < streams + stream_count && handle->is_open,
            "not an open stream");
    require(handle->device == device, "a stream of device %d, but %d is current", handle->device, device);
    return handle;
}

static char *bytes_at(uintptr_t address) {
    const struct block *block = overlapping(address, 1);
    return block && block->bytes ? block->bytes + (address - block->start) : (char *)address;
}

static void wake_streams(void) {
    for (struct stream *stream = streams; stream < streams + stream_count; stream++)
        if (stream->done < stream->queued) pthread_cond_signal(&stream->wake);
    pthread_cond_broadcast(&work_done);
}

static bool is_paused(const struct stream *stream) {
    return stream->is_paused || (are_own_streams_paused && !stream->is_the_applications);
}

static void *run_stream(void *argument) {
    struct stream *stream = argument;
    LOCKED;
    while (stream->is_open || stream->done < stream->queued) {
        const struct work *work = &stream->ring[stream->done % MAX_QUEUED];
        if (stream->done == stream->queued || is_paused(stream) || !is_reached(work->after)) {
            pthread_cond_wait(&stream->wake, &state_lock);
            continue;
        }
        if (now() < work->due) {
            struct timespec due = {work->due / 1000000000, work->due % 1000000000};
            pthread_cond_timedwait(&stream->wake, &state_lock, &due);
            continue;
        }
        before_reading();
        if (work->length) memmove(bytes_at(work->to), bytes_at(work->from), work->length);
        stream->done++;
        wake_streams();
    }
    free(stream->ring);
    return NULL;
}

static void enqueue(struct stream *stream, struct work work) {
    require(!stream->is_capturing, "the stream is being captured into a graph");
    require(stream->queued - stream->done < MAX_QUEUED, "too much work is queued");
    if (!stream->has_thread) {
        pthread_t thread;
        sigset_t all, before;
        sigfillset(&all);
        stream->ring = calloc(MAX_QUEUED, sizeof *stream->ring);
        pthread_cond_init(&stream->wake, NULL);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        require(stream->ring && !pthread_create(&thread, NULL, run_stream, stream), "no thread");
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_detach(thread);
        stream->has_thread = true;
    }
    const char *latency = getenv("STAND_IN_LATENCY"), *pace = getenv("STAND_IN_NS_PER_BYTE");
    work.due = now() + 1000 * (latency ? atol(latency) : 200);
    if (stream->done < stream->queued && stream->ring[(stream->queued - 1) % MAX_QUEUED].due > work.due)
        work.due = stream->ring[(stream->queued - 1) % MAX_QUEUED].due;
    work.due += work.length * (pace ? atol(pace) : 0);
    stream->ring[stream->queued++ % MAX_QUEUED] = work;
    pthread_cond_signal(&stream->wake);
}

static void require_unused(const struct block *block) {
    for (struct stream *stream = streams; stream < streams + stream_count; stream++)
        for (uint64_t i = stream->done; i < stream->queued; i++) {
            const struct work *work = &stream->ring[i % MAX_QUEUED];
            require(!work->length || (work->to - block->start >= block->length &&
                                      work->from - block->start >= block->length),
                    "a stream still has work on this memory");
        }
}

static int create_stream(int device, struct stream **result, unsigned flags) {
    require(flags == STREAM_NON_BLOCKING, "the stream would wait for the default one");
    require_may_block();
    struct stream *slot = streams + DEVICES;
    while (slot < streams + stream_count && (slot->is_open || slot->has_thread || !slot->has_filled)) slot++;
    require(slot < streams + MAX_STREAMS, "too many streams");
    MAY_FAIL;
    if (slot == streams + stream_count) stream_count++;
    *slot = (struct stream){.is_open = true, .device = device};
    *result = slot;
    held++;
    return SUCCESS;
}

/* Its work goes on. */
static int destroy_stream(int device, struct stream *handle) {
    require(handle, "the default stream");
    struct stream *stream = stream_of(device, handle);
    require_may_block();
    MAY_FAIL;
    stream->is_open = false;
    if (stream->has_thread) pthread_cond_signal(&stream->wake);
    held--;
    return SUCCESS;
}

static int synchronize(int device, struct stream *handle) {
    struct stream *stream = stream_of(device, handle);
    require_may_block();
    require_relaxed();
    is_writing = false;
    MAY_FAIL;
    for (struct point end = {stream, stream->queued}; !is_reached(end);)
        pthread_cond_wait(&work_done, &state_lock);
    return SUCCESS;
}

static int is_capturing(int device, struct stream *handle, int *status) {
    const struct stream *stream = stream_of(device, handle);
    MAY_FAIL;
    *status = stream->is_capturing;
    return SUCCESS;
}

static int exchange_capture_mode(int *mode) {
    require(*mode >= CAPTURE_GLOBAL && *mode <= CAPTURE_RELAXED, "mode %d", *mode);
    int wanted = *mode;
    /* Restored even when it fails, so that one failure does not spoil the rest of a test. */
    if (wanted == CAPTURE_GLOBAL) capture_mode = wanted;
    MAY_FAIL;
    *mode = capture_mode;
    capture_mode = wanted;
    return SUCCESS;
}

static int copy_async(int device, uintptr_t to, uintptr_t from, size_t length, struct stream *handle) {
    struct stream *stream = stream_of(device, handle);
    require(length, "no bytes");
    require(to + length <= from || from + length <= to, "the ranges overlap");
    bool is_pageable = false;
    for (int i = 0; i < 2; i++) {
        uintptr_t start = i ? to : from;
        const struct block *block = overlapping(start, 1);
        is_pageable |= !block;
        if (!block || length <= block->start + block->length - start) continue;
        require(block->kind == PINNED, "out of bounds");
        return INVALID_VALUE; /* It runs from one pin into the next. */
    }
    require(!is_pageable || !stream->has_thread, "pageable memory, so the caller would wait for the stream");
    if (is_pageable) require_may_block();
    MAY_FAIL;
    copies++;
    if (is_pageable) {
        while (is_paused(stream)) pthread_cond_wait(&work_done, &state_lock);
        before_reading();
        memcpy(bytes_at(to), bytes_at(from), length);
        is_writing = true;
        return SUCCESS;
    }
    enqueue(stream, (struct work){.to = to, .from = from, .length = length});
    return SUCCESS;
}

static struct event *checked(struct event *event) {
    require(event && event->magic == EVENT_MAGIC, "not an event");
    return event;
}

static int create_event(int device, struct event **result, unsigned flags) {
    require(flags == EVENT_DISABLE_TIMING, "wrong flags %#x", flags);
    MAY_FAIL;
    *result = malloc(sizeof **result);
    **result = (struct event){.magic = EVENT_MAGIC, .device = device};
    held++;
    return SUCCESS;
}

static int destroy_event(struct event *event) {
    checked(event);
    require_may_block();
    MAY_FAIL;
    event->magic = 0;
    free(event);
    held--;
    return SUCCESS;
}

static int record_event(int device, struct event *event, struct stream *handle) {
    struct stream *stream = stream_of(device, handle);
    require(checked(event)->device == device, "the event is of another device than the stream");
    require(!stream->is_capturing, "the stream is being captured into a graph");
    MAY_FAIL;
    event->point = (struct point){stream, stream->queued};
    return SUCCESS;
}

static int query_event(struct event *event) {
    checked(event);
    require_relaxed();
    queries++;
    /* How often a caller asks in vain depends on timing, so those calls are not counted or failed. */
    if (!is_reached(event->point)) return NOT_READY;
    MAY_FAIL;
    return SUCCESS;
}

static int wait_for_event(int device, struct stream *handle, struct event *event, unsigned flags) {
    struct stream *stream = stream_of(device, handle);
    require(!flags, "wrong flags %#x", flags);
    MAY_FAIL;
    enqueue(stream, (struct work){.after = checked(event)->point});
    return SUCCESS;
}

/* A stream of the application's own, and what it does with one. */

struct stream *stand_in_create_stream(int device) {
    ENTER;
    require(stream_count < MAX_STREAMS, "too many streams");
    streams[stream_count] = (struct stream){.is_open = true, .is_the_applications = true, .device = device};
    return &streams[stream_count++];
}

void stand_in_destroy_stream(struct stream *stream) {
    ENTER;
    stream_of(stream->device, stream)->is_open = false;
    if (stream->has_thread) pthread_cond_signal(&stream->wake);
}

/* Queues a kernel that copies. */
void stand_in_launch(struct stream *stream, uintptr_t to, uintptr_t from, size_t length) {
    ENTER;
    enqueue(stream_of(stream->device, stream), (struct work){.to = to, .from = from, .length = length});
}

/* With null, waits for every stream. */
void stand_in_finish(struct stream *stream) {
    ENTER;
    for (struct stream *each = streams; each < streams + stream_count; each++)
        while ((!stream || each == stream) && each->done < each->queued)
            pthread_cond_wait(&work_done, &state_lock);
}

void stand_in_capture(struct stream *stream, bool is_on) {
    ENTER;
    captures += is_on - stream->is_capturing;
    stream->is_capturing = is_on;
}

/* With null, every stream that was made through the driver's own call. */
void stand_in_pause(struct stream *stream, bool is_on) {
    ENTER;
    *(stream ? &stream->is_paused : &are_own_streams_paused) = is_on;
    wake_streams();
}

/* How many asynchronous copies have been queued, and how often an event has been queried. */

long stand_in_copies(void) {
    LOCKED;
    return copies;
}

long stand_in_queries(void) {
    LOCKED;
    return queries;
}

int stand_in_capture_mode(void) { return capture_mode; }
