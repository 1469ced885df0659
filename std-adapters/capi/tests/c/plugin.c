// A plugin with one entry point, which leaves nothing of its own behind.
#include "check.h"

#include <pthread.h>

#if PINLANE_VERSION_MAJOR == 0 && PINLANE_VERSION_MINOR < 1
#error "the version macros work in the preprocessor"
#endif

static int stay_parked(void *context, uint64_t token) {
    (void)context, (void)token;
    return PINLANE_STEP_PARKED;
}

static void *create(void *options) {
    pinlane_engine *engine;
    OK(pinlane_engine_create(options, &engine));
    return engine;
}

static void wait_and_destroy(pinlane_engine *engine) {
    SIZED(pinlane_op, op, .poll = stay_parked);
    pinlane_lane *lane;
    OK(pinlane_lane_create(engine, PINLANE_SEND, 0, &lane));
    OK(pinlane_lane_submit(lane, &op, NULL));
    CHECK(pinlane_engine_drain(engine, 1000000) == -ETIMEDOUT);
    OK(pinlane_lane_destroy(lane));
    OK(pinlane_engine_destroy(engine));
}

void plugin_run(void) {
    SIZED(pinlane_engine_options, options, .flags = PINLANE_ENGINE_FLAG_INLINE);
    wait_and_destroy(create(&options));

    // Waiting for an engine's thread leaves this one a destructor. Had it made that engine too, it
    // would have another, of the kind for which the loader itself keeps a library.
    pthread_t maker;
    void *engine;
    options.flags = 0;
    OK(pthread_create(&maker, NULL, create, &options));
    OK(pthread_join(maker, &engine));
    wait_and_destroy(engine);
    printf("%d.%d.%d\n", PINLANE_VERSION_MAJOR, PINLANE_VERSION_MINOR, PINLANE_VERSION_PATCH);
}
