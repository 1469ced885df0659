//! What a forked child may do with libfabric objects, and what providers' threads do with signals.

use std::sync::mpsc;
use std::{fs, process, thread};

use pinlane::buffer::{Exposed, Local};
use pinlane::domain::Libfabric;
use pinlane::progress::{Direction, Engine};
use pinlane::transport::{Endpoint, Transport};
use pinlane_libfabric_sys as sys;
use pinlane_test_support::{LibfabricDouble, in_a_forked_child, isolated};

use crate::job::{A, B, Job, PATIENCE, TAG, contents, filled, finish, zeroed};
use crate::support::{SOFTWARE_PROVIDERS, expose, on, open, real, register};

fn names_the_fork(error: impl ToString) {
    assert!(error.to_string().contains("fork"), "{}", error.to_string());
}

#[test]
fn a_child_that_drops_everything_and_exits_leaves_its_parent_working() {
    isolated(
        |_| {},
        || {
            for provider in SOFTWARE_PROVIDERS {
                let job = Job::new(&real(provider));
                job.exchange(100_000).unwrap();
                let target = zeroed::<Exposed>(&job.b, 5);
                let key = target.remote_key(&**job.b.domain()).unwrap();
                let unconnected = [(); 2].map(|()| Transport::libfabric(&real(provider)).unwrap());
                let mut everything = Some((job, target, unconnected));
                in_a_forked_child(|| {
                    drop(everything.take());
                    // This runs libfabric's own destructors.
                    process::exit(0);
                });

                let (job, target, [a, b]) = everything.unwrap();
                job.exchange(100_000).unwrap();
                job.run(job.a.write(B, &key, filled::<Local>(&job.a, b"alive"))).unwrap();
                assert_eq!(contents(&target), b"alive", "{provider}");
                let (addresses, engine) = ([a.address(), b.address()], Engine::inline().unwrap());
                let a = Endpoint::with_addresses(&engine, a, A, &addresses).unwrap();
                let b = Endpoint::with_addresses(&engine, b, B, &addresses).unwrap();
                Job { a, b, engine }.exchange(100_000).unwrap();
            }
        },
    );
}

#[test]
fn a_child_makes_no_call_on_what_it_inherited_and_is_told_why() {
    const CALLS: [&str; 8] = [
        "fi_mr_regattr",
        "fi_av_insert",
        "fi_tinject",
        "fi_cq_read",
        "fi_close(mr)",
        "fi_close(ep)",
        "fi_close(domain)",
        "fi_freeinfo",
    ];
    isolated(
        |_| {},
        || {
            let double = LibfabricDouble::load();
            let transport = Transport::libfabric(&on(&double, "verbs")).unwrap();
            let buffer = register::<Local>(transport.domain(), 8).unwrap();
            let mut inherited = Some((transport, buffer));
            in_a_forked_child(|| {
                let before = CALLS.map(|call| double.calls(call));
                let (transport, buffer) = inherited.take().unwrap();
                names_the_fork(register::<Local>(transport.domain(), 8).unwrap_err());
                let (addresses, engine) = ([transport.address()], Engine::inline().unwrap());
                match Endpoint::with_addresses(&engine, transport, A, &addresses) {
                    Ok(a) => match engine.lane(Direction::Send).submit(a.send(A, TAG, buffer)) {
                        Ok(send) => names_the_fork(finish(send).unwrap_err().error),
                        Err(refused) => names_the_fork(refused.reason),
                    },
                    Err(error) => names_the_fork(error),
                }
                drop(engine);
                assert_eq!(CALLS.map(|call| double.calls(call)), before);
            });
        },
    );
}

#[test]
fn a_child_does_not_wait_for_a_domains_lock_that_another_thread_held() {
    isolated(
        |_| {},
        || {
            let double = LibfabricDouble::load();
            double.limit_threading(sys::FI_THREAD_DOMAIN);
            let libfabric = Libfabric::open(&on(&double, "verbs")).unwrap();
            let domain = libfabric.clone() as _;
            let mut buffer = Some(expose(&domain));
            let ((locked, is_locked), (release, released)) = (mpsc::channel(), mpsc::channel());
            thread::scope(|scope| {
                let libfabric = &libfabric;
                scope.spawn(move || {
                    libfabric.exclusively(|| (locked.send(()), released.recv_timeout(2 * PATIENCE)))
                });
                is_locked.recv().unwrap();
                in_a_forked_child(|| {
                    names_the_fork(register::<Local>(&domain, 8).unwrap_err());
                    drop(buffer.take());
                    libfabric.exclusively(|| ());
                });
                release.send(()).unwrap();
            });
        },
    );
}

#[test]
fn a_child_opens_transports_of_its_own() {
    isolated(
        |_| {},
        || {
            for provider in SOFTWARE_PROVIDERS {
                let parents = Job::new(&real(provider));
                parents.exchange(100_000).unwrap();
                in_a_forked_child(|| Job::new(&real(provider)).exchange(100_000).unwrap());
                parents.exchange(100_000).unwrap();
            }
        },
    );
}

#[test]
fn a_fork_in_the_middle_of_another_threads_opening_is_named_in_the_child() {
    isolated(
        |_| {},
        || {
            let double = LibfabricDouble::load();
            let options = on(&double, "verbs");
            let fork = || {
                in_a_forked_child(|| {
                    names_the_fork(Transport::libfabric(&options).unwrap_err());
                    names_the_fork(Libfabric::providers(&options).unwrap_err());
                });
            };
            double.while_held_in("fi_domain", || drop(open(&options)), fork);
            open(&options);
        },
    );
}

#[test]
fn a_providers_threads_block_asynchronous_signals() {
    let threads = || fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let blocks = |thread: &std::path::Path, signal: i32| {
        let status = fs::read_to_string(thread.join("status")).unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal - 1) & 1 == 1
    };
    isolated(
        |_| {},
        || {
            let ours: Vec<_> = threads().collect();
            let job = Job::new(&real("sockets"));
            job.exchange(100_000).unwrap();
            let theirs: Vec<_> = threads().filter(|thread| !ours.contains(thread)).collect();
            assert!(!theirs.is_empty());
            for signal in [libc::SIGUSR1, libc::SIGTERM, libc::SIGCHLD, libc::SIGRTMIN()] {
                assert!(theirs.iter().all(|thread| blocks(thread, signal)), "signal {signal}");
                assert!(!blocks("/proc/thread-self".as_ref(), signal), "signal {signal}");
            }
        },
    );
}
