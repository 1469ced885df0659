// moodycamel's ConcurrentQueue, with tokens at both ends and a consumer that takes in bulk.
// A descriptor begins with the word that producers write.
#include <concurrentqueue/concurrentqueue.h>

#include "peer.h"

using Descriptor = uint64_t;

struct Queue {
    explicit Queue(size_t capacity) : descriptors(capacity), consumer(descriptors) {}
    moodycamel::ConcurrentQueue<Descriptor *> descriptors;
    alignas(128) moodycamel::ConsumerToken consumer;
};

struct alignas(128) Producer {
    explicit Producer(Queue *queue) : queue(queue), token(queue->descriptors) {}
    Queue *queue;
    moodycamel::ProducerToken token;
};

extern "C" {

Queue *moodycamel_create(size_t capacity) noexcept { return new Queue(capacity); }
void moodycamel_destroy(Queue *queue) noexcept { delete queue; }
Producer *moodycamel_join(Queue *queue) noexcept { return new Producer(queue); }
void moodycamel_leave(Producer *producer) noexcept { delete producer; }

void moodycamel_send_each(Producer *producer, Descriptor *const *descriptors, size_t count,
                          uint64_t word) noexcept {
    for (size_t index = 0; index < count; index++) {
        *descriptors[index] = word;
        REQUIRE(producer->queue->descriptors.enqueue(producer->token, descriptors[index]));
    }
}

void moodycamel_send_batch(Producer *producer, Descriptor *const *descriptors, size_t count,
                           uint64_t word) noexcept {
    for (size_t index = 0; index < count; index++)
        *descriptors[index] = word;
    REQUIRE(producer->queue->descriptors.enqueue_bulk(producer->token, descriptors, count));
}

size_t moodycamel_receive(Queue *queue, Descriptor **descriptors, size_t room) noexcept {
    return queue->descriptors.try_dequeue_bulk(queue->consumer, descriptors, room);
}
}
