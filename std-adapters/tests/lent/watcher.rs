//! Never a stale hit. Each test has a process of its own, in which it is an ordinary user and
//! nothing else maps memory.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, ptr, thread};

use pinlane::buffer::{RegistrationCache, Retention, leaked_bytes};
use pinlane::domain::{Domain, Host, MemoryKinds};
use pinlane::memory::{MemoryKind, Span, page_size};
use pinlane_test_support::isolated;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{self, MapFlags};

use crate::support::{Change, Nic, Pages, READ_WRITE, get};

pub(crate) fn give_up_root() {
    // SAFETY: neither takes a pointer.
    unsafe { assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0) };
}

fn watching(body: impl FnOnce(&Arc<Nic>, &RegistrationCache)) {
    isolated(
        |_| (),
        || {
            give_up_root();
            let nic = Nic::new();
            body(&nic, &nic.cache(Retention::Watched).build().unwrap());
        },
    );
}

/// How many of this process's mappings are registered with a userfaultfd.
fn watched_mappings() -> usize {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    maps.lines().filter(|line| line.starts_with("VmFlags:") && line.contains(" uw")).count()
}

#[test]
fn every_change_to_a_page_ends_the_hits_on_it_and_on_no_other() {
    watching(|nic, cache| {
        let pages = Pages::new(4);
        let (changed, beside) = (pages.bytes(5..2 * page_size() + 1), pages.page(3));
        let number = |span| nic.number(&get(cache, span));
        let (mut last, untouched) = (number(changed), number(beside));
        for change in Change::ALL.repeat(20) {
            assert_eq!(number(changed), last, "it was not kept after {change:?}");
            change.apply(pages.page(2));
            last = number(changed);
            assert_eq!((last, number(beside)), (nic.made(), untouched), "{change:?}");
            assert_eq!(nic.live(), [beside, changed], "{change:?}");
        }
        let stats = cache.stats();
        assert_eq!((stats.misses, stats.invalidations, stats.unwatchable), (122, 120, 0));
    });
}

#[test]
fn another_threads_reuse_of_the_address_is_never_a_stale_hit() {
    watching(|nic, cache| {
        // Each mapping has a number, and a registration must serve only the one that it was made for.
        let (next, first_seen) = (AtomicU64::new(0), Mutex::new(HashMap::new()));
        let addresses = Mutex::new(HashMap::new());
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..2500 {
                        let (pages, mapping) =
                            (Pages::new(1), next.fetch_add(1, Ordering::Relaxed));
                        let registration = nic.number(&get(cache, pages.0));
                        let made_for =
                            *first_seen.lock().unwrap().entry(registration).or_insert(mapping);
                        assert_eq!(made_for, mapping, "a stale hit");
                        *addresses.lock().unwrap().entry(pages.0).or_insert(0) += 1;
                    }
                });
            }
        });
        assert!(addresses.into_inner().unwrap().len() < 1000, "addresses were hardly reused");
        assert!(cache.stats().unwatchable < 1000, "entries were hardly kept");
    });
}

#[test]
fn memory_that_the_allocator_gives_back_is_not_hit_and_nothing_deadlocks() {
    watching(|nic, cache| {
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    // The heap grows and is trimmed under its own lock, and the largest is mapped.
                    for len in [100, 100_000, 120_000, 40 << 20].repeat(30) {
                        let mut blocks = [(); 3].map(|()| Vec::<u8>::with_capacity(len));
                        for block in &mut blocks {
                            let made = nic.made();
                            let view =
                                get(cache, Span::new(block.as_mut_ptr(), len, MemoryKind::Host));
                            assert!(len < 1 << 20 || nic.number(&view) > made, "a stale hit");
                        }
                    }
                });
            }
        });
    });
}

#[test]
fn an_entry_that_is_unmapped_in_part_while_in_use_goes_after_its_last_user() {
    watching(|nic, cache| {
        let pages = Pages::new(2);
        let view = get(cache, pages.0).view(..8).unwrap();
        Change::UnmapAndMap.apply(pages.page(1));
        assert_eq!(nic.number(&get(cache, pages.page(1))), 2);
        assert_eq!(nic.live(), [pages.0, pages.page(1)]);
        drop(view);
        assert_eq!(nic.live(), [pages.page(1)]);

        // The old entry's going has not ended the watch of the new one.
        Change::Discard.apply(pages.page(1));
        assert_eq!((cache.evict_idle(), nic.live()), (0, vec![]));
    });
}

#[test]
fn memory_that_cannot_be_watched_is_not_kept() {
    watching(|nic, cache| {
        let len = page_size();
        let (memfd, file) =
            (memfd_create("test", MemfdFlags::CLOEXEC).unwrap(), tempfile::tempfile().unwrap());
        let pages = Pages::new(7);
        let at = |page| pages.page(page).address().cast();
        // SAFETY: the pages are ours.
        unsafe {
            let files = [
                (memfd.as_fd(), MapFlags::SHARED),
                (memfd.as_fd(), MapFlags::PRIVATE),
                (file.as_fd(), MapFlags::SHARED),
            ];
            for (page, (file, sharing)) in files.into_iter().enumerate() {
                ftruncate(file, len as u64).unwrap();
                mm::mmap(at(page), len, READ_WRITE, sharing | MapFlags::FIXED, file, 0).unwrap();
            }
            mm::mmap_anonymous(at(5), len, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED).unwrap();
            let segment = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
            assert_eq!(libc::shmat(segment, at(6), libc::SHM_REMAP), at(6));
            libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut());
        }
        let partly_shared = pages.bytes(3 * len..5 * len + 1);
        for span in [0, 1, 2, 5, 6].map(|page| pages.page(page)).into_iter().chain([partly_shared])
        {
            // Once before it has a page, and once after.
            for _ in 0..2 {
                get(cache, span).copy_in(span.len() - 1, &[1]).unwrap();
                assert_eq!(nic.live(), []);
            }
        }
        assert_eq!((cache.stats().unwatchable, watched_mappings()), (12, 0));
    });
}

#[test]
fn a_range_of_several_private_mappings_is_kept() {
    watching(|nic, cache| {
        let pages = Pages::new(9);
        // SAFETY: the page is ours, and this only splits the mapping.
        unsafe { mm::madvise(pages.page(5).address().cast(), 1, mm::Advice::LinuxDontDump) }
            .unwrap();
        drop(get(cache, pages.0));
        assert_eq!((nic.live(), watched_mappings()), (vec![pages.0], 3));
    });
}

#[test]
fn caches_share_the_watch_of_a_page_and_the_last_entry_ends_it() {
    watching(|_, cache| {
        let pages = Pages::new(1);
        let other =
            RegistrationCache::builder().domain(Host::plain()).retention(Retention::Watched);
        let other = other.build().unwrap();
        drop((get(cache, pages.bytes(0..8)), get(&other, pages.bytes(8..16))));
        assert_eq!((cache.evict_idle(), watched_mappings()), (1, 1));
        drop(pages);
        assert_eq!(other.stats().invalidations, 1);

        let pages = Pages::new(1);
        drop(get(&other, pages.0));
        drop(other);
        assert_eq!((watched_mappings(), leaked_bytes()), (0, 0));
    });
}

#[test]
fn a_system_call_can_fill_a_watched_page_that_was_discarded() {
    watching(|_, cache| {
        let pages = Pages::new(1);
        let _view = get(cache, pages.0);
        Change::Discard.apply(pages.0);
        // SAFETY: the page is ours, and no op is using it.
        assert_eq!(unsafe { libc::getrandom(pages.0.address().cast(), 16, 0) }, 16);
    });
}

#[test]
fn the_one_watcher_thread_blocks_asynchronous_signals() {
    watching(|nic, _| {
        let _second = nic.cache(Retention::Watched).build().unwrap();
        let threads = fs::read_dir("/proc/self/task").unwrap();
        let statuses = threads
            .map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
        let watchers: Vec<_> =
            statuses.filter(|status| status.contains("pinlane-watcher")).collect();
        let [status] = &watchers[..] else { panic!("{} watchers", watchers.len()) };
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        let mask = u64::from_str_radix(mask.trim(), 16).unwrap();
        let is_blocked =
            [libc::SIGUSR1, libc::SIGTERM, libc::SIGSEGV].map(|signal| mask >> (signal - 1) & 1);
        assert_eq!(is_blocked, [1, 1, 0]);
    });
}

#[test]
fn locked_pages_and_a_domain_that_has_not_opted_in_never_outlive_their_memory() {
    watching(|_, watched| {
        let pages = Pages::new(1);
        let domains: [Arc<dyn Domain>; 2] = [Host::locked(), Nic::outliving(MemoryKinds::empty())];
        for domain in domains {
            assert!(get(watched, pages.0).add_domain(&domain).is_err());
            let cache = RegistrationCache::builder().domain(domain).retention(Retention::Watched);
            let cache = cache.build().unwrap();
            drop(get(&cache, pages.0));
            assert_eq!((cache.stats().entries, cache.stats().unwatchable), (0, 1));
        }
    });
}

#[test]
fn invalidating_a_range_without_entries_calls_no_domain() {
    watching(|nic, cache| {
        let pages = Pages::new(2);
        drop(get(cache, pages.page(0)));
        Change::Discard.apply(pages.page(0));
        assert_eq!(cache.stats().invalidations, 1);
        cache.invalidate(pages.page(1)).unwrap();
        assert_eq!(nic.live(), [pages.page(0)]);
        cache.invalidate(pages.page(0)).unwrap();
        assert_eq!(nic.live(), []);
    });
}
