//! The trait that every domain implements.

use std::ffi::c_void;
use std::fmt;
use std::ptr;

use pinlane_core::sync::{AtomicU8, Ordering};

use super::{Access, Dmabuf, DomainError, DomainInfo, KeyError, RemoteKey};
use crate::memory::{Retired, Span};

/// Registers memory with a device.
///
/// Share a domain as an `Arc<dyn Domain>`. Two such handles are the same domain when they point to
/// the same value, and every registration keeps its domain alive.
///
/// ```
/// use std::sync::Arc;
/// use pinlane::buffer::{Buffer, Local, Registered};
/// use pinlane::domain::{Access, Domain, DomainError, DomainInfo, Registration};
/// use pinlane::memory::{Memory, Span};
///
/// struct MyNic(DomainInfo);
///
/// // SAFETY: this domain never touches the memory.
/// unsafe impl Domain for MyNic {
///     fn info(&self) -> &DomainInfo {
///         &self.0
///     }
///     unsafe fn register(&self, span: Span, _: Access) -> Result<Registration, DomainError> {
///         let handle = span.address().cast(); // where `ibv_reg_mr` would go
///         Ok(Registration::new(handle).with_descriptor(handle))
///     }
///     unsafe fn deregister(&self, _: Span, _: &Registration) -> Result<(), DomainError> {
///         Ok(())
///     }
/// }
///
/// let nic: Arc<dyn Domain> = Arc::new(MyNic(DomainInfo::new("my-nic")));
/// let buffer = Registered::<Local>::new(Memory::host(4096)?, &[nic.clone()])?;
/// assert_eq!(buffer.descriptor(&*nic), Some(buffer.address().cast()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Safety
///
/// - Registering and deregistering leave the contents as they are.
/// - Without a remote right in its access, a registration lets no peer reach the memory.
/// - Once `deregister` has succeeded, or `register` has failed or panicked, the device no longer
///   touches the memory on account of that registration. The one exception is a peer's access to
///   memory that had a remote right, if [`retire`](Self::retire) keeps that until no access is left.
pub unsafe trait Domain: Send + Sync + 'static {
    /// The domain's name, limits, memory kinds, key size and registration cost.
    fn info(&self) -> &DomainInfo;

    /// Registers `span`. Blocking. A domain with keys issues one if `access` has a remote right.
    ///
    /// # Errors
    ///
    /// A [`RegistrationCache`](crate::buffer::RegistrationCache) evicts and tries again after a
    /// [`DomainError::Call`] with `ENOMEM`, `ENOSPC` or `EAGAIN`, of either sign, and after
    /// [`DomainError::Unsupported`] from a domain that states its `max_registrations`.
    ///
    /// # Safety
    ///
    /// `span` is not empty, is of the kind that it says, and stays allocated until `deregister`
    /// succeeds, unless the domain has put its kind in [`DomainInfo::may_outlive`].
    /// If `access` has a remote right, no Rust reference to plain bytes covers it.
    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError>;

    /// As [`register`](Self::register), through a dma-buf where the device can use one. The default
    /// ignores it. The descriptor may be closed as soon as this returns.
    ///
    /// # Safety
    ///
    /// As for `register`, and `dmabuf` names the very bytes of `span`.
    unsafe fn register_dmabuf(
        &self,
        span: Span,
        dmabuf: Dmabuf<'_>,
        access: Access,
    ) -> Result<Registration, DomainError> {
        let _ = dmabuf;
        // SAFETY: the same contract.
        unsafe { self.register(span, access) }
    }

    /// Undoes a registration. Blocking. After an error the memory must stay allocated for good.
    ///
    /// # Safety
    ///
    /// This domain gave `registration` for `span`, it has not been passed here before, and no
    /// operation of this process is still using it.
    unsafe fn deregister(&self, span: Span, registration: &Registration)
    -> Result<(), DomainError>;

    /// Follows a successful `deregister` of memory that peers may still be using.
    ///
    /// A domain that cannot stop their accesses keeps `memory` until it can, so that they reach
    /// nothing else, and sets [`DomainInfo::keeps_exposed_memory`]. The default, which lets go at
    /// once, suits all others.
    ///
    /// For a domain that sets that flag, and for no other, it is not called for a [`Registration`]
    /// with a key that nobody has looked at.
    fn retire(&self, memory: Retired) {
        drop(memory);
    }

    /// A key in the form to send to a peer. Wait-free; allocates nothing.
    fn pack_key(&self, key: &RemoteKey) -> [u8; RemoteKey::PACKED_LEN] {
        key.pack()
    }

    /// Reads a peer's key, and checks that a domain of this kind issued it. Wait-free; allocates
    /// nothing.
    fn unpack_key(&self, bytes: &[u8]) -> Result<RemoteKey, KeyError> {
        let key = RemoteKey::unpack(bytes)?;
        match self.info().key_family {
            Some(family) if family == key.family() => Ok(key),
            expected => Err(KeyError::ForeignDomain { expected, found: key.family() }),
        }
    }
}

impl fmt::Debug for dyn Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.info().name).finish()
    }
}

/// What a domain gives for one registered span. Dropping it does not deregister.
///
/// Its key counts as given out once [`key`](Self::key) or [`handle`](Self::handle) has been called.
pub struct Registration {
    handle: *mut c_void,
    descriptor: *mut c_void,
    key: Option<RemoteKey>,
    /// Whether peers may have a key. Without one here, they may have got it from the domain.
    ///
    /// Relaxed: it is set through a borrow of some buffer, whose return precedes the release.
    given_out: AtomicU8,
}

// SAFETY: the pointers are opaque here; only their domain, which is `Send + Sync`, follows them.
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

impl Registration {
    /// A registration with a null descriptor and no key. `handle` is the domain's own.
    pub fn new(handle: *mut c_void) -> Self {
        Self { handle, descriptor: ptr::null_mut(), key: None, given_out: AtomicU8::new(1) }
    }

    /// Sets what local operations pass to the device, such as the result of `fi_mr_desc`.
    #[must_use]
    pub fn with_descriptor(self, descriptor: *mut c_void) -> Self {
        Self { descriptor, ..self }
    }

    /// Sets the key, which covers the whole span.
    #[must_use]
    pub fn with_key(self, key: RemoteKey) -> Self {
        Self { key: Some(key), given_out: AtomicU8::new(0), ..self }
    }

    /// The domain's own handle.
    #[inline]
    pub fn handle(&self) -> *mut c_void {
        // The device's key can usually be read through it.
        self.note_given_out();
        self.handle
    }

    /// What local operations pass to the device.
    #[inline]
    pub fn descriptor(&self) -> *mut c_void {
        self.descriptor
    }

    /// The key for the whole span, if peers may reach it.
    #[inline]
    pub fn key(&self) -> Option<&RemoteKey> {
        self.note_given_out();
        self.key.as_ref()
    }

    #[inline]
    fn note_given_out(&self) {
        // Only the first call writes, so that threads go on sharing the cache line.
        if !self.is_given_out() {
            self.given_out.store(1, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_given_out(&self) -> bool {
        self.given_out.load(Ordering::Relaxed) != 0
    }

    /// # Safety
    ///
    /// No peer is using a key that has been given out so far, or will.
    pub(crate) unsafe fn forget_given_out(&self) {
        self.given_out.store(0, Ordering::Relaxed);
    }
}

/// It leaves out the key and the handle, so that logging a buffer gives nothing out.
impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("descriptor", &self.descriptor)
            .field("has_key", &self.key.is_some())
            .finish_non_exhaustive()
    }
}
