//! Living in somebody's process: forks and signals.

use std::fmt::Display;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, mem, ptr};

use pinlane::progress::{
    Activity, Direction, Engine, OpError, Options, Refusal, Sleep, Source, Step, Token, WaitError,
    Wakeups,
};
use pinlane_test_support::{in_a_forked_child, isolated};

use crate::support::*;

const FOREVER: Duration = Duration::MAX;

/// Raises its flag if it is closed or dropped.
#[derive(Debug, Default)]
struct Watched(Flag);

impl Source for Watched {
    fn poll(&mut self, _: &mut Wakeups<'_>) -> Activity {
        Activity::Idle
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        Sleep::Indefinitely
    }

    fn close(&mut self) {
        self.0.raise();
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.raise();
    }
}

#[track_caller]
fn assert_names_the_fork(error: impl Display) {
    assert!(error.to_string().contains("fork"), "{error}");
}

/// How many `write` calls this process has made. Ringing an eventfd is one.
fn writes() -> String {
    let counts = fs::read_to_string("/proc/self/io").unwrap();
    counts.lines().find(|line| line.starts_with("syscw")).unwrap().into()
}

#[test]
fn a_forked_child_gets_errors_from_an_inherited_engine_and_its_drops_do_nothing() {
    let test = |builder: pinlane::progress::EngineBuilder, shuts_down: bool| {
        let (engine, touched) = (builder.build().unwrap(), Flag::default());
        engine.attach(Watched(touched.clone())).unwrap();
        let (handle, lane, counter) =
            (engine.clone(), engine.lane(Direction::Send), engine.counter());
        let watched = || Carry(Watched(touched.clone()));
        let finished = lane.submit(watched()).unwrap();
        let held = lane.submit_with(watched(), Options::new().hold(&counter, 1)).unwrap();
        let mut batches = [handle.batch(), handle.batch()];
        let staged = batches.each_mut().map(|batch| batch.push(&lane, watched()).unwrap());
        engine.wait_until(LONG, || finished.is_resolved()).unwrap();
        std::thread::sleep(SHORT);

        let mut inherited = Some((engine.submitter(), engine, finished, held, batches));
        in_a_forked_child(|| {
            let (mut submitter, engine, finished, mut held, [mut batch, other]) =
                inherited.take().unwrap();
            let writes_before = writes();
            let patient = Options::new().wait_for_room(FOREVER);
            for lane in [&lane, &engine.lane(Direction::Receive)] {
                let refusal = lane.submit_with(Never, patient).unwrap_err().reason;
                assert!(matches!(refusal, Refusal::Forked));
            }
            assert_names_the_fork(lane.submit_then(Never, patient, drop).unwrap_err());
            assert_names_the_fork(submitter.submit(&lane, Never).unwrap_err());
            assert_names_the_fork(batch.push(&lane, Never).unwrap_err());
            assert_names_the_fork(batch.commit().unwrap_err());
            assert_names_the_fork(engine.attach(Watched::default()).unwrap_err());
            assert_names_the_fork(engine.wait_until(FOREVER, || false).unwrap_err());
            assert_names_the_fork(engine.drain(FOREVER).unwrap_err());
            assert_names_the_fork(engine.snapshot(FOREVER).unwrap_err());
            assert_names_the_fork(engine.audit(FOREVER).unwrap_err());
            assert_eq!(held.wait(FOREVER).unwrap_err(), WaitError::Forked);
            counter.release(1);
            held.cancel();
            engine.wake(Token::from_bits(0));
            engine.abort();
            assert!(!engine.poll());
            assert!(matches!(held.try_wait().unwrap().unwrap_err().error, OpError::Forked));
            drop((submitter, finished, held, other));
            match shuts_down {
                true => assert_names_the_fork(engine.shutdown(FOREVER).unwrap_err()),
                false => drop(engine),
            }
            assert!(!touched.is_up());
            assert_eq!(writes(), writes_before);

            in_both_modes(|builder| {
                let own = builder.build().unwrap();
                done(own.lane(Direction::Send).submit(Carry(())).unwrap());
            });
        });

        let (_submitter, _engine, finished, held, batches) = inherited.unwrap();
        counter.release(1);
        batches.into_iter().for_each(|batch| batch.commit().unwrap());
        [finished, held].into_iter().chain(staged).for_each(|ticket| drop(done(ticket)));
    };
    let body =
        || [false, true].into_iter().for_each(|it| in_both_modes(|builder| test(builder, it)));
    isolated(|_| {}, body);
}

fn is_blocked(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid set, and with no new set the call only writes the old one.
    unsafe {
        let mut mask = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
        libc::sigismember(&mask, signal) == 1
    }
}

#[test]
fn the_thread_blocks_asynchronous_signals_and_its_spawners_mask_is_kept() {
    use libc::{SIGBUS, SIGCHLD, SIGINT, SIGPROF, SIGSEGV, SIGTERM, SIGUSR1};
    let signals = [SIGINT, SIGTERM, SIGUSR1, SIGCHLD, libc::SIGRTMIN(), SIGSEGV, SIGBUS, SIGPROF];
    let before = signals.map(is_blocked);
    let (engine, (sender, seen)) = (Engine::spawn().unwrap(), mpsc::channel());
    assert_eq!(signals.map(is_blocked), before);
    let looks =
        op(move |_| sender.send(signals.map(is_blocked)).map_or(Step::Idle, |()| Step::Done));
    done(engine.lane(Direction::Send).submit(looks).unwrap());
    assert_eq!(seen.recv().unwrap(), [true, true, true, true, true, false, false, false]);
}

#[test]
fn a_program_that_blocks_a_signal_after_spawning_an_engine_can_wait_for_it() {
    // The child has none of the harness's threads, which would take the signal.
    let body = || {
        let _engine = Engine::spawn().unwrap();
        let patience = libc::timespec { tv_sec: 20, tv_nsec: 0 };
        // SAFETY: all zeros is a valid set, the pointers are to locals, and the process is ours.
        unsafe {
            let mut set = mem::zeroed();
            libc::sigaddset(&mut set, libc::SIGUSR1);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
            libc::kill(libc::getpid(), libc::SIGUSR1);
            assert_eq!(libc::sigtimedwait(&set, ptr::null_mut(), &patience), libc::SIGUSR1);
        }
    };
    isolated(|_| {}, || in_a_forked_child(body));
}
