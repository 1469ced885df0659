// The header as C++ uses it: smart pointers, lambdas, and tickets that move.
#include "check.h"

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

template <class T, class Options>
auto make(int (*create)(const Options *, T **), int (*destroy)(T *), Options options) {
    options.struct_size = sizeof options;
    T *handle = nullptr;
    OK(create(&options, &handle));
    auto deleter = [destroy](T *handle) { OK(destroy(handle)); };
    return std::unique_ptr<T, decltype(deleter)>(handle, deleter);
}

struct Request {
    pinlane_pool *pool;
    pinlane_buffer *buffer;
    std::atomic<int> &sum;
};

int main() {
    constexpr int threads = 2, ops = 50;
    pinlane_pool_options sizes{};
    sizes.entry_size = sizeof(int);
    auto pool = make(pinlane_pool_create, pinlane_pool_destroy, sizes);
    auto engine = make(pinlane_engine_create, pinlane_engine_destroy, pinlane_engine_options{});
    pinlane_lane *lane = nullptr;
    OK(pinlane_lane_create(engine.get(), PINLANE_SEND, 0, &lane));

    pinlane_op prototype{};
    prototype.struct_size = sizeof prototype;
    prototype.poll = [](void *context, uint64_t) {
        auto request = static_cast<Request *>(context);
        request->sum += *static_cast<int *>(request->buffer->address);
        return PINLANE_STEP_DONE;
    };
    prototype.complete = [](void *context, int status) {
        std::unique_ptr<Request> request(static_cast<Request *>(context));
        OK(status);
        OK(pinlane_pool_put(request->pool, request->buffer));
    };

    std::atomic<int> sum{0};
    auto submit = [&](bool wants_tickets) {
        std::vector<pinlane_ticket> tickets;
        for (int number = 1; number <= ops; number++) {
            auto request = new Request{pool.get(), nullptr, sum};
            OK(pinlane_pool_take(pool.get(), &request->buffer));
            *static_cast<int *>(request->buffer->address) = number;
            pinlane_op op = prototype;
            op.context = request;
            OK(pinlane_lane_submit(lane, &op, wants_tickets ? &tickets.emplace_back() : nullptr));
        }
        for (auto &ticket : tickets) {
            pinlane_outcome outcome;
            OK(pinlane_ticket_wait(&ticket, PATIENCE, &outcome));
            OK(outcome.status);
        }
    };
    std::thread other(submit, false);
    submit(true);
    other.join();

    OK(pinlane_engine_shutdown(engine.get(), PATIENCE));
    OK(pinlane_lane_destroy(lane));
    CHECK(sum == threads * ops * (ops + 1) / 2);
    puts(pinlane_version());
}
