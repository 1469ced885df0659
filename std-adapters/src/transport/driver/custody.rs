//! What an op does with its transfer: submit it, collect it, or withdraw it.

use std::mem;

use super::Driver;
use super::orphans::DriverId;
use super::slots::{Owner, Posting, SlotIndex, State};
use crate::Rank;
use crate::progress::Token;
use crate::transport::backend::{Action, Local, Posted};
use crate::transport::{Tag, TransportError};

/// An op's right to one slot. It cannot be copied, so a slot is given up at most once.
#[derive(Debug)]
pub(in crate::transport) struct Claim {
    pub(super) driver: DriverId,
    pub(super) slot: SlotIndex,
}

/// How far a transfer has got.
pub(in crate::transport) enum Progress {
    /// The provider does not have it yet, but its place among its peer's transfers is fixed.
    Waiting(Claim),
    Posted(Claim),
    /// A receive that is due to [take a saved message](Driver::take_saved).
    Preceded(Claim),
    /// It has failed, but the provider still has the buffer.
    Stuck(Claim, TransportError),
    /// The buffer is the op's again. For a receive, the number is the length of the message.
    Ended(Result<usize, TransportError>),
}

/// What has become of a transfer that is to end early.
pub(in crate::transport) enum Withdrawal {
    /// The buffer is the op's again.
    Ended,
    /// As `Ended`, and it holds a message of this length, source and tag, which the op is to report.
    Received(usize, Option<(Rank, Tag)>),
    /// As `Ended`, for a transmit that had succeeded.
    Completed,
    /// The provider still has the buffer.
    Posted(Claim),
    /// The buffer holds a message of this length, which the op is to copy and [save](Driver::save).
    Occupied(Claim, usize),
}

impl Driver {
    /// Accepts one checked transfer.
    ///
    /// # Safety
    ///
    /// The caller owns the bytes of `local`, and leaves them alive, registered and untouched for as
    /// long as it has a claim, and for good if it drops one.
    #[inline(always)]
    pub(in crate::transport) unsafe fn submit(
        &mut self,
        peer: Rank,
        (action, local): (Action, Local),
        token: Token,
    ) -> Progress {
        // A receive enters its source too: some providers deliver only from known addresses.
        if (!self.peers.contains(peer) || !self.peers[peer].health.is_alive())
            && let Err(error) = self.check_peer(peer, action)
        {
            return Progress::Ended(Err(error));
        }
        let offer = self.inject_if_next(peer, action, &local);
        if let Some(Ok(Posted::Complete)) = offer {
            return Progress::Ended(Ok(0));
        }
        let index = self.claim(Owner::Op(token), peer, action, local);
        match (action, offer) {
            (Action::Receive { tag, ignore: 0 }, _) => self.start_receive(index, tag),
            (Action::Receive { tag, .. }, _) => self.start_wildcard(index, tag),
            (_, None) => self.post_or_enqueue(index),
            (_, Some(offer)) => {
                if !self.record(index, offer, Posting::Standing) {
                    self.enqueue(index);
                }
            }
        }
        self.progress(Claim { driver: self.id, slot: index })
    }

    /// Says how far a transfer has got, and has `token` woken when that changes.
    #[inline(always)]
    pub(in crate::transport) fn collect(&mut self, claim: Claim, token: Token) -> Progress {
        let index = claim.slot;
        let slot = &mut self.slots[index];
        (slot.owner, slot.is_woken) = (Owner::Op(token), false);
        match self.slots[index].state {
            State::Landed(_) if self.keeps_its_message(index) => Progress::Ended(self.end(index)),
            State::Landed(_) | State::Waiting if self.saved_for(index).is_some() => {
                Progress::Preceded(claim)
            }
            _ => self.progress(claim),
        }
    }

    #[inline(always)]
    fn progress(&mut self, claim: Claim) -> Progress {
        match &self.slots[claim.slot].state {
            State::Complete(_) => Progress::Ended(self.end(claim.slot)),
            // One that has failed must go on holding its lane, until it can fail that too.
            State::Waiting | State::Suspended(_) => Progress::Waiting(claim),
            State::Stuck(error) => Progress::Stuck(claim, error.clone()),
            _ => Progress::Posted(claim),
        }
    }

    /// Frees a slot that has a result, and gives that.
    #[inline(always)]
    fn end(&mut self, index: SlotIndex) -> Result<usize, TransportError> {
        if self.lines.links.is_listed(index) {
            self.leave_line(index);
        }
        if let State::Complete(Ok(len)) | State::Landed(Ok(len)) = self.slots[index].state {
            // Read in place: moving the state out would stall on the stores that made it.
            mem::forget(self.slots.release(index));
            return Ok(len);
        }
        match self.slots.release(index) {
            State::Complete(result) | State::Landed(result) => result,
            state => unreachable!("a transfer has no result while it is {state:?}"),
        }
    }

    /// Ends a transfer early, if it can.
    ///
    /// A receive gets a message to report only in the first call, since the outcome of an op that is
    /// retained has been given without it. Any other message is saved for the next receive, and so is
    /// an empty or truncated one, which an outcome could not tell from none.
    #[cold]
    pub(in crate::transport) fn withdraw(&mut self, claim: Claim, token: Token) -> Withdrawal {
        let index = claim.slot;
        let is_first_call = self.slots[index].is_wanted();
        self.slots[index].owner = Owner::StoppedOp(token);
        if is_first_call && self.slots[index].is_with_provider() {
            // Looking for the answer at once usually gets a receive's buffer into its outcome.
            self.cancel(index);
            self.read_completions_until(|driver| !driver.slots[index].is_with_provider());
        }
        self.slots[index].is_woken = false;
        match self.slots[index].state {
            State::Posted(_) | State::Stuck(_) => {
                self.serve_line_of(index);
                return Withdrawal::Posted(claim);
            }
            State::Landed(Ok(len @ 1..)) if is_first_call && self.keeps_its_message(index) => {
                let envelope = self.envelope(&claim);
                self.discard(index);
                return Withdrawal::Received(len, envelope);
            }
            // No receive can come for it any more.
            State::Landed(_) if self.is_closed() && self.taker_of(index).is_none() => {
                self.discard(index);
            }
            State::Landed(Ok(len @ 1..)) => return Withdrawal::Occupied(claim, len),
            State::Landed(ref empty) => self.save(claim, empty.clone().map(|_| Vec::new())),
            State::Complete(Ok(_)) => {
                self.discard(index);
                return Withdrawal::Completed;
            }
            _ => self.discard(index),
        }
        Withdrawal::Ended
    }
}
