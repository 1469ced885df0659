//! How much the staging allocator reserves for what is live.

use std::ops::Range;
use std::thread;

use pinlane::buffer::{Block, Buffer, Staging};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// Sizes, as powers of two.
const ALL: Range<f64> = 6.0..20.0;
const SMALL: Range<f64> = 6.0..13.0;
const LARGE: Range<f64> = 13.0..20.0;

struct Workload {
    staging: Staging,
    random: TestRng,
    blocks: Vec<Block>,
    live: usize,
    peak: usize,
}

impl Workload {
    fn new(seed: u8) -> Self {
        let random = TestRng::from_seed(RngAlgorithm::XorShift, &[seed; 16]);
        let staging = Staging::builder().build().unwrap();
        Self { staging, random, blocks: Vec::new(), live: 0, peak: 0 }
    }

    /// Takes `steps` blocks, each in place of a random one once `count` are live.
    fn churn(&mut self, count: usize, sizes: Range<f64>, steps: usize) {
        for _ in 0..steps {
            while self.blocks.len() >= count {
                let victim = self.random.random_range(0..self.blocks.len());
                self.live -= Buffer::len(&self.blocks.swap_remove(victim));
            }
            let len = self.random.random_range(sizes.clone()).exp2() as usize;
            self.blocks.push(self.staging.take(len).unwrap());
            self.live += len;
            self.peak = self.peak.max(self.live);
        }
    }

    #[track_caller]
    fn assert_within_bound(&self) {
        let (stats, peak) = (self.staging.stats(), self.peak);
        assert_eq!(stats.live_bytes, self.live);
        assert!(stats.reserved_bytes * 10 <= peak * 16, "{stats:?} for a peak of {peak}");
    }
}

#[test]
fn a_thousand_blocks_stay_within_the_bound_under_steady_churn() {
    for seed in 1..=3 {
        let mut workload = Workload::new(seed);
        for steps in [1000, 9000, 90_000] {
            workload.churn(1000, ALL, steps);
            workload.assert_within_bound();
        }
        let cut = workload.staging.stats().blocks_cut;
        workload.churn(1000, ALL, 100_000);
        workload.assert_within_bound();
        let locked = workload.staging.stats().blocks_cut - cut;
        assert!(locked < 1000, "{locked} of 100,000 warm takes needed the lock");
    }
}

#[test]
fn the_bound_holds_as_the_mix_shifts() {
    let mut workload = Workload::new(4);
    workload.churn(1000, SMALL, 10_000);
    for sizes in [ALL, SMALL, LARGE, SMALL, 19.0..20.0] {
        workload.churn(1000, sizes, 15_000);
        workload.assert_within_bound();
    }
}

/// Small blocks first take as much memory as the large ones will, so keeping it for them would
/// double the total.
#[test]
fn the_bound_holds_when_many_small_blocks_give_way_to_few_large() {
    let mut workload = Workload::new(5);
    workload.churn(10_000, 12.0..15.0, 20_000);
    workload.churn(200, 19.0..20.0, 10_000);
    workload.assert_within_bound();
}

#[test]
fn the_bound_holds_when_the_work_moves_from_thread_to_thread() {
    let mut workload = Workload::new(6);
    for _ in 0..20 {
        thread::scope(|scope| _ = scope.spawn(|| workload.churn(1000, ALL, 2000)));
        workload.assert_within_bound();
    }
}

/// The worst sizes are just above a class, or just above a fraction of a segment.
#[test]
fn the_bound_holds_for_blocks_of_any_one_size() {
    let steps = (8..24).flat_map(|bits| (4..8).map(move |quarters| (quarters << bits) / 4));
    for len in steps.flat_map(|len| [len, len + 1]).chain([(4 << 20) / 3 + 1, (16 << 20) / 3 + 1]) {
        for segment_size in
            [256 << 10, 4 << 20, 16 << 20].into_iter().filter(|&size| size < len << 10)
        {
            let staging = Staging::builder().segment_size(segment_size).build().unwrap();
            // Enough that the last segment, which may be nearly empty, counts for little.
            let count = (8 * segment_size / len).max(8);
            let mut blocks: Vec<_> = (0..count).map(|_| staging.take(len).unwrap()).collect();
            blocks.truncate(count / 2);
            blocks.extend((count / 2..count).map(|_| staging.take(len).unwrap()));
            let stats = staging.stats();
            assert_eq!(stats.live_bytes, count * len);
            assert!(stats.reserved_bytes * 10 <= count * len * 16, "{len} bytes: {stats:?}");
        }
    }
}
