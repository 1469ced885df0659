//! Memory together with its registrations.

mod copies;
mod registering;
mod teardown;

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;

pub use self::teardown::leaked_bytes;
use super::bindings::{Binding, Bindings};
use crate::domain::{Accelerator, Access, Domain, KeyError, Registration, RemoteKey};
use crate::fork::Origin;
use crate::memory::{Memory, MemoryKind, PageKind, Vendor};

/// One range of memory, registered once with each of its domains: a pool's chunk, a staging
/// segment, or the caller's own memory. Buffers are parts of a region; it gives no access itself.
///
/// Its methods are wait-free and do not allocate, except [`add_domain`](Self::add_domain).
#[derive(Debug)]
pub struct Region {
    /// Released by hand, and only once every domain has let go of it.
    memory: ManuallyDrop<Memory>,
    bindings: Bindings,
    access: Access,
    tenure: Tenure,
    origin: Origin,
}

/// Whose bytes a region's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tenure {
    /// Its buffers'.
    Owned,
    /// The application's, which goes on using them, and answers for its peers.
    Lent,
    /// As `Lent`, and they may be freed before they are deregistered.
    Revocable,
}

impl Region {
    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// The first byte, which the host can dereference only in host memory.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.memory.address()
    }

    /// Where the bytes live.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.memory.kind()
    }

    /// Which pages were obtained: this is how to tell that huge pages fell back.
    pub fn page_kind(&self) -> PageKind {
        self.memory.page_kind()
    }

    /// The rights that it was registered with.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// Its registration with `domain`, if it has one. Wait-free.
    #[inline]
    pub fn registration(&self, domain: &dyn Domain) -> Option<&Registration> {
        self.registration_at(ptr::from_ref(domain).addr())
    }

    /// Its registration with the domain that lives at this address.
    #[inline]
    pub(crate) fn registration_at(&self, domain: usize) -> Option<&Registration> {
        self.bindings.find(domain)
    }

    /// The key that `domain` issued, narrowed to `range`.
    pub(crate) fn remote_key(
        &self,
        domain: &dyn Domain,
        range: Range<usize>,
    ) -> Result<RemoteKey, KeyError> {
        let key = self.registration(domain).and_then(Registration::key).ok_or(KeyError::NoKey)?;
        key.slice(range.start as u64, range.len() as u64)
    }

    /// The memory, whose copies must not meet a slice: use it only where `E` gave none.
    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The vendors whose accelerators it is registered with.
    pub(crate) fn pinned_for(&self) -> impl Iterator<Item = Vendor> {
        self.bindings.iter().filter_map(|each| each.domain.info().pins_for)
    }

    /// Whether safe code, by dropping another buffer, can make its pages be unpinned for a moment.
    /// A lender answers for that itself.
    pub(crate) fn relies_on_anothers_pin(&self) -> bool {
        let relies = |each: &Binding| {
            each.domain.info().pins_for.is_some()
                && Accelerator::is_in_wider_pin(&each.registration)
        };
        self.tenure == Tenure::Owned && self.bindings.iter().any(relies)
    }

    fn is_exposed(&self) -> bool {
        self.access.intersects(Access::REMOTE)
    }
}
