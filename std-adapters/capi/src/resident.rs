//! Keeps this code in the process once it has been used.

use std::mem::MaybeUninit;

use pinlane_core::sync::{AtomicBool, Ordering};

/// Makes `dlclose` leave alone the shared object that we are in: ours, or a plugin that links us.
///
/// Threads keep pointers into it that no destroy can take back: the destructors of std's
/// thread-locals, the watcher of memory, and an engine's thread that had to be detached.
pub(crate) fn stay_loaded() {
    // Not a `Once`, which a fork could leave held. Doing it twice is harmless.
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if IS_DONE.load(Ordering::Relaxed) {
        return;
    }
    let mut object = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: a `dladdr` that succeeds fills `object`, whose name lasts while our code is loaded.
    unsafe {
        if libc::dladdr(stay_loaded as *const _, object.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // This fails for the main program, which is never unloaded.
            if libc::dlopen(object.assume_init().dli_fname, flags).is_null() {
                libc::dlerror();
            }
        }
    }
    IS_DONE.store(true, Ordering::Relaxed);
}
