//! A range of lent memory, and what keeps it registered.

use std::convert::Infallible;
use std::ffi::c_void;
use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};

use super::cache::HeldEntry;
use super::leaks::{Owner, Tracked};
use crate::buffer::operand::{Extent, Operand};
use crate::buffer::range::within;
use crate::buffer::{Local, RangeError, Readable, Region, Writable};
use crate::deferred::OffProgressThread;
use crate::domain::{Access, Domain, DomainError, KeyError, Registration, RemoteKey};
use crate::memory::MemoryError;

/// A range of memory that the application has lent, through a [`Loan`](super::Loan) or a
/// [`RegistrationCache`](super::RegistrationCache). It keeps that memory registered.
///
/// Views may overlap, and any op takes one that has the right. Making or cloning one is wait-free
/// and does not allocate. Dropping the last may deregister, which blocks. The lender
/// [has promised](super::Loan::new) that bytes are not written through one while in use through another.
///
/// The application and other views may write the bytes, so a view gives copies and never a slice:
///
/// ```compile_fail,E0608
/// fn first_byte(view: &pinlane::buffer::View) -> u8 {
///     view[0]
/// }
/// ```
///
/// Nor is it a [`Buffer`](crate::buffer::Buffer), whose bytes are its own:
///
/// ```compile_fail,E0277
/// # use pinlane::buffer::{Piece, View};
/// fn split(view: View) {
///     Piece::new(view);
/// }
/// ```
///
/// Nor does it give its region, whose key may reach other bytes:
///
/// ```compile_fail,E0624
/// fn widen(view: &pinlane::buffer::View) {
///     view.region();
/// }
/// ```
#[derive(Clone)]
pub struct View {
    lender: Lender,
    /// Addresses, and not offsets, so that a cache hit need not read the region.
    addresses: Range<usize>,
    access: Access,
}

/// What keeps a view's region registered.
#[derive(Clone)]
pub(super) enum Lender {
    Cache(HeldEntry),
    Loan(Arc<Borrowers>),
    /// There are no bytes.
    Nobody,
}

static NO_BYTES: LazyLock<Region> = LazyLock::new(|| {
    Region::with_access::<Local>(Vec::new().into(), &[], Access::LOCAL)
        .expect("there is no domain to refuse it")
});

/// What a loan's views share. To wait for them, the loan drops its own reference, and the last view's
/// drop then disconnects the channel.
pub(super) struct Borrowers {
    /// Dropped before the channel, so that a loan that has seen the disconnection holds the last
    /// reference, and its own drop deregisters.
    pub(super) lent: Arc<OffProgressThread<Lent>>,
    _gone: SyncSender<Infallible>,
}

pub(super) struct Lent {
    pub(super) source: Source,
    /// Last, so that it goes after the registration.
    pub(super) _owner: Owner,
}

/// Where a loan's registration came from.
pub(super) enum Source {
    Registered(Box<Tracked>),
    Cached(View),
}

impl Borrowers {
    pub(super) fn new(lent: Arc<OffProgressThread<Lent>>) -> (Arc<Self>, Receiver<Infallible>) {
        let (_gone, gone) = sync_channel(0);
        (Arc::new(Self { lent, _gone }), gone)
    }

    #[inline]
    pub(super) fn region(&self) -> &Region {
        self.lent.source.region()
    }
}

impl Source {
    #[inline]
    pub(super) fn region(&self) -> &Region {
        match self {
            Self::Registered(region) => region,
            Self::Cached(view) => view.region(),
        }
    }
}

impl View {
    /// The lender's region has all of `addresses` and of `access`.
    #[inline]
    pub(super) fn new(lender: Lender, addresses: Range<usize>, access: Access) -> Self {
        Self { lender, addresses, access }
    }

    /// A view of no bytes, for an empty message. Every endpoint takes it, with no registration.
    pub fn empty() -> Self {
        let address = NO_BYTES.address().addr();
        Self::new(Lender::Nobody, address..address, Access::LOCAL)
    }

    /// A view of `range` within this one.
    #[inline]
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self, RangeError> {
        let addresses = narrow(&self.addresses, range)?;
        Ok(Self::new(self.lender.clone(), addresses, self.access))
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// The first byte, which the host can dereference only in host memory.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.region().address().with_addr(self.addresses.start)
    }

    /// The rights that were asked for. The view has no others, even if its region does.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// Registers the memory with `domain` too, as [`Region::add_domain`] does: all of the loan, or
    /// of the cache's entry.
    ///
    /// # Errors
    ///
    /// The domain refuses, or the entry could outlive its memory and the domain does not
    /// [allow that](crate::domain::DomainInfo::may_outlive).
    pub fn add_domain(&self, domain: &Arc<dyn Domain>) -> Result<(), DomainError> {
        match self.lender {
            // The region is never dropped, so it would keep the domain for good.
            Lender::Nobody => Ok(()),
            _ => self.region().add_domain(domain),
        }
    }

    /// Not public: its key may cover bytes, and have rights, that this view was not lent.
    #[inline]
    pub(super) fn region(&self) -> &Region {
        match &self.lender {
            Lender::Cache(entry) => entry.region(),
            Lender::Loan(borrowers) => borrowers.region(),
            Lender::Nobody => &NO_BYTES,
        }
    }

    /// What `domain`'s operations need with the address, if the memory is registered there.
    #[inline]
    pub fn descriptor(&self, domain: &dyn Domain) -> Option<*mut c_void> {
        self.region().registration(domain).map(Registration::descriptor)
    }

    /// The key with which peers reach these bytes through `domain`, with this view's rights. It
    /// works for as long as the view, or its loan, lives. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// The view has no remote right, or is not registered with `domain`.
    pub fn remote_key(&self, domain: &dyn Domain) -> Result<RemoteKey, KeyError> {
        let Extent { region, range, access, .. } = self.extent();
        region.remote_key(domain, range)?.restrict(access)
    }

    /// Copies `source` in, `offset` bytes into the view, which needs [`Access::LOCAL_WRITE`].
    pub fn copy_in(&mut self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        <dyn Readable>::copy_in(self, offset, source)
    }

    /// Fills `target` from `offset` bytes into the view.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<(), MemoryError> {
        <dyn Readable>::copy_out(self, offset, target)
    }
}

/// The addresses of `range`, which counts from the first of `addresses`.
#[inline]
pub(super) fn narrow(
    addresses: &Range<usize>,
    range: impl RangeBounds<usize>,
) -> Result<Range<usize>, RangeError> {
    let range = within(range, addresses.len())?;
    Ok(addresses.start + range.start..addresses.start + range.end)
}

// SAFETY: the lender keeps the region, which is lent and so not exclusive, or is empty. The application
// has promised that no reference to bytes conflicts with a use of them through a view.
unsafe impl Operand for View {
    #[inline]
    fn extent(&self) -> Extent<'_> {
        let (region, access) = (self.region(), self.access);
        let offset = self.addresses.start - region.address().addr();
        let is_read_only = !access.contains(Access::LOCAL_WRITE);
        Extent { region, range: offset..offset + self.len(), access, is_read_only }
    }
}

impl Readable for View {}
impl Writable for View {}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View")
            .field("address", &self.address())
            .field("len", &self.len())
            .field("access", &self.access)
            .finish()
    }
}
