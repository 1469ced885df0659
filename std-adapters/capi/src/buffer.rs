//! The one kind of buffer that C sees.
//!
//! Every `pinlane_buffer` is the state of a pool's entry: its own, or one that [carries] it.
//!
//! [carries]: crate::carriers

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use libc::{EBUSY, ENOKEY};
use pinlane::buffer::{Block, Buffer, Entry as PoolEntry, Exposed, Pool, Region, SlotRun, View};
use pinlane::domain::{Domain, Registration};
use pinlane_core::pool::OwnerWord;

use crate::arguments::required;
use crate::domain::pinlane_domain;
use crate::error::{Result, fail, guard};

/// Registered bytes, which are as their last owner left them, from an allocator: a pool, slots,
/// staging, a loan or a registration cache.
/// The library owns this struct: pass its pointer, never a copy, and write only `user`.
#[repr(C)]
pub struct pinlane_buffer {
    /// The first byte.
    pub address: *mut c_void,
    /// The number of bytes.
    pub length: usize,
    /// What the allocator's last domain wants beside the address, such as fi_mr_desc's result.
    pub descriptor: *mut c_void,
    /// How far into its registered region the buffer starts. A registration cache gives 0.
    pub offset: usize,
    /// Yours. In a pool it stays with the entry between takes; elsewhere it starts null.
    pub user: *mut c_void,
    /// Private.
    pub owner: OwnerWord,
}

impl pinlane_buffer {
    pub(crate) fn new(
        address: *mut u8,
        length: usize,
        descriptor: Option<*mut c_void>,
        offset: usize,
    ) -> Self {
        let (address, descriptor) = (address.cast(), descriptor.unwrap_or(ptr::null_mut()));
        Self {
            address,
            length,
            descriptor,
            offset,
            user: ptr::null_mut(),
            owner: OwnerWord::new(0),
        }
    }

    /// A part of `region`, with the descriptor of the `last` domain.
    pub(crate) fn within(
        region: &Region,
        offset: usize,
        length: usize,
        last: Option<&dyn Domain>,
    ) -> Self {
        let descriptor = last.and_then(|it| region.registration(it)).map(Registration::descriptor);
        Self::new(region.address().wrapping_add(offset), length, descriptor, offset)
    }
}

/// What an entry of a private pool carries to C in place of bytes of its own.
pub(crate) enum Rider {
    Block(Block<Exposed>),
    Run(SlotRun<Exposed>),
    View(View),
}

/// An entry's state. `shown` comes first, so that one pointer is to both.
#[repr(C)]
pub(crate) struct Record {
    pub(crate) shown: pinlane_buffer,
    pub(crate) rider: Option<Rider>,
}

// SAFETY: the pointers are only shown to C, and a rider is `Send`.
unsafe impl Send for Record {}

impl Record {
    pub(crate) fn new(shown: pinlane_buffer) -> Self {
        Self { shown, rider: None }
    }
}

pub(crate) type Entries = Pool<Exposed, Record>;
pub(crate) type Entry = PoolEntry<Exposed, Record>;

#[inline(always)]
pub(crate) fn lend(entry: Entry) -> NonNull<pinlane_buffer> {
    entry.into_raw().cast()
}

#[inline(always)]
pub(crate) fn record(buffer: *const pinlane_buffer) -> Result<NonNull<Record>> {
    required(NonNull::new(buffer.cast_mut().cast()), "buffer")
}

/// Refuses unless all entries but `excused` are free. It is exact when no other thread uses the pool.
pub(crate) fn check_back(entries: &Entries, excused: usize) -> Result {
    let missing = || {
        let stats = entries.stats();
        stats.capacity.saturating_sub(stats.available + excused)
    };
    if missing() > 0 {
        pinlane::gpu::reclaim();
    }
    match missing() {
        0 => Ok(()),
        out => Err(fail(EBUSY, format_args!("{:?} still has {out} buffers out", entries.name()))),
    }
}

/// The bytes behind a buffer.
pub(crate) enum Bytes<'a> {
    Owned(&'a dyn Buffer),
    Lent(&'a View),
}

/// Shows `look` the bytes behind a buffer.
///
/// # Safety
///
/// `buffer` is null, or is out and stays so during the call.
pub(crate) unsafe fn inspect<T>(
    buffer: *const pinlane_buffer,
    look: impl FnOnce(Bytes<'_>) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller keeps the entry out, and we only read it.
    let entry = unsafe { Entry::borrow_raw(record(buffer)?) };
    look(match &entry.state().rider {
        None => Bytes::Owned(&*entry),
        Some(Rider::Block(block)) => Bytes::Owned(block),
        Some(Rider::Run(run)) => Bytes::Owned(run),
        Some(Rider::View(view)) => Bytes::Lent(view),
    })
}

/// The descriptor for any one of a buffer's domains. Wait-free.
/// -ENOKEY: the buffer is not registered with that domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_buffer_descriptor(
    buffer: *const pinlane_buffer,
    domain: Option<&pinlane_domain>,
    descriptor: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    guard(|| {
        let (domain, out) =
            (required(domain, "domain")?.get(), required(descriptor, "descriptor")?);
        let find = |bytes: Bytes<'_>| match bytes {
            Bytes::Owned(bytes) => Ok(bytes.descriptor(domain)),
            Bytes::Lent(view) => Ok(view.descriptor(domain)),
        };
        // SAFETY: the caller holds the buffer.
        let found = unsafe { inspect(buffer, find) }?;
        let name = &domain.info().name;
        out.write(found.ok_or_else(|| fail(ENOKEY, format_args!("{name} lacks this buffer")))?);
        Ok(())
    })
}
