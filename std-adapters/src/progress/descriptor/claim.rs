//! The ticket's handle to a descriptor.

use std::marker::PhantomData;
use std::mem;

use pinlane_core::pool::Entry;
use pinlane_core::ticket::Departure;

use super::vtable::place;
use super::{Rare, Raw, Vacant};
use crate::fork::Origin;
use crate::progress::shared::{Shared, Signal};
use crate::progress::wait::Waiter;
use crate::progress::{Failure, Handle, Outcome};

/// The ticket's share of an op of type `O`.
pub(crate) struct Claim<O> {
    pub(super) raw: Raw,
    pub(crate) origin: Origin,
    pub(super) op: PhantomData<fn(O) -> O>,
}

// SAFETY: a shared reference reaches only atomics, and the engine's state, which is `Sync`.
unsafe impl<O> Sync for Claim<O> {}

impl<O> Claim<O> {
    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        self.raw.shared()
    }

    /// `None` if every handle has gone.
    pub(crate) fn engine(&self) -> Option<Handle> {
        Entry::pool(&self.raw.entry()).map(|descriptors| Handle { descriptors })
    }

    #[inline]
    pub(crate) fn is_resolved(&self) -> bool {
        self.raw.get().completion.is_resolved()
    }

    pub(crate) fn cancel(&self) {
        if !self.is_resolved() && self.raw.get().completion.cancel() {
            self.shared().signal(Signal::Check(self.raw.id()));
        }
    }

    /// Has `waiter` woken when the op resolves. `false` means that it has, or is about to.
    ///
    /// # Safety
    /// The caller has the ticket to itself.
    pub(crate) unsafe fn register(&self, waiter: Waiter) -> bool {
        let descriptor = self.raw.get();
        descriptor.completion.watch(&self.shared().watchers);
        // SAFETY: this is the ticket, it has not left, and the caller rules out other threads.
        unsafe { descriptor.completion.register(&descriptor.waker, waiter) }
    }

    /// Takes the outcome out of `claim`, and empties it, if the op is resolved.
    #[inline(always)]
    pub(crate) fn take_outcome(
        claim: &mut Option<Self>,
        recycle: impl FnOnce(Vacant),
    ) -> Option<Outcome<O>> {
        let claim = claim.take_if(|claim| claim.is_resolved())?;
        let raw = claim.raw;
        if !raw.get().completion.is_done() {
            // SAFETY: it is resolved, so the engine no longer uses this cell.
            if !matches!(unsafe { &*raw.get().rare.get() }, Rare::Nothing) {
                return Some(Err(claim.into_failure()));
            }
        }
        mem::forget(claim);
        // SAFETY: it succeeded, so the engine has left. The op is ours, and it is an `O`.
        let (op, vacant) = unsafe { (place::<O>(raw.storage()).read(), raw.vacate()) };
        recycle(vacant);
        Some(Ok(op))
    }

    #[cold]
    fn into_failure(self) -> Failure<O> {
        let raw = self.raw;
        // SAFETY: it is resolved, so the cell is ours. Unless the op is retained the engine has
        // left, so the op is ours too, and it is an `O`.
        unsafe {
            if let Rare::Retained(error) = &*raw.get().rare.get() {
                return Failure { error: error.clone(), op: None };
            }
            mem::forget(self);
            let (_vacant, rare) = (raw.vacate(), raw.replace_rare(Rare::Nothing));
            let Rare::Failed(error) = rare else { unreachable!("a failed op has its error") };
            Failure { error, op: Some(place::<O>(raw.storage()).read()) }
        }
    }
}

impl<O> Drop for Claim<O> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        self.raw.get().completion.watch(&self.shared().watchers);
        if self.raw.get().completion.ticket_leaves() == Departure::Last {
            // SAFETY: the engine has left, which it does only after resolving.
            unsafe { self.raw.discard() };
        }
    }
}
