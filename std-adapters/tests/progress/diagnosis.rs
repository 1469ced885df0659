//! Snapshots, audits and events.

use std::sync::mpsc;
use std::thread;

use pinlane::progress::{Direction, Engine, OpError, Options, Phase, Step};
use pinlane_test_support::listener;
use tracing::Level;

use crate::support::*;

#[test]
fn a_snapshot_shows_lanes_groups_ages_and_counts() {
    let engine = Engine::builder().inline().max_in_flight(16).build().unwrap();
    let [busy, _empty, failed] = [(); 3].map(|()| engine.lane(Direction::Receive));
    let (counter, group) = (engine.counter(), Options::new().group(1));
    let _oldest = busy.submit_with(Never, group).unwrap();
    settle(&engine);
    thread::sleep(SHORT * 6);
    let _sibling = busy.submit_with(op(|_| Step::Idle), group).unwrap();
    let _held = busy.submit_with(Never, Options::new().hold(&counter, 1)).unwrap();
    let _queued = busy.submit(Never).unwrap();
    let retained = failed.submit(Unstoppable::default()).unwrap();
    let _unclaimed = engine.lane(Direction::Send).submit(Carry(())).unwrap();
    let mut batch = engine.batch();
    let _staged = batch.push(&busy, Never).unwrap();
    settle(&engine);
    retained.cancel();

    let snapshot = engine.snapshot(LONG).unwrap();
    let [first, second] = &snapshot.lanes[..] else { panic!("{snapshot}") };
    let phases: Vec<Vec<_>> =
        first.groups.iter().map(|group| group.iter().map(|op| op.phase).collect()).collect();
    assert_eq!(phases, [&[Phase::Parked, Phase::Running][..], &[Phase::Held], &[Phase::Queued]]);
    assert_eq!((first.id, first.direction), (busy.id(), Direction::Receive));
    assert!(matches!(second.failure, Some(OpError::Cancelled)) && second.id == failed.id());
    assert!(snapshot.retained[0].kind.ends_with("Unstoppable"));
    let oldest = snapshot.oldest().unwrap();
    assert!(oldest.phase == Phase::Parked && oldest.age >= SHORT * 6, "{oldest}");
    assert!(snapshot.to_string().starts_with("5 active, 1 staged, 1 unclaimed, 9 free of at most"));
    assert_eq!(engine.audit(LONG).unwrap(), snapshot.descriptors);
}

#[test]
fn an_audit_shows_a_forgotten_ticket_and_a_stopped_engine_still_answers() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        std::mem::forget(engine.lane(Direction::Send).submit(Carry(())).unwrap());
        engine.drain(LONG).unwrap();
        assert_eq!(engine.audit(LONG).unwrap().unclaimed, 1);
        let handle = engine.clone();
        drop(engine);
        let snapshot = handle.snapshot(LONG).unwrap();
        assert!(matches!(snapshot.stopped, Some(OpError::Aborted)));
        assert_eq!(snapshot.descriptors.unclaimed, 1);
    });
}

#[test]
fn a_failure_is_traced_and_a_success_is_not() {
    // `tracing` caches, for the whole process, whether anybody listens.
    pinlane_test_support::isolated(
        |_| {},
        || {
            let (sender, events) = mpsc::channel();
            let levels =
                listener(|_| true, move |event| sender.send(*event.metadata().level()).unwrap());
            tracing::subscriber::set_global_default(levels).unwrap();
            let engine = Engine::inline().unwrap();
            let lane = engine.lane(Direction::Send);
            done(lane.submit(Carry(())).unwrap());
            assert_eq!(events.try_iter().count(), 0);
            failure(lane.submit(op(|_| link_down(1))).unwrap());
            assert!(events.try_iter().eq([Level::WARN]));
        },
    );
}
