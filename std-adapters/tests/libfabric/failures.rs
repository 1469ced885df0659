//! Failing calls and completions.

use std::collections::BTreeSet;

use pinlane::buffer::{Exposed, Local, leaked_bytes};
use pinlane::domain::{DomainError, LibfabricOptions};
use pinlane::progress::{Direction, Engine, Op, OpError};
use pinlane::transport::TransportError;
use pinlane_libfabric_sys as sys;
use pinlane_test_support::{LibfabricDouble, error_log, isolated};

use crate::job::{A, B, Fallible, Job, PATIENCE, TAG, cause, contents, finish, try_filled, zeroed};
use crate::support::{call_and_code, on};

fn provider_error(error: &TransportError) -> &DomainError {
    match error {
        TransportError::Provider(error) => error,
        other => panic!("not the provider's own error: {other}"),
    }
}

#[test]
fn an_error_completion_fails_its_own_op_and_gives_the_buffer_back() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "verbs"));
    let target = zeroed::<Exposed>(&job.b, 8);
    let key = target.remote_key(&**job.b.domain()).unwrap();
    let write_failing_with = |code| {
        double.fail_next_completion(code);
        let failure = job.run(job.a.write(B, &key, zeroed::<Local>(&job.a, 8))).unwrap_err();
        assert!(failure.op.is_some());
        cause(&failure).clone()
    };
    assert_eq!(write_failing_with(sys::FI_EACCES), TransportError::RemoteAccess);
    assert_eq!(write_failing_with(sys::FI_ENOTCONN), TransportError::PeerLost);
    let other = write_failing_with(sys::FI_ECRC);
    assert_eq!(call_and_code(provider_error(&other)), ("fi_writemsg", sys::FI_ECRC));
    assert!(other.to_string().contains("the device's code 77 as FI_ECRC"), "{other}");
    job.exchange(1000).unwrap();
}

#[test]
fn a_message_that_is_too_long_is_truncated_with_an_error() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "efa-direct"));
    job.run(job.a.send(B, TAG, zeroed::<Local>(&job.a, 9))).unwrap();
    let failure = job.run(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 8))).unwrap_err();
    assert_eq!(*cause(&failure), TransportError::Truncated { capacity: 8 });
}

#[test]
fn an_inject_that_fails_later_spoils_nothing_else() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "verbs"));
    double.fail_next_completion(sys::FI_ENOTCONN);
    job.run(job.a.send(B, TAG, zeroed::<Local>(&job.a, 1))).unwrap();
    job.engine.wait_until(PATIENCE, || double.calls("fi_cq_readerr") == 1).unwrap();
    job.exchange(2).unwrap();
}

#[test]
fn an_overrun_queue_is_fatal_and_resolves_everything() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "verbs"));
    let receive = job.start(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 1)));
    job.settle();
    double.fail("fi_cq_read", 1, sys::FI_EOVERRUN);
    let failure = finish(receive).unwrap_err();
    assert!(matches!(failure.error, OpError::Fatal(_)), "{}", failure.error);
    assert_eq!(call_and_code(provider_error(cause(&failure))), ("fi_cq_read", sys::FI_EOVERRUN));
}

#[test]
fn eagain_and_eintr_are_tried_again() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "verbs"));
    for (call, code, len) in [
        ("fi_tinject", sys::FI_EAGAIN, 1),
        ("fi_tsend", sys::FI_EAGAIN, 1000),
        ("fi_trecv", sys::FI_EAGAIN, 1000),
        ("fi_cq_read", sys::FI_EINTR, 1000),
    ] {
        double.fail(call, 3, code);
        job.exchange(len).unwrap();
        assert_eq!(double.failed_call().as_deref(), Some(call));
    }
}

fn try_run<O: Op>(job: &Job, op: O) -> Fallible<O> {
    let ticket = job.engine.lane(Direction::Send).submit(op).map_err(|refused| refused.reason)?;
    Ok(finish(ticket).map_err(|failure| failure.error)?)
}

/// Makes every call that the adapter knows, but for `fi_trywait`.
fn whole_life(options: &LibfabricOptions) -> Fallible {
    let job = Job::on(Engine::inline()?, options)?;
    job.exchange(1)?;
    job.exchange(5000)?;
    let target = try_filled::<Exposed>(&job.b, b"before")?;
    let key = target.remote_key(&**job.b.domain())?;
    try_run(&job, job.a.write(B, &key, try_filled::<Local>(&job.a, b"after!")?))?;
    let read = try_run(&job, job.a.read(B, &key, try_filled::<Local>(&job.a, b"      ")?))?;
    assert_eq!(contents(read.buffer()), b"after!");
    let never_sent = job.b.recv(A, TAG, try_filled::<Local>(&job.b, b" ")?);
    let _pending = job.engine.lane(Direction::Receive).submit(never_sent).map_err(|r| r.reason)?;
    job.settle();
    Ok(())
}

/// What may stay open because this call failed: the object, and what it was opened on.
fn excused_by(call: &str) -> &'static [&'static str] {
    match call {
        "fi_close(fabric)" => &["fabric", "info"],
        "fi_close(domain)" => &["domain", "fabric", "info"],
        "fi_close(av)" => &["av", "domain", "fabric", "info"],
        "fi_close(cq)" => &["cq", "domain", "fabric", "info"],
        "fi_close(ep)" | "fi_close(mr)" => &["av", "cq", "domain", "ep", "fabric", "info", "mr"],
        _ => &[],
    }
}

#[test]
fn failing_each_call_in_turn_leaks_only_what_is_reported() {
    // The log and the count of leaked bytes belong to the whole process.
    isolated(
        |_| {},
        || {
            let (subscriber, errors) = error_log();
            tracing::subscriber::set_global_default(subscriber).unwrap();
            let mut failed = BTreeSet::new();
            for provider in ["verbs", "cxi"] {
                for skip in 0.. {
                    let double = LibfabricDouble::load();
                    let leaked_before = leaked_bytes();
                    double.fail_after(skip, sys::FI_EIO);
                    let outcome = whole_life(&on(&double, provider));
                    let logged: Vec<_> = errors.try_iter().collect();
                    let Some(call) = double.failed_call() else {
                        outcome.unwrap();
                        break;
                    };
                    let place = format!("{provider}, call {skip}, {call}: {outcome:?} {logged:?}");
                    check_report(&call, &outcome, &logged, &place);
                    let lost_memory = leaked_bytes() > leaked_before;
                    assert_eq!(lost_memory, call == "fi_close(mr)", "{place}");

                    // With bound regions, a receive that cannot be withdrawn pins its endpoint.
                    let undrained = logged.iter().any(|line| line.contains("withdrawing"));
                    assert!(!undrained || provider == "cxi", "{place}");
                    let excused = excused_by(if undrained { "fi_close(ep)" } else { &call });
                    let leaks = double.into_leaks();
                    assert!(
                        leaks.iter().all(|kind| excused.contains(&&**kind)),
                        "{place} {leaks:?}"
                    );
                    failed.insert(call);
                }
            }
            let failed = failed.into_iter().collect::<Vec<_>>().join(" ");
            assert_eq!(
                failed,
                "fi_av_insert fi_av_open fi_cancel fi_close(av) fi_close(cq) fi_close(domain) \
                 fi_close(ep) fi_close(fabric) fi_close(mr) fi_control fi_cq_open fi_cq_read \
                 fi_cq_readerr fi_domain fi_dupinfo fi_enable fi_endpoint fi_ep_bind fi_fabric \
                 fi_freeinfo fi_getinfo fi_getname fi_mr_bind fi_mr_enable fi_mr_regattr fi_read \
                 fi_tinject fi_trecv fi_tsend fi_writemsg"
            );
        },
    );
}

/// The caller hears of the failure by the call's name, or the log does if no caller is left.
fn check_report(call: &str, outcome: &Fallible, logged: &[String], place: &str) {
    let name = call.split('(').next().unwrap();
    match (name, outcome) {
        ("fi_close", _) => assert!(logged.iter().any(|line| line.contains(name)), "{place}"),
        (_, Err(error)) if error.to_string().contains(name) => {}
        // One cannot fail, and the others can strike as the job ends, when nobody is waiting.
        ("fi_freeinfo" | "fi_cancel" | "fi_cq_read" | "fi_cq_readerr" | "fi_trecv", Ok(())) => {}
        // A fatal error refuses later work without repeating itself.
        ("fi_cq_read", Err(_)) => {}
        _ => panic!("not reported: {place}"),
    }
}
