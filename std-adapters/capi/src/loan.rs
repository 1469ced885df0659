//! The caller's own memory, lent for a while.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use libc::{EBADF, EDEADLK, ENOTEMPTY, ERANGE};
use pinlane::buffer::{LendError, Loan};
use pinlane::domain::Dmabuf;

use crate::arguments::{Versioned, check_flags, create, destroy, required};
use crate::buffer::pinlane_buffer;
use crate::carriers::Carriers;
use crate::domain::pinlane_domain;
use crate::error::{Result, fail, guard};
use crate::memory::{read_domains, read_lent_access, span};
use crate::stream::pinlane_stream;

/// Loan flag: `dmabuf_fd` is set.
pub const PINLANE_LOAN_FLAG_DMABUF: u32 = 1;

/// One range of your own memory, which is registered while you go on using it. Its buffers are views
/// that may overlap. You keep devices, peers and yourself from writing bytes that another is using.
pub struct pinlane_loan {
    loan: Loan,
    carriers: Carriers,
    /// The loan's owner, which outlives it only if deregistering fails.
    owner: Weak<()>,
}

/// For pinlane_loan_create.
#[repr(C)]
pub struct pinlane_loan_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Required: the first byte, with any alignment.
    pub address: *mut c_void,
    /// Required: the number of bytes.
    pub length: usize,
    /// The memory is registered with all of these, in order, or with none.
    pub domains: *const *mut pinlane_domain,
    /// How many there are.
    pub domain_count: usize,
    /// PINLANE_ACCESS_ bits.
    pub access: u32,
    /// PINLANE_LOAN_FLAG_ bits.
    pub flags: u32,
    /// A CUDA or HIP domain, which is asked where the memory is. By default it is the host's.
    pub device: *const pinlane_domain,
    /// How far into the dma-buf the memory starts.
    pub dmabuf_offset: u64,
    /// A dma-buf of the same bytes, for the domains that can use one. You may close it afterwards.
    pub dmabuf_fd: c_int,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: its fields are words and pairs of 32 bits, and each may be zero.
unsafe impl Versioned for pinlane_loan_options {}

impl pinlane_loan_options {
    /// # Safety
    ///
    /// Its pointers are null or valid, its descriptor is open, and the caller keeps to `Loan::new`.
    unsafe fn build(&self) -> Result<pinlane_loan> {
        check_flags(self.flags, PINLANE_LOAN_FLAG_DMABUF, "flags")?;
        check_flags(self.reserved, 0, "reserved")?;
        let has_dmabuf = self.flags & PINLANE_LOAN_FLAG_DMABUF != 0;
        if has_dmabuf && self.dmabuf_fd < 0 {
            return Err(fail(EBADF, format_args!("`dmabuf_fd` is {}", self.dmabuf_fd)));
        }
        // SAFETY: the caller vouches for both.
        let (domains, device) = unsafe {
            (read_domains(self.domains, self.domain_count, "domains")?, self.device.as_ref())
        };
        let (span, access) =
            (span(self.address, self.length, device)?, read_lent_access(self.access)?);
        let (carriers, kept) = (Carriers::new("loan", domains.last().cloned())?, Arc::new(()));
        let owner = Arc::downgrade(&kept);
        // SAFETY: the caller's promise, and the descriptor is not negative.
        let loan = unsafe {
            if has_dmabuf {
                let dmabuf =
                    Dmabuf::new(BorrowedFd::borrow_raw(self.dmabuf_fd), self.dmabuf_offset);
                Loan::with_dmabuf(span, dmabuf, &domains, access, kept)
            } else {
                Loan::new(span, &domains, access, kept)
            }
        };
        let loan = loan.map_err(|error| match (error.cause().clone(), error.into_owner()) {
            (cause, Some(_)) => cause,
            (_, None) => LendError::Leaked(span),
        })?;
        Ok(pinlane_loan { loan, carriers, owner })
    }
}

/// Registers exactly the range. Keep it allocated, on the same pages, until pinlane_loan_destroy
/// has succeeded and peers have finished with it. Blocking.
/// -EFAULT: some of it is not mapped. -ENOTEMPTY: as for pinlane_loan_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loan_create(
    options: *const pinlane_loan_options,
    loan: Option<&mut MaybeUninit<*mut pinlane_loan>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and all that they name.
    let build = || unsafe { pinlane_loan_options::read(options, "options")?.build() };
    guard(|| create(loan, "loan", build))
}

/// Deregisters the memory, and frees the handle. Blocking.
/// -EBUSY: views are out.
/// -EDEADLK: this is a progress thread, and the memory is a GPU's or is pinned. The loan is unchanged.
/// -ENOTEMPTY: the handle has gone, but a domain failed to deregister, so never free the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loan_destroy(loan: *mut pinlane_loan) -> c_int {
    guard(|| {
        let mut owner = Weak::new();
        let check = |loan: &pinlane_loan| {
            if loan.carriers.is_inherited() {
                return Ok(());
            }
            loan.carriers.check_all_back()?;
            // Success would let the caller free memory that is still registered.
            if loan.loan.would_defer_drop() {
                let cure =
                    "this callback must not wait for a GPU; destroy the loan on another thread";
                return Err(fail(EDEADLK, cure));
            }
            owner = loan.owner.clone();
            Ok(())
        };
        // SAFETY: the caller gives up the handle.
        unsafe { destroy(loan, "loan", check) }?;
        match owner.strong_count() {
            0 => Ok(()),
            _ => Err(fail(
                ENOTEMPTY,
                "a domain failed to deregister the loan; never free its memory",
            )),
        }
    })
}

/// Makes a view of `length` bytes, from `offset` into the loan. Lock-free, unless more are out than
/// ever before.
/// -ERANGE: they are not all in the loan.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loan_view(
    loan: Option<&pinlane_loan>,
    offset: usize,
    length: usize,
    buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    guard(|| {
        let (loan, out) = (required(loan, "loan")?, required(buffer, "buffer")?);
        let view = loan.loan.view(offset..offset.saturating_add(length));
        out.write(loan.carriers.lend_view(view.map_err(|error| fail(ERANGE, error))?, offset)?);
        Ok(())
    })
}

/// Returns a view, with the checks and guarantees of pinlane_pool_put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loan_put(
    loan: Option<&pinlane_loan>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe { required(loan, "loan")?.carriers.put(buffer) })
}

/// Returns a view in a stream's order: see pinlane_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loan_put_after(
    loan: Option<&pinlane_loan>,
    buffer: *mut pinlane_buffer,
    stream: Option<&pinlane_stream>,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe {
        required(loan, "loan")?.carriers.put_after(buffer, required(stream, "stream")?)
    })
}
