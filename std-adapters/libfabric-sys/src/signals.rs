//! Keeps libfabric and its dependencies from taking over the host's signals.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, PoisonError};

/// Runs `call`, then puts back every signal handler that it replaced.
///
/// Debian's libfabric brings in a library that takes over six signals as it loads, and the shm
/// provider takes four when its first endpoint opens. A handler that another thread installs
/// during `call` cannot be told from theirs, and is put back too.
///
/// Asynchronous signals are blocked on this thread meanwhile, so that a thread which a provider
/// starts has them blocked for good, and never takes one that the host is waiting for.
///
/// Blocking: calls run one at a time, so `call` must not call this function.
pub fn preserving_signal_handlers<T>(call: impl FnOnce() -> T) -> T {
    // Otherwise one caller could take a handler that is about to be undone for the host's own.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    // Dropped last, so that a signal that came meanwhile goes to the host's handler.
    let _mask = SavedMask::block_asynchronous();
    let _handlers = SavedHandlers::save();
    call()
}

/// This thread's signal mask at one moment. Dropping it restores the mask.
struct SavedMask(libc::sigset_t);

impl SavedMask {
    fn block_asynchronous() -> Self {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        let (mut blocked, mut saved) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are writable, and all zeroes is a valid one.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            // A thread raises these itself, and blocked they would bypass the host's handlers.
            for fault in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
                libc::sigdelset(blocked.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), saved.as_mut_ptr());
            Self(saved.assume_init())
        }
    }
}

impl Drop for SavedMask {
    fn drop(&mut self) {
        // SAFETY: the set is the one that the kernel reported.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

/// The handlers at one moment. Dropping it restores them.
struct SavedHandlers(Vec<(c_int, libc::sigaction)>);

impl SavedHandlers {
    fn save() -> Self {
        Self((1..=libc::SIGRTMAX()).filter_map(|signal| Some((signal, action(signal)?))).collect())
    }
}

impl Drop for SavedHandlers {
    fn drop(&mut self) {
        for (signal, saved) in &self.0 {
            if action(*signal).is_some_and(|now| now.sa_sigaction != saved.sa_sigaction) {
                // SAFETY: `saved` is what the kernel reported for this signal a moment ago.
                unsafe { libc::sigaction(*signal, saved, ptr::null_mut()) };
            }
        }
    }
}

/// The current action, or `None` for a signal that the C library keeps for itself.
fn action(signal: c_int) -> Option<libc::sigaction> {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: a null new action only reads, and all zeroes is a valid `sigaction`.
    unsafe {
        (libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0)
            .then(|| action.assume_init())
    }
}
