//! The collectives of a window, as tagged messages up and down a binary tree of ranks.

use std::time::{Duration, Instant};

use super::message::{self, Body, CollectiveError, Reduce};
use crate::Rank;
use crate::progress::{Direction, Op, Options, Ticket, WaitError};
use crate::transport::{Endpoint, SendOp, Tag};
use crate::window::regions::scratch::{Scratch, ScratchBuffer};
use crate::window::wire::frame::Owner;
use crate::window::{Destination, WindowError};

/// Every endpoint has at least this many internal tags.
const TAGS: u32 = 1 << 16;
const TAGS_PER_WINDOW: u32 = 4;
/// How long a busy engine is given to act on an op whose time is up.
pub(crate) const ENGINE_GRACE: Duration = Duration::from_secs(1);

/// The time that one round of messages has.
///
/// Earlier steps must end sooner than the ones that wait for them. That way the rank next to a
/// silent one gives up first, and has time to tell everybody whose fault it was.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundTimer {
    start: Instant,
    timeout: Duration,
}

impl RoundTimer {
    pub(crate) fn start(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    /// The time left until `percent` of the timeout has passed. It is never less than 1%, so that
    /// a step that starts late can still pass on, or pick up, what is ready.
    pub(crate) fn until(self, percent: u32) -> Duration {
        let hundredth = self.timeout / 100;
        (hundredth * percent).saturating_sub(self.start.elapsed()).max(hundredth)
    }
}

/// A message that has been submitted.
#[must_use]
pub(crate) struct PendingSend(Result<Pending<SendOp<ScratchBuffer>>, WindowError>);

impl PendingSend {
    pub(crate) fn wait(self) -> Result<(), WindowError> {
        self.0?.wait().map(drop)
    }
}

struct Pending<O: Op> {
    ticket: Ticket<O>,
    peer: Rank,
    timeout: Duration,
}

impl<O: Op> Pending<O> {
    fn submit(
        endpoint: &Endpoint,
        direction: Direction,
        peer: Rank,
        op: O,
        timeout: Duration,
    ) -> Result<Self, WindowError> {
        // A lane each, so that a message for a dead rank holds up no other.
        let lane = endpoint.engine().lane(direction);
        // A send outlasts our wait, because a report of failure is sent when time is nearly up.
        let extra = if direction == Direction::Send { ENGINE_GRACE } else { Duration::ZERO };
        let options = Options::new().timeout(timeout.saturating_add(extra)).wait_for_room(timeout);
        let ticket = lane.submit_with(op, options).map_err(|refused| refused.reason)?;
        Ok(Self { ticket, peer, timeout })
    }

    fn wait(mut self) -> Result<O, WindowError> {
        let peer = Destination::direct(self.peer);
        match self.ticket.wait(self.timeout) {
            Ok(outcome) => outcome.map_err(|failed| WindowError::on_the_way_to(peer, failed.error)),
            Err(WaitError::TimedOut) => Err(WindowError::TimedOut(peer)),
            Err(error) => Err(error.into()),
        }
    }
}

/// One rank's end of a window's collectives.
pub(crate) struct Communicator {
    me: Rank,
    ranks: u32,
    /// Each endpoint, and how many windows were made on it before this one.
    endpoints: Vec<(Endpoint, u32)>,
}

impl Communicator {
    /// Takes the next window number of each endpoint, as every other rank does.
    pub(crate) fn new(endpoints: &[Endpoint]) -> Self {
        let numbered = |endpoint: &Endpoint| (endpoint.clone(), endpoint.next_window());
        let (me, ranks) = (endpoints[0].rank(), endpoints[0].ranks());
        Self { me, ranks, endpoints: endpoints.iter().map(numbered).collect() }
    }

    /// The endpoint, the tag and the window number for a `B` to or from `peer`.
    fn route<B: Body>(&self, peer: Rank) -> Result<(&Endpoint, Tag, u64), WindowError> {
        let found = self.endpoints.iter().find(|(endpoint, _)| endpoint.reaches(peer));
        let (endpoint, window) =
            found.ok_or(WindowError::Unreachable(Destination::direct(peer)))?;
        let tag = window.wrapping_mul(TAGS_PER_WINDOW) % TAGS + B::CHANNEL as u32;
        Ok((endpoint, Tag::internal(tag), (*window).into()))
    }

    pub(crate) fn send<B: Body>(
        &self,
        scratch: &Scratch,
        to: Rank,
        message: &Result<B, CollectiveError>,
        timeout: Duration,
    ) -> PendingSend {
        PendingSend(self.route::<B>(to).and_then(|(endpoint, tag, window)| {
            let bytes = message::encode(Owner { window, rank: self.me }, message);
            let mut buffer = scratch.take(bytes.len())?;
            buffer.copy_from_slice(&bytes);
            Pending::submit(endpoint, Direction::Send, to, endpoint.send(to, tag, buffer), timeout)
        }))
    }

    /// The outer error is ours, and the inner one is what `from` had to say.
    pub(crate) fn receive<B: Body>(
        &self,
        scratch: &Scratch,
        from: Rank,
        timeout: Duration,
    ) -> Result<Result<B, CollectiveError>, WindowError> {
        let (endpoint, tag, window) = self.route::<B>(from)?;
        let op = endpoint.recv(from, tag, scratch.take(B::MAX_LEN)?);
        let op = Pending::submit(endpoint, Direction::Receive, from, op, timeout)?.wait()?;
        message::decode(&op.buffer()[..op.received()], Owner { window, rank: from })
            .map_err(|cause| WindowError::Corrupt(Destination::direct(from), cause))
    }

    /// Combines what every rank brings, and gives all of them the result or a failure.
    ///
    /// It is a barrier too: nobody gets a result before everybody has brought something.
    pub(crate) fn all_reduce<B: Reduce>(
        &self,
        scratch: &Scratch,
        ours: Result<B, WindowError>,
        timer: RoundTimer,
    ) -> Result<B, CollectiveError> {
        let position = u64::from(self.me.get()) + 1;
        let (depth, height) = (position.ilog2(), self.ranks.ilog2().max(1));
        let children = [2 * position - 1, 2 * position].into_iter();
        let children = children.filter(|&child| child < self.ranks.into());

        let mut value = ours.map_err(CollectiveError::from);
        let mut heard_from = Vec::new();
        for child in children.map(|child| Rank::new(child as u32)) {
            let heard = self.receive::<B>(scratch, child, timer.until(90 - 15 * depth / height));
            heard_from.push((child, heard.is_ok()));
            value = value.and_then(|mut value| {
                value.merge(child, heard??)?;
                Ok(value)
            });
        }

        if position > 1 {
            let parent = Rank::new((position / 2 - 1) as u32);
            let sent = self.send(scratch, parent, &value, timer.until(92)).wait();
            let timeout = timer.until(94 + 6 * depth / height);
            let verdict = sent.and_then(|()| self.receive(scratch, parent, timeout));
            // If we sent our part and then heard nothing, the other ranks may have succeeded.
            value = value.and(
                verdict.unwrap_or_else(|error| Err(CollectiveError { error, unanimous: false })),
            );
        }

        // The result stands whether or not a child gets it, and a silent child is not waited for.
        let tell = |(child, heard)| (self.send(scratch, child, &value, timer.until(100)), heard);
        for (send, heard) in heard_from.into_iter().map(tell).collect::<Vec<_>>() {
            if heard && let Err(error) = send.wait() {
                tracing::warn!(%error, "cannot pass on the result of a window's collective");
            }
        }
        value
    }
}
