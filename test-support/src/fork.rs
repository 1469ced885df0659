//! Runs code in a forked child, or without privileges.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// A child that takes this many seconds has hung.
const PATIENCE: libc::c_uint = 30;

/// Forks without `exec`, runs `body` in the child, and waits for it.
///
/// The child has its own copy of what `body` borrows, so it can take and drop that. Other tests'
/// threads may hold locks at the fork, so call this inside [`isolated`](crate::isolated). Borrow
/// nothing from another thread's stack: the child's own threads will reuse that.
///
/// # Panics
///
/// If the child panics, hangs or dies of a signal.
pub fn in_a_forked_child(body: impl FnOnce()) {
    // SAFETY: the child runs only `body`, and leaves without running the harness's destructors.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "cannot fork");
    if child == 0 {
        // SAFETY: these take no pointers.
        unsafe {
            libc::alarm(PATIENCE);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
    }
    let mut status = 0;
    // SAFETY: the child is ours, and `status` is writable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert!(!libc::WIFSIGNALED(status), "the child died of signal {}", libc::WTERMSIG(status));
    assert_eq!(libc::WEXITSTATUS(status), 0, "the child panicked");
}

/// Makes this process an ordinary user's that is not dumpable, as a daemon is once it has dropped
/// root. It cannot be undone, so call it inside [`isolated`](crate::isolated).
///
/// # Panics
///
/// If the kernel refuses.
pub fn become_undumpable() {
    const NOBODY: libc::uid_t = 65_534;
    // SAFETY: these take no pointers.
    unsafe {
        // Root may look into any process, which would hide what the tests are after.
        assert!(libc::geteuid() != 0 || libc::setuid(NOBODY) == 0, "cannot drop root");
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 0), 0);
    }
}
