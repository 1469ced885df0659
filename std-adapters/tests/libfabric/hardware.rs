//! What the table of behaviour says of hardware providers, against the double's imitation of each.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use pinlane::buffer::{Buffer, Exposed, Local, Registered};
use pinlane::domain::{ProviderBehaviour, RemoteKey};
use pinlane::memory::Vendor;
use pinlane::progress::Engine;
use pinlane::transport::{Endpoint, Transport, TransportError};
use pinlane_libfabric_sys as sys;
use pinlane_test_support::{LibfabricDouble, isolated, isolated_rounds, listener};

use crate::job::{A, B, Job, PATIENCE, TAG, cause, contents, filled, finish, start, zeroed};
use crate::support::{device_page, on, open};

/// A key of rank `B` whose memory has been deregistered.
fn stale_key(job: &Job) -> RemoteKey {
    zeroed::<Exposed>(&job.b, 8).remote_key(&**job.b.domain()).unwrap()
}

#[test]
fn the_api_asked_for_is_new_enough_for_efas_rdma_and_no_newer_than_the_library() {
    let double = LibfabricDouble::load();
    open(&on(&double, "efa").device_memory(true));
    double.set_version(1, 16);
    open(&on(&double, "efa"));
}

#[test]
fn a_stale_key_is_remote_access_whatever_the_hardware_calls_it() {
    for provider in ["verbs", "efa", "cxi"] {
        let double = LibfabricDouble::load();
        let job = Job::new(&on(&double, provider));
        let key = stale_key(&job);
        let write = job.run(job.a.write(B, &key, zeroed::<Local>(&job.a, 8))).unwrap_err();
        let read = job.run(job.a.read(B, &key, zeroed::<Local>(&job.a, 8))).unwrap_err();
        assert_eq!([cause(&write), cause(&read)], [&TransportError::RemoteAccess; 2], "{provider}");
    }
}

#[test]
fn a_peer_that_has_gone_is_lost_whatever_the_hardware_calls_it() {
    for provider in ["verbs", "efa", "cxi"] {
        let double = LibfabricDouble::load();
        let Job { a, b, engine } = Job::new(&on(&double, provider));
        drop(b);
        while engine.poll() {}
        let send = finish(start(&engine, a.send(B, TAG, zeroed::<Local>(&a, 5000)))).unwrap_err();
        assert_eq!(*cause(&send), TransportError::PeerLost, "{provider}");
    }
}

#[test]
fn the_efa_target_of_a_stale_key_logs_it_and_carries_on() {
    isolated(
        |_| {},
        || {
            let heard = Arc::new(AtomicUsize::new(0));
            let count = Arc::clone(&heard);
            let subscriber = listener(
                |event| event.target().ends_with("libfabric::events"),
                move |_| _ = count.fetch_add(1, Ordering::Relaxed),
            );
            tracing::subscriber::set_global_default(subscriber).unwrap();
            let double = LibfabricDouble::load();
            let job = Job::new(&on(&double, "efa"));
            job.run(job.a.write(B, &stale_key(&job), zeroed::<Local>(&job.a, 8))).unwrap_err();
            job.engine.wait_until(PATIENCE, || heard.load(Ordering::Relaxed) == 1).unwrap();
            job.exchange(5000).unwrap();
        },
    );
}

#[test]
fn efa_truncates_a_long_message_from_its_own_host() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "efa"));
    let send = job.start(job.a.send(B, TAG, zeroed::<Local>(&job.a, 50_000)));
    let failure = job.run(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 8))).unwrap_err();
    assert_eq!(*cause(&failure), TransportError::Truncated { capacity: 8 });
    finish(send).unwrap();
}

#[test]
fn an_efa_whose_shm_cannot_be_turned_off_keeps_what_a_peer_may_still_copy() {
    let double = LibfabricDouble::load();
    double.set_version(1, 20);
    let job = Job::new(&on(&double, "efa"));
    let _send = job.start(job.a.send(B, TAG, zeroed::<Local>(&job.a, 8000)));
    job.settle();
    assert_eq!(job.engine.shutdown(Duration::ZERO).unwrap_err().leaked, 1);
    assert!(double.into_leaks().contains(&"mr".to_owned()));
}

#[test]
fn an_error_that_efa_repeats_fails_no_other_transfer() {
    let double = LibfabricDouble::load();
    double.set_version(2, 3);
    let job = Job::new(&on(&double, "efa"));
    let target = zeroed::<Exposed>(&job.b, 8);
    let key = target.remote_key(&**job.b.domain()).unwrap();
    job.run(job.a.write(B, &stale_key(&job), zeroed::<Local>(&job.a, 8))).unwrap_err();

    double.stall(true);
    let next = job.start(job.a.write(B, &key, filled::<Local>(&job.a, b"innocent")));
    job.settle();
    assert_eq!(double.repeat_errors(), 1);
    job.settle();
    assert!(!next.is_resolved());
    double.stall(false);
    finish(next).unwrap();
    assert_eq!(contents(&target), b"innocent");
}

#[test]
fn an_efa_key_that_is_wider_than_stated_reaches_gpu_memory() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "efa").device_memory(true));
    let (page, domain) = (device_page(&double, Vendor::Cuda), job.b.domain());
    let target = Registered::<Exposed>::new(page, std::slice::from_ref(domain)).unwrap();
    let key = domain.unpack_key(&domain.pack_key(&target.remote_key(&**domain).unwrap())).unwrap();
    assert!(key.token().len() > domain.info().key_size);
    job.run(job.a.write(B, &key, filled::<Local>(&job.a, b"wide"))).unwrap();
    let mut bytes = [0; 4];
    target.copy_out(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"wide");
}

#[test]
fn a_fault_is_warned_of_until_the_environment_avoids_it() {
    const VARIABLE: &str = "FI_MR_CACHE_MAX_COUNT";
    isolated_rounds(
        |command, round| _ = command.env(VARIABLE, ["1000", "0"][round]),
        |round| {
            let mut faults = ProviderBehaviour::of("verbs;ofi_rxm", (2, 6)).faults();
            let fault = faults.find(|fault| fault.name() == "cache-keeps-keys");
            let names_the_cure = fault.map(|fault| fault.to_string().contains(VARIABLE));
            assert_eq!(names_the_cure, [Some(true), None][round]);
            round == 0
        },
    );
}

#[test]
fn cxi_chooses_the_size_of_its_hardware_queues() {
    let double = LibfabricDouble::load();
    open(&on(&double, "cxi"));
    assert_eq!(double.hardware_events(), 131_072);
}

#[test]
fn an_idle_thread_does_not_sleep_on_psm3s_silent_descriptor() {
    let double = LibfabricDouble::load();
    let idle = Engine::spawn().unwrap();
    let [a, b] = [(); 2].map(|()| Transport::libfabric(&on(&double, "psm3")).unwrap());
    let (addresses, ours) = ([a.address(), b.address()], Engine::inline().unwrap());
    let a = Endpoint::with_addresses(&ours, a, A, &addresses).unwrap();
    let b = Endpoint::with_addresses(&idle, b, B, &addresses).unwrap();
    let target = filled::<Exposed>(&b, b"awake");
    let key = target.remote_key(&**b.domain()).unwrap();
    thread::sleep(Duration::from_millis(100));
    let read = finish(start(&ours, a.read(B, &key, zeroed::<Local>(&a, 5)))).unwrap();
    assert_eq!((contents(read.buffer()), double.calls("fi_trywait")), (b"awake".to_vec(), 0));
}

#[test]
fn a_failure_to_set_up_efas_endpoint_is_named_and_leaves_nothing_open() {
    for call in ["fi_eq_open", "fi_setopt"] {
        let double = LibfabricDouble::load();
        double.fail(call, 1, sys::FI_EIO);
        let error = Transport::libfabric(&on(&double, "efa")).unwrap_err();
        assert!(error.to_string().contains(call), "{error}");
    }
}
