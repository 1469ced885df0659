//! An op that ends in any of the ways that an op can, and checks how the engine treats it.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pinlane::progress::{Context, Custody, Op, OpError, Step};

use crate::dice::Dice;
use crate::holdings::Held;
use crate::ledger::Receipt;

/// The token of the op that parked last, for any thread to wake on any engine.
pub(crate) static LAST_PARKED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Done,
    Fails,
    Panics,
    /// Until it is cancelled, times out or is aborted.
    Stalls,
}

pub(crate) struct Work {
    held: Option<Held>,
    stamp: u64,
    /// The stamp of the last op of this worker that started on this lane.
    last_started: Option<Arc<AtomicU64>>,
    polls_left: usize,
    ending: Ending,
    /// How many times `stop` answers that a device still has the buffers.
    retentions: usize,
    has_ended: bool,
    _receipt: Receipt,
}

impl Work {
    pub(crate) fn new(
        dice: &mut Dice,
        held: Option<Held>,
        stamp: u64,
        order: &Arc<AtomicU64>,
    ) -> Self {
        let ending = match dice.below(64) {
            0 => Ending::Fails,
            1 => Ending::Panics,
            2..=5 => Ending::Stalls,
            _ => Ending::Done,
        };
        Self {
            held,
            stamp,
            last_started: Some(Arc::clone(order)),
            polls_left: dice.below(3),
            ending,
            retentions: dice.below(2),
            has_ended: false,
            _receipt: Receipt::new(),
        }
    }

    pub(crate) fn stalls(&self) -> bool {
        self.ending == Ending::Stalls
    }

    pub(crate) fn assert_done(&self) {
        assert!(self.has_ended && self.ending == Ending::Done, "an unfinished op was called done");
    }
}

impl Op for Work {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        assert!(!self.has_ended, "an op was polled after its end");
        if let Some(last) = self.last_started.take() {
            assert!(last.swap(self.stamp, Relaxed) < self.stamp, "a lane lost its order");
        }
        self.held.iter_mut().for_each(|held| held.pass_to(!self.stamp));
        if self.polls_left > 0 {
            self.polls_left -= 1;
            return Step::Progressed;
        }
        self.has_ended = !self.stalls();
        match self.ending {
            Ending::Done => Step::Done,
            Ending::Fails => Step::Failed(OpError::new("it was meant to fail")),
            // This does not run the panic hook.
            Ending::Panics => resume_unwind(Box::new("it was meant to panic")),
            Ending::Stalls => {
                cx.mark_posted();
                LAST_PARKED.store(cx.token().to_bits(), Relaxed);
                Step::Parked
            }
        }
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        assert!(self.last_started.is_none(), "an op was stopped before it started");
        self.has_ended = true;
        if self.retentions == 0 {
            return Custody::Released;
        }
        self.retentions -= 1;
        cx.wake(cx.token());
        Custody::Retained
    }

    fn abandon(&mut self, _: &mut Context<'_>) {
        assert!(self.last_started.is_some(), "an op was abandoned after it started");
        self.has_ended = true;
    }
}
