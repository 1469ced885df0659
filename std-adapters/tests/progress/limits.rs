//! Beyond what the engine's compact forms hold, and at large counts.

use std::time::{Duration, Instant};

use pinlane::progress::{
    Activity, Direction, Engine, MAX_OP_SIZE, OpError, Options, Source, SourceKey, Step, Wakeups,
};

use crate::support::*;

#[test]
fn a_reset_counts_however_many_have_come_before() {
    let engine = Engine::inline().unwrap();
    let lane = engine.lane(Direction::Send);
    for resets in [1, 32_768, 32_766, 1, 65_536, 1] {
        assert_returned!(lane.submit(op(|_| link_down(1))).unwrap(), OpError::Failed(_));
        assert_returned!(lane.submit(Carry(())).unwrap(), OpError::LaneFailed(_));
        (0..resets).for_each(|_| lane.reset());
    }
    done(lane.submit(Carry(())).unwrap());
}

#[test]
fn small_and_large_ops_keep_their_bytes_in_a_long_batch() {
    in_both_modes(|builder| {
        let engine = builder.max_in_flight(2000).build().unwrap();
        let (lane, mut batch) = (engine.lane(Direction::Send), engine.batch());
        let mut push = |n: u8| {
            let small = batch.push(&lane, Carry([n; 24])).unwrap();
            let larger = batch.push(&lane, Carry([n; 25])).unwrap();
            (n, small, larger, batch.push(&lane, Carry([n; MAX_OP_SIZE])).unwrap())
        };
        let tickets: Vec<_> = (0..=u8::MAX).cycle().take(666).map(&mut push).collect();
        batch.commit().unwrap();
        for (n, small, larger, largest) in tickets {
            assert!(done(small).0 == [n; 24] && done(larger).0 == [n; 25]);
            assert!(done(largest).0 == [n; MAX_OP_SIZE]);
        }
    });
}

#[test]
fn no_timeout_or_deadline_among_thousands_strikes_early_or_is_lost() {
    in_both_modes(|builder| {
        let (engine, early) = (builder.build().unwrap(), Flag::default());
        let lane = engine.independent_lane(Direction::Send);
        for n in 0..3000 {
            let timeout = Duration::from_micros(n * 7919 % 30_000);
            let (due, early) = (Instant::now() + timeout, early.clone());
            let options = [Options::new().timeout(timeout), Options::new().deadline(due)];
            let callback = move |_| _ = (Instant::now() < due).then(|| early.raise());
            lane.submit_then(Never, options[n as usize % 2], callback).unwrap();
        }
        engine.drain(LONG).unwrap();
        assert!(!early.is_up());
    });
}

#[test]
fn ops_held_in_any_order_are_released_when_the_one_that_is_watched_has_been_cancelled() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let counter = engine.counter();
        let hold = |count| {
            let held = Options::new().hold(&counter, count);
            engine.lane(Direction::Send).submit_with(Carry(()), held).unwrap()
        };
        let [last, cancelled, middle, first] = [usize::MAX, 1, 1000, 2].map(hold);
        cancelled.cancel();
        assert_returned!(cancelled, OpError::Cancelled);
        counter.release(999);
        done(first);
        assert!(!middle.is_resolved());
        counter.release(usize::MAX);
        _ = [middle, last].map(done);
    });
}

#[derive(Debug)]
struct Numbered(u32, Flag);

impl Source for Numbered {
    fn poll(&mut self, _: &mut Wakeups<'_>) -> Activity {
        if self.1.is_up() { Activity::Finished } else { Activity::Idle }
    }
}

#[test]
fn a_key_finds_its_own_source_or_none_as_others_come_and_go() {
    let (engine, log) = (Engine::inline().unwrap(), Log::default());
    let ends = [(); 4].map(|()| Flag::default());
    let attach = |n: u32| engine.attach(Numbered(n, ends[n as usize].clone())).unwrap();
    let [first, second, third] = [0, 1, 2].map(attach);
    ends[0].raise();
    settle(&engine);
    let (keys, found): ([SourceKey<_>; 4], _) = ([first, second, third, attach(3)], log.clone());
    let looks = op(move |cx| {
        keys.into_iter().for_each(|key| found.add(cx.source(key).map_or(9, |source| source.0)));
        Step::Done
    });
    done(engine.lane(Direction::Send).submit(looks).unwrap());
    assert_eq!(log.get(), [9, 1, 2, 3]);
}
