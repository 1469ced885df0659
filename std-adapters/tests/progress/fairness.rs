//! A lane that always has a new op must not keep the others from their turns.

use pinlane::progress::{Direction, Engine, Lane, Options, Step};

use crate::support::*;

/// Gives the lane a new op in every pass, until the engine stops.
fn keep_busy(lane: Lane) {
    let next = lane.clone();
    let _ = lane.submit_then(Carry(()), Options::new(), move |_| keep_busy(next));
}

#[test]
fn a_stream_of_new_ops_starves_no_op_that_has_started() {
    let busy_steps: [fn() -> Step; 3] = [|| Step::Progressed, || Step::Idle, || Step::Parked];
    for step in busy_steps {
        let engine = Engine::inline().unwrap();
        keep_busy(engine.lane(Direction::Send));
        let (handle, mut polls) = (engine.handle().clone(), 0);
        let long = op(move |cx| {
            polls += 1;
            handle.wake(cx.token());
            if polls == 10 { Step::Done } else { step() }
        });
        let ticket = engine.lane(Direction::Send).submit(long).unwrap();
        (0..20).for_each(|_| _ = engine.poll());
        assert!(ticket.is_resolved(), "{:?}", step());
    }
}
