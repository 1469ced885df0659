//! A pool's settings.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use libc::EINVAL;
use pinlane::buffer::{EntryView, LendError, Loan, Pool, PoolBuilder};
use pinlane::domain::Access;
use pinlane::memory::{Backing, Memory, MemoryKind, Span, page_size};
use pinlane_core::pool::OwnerWord;

use crate::arguments::{UserData, Versioned, check_flags, given, required, string, too_new};
use crate::buffer::{Entries, Record, pinlane_buffer};
use crate::errno::CallbackError;
use crate::error::{Result, fail};
use crate::memory::{Supply, pinlane_memory_options, supplied};
use crate::owner::Tag;

/// Pool flag: an `initial` above the cap is cut to the cap, instead of being refused.
pub const PINLANE_POOL_FLAG_CLAMP_INITIAL: u32 = 1;
/// Pool flag: each chunk gets as many more entries as fit in its last page, up to the cap.
pub const PINLANE_POOL_FLAG_FILL_PAGES: u32 = 2;

const HUGE_PAGE_SIZE: usize = 2 << 20;

/// For pinlane_pool_create.
#[repr(C)]
pub struct pinlane_pool_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Required: the bytes in each buffer.
    pub entry_size: usize,
    /// Where the memory comes from, and what it is registered with.
    pub memory: *const pinlane_memory_options,
    /// The name in errors.
    pub name: *const c_char,
    /// A power of two. Default 64.
    pub alignment: usize,
    /// The entries to make at once, as one chunk.
    pub initial: usize,
    /// The entries that a take adds to an empty pool. Default 2 MiB of them, from 1 to 1024.
    pub growth_step: usize,
    /// The exact cap. Default 2^28 - 2, which is also the limit.
    pub max_entries: usize,
    /// The entries that move between a cache and the pool at once, up to 256. A cache parks twice
    /// as many at most. Default 256 KiB of them, but at most a sixteenth of the cap; all caches
    /// together then park at most half of the cap.
    pub magazine_size: usize,
    /// Called once for each new entry, after it is registered, on the thread that grows the pool.
    /// It may set `user`, but this `buffer` pointer lasts only for the call, and is not for passing
    /// to pinlane. It returns 0, or a negative errno to undo that growth.
    pub init:
        Option<unsafe extern "C" fn(context: *mut c_void, buffer: *mut pinlane_buffer) -> c_int>,
    /// Called in the same way, before deregistering, for each entry that `init` did not refuse.
    pub fini: Option<unsafe extern "C" fn(context: *mut c_void, buffer: *mut pinlane_buffer)>,
    /// Passed to each callback.
    pub context: *mut c_void,
    /// Must be 0. It is for a later release, so any other value gives -E2BIG.
    pub reserved: u32,
    /// PINLANE_POOL_FLAG_ bits.
    pub flags: u32,
    /// Your own memory, to be the only chunk. It is the host's, or that of `memory->device`. The pool
    /// starts with as many entries as fit, up to the cap, and never grows.
    pub address: *mut c_void,
    /// The bytes at `address`.
    pub length: usize,
    /// Called once you may free that memory, unless creating the pool fails. That is in the pool's
    /// destroy, or in that of a domain which keeps it for peers, or never if deregistering fails. A
    /// destroy on a progress thread leaves it for another, if the memory is a GPU's or is pinned.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

// SAFETY: its fields are words and a pair of `u32`, and each may be zero.
unsafe impl Versioned for pinlane_pool_options {}

/// Tells the caller that its memory is free again. The call is set once the pool has been made.
#[derive(Default)]
struct Release(OnceLock<(unsafe extern "C" fn(*mut c_void), UserData)>);

impl Drop for Release {
    fn drop(&mut self) {
        if let Some((release, context)) = self.0.get() {
            // SAFETY: the caller gave us this function for this context.
            unsafe { release(context.get()) };
        }
    }
}

struct HostBacking {
    _release: Arc<Release>,
}

impl Backing for HostBacking {}

impl pinlane_pool_options {
    /// The caller's own memory, if it gave any.
    ///
    /// # Safety
    ///
    /// The caller leaves that to the pool until `release` is dropped.
    unsafe fn own_memory(&self, supply: &Supply, release: &Arc<Release>) -> Result<Option<Memory>> {
        if self.address.is_null() && self.length == 0 && self.release.is_none() {
            return Ok(None);
        }
        let start = required(NonNull::new(self.address.cast::<u8>()), "options->address")?;
        if supply.has_huge_pages {
            return Err(fail(EINVAL, "memory at `address` cannot be asked for huge pages"));
        }
        // SAFETY: the caller's promise. A loan to no domain touches nothing, and checks the range.
        Ok(Some(unsafe {
            if let Some(gpu) = &supply.device {
                gpu.adopt(start, self.length, release)?
            } else {
                let span = Span::host(start.as_ptr(), self.length);
                Loan::new(span, &[], Access::LOCAL, ()).map_err(LendError::from)?;
                let backing = HostBacking { _release: Arc::clone(release) };
                Memory::from_raw(start, self.length, MemoryKind::Host, backing)
            }
        }))
    }

    /// # Safety
    ///
    /// Its pointers are null or valid, and its callbacks take its context.
    pub(crate) unsafe fn build(self, tag: Tag) -> Result<Entries> {
        let Self { entry_size, init, fini, flags, mut initial, .. } = self;
        check_flags(
            flags,
            PINLANE_POOL_FLAG_CLAMP_INITIAL | PINLANE_POOL_FLAG_FILL_PAGES,
            "flags",
        )?;
        if self.reserved != 0 {
            return Err(too_new("options"));
        }
        // SAFETY: the caller vouches for both.
        let (supply, name) = unsafe { (Supply::read(self.memory)?, string(self.name)) };
        let (context, last_domain) = (UserData::new(self.context), supply.last_domain());
        let release = Arc::default();
        // SAFETY: the caller vouches for its memory.
        let memory = unsafe { self.own_memory(&supply, &release) }?;
        if flags & PINLANE_POOL_FLAG_CLAMP_INITIAL != 0 {
            initial = given(self.max_entries).map_or(initial, |cap| initial.min(cap));
        }
        let page = if supply.has_huge_pages { HUGE_PAGE_SIZE } else { page_size() };
        let page = (flags & PINLANE_POOL_FLAG_FILL_PAGES != 0).then_some(page);

        let mut builder = supplied!(Pool::builder(entry_size), supply).initial(initial);
        builder = name.into_iter().fold(builder, PoolBuilder::name);
        builder = memory.into_iter().fold(builder, PoolBuilder::memory);
        builder = page.into_iter().fold(builder, PoolBuilder::fill_pages);
        builder = given(self.alignment).into_iter().fold(builder, PoolBuilder::alignment);
        builder = given(self.growth_step).into_iter().fold(builder, PoolBuilder::growth_step);
        builder = given(self.max_entries).into_iter().fold(builder, PoolBuilder::max_entries);
        builder = given(self.magazine_size).into_iter().fold(builder, PoolBuilder::magazine_size);

        let make = move |entry: EntryView<'_>| {
            let last = last_domain.as_deref();
            let mut shown =
                pinlane_buffer::within(entry.region(), entry.offset(), entry_size, last);
            // SAFETY: the caller gave us this function for this context.
            match init.map_or(0, |init| unsafe { init(context.get(), &mut shown) }) {
                0 => Ok(Record::new(pinlane_buffer { owner: OwnerWord::new(tag.0), ..shown })),
                code => Err(CallbackError { callback: "init", code }),
            }
        };
        let unmake = move |_: EntryView<'_>, mut record: Record| {
            if let Some(fini) = fini {
                // SAFETY: the caller gave us this function for this context.
                unsafe { fini(context.get(), &mut record.shown) };
            }
        };
        let entries = builder.index_addresses().state_with_fini(make, unmake).build()?;
        self.release.inspect(|&call| _ = release.0.set((call, context)));
        Ok(entries)
    }
}
