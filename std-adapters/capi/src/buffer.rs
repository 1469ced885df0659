//! The one kind of buffer that C sees.
//!
//! Every `pinlane_buffer` is the state of a pool entry that is out. A staging block or a slot run
//! rides in an entry of a private pool, so the pool's checks on a returned pointer serve all three.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use libc::{EBUSY, ENOKEY};
use pinlane::buffer::{Block, Buffer, Entry as PoolEntry, Exposed, Pool, Region, SlotRun};
use pinlane::domain::{Domain, Registration};

use crate::arguments::{Maker, required};
use crate::domain::pinlane_domain;
use crate::error::{Result, fail, guard};

/// Registered bytes from a pool, slots or staging allocator, which are as their last owner left
/// them. The library owns this struct: pass its pointer, never a copy, and write only `user`.
#[repr(C)]
pub struct pinlane_buffer {
    /// The first byte.
    pub address: *mut c_void,
    /// The number of bytes.
    pub length: usize,
    /// What the allocator's last domain wants beside the address, such as fi_mr_desc's result.
    pub descriptor: *mut c_void,
    /// How far into its registered region the buffer starts.
    pub offset: usize,
    /// Yours. In a pool it stays with the entry between takes; elsewhere it starts null.
    pub user: *mut c_void,
}

impl pinlane_buffer {
    pub(crate) fn new(
        region: &Region,
        offset: usize,
        length: usize,
        last: Option<&dyn Domain>,
    ) -> Self {
        let registration = last.and_then(|domain| region.registration(domain));
        Self {
            address: region.address().wrapping_add(offset).cast(),
            length,
            descriptor: registration.map_or(ptr::null_mut(), Registration::descriptor),
            offset,
            user: ptr::null_mut(),
        }
    }
}

/// An entry's state. `shown` comes first, so that one pointer is to both.
#[repr(C)]
pub(crate) struct Record {
    pub(crate) shown: pinlane_buffer,
    rider: Option<Rider>,
}

// SAFETY: the pointers are only shown to C, and a rider is `Send`.
unsafe impl Send for Record {}

impl Record {
    pub(crate) fn new(shown: pinlane_buffer) -> Self {
        Self { shown, rider: None }
    }
}

pub(crate) enum Rider {
    Block(Block<Exposed>),
    Run(SlotRun<Exposed>),
}

impl Rider {
    fn buffer(&self) -> &dyn Buffer {
        match self {
            Self::Block(block) => block,
            Self::Run(run) => run,
        }
    }
}

pub(crate) type Entries = Pool<Exposed, Record>;
pub(crate) type Entry = PoolEntry<Exposed, Record>;

#[inline(always)]
pub(crate) fn lend(entry: Entry) -> *mut pinlane_buffer {
    entry.into_raw().as_ptr().cast()
}

#[inline(always)]
pub(crate) fn record(buffer: *const pinlane_buffer) -> Result<NonNull<Record>> {
    required(NonNull::new(buffer.cast_mut().cast()), "buffer")
}

/// Takes back what [`lend`] gave, once, and only if it is one of `entries`.
///
/// # Safety
///
/// `buffer` is null, or came from `lend` on a pool that is alive.
#[inline]
pub(crate) unsafe fn reclaim(entries: &Entries, buffer: *mut pinlane_buffer) -> Result<Entry> {
    // SAFETY: the caller vouches for it.
    Ok(unsafe { entries.from_raw(record(buffer)?) }?)
}

/// Refuses while any entry is out. It is exact when no other thread is using the pool.
pub(crate) fn check_all_back(entries: &Entries) -> Result {
    let stats = entries.stats();
    match stats.capacity.saturating_sub(stats.available) {
        0 => Ok(()),
        out => Err(fail(EBUSY, format_args!("{:?} still has {out} buffers out", entries.name()))),
    }
}

/// Shows `look` the bytes behind a buffer.
///
/// # Safety
///
/// `buffer` is null, or is out and stays so during the call.
pub(crate) unsafe fn inspect<T>(
    buffer: *const pinlane_buffer,
    look: impl FnOnce(&dyn Buffer) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller keeps the entry out, and we only read it.
    let entry = unsafe { Entry::borrow_raw(record(buffer)?) };
    look(entry.state().rider.as_ref().map_or(&*entry, Rider::buffer))
}

/// Lends blocks or runs to C, each in an entry whose own byte is never touched.
pub(crate) struct Carriers {
    entries: Entries,
    last_domain: Option<Arc<dyn Domain>>,
    maker: Maker,
}

impl Carriers {
    pub(crate) fn new(name: &str, last_domain: Option<Arc<dyn Domain>>) -> Result<Self> {
        let builder = Pool::builder(1).alignment(1).growth_step(256).name(name).exposed();
        let entries = builder
            .state(|entry| {
                Ok::<_, String>(Record::new(pinlane_buffer::new(entry.region(), 0, 0, None)))
            })
            .build()?;
        Ok(Self { entries, last_domain, maker: Maker::current() })
    }

    #[inline]
    pub(crate) fn lend(&self, rider: Rider) -> Result<*mut pinlane_buffer> {
        let (mut entry, bytes) = (self.entries.take()?, rider.buffer());
        let last = self.last_domain.as_deref();
        let shown = pinlane_buffer::new(bytes.region(), bytes.offset(), bytes.len(), last);
        *entry.state_mut() = Record { shown, rider: Some(rider) };
        Ok(lend(entry))
    }

    /// # Safety
    ///
    /// As for [`reclaim`].
    #[inline]
    pub(crate) unsafe fn put(&self, buffer: *mut pinlane_buffer) -> Result {
        // SAFETY: the same contract.
        unsafe { reclaim(&self.entries, buffer) }?.state_mut().rider = None;
        Ok(())
    }

    pub(crate) fn check_all_back(&self) -> Result {
        if self.maker.is_ancestor() { Ok(()) } else { check_all_back(&self.entries) }
    }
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
        // SAFETY: the caller holds the buffer.
        let found = unsafe { inspect(buffer, |bytes| Ok(bytes.descriptor(domain))) }?;
        let name = &domain.info().name;
        out.write(found.ok_or_else(|| fail(ENOKEY, format_args!("{name} lacks this buffer")))?);
        Ok(())
    })
}
