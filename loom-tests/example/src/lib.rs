//! A runtime's outbox: pinlane's queue, and a flow-control protocol of the runtime's own.
//!
//! Its atomic comes from `pinlane_core::sync`, so under `--cfg pinlane_loom` loom sees that and the
//! queue's atomics together, and the models below check how the two interact.

use std::collections::VecDeque;

use pinlane_core::queue::{Consumer, Node, Queue, Wake};
use pinlane_core::sync::{AtomicU32, Ordering};

type Message = Box<Node<&'static str>>;

/// Messages that wait for a progress thread, which spends one credit on each.
#[derive(Default)]
pub struct Outbox {
    messages: Queue<Message>,
    credits: AtomicU32,
}

impl Outbox {
    /// Queues a message, and says whether the progress thread must be woken.
    pub fn post(&self, text: &'static str) -> Wake {
        self.messages.push(Box::new(Node::new(text))).expect("the outbox never closes")
    }

    /// Lets one more message go, and says whether the progress thread must be woken.
    pub fn grant(&self) -> Wake {
        // Relaxed is enough, because the nudge publishes whatever came before it.
        self.credits.fetch_add(1, Ordering::Relaxed);
        self.messages.nudge()
    }

    /// The progress thread's end. There is only one.
    pub fn sender(&self) -> Option<Sender<'_>> {
        let consumer = self.messages.consumer()?;
        Some(Sender { credits: &self.credits, consumer, backlog: VecDeque::new() })
    }
}

/// The progress thread's end of an [`Outbox`].
pub struct Sender<'a> {
    credits: &'a AtomicU32,
    consumer: Consumer<'a, Message>,
    backlog: VecDeque<Message>,
}

impl Sender<'_> {
    /// Sends what it can, and returns once the thread may sleep.
    pub fn run_until_idle(&mut self, mut send: impl FnMut(&'static str)) {
        loop {
            self.backlog.extend(self.consumer.drain());
            while self.credits.load(Ordering::Relaxed) > 0
                && let Some(message) = self.backlog.pop_front()
            {
                self.credits.fetch_sub(1, Ordering::Relaxed);
                send(message.into_inner());
            }
            if self.consumer.try_sleep() {
                return;
            }
        }
    }
}

#[cfg(all(test, pinlane_loom))]
mod models {
    use std::sync::Arc;

    use pinlane_core::sync::{self, AtomicBool};

    use super::*;

    /// A flag of the runtime's own, which is a `static` outside a model.
    struct Started(AtomicBool);

    impl Started {
        sync::const_unless_loom! {
            const fn new() -> Self {
                Self(AtomicBool::new(false))
            }
        }
    }

    #[test]
    fn a_thread_that_spins_on_a_flag_finds_what_was_posted_before_it() {
        loom::model(|| {
            let shared = Arc::new((Outbox::default(), Started::new()));
            let theirs = Arc::clone(&shared);
            loom::thread::spawn(move || {
                let (outbox, started) = &*theirs;
                outbox.post("hello");
                outbox.grant();
                started.0.store(true, Ordering::Release);
            });

            let ((outbox, started), mut sent) = (&*shared, Vec::new());
            while !started.0.load(Ordering::Acquire) {
                sync::spin_loop();
            }
            outbox.sender().unwrap().run_until_idle(|text| sent.push(text));
            assert_eq!(sent, ["hello"]);
        });
    }

    /// A credit arrives while the progress thread is on its way to sleep.
    fn a_credit_races_with_the_sleep(grant: fn(&Outbox) -> Wake) {
        loom::model(move || {
            // Make everything inside the model: loom's atomics cannot be statics.
            let outbox = Arc::new(Outbox::default());
            outbox.post("hello");
            let peer = loom::thread::spawn({
                let outbox = Arc::clone(&outbox);
                move || grant(&outbox)
            });

            let (mut sender, mut sent) = (outbox.sender().unwrap(), Vec::new());
            sender.run_until_idle(|text| sent.push(text));
            if peer.join().unwrap() == Wake::Needed {
                sender.run_until_idle(|text| sent.push(text));
            }
            assert!(sent == ["hello"], "the thread sleeps with a message and a credit");
        });
    }

    #[test]
    fn a_credit_is_never_slept_through() {
        a_credit_races_with_the_sleep(Outbox::grant);
    }

    /// The same two lines, swapped. On real threads this would fail only once in a long while.
    #[test]
    #[should_panic(expected = "sleeps with a message and a credit")]
    fn loom_finds_the_lost_wake_up_when_the_nudge_comes_first() {
        a_credit_races_with_the_sleep(|outbox| {
            let wake = outbox.messages.nudge();
            outbox.credits.fetch_add(1, Ordering::Relaxed);
            wake
        });
    }
}
