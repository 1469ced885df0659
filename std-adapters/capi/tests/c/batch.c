// Batches, on an inline engine.
#include "check.h"

static char started[16];
static int completions;

static int note_start(void *name, uint64_t token) {
    (void)token;
    strncat(started, name, 1);
    return PINLANE_STEP_DONE;
}

static void note_end(void *name, int status) {
    CHECK(name && status == 0);
    completions++;
}

static pinlane_engine *create(size_t max_in_flight) {
    SIZED(pinlane_engine_options, options, .flags = PINLANE_ENGINE_FLAG_INLINE,
          .max_in_flight = max_in_flight);
    pinlane_engine *engine;
    OK(pinlane_engine_create(&options, &engine));
    return engine;
}

void test_batch(void) {
    pinlane_engine *engine = create(4), *other = create(4);
    pinlane_lane *send, *receive, *foreign;
    OK(pinlane_lane_create(engine, PINLANE_SEND, 0, &send));
    OK(pinlane_lane_create(engine, PINLANE_RECEIVE, 0, &receive));
    OK(pinlane_lane_create(other, PINLANE_SEND, 0, &foreign));
    pinlane_lane *lanes[] = {send, receive, send, foreign, send};
    pinlane_op ops[5];
    pinlane_ticket tickets[5];
    pinlane_outcome outcome;
    static char names[] = "sRtUv";
    for (int i = 0; i < 5; i++)
        ops[i] = (pinlane_op){.struct_size = sizeof *ops, .poll = note_start, .complete = note_end,
                              .context = &names[i]};

    // Each refusal comes after other ops were staged, and leaves their room free.
    FAILS(pinlane_engine_submit(engine, lanes, ops, 4, tickets), EXDEV, "lane");
    FAILS(pinlane_ticket_release(&tickets[0]), EALREADY, "spent");
    lanes[3] = NULL;
    FAILS(pinlane_engine_submit(engine, lanes, ops, 4, NULL), EINVAL, "is null");
    lanes[3] = receive;
    FAILS(pinlane_engine_submit(engine, lanes, ops, 5, tickets), EAGAIN, "");
    ops[3].struct_size -= 8;
    FAILS(pinlane_engine_submit(engine, lanes, ops, 4, tickets), EINVAL, "differ");
    ops[3].struct_size += 8;
    FAILS(pinlane_engine_submit(engine, lanes, NULL, 1, NULL), EINVAL, "is null");
    OK(pinlane_engine_submit(engine, NULL, NULL, 0, NULL));
    OK(pinlane_engine_drain(engine, PATIENCE));
    CHECK(*started == 0 && completions == 0);

    OK(pinlane_engine_submit(engine, lanes, ops, 4, tickets));
    for (int i = 0; i < 4; i++)
        CHECK(pinlane_ticket_wait(&tickets[i], PATIENCE, &outcome) == 0 && outcome.status == 0);
    CHECK(strcmp(started, "RUst") == 0 && completions == 4);

    // An array from a later header, whose ops are longer.
    struct {
        pinlane_op op;
        uint64_t unset;
    } longer[2] = {{ops[0], 0}, {ops[1], 0}};
    longer[0].op.struct_size = longer[1].op.struct_size = sizeof *longer;
    OK(pinlane_engine_submit(engine, lanes, &longer[0].op, 2, NULL));
    OK(pinlane_engine_shutdown(engine, PATIENCE));
    FAILS(pinlane_engine_submit(engine, lanes, ops, 2, tickets), ESHUTDOWN, "");
    CHECK(strcmp(started, "RUstRs") == 0 && completions == 6);

    OK(pinlane_lane_destroy(send));
    OK(pinlane_lane_destroy(receive));
    OK(pinlane_lane_destroy(foreign));
    OK(pinlane_engine_destroy(engine));
    OK(pinlane_engine_destroy(other));
}
