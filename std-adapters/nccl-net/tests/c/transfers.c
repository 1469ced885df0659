/* Two ranks that both stay well. */
#include "driver.h"

#include <limits.h>
#include <pthread.h>

/* Each rank has this many connections to the other, as many from it, and as many to itself. One
 * thread alternates between connecting and accepting, and a further listen is never connected. */
static void many_connections(void) {
    enum { EACH = 48, ALL = 2 * EACH, SIZE = 3000 };
    char own[ALL + 1][HANDLE_SIZE], theirs[ALL][HANDLE_SIZE];
    void *listeners[ALL + 1], *sends[ALL] = {0}, *receives[ALL] = {0}, *requests[2][ALL];
    for (int i = 0; i <= ALL; i++) CALL(net->listen(0, own[i], &listeners[i]));
    tell(own, EACH * HANDLE_SIZE);
    hear(theirs, EACH * HANDLE_SIZE);
    memcpy(theirs[EACH], own[EACH], EACH * HANDLE_SIZE);
    for (int missing = 2 * ALL; missing; usleep(100)) {
        for (int i = 0; i < ALL; i++) {
            if (!receives[i]) {
                CALL(net->accept(listeners[i], &receives[i], NULL));
                if (receives[i]) CALL(net->closeListen(listeners[i])), missing--;
            }
            void **send = &sends[ALL - 1 - i];
            if (!*send) CALL(net->connect(0, theirs[ALL - 1 - i], send, NULL)), missing -= !!*send;
        }
    }
    void *none = &none;
    CALL(net->accept(listeners[ALL], &none, NULL));
    CHECK(!none);
    CALL(net->closeListen(listeners[ALL]));

    struct end ends[2][ALL];
    for (int i = 0; i < ALL; i++) {
        ends[0][i] = with_memory(sends[i], true, SIZE);
        ends[1][i] = with_memory(receives[i], false, SIZE);
    }
    for (int i = 0; i < ALL; i++) {
        requests[0][i] = post(&ends[0][i], 0, SIZE - i, 2 * i + rank);
        requests[1][ALL - 1 - i] = post(&ends[1][ALL - 1 - i], 0, SIZE, 0);
    }
    for (int i = 0, size; i < ALL; i++) {
        CALL(finish(requests[0][i], NULL));
        CALL(finish(requests[1][i], &size));
        CHECK(size == SIZE - i && has(ends[1][i].bytes, size, 2 * i + (i < EACH ? !rank : rank)));
    }
    for (int i = 0; i < ALL; i++) close_end(&ends[0][i]), close_end(&ends[1][i]);
}

enum { GROUP = 8, SLOT = 20000 };
static int tags[GROUP] = {0, 1, 256, 4096, 65536, 1 << 24, INT_MAX, -1};

static int size_of(int group, int buffer) {
    static const int sizes[] = {0, 1, 64, 65, 4096, 4097, 16385, SLOT, 300};
    return sizes[(group * GROUP + buffer) % 9];
}

/* 32 receives of 8 buffers, whose sends come in another order. First the receives are posted before
 * the sends, and then after them. */
static void grouped_receives(void) {
    struct end end = open_end(0, MAX_REQUESTS * GROUP * SLOT);
    void *requests[MAX_REQUESTS * GROUP], *extra = &extra, *data[GROUP], *mhandles[GROUP];
    int sizes[GROUP];
    for (int first = 1; first >= 0; first--) {
        memset(end.bytes, UNTOUCHED, end.len);
        if (rank != first) barrier();
        for (int group = 0; group < MAX_REQUESTS; group++) {
            for (int i = 0; i < GROUP; i++) {
                int buffer = end.sends ? (group + 3 * i) % GROUP : i, slot = group * GROUP + buffer;
                data[i] = end.bytes + slot * SLOT, mhandles[i] = end.mhandle, sizes[i] = SLOT;
                if (!end.sends) continue;
                int size = size_of(group, buffer);
                fill(data[i], size, slot + first);
                CALL(net->isend(end.comm, data[i], size, tags[buffer], end.mhandle, &requests[slot]));
            }
            if (!end.sends) CALL(net->irecv(end.comm, GROUP, data, sizes, tags, mhandles, &requests[group]));
        }
        CALL(end.sends ? net->isend(end.comm, end.bytes, 1, 0, end.mhandle, &extra)
                       : net->irecv(end.comm, GROUP, data, sizes, tags, mhandles, &extra));
        CHECK(!extra);
        if (rank == first) barrier();

        for (int slot = 0; slot < MAX_REQUESTS * GROUP; slot++) {
            int group = slot / GROUP, buffer = slot % GROUP, size = size_of(group, buffer);
            if (end.sends) CALL(finish(requests[slot], &sizes[buffer]));
            else if (!buffer) CALL(finish(requests[group], sizes));
            const char *bytes = end.bytes + slot * SLOT;
            CHECK(sizes[buffer] == size && has(bytes, size, slot + first));
            CHECK(is_untouched(bytes + size, SLOT - size));
        }
    }
    close_end(&end);
}

static void a_group_ends_as_a_whole(void) {
    struct end end = open_end(0, 2);
    void *request, *data[] = {end.bytes, end.bytes + 1}, *mhandles[] = {end.mhandle, end.mhandle};
    int sizes[] = {1, 1}, done;
    if (!end.sends) CALL(net->irecv(end.comm, 2, data, sizes, tags, mhandles, &request));
    for (int i = 1; i >= 0; i--) {
        if (end.sends) {
            *end.bytes = 'a' + i;
            CALL(net->isend(end.comm, end.bytes, 1, tags[i], end.mhandle, &request));
            CALL(finish(request, NULL));
        } else {
            /* As a kernel does with the LL protocols, this watches the buffer itself. */
            while (((volatile char *)end.bytes)[i] != 'a' + i) usleep(100);
            if (i) CALL(net->test(request, &done, NULL)), CHECK(!done);
            else CALL(finish(request, NULL));
        }
        barrier();
    }
    close_end(&end);
}

static void short_and_empty_sends(void) {
    static const int sizes[] = {0, 4096, 0, 1, 63, 16384, 16385, 70000, 131073, 2 * MIB, 0};
    struct end end = open_end(1, 2 * MIB);
    for (unsigned i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        int size = -1;
        memset(end.bytes, UNTOUCHED, end.len);
        CALL(finish(post(&end, 0, end.sends ? sizes[i] : 2 * MIB, i), &size));
        CHECK(size == sizes[i] && has(end.bytes, size, i));
        CHECK(is_untouched(end.bytes + size, end.len - size));
    }
    struct end nothing = {.sends = end.sends, .comm = end.comm};
    pass(&nothing, 0, 0);
    CALL(net->regMr(end.comm, NULL, 0, HOST, &nothing.mhandle));
    pass(&nothing, 0, 0);
    CALL(net->deregMr(end.comm, nothing.mhandle));
    close_end(&end);
}

static void a_send_that_is_too_long(void) {
    struct end end = open_end(0, MIB);
    for (int room = 0; room < MIB; room = 100 * room + 20) {
        memset(end.bytes, UNTOUCHED, end.len);
        int status = finish(post(&end, 0, room + end.sends, 1), NULL);
        EXPECT(end.sends ? OK : INVALID_USAGE, status);
        CHECK(end.sends || (is_untouched(end.bytes + room, MIB - room) && logged("longer than")));
        pass(&end, 100, 2);
    }
    close_end(&end);
}

/* One channel's receiver is late, and its receives wait for what goes through another. */
static void a_late_receiver_holds_up_no_other_connection(void) {
    struct end late = open_end(0, 8 * MIB), other = open_end(0, MIB);
    void *requests[8];
    for (int i = 0; late.sends && i < 8; i++) requests[i] = post(&late, i * MIB, MIB >> i, i);
    for (int size = 1; size <= MIB; size *= 32) pass(&other, size, size);
    barrier();
    for (int i = 0; !late.sends && i < 8; i++) requests[i] = post(&late, i * MIB, MIB, i);
    for (int i = 0; i < 8; i++) CALL(finish(requests[i], NULL)), CHECK(has(late.bytes + i * MIB, MIB >> i, i));
    close_end(&late), close_end(&other);
}

static void short_sends_run_only_so_far_ahead(void) {
    enum { WINDOW = 256 };
    struct end end = open_end(0, 100);
    void *beyond = NULL;
    int done;
    for (int i = 0; end.sends && i < WINDOW; i++) pass(&end, 100, i);
    if (end.sends) {
        beyond = post(&end, 0, 100, WINDOW);
        usleep(100000);
        CALL(net->test(beyond, &done, NULL));
        CHECK(!done);
    }
    barrier();
    for (int i = 0; !end.sends && i <= WINDOW; i++) pass(&end, 100, i);
    if (beyond) CALL(finish(beyond, NULL));
    close_end(&end);
}

/* One range is registered again through another comm, with a part of it and with one that runs on
 * beyond it. Each handle works after the others have gone. */
static void overlapping_registrations(void) {
    enum { LEN = 1 << 18, SIZE = 50000 };
    struct end first = open_end(0, 4096), second = open_end(0, 4096);
    char *bytes = malloc(2 * LEN);
    struct end views[] = {
        {first.sends, first.comm, NULL, bytes + 3, LEN},
        {first.sends, second.comm, NULL, bytes + 3, LEN},
        {first.sends, first.comm, NULL, bytes + SIZE + 7, 2 * SIZE},
        {first.sends, second.comm, NULL, bytes + LEN - 1, LEN},
    };
    for (int i = 0; i < 4; i++)
        CALL(net->regMr(views[i].comm, views[i].bytes, views[i].len, HOST, &views[i].mhandle));
    for (int gone = 0; gone < 4; gone++) {
        for (int i = gone; i < 4; i++) pass(&views[i], SIZE, 4 * gone + i);
        /* A request through another handle of the same bytes is not disturbed. */
        void *request = gone < 3 ? post(&views[gone + 1], 0, SIZE, 99) : NULL;
        CALL(net->deregMr(views[gone].comm, views[gone].mhandle));
        if (request) CALL(finish(request, NULL)), CHECK(has(views[gone + 1].bytes, SIZE, 99));
    }
    free(bytes);
    close_end(&first), close_end(&second);
}

/* As NCCL's proxy does: a pipeline of eight steps in each direction, all on one thread. */
static void *stream_both_ways(void *both) {
    enum { STEPS = 8, TOTAL = 80, STEP = 150000 };
    struct end *ends = both;
    void *requests[2][STEPS];
    int posted[2] = {0}, ended[2] = {0};
    for (; ended[0] + ended[1] < 2 * TOTAL; usleep(50)) {
        for (int way = 0, done, size; way < 2; way++) {
            struct end *end = &ends[way];
            for (int *at = &posted[way]; *at < TOTAL && *at < ended[way] + STEPS; ++*at)
                requests[way][*at % STEPS] =
                    post(end, *at % STEPS * STEP, end->sends ? STEP >> *at % 7 : STEP, *at);
            int at = ended[way];
            if (at == TOTAL) continue;
            CALL(net->test(requests[way][at % STEPS], &done, &size));
            if (done) CHECK(size == STEP >> at % 7 && has(end->bytes + at % STEPS * STEP, size, at));
            ended[way] += done;
        }
    }
    return NULL;
}

/* Two communicators' progress threads stream, while a service thread connects, registers and closes. */
static void threads(void) {
    struct end ends[2][2];
    pthread_t proxies[2];
    for (int i = 0; i < 4; i++) ends[i / 2][i % 2] = open_end(i % 2, 2 * MIB);
    for (int i = 0; i < 2; i++) CHECK(!pthread_create(&proxies[i], NULL, stream_both_ways, ends[i]));
    for (int i = 0; i < 12; i++) {
        struct end brief = open_end(i % 2, 4096), *busy = &ends[i / 2 % 2][i % 2];
        void *mhandle;
        CALL(net->regMr(busy->comm, busy->bytes + i, MIB, HOST, &mhandle));
        pass(&brief, 1000, i);
        CALL(net->deregMr(busy->comm, mhandle));
        close_end(&brief);
    }
    for (int i = 0; i < 2; i++) CHECK(!pthread_join(proxies[i], NULL));
    for (int i = 0; i < 4; i++) close_end(&ends[i / 2][i % 2]);
}

const struct scenario transfer_scenarios[] = {
    {"many_connections", many_connections, 2, NULL},
    {"grouped_receives", grouped_receives, 2, NULL},
    {"a_group_ends_as_a_whole", a_group_ends_as_a_whole, 2, NULL},
    {"short_and_empty_sends", short_and_empty_sends, 2, NULL},
    {"a_send_that_is_too_long", a_send_that_is_too_long, 2, NULL},
    {"a_late_receiver_holds_up_no_other_connection", a_late_receiver_holds_up_no_other_connection, 2, NULL},
    {"short_sends_run_only_so_far_ahead", short_sends_run_only_so_far_ahead, 2, NULL},
    {"overlapping_registrations", overlapping_registrations, 2, NULL},
    {"threads", threads, 2, NULL},
    {0},
};
