//! Choosing among several endpoints.

use pinlane::Rank;
use pinlane::buffer::{Local, Registered};
use pinlane::domain::LibfabricOptions;
use pinlane::progress::Engine;
use pinlane::transport::embedded::{Faults, Network};
use pinlane::transport::{Endpoint, Transport};
use pinlane::window::{Window, WindowError};

use crate::support::*;

/// An endpoint for each engine. Those with equal `islands` reach each other.
fn connect(engines: &[&Engine], islands: &[usize]) -> Vec<(Endpoint, Faults)> {
    let networks = [Network::new(), Network::new(), Network::new()];
    let ports = islands.iter().map(|&island| networks[island].open().unwrap());
    let ports: Vec<_> = ports.map(|port| (port.faults(), Transport::from(port))).collect();
    let addresses: Vec<_> = ports.iter().map(|(_, transport)| transport.address()).collect();
    let connect = |(((faults, transport), engine), rank): ((_, &&Engine), u32)| {
        (Endpoint::with_addresses(engine, transport, Rank::new(rank), &addresses).unwrap(), faults)
    };
    ports.into_iter().zip(engines).zip(0..).map(connect).collect()
}

/// A job on `first`, with the faults of those endpoints and a second endpoint on `second`.
fn two_networks(first: &[usize], second: &[usize]) -> (Vec<Member>, Vec<Faults>, Vec<Endpoint>) {
    let engines: Vec<_> = first.iter().map(|_| Engine::spawn().unwrap()).collect();
    let borrowed: Vec<_> = engines.iter().collect();
    let (endpoints, faults): (Vec<_>, _) = connect(&borrowed, first).into_iter().unzip();
    let fallbacks = connect(&borrowed, second).into_iter().map(|(endpoint, _)| endpoint).collect();
    let job = engines.into_iter().zip(endpoints).map(|(engine, each)| Member::new(engine, each));
    (job.collect(), faults, fallbacks)
}

fn put(window: &Window, endpoints: [&Endpoint; 2], target: u32) -> Result<(), WindowError> {
    let domains = endpoints.map(|endpoint| endpoint.domain().clone());
    let buffer = Registered::<Local>::new(b"hi".to_vec().into(), &domains).unwrap();
    finish(window.put(Rank::new(target), 0, buffer)?).map(drop)
}

#[test]
fn each_peer_is_reached_by_the_first_endpoint_that_can() {
    let (job, first, fallbacks) = two_networks(&[0, 0, 1], &[0, 0, 0]);
    for flavour in FLAVOURS {
        let windows = together(&job, &fallbacks, |member, fallback| {
            make(member.builder().fallback(fallback), flavour, 2)
        });
        let ours = [&job[0].endpoint, &fallbacks[0]];
        first[0].fail_transfers(1);
        put(&windows[0], ours, 2).unwrap();
        assert_says(put(&windows[0], ours, 1), &["injected"]);
        put(&windows[0], ours, 1).unwrap();
        assert_eq!([own(&windows[1], 0, 2), own(&windows[2], 0, 2)], [b"hi"; 2]);
        assert_says(job[0].put(&windows[0], 1, 0, b"hi"), &["not registered"]);
        close(&job, windows);
    }
}

#[test]
fn a_rank_that_no_endpoint_reaches_is_named_and_spoils_nothing() {
    // Rank 0 shares one network with rank 1, and another with rank 2.
    let (job, _, fallbacks) = two_networks(&[0, 0, 1], &[0, 1, 0]);
    for flavour in FLAVOURS {
        let windows = together(&job, &fallbacks, |member, fallback| {
            make(member.builder().fallback(fallback), flavour, 2)
        });
        let ours = [&job[1].endpoint, &fallbacks[1]];
        let error = put(&windows[1], ours, 2).unwrap_err();
        assert!(matches!(error, WindowError::Unreachable(to) if to.rank == Rank::new(2)));
        assert_says(Err::<(), _>(error), &["rank 2", "unreachable"]);
        put(&windows[1], ours, 0).unwrap();
        close(&job, windows);
    }
}

#[test]
fn a_job_in_two_halves_cannot_make_a_window() {
    let (job, ..) = two_networks(&[0, 1], &[0, 1]);
    let results = on_each(&job, |member| member.builder().allocate(1).map(drop));
    assert_says(results[0].clone(), &["rank 1", "unreachable"]);
    assert_says(results[1].clone(), &["rank 0", "unreachable"]);
}

#[test]
fn endpoints_of_two_engines_are_refused() {
    let [ours, other] = [(); 2].map(|()| job(Fabric::Embedded, 1).remove(0));
    assert_says(ours.builder().fallback(&other.endpoint).allocate(1), &["same engine"]);
    let five = (0..4).fold(ours.builder(), |builder, _| builder.fallback(&ours.endpoint));
    assert_says(five.allocate(1), &["at most 4"]);
}

#[test]
fn shared_memory_serves_one_peer_and_tcp_the_other() {
    let job = job(TCP, 3);
    let options = LibfabricOptions::new().provider("shm");
    let near = [(); 3].map(|()| Transport::libfabric(&options).unwrap());
    let addresses: Vec<_> = near.iter().map(Transport::address).collect();
    let near = together(&job, near, |member, transport| {
        // An empty address puts a rank out of reach, as being on another host would.
        let mut known = addresses.clone();
        (0..3)
            .filter(|rank| rank / 2 != member.me() / 2)
            .for_each(|far| known[far as usize].clear());
        Endpoint::with_addresses(&member.engine, transport, member.endpoint.rank(), &known).unwrap()
    });
    for flavour in FLAVOURS {
        let windows = together(&job, &near, |member, near| {
            make(Window::builder(near).fallback(&member.endpoint), flavour, 2)
        });
        for target in [1, 2] {
            put(&windows[0], [&near[0], &job[0].endpoint], target).unwrap();
            assert_eq!(own(&windows[target as usize], 0, 2), b"hi");
        }
        close(&job, windows);
    }
}
