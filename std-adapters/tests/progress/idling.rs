//! Idle policies, and the thread itself.

use std::sync::mpsc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pinlane::progress::{BuildError, Direction, Engine, Handle, Idle, MAX_IN_FLIGHT, Step};
use rustix::thread::{CpuSet, sched_getaffinity};
use rustix::time::{ClockId, clock_gettime};

use crate::support::*;

/// Runs `look` on whichever thread drives the engine.
fn on_driver<T: Send + 'static>(engine: &Handle, look: fn() -> T) -> T {
    let (sender, seen) = mpsc::channel();
    let looks = op(move |_| sender.send(look()).map_or(Step::Idle, |()| Step::Done));
    done(engine.lane(Direction::Send).submit(looks).unwrap());
    seen.recv().unwrap()
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

/// The driving thread's share of a core over a second's wait. Load can only lower it.
fn share_of_a_core(engine: &Handle) -> f64 {
    let mut wait = engine.lane(Direction::Receive).submit(Never).unwrap();
    let (start, used) = (Instant::now(), on_driver(engine, thread_cpu_time));
    assert!(wait.wait(Duration::from_secs(1)).is_err());
    (on_driver(engine, thread_cpu_time) - used).div_duration_f64(start.elapsed())
}

#[test]
fn an_engine_with_nothing_to_poll_uses_under_one_percent_of_a_core() {
    for engine in [Engine::spawn(), Engine::inline()] {
        let share = share_of_a_core(&engine.unwrap());
        assert!(share < 0.01, "{share}");
    }
}

#[test]
fn an_engine_with_one_stalled_op_uses_under_five_percent_of_a_core() {
    for engine in [Engine::spawn().unwrap(), Engine::inline().unwrap()] {
        let _stalled = engine.lane(Direction::Send).submit(op(|_| Step::Idle)).unwrap();
        let share = share_of_a_core(&engine);
        assert!(share < 0.05, "{share}");
    }
}

#[test]
fn only_the_policies_that_say_so_sleep() {
    let at_once = Duration::ZERO;
    let sleepers = [Idle::Sleep { spin: at_once }, Idle::YieldThenSleep { awake: at_once }];
    for idle in [[Idle::Spin, Idle::Yield], sleepers].concat() {
        let engine = Engine::builder().inline().idle(idle).build().unwrap();
        let (before, mut looks) = (sleeps(), 0);
        engine.wait_until(LONG, || (looks += 1, looks > 100).1).unwrap();
        let slept = sleeps() - before;
        // A page fault can sleep too.
        assert_eq!(slept > 25, sleepers.contains(&idle), "{idle:?} slept {slept} times");

        let engine = Engine::builder().idle(idle).build().unwrap();
        assert_eq!(done(engine.lane(Direction::Send).submit(Carry(1)).unwrap()).0, 1);
    }
}

#[test]
fn the_thread_has_its_name_and_its_cpu() {
    let allowed = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu)).unwrap();
    let engine = Engine::builder().name("proxy-7").cpu(cpu).build().unwrap();
    let name = on_driver(&engine, || std::fs::read_to_string("/proc/thread-self/comm").unwrap());
    let pinned = on_driver(&engine, || sched_getaffinity(None).unwrap());
    assert_eq!((name.trim(), pinned.count(), pinned.is_set(cpu)), ("proxy-7", 1, true));
}

#[test]
fn an_inline_engine_moves_only_on_the_callers_thread() {
    let engine = Engine::inline().unwrap();
    let ticket = engine.lane(Direction::Send).submit(Carry(())).unwrap();
    thread::sleep(SHORT);
    assert!(!ticket.is_resolved());
    assert_eq!(on_driver::<ThreadId>(&engine, || thread::current().id()), thread::current().id());
}

#[test]
fn a_bad_setting_is_named() {
    let builder = Engine::builder;
    for (builder, expected) in [
        (builder().max_in_flight(0), "max_in_flight"),
        (builder().max_in_flight(MAX_IN_FLIGHT + 1), "max_in_flight"),
        (builder().max_backoff(Duration::ZERO), "max_backoff"),
        (builder().name("a\0b"), "name"),
        (builder().cpu(usize::MAX), "cpu"),
        (builder().cpu(0).inline(), "cpu"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(matches!(error, BuildError::Invalid { field, .. } if field == expected), "{error}");
    }
    let absent = builder().cpu(CpuSet::MAX_CPU - 1).build().unwrap_err();
    assert!(absent.to_string().contains("cannot pin the progress thread to CPUs [1023]"));
}
