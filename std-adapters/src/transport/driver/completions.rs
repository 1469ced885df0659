//! Reads the provider's completions, and gives each to its transfer.

use std::mem;

use super::Driver;
use super::contexts::Contexts;
use super::slots::{Posting, SlotIndex, State};
use crate::transport::TransportError;
use crate::transport::backend::{Completion, Mark};

/// Peers can keep an endpoint busy for ever, so reading all completions stops after this many polls.
const MOST_POLLS_AT_ONCE: usize = 4096;

/// A completion: its slot, its result, and a received message's tag and mark.
pub(super) type Reported = (SlotIndex, Result<usize, TransportError>, (u64, Option<Mark>));

#[cold]
fn push_failure(completions: &mut Vec<Reported>, failure: Reported) {
    completions.push(failure);
}

impl Driver {
    /// Says whether anything happened.
    #[inline]
    pub(super) fn read_completions(&mut self) -> bool {
        let (Some(backend), None) = (&mut self.backend, &self.fatal) else { return false };
        let polled = backend.poll(&mut |completion| {
            // SAFETY: a backend reports only the contexts that `post` gave it.
            let index = unsafe { Contexts::slot_of(completion.context) };
            // Here and below a success is rebuilt, since copying a whole result stalls on its stores.
            match completion {
                Completion { result: Ok(len), tag, mark, .. } => {
                    self.completions.push((index, Ok(len), (tag, mark)))
                }
                Completion { result, tag, mark, .. } => {
                    push_failure(&mut self.completions, (index, result, (tag, mark)))
                }
            }
        });
        if !self.completions.is_empty() {
            let mut completions = mem::take(&mut self.completions);
            for &mut (index, ref mut result, (tag, mark)) in &mut completions {
                let slot = &self.slots[index];
                let is_plain = !slot.is_wildcard() && !slot.is_fragmented && mark.is_none();
                match *result {
                    // A failure that the provider has reported before.
                    _ if !slot.is_with_provider() => {}
                    Ok(len) if is_plain => self.on_success(index, len),
                    _ => self.on_other(index, mem::replace(result, Ok(0)), (tag, mark)),
                }
            }
            completions.clear();
            self.completions = completions;
        }
        polled.unwrap_or_else(|error| {
            self.fatal = Some(error);
            true
        })
    }

    /// Reads until the provider has no more, or `is_enough`.
    pub(super) fn read_completions_until(&mut self, is_enough: impl Fn(&Self) -> bool) {
        for _ in 0..MOST_POLLS_AT_ONCE {
            if !self.read_completions() || is_enough(self) {
                break;
            }
        }
    }

    /// Takes a completion that is a failure, a part's or a wildcard receive's.
    #[inline(never)]
    fn on_other(
        &mut self,
        index: SlotIndex,
        result: Result<usize, TransportError>,
        (tag, mark): (u64, Option<Mark>),
    ) {
        match &self.slots[index] {
            slot if slot.is_fragmented => self.on_part(index, result, mark),
            slot if slot.is_wildcard() => self.on_wildcard_match(index, result, (tag, mark)),
            _ if mark.is_some() => self.on_part(index, result, mark),
            _ => self.on_result(index, result),
        }
    }

    /// Takes one completion of a message that takes several.
    pub(super) fn on_part(
        &mut self,
        index: SlotIndex,
        result: Result<usize, TransportError>,
        mark: Option<Mark>,
    ) {
        match mark {
            _ if self.fetches.contains(index) => self.on_fetch_step(index, result.err()),
            Some(Mark::Fragment(mark)) => self.on_fragment(index, result, Some(mark)),
            Some(Mark::Ready(ready)) if !self.slots[index].is_fragmented => {
                self.begin_fetch(index, ready);
            }
            _ => self.on_fragment(index, result, None),
        }
    }

    /// Holds a receive that has the first part of a message.
    pub(super) fn await_the_rest(&mut self, index: SlotIndex) {
        let slot = &mut self.slots[index];
        slot.is_fragmented = true;
        // It has matched, so it is too late to cancel it.
        if let State::Posted(posting) = &mut slot.state {
            *posting = Posting::Standing;
        }
        // If the peer dies now, the provider will say nothing.
        self.watch(self.slots[index].peer);
    }

    /// Takes the result of a transfer that the provider has finished with.
    pub(super) fn on_result(&mut self, index: SlotIndex, result: Result<usize, TransportError>) {
        match result {
            _ if self.slots[index].is_wildcard() => {
                self.note_return(index, result.is_ok());
                self.on_wildcard_result(index, result);
            }
            Ok(len) => self.on_success(index, len),
            Err(error) => {
                self.note_return(index, false);
                self.on_failure(index, error);
            }
        }
    }

    #[inline(always)]
    fn note_return(&mut self, index: SlotIndex, has_succeeded: bool) {
        self.return_entries(index);
        if has_succeeded && matches!(self.slots[index].state, State::Posted(Posting::Peek)) {
            self.peeking.hurry();
        }
    }

    fn on_success(&mut self, index: SlotIndex, len: usize) {
        self.note_return(index, true);
        match self.slots[index].awaited_tag() {
            Some(tag) => self.land(index, tag, Ok(len)),
            None => {
                self.note_sign_of_life(self.slots[index].peer);
                self.complete(index, Ok(0));
            }
        }
    }

    #[cold]
    pub(super) fn on_failure(&mut self, index: SlotIndex, error: TransportError) {
        let slot = &mut self.slots[index];
        let was_cancelled = matches!(slot.state, State::Posted(Posting::Cancelling));
        match (error, slot.awaited_tag()) {
            (TransportError::Cancelled, _) if self.is_closing => {
                self.complete(index, Err(TransportError::Closed));
            }
            (TransportError::Cancelled, Some(tag)) if was_cancelled && slot.awaits_a_message() => {
                self.take_back(index, tag);
            }
            (error @ TransportError::Cancelled, _) if was_cancelled => {
                self.complete(index, Err(error));
            }
            (error, tag) => {
                slot.is_spent = self.roster.limits.repeats_errors;
                match (error, tag) {
                    (TransportError::Truncated { .. }, Some(tag)) => {
                        let capacity = slot.local.bytes.len();
                        self.land(index, tag, Err(TransportError::Truncated { capacity }));
                    }
                    // Providers cancel what they flush from a broken connection.
                    (
                        error @ (TransportError::PeerLost
                        | TransportError::Cancelled
                        | TransportError::Provider(_)),
                        _,
                    ) => self.fail_and_suspect(index, error),
                    (error, _) => self.complete(index, Err(error)),
                }
            }
        }
    }
}
