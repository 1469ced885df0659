//! The owner of one buffer of a pool.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use super::poison::Mark;
use super::source::{CoreEntry, Descriptor};
use super::{EntryIndex, implicit};
use crate::buffer::{Buffer, Exposed, Exposure, Local, Region};
use crate::domain::{Domain, KeyError, RemoteKey};

/// One buffer of a [`Pool`](super::Pool), with its state `S`: one word, with no reference count.
///
/// Its bytes are initialised, and stay as their last owner left them. [`Buffer`] gives the address,
/// offset, descriptor and copies; a [`Local`] entry is also a `[u8]`, and an [`Exposed`] one has a key.
///
/// Dropping it returns it, which is lock-free and does not allocate, with two exceptions: a thread's
/// first use of an [implicit cache](super::PoolBuilder::implicit_cache) allocates it, and the last
/// entry of a pool that has been dropped tears that pool down.
///
/// ```
/// use pinlane::buffer::{Buffer, Pool};
///
/// let pool = Pool::builder(100).alignment(128).build()?;
/// let mut entry = pool.take()?;
/// entry[..5].copy_from_slice(b"hello");
/// assert_eq!(entry.len(), 100);
/// assert_eq!(entry.address().addr() % 128, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Registered bytes are only ever bytes, since a device may write any of them:
///
/// ```compile_fail,E0308
/// fn as_vector(entry: &pinlane::buffer::Entry) -> &Vec<u8> {
///     entry
/// }
/// ```
///
/// Bytes that peers can write, or that are on a device, give no slice:
///
/// ```compile_fail,E0608
/// # use pinlane::buffer::{Entry, Exposed};
/// fn first_byte(entry: &Entry<Exposed>) -> u8 {
///     entry[0]
/// }
/// ```
///
/// ```compile_fail,E0608
/// # use pinlane::buffer::{Device, Entry};
/// fn first_byte(entry: &Entry<Device>) -> u8 {
///     entry[0]
/// }
/// ```
///
/// Bytes that give slices have no key:
///
/// ```compile_fail,E0599
/// # use pinlane::{buffer::Entry, domain::Domain};
/// fn publish(entry: &Entry, domain: &dyn Domain) {
///     entry.remote_key(domain);
/// }
/// ```
///
/// And a slice ends with the return:
///
/// ```compile_fail,E0505
/// # use pinlane::buffer::{Cache, Entry};
/// fn use_after_return(cache: &mut Cache, entry: Entry) -> u8 {
///     let bytes = &entry[..];
///     cache.put(entry);
///     bytes[0]
/// }
/// ```
#[repr(transparent)]
pub struct Entry<E: Exposure = Local, S: Send + 'static = ()> {
    core: ManuallyDrop<CoreEntry<S>>,
    exposure: PhantomData<E>,
}

static_assertions::assert_eq_size!(Option<Entry>, usize);
static_assertions::assert_impl_all!(Entry: Send, Sync);
static_assertions::assert_not_impl_any!(Entry<Local, std::cell::Cell<u8>>: Sync);

impl<E: Exposure, S: Send + 'static> Entry<E, S> {
    /// Wraps an entry that was free until now. Its pool's exposure must be `E`.
    #[inline]
    pub(super) fn taken(core: CoreEntry<S>) -> Self {
        core.extent.mark(Mark::Allowed);
        Self { core: ManuallyDrop::new(core), exposure: PhantomData }
    }

    #[inline]
    fn into_core(self) -> CoreEntry<S> {
        // SAFETY: `self` is never dropped, so this is the field's last use.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).core) }
    }

    /// Unwraps an entry that is about to be free.
    #[inline]
    pub(super) fn returned(self) -> CoreEntry<S> {
        self.core.extent.mark(Mark::Forbidden);
        self.into_core()
    }

    /// The entry's number in its pool, which never changes. Wait-free.
    #[inline]
    pub fn index(&self) -> EntryIndex {
        CoreEntry::index(&self.core)
    }

    /// The state that the pool's hook made for this entry, as its last owner left it. Wait-free.
    #[inline]
    pub fn state(&self) -> &S {
        &self.core.state
    }

    /// As [`state`](Self::state), to change it. Wait-free.
    #[inline]
    pub fn state_mut(&mut self) -> &mut S {
        &mut self.core.state
    }

    /// Gives up the entry for its index, to put in a completion or a header. It stays out of the
    /// pool until [`Pool::reclaim`](super::Pool::reclaim) gets that index. Wait-free.
    #[inline]
    #[must_use = "the entry leaks unless `reclaim` gets this index"]
    pub fn detach(self) -> EntryIndex {
        CoreEntry::detach(self.into_core())
    }

    /// Gives up the entry for the address of its state, to pass through C. It stays out of the pool
    /// until [`Pool::from_raw`](super::Pool::from_raw) gets that pointer, whose holder may use the
    /// state meanwhile. Wait-free.
    #[inline]
    #[must_use = "the entry leaks unless `from_raw` gets this pointer"]
    pub fn into_raw(self) -> NonNull<S> {
        // SAFETY: a lent entry keeps its descriptor alive.
        unsafe { Descriptor::state_of(CoreEntry::lend(self.into_core())) }
    }

    /// Looks at the entry behind a pointer, and leaves the pointer its owner. Wait-free.
    ///
    /// # Safety
    ///
    /// `raw` came from [`into_raw`](Self::into_raw) on an entry of this type. Until the result has
    /// gone, `raw` is not made an entry or looked at again, and the result is not unwrapped,
    /// dropped in place or replaced.
    #[inline]
    pub unsafe fn borrow_raw(raw: NonNull<S>) -> ManuallyDrop<Self> {
        // SAFETY: the caller lends us what `raw` owns, and we never drop it.
        let core = ManuallyDrop::new(unsafe { CoreEntry::from_raw(Descriptor::around(raw)) });
        ManuallyDrop::new(Self { core, exposure: PhantomData })
    }
}

impl<S: Send + 'static> Entry<Exposed, S> {
    /// The key with which peers reach this entry through `domain`. Wait-free; does not allocate.
    ///
    /// The initiator keeps to its bounds, but the device would let it reach the whole chunk.
    ///
    /// # Errors
    ///
    /// The pool is not registered with `domain`, or that domain has no keys.
    pub fn remote_key(&self, domain: &dyn Domain) -> Result<RemoteKey, KeyError> {
        self.region().remote_key(domain, self.range())
    }
}

// SAFETY: extents do not overlap or change, and this is the one owner of its own. An entry that is
// out keeps its pool and so its chunk, for good if it is forgotten. Slices borrow the entry.
unsafe impl<E: Exposure, S: Send + 'static> Buffer for Entry<E, S> {
    #[inline]
    fn region(&self) -> &Region {
        self.core.extent.region()
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        let offset = self.core.extent.offset();
        offset..offset + self.core.extent.len
    }

    #[inline]
    fn len(&self) -> usize {
        self.core.extent.len
    }

    #[inline]
    fn address(&self) -> *mut u8 {
        self.core.extent.address
    }
}

impl<S: Send + 'static> Deref for Entry<Local, S> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: a `Local` chunk is initialised, private host memory that no peer can reach, and
        // the extent is ours. An op would have to own us to give it to a device.
        unsafe { std::slice::from_raw_parts(self.core.extent.address, self.core.extent.len) }
    }
}

impl<S: Send + 'static> DerefMut for Entry<Local, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and we are borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.core.extent.address, self.core.extent.len) }
    }
}

impl<E: Exposure, S: Send + 'static> Drop for Entry<E, S> {
    #[inline]
    fn drop(&mut self) {
        self.core.extent.mark(Mark::Forbidden);
        // SAFETY: this is the field's last use.
        implicit::give_back(unsafe { ManuallyDrop::take(&mut self.core) });
    }
}

impl<E: Exposure, S: Send + 'static> fmt::Debug for Entry<E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("pool", &CoreEntry::source(&self.core).name)
            .field("index", &self.index().get())
            .field("address", &self.address())
            .field("len", &self.core.extent.len)
            .finish()
    }
}
