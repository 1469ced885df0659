//! When exposed memory goes back. Each test has a process to itself, whose totals it reads.

use std::sync::Arc;

use pinlane::buffer::{Buffer, Entry, Exposed, Pool, Registered, Staging, retired_bytes};
use pinlane::domain::{Domain, Libfabric, LibfabricOptions};
use pinlane::memory::{Memory, page_size};
use pinlane_test_support::isolated;

fn open() -> Arc<dyn Domain> {
    Libfabric::open(&LibfabricOptions::new()).unwrap()
}

fn on_a_domain(test: impl FnOnce(&Arc<dyn Domain>)) {
    isolated(|_| (), || test(&open()));
}

fn pool(nic: &Arc<dyn Domain>) -> Pool<Exposed> {
    Pool::builder(1 << 20).growth_step(2).exposed().domain(nic.clone()).build().unwrap()
}

fn staging(nic: &Arc<dyn Domain>) -> Staging<Exposed> {
    Staging::builder().exposed().domain(nic.clone()).build().unwrap()
}

fn address_space() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').next().unwrap().parse::<usize>().unwrap() * page_size()
}

/// Each round maps at least 2 MiB, so keeping even one in thirty would show.
#[track_caller]
fn assert_bounded(mut round: impl FnMut()) {
    let before = address_space();
    (0..3000).for_each(|_| round());
    assert_eq!(retired_bytes(), 0);
    assert!(address_space() < before + (200 << 20));
}

#[test]
fn memory_whose_key_was_never_given_out_goes_back_at_once() {
    on_a_domain(|nic| {
        let used = |mut buffer: Box<dyn Buffer>| {
            buffer.copy_in(0, b"used").unwrap();
            assert!(buffer.descriptor(&**nic).is_some());
            assert!(!format!("{:?}", buffer.region()).contains("token"));
        };
        assert_bounded(|| used(Box::new(pool(nic).take().unwrap())));
        let blocks = staging(nic);
        assert_bounded(|| {
            used(Box::new(blocks.take(100).unwrap()));
            assert_eq!(blocks.trim(), 4 << 20);
        });

        let memory = Memory::host(100).unwrap();
        let start = memory.address();
        let own = Registered::<Exposed>::new(memory, std::slice::from_ref(nic)).unwrap();
        assert_eq!(own.into_memory().unwrap().address(), start);
    });
}

#[test]
fn memory_whose_peers_are_vouched_for_goes_back_at_once() {
    on_a_domain(|nic| {
        let supplied = || {
            let builder = Pool::builder(64 << 10).memory(Memory::host(2 << 20).unwrap());
            builder.exposed().domain(nic.clone()).build().unwrap()
        };
        for make in [&(|| pool(nic)) as &dyn Fn() -> Pool<Exposed>, &supplied] {
            assert_bounded(|| {
                let pool = make();
                pool.take().unwrap().remote_key(&**nic).unwrap();
                // SAFETY: there is no peer.
                unsafe { pool.trim_unchecked() };
            });
        }
        let blocks = staging(nic);
        assert_bounded(|| {
            blocks.take(100).unwrap().remote_key(&**nic).unwrap();
            // SAFETY: there is no peer.
            assert_eq!(unsafe { blocks.trim_unchecked() }, 4 << 20);
        });
    });
}

#[test]
fn vouching_does_not_cover_memory_that_is_still_out() {
    on_a_domain(|nic| {
        let (pool, blocks) = (pool(nic), staging(nic));
        let (entry, block) = (pool.take().unwrap(), blocks.take(1).unwrap());
        assert!(entry.remote_key(&**nic).is_ok() && block.remote_key(&**nic).is_ok());
        // SAFETY: there is no peer.
        assert_eq!(unsafe { pool.trim_unchecked() + blocks.trim_unchecked() }, 0);
        let bytes = pool.stats().reserved_bytes + blocks.stats().reserved_bytes;
        drop((entry, block, pool, blocks));
        assert_eq!(retired_bytes(), bytes);
    });
}

#[test]
fn trim_spares_a_chunk_whose_key_was_read_in_any_way_and_releases_the_others() {
    let ways: [fn(&Entry<Exposed>, &dyn Domain); 3] = [
        |entry, nic| _ = entry.remote_key(nic).unwrap(),
        |entry, nic| _ = entry.region().registration(nic).unwrap().key().unwrap(),
        |entry, nic| _ = entry.region().registration(nic).unwrap().handle(),
    ];
    on_a_domain(|nic| {
        for read in ways {
            let (pool, before) = (pool(nic), retired_bytes());
            let entries = [(); 6].map(|()| pool.take().unwrap());
            read(&entries[3], &**nic);
            drop(entries);
            let chunk = pool.stats().reserved_bytes / 3;
            assert_eq!((pool.trim(), pool.trim(), retired_bytes()), (2 * chunk, 0, before));
            assert_eq!(pool.take().unwrap().index().get() / 2, 1);
            drop(pool);
            assert_eq!(retired_bytes(), before + chunk);
        }
    });
}

#[test]
fn trim_reuses_a_segment_whose_key_was_given_out_instead_of_piling_them_up() {
    on_a_domain(|nic| {
        let blocks = staging(nic);
        assert_bounded(|| {
            let [keyed, _plain] = [(); 2].map(|()| blocks.take(4 << 20).unwrap());
            keyed.remote_key(&**nic).unwrap();
            drop((keyed, _plain));
            assert_eq!((blocks.trim(), blocks.stats().segments), (4 << 20, 1));
        });
    });
}

#[test]
fn kept_memory_is_counted_once_until_the_last_domain_with_a_key_closes() {
    let body = || {
        let domains = [open(), open(), open()];
        let buffer = Registered::<Exposed>::new(Memory::host(1 << 20).unwrap(), &domains).unwrap();
        let [first, second, _keyless] = domains;
        assert!(buffer.remote_key(&*first).is_ok() && buffer.remote_key(&*second).is_ok());
        drop(buffer);
        for domain in [first, second] {
            assert_eq!(retired_bytes(), 1 << 20);
            drop(domain);
        }
        assert_eq!(retired_bytes(), 0);
    };
    isolated(|_| (), body);
}
