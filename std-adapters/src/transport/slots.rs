//! The provider contexts of an endpoint's transfers, and what became of each transfer.

use std::cell::{Cell, UnsafeCell};
use std::ptr::{self, NonNull};

use super::TransportError;
use super::backend::{Completion, ProviderContext};
use crate::progress::Token;

/// Contexts are made this many at a time, and kept until the endpoint goes.
const CHUNK: usize = 256;

/// The right to one slot. It cannot be copied, so a slot is collected at most once.
#[derive(Debug)]
pub(super) struct SlotId(u32);

enum State {
    Free,
    /// The device has the context and the bytes.
    Pending(Token),
    Complete(Result<usize, TransportError>),
}

#[derive(Default)]
pub(super) struct Slots {
    /// Raw, because the provider writes to contexts while we are borrowed.
    chunks: Vec<NonNull<[ProviderContext]>>,
    states: Vec<State>,
    free: Vec<u32>,
    /// The ops whose transfers have completed since they were last woken.
    pub(super) completed: Vec<Token>,
}

// SAFETY: the chunks are ours, as boxes would be, and the scratch in them is the provider's.
unsafe impl Send for Slots {}

impl Slots {
    pub(super) fn new() -> Self {
        let mut slots = Self::default();
        slots.grow();
        slots
    }

    #[cold]
    fn grow(&mut self) {
        let numbers = self.states.len() as u32..(self.states.len() + CHUNK) as u32;
        let blank = |slot| ProviderContext {
            scratch: UnsafeCell::new([ptr::null_mut(); 8]),
            slot,
            capacity: Cell::new(0),
        };
        self.chunks.push(Box::leak(numbers.clone().map(blank).collect()).into());
        self.states.resize_with(self.states.len() + CHUNK, || State::Free);
        self.free.reserve(self.states.len());
        self.completed.reserve(self.states.len());
        self.free.extend(numbers.rev());
    }

    /// Takes a slot for a transfer that `token`'s op is about to post.
    #[inline]
    pub(super) fn claim(&mut self, token: Token) -> SlotId {
        loop {
            if let Some(slot) = self.free.pop() {
                self.states[slot as usize] = State::Pending(token);
                return SlotId(slot);
            }
            self.grow();
        }
    }

    #[inline]
    pub(super) fn context(&self, slot: &SlotId) -> NonNull<ProviderContext> {
        let slot = slot.0 as usize;
        // SAFETY: every chunk has `CHUNK` contexts.
        unsafe { self.chunks[slot / CHUNK].cast().add(slot % CHUNK) }
    }

    /// Frees a slot that the device does not have.
    #[inline]
    pub(super) fn release(&mut self, slot: SlotId) {
        self.states[slot.0 as usize] = State::Free;
        self.free.push(slot.0);
    }

    /// Frees the slot and gives its result, or else has `token` woken when there is one.
    #[inline]
    pub(super) fn collect(
        &mut self,
        slot: SlotId,
        token: Token,
    ) -> Result<Result<usize, TransportError>, SlotId> {
        match std::mem::replace(&mut self.states[slot.0 as usize], State::Pending(token)) {
            State::Complete(result) => {
                self.release(slot);
                Ok(result)
            }
            State::Pending(_) | State::Free => Err(slot),
        }
    }

    /// Records a completion.
    ///
    /// # Safety
    ///
    /// Its context is one of ours.
    #[inline]
    pub(super) unsafe fn complete(&mut self, completion: Completion) {
        // SAFETY: the caller vouches for the context, and nobody writes this field.
        let slot = unsafe { (*completion.context.as_ptr()).slot };
        self.finish(slot as usize, completion.result);
    }

    #[inline]
    fn finish(&mut self, slot: usize, result: Result<usize, TransportError>) {
        if let State::Pending(token) = self.states[slot] {
            self.states[slot] = State::Complete(result);
            self.completed.push(token);
        }
    }

    /// Ends every pending transfer, once the endpoint has closed and will not report them.
    pub(super) fn complete_all(&mut self) {
        (0..self.states.len()).for_each(|slot| self.finish(slot, Err(TransportError::Closed)));
    }

    /// Has the op of every pending transfer woken, to find that no completion will come.
    pub(super) fn wake_pending(&mut self) {
        self.completed.extend(self.states.iter().filter_map(|state| match state {
            State::Pending(token) => Some(token),
            State::Free | State::Complete(_) => None,
        }));
    }

    /// The contexts that the device still has.
    pub(super) fn pending_contexts(&self) -> impl Iterator<Item = NonNull<ProviderContext>> {
        let pending =
            (0..).zip(&self.states).filter(|(_, state)| matches!(state, State::Pending(_)));
        pending.map(|(slot, _)| self.context(&SlotId(slot)))
    }

    /// Whether some op has a result to collect.
    pub(super) fn has_results(&self) -> bool {
        self.states.iter().any(|state| matches!(state, State::Complete(_)))
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // After a failed close the provider may still write to a pending context.
        if self.pending_contexts().next().is_none() {
            for chunk in self.chunks.drain(..) {
                // SAFETY: `grow` leaked this box, and the provider holds none of its contexts.
                drop(unsafe { Box::from_raw(chunk.as_ptr()) });
            }
        }
    }
}
