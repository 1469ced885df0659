//! Plain and locked host memory.

use std::fs;
use std::ptr::NonNull;
use std::sync::Arc;

use pinlane::buffer::{Local, RegisterError, Registered};
use pinlane::domain::{DomainError, Host};
use pinlane::memory::{Backing, Memory, MemoryKind, page_size};
use pinlane_test_support::isolated;
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

use crate::conformance;
use crate::support::assert_mentions;

/// Runs `body` in a process that may lock `pages`, and is not root, who ignores the limit.
fn with_limit(pages: usize, body: impl FnOnce()) {
    const NOBODY: libc::uid_t = 65534;
    isolated(
        |_| (),
        || {
            let limit = Some((pages * page_size()) as u64);
            setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
            if geteuid().is_root() {
                // SAFETY: the call takes only a number.
                assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
            }
            assert_eq!(Host::lock_limit(), limit);
            body();
            assert_eq!(locked_pages(), 0);
        },
    );
}

/// As the kernel counts them.
fn locked_pages() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmLck:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024 / page_size()
}

fn lock(pages: usize) -> Result<Registered<Local>, RegisterError> {
    Registered::new(Memory::host(pages * page_size()).unwrap(), &[Host::locked()])
}

#[test]
fn plain_memory_conforms_and_locks_nothing() {
    with_limit(0, || conformance::check(&[Host::plain()]));
}

#[test]
fn locked_memory_conforms() {
    with_limit(16, || conformance::check(&[Host::locked()]));
}

#[test]
fn locking_past_the_limit_names_the_limit_and_works_once_there_is_room() {
    with_limit(16, || {
        let first = lock(12).unwrap();
        let error = lock(5).unwrap_err();
        let limit = format!("limit is {} KiB", 16 * page_size() / 1024);
        assert_mentions(&error, &["mlock", "ENOMEM", &limit, "ulimit -l"]);
        assert_eq!(locked_pages(), 12);

        drop(first);
        let _retried = Registered::<Local>::new(error.into_memory().unwrap(), &[Host::locked()]);
        assert_eq!(locked_pages(), 5);
    });
}

#[test]
fn a_limit_of_zero_names_the_limit_too() {
    with_limit(0, || {
        let error = lock(1).unwrap_err();
        assert!(matches!(error.domain_error(), Some(DomainError::Call { code: libc::EPERM, .. })));
        assert_mentions(error, &["limit is 0 KiB", "ulimit -l"]);
    });
}

#[test]
fn a_page_that_two_regions_share_stays_locked_until_both_have_gone() {
    struct Part {
        _whole: Arc<Memory>,
    }
    impl Backing for Part {}

    with_limit(16, || {
        let whole = Arc::new(Memory::host(3 * page_size()).unwrap());
        let half = whole.len() / 2;
        let [left, right] = [0, half].map(|offset| {
            let start = NonNull::new(whole.address().wrapping_add(offset)).unwrap();
            let backing = Part { _whole: Arc::clone(&whole) };
            // SAFETY: the halves do not overlap, and `whole` is not used except to keep them.
            let memory = unsafe { Memory::from_raw(start, half, MemoryKind::Host, backing) };
            Registered::<Local>::new(memory, &[Host::locked()]).unwrap()
        });
        assert_eq!(locked_pages(), 3);
        drop(left);
        assert_eq!(locked_pages(), 2);
        drop(right);
    });
}
