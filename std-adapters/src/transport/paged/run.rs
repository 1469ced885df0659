//! A paged op's working memory, from its start until the device has let go.

use std::collections::VecDeque;
use std::ptr::NonNull;

use super::PageList;
use super::walk::Walk;
use crate::Rank;
use crate::buffer::Readable;
use crate::progress::Token;
use crate::transport::TransportError;
use crate::transport::backend::{Action, Local};
use crate::transport::driver::{Claim, Driver, Progress};
use crate::transport::segments::{Segments, SegmentsPtr};

/// What one op has with the provider at a time. A cancelled op waits for no more than this, and
/// nor does another lane's transfer to the same peer.
const MOST_POSTS_OUT: usize = 128;
const MOST_BYTES_OUT: usize = 4 << 20;

/// A software provider copies a post's bytes in one call, on one engine's thread or the other's.
const LONGEST_POST: usize = 1 << 20;

/// After this much the other lanes have their turn.
const MOST_POSTS_PER_POLL: usize = 16;
const MOST_BYTES_PER_POLL: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) enum Phase {
    /// The entries before `next` are in range, and hold this many local and remote bytes.
    Checking { next: usize, totals: [usize; 2] },
    /// This many bytes are still to be posted.
    Moving { left: usize },
    /// Every page has landed, and the notice has been submitted.
    Notifying,
}

struct Post {
    /// `None` if it finished before those ahead of it.
    claim: Option<Claim>,
    len: usize,
}

/// Dropping it with posts out leaks what the endpoint may still read.
pub(super) struct Run {
    pub(super) phase: Phase,
    walk: Walk,
    /// Oldest first.
    posts: VecDeque<Post>,
    bytes_out: usize,
    /// The provider has not taken the newest post. No other follows until it has, so the op has one
    /// place at most in its peer's FIFO, and needs the segments of one post at most.
    is_waiting: bool,
    /// A leaked box, because the endpoint points to it while we are borrowed.
    segments: SegmentsPtr,
}

/// The runs that an endpoint's finished ops have left for the next.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "an op has room for a pointer only")]
pub(in crate::transport) struct SpareRuns(Vec<Box<Run>>);

impl SpareRuns {
    pub(super) fn take(&mut self) -> Box<Run> {
        let (phase, walk) = (Phase::Checking { next: 0, totals: [0; 2] }, Walk::default());
        let Some(mut run) = self.0.pop() else {
            let segments = SegmentsPtr(NonNull::from(Box::leak(Box::<Segments>::default())));
            let posts = VecDeque::with_capacity(MOST_POSTS_OUT);
            return Box::new(Run { phase, walk, posts, bytes_out: 0, is_waiting: false, segments });
        };
        (run.phase, run.walk, run.bytes_out, run.is_waiting) = (phase, walk, 0, false);
        run
    }

    pub(super) fn put(&mut self, run: Box<Run>) {
        debug_assert!(run.is_idle());
        self.0.push(run);
    }
}

impl Run {
    /// Whether the endpoint has nothing of the op's.
    pub(super) fn is_idle(&self) -> bool {
        self.posts.is_empty()
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    pub(super) fn has_room(&self) -> bool {
        !self.is_waiting && self.posts.len() < MOST_POSTS_OUT && self.bytes_out < MOST_BYTES_OUT
    }

    /// Posts a poll's worth of the `left` bytes, and says how many are left then.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit). `whole` is a checked read or write, and both lists are
    /// within its bounds.
    pub(super) unsafe fn post_pages(
        &mut self,
        driver: &mut Driver,
        (peer, token): (Rank, Token),
        whole: (Action, Local),
        lists: &[PageList; 2],
        left: usize,
    ) -> Result<usize, TransportError> {
        let (limits, (mut action, local), mut posted) = (driver.roster.limits, whole, 0);
        if let Action::Read(remote) | Action::Write(remote) = &mut action {
            remote.segments = Some(self.segments);
        }
        for _ in 0..MOST_POSTS_PER_POLL {
            if posted == left || posted >= MOST_BYTES_PER_POLL || !self.has_room() {
                break;
            }
            // SAFETY: the box is ours, and with no post waiting the endpoint does not read it.
            let segments = unsafe { self.segments.0.as_mut() };
            let longest = LONGEST_POST.min(limits.max_rma);
            let len = self.walk.cut(lists, limits.segments, longest, segments);
            if len > 0 {
                posted += len;
                // SAFETY: the same contract.
                unsafe { self.submit(driver, (peer, token), (action, local), len)? };
            }
        }
        Ok(left - posted)
    }

    /// Hands the endpoint one transfer, which stands for `len` bytes of the pages.
    ///
    /// # Safety
    ///
    /// The caller keeps the local bytes as [`Driver::submit`] asks, until the run is idle.
    pub(super) unsafe fn submit(
        &mut self,
        driver: &mut Driver,
        (peer, token): (Rank, Token),
        transfer: (Action, Local),
        len: usize,
    ) -> Result<(), TransportError> {
        // SAFETY: the caller keeps the bytes, and `is_waiting` keeps the segments.
        let progress = unsafe { driver.submit(peer, transfer, token) };
        self.posts.push_back(Post { claim: None, len });
        self.bytes_out += len;
        self.note(self.posts.len() - 1, progress)
    }

    /// Takes the finished posts off the front, and adds their bytes to `landed`.
    pub(super) fn collect(
        &mut self,
        driver: &mut Driver,
        token: Token,
        buffer: &mut dyn Readable,
        landed: &mut usize,
    ) -> Result<(), TransportError> {
        let mut look = |run: &mut Self, place: usize| match run.posts[place].claim.take() {
            Some(claim) => run.note(place, driver.collect(claim, token, buffer)),
            None => Ok(()),
        };
        if self.is_waiting {
            look(self, self.posts.len() - 1)?;
        }
        while !self.posts.is_empty() {
            look(self, 0)?;
            let Post { claim: None, len } = self.posts[0] else { break };
            self.posts.pop_front();
            (self.bytes_out, *landed) = (self.bytes_out - len, *landed + len);
        }
        Ok(())
    }

    fn note(&mut self, place: usize, progress: Progress) -> Result<(), TransportError> {
        if place + 1 == self.posts.len() {
            self.is_waiting = matches!(progress, Progress::Waiting(_));
        }
        let (claim, result) = match progress {
            Progress::Waiting(claim) | Progress::Posted(claim) => (Some(claim), Ok(())),
            Progress::Stuck(claim, error) => (Some(claim), Err(error)),
            Progress::Ended(result) => (None, result.map(drop)),
        };
        self.posts[place].claim = claim;
        result
    }

    /// Withdraws what it can, and keeps the posts that the provider still has.
    pub(super) fn withdraw(&mut self, driver: &mut Driver, token: Token, buffer: &dyn Readable) {
        self.posts.retain_mut(|post| {
            let kept = post.claim.take().map(|claim| driver.withdraw(claim, token, buffer));
            post.claim = kept.and_then(Result::err);
            post.claim.is_some()
        });
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.is_idle() {
            // SAFETY: `take` leaked this box, and no transfer names it any more.
            drop(unsafe { Box::from_raw(self.segments.0.as_ptr()) });
        }
        self.posts.drain(..).filter_map(|post| post.claim).for_each(Claim::orphan);
    }
}
