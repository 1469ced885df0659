// Ops on an inline engine, where every step is the test's to take.
#include "check.h"

// An op that gives whichever answers the test sets.
struct puppet {
    int step, retains;
    int polls, stops, completions, status;
    uint64_t token;
    pinlane_ticket ticket;
};

static pinlane_engine *engine;
static pinlane_lane *lane;

static int poll_puppet(void *context, uint64_t token) {
    struct puppet *puppet = context;
    puppet->polls++;
    puppet->token = token;
    return puppet->step;
}

static int stop_puppet(void *context, int status) {
    struct puppet *puppet = context;
    CHECK(status < 0);
    puppet->stops++;
    return puppet->retains;
}

static void complete_puppet(void *context, int status) {
    struct puppet *puppet = context;
    puppet->completions++;
    puppet->status = status;
}

static int submit_with(struct puppet *puppet, pinlane_op op) {
    op.struct_size = sizeof op;
    op.poll = poll_puppet;
    op.stop = stop_puppet;
    op.complete = complete_puppet;
    op.context = puppet;
    return pinlane_lane_submit(lane, &op, &puppet->ticket);
}

static int submit(struct puppet *puppet) { return submit_with(puppet, (pinlane_op){0}); }

static void settle(void) {
    for (int pass = 0; pass < 8; pass++)
        CHECK(pinlane_engine_poll(engine) >= 0);
}

static int ends_with(struct puppet *puppet, int status) {
    pinlane_outcome outcome;
    OK(pinlane_ticket_wait(&puppet->ticket, PATIENCE, &outcome));
    return outcome.status == status && !outcome.retained && puppet->status == status &&
           puppet->completions == 1;
}

static void ops_start_in_order_and_a_parked_one_waits_for_its_token(void) {
    struct puppet first = {.step = PINLANE_STEP_PARKED}, second = {.step = PINLANE_STEP_DONE};
    pinlane_outcome outcome;
    OK(submit(&first));
    OK(submit(&second));
    settle();
    CHECK(first.polls == 1 && second.polls == 0);
    FAILS(pinlane_ticket_wait(&second.ticket, 0, &outcome), ETIMEDOUT, "timed out");
    FAILS(pinlane_engine_drain(engine, 0), ETIMEDOUT, "");

    first.step = PINLANE_STEP_PARKED | PINLANE_STEP_FLAG_POSTED;
    OK(pinlane_engine_wake(engine, first.token));
    CHECK(ends_with(&second, 0) && first.completions == 0);
    FAILS(pinlane_ticket_wait(&second.ticket, 0, &outcome), EALREADY, "spent");
    FAILS(pinlane_ticket_cancel(&second.ticket), EALREADY, "spent");

    OK(pinlane_ticket_release(&first.ticket));
    FAILS(pinlane_ticket_release(&first.ticket), EALREADY, "spent");
    first.step = PINLANE_STEP_DONE;
    OK(pinlane_engine_wake(engine, first.token));
    OK(pinlane_engine_drain(engine, PINLANE_FOREVER));
    CHECK(first.completions == 1 && first.stops == 0);
    OK(pinlane_engine_wake(engine, first.token));
}

static void a_failure_fails_the_lane_until_it_is_reset(void) {
    struct puppet bad = {.step = -EHOSTDOWN}, behind = {0}, later = {0}, nonsense = {.step = 77};
    OK(submit(&bad));
    OK(submit(&behind));
    CHECK(ends_with(&bad, -EHOSTDOWN) && bad.stops == 1);
    CHECK(ends_with(&behind, -EPIPE) && behind.polls == 0 && behind.stops == 0);
    CHECK(strstr(pinlane_last_error(), "failed the lane"));
    OK(pinlane_lane_reset(lane));
    OK(submit(&later));
    OK(submit(&nonsense));
    CHECK(ends_with(&later, 0) && ends_with(&nonsense, -EINVAL));
}

static void an_independent_lane_outlives_a_timeout(void) {
    OK(pinlane_lane_destroy(lane));
    OK(pinlane_lane_create(engine, PINLANE_RECEIVE, PINLANE_LANE_FLAG_INDEPENDENT, &lane));
    struct puppet slow = {.step = PINLANE_STEP_IDLE}, behind = {0};
    OK(submit_with(&slow, (pinlane_op){.timeout_ns = 20000000}));
    OK(submit(&behind));
    CHECK(ends_with(&slow, -ETIMEDOUT) && ends_with(&behind, 0));
}

static void a_retained_op_completes_only_when_the_device_lets_go(void) {
    struct puppet stuck = {.step = PINLANE_STEP_PARKED, .retains = 1};
    pinlane_outcome outcome;
    OK(submit(&stuck));
    settle();
    OK(pinlane_ticket_cancel(&stuck.ticket));
    OK(pinlane_ticket_wait(&stuck.ticket, PATIENCE, &outcome));
    CHECK(outcome.status == -ECANCELED && outcome.retained && stuck.completions == 0);
    stuck.retains = 0;
    OK(pinlane_engine_wake(engine, stuck.token));
    OK(pinlane_engine_drain(engine, PATIENCE));
    CHECK(stuck.completions == 1 && stuck.status == -ECANCELED);
}

static void a_counter_holds_a_group_that_then_runs_together(void) {
    pinlane_counter *counter;
    struct puppet first = {.step = PINLANE_STEP_IDLE}, second = {0}, after = {0};
    OK(pinlane_counter_create(engine, &counter));
    OK(submit_with(&first, (pinlane_op){.group = 7, .counter = counter, .count = 2}));
    OK(submit_with(&second, (pinlane_op){.group = 7}));
    OK(submit(&after));
    OK(pinlane_counter_release(counter, 1));
    settle();
    CHECK(first.polls == 0 && second.polls == 0);
    OK(pinlane_counter_release(counter, 2));
    CHECK(ends_with(&second, 0) && first.polls > 0 && after.polls == 0);
    first.step = PINLANE_STEP_DONE;
    CHECK(ends_with(&first, 0) && ends_with(&after, 0));
    OK(pinlane_counter_destroy(counter));
}

static void a_shutdown_completes_every_accepted_op_and_no_other(void) {
    struct puppet ops[4] = {{.step = PINLANE_STEP_IDLE}}, refused = {0};
    for (int i = 0; i < 4; i++) {
        OK(submit(&ops[i]));
        if (i < 2)
            settle();
    }
    FAILS(submit(&refused), EAGAIN, "full");
    FAILS(pinlane_engine_shutdown(engine, 0), ETIMEDOUT, "");
    FAILS(pinlane_engine_shutdown(engine, 0), EALREADY, "already");
    for (int i = 0; i < 4; i++)
        CHECK(ends_with(&ops[i], -ESHUTDOWN) && ops[i].stops == (i == 0));
    FAILS(submit(&refused), ESHUTDOWN, "");
    CHECK(refused.completions == 0);
}

static void a_ticket_and_a_lane_outlive_their_engine(void) {
    struct puppet unseen = {0};
    SIZED(pinlane_engine_options, options, .flags = PINLANE_ENGINE_FLAG_INLINE);
    OK(submit(&unseen));
    OK(pinlane_engine_destroy(engine));
    CHECK(ends_with(&unseen, -ESHUTDOWN));
    OK(pinlane_engine_create(&options, &engine));
}

void test_engine(void) {
    void (*const tests[])(void) = {
        ops_start_in_order_and_a_parked_one_waits_for_its_token,
        a_failure_fails_the_lane_until_it_is_reset,
        an_independent_lane_outlives_a_timeout,
        a_retained_op_completes_only_when_the_device_lets_go,
        a_counter_holds_a_group_that_then_runs_together,
        a_shutdown_completes_every_accepted_op_and_no_other,
        a_ticket_and_a_lane_outlive_their_engine,
    };
    SIZED(pinlane_engine_options, options, .flags = PINLANE_ENGINE_FLAG_INLINE, .max_in_flight = 4);
    for (size_t test = 0; test < sizeof tests / sizeof *tests; test++) {
        OK(pinlane_engine_create(&options, &engine));
        OK(pinlane_lane_create(engine, PINLANE_SEND, 0, &lane));
        tests[test]();
        OK(pinlane_engine_destroy(engine));
        OK(pinlane_lane_destroy(lane));
    }
}
