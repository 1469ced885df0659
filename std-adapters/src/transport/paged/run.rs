//! A paged op's working memory, from its start until the device has let go.

use std::collections::VecDeque;
use std::ptr::NonNull;

use super::PageList;
use super::walk::Walk;
use crate::Rank;
use crate::progress::Token;
use crate::transport::TransportError;
use crate::transport::backend::{Action, Local};
use crate::transport::driver::{Claim, Driver, Progress, Withdrawal};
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
    /// How many more bytes are known to have landed once it has finished.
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
    /// A group of writes has had to be sent again. So that this ends, no more are made.
    was_interrupted: bool,
    /// The waiting post follows unconfirmed ones. It goes even if the op is stopped, since only its
    /// delivery shows that they will not land later.
    must_post: bool,
    /// A leaked box, because the endpoint points to it while we are borrowed.
    segments: SegmentsPtr,
}

/// The runs that an endpoint's finished ops have left for the next.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "an op has room for a pointer only")]
pub(in crate::transport) struct SpareRuns(Vec<Box<Run>>);

impl SpareRuns {
    pub(super) fn take(&mut self) -> Box<Run> {
        let mut run = self.0.pop().unwrap_or_else(|| {
            Box::new(Run {
                phase: Phase::Notifying,
                walk: Walk::default(),
                posts: VecDeque::with_capacity(MOST_POSTS_OUT),
                bytes_out: 0,
                is_waiting: false,
                was_interrupted: false,
                must_post: false,
                segments: SegmentsPtr(NonNull::from(Box::leak(Box::<Segments>::default()))),
            })
        });
        run.phase = Phase::Checking { next: 0, totals: [0; 2] };
        (run.walk, run.bytes_out, run.is_waiting, run.was_interrupted, run.must_post) =
            Default::default();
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

    /// Posts a poll's worth of the `left` bytes, and says how many are left then. There must be
    /// [room](Self::has_room).
    ///
    /// Where the provider allows, writes go in groups of which only the last asks for delivery. A
    /// group never outlasts the call. One whose last post has to wait is sent again.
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
        let (limits, (mut action, local)) = (driver.roster.limits, whole);
        if let Action::Read(remote) | Action::Write(remote) = &mut action {
            remote.segments = Some(self.segments);
        }
        let may_group =
            limits.groups_writes && matches!(action, Action::Write(_)) && !self.was_interrupted;
        let most_posts = MOST_POSTS_PER_POLL.min(MOST_POSTS_OUT - self.posts.len());
        let most_bytes = MOST_BYTES_PER_POLL.min(MOST_BYTES_OUT - self.bytes_out).min(left);
        // The bytes of the posts that ask for delivery, and of the unconfirmed ones after them.
        let (mut confirmed, mut unconfirmed, mut group_start) = (0, 0, self.walk);
        for number in 1..=most_posts {
            // SAFETY: the box is ours, and with no post waiting the endpoint does not read it.
            let segments = unsafe { self.segments.0.as_mut() };
            let longest = LONGEST_POST.min(limits.max_rma);
            let len = self.walk.cut(lists, limits.segments, longest, segments);
            if len == 0 {
                continue;
            }
            let is_last = number == most_posts || confirmed + unconfirmed + len >= most_bytes;
            let mut ends_group = is_last || !may_group || !self.walk.has_bytes_at_hand();
            segments.is_unconfirmed = !ends_group;
            // SAFETY: the same contract.
            unsafe { self.submit(driver, (peer, token), (action, local))? };
            if self.is_waiting {
                // SAFETY: the endpoint reads the box only inside calls, on this thread.
                unsafe { self.segments.0.as_mut() }.is_unconfirmed = false;
                ends_group = true;
                if unconfirmed > 0 {
                    // It may go on another connection, and then says nothing of those before it.
                    (self.walk, self.was_interrupted, self.must_post) = (group_start, true, true);
                    break;
                }
            }
            unconfirmed += len;
            if ends_group {
                self.posts.back_mut().expect("it was just submitted").len = unconfirmed;
                self.bytes_out += unconfirmed;
                (confirmed, unconfirmed, group_start) = (confirmed + unconfirmed, 0, self.walk);
            }
            if is_last || self.is_waiting {
                break;
            }
        }
        Ok(left - confirmed)
    }

    /// Hands the endpoint one transfer.
    ///
    /// # Safety
    ///
    /// The caller keeps the local bytes as [`Driver::submit`] asks, until the run is idle.
    pub(super) unsafe fn submit(
        &mut self,
        driver: &mut Driver,
        (peer, token): (Rank, Token),
        transfer: (Action, Local),
    ) -> Result<(), TransportError> {
        // SAFETY: the caller keeps the bytes, and `is_waiting` keeps the segments.
        let progress = unsafe { driver.submit(peer, transfer, token) };
        self.posts.push_back(Post { claim: None, len: 0 });
        self.note(self.posts.len() - 1, progress)
    }

    /// Takes the finished posts off the front, and adds their bytes to `landed`.
    pub(super) fn collect(
        &mut self,
        driver: &mut Driver,
        token: Token,
        landed: &mut usize,
    ) -> Result<(), TransportError> {
        let mut look = |run: &mut Self, place: usize| match run.posts[place].claim.take() {
            Some(claim) => run.note(place, driver.collect(claim, token)),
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
            self.must_post &= self.is_waiting;
        }
        let (claim, result) = match progress {
            Progress::Waiting(claim) | Progress::Posted(claim) | Progress::Preceded(claim) => {
                (Some(claim), Ok(()))
            }
            Progress::Stuck(claim, error) => (Some(claim), Err(error)),
            Progress::Ended(result) => (None, result.map(drop)),
        };
        self.posts[place].claim = claim;
        result
    }

    /// Withdraws what it can, and keeps the posts that the provider still has.
    pub(super) fn withdraw(&mut self, driver: &mut Driver, token: Token) {
        if self.must_post
            && let Some(claim) = self.posts.back_mut().and_then(|post| post.claim.take())
        {
            // The op has its outcome already.
            _ = self.note(self.posts.len() - 1, driver.collect(claim, token));
        }
        let spared = if self.must_post { self.posts.pop_back() } else { None };
        self.posts.retain_mut(|post| {
            post.claim = match post.claim.take().map(|claim| driver.withdraw(claim, token)) {
                Some(Withdrawal::Posted(claim)) => Some(claim),
                _ => None,
            };
            post.claim.is_some()
        });
        self.posts.extend(spared);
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
