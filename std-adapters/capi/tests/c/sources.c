// A source and an op on a progress thread, with a socket pair for a device.
#include "check.h"

#include <sys/socket.h>
#include <unistd.h>

struct device {
    pinlane_engine *engine;
    int ends[2], closes, is_posted;
    uint64_t token;
    char received;
};

static int poll_device(void *context) {
    struct device *device = context;
    if (!device->is_posted || recv(device->ends[0], &device->received, 1, MSG_DONTWAIT) != 1)
        return PINLANE_STEP_IDLE;
    OK(pinlane_engine_wake(device->engine, device->token));
    return device->received == '!' ? -ENETDOWN : PINLANE_STEP_PROGRESSED;
}

// Tells the test that the engine is about to sleep, after which only the descriptor can wake it.
static int prepare_sleep(void *context, int *fd) {
    struct device *device = context;
    if (device->is_posted == 1) {
        device->is_posted = 2;
        CHECK(write(device->ends[0], "z", 1) == 1);
    }
    *fd = device->ends[0];
    return 0;
}

static void close_device(void *context) { ((struct device *)context)->closes++; }

static int poll_receive(void *context, uint64_t token) {
    struct device *device = context;
    if (device->received == 'x')
        return PINLANE_STEP_DONE;
    device->token = token;
    device->is_posted += !device->is_posted;
    return PINLANE_STEP_PARKED;
}

static int receive(char byte) {
    struct device device = {0};
    SIZED(pinlane_engine_options, options, .name = "progress", .spin_ns = 1);
    SIZED(pinlane_source, source, .poll = poll_device, .prepare_sleep = prepare_sleep,
          .close = close_device, .context = &device);
    SIZED(pinlane_op, op, .poll = poll_receive, .context = &device);
    pinlane_lane *lane;
    pinlane_ticket ticket;
    pinlane_outcome outcome;
    char asleep;
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, device.ends));
    OK(pinlane_engine_create(&options, &device.engine));
    OK(pinlane_engine_attach(device.engine, &source));
    OK(pinlane_lane_create(device.engine, PINLANE_RECEIVE, 0, &lane));
    OK(pinlane_lane_submit(lane, &op, &ticket));
    CHECK(read(device.ends[1], &asleep, 1) == 1 && write(device.ends[1], &byte, 1) == 1);
    OK(pinlane_ticket_wait(&ticket, PATIENCE, &outcome));

    int stopped = pinlane_engine_shutdown(device.engine, PATIENCE);
    CHECK((stopped == 0 || (outcome.status && stopped == -ETIMEDOUT)) && device.closes == 1);
    FAILS(pinlane_engine_attach(device.engine, &source), ESHUTDOWN, "");
    OK(pinlane_lane_destroy(lane));
    OK(pinlane_engine_destroy(device.engine));
    close(device.ends[0]);
    close(device.ends[1]);
    return outcome.status;
}

void test_sources(void) {
    OK(receive('x'));
    FAILS(receive('!'), ESHUTDOWN, "the `poll` callback returned");
}
