//! A region that the application has lent, and the way to learn that its views have gone.

use std::convert::Infallible;
use std::ffi::c_void;
use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::ops::{Range, RangeBounds};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::leaks::{Leaks, Owner, Tracked};
use super::view::{Borrowers, Lender, Lent, Source, narrow};
use super::{LendError, LoanError, StillInUse, View, check};
use crate::buffer::region::Tenure;
use crate::buffer::{RangeError, Region};
use crate::deferred::{self, OffProgressThread};
use crate::domain::{Accelerator, Access, Dmabuf, Domain, DomainError, KeyError, RemoteKey};
use crate::memory::Span;

/// Memory that the application goes on using, such as a tensor, while ops run on [`View`]s of it.
///
/// It stays registered until the loan and its last view have gone, and then its `owner` is dropped.
/// [`wait_idle`](Self::wait_idle) says when the views alone have gone. Neither speaks for peers.
///
/// ```
/// use std::time::{Duration, Instant};
/// use pinlane::buffer::Loan;
/// use pinlane::domain::Access;
/// use pinlane::memory::Span;
///
/// # let domains = [];
/// let mut tensor = vec![1u8; 1000];
/// let span = Span::host(tensor.as_mut_ptr(), tensor.len());
/// // SAFETY: the tensor outlives the loan and its views, and is left alone while one is in use.
/// let mut loan = unsafe { Loan::new(span, &domains, Access::LOCAL, ())? };
///
/// let mut row = loan.view(100..200)?;
/// assert!(!loan.is_idle());
/// std::thread::spawn(move || row.copy_in(0, b"written"));
///
/// loan.wait_idle(Duration::from_secs(60))?;
/// drop(loan);
/// assert_eq!(&tensor[100..107], b"written");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Only the caller can know that the memory is there:
///
/// ```compile_fail,E0133
/// # use pinlane::{buffer::Loan, domain::Access, memory::Span};
/// fn lend(span: Span) {
///     let _ = Loan::new(span, &[], Access::LOCAL, ());
/// }
/// ```
pub struct Loan {
    borrowers: Arc<Borrowers>,
    /// Disconnected when `borrowers` is dropped. The mutex only makes it `Sync`.
    gone: Mutex<Receiver<Infallible>>,
    addresses: Range<usize>,
    access: Access,
}

impl Loan {
    /// Registers exactly `span` with all of `domains`, or with none. Blocking; allocates.
    ///
    /// `owner` is whatever keeps the memory allocated, such as an `Arc` of the tensor, or `()`. It
    /// is dropped after deregistering, on the thread that drops the loan or its last view, and is
    /// leaked if a domain refuses that. For a GPU's memory or a pin, a progress thread leaves both to
    /// [another](crate::gpu::reclaim). Device memory opens its [`Accelerator`], for copies.
    ///
    /// # Errors
    ///
    /// The span is empty, overflows or is not mapped as its kind says, or a domain refuses. The
    /// error has the owner.
    ///
    /// # Safety
    ///
    /// - The bytes are initialised, and writable if `access` has a right to write. They stay
    ///   allocated, on the same pages, until `owner` is dropped.
    /// - While an op or a copy reads some of them, the application does not write those. While one
    ///   writes some, it does not touch those. A Rust reference counts as touching what it covers.
    /// - The same holds between views, whoever has them: while an op or a copy writes some bytes
    ///   through one, no op or copy reads or writes those through another.
    /// - With a remote right, the same holds for the accesses of peers, and the bytes stay
    ///   allocated until the last of those has ended, which the application learns from its peers.
    pub unsafe fn new<O: Send + Sync + 'static>(
        span: Span,
        domains: &[Arc<dyn Domain>],
        access: Access,
        owner: O,
    ) -> Result<Self, LoanError<O>> {
        // SAFETY: the same contract, and there is no dma-buf.
        unsafe { Self::register(span, None, domains, access, owner) }
    }

    /// As [`new`](Self::new), through a dma-buf for each domain that can use one, and by address
    /// for the others. The descriptor can be closed once this returns.
    ///
    /// # Errors
    ///
    /// Also if the dma-buf ends before the span does.
    ///
    /// # Safety
    ///
    /// As for `new`, and `dmabuf` names the very bytes of `span`.
    pub unsafe fn with_dmabuf<O: Send + Sync + 'static>(
        span: Span,
        dmabuf: Dmabuf<'_>,
        domains: &[Arc<dyn Domain>],
        access: Access,
        owner: O,
    ) -> Result<Self, LoanError<O>> {
        // SAFETY: the same contract.
        unsafe { Self::register(span, Some(dmabuf), domains, access, owner) }
    }

    /// # Safety
    ///
    /// As for [`with_dmabuf`](Self::with_dmabuf).
    unsafe fn register<O: Send + Sync + 'static>(
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        domains: &[Arc<dyn Domain>],
        access: Access,
        owner: O,
    ) -> Result<Self, LoanError<O>> {
        let leaks = Leaks::new();
        Self::of(span, access, owner, &leaks, || {
            let device = check::locate(span, |id| Ok(Accelerator::open(id.vendor, id.ordinal)?))?;
            // SAFETY: the same contract, and `locate` has checked the span.
            let region = unsafe { Region::lent(span, device.as_deref(), access, Tenure::Lent) };
            let mut region = Box::new(Tracked::new(region, &leaks));
            // SAFETY: the same contract.
            unsafe { region.bind(domains, dmabuf)? };
            Ok(Source::Registered(region))
        })
    }

    /// A loan of what `register` gives for `span`, which reports to `leaks`.
    pub(super) fn of<O: Send + Sync + 'static>(
        span: Span,
        access: Access,
        owner: O,
        leaks: &Arc<Leaks>,
        register: impl FnOnce() -> Result<Source, LendError>,
    ) -> Result<Self, LoanError<O>> {
        // After a domain's panic, undoing another's registration may have failed.
        let owner = ManuallyDrop::new(owner);
        let source = match register() {
            Ok(source) => source,
            Err(cause) => {
                let is_leaked = check::existing(span).is_some_and(|range| leaks.overlap(&range));
                let owner = (!is_leaked).then(|| ManuallyDrop::into_inner(owner));
                return Err(LoanError { cause, owner });
            }
        };
        let _owner = Owner {
            value: Some(Box::new(ManuallyDrop::into_inner(owner))),
            addresses: span.addresses(),
            leaks: Arc::clone(leaks),
        };
        // The owner of a GPU's memory may free it, and must outlast the unpinning.
        let lent = OffProgressThread::only_if(Lent { source, _owner }, |lent| {
            lent.source.region().must_defer()
        });
        let (borrowers, gone) = Borrowers::new(Arc::new(lent));
        Ok(Self { borrowers, gone: Mutex::new(gone), addresses: span.addresses(), access })
    }

    /// A view of `range`, which counts from the loan's first byte. Wait-free; does not allocate.
    #[inline]
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View, RangeError> {
        let addresses = narrow(&self.addresses, range)?;
        Ok(View::new(Lender::Loan(Arc::clone(&self.borrowers)), addresses, self.access))
    }

    /// The length in bytes, which is never 0.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    /// The first byte, which the host can dereference only in host memory.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.borrowers.region().address().with_addr(self.addresses.start)
    }

    /// As [`View::descriptor`].
    pub fn descriptor(&self, domain: &dyn Domain) -> Option<*mut c_void> {
        self.whole().descriptor(domain)
    }

    /// As [`View::remote_key`], for all of the loan.
    pub fn remote_key(&self, domain: &dyn Domain) -> Result<RemoteKey, KeyError> {
        self.whole().remote_key(domain)
    }

    /// As [`View::add_domain`].
    pub fn add_domain(&self, domain: &Arc<dyn Domain>) -> Result<(), DomainError> {
        self.borrowers.region().add_domain(domain)
    }

    fn whole(&self) -> View {
        View::new(Lender::Loan(Arc::clone(&self.borrowers)), self.addresses.clone(), self.access)
    }

    /// Whether no view is left, so that no op of this process uses the memory through this loan.
    /// The borrow keeps other threads from making one meanwhile. Lock-free; does not allocate.
    pub fn is_idle(&mut self) -> bool {
        Arc::get_mut(&mut self.borrowers).is_some()
    }

    /// Whether this thread would leave deregistering and the owner [to another](crate::gpu::reclaim),
    /// as a progress thread does for a GPU's memory or a pin. Wait-free.
    pub fn would_defer_drop(&self) -> bool {
        self.borrowers.region().must_defer()
    }

    /// Waits until the loan [is idle](Self::is_idle). It can then be used again.
    ///
    /// A view lives on in its finished op until the ticket's outcome, or the ticket, is dropped.
    /// This call does not poll an inline engine. It does look at the streams on which views were
    /// [released](crate::gpu::Stream::release).
    pub fn wait_idle(&mut self, timeout: Duration) -> Result<(), StillInUse> {
        if self.is_idle() {
            return Ok(());
        }
        let gone = self.gone.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (next, next_gone) = Borrowers::new(Arc::clone(&self.borrowers.lent));
        let present = Arc::downgrade(&mem::replace(&mut self.borrowers, next));
        if !disconnects_within(gone, timeout)
            && let Some(present) = present.upgrade()
        {
            self.borrowers = present;
            return Err(StillInUse { views: (Arc::strong_count(&self.borrowers) - 1).max(1) });
        }
        // If the last view went just as the time ran out, its drop is about to finish.
        let _ = mem::replace(gone, next_gone).recv();
        Ok(())
    }
}

/// Waits in slices, because a view that was released on a stream goes only when somebody looks.
fn disconnects_within(gone: &Receiver<Infallible>, timeout: Duration) -> bool {
    const LONGEST_SLICE: Duration = Duration::from_millis(10);
    let (start, mut slice) = (Instant::now(), Duration::from_micros(50));
    loop {
        deferred::poll_streams();
        let left = timeout.saturating_sub(start.elapsed());
        match gone.recv_timeout(slice.min(left)) {
            Err(RecvTimeoutError::Disconnected) => return true,
            _ if left.is_zero() => return false,
            _ => slice = LONGEST_SLICE.min(2 * slice),
        }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan")
            .field("address", &self.address())
            .field("len", &self.addresses.len())
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}
