// A plugin with one entry point, which leaves nothing of its own behind.
#include "check.h"

#if PINLANE_VERSION_MAJOR == 0 && PINLANE_VERSION_MINOR < 1
#error "the version macros work in the preprocessor"
#endif

static int stay_parked(void *context, uint64_t token) {
    (void)context, (void)token;
    return PINLANE_STEP_PARKED;
}

void plugin_run(void) {
    SIZED(pinlane_engine_options, options, .flags = PINLANE_ENGINE_FLAG_INLINE);
    SIZED(pinlane_op, op, .poll = stay_parked);
    pinlane_engine *engine;
    pinlane_lane *lane;
    OK(pinlane_engine_create(&options, &engine));
    OK(pinlane_lane_create(engine, PINLANE_SEND, 0, &lane));
    OK(pinlane_lane_submit(lane, &op, NULL));
    // A wait makes the thread known to the library.
    CHECK(pinlane_engine_drain(engine, 1000000) == -ETIMEDOUT);
    OK(pinlane_lane_destroy(lane));
    OK(pinlane_engine_destroy(engine));
    printf("%d.%d.%d\n", PINLANE_VERSION_MAJOR, PINLANE_VERSION_MINOR, PINLANE_VERSION_PATCH);
}
