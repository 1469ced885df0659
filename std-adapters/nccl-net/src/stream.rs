//! The sends of one tag, which must reach their buffers in order.

use std::sync::Arc;

use pinlane::buffer::View;
use pinlane::progress::{
    Context, Custody, Direction, Handle, Lane, Op, OpError, Refusal, Step, Ticket,
};
use pinlane::transport::{SendOp, WithCredit};
use pinlane_core::sync::{AtomicUsize, Ordering};

/// It has a lane of its own, since NCCL keeps no order between tags.
pub(crate) struct Stream {
    lane: Lane,
    sends: usize,
    /// The number of the first send that was cancelled. The engine's cancel orders it, so every
    /// access is Relaxed.
    cut: Arc<AtomicUsize>,
}

pub(crate) struct Sending {
    pub(crate) ticket: Ticket<StreamSend>,
    number: usize,
    cut: Arc<AtomicUsize>,
}

/// Fails if an earlier send was cancelled, since it would land in the buffer meant for that one.
pub(crate) struct StreamSend {
    pub(crate) send: WithCredit<SendOp<View>>,
    number: usize,
    cut: Arc<AtomicUsize>,
}

impl Stream {
    pub(crate) fn new(engine: &Handle) -> Self {
        Self { lane: engine.lane(Direction::Send), sends: 0, cut: Arc::new(usize::MAX.into()) }
    }

    pub(crate) fn submit(&mut self, send: WithCredit<SendOp<View>>) -> Result<Sending, Refusal> {
        self.sends += 1;
        let (number, cut) = (self.sends, Arc::clone(&self.cut));
        let ticket = self.lane.submit(StreamSend { send, number, cut: Arc::clone(&cut) })?;
        Ok(Sending { ticket, number, cut })
    }
}

impl Sending {
    pub(crate) fn cancel(&self) {
        self.cut.fetch_min(self.number, Ordering::Relaxed);
        self.ticket.cancel();
    }
}

impl Op for StreamSend {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        if self.cut.load(Ordering::Relaxed) < self.number {
            return Step::Failed(OpError::Cancelled);
        }
        self.send.poll(cx)
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.send.stop(cx)
    }
}
