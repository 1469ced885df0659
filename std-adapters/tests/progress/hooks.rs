//! Panics in the user's code that the engine runs in passing: subscribers and destructors.

use pinlane::progress::{Direction, Engine, OpError, Step};
use pinlane_test_support::with_a_panicking_subscriber;

use crate::support::*;

#[test]
fn a_panicking_subscriber_stops_no_lane_but_the_one_that_failed() {
    with_a_panicking_subscriber("pinlane::progress", || {
        let engine = Engine::inline().unwrap();
        let failing = engine.lane(Direction::Send).submit(op(|_| link_down(1))).unwrap();
        assert_returned!(failing, OpError::Failed(_));

        let retained = engine.lane(Direction::Send).submit(Unstoppable::default()).unwrap();
        settle(&engine);
        retained.cancel();
        assert!(matches!(failure(retained).error, OpError::Cancelled));
        done(engine.lane(Direction::Send).submit(Carry(())).unwrap());
    });
}

#[test]
fn a_panicking_subscriber_leaves_no_ticket_unresolved_when_the_engine_stops() {
    with_a_panicking_subscriber("pinlane::progress", || {
        let engine = Engine::inline().unwrap();
        let submit = |()| engine.lane(Direction::Send).submit(Unstoppable::default()).unwrap();
        let tickets = [(); 3].map(submit);
        settle(&engine);
        assert_eq!(engine.shutdown(SHORT).unwrap_err().leaked, 3);
        assert!(tickets.iter().all(|ticket| ticket.is_resolved()));
    });
}

#[derive(Debug, thiserror::Error)]
#[error("it panics when it is dropped")]
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("an error's destructor");
    }
}

fn explosive() -> Step {
    Step::Failed(OpError::new(Bomb))
}

#[test]
fn an_error_that_panics_as_its_lane_forgets_it_harms_no_other_op() {
    let engine = Engine::inline().unwrap();
    let lane = engine.lane(Direction::Send);
    // The second error replaces the first, and the lane's end drops the second.
    for _ in 0..2 {
        assert_returned!(lane.submit(op(|_| explosive())).unwrap(), OpError::Failed(_));
        lane.reset();
    }
    let end = Flag::default();
    let last = lane.submit(Log::default().until(0, &end)).unwrap();
    drop(lane);
    settle(&engine);
    end.raise();
    settle(&engine);
    assert!(last.is_resolved());
    done(last);
    done(engine.lane(Direction::Send).submit(Carry(())).unwrap());
}
