//! What lets a freelist's slot, or a pool's entry, go straight into a queue.

use core::fmt;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use super::Link;
use crate::sync::UnsafeCell;

/// A value with a queue's link beside it, to be kept in a freelist or a pool.
///
/// A [`Slot`](crate::freelist::Slot) of one is a [`Handle`](super::Handle), and so is a pool's
/// `Entry`. It goes into a queue as it is, and back to its list when it is dropped, wherever that
/// happens. It costs three words for each value.
///
/// ```
/// use pinlane_core::freelist::{Freelist, Node, Slot};
/// use pinlane_core::queue::{Linked, Queue};
///
/// type Packet = Linked<[u8; 64]>;
/// static PACKETS: Freelist<Packet, 8> = Freelist::new([const { Node::new(Linked::new([0; 64])) }; 8]);
/// static INBOX: Queue<Slot<'static, Packet, 8>> = Queue::new();
///
/// let mut packet = PACKETS.pop().expect("one is free");
/// packet[0] = 42;
/// INBOX.push(packet).expect("the queue is open");
///
/// for packet in INBOX.consumer().expect("there is no other consumer").drain() {
///     assert_eq!(packet[0], 42);
/// }
/// assert_eq!(PACKETS.available(), 8);
/// ```
#[repr(C)]
pub struct Linked<T> {
    /// First, so that a pointer to the whole is a pointer to the link.
    link: Link,
    /// While a slot is queued, its freelist. Null at first, so that a list of zeros is all zeros.
    list: ListPointer,
    value: T,
}

struct ListPointer(UnsafeCell<*const ()>);

// SAFETY: only the owner of the slot writes or follows it, and a slot may change threads only if its
// list may be shared.
unsafe impl Send for ListPointer {}
// SAFETY: as for `Send`; a shared reference to a `Linked` gives no access to it.
unsafe impl Sync for ListPointer {}

impl<T> Linked<T> {
    const_unless_loom! {
        /// Wraps `value`.
        #[inline]
        pub const fn new(value: T) -> Self {
            Self { link: Link::new(), list: ListPointer(UnsafeCell::new(ptr::null())), value }
        }
    }

    /// Unwraps the value.
    #[inline]
    pub fn into_inner(self) -> T {
        self.value
    }

    /// Notes the freelist that `this` belongs to, and gives its link.
    ///
    /// # Safety
    ///
    /// The caller owns the value at `this`.
    #[inline]
    pub(crate) unsafe fn link_from(this: NonNull<Self>, list: *const ()) -> NonNull<Link> {
        // SAFETY: the caller owns the value, so nobody else uses this field.
        unsafe { (*this.as_ptr()).list.0.with_mut(|noted| *noted = list) };
        this.cast()
    }

    /// The freelist that [`link_from`](Self::link_from) noted.
    ///
    /// # Safety
    ///
    /// `link` came from `link_from`, and the caller owns its value.
    #[inline]
    pub(crate) unsafe fn list_of(link: NonNull<Link>) -> *const () {
        // SAFETY: the link is the first field of a value that the caller owns.
        unsafe { (*link.cast::<Self>().as_ptr()).list.0.with(|noted| *noted) }
    }
}

impl<T> Deref for Linked<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Linked<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Default> Default for Linked<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: fmt::Debug> fmt::Debug for Linked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}
