//! The warm path leaves the heap alone, on every thread.

use pinlane::progress::{Direction, Engine, EngineBuilder, Options, Step};
use pinlane_test_support::Counting;

use crate::support::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn assert_warm_rounds_allocate_nothing(builder: EngineBuilder, rounds: usize) {
    let cold = Counting::on_every_thread();
    let engine = builder.build().unwrap();
    let lanes = [Direction::Send, Direction::Receive].map(|direction| engine.lane(direction));
    let (counter, mut submitter) = (engine.counter(), engine.submitter());
    let mut round = |round: usize| {
        let (timed, mut polls) = (Options::new().timeout(LONG).group(1), 0);
        let parks_once = op(move |cx| {
            polls += 1;
            cx.wake(cx.token());
            if polls == 1 { Step::Parked } else { Step::Done }
        });
        lanes[0].submit_then(Carry(round), timed, drop).unwrap();
        drop(lanes[0].submit(Carry(round)).unwrap());
        let mut batch = engine.batch();
        let held = batch.push_with(&lanes[0], Carry(round), timed.hold(&counter, round)).unwrap();
        let parked = batch.push(&lanes[1], parks_once).unwrap();
        batch.commit().unwrap();
        counter.release(round);
        done(parked);
        let mut reused = submitter.submit(&lanes[1], Carry(round)).unwrap();
        submitter.wait(&mut reused, LONG).unwrap().unwrap();
        assert_eq!(done(held).0, round);
    };
    round(1);
    let warm = Counting::on_every_thread();
    (2..rounds).for_each(round);
    assert_eq!(Counting::on_every_thread(), warm);
    assert!(warm > cold, "the counter is not counting");
}

#[test]
fn warm_rounds_allocate_nothing_on_any_thread() {
    // In a process of its own, where no other test allocates.
    pinlane_test_support::isolated(
        |_| {},
        || {
            // The test harness allocates once more after it has started this thread.
            std::thread::sleep(SHORT * 20);
            assert_warm_rounds_allocate_nothing(Engine::builder().inline(), 100_000);
            assert_warm_rounds_allocate_nothing(Engine::builder(), 500);
            assert_warm_rounds_allocate_nothing(sleepy(), 5000);
        },
    );
}
