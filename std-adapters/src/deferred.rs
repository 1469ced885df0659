//! Drops that must happen later, for the layers that know nothing of each other.
//!
//! Freeing device memory, unpinning host memory or closing a context may wait for every kernel on
//! the device. A kernel may in turn be waiting for a message, so a progress thread leaves such drops
//! here. Any other thread runs them when it next does something that blocks anyway.

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::LocalKey;
use std::{fmt, thread};

use once_cell::race::OnceBox;
use pinlane_core::queue::{Node, Queue};

use crate::fork::Origin;

type Deferred = Box<Node<(Origin, Box<dyn Send>)>>;

static DEFERRED: Queue<Deferred> = Queue::new();
/// Set by the first release in stream order. It takes no lock, which a fork could leave held.
static POLL_STREAMS: OnceBox<fn() -> bool> = OnceBox::new();

thread_local! {
    static IS_PROGRESS_THREAD: Cell<bool> = const { Cell::new(false) };
    static HAS_PROMISED_NOT_TO_WAIT: Cell<bool> = const { Cell::new(false) };
    static IS_OFF_DEFAULT_STREAM: Cell<bool> = const { Cell::new(false) };
}

/// Marks the calling thread for the rest of its life.
pub(crate) fn become_progress_thread() {
    IS_PROGRESS_THREAD.set(true);
}

/// Whether an engine made the calling thread. One that drives an inline engine is the caller's own.
#[inline]
pub(crate) fn is_progress_thread() -> bool {
    IS_PROGRESS_THREAD.get()
}

/// Whether this thread leaves the drops that may wait for a device to [`run`].
#[inline]
pub(crate) fn must_not_wait() -> bool {
    is_progress_thread() || HAS_PROMISED_NOT_TO_WAIT.get()
}

/// Runs `work` for a call that has promised not to wait, and so defers as a progress thread does.
pub(crate) fn without_waiting<T>(work: impl FnOnce() -> T) -> T {
    with_flag(&HAS_PROMISED_NOT_TO_WAIT, work)
}

fn with_flag<T>(flag: &'static LocalKey<Cell<bool>>, work: impl FnOnce() -> T) -> T {
    struct Restore(&'static LocalKey<Cell<bool>>, bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }

    let _restore = Restore(flag, flag.replace(true));
    work()
}

/// Runs blocking copies that the library makes for an op. Those of device memory keep off the
/// default stream, where they would wait for the application's kernels.
pub(crate) fn off_default_stream<T>(copy: impl FnOnce() -> T) -> T {
    with_flag(&IS_OFF_DEFAULT_STREAM, copy)
}

/// Whether the caller is inside [`off_default_stream`].
pub(crate) fn is_off_default_stream() -> bool {
    IS_OFF_DEFAULT_STREAM.get()
}

/// Leaves `value` for [`run`] to drop. Lock-free; allocates.
#[cold]
pub(crate) fn push(value: impl Send + 'static) {
    let pushed = DEFERRED.push(Box::new(Node::new((Origin::current(), Box::new(value)))));
    debug_assert!(pushed.is_ok(), "the queue is never closed");
}

/// Drops what has been left, unless this thread [must not wait](must_not_wait). Blocking.
pub(crate) fn run() {
    if must_not_wait() || thread::panicking() {
        return;
    }
    // A thread that has the consumer is about to take all that there is.
    let Some(all) = DEFERRED.consumer().map(|mut consumer| consumer.drain()) else { return };
    for (origin, value) in all.map(|node| node.into_inner()) {
        if origin.is_inherited() { mem::forget(value) } else { drop_for_another(value) }
    }
}

/// Drops what another caller gave up, whose panic is no fault of the present one.
pub(crate) fn drop_for_another<T>(value: T) {
    if catch_unwind(AssertUnwindSafe(|| drop(value))).is_err() {
        tracing::error!("a deferred drop panicked");
    }
}

/// Gives [`poll_streams`] its work.
pub(crate) fn on_poll_streams(poll: fn() -> bool) {
    POLL_STREAMS.get_or_init(|| Box::new(poll));
}

/// Drops the buffers whose streams have passed their release, for an allocator that would otherwise
/// grow or refuse. Says whether some may have come back.
pub(crate) fn poll_streams() -> bool {
    POLL_STREAMS.get().is_some_and(|poll| poll())
}

/// A value that a thread which [must not wait](must_not_wait) leaves for [`run`] to drop.
pub(crate) struct OffProgressThread<T: Send + 'static> {
    value: ManuallyDrop<T>,
    may_block: fn(&T) -> bool,
}

impl<T: Send + 'static> OffProgressThread<T> {
    pub(crate) fn new(value: T) -> Self {
        Self::only_if(value, |_| mem::needs_drop::<T>())
    }

    /// As [`new`](Self::new), if `may_block` says so by then.
    pub(crate) fn only_if(value: T, may_block: fn(&T) -> bool) -> Self {
        Self { value: ManuallyDrop::new(value), may_block }
    }
}

impl<T: Send + 'static> Deref for OffProgressThread<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send + 'static> Drop for OffProgressThread<T> {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        if must_not_wait() && (self.may_block)(&value) {
            push(value);
        }
    }
}

impl<T: Send + fmt::Debug> fmt::Debug for OffProgressThread<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}
