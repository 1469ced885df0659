//! Where the real software providers need care.

use std::io::{BufRead, BufReader, ErrorKind};
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use pinlane::buffer::{Exposed, Local, Registered};
use pinlane::domain::Libfabric;
use pinlane::progress::{Direction, Engine, Options};
use pinlane::transport::{Endpoint, Transport, TransportError};
use pinlane_test_support::isolated;

use crate::job::{
    A, B, Job, PATIENCE, TAG, cause, contents, filled, finish, pattern, start, zeroed,
};
use crate::support::{SOFTWARE_PROVIDERS, real};

fn shm_files_of(pid: u32) -> usize {
    let names = fs::read_dir("/dev/shm").unwrap().map(|file| file.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with(&format!("{pid}:"))).count()
}

/// The local addresses of this process's listening TCP sockets, as `/proc/net` prints them.
fn listening_addresses() -> Vec<String> {
    let links = fs::read_dir("/proc/self/fd").unwrap();
    let ours: Vec<_> = links.filter_map(|fd| fs::read_link(fd.unwrap().path()).ok()).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>())
        .filter(|row| row[3] == "0A" && ours.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| row[1].split(':').next().unwrap().to_owned())
        .collect()
}

#[test]
fn by_default_endpoints_listen_on_loopback_only() {
    let loopback = format!("{:08X}", u32::from_ne_bytes([127, 0, 0, 1]));
    isolated(
        |_| {},
        || {
            for provider in ["tcp;ofi_rxm", "tcp", "sockets"] {
                let _transport = Transport::libfabric(&real(provider)).unwrap();
                let mut addresses = listening_addresses();
                addresses.dedup();
                assert_eq!(addresses, [&*loopback], "{provider}");
            }
        },
    );
}

#[test]
fn a_stale_key_writes_nothing() {
    for provider in SOFTWARE_PROVIDERS {
        let job = Job::new(&real(provider));
        let domains = std::slice::from_ref(job.b.domain());
        let target = zeroed::<Exposed>(&job.b, 8);
        let stale = target.remote_key(&*domains[0]).unwrap();
        job.run(job.a.write(B, &stale, filled::<Local>(&job.a, b"in time!"))).unwrap();
        // The same bytes at the same address, under the next key.
        let target = Registered::<Exposed>::new(target.into_memory().unwrap(), domains).unwrap();

        let write = job.a.write(B, &stale, filled::<Local>(&job.a, b"too late"));
        let options = Options::new().timeout(Duration::from_millis(300));
        let outcome = finish(job.engine.lane(Direction::Send).submit_with(write, options).unwrap());
        job.settle();
        assert_eq!(contents(&target), b"in time!", "{provider}");
        // The shm of 2.x drops the write, but reports success.
        assert!(outcome.is_err() || provider == "shm", "{provider}");
    }
}

#[test]
fn a_long_answer_reaches_the_rank_that_made_first_contact() {
    for provider in SOFTWARE_PROVIDERS {
        let job = Job::new(&real(provider));
        job.exchange(1).unwrap();
        let answer = job.start(job.b.send(A, TAG, filled::<Local>(&job.b, &pattern(100_000))));
        let received = job.run(job.a.recv(B, TAG, zeroed::<Local>(&job.a, 100_000))).unwrap();
        assert!(contents(received.buffer()) == pattern(100_000), "{provider}");
        finish(answer).unwrap();
    }
}

#[test]
fn an_early_message_is_truncated_with_an_error_and_its_excess_is_not_kept() {
    let spilled_kib = || {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let mut words = maps.split("\nSize:").map(str::split_whitespace);
        let spill = words.find(|words| words.clone().next() == Some("1048576")).unwrap();
        spill.skip_while(|word| *word != "Rss:").nth(1).unwrap().to_owned()
    };
    let truncate = |job: &Job, len| {
        let send = job.start(job.a.send(B, TAG, filled::<Local>(&job.a, &vec![7; len])));
        job.settle();
        let failure = job.run(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 5))).unwrap_err();
        assert_eq!(*cause(&failure), TransportError::Truncated { capacity: 5 });
        finish(send).unwrap();
        job.exchange(5).unwrap();
    };
    isolated(
        |_| {},
        || {
            for provider in SOFTWARE_PROVIDERS {
                let job = Job::new(&real(provider));
                [6, 6, 3000, 50_000, 500_000].into_iter().for_each(|len| truncate(&job, len));
                assert_eq!(spilled_kib(), "0", "{provider}");
            }
        },
    );
}

#[test]
fn an_idle_thread_sleeps_on_tcps_descriptor() {
    // Each other thread's state, with its count of context switches.
    let others = || {
        let me = fs::canonicalize("/proc/thread-self").unwrap();
        let threads = fs::read_dir(me.parent().unwrap()).unwrap().map(|task| task.unwrap().path());
        let others = threads.filter(|thread| *thread != me);
        // The rest of the file has the whole process's memory use, which our own reading can change.
        let is_its_own = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
        let statuses = others.map(|thread| fs::read_to_string(thread.join("status")).unwrap());
        statuses.map(|status| status.lines().filter(is_its_own).collect()).collect::<Vec<String>>()
    };
    isolated(
        |_| {},
        || {
            let job = Job::on(Engine::spawn().unwrap(), &real("tcp;ofi_rxm")).unwrap();
            job.exchange(500_000).unwrap();
            let is_asleep = || {
                let before = others();
                thread::sleep(Duration::from_millis(100));
                before.iter().all(|status| status.contains("sleeping")) && others() == before
            };
            assert!((0..300).any(|_| is_asleep()), "the thread kept waking");
            job.exchange(500_000).unwrap();
        },
    );
}

#[test]
fn closing_removes_the_shm_files() {
    isolated(
        |_| {},
        || {
            let job = Job::new(&real("shm"));
            job.exchange(100_000).unwrap();
            assert_eq!(shm_files_of(process::id()), 2);
            // Buffers and domains may outlive the endpoints.
            let _buffer = zeroed::<Local>(&job.a, 1);
            drop(job);
            assert_eq!(shm_files_of(process::id()), 0);

            drop(Transport::libfabric(&real("shm")).unwrap());
            assert_eq!(shm_files_of(process::id()), 0);
        },
    );
}

#[test]
fn the_shm_file_of_a_killed_process_can_be_removed() {
    const VICTIM: &str = "PINLANE_TEST_VICTIM";
    if env::var_os(VICTIM).is_some() {
        let _transport = Transport::libfabric(&real("shm")).unwrap();
        println!("\nready");
        return thread::sleep(PATIENCE);
    }
    let mut victim = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(VICTIM, "1")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "ready"));
    let while_alive = Libfabric::remove_files_of(victim.id()).map_err(|error| error.kind());
    victim.kill().unwrap();
    victim.wait().unwrap();

    assert_eq!(while_alive, Err(ErrorKind::ResourceBusy));
    assert_eq!(Libfabric::remove_files_of(victim.id()).unwrap(), 1);
    assert_eq!(shm_files_of(victim.id()), 0);
}

#[test]
fn an_shm_endpoint_survives_the_closing_of_its_peer_in_the_same_process() {
    let Job { a, b, engine } = Job::new(&real("shm"));
    finish(start(&engine, b.send(A, TAG, filled::<Local>(&b, b"goodbye")))).unwrap();
    drop(b);
    while engine.poll() {}
    // The provider would fault on either of these if the peer's queues had been unmapped.
    finish(start(&engine, a.send(B, TAG, zeroed::<Local>(&a, 1)))).ok();
    let received = finish(start(&engine, a.recv(B, TAG, zeroed::<Local>(&a, 7)))).unwrap();
    assert_eq!(contents(received.buffer()), b"goodbye");
}

#[test]
fn an_shm_peer_that_closed_before_first_contact_is_lost() {
    let engine = Engine::inline().unwrap();
    let [a, b] = [(); 2].map(|()| Transport::libfabric(&real("shm")).unwrap());
    let addresses = [a.address(), b.address()];
    drop(b);
    let a = Endpoint::with_addresses(&engine, a, A, &addresses).unwrap();
    let failure = finish(start(&engine, a.send(B, TAG, zeroed::<Local>(&a, 1)))).unwrap_err();
    assert_eq!(*cause(&failure), TransportError::PeerLost);
}

#[test]
fn a_long_shm_send_may_be_posted_before_its_neighbour_has_polled() {
    let (ours, theirs) = (Engine::inline().unwrap(), Engine::inline().unwrap());
    let [a, b] = [(); 2].map(|()| Transport::libfabric(&real("shm")).unwrap());
    let addresses = [a.address(), b.address()];
    let a = Endpoint::with_addresses(&ours, a, A, &addresses).unwrap();
    let sent = start(&ours, a.send(B, TAG, filled::<Local>(&a, &pattern(100_000))));
    ours.poll();
    let b = Endpoint::with_addresses(&theirs, b, B, &addresses).unwrap();
    (0..10).for_each(|_| _ = ours.poll());

    let received = start(&theirs, b.recv(A, TAG, zeroed::<Local>(&b, 100_000)));
    let both_done = || !theirs.poll() && sent.is_resolved() && received.is_resolved();
    ours.wait_until(PATIENCE, both_done).unwrap();
    assert!(contents(finish(received).unwrap().buffer()) == pattern(100_000));
}

#[test]
fn an_shm_read_that_the_peer_may_still_serve_keeps_its_buffer_past_the_close() {
    let (ours, theirs) = (Engine::inline().unwrap(), Engine::inline().unwrap());
    let [a, b] = [(); 2].map(|()| Transport::libfabric(&real("shm")).unwrap());
    let addresses = [a.address(), b.address()];
    let a = Endpoint::with_addresses(&ours, a, A, &addresses).unwrap();
    let b = Endpoint::with_addresses(&theirs, b, B, &addresses).unwrap();
    let target = zeroed::<Exposed>(&b, 100_000);
    let key = target.remote_key(&**b.domain()).unwrap();
    let first = start(&ours, a.read(B, &key, zeroed::<Local>(&a, 100_000)));
    ours.wait_until(PATIENCE, || !theirs.poll() && first.is_resolved()).unwrap();

    let unanswered = start(&ours, a.read(B, &key, zeroed::<Local>(&a, 100_000)));
    while ours.poll() {}
    ours.abort();
    assert!(finish(unanswered).unwrap_err().op.is_none());
}
