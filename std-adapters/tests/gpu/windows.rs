//! Accesses within a node that involve device memory. The stand-ins abort if the engine copies.

use std::thread;

use pinlane::buffer::{Device, Local};
use pinlane::memory::MemorySource;
use pinlane::progress::Engine;
use pinlane::transport::Endpoint;
use pinlane::window::Window;
use pinlane_test_support::LibfabricDouble;

use crate::direct::transports;
use crate::support::{A, B, connect, contents, finish, host, with_each_gpu};

/// A window for each of two ranks that share a node.
fn on_one_node(
    endpoints: &[Endpoint; 2],
    make: impl Fn(&Endpoint) -> Window + Sync,
) -> [Window; 2] {
    thread::scope(|scope| {
        let making = endpoints.each_ref().map(|endpoint| scope.spawn(|| make(endpoint)));
        making.map(|thread| thread.join().unwrap())
    })
}

fn close(windows: [Window; 2]) {
    thread::scope(|scope| windows.map(|window| _ = scope.spawn(|| window.close().unwrap())));
}

#[test]
fn device_buffers_reach_every_part_of_the_nodes_segment() {
    with_each_gpu(|gpu| {
        let (double, engine) = (LibfabricDouble::load(), Engine::spawn().unwrap());
        let endpoints = connect(&engine, transports(&double, "verbs"));
        let windows = on_one_node(&endpoints, |endpoint| {
            Window::builder(endpoint).ranks_per_node(2).allocate(8).unwrap()
        });
        for (from, to, bytes) in [(A, A, b"aa"), (A, B, b"ab"), (B, A, b"ba"), (B, B, b"bb")] {
            let (window, nic) =
                (&windows[from.index()], [endpoints[from.index()].domain().clone()]);
            let buffer = |bytes| gpu.registered::<Device>(bytes, &nic).unwrap();
            finish(window.put(to, 3, buffer(bytes)).unwrap()).unwrap();
            let mut seen = [9; 4];
            windows[to.index()].copy_out(2, &mut seen).unwrap();
            assert_eq!(seen, [0, bytes[0], bytes[1], 0]);
            let get = finish(window.get(to, 3, buffer(b"??")).unwrap()).unwrap();
            assert_eq!(contents(&get.into_buffer()), bytes);
        }
        close(windows);
    });
}

#[test]
fn a_rank_reaches_its_own_part_on_the_device() {
    with_each_gpu(|gpu| {
        let (double, engine) = (LibfabricDouble::load(), Engine::spawn().unwrap());
        let endpoints = connect(&engine, transports(&double, "verbs"));
        let windows = on_one_node(&endpoints, |endpoint| {
            let memory = gpu.device.allocate(8, 1).unwrap();
            Window::builder(endpoint).ranks_per_node(2).create(memory).unwrap()
        });
        let (window, nic) = (&windows[1], [endpoints[1].domain().clone()]);
        finish(window.put(B, 3, host::<Local>(b"bb", &nic).unwrap()).unwrap()).unwrap();
        let target = gpu.registered::<Device>(b"????", &nic).unwrap();
        let get = finish(window.get(B, 2, target).unwrap()).unwrap();
        assert_eq!(contents(&get.into_buffer()), b"\0bb\0");
        close(windows);
    });
}
