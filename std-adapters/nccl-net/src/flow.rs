//! Keeps a sender from running ahead of its receiver.
//!
//! All connections share the provider's queues. A long send that waits there for its receive cannot
//! be recalled, and can hold up the very traffic that its receiver is waiting for. So the receiver
//! says "ready" for each buffer that it posts, and until then a long send waits in the engine.

use std::sync::{Arc, OnceLock};

use pinlane::Rank;
use pinlane::buffer::View;
use pinlane::progress::{
    Batch, Context, Counter, Custody, Direction, Handle, Lane, Op, OpError, Options, Refusal, Step,
    Ticket,
};
use pinlane::transport::{RecvOp, SendOp};

use crate::network::Network;
use crate::request::State;
use crate::tags::Folded;

/// Providers send this much without waiting for a receive.
const LONGEST_EAGER: usize = 4096;
/// How many such sends of one tag may be ahead of their receives.
const EAGER_WINDOW: usize = 256;

/// Stages a receive, and the message that tells its sender so.
pub(crate) fn receive<'a>(
    (network, from): (&Network, Rank),
    (batch, lane): (&mut Batch<'a>, &'a Lane),
    tags: Folded,
    view: View,
) -> Result<State, Refusal> {
    let ticket = batch.push(lane, network.endpoint.recv(from, tags.data, view))?;
    // If this fails, the peer is lost and the receive says so.
    drop(batch.push(lane, network.endpoint.send(from, tags.ready, network.empty.clone()))?);
    Ok(State::Receiving(ticket))
}

/// The sends of one tag. They have a lane of their own, since NCCL keeps no order between tags.
pub(crate) struct Stream {
    lane: Lane,
    sends: usize,
    gate: Arc<Gate>,
}

struct Gate {
    /// How many receives the peer has posted.
    receives: Counter,
    /// Set once a send has been cancelled. A later one would land in the buffer meant for that.
    broken: OnceLock<()>,
}

pub(crate) struct Sending {
    pub(crate) send: Ticket<SendOp<View>>,
    ready: Ticket<Ready>,
    gate: Arc<Gate>,
}

impl Stream {
    pub(crate) fn new(engine: &Handle) -> Self {
        let gate = Arc::new(Gate { receives: engine.counter(), broken: OnceLock::new() });
        Self { lane: engine.lane(Direction::Send), sends: 0, gate }
    }

    pub(crate) fn send(
        &mut self,
        (network, to): (&Network, Rank),
        tags: Folded,
        view: View,
    ) -> Result<State, Refusal> {
        let (endpoint, number) = (&network.endpoint, self.sends + 1);
        let lead = if view.len() <= LONGEST_EAGER { EAGER_WINDOW } else { 0 };
        let held = Options::new().hold(&self.gate.receives, number.saturating_sub(lead));
        let message = endpoint.recv(to, tags.ready, network.empty.clone());

        let mut batch = endpoint.engine().batch();
        let ready =
            batch.push(&self.lane, Ready { message, number, gate: Arc::clone(&self.gate) })?;
        let send = batch.push_with(&self.lane, endpoint.send(to, tags.data, view), held)?;
        batch.commit()?;
        self.sends = number;
        Ok(State::Sending(Sending { send, ready, gate: Arc::clone(&self.gate) }))
    }
}

impl Sending {
    pub(crate) fn cancel(&self) {
        self.gate.broken.get_or_init(|| ());
        self.send.cancel();
        self.ready.cancel();
    }
}

/// Receives one "ready", and releases the sends that were held for it. If it fails, as when the peer
/// is lost, so do the lane and all the sends that have not started.
struct Ready {
    message: RecvOp<View>,
    number: usize,
    gate: Arc<Gate>,
}

impl Op for Ready {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        if self.gate.broken.get().is_some() {
            return Step::Failed(OpError::Cancelled);
        }
        let step = self.message.poll(cx);
        if matches!(step, Step::Done) {
            self.gate.receives.release(self.number);
        }
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.message.stop(cx)
    }
}
