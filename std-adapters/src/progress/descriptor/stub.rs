//! The ticket's handle to a descriptor.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

use pinlane_core::lanes::OpId;
use pinlane_core::pool::Entry;
use pinlane_core::ticket::{Completion, Departure};

use super::{Raw, Signalled, Verdict};
use crate::progress::shared::Shared;
use crate::progress::wait::Waiter;
use crate::progress::{Failure, Outcome};

/// The ticket's share of an op of type `O`.
pub(in crate::progress) struct Stub<O> {
    pub(super) raw: Raw,
    pub(in crate::progress) origin: crate::fork::Origin,
    pub(super) op: PhantomData<fn(O) -> O>,
}

// SAFETY: a shared reference reaches only atomics, and the engine's state, which is `Sync`.
unsafe impl<O> Sync for Stub<O> {}

impl<O> Stub<O> {
    #[inline]
    pub(in crate::progress) fn shared(&self) -> &Shared {
        // SAFETY: the descriptor is out, and this entry is never dropped and lends no item. The
        // source lives until the descriptor is back, which the borrow of the stub rules out.
        unsafe { &*ptr::from_ref(Entry::source(&ManuallyDrop::new(Entry::from_raw(self.raw.0)))) }
    }

    #[inline]
    pub(in crate::progress) fn id(&self) -> OpId {
        self.raw.get().id
    }

    #[inline]
    pub(in crate::progress) fn completion(&self) -> &Completion {
        &self.raw.get().completion
    }

    #[inline]
    pub(in crate::progress) fn is_resolved(&self) -> bool {
        self.completion().is_resolved()
    }

    pub(in crate::progress) fn cancel(&self) {
        if self.raw.get().completion.cancel() {
            self.shared().signal(Signalled::raise(self.raw.0));
        }
    }

    /// Has `waiter` woken when the op resolves. `false` means that it has, or is about to.
    ///
    /// # Safety
    /// The caller has the ticket to itself.
    pub(in crate::progress) unsafe fn register(&self, waiter: Waiter) -> bool {
        let descriptor = self.raw.get();
        // SAFETY: this is the ticket, it has not left, and the caller rules out other threads.
        unsafe { descriptor.completion.register(&descriptor.waker, waiter) }
    }

    /// Takes the outcome out of `stub`, and empties it, if the op is resolved.
    #[inline]
    pub(in crate::progress) fn take_outcome(
        stub: &mut Option<Self>,
        recycle: impl FnOnce(Entry<Shared>),
    ) -> Option<Outcome<O>> {
        let stub = stub.take_if(|stub| stub.is_resolved())?;
        let raw = stub.raw;
        // SAFETY: it is resolved, so the verdict and the error are ours. Unless the op is retained
        // the engine has left, so the op is ours too, and it is an `O`.
        unsafe {
            let verdict = *raw.get().verdict.get();
            let error = (verdict != Verdict::Done).then(|| (*raw.get().error.get()).take());
            if verdict == Verdict::Retained {
                return error?.map(|error| Err(Failure { error, op: None }));
            }
            std::mem::forget(stub);
            let op = raw.storage().cast::<O>().read();
            recycle(raw.into_entry());
            Some(match error.flatten() {
                None => Ok(op),
                Some(error) => Err(Failure { error, op: Some(op) }),
            })
        }
    }
}

impl<O> Drop for Stub<O> {
    #[inline]
    fn drop(&mut self) {
        if !self.origin.is_inherited()
            && self.raw.get().completion.ticket_leaves() == Departure::Last
        {
            // SAFETY: the engine has left, which it does only after resolving.
            unsafe { self.raw.discard() };
        }
    }
}
