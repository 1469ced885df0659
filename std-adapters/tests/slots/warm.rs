//! The warm paths leave the heap alone.

use pinlane::buffer::{SharedBuffers, Staging};
use pinlane::progress::Direction;
use pinlane_test_support::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn assert_only_the_first_round_allocates(round: impl Fn()) {
    let cold = Counting::on_this_thread();
    round();
    let warm = Counting::on_this_thread();
    (0..10_000).for_each(|_| round());
    assert!(warm > cold, "the counter is not counting");
    assert_eq!(Counting::on_this_thread(), warm);
}

#[test]
fn warm_staging_blocks_allocate_nothing_and_cut_nothing() {
    let staging = Staging::builder().build().unwrap();
    assert_only_the_first_round_allocates(|| {
        let shapes = [(64, 1), (5000, 4096), (1 << 20, 64)];
        drop(shapes.map(|(len, align)| staging.take_aligned(len, align).unwrap()));
    });
    assert_eq!(staging.stats().blocks_cut, 3);
}

#[test]
fn warm_slot_runs_allocate_nothing_even_when_refused() {
    let shared = SharedBuffers::builder().slots(4).slot_size(64).build().unwrap();
    assert_only_the_first_round_allocates(|| {
        let runs = [64, 128, 128].map(|len| shared.take(0, Direction::Send, len));
        assert_eq!(runs.map(|run| run.is_ok()), [true, true, false]);
    });
}
