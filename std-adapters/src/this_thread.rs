//! What the layers share about the calling thread, without knowing of each other.

use once_cell::race::OnceBox;

/// It takes no lock, which a fork could leave held.
static IDLE_HOOK: OnceBox<fn()> = OnceBox::new();

/// A number that no other living thread has, and never 0.
#[inline]
pub(crate) fn id() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}

/// Has `flush` called on each thread that is going idle, to give back what the thread caches.
pub(crate) fn on_idle(flush: fn()) {
    IDLE_HOOK.get_or_init(|| Box::new(flush));
}

/// Says that the calling thread is about to sleep.
pub(crate) fn going_idle() {
    IDLE_HOOK.get().inspect(|flush| flush());
}
