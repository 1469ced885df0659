//! What an op needs of its rank: sends, receives and waits whose errors name the peer.

use std::cell::{Cell, RefCell};
use std::process;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use pinlane::Rank;
use pinlane::buffer::{Buffer, Registered, Slice};
use pinlane::domain::Domain;
use pinlane::memory::Memory;
use pinlane::pattern::Plan;
use pinlane::progress::{Direction, Handle, Lane, Op, Submitter, Ticket, WaitError};
use pinlane::transport::{Endpoint, RecvOp, SendOp, Tag};

use crate::control::{Bootstrap, Mailbox};
use crate::fabric;
use crate::settings::Settings;

/// How long a wait lasts before the supervisor is told whom it is for.
const PATIENCE: Duration = Duration::from_millis(100);

const BARRIER_TAG: Tag = Tag::new(0);

/// Steps take their tags in turn from this many, so that a provider may reorder them.
const STEP_TAGS: usize = 1024;

pub(crate) type Sending<B> = Pending<SendOp<B>>;
pub(crate) type Receiving<B> = Pending<RecvOp<B>>;

/// A submitted op, and what to say if it fails.
pub(crate) struct Pending<O: Op> {
    ticket: Ticket<O>,
    verb: &'static str,
    peer: Rank,
}

impl<O: Op> Pending<O> {
    /// `verb` completes "cannot ... rank 2".
    #[inline]
    pub(crate) fn new(
        verb: &'static str,
        peer: Rank,
        submitted: Result<Ticket<O>, impl ToString>,
    ) -> Result<Self> {
        match submitted {
            Ok(ticket) => Ok(Self { ticket, verb, peer }),
            Err(refused) => Err(failure(verb, peer, anyhow!(refused.to_string()))),
        }
    }
}

#[cold]
fn failure(verb: &str, peer: Rank, cause: impl Into<anyhow::Error>) -> anyhow::Error {
    cause.into().context(format!("cannot {verb} rank {peer}"))
}

type Empty = Slice<Registered>;

pub(crate) struct Session<'a> {
    pub settings: &'a Settings,
    pub endpoint: Endpoint,
    pub mailbox: &'a Arc<Mailbox>,
    engine: &'a Handle,
    submitter: RefCell<Submitter>,
    sends: Lane,
    receives: Lane,
    barrier_buffers: Cell<Option<(Empty, Empty)>>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(
        settings: &'a Settings,
        mailbox: &'a Arc<Mailbox>,
        engine: &'a Handle,
        endpoint: Endpoint,
    ) -> Self {
        let (sends, receives) = (engine.lane(Direction::Send), engine.lane(Direction::Receive));
        let (submitter, barrier_buffers) = (RefCell::new(engine.submitter()), Cell::new(None));
        Self { settings, endpoint, mailbox, engine, submitter, sends, receives, barrier_buffers }
    }

    pub(crate) fn rank(&self) -> Rank {
        self.endpoint.rank()
    }

    pub(crate) fn domain(&self) -> Arc<dyn Domain> {
        self.endpoint.domain().clone()
    }

    #[inline]
    pub(crate) fn send<B: Buffer>(&self, to: Rank, step: usize, buffer: B) -> Result<Sending<B>> {
        self.send_tagged(to, step_tag(step), buffer)
    }

    #[inline]
    pub(crate) fn receive<B: Buffer>(
        &self,
        from: Rank,
        step: usize,
        buffer: B,
    ) -> Result<Receiving<B>> {
        self.receive_tagged(from, step_tag(step), buffer)
    }

    /// Submits an op that sends, and may do more. `verb` is as for [`Pending::new`].
    #[inline]
    pub(crate) fn submit<O: Op>(
        &self,
        verb: &'static str,
        peer: Rank,
        op: O,
    ) -> Result<Pending<O>> {
        Pending::new(verb, peer, self.submitter.borrow_mut().submit(&self.sends, op))
    }

    #[inline]
    pub(crate) fn submit_receive<O: Op>(&self, from: Rank, op: O) -> Result<Pending<O>> {
        Pending::new("receive from", from, self.submitter.borrow_mut().submit(&self.receives, op))
    }

    /// Waits for a send, and gives its buffer back.
    #[inline]
    pub(crate) fn sent<B: Buffer>(&self, sending: Sending<B>) -> Result<B> {
        self.wait(sending).map(SendOp::into_buffer)
    }

    /// Waits for a receive, which must fill its buffer.
    #[inline]
    pub(crate) fn received<B: Buffer>(&self, receiving: Receiving<B>) -> Result<B> {
        let peer = receiving.peer;
        let op = self.wait(receiving)?;
        let (received, buffer) = (op.received(), op.into_buffer());
        let expected = buffer.len();
        ensure!(received == expected, "rank {peer} sent {received} bytes in place of {expected}");
        Ok(buffer)
    }

    /// Waits until the op resolves or the supervisor ends the job.
    #[inline]
    pub(crate) fn wait<O: Op>(&self, pending: Pending<O>) -> Result<O> {
        let Pending { mut ticket, verb, peer } = pending;
        loop {
            match self.submitter.borrow_mut().wait(&mut ticket, PATIENCE) {
                Ok(outcome) => return outcome.map_err(|failed| failure(verb, peer, failed.error)),
                Err(WaitError::TimedOut) => self.mailbox.note_waiting(peer)?,
                Err(error) => return Err(failure(verb, peer, error)),
            }
        }
    }

    /// A barrier over the transport. Ranks leave it much closer together than they leave one that
    /// goes through the supervisor, so it can start a measurement.
    pub(crate) fn barrier(&self) -> Result<()> {
        let (mut outgoing, mut incoming) = match self.barrier_buffers.take() {
            Some(buffers) => buffers,
            None => (self.empty_buffer()?, self.empty_buffer()?),
        };
        let ranks = self.settings.ranks;
        for distance in (0..).map(|round| 1 << round).take_while(|&distance| distance < ranks) {
            let plan = Plan::point_to_point(self.rank(), ranks, distance)?;
            let receiving = self.receive_tagged(plan.receives_from()[0], BARRIER_TAG, incoming)?;
            let sending = self.send_tagged(plan.sends_to()[0], BARRIER_TAG, outgoing)?;
            (outgoing, incoming) = (self.sent(sending)?, self.received(receiving)?);
            self.mailbox.note_progress();
        }
        self.barrier_buffers.set(Some((outgoing, incoming)));
        Ok(())
    }

    /// Call it once this rank has met all the peers of its op. When every rank has, the files by
    /// which shm endpoints find each other can go, and not even SIGKILL leaves one behind.
    pub(crate) fn finish_connecting(&self) -> Result<()> {
        // The barrier has peers of its own to meet.
        self.barrier()?;
        Bootstrap::new(self.mailbox).driving(self.engine).barrier()?;
        fabric::remove_files_of(process::id());
        self.barrier()
    }

    /// Reports `error` and blocks until the job is over. Tearing down any sooner would fail the
    /// other ranks, whose errors could then be taken for the cause.
    pub(crate) fn give_up(&self, error: &anyhow::Error) {
        self.mailbox.fail(error);
        self.mailbox.wait_until_abandoned();
    }

    #[inline]
    fn send_tagged<B: Buffer>(&self, to: Rank, tag: Tag, buffer: B) -> Result<Sending<B>> {
        self.submit("send to", to, self.endpoint.send(to, tag, buffer))
    }

    #[inline]
    fn receive_tagged<B: Buffer>(&self, from: Rank, tag: Tag, buffer: B) -> Result<Receiving<B>> {
        self.submit_receive(from, self.endpoint.recv(from, tag, buffer))
    }

    fn empty_buffer(&self) -> Result<Empty> {
        Ok(Registered::new(Memory::host(1)?, &[self.domain()])?.slice(..0)?)
    }
}

#[inline]
pub(crate) fn step_tag(step: usize) -> Tag {
    Tag::new(1 + (step % STEP_TAGS) as u32)
}
