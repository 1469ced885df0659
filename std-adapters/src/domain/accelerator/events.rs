//! One device's pool of events. Making one takes the driver's lock, and taking one takes none.

use std::mem::{self, MaybeUninit};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, thread};

use pinlane_core::pool::{self, Config, Entry, Index, Pool, TakeError};
use pinlane_core::queue::{Handle, Link};

use super::driver::Driver;
use super::status::name_of;
use super::stream_calls::{RawEvent, RawStream};
use super::streams::{OwnedEvent, StreamApi};
use crate::deferred::OffProgressThread;
use crate::domain::DomainError;
use crate::memory::DeviceId;

/// How many events are made at a time.
const GROWTH_STEP: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct EventPool(Pool<Events>);

struct Events(Arc<Driver>);

#[repr(C)]
struct Slot {
    /// First, so that its address is the slot's.
    link: Link,
    event: OffProgressThread<OwnedEvent>,
    /// The stream on which the event was last recorded.
    stream: Option<RawStream>,
    parcel: Option<Parcel>,
}

impl pool::Source for Events {
    type Item = Slot;
    type Chunk = ();
    type Error = DomainError;

    fn chunk(&self, _entries: usize) -> Result<(), DomainError> {
        Ok(())
    }

    fn item(&self, (): &mut (), _position: usize, _: Index) -> Result<Slot, DomainError> {
        let event = OffProgressThread::new(OwnedEvent::new(&self.0)?);
        Ok(Slot { link: Link::new(), event, stream: None, parcel: None })
    }

    fn wait(&self, _attempt: u32) -> Result<(), DomainError> {
        thread::yield_now();
        Ok(())
    }
}

impl EventPool {
    pub(super) fn new(driver: &Arc<Driver>) -> Self {
        let pool = Pool::new(Events(Arc::clone(driver)), Config::new(GROWTH_STEP, None));
        Self(pool.expect("the settings are constants"))
    }

    /// Lock-free; does not allocate.
    pub(crate) fn try_take(&self) -> Option<Event> {
        self.0.try_take().map(Event)
    }

    /// Blocks to make more if none is free.
    pub(crate) fn take(&self) -> Result<Event, DomainError> {
        self.0.take().map(Event).map_err(|error| match error {
            TakeError::Source(error) => error,
            _ => DomainError::Unavailable {
                domain: name_of(self.0.source().0.device.vendor).into(),
                reason: "there is no memory for more events".into(),
            },
        })
    }
}

/// An event that is out of its pool, and can keep a value until it has fired. Its handle stays live
/// for as long as the pool does.
pub(crate) struct Event(Entry<Events>);

impl Event {
    pub(crate) fn raw(&self) -> RawEvent {
        self.0.event.raw
    }

    /// Makes its device current.
    pub(crate) fn api(&self) -> Result<StreamApi<'_>, DomainError> {
        StreamApi::enter(&Entry::source(&self.0).0)
    }

    pub(crate) fn is_inherited(&self) -> bool {
        Entry::source(&self.0).0.origin.is_inherited()
    }

    /// Keeps `parcel` until this is dropped, for the sake of `stream`.
    pub(crate) fn keep(&mut self, stream: RawStream, parcel: Parcel) {
        (self.0.stream, self.0.parcel) = (Some(stream), Some(parcel));
    }

    /// Whose sake it keeps its parcel for. Events that agree on this fire in order.
    pub(crate) fn stream(&self) -> (DeviceId, Option<RawStream>) {
        (Entry::source(&self.0).0.device, self.0.stream)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        drop(self.0.parcel.take());
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw().fmt(f)
    }
}

// SAFETY: a raw entry keeps its slot alive and in place, has one owner, and begins with the link.
unsafe impl Handle for Event {
    fn into_link(self) -> NonNull<Link> {
        let this = mem::ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so this is the field's last use.
        Entry::into_raw(unsafe { std::ptr::read(&this.0) }).cast()
    }

    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: the caller passes, once, the pointer that `into_link` made.
        Self(unsafe { Entry::from_raw(link.cast()) })
    }
}

/// Enough for any of the library's buffers.
type Room = MaybeUninit<[usize; 8]>;

/// A value of any type, which can only be dropped. One that fits needs no allocation.
pub(crate) struct Parcel {
    room: Room,
    drop: unsafe fn(*mut Room),
}

impl Parcel {
    pub(crate) fn new<T: Send + 'static>(value: T) -> Self {
        if size_of::<T>() <= size_of::<Room>() && align_of::<T>() <= align_of::<Room>() {
            // SAFETY: it fits.
            unsafe { Self::in_place(value) }
        } else {
            // SAFETY: a box is one word.
            unsafe { Self::in_place(Box::new(value)) }
        }
    }

    /// # Safety
    ///
    /// The room is large and aligned enough for a `T`.
    unsafe fn in_place<T: Send + 'static>(value: T) -> Self {
        let mut room = Room::uninit();
        // SAFETY: the caller's promise.
        unsafe { room.as_mut_ptr().cast::<T>().write(value) };
        // SAFETY: only our `Drop` calls it, once, with the room that holds the `T`.
        Self { room, drop: |room| unsafe { room.cast::<T>().drop_in_place() } }
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        // SAFETY: `in_place` made the function for what it wrote to the room.
        unsafe { (self.drop)(&raw mut self.room) }
    }
}
