/* Connections that close early, and peers that stop, die or abort. */
#include "driver.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

enum { SHORT = 60, LONG = MIB };

static bool is_done(void *request) {
    int done;
    CALL(net->test(request, &done, NULL));
    return done;
}

/* The sender has exited before the receiver even accepts. */
static void a_sender_that_has_gone(void) {
    enum { COUNT = 200 };
    if (rank == 1) {
        struct end end = open_end(1, SHORT);
        for (int i = 0; i < COUNT; i++) pass(&end, SHORT, i);
        close_end(&end);
        _exit(0);
    }
    char handle[HANDLE_SIZE];
    void *listener;
    CALL(net->listen(0, handle, &listener));
    tell(handle, sizeof handle);
    wait_for_peer_to_exit();
    /* Closing any comm is when the plugin looks for peers to forget. */
    struct end to_self, from_self;
    open_to_self(&to_self, &from_self, 1);
    close_end(&to_self), close_end(&from_self);

    struct end end = with_memory(accept_from(listener), false, SHORT);
    for (int i = 0; i < COUNT; i++) pass(&end, SHORT, i);
    EXPECT(REMOTE_ERROR, finish(post(&end, 0, SHORT, 0), NULL));
    close_end(&end);
}

/* Each rank closes its only comm, and so its endpoint, the moment that its last request is done. */
static void closing_at_once(void) {
    static const int sizes[] = {1, 4000, 16000, 100000, LONG};
    for (int round = 0; round < 5; round++) {
        struct end end = open_end(round % 2, 4 * LONG);
        void *requests[4];
        for (int i = 0; i < 4; i++) requests[i] = post(&end, i * LONG, sizes[round], i);
        for (int i = 0; i < 4; i++) CALL(finish(requests[i], NULL));
        CALL(net->deregMr(end.comm, end.mhandle));
        close_comm(&end);
        for (int i = 0; i < 4; i++) CHECK(has(end.bytes + i * LONG, sizes[round], i));
    }
}

/* Rank 0 keeps its endpoint, while rank 1 has a new one in each round. */
static void peers_that_come_and_go(void) {
    struct end to_self, from_self;
    if (rank == 0) open_to_self(&to_self, &from_self, 1);
    for (int round = 0; round < 3; round++) {
        struct end end = open_end(round % 2, SHORT);
        pass(&end, SHORT, round);
        close_end(&end);
        barrier();
    }
    if (rank == 1) return;
    while (logged("forgot a peer") < 3) {
        struct end sender, receiver;
        usleep(50000);
        open_to_self(&sender, &receiver, 1);
        close_end(&sender), close_end(&receiver);
    }
    close_end(&to_self), close_end(&from_self);
}

/* Either the memory can be made unreachable, or the log says why not. */
static bool deregister_after_abort(struct end *end) {
    int before = logged("the provider still holds"), status = net->deregMr(end->comm, end->mhandle);
    if (status == OK) return CHECK(!mprotect(end->bytes, end->len, PROT_NONE)), true;
    EXPECT(SYSTEM_ERROR, status);
    CHECK(logged("the provider still holds") == before + 1);
    return false;
}

static void a_killed_peer(void) {
    struct end out = open_end(0, LONG), in = open_end(1, LONG);
    pass(&out, SHORT, 0), pass(&in, SHORT, 0);
    char handle[HANDLE_SIZE];
    void *listener;
    if (rank == 1) {
        CALL(net->listen(0, handle, &listener));
        tell(handle, sizeof handle);
        for (;;) pause();
    }
    hear(handle, sizeof handle);
    void *receive = post(&in, 0, LONG, 0), *send = post(&out, 0, LONG, 0);
    signal_peer(SIGKILL);
    EXPECT(REMOTE_ERROR, finish(receive, NULL));
    EXPECT(REMOTE_ERROR, finish(send, NULL));
    EXPECT(REMOTE_ERROR, finish(post(&in, 0, SHORT, 0), NULL));
    EXPECT(REMOTE_ERROR, finish(post(&out, 0, 0, 0), NULL));
    CHECK(logged("died"));

    struct end late = with_memory(connect_to(handle), true, SHORT);
    EXPECT(REMOTE_ERROR, finish(post(&late, 0, SHORT, 0), NULL));
    close_end(&late), close_end(&in), close_end(&out);
}

/* Every call returns while the peer is stopped, none fails, and all goes on when it does. */
static void a_stopped_peer(void) {
    struct end out = open_end(0, LONG), in = open_end(1, LONG);
    pass(&out, SHORT, 0), pass(&in, SHORT, 0);
    if (rank == 1) {
        barrier();
        pass(&out, LONG, 1), pass(&in, LONG, 2);
    } else {
        signal_peer(SIGSTOP);
        void *send = post(&out, 0, LONG, 1), *receive = post(&in, 0, LONG, 0);
        for (double end = seconds() + 1.5; seconds() < end; usleep(1000))
            CHECK(!is_done(send) && !is_done(receive));
        signal_peer(SIGCONT);
        barrier();
        CALL(finish(send, NULL));
        CALL(finish(receive, NULL));
        CHECK(has(in.bytes, LONG, 2));
    }
    close_end(&out), close_end(&in);
}

static void a_listener_that_never_answers(void) {
    char handle[HANDLE_SIZE];
    void *listener;
    if (rank == 1) {
        CALL(net->listen(0, handle, &listener));
        tell(handle, sizeof handle);
        for (;;) pause();
    }
    hear(handle, sizeof handle);
    signal_peer(SIGSTOP);
    struct end end = with_memory(connect_to(handle), true, LONG);
    EXPECT(REMOTE_ERROR, finish(post(&end, 0, LONG, 0), NULL));
    CHECK(logged("gave up on a new peer that did not answer in time"));
    signal_peer(SIGKILL);
}

/* Closing gives up at its deadline, sooner for later comms, and loses nothing even so. */
static void closing_on_a_stopped_peer(void) {
    struct end ends[] = {open_end(0, SHORT), open_end(0, SHORT)};
    pass(&ends[0], SHORT, 0);
    if (rank == 0) {
        signal_peer(SIGSTOP);
        for (int i = 0; i < 2; i++) pass(&ends[i], SHORT, 1 + i);
        for (int i = 0; i < 2; i++) EXPECT(REMOTE_ERROR, net->closeSend(ends[i].comm));
        CHECK(logged("has not answered in 2s") == 1 && logged("has not answered in 40ms") == 1);
        signal_peer(SIGCONT);
    }
    barrier();
    for (int i = 0; rank == 1 && i < 2; i++) pass(&ends[i], SHORT, 1 + i), close_end(&ends[i]);
    barrier();
}

/* The messages come only after their buffers have been deregistered and made unreachable. */
static void aborted_receives(void) {
    struct end aborted = open_end(1, MAX_REQUESTS * 4096), other = open_end(1, SHORT);
    if (rank == 0) {
        void *first = post(&aborted, 0, 4096, 0);
        for (int i = 1; i < MAX_REQUESTS; i++) post(&aborted, i * 4096, 4096, 0);
        usleep(50000);
        CHECK(deregister_after_abort(&aborted));
        EXPECT(INVALID_USAGE, finish(first, NULL));
        close_comm(&aborted);
    }
    barrier();
    for (int i = 0; rank == 1 && i < MAX_REQUESTS; i++) pass(&aborted, SHORT, i);
    if (rank == 1) close_end(&aborted);
    pass(&other, SHORT, 77);
    /* A new connection gets none of the old one's messages. */
    struct end fresh = open_end(1, SHORT);
    pass(&fresh, SHORT, 78);
    close_end(&fresh), close_end(&other);
}

/* A long send whose receive was never posted is recalled, and its receiver gets nothing. */
static void aborted_sends(void) {
    struct end aborted = open_end(0, LONG), other = open_end(0, SHORT);
    if (rank == 0) {
        void *first = post(&aborted, 0, LONG, 0);
        /* This one's memory stays registered, but it must not take the other's place. */
        struct end behind = with_memory(aborted.comm, true, SHORT);
        void *second = post(&behind, 0, SHORT, 1);
        usleep(50000);
        CHECK(!is_done(first) && deregister_after_abort(&aborted));
        EXPECT(SYSTEM_ERROR, finish(second, NULL));
        close_end(&behind);
    }
    barrier();
    void *receive = rank == 1 ? post(&aborted, 0, LONG, 0) : NULL;
    usleep(50000);
    pass(&other, SHORT, 9);
    if (receive) CHECK(!is_done(receive) && is_untouched(aborted.bytes, LONG)), close_end(&aborted);
    close_end(&other);
}

/* The receiver was ready and then stopped, so the provider has the send, and cannot recall it. */
static void a_send_that_the_provider_holds(void) {
    struct end end = open_end(0, LONG), back = open_end(1, SHORT);
    void *request = rank == 1 ? post(&end, 0, LONG, 0) : NULL;
    pass(&back, SHORT, 0);
    if (rank == 0) {
        signal_peer(SIGSTOP);
        post(&end, 0, LONG, 3);
        usleep(200000);
        CHECK(!deregister_after_abort(&end));
        signal_peer(SIGCONT);
    } else {
        CALL(finish(request, NULL));
        CHECK(has(end.bytes, LONG, 3));
        CALL(net->deregMr(end.comm, end.mhandle));
    }
    barrier();
    close_comm(&end), close_end(&back);
}

/* Both ranks abort in the middle of their traffic, and neither tests a request again. */
static void both_abort(void) {
    struct end ends[] = {open_end(0, 8 * LONG), open_end(1, 8 * LONG)};
    for (int i = 0; i < 16; i++) post(&ends[i % 2], i / 2 * LONG, LONG >> i / 2, i);
    for (int i = 0; i < 2; i++) deregister_after_abort(&ends[i]), close_comm(&ends[i]);
    barrier();
}

static void exiting_with_comms_open(void) {
    struct end end = open_end(0, LONG);
    pass(&end, LONG, 0);
    if (!end.sends) post(&end, 0, LONG, 0);
    barrier();
}

static int entries_of(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    for (CHECK(directory); readdir(directory);) count++;
    closedir(directory);
    return count;
}

static void *use_and_unload(void *round) {
    struct end end = open_end(0, LONG);
    pass(&end, LONG, *(int *)round);
    close_end(&end);
    unload();
    /* The thread's destructors run now, and some are the plugin's. */
    return NULL;
}

static void unloading_and_loading(void) {
    int threads = entries_of("/proc/self/task"), descriptors = 0;
    for (int round = 0; round < 3; round++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, use_and_unload, &round) && !pthread_join(thread, NULL));
        /* A thread that has been joined may be listed for a moment more. */
        while (entries_of("/proc/self/task") > threads) usleep(1000);
        CHECK(round == 0 || entries_of("/proc/self/fd") == descriptors);
        descriptors = entries_of("/proc/self/fd");
        load();
    }
    CHECK(logged("device 0 is") == 4);
}

const struct scenario ending_scenarios[] = {
    {"a_sender_that_has_gone", a_sender_that_has_gone, 2, NULL},
    {"closing_at_once", closing_at_once, 2, NULL},
    {"peers_that_come_and_go", peers_that_come_and_go, 2, NULL},
    {"a_killed_peer", a_killed_peer, 2, "2000"},
    {"a_stopped_peer", a_stopped_peer, 2, NULL},
    {"a_listener_that_never_answers", a_listener_that_never_answers, 2, "100"},
    {"closing_on_a_stopped_peer", closing_on_a_stopped_peer, 2, "2000"},
    {"aborted_receives", aborted_receives, 2, NULL},
    {"aborted_sends", aborted_sends, 2, NULL},
    {"a_send_that_the_provider_holds", a_send_that_the_provider_holds, 2, "2000"},
    {"both_abort", both_abort, 2, "2000"},
    {"exiting_with_comms_open", exiting_with_comms_open, 2, NULL},
    {"unloading_and_loading", unloading_and_loading, 2, NULL},
    {0},
};
