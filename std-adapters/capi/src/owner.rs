//! Checks the buffers that come back to a pool, by one word that the header's inline code shares.
//!
//! To the Rust pool, a buffer that C holds and one at the front of a cache look the same. So the
//! buffer's `owner` says which it is.

use std::mem::{self, MaybeUninit};
use std::ptr::NonNull;
use std::sync::Arc;

use pinlane_core::pool::OwnerWord;

use crate::arguments::required;
use crate::buffer::{Entry, lend, pinlane_buffer};
use crate::error::Result;

/// A buffer of some allocator that is alive, which only an `unsafe` call can make.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pointer(NonNull<pinlane_buffer>);

impl Pointer {
    /// # Safety
    ///
    /// `buffer` is null, or an allocator gave it and lives for as long as the result is used.
    #[inline(always)]
    pub(crate) unsafe fn new(buffer: *mut pinlane_buffer) -> Result<Self> {
        required(NonNull::new(buffer), "buffer").map(Self)
    }

    #[inline(always)]
    pub(crate) fn get(self) -> *mut pinlane_buffer {
        self.0.as_ptr()
    }

    #[inline(always)]
    fn owner(&self) -> &OwnerWord {
        // SAFETY: `new`'s caller keeps it alive, and this leaves out the fields that others write.
        unsafe { &(*self.get()).owner }
    }

    /// Gives up an entry, which is not out until [`Tag::mark_out`] says so.
    #[inline(always)]
    pub(crate) fn of(entry: Entry) -> Self {
        Self(lend(entry))
    }

    /// # Safety
    ///
    /// It came from [`of`](Self::of), and the caller alone has it: it was never marked out, or the
    /// caller has marked it back.
    #[inline(always)]
    pub(crate) unsafe fn into_entry(self) -> Entry {
        // SAFETY: the caller's promise, and only carriers' pools use `from_raw`.
        unsafe { Entry::from_raw_unchecked(self.0.cast()) }
    }
}

/// An even number other than 0, which no other living pool has.
///
/// cbindgen:no-export
#[derive(Clone, Copy)]
pub(crate) struct Tag(pub(crate) usize);

/// Whether another thread may be returning the same buffer, which it takes a CAS to notice.
#[derive(Clone, Copy)]
pub(crate) enum Race {
    Checked,
    Unchecked,
}

impl Tag {
    /// The address of an allocation that the pool keeps.
    pub(crate) fn of(kept: &Arc<()>) -> Self {
        Self(Arc::as_ptr(kept).addr())
    }

    #[inline(always)]
    pub(crate) fn is_out(self, buffer: Pointer) -> bool {
        buffer.owner().is_out(self.0)
    }

    #[inline(always)]
    pub(crate) fn mark_out(self, buffer: Pointer) -> *mut pinlane_buffer {
        buffer.owner().mark_out(self.0);
        buffer.get()
    }

    /// As [`mark_back`](Self::mark_back) with no race, for code that must call nothing.
    #[inline(always)]
    pub(crate) fn try_mark_back(self, buffer: Pointer) -> bool {
        buffer.owner().mark_back(self.0).is_ok()
    }

    /// Fills `out` from `take`. If that fails, what it gave goes back to the pool.
    #[inline]
    pub(crate) fn fill(
        self,
        out: &mut [MaybeUninit<*mut pinlane_buffer>],
        mut take: impl FnMut() -> Result<Pointer>,
    ) -> Result {
        for position in 0..out.len() {
            match take() {
                Ok(buffer) => _ = out[position].write(self.mark_out(buffer)),
                Err(failure) => {
                    // SAFETY: this loop wrote those places, and C has seen none of them.
                    out[..position].iter_mut().for_each(|place| unsafe {
                        let taken = mem::take(place.assume_init_mut());
                        let taken = Pointer(NonNull::new_unchecked(taken));
                        let _ = self.try_mark_back(taken);
                        drop(taken.into_entry());
                    });
                    return Err(failure);
                }
            }
        }
        Ok(())
    }

    /// Makes a buffer that is out the caller's alone. Any other is left as it is.
    #[inline(always)]
    pub(crate) fn mark_back(self, buffer: Pointer, race: Race) -> Result {
        Ok(match race {
            Race::Checked => buffer.owner().contend_to_mark_back(self.0),
            Race::Unchecked => buffer.owner().mark_back(self.0),
        }?)
    }

    /// Marks all of `buffers` back, or none, and gives their entries.
    ///
    /// # Safety
    ///
    /// Each is as [`Pointer::new`] asks.
    #[inline]
    pub(crate) unsafe fn mark_all_back(
        self,
        buffers: &[*mut pinlane_buffer],
        race: Race,
    ) -> Result<impl Iterator<Item = Entry>> {
        // SAFETY: the caller's promise.
        let checked = |&buffer: &_| unsafe { Pointer::new(buffer) };
        for (position, buffer) in buffers.iter().enumerate() {
            if let Err(failure) = checked(buffer).and_then(|buffer| self.mark_back(buffer, race)) {
                buffers[..position].iter().flat_map(checked).for_each(|b| _ = self.mark_out(b));
                return Err(failure);
            }
        }
        // SAFETY: we have marked each back, so none is null or is listed twice.
        Ok(buffers
            .iter()
            .map(|&each| unsafe { Pointer(NonNull::new_unchecked(each)).into_entry() }))
    }
}
