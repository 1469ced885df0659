//! Sleeping until a condition may have changed, with no lock.

use crate::sync::{AtomicU32, Ordering, fence};

const INTERESTS: u32 = u8::MAX as u32;

/// An event count (Reed and Kanodia, 1979), whose listeners say which of eight events they want.
///
/// A sleeper [listens](Self::listen), checks its condition, and then sleeps for as long as the
/// [word](Self::word) equals its key, as on a futex. Whoever changes a condition then
/// [notifies](Self::notify), and if told to, wakes all who sleep on the word.
#[derive(Debug, Default)]
pub struct EventCount {
    /// ```text
    /// | how many notifications found a listener: 24 bits | the listeners' interests |
    /// ```
    word: AtomicU32,
}

impl EventCount {
    /// The word to sleep on.
    pub fn word(&self) -> &AtomicU32 {
        &self.word
    }

    /// Asks to hear of the events in `interests`, and returns the key. Wait-free.
    pub fn listen(&self, interests: u8) -> u32 {
        let key = self.word.fetch_or(interests.into(), Ordering::Relaxed) | u32::from(interests);
        // Ordering: either the caller now sees the condition, or `notify` sees the interest; pairs
        // with the fence there.
        fence(Ordering::SeqCst);
        key
    }

    /// Returns whether anybody listened for one of `events`, and so all must be woken. Lock-free.
    #[inline]
    #[must_use = "the sleepers must be woken if this is true"]
    pub fn notify(&self, events: u8) -> bool {
        // Ordering: pairs with the fence in `listen`.
        fence(Ordering::SeqCst);
        let mut word = self.word.load(Ordering::Relaxed);
        while word & u32::from(events) != 0 {
            let next = (word | INTERESTS).wrapping_add(1);
            match self.word.compare_exchange_weak(word, next, Ordering::Relaxed, Ordering::Relaxed)
            {
                Ok(_) => return true,
                Err(current) => word = current,
            }
        }
        false
    }
}
