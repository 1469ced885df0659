//! Counts instructions, which unlike time do not depend on the machine's load.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use libc::{PTRACE_SINGLESTEP, PTRACE_TRACEME, SIGSTOP, SIGTRAP, c_void};

/// The instructions that `body` runs, and a fixed few more, counted by single-stepping a forked child.
///
/// `body` must take no lock, which another thread may hold at the fork, and make no atomic update,
/// which some processors never finish in single steps. Its effects are lost with the child.
///
/// # Panics
///
/// If `body` does, or the system forbids tracing a child.
pub fn instructions_in(body: impl FnOnce()) -> usize {
    let none = null_mut::<c_void>();
    // SAFETY: no call here is given a pointer but to `status`. The child runs only `body`, and leaves
    // without running the harness's destructors.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "cannot fork");
        if child == 0 {
            let is_traced = libc::ptrace(PTRACE_TRACEME, 0, none, none) == 0;
            let has_run = is_traced
                && libc::raise(SIGSTOP) == 0
                && catch_unwind(AssertUnwindSafe(body)).is_ok();
            libc::_exit((!has_run).into());
        }
        let (mut status, mut steps) = (0, 0);
        while libc::waitpid(child, &mut status, 0) == child && libc::WIFSTOPPED(status) {
            // Any other signal is passed on, so that a crash ends the child.
            let signal = Some(libc::WSTOPSIG(status)).filter(|&n| n != SIGSTOP && n != SIGTRAP);
            assert_eq!(
                libc::ptrace(PTRACE_SINGLESTEP, child, none, signal.unwrap_or(0) as usize),
                0
            );
            steps += 1;
        }
        assert_eq!(status, 0, "the child failed, or could not be traced");
        steps
    }
}
