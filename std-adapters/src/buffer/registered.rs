//! The caller's own memory, as one buffer.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::{Buffer, Exposed, Exposure, Local, Region, RegisterError};
use crate::domain::{Access, Dmabuf, Domain, DomainError, KeyError, RemoteKey};
use crate::memory::Memory;

/// Memory that the caller moved in, registered with some domains and used as one buffer.
///
/// ```
/// use pinlane::buffer::{Local, Registered};
///
/// # let domains = [];
/// let mut buffer = Registered::<Local>::new(vec![0; 4].into(), &domains)?;
/// buffer.copy_from_slice(b"ping");
/// assert_eq!(buffer.into_memory()?.into_vec().unwrap(), b"ping");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Memory that peers can write gives no slice:
///
/// ```compile_fail,E0608
/// # use pinlane::buffer::{Exposed, Registered};
/// fn first_byte(buffer: &Registered<Exposed>) -> u8 {
///     buffer[0]
/// }
/// ```
///
/// And memory that gives slices has no key:
///
/// ```compile_fail,E0599
/// # use pinlane::{buffer::{Local, Registered}, domain::Domain};
/// fn publish(buffer: &Registered<Local>, domain: &dyn Domain) {
///     buffer.remote_key(domain);
/// }
/// ```
#[derive(Debug)]
pub struct Registered<E: Exposure = Local> {
    /// Boxed to keep the ops that carry it small.
    region: Box<Region>,
    exposure: PhantomData<E>,
}

impl<E: Exposure> Registered<E> {
    /// Registers `memory` with all of `domains`, in order, or with none. Blocking; allocates.
    pub fn new(memory: Memory, domains: &[Arc<dyn Domain>]) -> Result<Self, RegisterError> {
        Self::with_access(memory, domains, Access::all())
    }

    /// As [`new`](Self::new), with fewer rights. Remote ones count only for [`Exposed`] memory.
    pub fn with_access(
        memory: Memory,
        domains: &[Arc<dyn Domain>],
        access: Access,
    ) -> Result<Self, RegisterError> {
        let region = Box::new(Region::with_access::<E>(memory, domains, access)?);
        Ok(Self { region, exposure: PhantomData })
    }

    /// As [`with_access`](Self::with_access), through a dma-buf for each domain that can use one,
    /// and by address for the others. The descriptor can be closed once this returns.
    ///
    /// # Errors
    ///
    /// Also if the dma-buf ends before the memory's [`span`](Memory::span) does.
    ///
    /// # Safety
    ///
    /// `dmabuf` names the very bytes of that span.
    pub unsafe fn with_dmabuf(
        memory: Memory,
        dmabuf: Dmabuf<'_>,
        domains: &[Arc<dyn Domain>],
        access: Access,
    ) -> Result<Self, RegisterError> {
        // SAFETY: the same contract.
        let region = unsafe { Region::with_dmabuf::<E>(memory, Some(dmabuf), domains, access)? };
        Ok(Self { region: Box::new(region), exposure: PhantomData })
    }

    /// Deregisters, and gives the memory back. If a domain refuses, the device may still reach the
    /// memory, so it stays mapped for good. Blocking.
    ///
    /// A domain that cannot stop peers, such as [libfabric](crate::domain::Libfabric), keeps memory
    /// whose key was given out. The result is then a copy at another address: a vector if it came
    /// from one. Device and shared memory cannot be replaced like that, so they are an error, and
    /// are freed when the domain closes.
    pub fn into_memory(self) -> Result<Memory, DomainError> {
        self.region.into_memory()
    }

    /// As [`into_memory`](Self::into_memory), but it is always the original, and no domain keeps
    /// anything. Use it to expose memory over and over.
    ///
    /// # Safety
    ///
    /// No peer is reading or writing the memory, and none will use its key again. A transfer that
    /// timed out or was cancelled may still be under way.
    pub unsafe fn into_memory_unchecked(self) -> Result<Memory, DomainError> {
        // SAFETY: the same contract.
        unsafe { self.region.into_memory_unchecked() }
    }
}

impl Registered<Exposed> {
    /// The key with which peers reach this memory through `domain`. Wait-free; does not allocate.
    pub fn remote_key(&self, domain: &dyn Domain) -> Result<RemoteKey, KeyError> {
        self.region.remote_key(domain, self.range())
    }
}

// SAFETY: this is the region's only owner, and it gives bytes out only through borrows of itself.
unsafe impl<E: Exposure> Buffer for Registered<E> {
    #[inline]
    fn region(&self) -> &Region {
        &self.region
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        0..self.region.len()
    }
}

impl Deref for Registered<Local> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: a `Local` region is initialised, private host memory that no peer can reach. An
        // op would have to own us to give it to a device.
        unsafe { std::slice::from_raw_parts(self.region.address(), self.region.len()) }
    }
}

impl DerefMut for Registered<Local> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and we are borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.region.address(), self.region.len()) }
    }
}
