//! The paged op.

use std::fmt;

use super::PageList;
use super::run::{Phase, Run};
use crate::Rank;
use crate::buffer::{Extent, Operand, Readable};
use crate::domain::{Access, RemoteKey};
use crate::progress::{Context, Custody, Op, OpError, SourceKey, Step, Token};
use crate::transport::backend::{Action, Local};
use crate::transport::driver::Driver;
use crate::transport::roster::Intent;
use crate::transport::{PageSide, Tag, TransportError};

/// How many entries of each list one poll checks.
const MOST_CHECKS_PER_POLL: usize = 8192;

const IN_FLIGHT: &str = "the op is in flight, so the device owns its buffers";

/// Moves many pages between a buffer and a peer's memory, with one ticket. Made by
/// [`Endpoint::write_pages`](crate::transport::Endpoint::write_pages) and
/// [`read_pages`](crate::transport::Endpoint::read_pages).
///
/// Both lists are checked before anything is posted. They must hold the same number of bytes, which
/// pair up in order. Pages land in any order, so where destinations overlap, either source may win.
///
/// An op that is cancelled, times out or fails posts nothing more. While the provider has some of its
/// pages it is [retained](crate::progress::Custody::Retained), so submit it with
/// [`return_retained`](crate::progress::Options::return_retained) to learn when they are free again.
///
/// ```
/// use std::convert::Infallible;
/// use std::time::Duration;
/// use pinlane::Rank;
/// use pinlane::buffer::{Buffer, Pool};
/// use pinlane::progress::{Direction, Engine};
/// use pinlane::transport::{Endpoint, PageList, Tag, embedded::Network};
///
/// let (engine, rank, landed) = (Engine::inline()?, Rank::new(0), Tag::new(1));
/// let all_gather = |own: &[u8]| Ok::<_, Infallible>(vec![own.to_vec()]);
/// let endpoint = Endpoint::connect(&engine, Network::new().open()?, rank, 1, all_gather)?;
/// let pool = Pool::builder(6).exposed().domain(endpoint.domain().clone()).build()?;
/// let (target, mut source) = (pool.take()?, pool.take()?);
/// source.copy_in(0, b"aabbcc")?;
///
/// let key = target.remote_key(&**endpoint.domain())?;
/// let (from, to) = (PageList::numbered(vec![2, 0, 1], 2), PageList::contiguous(0..6));
/// let write = endpoint.write_pages(rank, &key, source, from, to).notice(landed);
/// let _write = engine.lane(Direction::Send).submit(write)?;
///
/// let notice = endpoint.recv(rank, landed, pool.take()?);
/// engine.lane(Direction::Receive).submit(notice)?.wait(Duration::from_secs(60))??;
/// let mut bytes = [0; 6];
/// target.copy_out(0, &mut bytes)?;
/// assert_eq!(&bytes, b"ccaabb");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PagedOp<B, N = NoPayload> {
    /// `None` only while the op is being taken apart.
    buffer: Option<B>,
    payload: Option<N>,
    plan: Plan,
    /// While this is `Some`, the buffers are neither given back nor dropped.
    run: Option<Box<Run>>,
    landed: usize,
}

#[derive(Clone)]
struct Plan {
    endpoint: SourceKey<Driver>,
    peer: Rank,
    way: Way,
    key: RemoteKey,
    /// The local one, and the remote one.
    lists: [PageList; 2],
    notice: Option<Tag>,
    is_pipelined: bool,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::transport) enum Way {
    Read,
    Write,
}

/// The payload type of a [`PagedOp`] whose notice, if it has one, is an empty message.
#[derive(Debug)]
pub enum NoPayload {}

// SAFETY: there is no such value.
unsafe impl Operand for NoPayload {
    fn extent(&self) -> Extent<'_> {
        match *self {}
    }
}

impl Readable for NoPayload {}

impl<B> PagedOp<B> {
    #[inline]
    pub(in crate::transport) fn new(
        endpoint: SourceKey<Driver>,
        (way, peer, key): (Way, Rank, &RemoteKey),
        buffer: B,
        lists: [PageList; 2],
    ) -> Self {
        let plan =
            Plan { endpoint, peer, way, key: *key, lists, notice: None, is_pipelined: false };
        Self { buffer: Some(buffer), payload: None, plan, run: None, landed: 0 }
    }

    /// Ends the op with an empty message to the peer, which an ordinary receive takes.
    ///
    /// It is sent only once every byte has landed, and never after the op has failed, timed out or
    /// been cancelled. An op that ends early while its notice is already on the way cannot recall
    /// it, but then [every byte has landed](Self::landed).
    ///
    /// # Panics
    ///
    /// As [`into_buffer`](Self::into_buffer).
    #[inline]
    #[must_use]
    pub fn notice(mut self, tag: Tag) -> Self {
        assert!(self.run.is_none(), "{IN_FLIGHT}");
        self.plan.notice = Some(tag);
        self
    }

    /// As [`notice`](Self::notice), with all of `payload` as the message.
    #[inline]
    #[must_use]
    pub fn notice_with<N: Readable>(mut self, tag: Tag, payload: N) -> PagedOp<B, N> {
        let buffer = Some(self.buffer.take_if(|_| self.run.is_none()).expect(IN_FLIGHT));
        let plan = Plan { notice: Some(tag), ..self.plan.clone() };
        PagedOp { buffer, payload: Some(payload), plan, run: None, landed: 0 }
    }
}

impl<B, N> PagedOp<B, N> {
    /// Lets the next op of the lane start once every page is posted, or on an independent lane at
    /// once. That op may overtake the pages and the notice.
    #[inline]
    #[must_use]
    pub fn pipelined(mut self) -> Self {
        self.plan.is_pipelined = true;
        self
    }

    /// The rank at the other end.
    #[inline]
    pub fn peer(&self) -> Rank {
        self.plan.peer
    }

    /// How many bytes, counted from the start of the lists, the last run is known to have moved.
    /// After a failure, any of the later ones may have moved too.
    #[inline]
    pub fn landed(&self) -> usize {
        self.landed
    }

    /// The buffer.
    ///
    /// # Panics
    ///
    /// As [`into_buffer`](Self::into_buffer).
    #[inline]
    pub fn buffer(&self) -> &B {
        self.buffer.as_ref().filter(|_| self.run.is_none()).expect(IN_FLIGHT)
    }

    /// The buffer, to refill it. Submitting a finished op again repeats its transfer.
    ///
    /// # Panics
    ///
    /// As [`into_buffer`](Self::into_buffer).
    #[inline]
    pub fn buffer_mut(&mut self) -> &mut B {
        self.buffer.as_mut().filter(|_| self.run.is_none()).expect(IN_FLIGHT)
    }

    /// Gives back the buffer.
    ///
    /// # Panics
    ///
    /// If the op is under way. That is never so for an op that the engine handed back: only an op
    /// that holds this one and polls it itself can see it in flight.
    #[inline]
    pub fn into_buffer(self) -> B {
        self.into_parts().0
    }

    /// Gives back the buffer, and the notice's payload if it has one.
    ///
    /// # Panics
    ///
    /// As [`into_buffer`](Self::into_buffer).
    #[inline]
    pub fn into_parts(mut self) -> (B, Option<N>) {
        (self.buffer.take_if(|_| self.run.is_none()).expect(IN_FLIGHT), self.payload.take())
    }
}

impl Plan {
    /// Checks all but the lists, and describes a transfer of the whole buffer to the key's start.
    fn check_whole(
        &self,
        driver: &Driver,
        buffer: &dyn Readable,
    ) -> Result<(Action, Local), TransportError> {
        let intent = match self.way {
            Way::Read => Intent::Read(&self.key),
            Way::Write => Intent::Write(&self.key),
        };
        // The buffer may be longer than the key, so ask about none of its bytes.
        let mut extent = buffer.extent();
        let (region, range) = (extent.region, extent.range.clone());
        extent.range.end = range.start;
        let (action, local) = driver.roster.check(intent, self.peer, extent, 0)?;
        Ok((action, Local::within(region, range.start, range.len(), local.descriptor)))
    }

    fn check_notice(
        &self,
        driver: &Driver,
        buffer: &dyn Readable,
        payload: Option<&dyn Readable>,
    ) -> Result<Option<(Action, Local)>, TransportError> {
        let Some(intent) = self.notice.map(Intent::Send) else { return Ok(None) };
        if let Some(payload) = payload {
            return driver.roster.check(intent, self.peer, payload.extent(), 0).map(Some);
        }
        let mut nothing = buffer.extent();
        (nothing.range.end, nothing.access) = (nothing.range.start, Access::LOCAL_READ);
        Ok(Some((driver.roster.check(intent, self.peer, nothing, 0)?.0, Local::NONE)))
    }

    /// Checks a poll's worth of both lists, from `next` on.
    fn check_lists(
        &self,
        next: usize,
        [local, remote]: [usize; 2],
        buffer_len: usize,
    ) -> Result<Phase, TransportError> {
        let ([ours, theirs], end) = (&self.lists, next + MOST_CHECKS_PER_POLL);
        let key_len = usize::try_from(self.key.len()).unwrap_or(usize::MAX);
        let local = local.saturating_add(ours.check(next..end, PageSide::Local, buffer_len)?);
        let remote = remote.saturating_add(theirs.check(next..end, PageSide::Remote, key_len)?);
        if end < ours.len().max(theirs.len()) {
            Ok(Phase::Checking { next: end, totals: [local, remote] })
        } else if local == remote {
            Ok(Phase::Moving { left: local })
        } else {
            Err(TransportError::PageListsDiffer { local, remote })
        }
    }

    /// # Safety
    ///
    /// `buffer` and `payload` are the same in every call of a run, and are kept until it is idle.
    unsafe fn advance(
        &self,
        run: &mut Run,
        (driver, token): (&mut Driver, Token),
        (buffer, payload): (&dyn Readable, Option<&dyn Readable>),
        landed: &mut usize,
    ) -> Result<Step, TransportError> {
        if let Phase::Checking { next, totals } = run.phase {
            let (_, whole) = self.check_whole(driver, buffer)?;
            self.check_notice(driver, buffer, payload)?;
            run.phase = self.check_lists(next, totals, whole.bytes.len())?;
        }
        run.collect(driver, token, landed)?;
        match run.phase {
            Phase::Checking { .. } => return Ok(Step::Progressed),
            Phase::Moving { .. } if driver.is_closed() => return Err(TransportError::Closed),
            Phase::Moving { left: left @ 1.. } if run.has_room() => {
                let (whole, to) = (self.check_whole(driver, buffer)?, (self.peer, token));
                // SAFETY: the caller keeps the buffer, and the lists were checked against it.
                let left = unsafe { run.post_pages(driver, to, whole, &self.lists, left)? };
                run.phase = Phase::Moving { left };
                return Ok(Step::Progressed);
            }
            Phase::Moving { left: 0 } if run.is_idle() => {
                if let Some(notice) = self.check_notice(driver, buffer, payload)? {
                    run.phase = Phase::Notifying;
                    // SAFETY: the caller keeps the payload.
                    unsafe { run.submit(driver, (self.peer, token), notice)? };
                    run.collect(driver, token, landed)?;
                }
            }
            Phase::Moving { .. } | Phase::Notifying => {}
        }
        Ok(if run.is_idle() { Step::Done } else { Step::Parked })
    }
}

// A read is made only of a buffer that is `Writable` too.
impl<B: Readable, N: Readable> Op for PagedOp<B, N> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        if self.run.is_none() {
            self.landed = 0;
        }
        let token = cx.token();
        let (Some(driver), Some(buffer)) = (cx.source(self.plan.endpoint), &self.buffer) else {
            return Step::Failed(OpError::new(TransportError::Closed));
        };
        driver.catch_up();
        let run = self.run.get_or_insert_with(|| driver.spare_runs.take());
        let buffers = (buffer as _, self.payload.as_ref().map(|payload| payload as _));
        // SAFETY: `run` keeps everyone from the buffers, `drop` included, until it is idle.
        let step = unsafe { self.plan.advance(run, (driver, token), buffers, &mut self.landed) };
        let step = step.unwrap_or_else(|error| Step::Failed(OpError::new(error)));
        let is_posted =
            matches!(run.phase, Phase::Moving { left: 0 } | Phase::Notifying) && !run.is_waiting();
        if let Some(run) = self.run.take_if(|_| matches!(step, Step::Done)) {
            driver.spare_runs.put(run);
        }
        let has_failed = matches!(step, Step::Failed(_));
        if self.plan.is_pipelined && !has_failed && (is_posted || cx.is_lane_independent()) {
            cx.mark_posted();
        }
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        let token = cx.token();
        if let (Some(driver), Some(run)) = (cx.source(self.plan.endpoint), &mut self.run) {
            run.withdraw(driver, token);
            if let Some(run) = self.run.take_if(|run| run.is_idle()) {
                driver.spare_runs.put(run);
            }
        }
        self.run.take_if(|run| run.is_idle());
        if self.run.is_some() { Custody::Retained } else { Custody::Released }
    }

    fn abandon(&mut self, _: &mut Context<'_>) {
        self.landed = 0;
    }
}

impl<B, N> Drop for PagedOp<B, N> {
    fn drop(&mut self) {
        // The engine never drops a retained op, but a user's op that holds this one might.
        if self.run.as_ref().is_some_and(|run| !run.is_idle()) {
            // First, because the fields are dropped even if a subscriber panics.
            std::mem::forget((self.buffer.take(), self.payload.take()));
            let peer = self.plan.peer;
            tracing::error!(%peer, "a paged op was dropped in flight; its buffers are leaked");
        }
    }
}

impl<B, N> fmt::Debug for PagedOp<B, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { peer, way, lists: [local, remote], notice, .. } = &self.plan;
        f.debug_struct("PagedOp")
            .field("way", way)
            .field("peer", peer)
            .field("local", local)
            .field("remote", remote)
            .field("notice", notice)
            .field("landed", &self.landed)
            .finish_non_exhaustive()
    }
}
