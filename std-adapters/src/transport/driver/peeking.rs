//! Finds the messages of receives for which the provider has no room.
//!
//! The receives that are posted may wait for ever, so the others cannot just wait for their
//! entries. Each in turn is posted in one of a few spare entries, and cancelled if it matches
//! nothing. That needs no `FI_PEEK`, which not every provider has.

use std::time::{Duration, Instant};

use super::Driver;
use super::admission::Side;
use super::slots::{Posting, SlotIndex, State};

const MOST_AT_ONCE: usize = 16;

/// The pause between sweeps doubles for as long as they find nothing, within these.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Peeking {
    /// The size of the provider's whole receive queue.
    limit: usize,
    /// Posted in the last poll, to be cancelled in this one.
    posted: Vec<SlotIndex>,
    /// Those that this sweep has yet to try, the next one last.
    to_try: Vec<SlotIndex>,
    pause: Duration,
    last_step: Instant,
}

impl Peeking {
    pub(super) fn new(limit: usize) -> Self {
        let (posted, now) = (Vec::with_capacity(MOST_AT_ONCE), Instant::now());
        Self { limit, posted, to_try: Vec::new(), pause: Duration::ZERO, last_step: now }
    }

    /// How much of the receive queue is left for receives that stay posted.
    pub(super) fn standing_limit(&self) -> usize {
        self.limit.saturating_sub((self.limit / 16).clamp(1, MOST_AT_ONCE))
    }

    /// Has the next sweep follow at once, because a message has been found or may be waiting.
    pub(super) fn hurry(&mut self) {
        self.pause = Duration::ZERO;
    }

    #[inline]
    pub(super) fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }
}

impl Driver {
    /// Takes a sweep one step further. The provider has been polled since the last.
    #[cold]
    pub(super) fn peek(&mut self) {
        while let Some(index) = self.peeking.posted.pop() {
            if matches!(self.slots[index].state, State::Posted(Posting::Peek)) {
                self.cancel(index);
            }
        }
        let now = Instant::now();
        if self.peeking.to_try.is_empty() {
            if now < self.peeking.last_step + self.peeking.pause {
                return;
            }
            self.begin_sweep();
        }
        while self.peeking.posted.len() < MOST_AT_ONCE
            && self.has_spare_entry()
            && let Some(index) = self.peeking.to_try.pop()
        {
            // The slot may have another transfer by now. One that is behind another in its line
            // cannot have a message yet, unless those are wildcards that have slow ones.
            if self.fifos.is_listed(index)
                && self.slots[index].awaited_tag().is_some()
                && (self.is_first_in_line(index) || self.slots[index].is_wildcard())
                && self.post(index, Posting::Peek)
            {
                self.peeking.posted.push(index);
            }
        }
        self.peeking.last_step = now;
    }

    fn begin_sweep(&mut self) {
        self.peeking.pause = (self.peeking.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        for &peer in &self.queues[Side::Receive as usize].backlog {
            let first = self.peers[peer].shares[Side::Receive as usize].waiting.first();
            self.peeking.to_try.extend(std::iter::successors(first, |&each| self.fifos.next(each)));
        }
        self.peeking.to_try.reverse();
    }

    fn has_spare_entry(&self) -> bool {
        (self.queues[Side::Receive as usize].used as usize) < self.peeking.limit
    }

    /// When [`peek`](Self::peek) next has something to do, unless a completion comes first.
    pub(super) fn next_peek(&self) -> Option<Instant> {
        let is_needed = !self.queues[Side::Receive as usize].backlog.is_empty();
        if self.peeking.has_posted() {
            Some(self.peeking.last_step)
        } else if self.peeking.to_try.is_empty() {
            is_needed.then_some(self.peeking.last_step + self.peeking.pause)
        } else {
            (is_needed && self.has_spare_entry()).then_some(self.peeking.last_step)
        }
    }
}
