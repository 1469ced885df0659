//! When the staging allocator registers and releases segments.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{iter, thread};

use pinlane::buffer::{Buffer, Staging, StagingError};
use pinlane::memory::MemoryError;

use crate::doubles::{Exhausted, KIB, Ledger, MIB, refusal};

fn staging(segment_size: usize, max_bytes: usize) -> (Staging, Arc<Ledger>) {
    let ledger = Ledger::new();
    let builder = Staging::builder().segment_size(segment_size).max_bytes(max_bytes);
    (builder.domain(ledger.clone()).build().unwrap(), ledger)
}

#[test]
fn a_segment_is_registered_once_and_then_reused() {
    let (staging, ledger) = staging(MIB - 100, usize::MAX);
    assert_eq!(ledger.registrations(), 0);
    for len in (0..2000).map(|round| round * 7919 % MIB) {
        let block = staging.take(len).unwrap();
        assert_eq!(block.descriptor(&*ledger), Some(block.region().address().cast()));
    }
    assert_eq!((ledger.registrations(), ledger.bytes()), (1, MIB));
}

#[test]
fn memory_freed_at_one_size_serves_another() {
    let (staging, ledger) = staging(MIB, usize::MAX);
    for len in [256, MIB, 64 * KIB, 512, 256 * KIB] {
        let blocks: Vec<_> = (0..4 * MIB / len).map(|_| staging.take(len).unwrap()).collect();
        assert_eq!((staging.stats().live_bytes, ledger.registrations()), (4 * MIB, 4), "{len}");
        drop(blocks);
    }
}

#[test]
fn the_cap_is_exact_and_a_free_makes_room() {
    let max_bytes = 2 * MIB + 128 * KIB;
    let (staging, ledger) = staging(MIB, max_bytes + 1);
    let mut blocks: Vec<_> = iter::from_fn(|| staging.take(64 * KIB).ok()).collect();
    assert_eq!((blocks.len(), ledger.bytes()), (34, max_bytes));
    assert_eq!(staging.take(1).unwrap_err(), StagingError::AtCap { len: 1, max_bytes });
    let len = max_bytes + 1;
    assert_eq!(staging.take(len).unwrap_err(), StagingError::TooLarge { len, limit: max_bytes });
    blocks.pop();
    assert!(staging.take(1).is_ok());

    // The whole cap as one block, although its class is larger and no segment is.
    blocks.clear();
    assert_eq!(staging.take(max_bytes).unwrap().len(), max_bytes);
    assert_eq!(ledger.peak_bytes(), max_bytes);
}

#[test]
fn ever_larger_blocks_do_not_pile_up_segments() {
    let (staging, ledger) = staging(MIB, usize::MAX);
    for len in (5..50).map(|mebibytes| mebibytes * MIB) {
        drop(staging.take(len).unwrap());
        assert_eq!(ledger.bytes(), len);
    }
    drop([20 * MIB, 29 * MIB].map(|len| staging.take(len).unwrap()));
    assert_eq!(ledger.registrations(), 45);
}

#[test]
fn trim_releases_exactly_the_empty_segments() {
    let (staging, ledger) = staging(MIB, usize::MAX);
    let mut blocks: Vec<_> = (0..64).map(|_| staging.take(64 * KIB).unwrap()).collect();
    assert_eq!(staging.trim(), 0);
    let mut kept = blocks.swap_remove(20);
    kept.fill(7);
    thread::spawn(move || drop(blocks)).join().unwrap();
    assert_eq!((staging.trim(), ledger.bytes(), staging.stats().segments), (3 * MIB, MIB, 1));
    assert!(kept[..] == [7; 64 * KIB]);
    drop(kept);
    assert_eq!((staging.trim(), ledger.bytes()), (MIB, 0));
    assert!(staging.take(1).is_ok());
}

#[test]
fn a_growth_that_fails_or_panics_changes_nothing() {
    let (pinning, nic) = (Ledger::new(), Ledger::new());
    let builder = Staging::builder().segment_size(MIB).domain(pinning.clone()).domain(nic.clone());
    let staging = builder.build().unwrap();
    drop(staging.take(MIB).unwrap());
    let before = staging.stats();

    nic.refuse_next();
    let refused = StagingError::Registration { len: 2 * MIB, cause: refusal().into() };
    assert_eq!(staging.take(2 * MIB).unwrap_err(), refused);
    nic.before_next(|| panic!("a domain panics"));
    assert!(catch_unwind(AssertUnwindSafe(|| staging.take(2 * MIB))).is_err());
    assert_eq!((staging.stats(), pinning.bytes(), nic.bytes()), (before, MIB, MIB));

    assert!(staging.take(2 * MIB).is_ok());
}

/// Two sizes take turns with the free half of one segment, while nine segments stay in use.
#[test]
fn sizes_that_fight_over_memory_get_a_spare_segment_if_one_can_be_had() {
    for (refused, segments) in [(false, 11), (true, 10)] {
        let (staging, ledger) = staging(MIB, usize::MAX);
        let _held: Vec<_> = (0..19).map(|_| staging.take(512 * KIB).unwrap()).collect();
        if refused {
            ledger.refuse_next();
        }
        for _ in 0..100 {
            staging.take(512 * KIB).unwrap();
            staging.take(256 * KIB).unwrap();
        }
        let stats = staging.stats();
        assert_eq!((stats.segments, stats.blocks_cut > 100), (segments, refused));
    }
}

#[test]
fn running_out_of_memory_is_not_the_cap() {
    let staging = Staging::builder().segment_size(MIB).memory_source(Exhausted).build().unwrap();
    let cause = MemoryError::OutOfMemory { len: MIB }.into();
    assert_eq!(staging.take(1).unwrap_err(), StagingError::Memory { len: MIB, cause });
}

#[test]
fn a_slow_registration_stops_no_other_take() {
    let (staging, ledger) = staging(MIB, usize::MAX);
    let _first = staging.take(KIB).unwrap();
    let ((entered, has_entered), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    ledger.before_next(move || {
        entered.send(()).unwrap();
        resumed.recv_timeout(Duration::from_secs(60)).expect("the other takes were blocked");
        Ok(())
    });
    thread::scope(|scope| {
        scope.spawn(|| staging.take(MIB).unwrap());
        has_entered.recv().unwrap();
        for len in [KIB, 300 * KIB, KIB, 700 * KIB] {
            staging.take(len).unwrap();
        }
        resume.send(()).unwrap();
    });
}

#[test]
fn teardown_releases_every_segment_but_those_of_live_blocks() {
    let (staging, ledger) = staging(MIB, usize::MAX);
    let mut blocks: Vec<_> = (0..32).map(|_| staging.take(256 * KIB).unwrap()).collect();
    let (mut small, large) = (blocks.swap_remove(0), staging.take(5 * MIB).unwrap());
    drop((blocks, staging));
    assert_eq!(ledger.bytes(), 6 * MIB);
    small.fill(1);
    drop(small);
    assert_eq!(ledger.bytes(), 5 * MIB);
    drop(large);
    assert_eq!((ledger.bytes(), Arc::strong_count(&ledger)), (0, 1));
}

#[test]
fn a_forgotten_block_keeps_its_segment_registered() {
    let (staging, ledger) = staging(MIB, usize::MAX);
    std::mem::forget(staging.take(1).unwrap());
    assert_eq!(staging.trim(), 0);
    drop(staging);
    assert_eq!(ledger.bytes(), MIB);
}
