//! moodycamel's ConcurrentQueue.

use std::convert::identity;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::harness::Case;
use crate::workloads::messages::{self, Descriptor, Pace, Plain, Producer, Shape, Spares};

type SendCall = unsafe extern "C" fn(*mut c_void, *const *mut Descriptor, usize, u64);

// SAFETY: these match the definitions in `c/moodycamel.cpp`.
unsafe extern "C" {
    safe fn moodycamel_create(capacity: usize) -> *mut c_void;
    fn moodycamel_destroy(queue: *mut c_void);
    fn moodycamel_join(queue: *mut c_void) -> *mut c_void;
    fn moodycamel_leave(token: *mut c_void);
    fn moodycamel_send_each(token: *mut c_void, first: *const *mut Descriptor, n: usize, word: u64);
    fn moodycamel_send_batch(
        token: *mut c_void,
        first: *const *mut Descriptor,
        n: usize,
        word: u64,
    );
    fn moodycamel_receive(queue: *mut c_void, first: *mut *mut Descriptor, room: usize) -> usize;
}

pub(crate) fn queues(case: &mut Case<'_>, shape: Shape) {
    case.enter("moodycamel", |contender| {
        let queue = Arc::new(Queue(moodycamel_create(2 * shape.descriptors())));
        let consumer = Arc::clone(&queue);
        let join = move || {
            // SAFETY: the queue is alive, and the token keeps it so.
            Token { raw: unsafe { moodycamel_join(queue.0) }, _queue: Arc::clone(&queue) }
        };
        messages::start(
            contender,
            shape,
            identity,
            join,
            Pace::Paced.apply(move |sink| {
                let mut room = [const { MaybeUninit::<Plain>::uninit() }; 256];
                // SAFETY: only this thread consumes, and `room` is as long as the call is told.
                let count =
                    unsafe { moodycamel_receive(consumer.0, room.as_mut_ptr().cast(), room.len()) };
                for descriptor in &room[..count] {
                    // SAFETY: the call wrote `count` handles that `Token::send` gave up; each is read once.
                    let descriptor = unsafe { descriptor.assume_init_read() };
                    sink.accept(descriptor.word, descriptor);
                }
                count
            }),
        );
    });
}

struct Queue(*mut c_void);

// SAFETY: the queue is thread-safe, given one consumer.
unsafe impl Send for Queue {}
// SAFETY: as for `Send`.
unsafe impl Sync for Queue {}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: every token is gone, because each held a reference to this.
        unsafe { moodycamel_destroy(self.0) };
    }
}

struct Token {
    raw: *mut c_void,
    _queue: Arc<Queue>,
}

impl Token {
    fn send(&mut self, call: SendCall, descriptors: Spares<'_, Plain>, word: u64) {
        let descriptors = descriptors.into_raw();
        // SAFETY: the token is this thread's own, and the ring that holds the handles is still
        // borrowed. A reference has the layout of a pointer.
        unsafe { call(self.raw, descriptors.cast(), descriptors.len(), word) };
    }
}

impl Producer<Plain> for Token {
    fn send_each(&mut self, descriptors: Spares<'_, Plain>, word: u64) {
        self.send(moodycamel_send_each, descriptors, word);
    }

    fn send_batch(&mut self, descriptors: Spares<'_, Plain>, word: u64) {
        self.send(moodycamel_send_batch, descriptors, word);
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        // SAFETY: `raw` came from `moodycamel_join`, and its queue is still alive.
        unsafe { moodycamel_leave(self.raw) };
    }
}
