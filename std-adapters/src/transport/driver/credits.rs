//! The driver's side of [credits](crate::transport::WithCredit), which are empty messages.
//!
//! A send that goes ahead of its credit leaves a discard for it. So the line of the credits' tag is
//! all the bookkeeping: its length is how far the sender is ahead.

use super::slots::{Owner, State};
use super::{Driver, Progress};
use crate::Rank;
use crate::progress::Token;
use crate::transport::Tag;
use crate::transport::backend::{Action, Local};

/// Providers send this much without waiting for a receive.
const LONGEST_EAGER: usize = 4096;
/// How many such sends may be ahead of their credits.
const EAGER_WINDOW: usize = 256;

impl Driver {
    /// Sends a credit, whose send no op waits for.
    pub(in crate::transport) fn grant_credit(&mut self, peer: Rank, tag: Tag, token: Token) {
        let Ok(tag) = self.roster.tags.pack(self.roster.rank, tag) else { return };
        // SAFETY: there are no bytes.
        let progress = unsafe { self.submit(peer, (Action::Send { tag }, Local::NONE), token) };
        if let Progress::Waiting(claim) | Progress::Posted(claim) = progress {
            self.adopt(claim.slot);
        }
    }

    /// Uses up a credit that may be yet to come, if a send of `len` bytes need not wait for it.
    pub(in crate::transport) fn borrow_credit(&mut self, peer: Rank, tag: Tag, len: usize) -> bool {
        let may_go = len <= LONGEST_EAGER
            && self.roster.tags.pack(peer, tag).is_ok_and(|tag| self.line_len(tag) < EAGER_WINDOW);
        if may_go {
            self.start_discard(peer, tag);
        }
        may_go
    }

    /// Leaves a credit for the next send, in place of one whose message did not go.
    #[cold]
    pub(in crate::transport) fn refund_credit(&mut self, peer: Rank, tag: Tag) {
        let Ok(tag) = self.roster.contact(peer).and(self.roster.tags.pack(peer, tag)) else {
            return;
        };
        let index =
            self.claim(Owner::Endpoint, peer, Action::Receive { tag, ignore: 0 }, Local::NONE);
        self.slots[index].state = State::Saved(Ok(Vec::new()));
        self.join_line_after_arrivals(index, tag);
        self.serve_line_of(index);
    }
}
