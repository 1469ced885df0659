// Callbacks that destroy what is calling them, or outlast it. Valgrind shows any use after free.
#define _POSIX_C_SOURCE 200809L
#include "check.h"

#include <semaphore.h>

static pinlane_engine *engine;
static pinlane_lane *lane;
static sem_t entered, may_return, closed;

static int poll_nothing(void *context) {
    (void)context;
    return PINLANE_STEP_IDLE;
}

static void close_and_wake(void *context) {
    (void)context;
    OK(pinlane_engine_wake(engine, 0));
    OK(sem_post(&closed));
}

static void start(uint32_t flags, uint64_t grace_ns) {
    SIZED(pinlane_engine_options, options, .flags = flags, .grace_ns = grace_ns);
    SIZED(pinlane_source, source, .poll = poll_nothing, .close = close_and_wake);
    OK(pinlane_engine_create(&options, &engine));
    OK(pinlane_engine_attach(engine, &source));
    OK(pinlane_lane_create(engine, PINLANE_SEND, 0, &lane));
}

static int finish_at_once(void *context, uint64_t token) {
    (void)context, (void)token;
    return PINLANE_STEP_DONE;
}

static void destroy_engine(void *context, int status) {
    CHECK(!context && status == 0);
    FAILS(pinlane_engine_destroy(engine), EBUSY, "callbacks are still to come");
    FAILS(pinlane_engine_destroy(engine), EBUSY, "callbacks are still to come");
    OK(sem_post(&entered));
}

static void a_destroy_from_a_callback_says_that_more_are_to_come(uint32_t flags) {
    SIZED(pinlane_op, op, .poll = finish_at_once, .complete = destroy_engine);
    start(flags, PATIENCE);
    OK(pinlane_lane_submit(lane, &op, NULL));
    while (flags && sem_trywait(&entered) != 0)
        CHECK(pinlane_engine_poll(engine) >= 0);
    CHECK(flags || sem_wait(&entered) == 0);
    OK(pinlane_engine_destroy(engine));
    OK(sem_trywait(&closed));
    OK(pinlane_lane_destroy(lane));
}

static int block(void *context, uint64_t token) {
    (void)context, (void)token;
    OK(sem_post(&entered));
    OK(sem_wait(&may_return));
    return PINLANE_STEP_DONE;
}

static void a_destroy_that_a_callback_outlasts_keeps_the_handle(int shuts_down_first) {
    SIZED(pinlane_op, op, .poll = block);
    start(0, 1000000);
    OK(pinlane_lane_submit(lane, &op, NULL));
    OK(sem_wait(&entered));
    CHECK(!shuts_down_first || pinlane_engine_shutdown(engine, 0) == -EBUSY);
    FAILS(pinlane_engine_destroy(engine), EBUSY, "callbacks are still to come");
    OK(sem_post(&may_return));
    int code;
    while ((code = pinlane_engine_destroy(engine)) == -EBUSY)
        continue;
    CHECK(code == 0 && sem_trywait(&closed) == 0);
    OK(pinlane_lane_destroy(lane));
}

static int use_own_ticket(void *ticket, uint64_t token) {
    pinlane_outcome outcome;
    (void)token;
    FAILS(pinlane_ticket_release(ticket), EDEADLK, "inside a wait");
    FAILS(pinlane_ticket_wait(ticket, 0, &outcome), EDEADLK, "inside a wait");
    OK(pinlane_ticket_cancel(ticket));
    return PINLANE_STEP_PARKED;
}

static void a_callback_inside_a_wait_may_cancel_that_ticket_but_not_spend_it(void) {
    pinlane_ticket ticket;
    pinlane_outcome outcome;
    SIZED(pinlane_op, op, .poll = use_own_ticket, .context = &ticket);
    start(PINLANE_ENGINE_FLAG_INLINE, 0);
    OK(pinlane_lane_submit(lane, &op, &ticket));
    OK(pinlane_ticket_wait(&ticket, PATIENCE, &outcome));
    CHECK(outcome.status == -ECANCELED);
    OK(pinlane_lane_destroy(lane));
    OK(pinlane_engine_destroy(engine));
    OK(sem_trywait(&closed));
}

void test_reentry(void) {
    OK(sem_init(&entered, 0, 0) || sem_init(&may_return, 0, 0) || sem_init(&closed, 0, 0));
    a_destroy_that_a_callback_outlasts_keeps_the_handle(0);
    a_destroy_that_a_callback_outlasts_keeps_the_handle(1);
    a_destroy_from_a_callback_says_that_more_are_to_come(0);
    a_destroy_from_a_callback_says_that_more_are_to_come(PINLANE_ENGINE_FLAG_INLINE);
    a_callback_inside_a_wait_may_cancel_that_ticket_but_not_spend_it();
}
