//! Moving data under the rules of verbs, efa and cxi, which the double enforces.

use std::thread;
use std::time::Duration;

use pinlane::buffer::{Buffer, Device, Exposed, Local, Registered};
use pinlane::memory::Vendor;
use pinlane::progress::{Direction, Engine, OpError};
use pinlane::transport::{Endpoint, Tag, TransportError};
use pinlane_libfabric_sys as sys;
use pinlane_test_support::LibfabricDouble;

use crate::job::{A, B, Job, PATIENCE, TAG, cause, contents, filled, finish, pattern, zeroed};
use crate::support::{device_page, expose, on, on_each_hardware};

#[test]
fn messages_are_injected_exactly_up_to_the_providers_limit() {
    for (provider, limit) in [("verbs", 192), ("efa", 4096), ("cxi", 192)] {
        let double = LibfabricDouble::load();
        let job = Job::new(&on(&double, provider));
        for len in [0, 1, limit, limit + 1, 100_000] {
            job.exchange(len).unwrap();
        }
        assert_eq!((double.calls("fi_tinject"), double.calls("fi_tsend")), (3, 2), "{provider}");
    }
}

#[test]
fn efa_directs_limits_refuse_long_messages_and_split_long_writes() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "efa-direct"));
    for len in [0, 1, 8192] {
        job.exchange(len).unwrap();
    }
    assert_eq!(double.calls("fi_tinject"), 0);
    let failure = job.run(job.a.send(B, TAG, zeroed::<Local>(&job.a, 8193))).unwrap_err();
    assert_eq!(*cause(&failure), TransportError::MessageTooLong { len: 8193, limit: 8192 });

    let target = zeroed::<Exposed>(&job.b, 20_000);
    let key = target.remote_key(&**job.b.domain()).unwrap();
    job.run(job.a.write(B, &key, filled::<Local>(&job.a, &pattern(20_000)))).unwrap();
    assert_eq!((contents(&target), double.calls("fi_writemsg")), (pattern(20_000), 3));
}

#[test]
fn reads_and_writes_land_at_their_offset_with_addresses_or_without() {
    on_each_hardware(|double, provider| {
        let job = Job::new(&on(double, provider));
        let target = zeroed::<Exposed>(&job.b, 300);
        let key = target.remote_key(&**job.b.domain()).unwrap();
        let source = filled::<Local>(&job.a, &pattern(100));
        job.run(job.a.write(B, &key.slice(150, 100).unwrap(), source)).unwrap();
        assert_eq!(contents(&target), [vec![0; 150], pattern(100), vec![0; 50]].concat());

        let room = zeroed::<Local>(&job.a, 20).slice(10..).unwrap();
        let read = job.run(job.a.read(B, &key.slice(160, 10).unwrap(), room)).unwrap();
        assert_eq!(contents(read.buffer()), pattern(20)[10..]);
    });
}

#[test]
fn device_memory_moves_by_descriptor_and_is_never_injected() {
    on_each_hardware(|double, provider| {
        let job = Job::new(&on(double, provider).device_memory(true));
        let on_gpu = |at: &Endpoint, vendor| {
            let page = device_page(double, vendor);
            Registered::<Device>::new(page, std::slice::from_ref(at.domain())).unwrap()
        };
        let mut sent = on_gpu(&job.a, Vendor::Cuda).slice(..16).unwrap();
        sent.copy_in(0, &pattern(16)).unwrap();
        let receive = job.start(job.b.recv(A, TAG, on_gpu(&job.b, Vendor::Hip)));
        job.run(job.a.send(B, TAG, sent)).unwrap();
        assert_eq!(contents(finish(receive).unwrap().buffer())[..16], pattern(16));
        assert_eq!(double.calls("fi_tinject"), 0);
    });
}

#[test]
fn the_largest_tag_fits_the_providers_format() {
    for (provider, max) in [("cxi", u32::MAX), ("one-byte-keys", u32::MAX >> 1)] {
        let double = LibfabricDouble::load();
        let job = Job::new(&on(&double, provider));
        assert_eq!(job.b.max_tag(), Tag::new(max));
        job.run(job.b.send(A, Tag::new(max), filled::<Local>(&job.b, b"top"))).unwrap();
        let received = job.run(job.a.recv(B, Tag::new(max), zeroed::<Local>(&job.a, 3))).unwrap();
        assert_eq!(contents(received.buffer()), b"top");
    }
}

#[test]
fn full_queues_hold_ops_back_in_order_and_lose_none() {
    on_each_hardware(|double, provider| {
        const COUNT: u8 = 100;
        let job = Job::new(&on(double, provider));
        let (out, back) = (job.engine.lane(Direction::Send), job.engine.lane(Direction::Receive));
        double.stall(true);
        let tickets: Vec<_> = (0..COUNT)
            .map(|i| {
                let send = out.submit(job.a.send(B, TAG, filled::<Local>(&job.a, &[i; 5000])));
                let receive = back.submit(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 5000)));
                (send.unwrap(), receive.unwrap())
            })
            .collect();
        job.settle();
        double.stall(false);
        for (i, (send, receive)) in (0..).zip(tickets) {
            finish(send).unwrap();
            assert_eq!(finish(receive).unwrap().buffer()[..], [i; 5000]);
        }
        assert_eq!(double.calls("fi_tsend"), COUNT.into(), "no post finds the queue full");
        assert!(double.calls("fi_trecv") >= COUNT.into());
        assert_eq!(double.calls("fi_av_insert"), 2, "each peer is entered once");
    });
}

#[test]
fn completions_are_read_in_batches() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "verbs"));
    double.stall(true);
    let receives = [(); 16].map(|()| job.start(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 1))));
    for _ in &receives {
        job.run(job.a.send(B, TAG, zeroed::<Local>(&job.a, 1))).unwrap();
    }
    let reads_before = double.calls("fi_cq_read");
    double.stall(false);
    job.engine.wait_until(PATIENCE, || receives.iter().all(|each| each.is_resolved())).unwrap();
    assert!(double.calls("fi_cq_read") - reads_before < receives.len() / 2);
}

#[test]
fn a_cancelled_receive_comes_back_at_once_where_the_provider_can_cancel() {
    let double = LibfabricDouble::load();
    let job = Job::new(&on(&double, "verbs"));
    let receive = job.start(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 8)));
    job.settle();
    receive.cancel();
    let failure = finish(receive).unwrap_err();
    assert!(matches!(failure.error, OpError::Cancelled) && failure.op.is_some());
    job.exchange(8).unwrap();
}

#[test]
fn without_cancel_a_receive_stays_registered_until_its_message_comes() {
    let double = LibfabricDouble::load();
    let regions = || double.open_objects().iter().filter(|kind| *kind == "mr").count();
    let job = Job::new(&on(&double, "efa-direct"));
    let receive = job.start(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 8)));
    job.settle();
    receive.cancel();
    assert!(finish(receive).unwrap_err().op.is_none());
    job.settle();
    assert_eq!(regions(), 1);
    job.run(job.a.send(B, TAG, zeroed::<Local>(&job.a, 8))).unwrap();
    job.engine.wait_until(PATIENCE, || regions() == 0).unwrap();
}

/// Stops the engine with a receive and a send that nothing matches, and counts the leaked ops.
fn leaked_by_stopping(double: &LibfabricDouble, provider: &str, with_send: bool) -> usize {
    let job = Job::new(&on(double, provider));
    let _receive = job.start(job.b.recv(A, Tag::new(1), zeroed::<Local>(&job.b, 8)));
    let _send = with_send.then(|| job.start(job.a.send(B, TAG, zeroed::<Local>(&job.a, 8000))));
    job.settle();
    job.engine.shutdown(Duration::ZERO).unwrap_err().leaked
}

#[test]
fn closing_the_endpoint_frees_what_was_pending() {
    for provider in ["verbs", "efa", "efa-direct"] {
        assert_eq!(leaked_by_stopping(&LibfabricDouble::load(), provider, true), 0);
    }
}

#[test]
fn an_endpoint_that_will_not_close_keeps_what_is_pending() {
    let double = LibfabricDouble::load();
    double.fail("fi_close(ep)", 2, sys::FI_EBUSY);
    assert_eq!(leaked_by_stopping(&double, "verbs", true), 1);
    assert_eq!(double.into_leaks().iter().filter(|kind| *kind == "mr").count(), 1);
}

#[test]
fn with_bound_regions_what_cannot_be_drained_is_reported_and_kept() {
    assert_eq!(leaked_by_stopping(&LibfabricDouble::load(), "cxi", false), 0);

    let double = LibfabricDouble::load();
    assert_eq!(leaked_by_stopping(&double, "cxi", true), 1);
    assert_eq!(double.into_leaks(), ["av", "cq", "domain", "ep", "fabric", "info", "mr"]);
}

#[test]
fn an_idle_thread_sleeps_on_the_descriptor_and_a_read_wakes_it() {
    let double = LibfabricDouble::load();
    let job = Job::on(Engine::spawn().unwrap(), &on(&double, "cxi")).unwrap();
    let target = filled::<Exposed>(&job.b, b"awake");
    let key = target.remote_key(&**job.b.domain()).unwrap();
    let is_asleep = || {
        let reads = double.calls("fi_cq_read");
        thread::sleep(Duration::from_millis(50));
        double.calls("fi_trywait") >= 2 && double.calls("fi_cq_read") == reads
    };
    assert!((0..600).any(|_| is_asleep()), "the engine kept polling");
    let read = job.run(job.a.read(B, &key, zeroed::<Local>(&job.a, 5))).unwrap();
    assert_eq!(contents(read.buffer()), b"awake");
}

#[test]
fn without_a_descriptor_that_it_can_trust_the_thread_keeps_polling() {
    for (provider, wanted) in [("efa", true), ("verbs", false), ("cxi", true)] {
        let double = LibfabricDouble::load();
        double.fail("fi_trywait", u32::MAX >> 1, sys::FI_EIO);
        let options = on(&double, provider).wait_descriptor(wanted);
        let job = Job::on(Engine::spawn().unwrap(), &options).unwrap();
        double.stall(true);
        let receive = job.start(job.b.recv(A, TAG, zeroed::<Local>(&job.b, 1)));
        job.run(job.a.send(B, TAG, zeroed::<Local>(&job.a, 1))).unwrap();
        let has_descriptor = provider == "cxi";
        let has_napped = || {
            thread::sleep(Duration::from_millis(50));
            !has_descriptor || double.failed_call().is_some()
        };
        assert!((0..600).any(|_| has_napped()));
        // Nothing signals this.
        double.stall(false);
        finish(receive).unwrap();
        assert_eq!(double.calls("fi_trywait") > 0, has_descriptor);
    }
}

#[test]
fn a_serialised_domain_is_shared_by_the_progress_thread_and_registering_threads() {
    let double = LibfabricDouble::load();
    double.limit_threading(sys::FI_THREAD_DOMAIN);
    let job = Job::on(Engine::spawn().unwrap(), &on(&double, "cxi")).unwrap();
    thread::scope(|scope| {
        for endpoint in [&job.a, &job.b] {
            scope.spawn(|| (0..20).for_each(|_| drop(expose(endpoint.domain()))));
        }
        (0..10).for_each(|round| job.exchange(round * 1000).unwrap());
    });
    job.engine.shutdown(PATIENCE).unwrap();
}
