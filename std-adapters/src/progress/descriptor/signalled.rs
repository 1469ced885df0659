//! A descriptor's place in the engine's queue of cancels and wakes.

use std::mem::offset_of;
use std::ptr::NonNull;

use pinlane_core::lanes::OpId;
use pinlane_core::pool::{Index, Pool};
use pinlane_core::queue::{self, Link};

use super::{Descriptor, Raw};
use crate::progress::shared::Shared;

/// A request that the engine look at whichever op a descriptor holds.
///
/// It does not keep the descriptor out of the pool. It exists only in the hands of those who keep
/// the pool alive, and in the engine's queue, which is closed and drained while the pool lives.
pub(in crate::progress) struct Signalled(Raw);

impl Signalled {
    pub(super) fn raise(descriptor: NonNull<Descriptor>) -> Option<Self> {
        Raw(descriptor).get().signal.raise().then_some(Self(Raw(descriptor)))
    }

    /// `None` if there is no such descriptor, or its signal is on its way already.
    pub(in crate::progress) fn raise_for(pool: &Pool<Shared>, op: OpId) -> Option<Self> {
        Self::raise(pool.item_ptr(Index::new(op.get()))?)
    }

    pub(in crate::progress) fn lower(self) -> OpId {
        self.0.get().signal.lower();
        self.0.get().id
    }
}

// SAFETY: only the thread that raised the signal gets a handle, and descriptors never move.
unsafe impl queue::Handle for Signalled {
    fn into_link(self) -> NonNull<Link> {
        // SAFETY: the field is inside the descriptor.
        unsafe { self.0.0.byte_add(offset_of!(Descriptor, signal_link)).cast() }
    }

    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: this undoes `into_link`.
        Self(Raw(unsafe { link.byte_sub(offset_of!(Descriptor, signal_link)).cast() }))
    }
}
