//! Pools, shared buffers and staging on a GPU and a NIC.

use std::sync::Barrier;
use std::thread;

use pinlane::buffer::{Buffer, Pool, SharedBuffers, Staging, TakeError};
use pinlane::domain::Ugni;
use pinlane::memory::MemoryKind;
use pinlane::progress::Direction;
use pinlane_test_support::StandIn;

use crate::support::{assert_mentions, open_gpu, with_each_gpu};

/// Gives each buffer its own bytes, and only then reads them all back.
fn assert_separate(buffers: &mut [impl Buffer]) {
    for (mark, buffer) in (1..).zip(&mut *buffers) {
        buffer.copy_in(0, &vec![mark; buffer.len()]).unwrap();
    }
    for (mark, buffer) in (1..).zip(buffers) {
        let mut back = vec![0; buffer.len()];
        buffer.copy_out(0, &mut back).unwrap();
        assert_eq!(back, vec![mark; buffer.len()]);
    }
}

#[test]
fn each_chunk_of_a_pool_is_pinned_and_registered_or_neither() {
    with_each_gpu(|library| {
        let held = || [library.held(), StandIn::Ugni.held()];
        let (gpu, nic) = (open_gpu(library, 0).unwrap(), Ugni::open().unwrap());
        let when_idle = held();
        let with_chunks = |chunks| when_idle.map(|held| held + chunks);
        let builder = Pool::builder(100).exposed().initial(1).growth_step(1);
        let pool = builder.domain(gpu).domain(nic.clone()).build().unwrap();
        let first = pool.take().unwrap();
        assert_eq!(held(), with_chunks(1));

        StandIn::Ugni.fail(1, 3);
        let error = pool.take().unwrap_err();
        assert!(matches!(error, TakeError::Registration { .. }), "{error}");
        assert_mentions(error, &["GNI_MemRegister"]);
        assert_eq!((held(), pool.capacity()), (with_chunks(1), 1));

        let mut entries = [first, pool.take().unwrap()];
        assert_eq!(
            entries[1].remote_key(&*nic).unwrap().base(),
            entries[1].address().addr() as u64
        );
        drop((pool, nic));
        assert_separate(&mut entries);
        assert_eq!(held(), with_chunks(2));
        drop(entries);
        assert_eq!(held(), [0, 0]);
    });
}

#[test]
fn a_pool_of_device_memory_grows_without_the_host_touching_it() {
    with_each_gpu(|library| {
        let gpu = open_gpu(library, 1).unwrap();
        let builder = Pool::builder(100).device().alignment(1024).initial(2).growth_step(2);
        let pool = builder.memory_source(gpu.clone()).domain(gpu.clone()).build().unwrap();
        let mut cache = pool.cache();
        let mut entries = [(); 5].map(|()| cache.take().unwrap());
        for entry in &entries {
            let mut fresh = [0xff; 100];
            entry.copy_out(0, &mut fresh).unwrap();
            assert_eq!((fresh, entry.address().addr() % 1024), ([0; 100], 0));
            assert_eq!(gpu.classify(entry.address()), Ok(MemoryKind::Device(gpu.device())));
        }
        assert_separate(&mut entries);
        cache.put_many(entries);
        drop((cache, pool, gpu));
        assert_eq!(library.held(), 0);
    });
}

#[test]
fn device_memory_is_refused_where_it_would_give_slices_or_the_nic_cannot_reach_it() {
    with_each_gpu(|library| {
        let on_device =
            || Pool::builder(100).initial(1).memory_source(open_gpu(library, 0).unwrap());
        assert_mentions(on_device().build().unwrap_err(), &["`Local` buffers give slices"]);
        let error = on_device().exposed().domain(Ugni::open().unwrap()).build().unwrap_err();
        assert_mentions(error, &["ugni does not support", "device 0"]);
    });
}

#[test]
fn a_full_device_is_out_of_memory_and_not_a_failed_registration() {
    with_each_gpu(|library| {
        let builder = Pool::builder(1 << 30).device().initial(0).growth_step(1);
        let pool = builder.memory_source(open_gpu(library, 0).unwrap()).build().unwrap();
        assert!(matches!(pool.take(), Err(TakeError::OutOfMemory { .. })));
    });
}

#[test]
fn shared_buffers_take_their_device_memory_on_first_use() {
    with_each_gpu(|library| {
        let gpu = open_gpu(library, 1).unwrap();
        let (when_idle, kind) = (library.held(), MemoryKind::Device(gpu.device()));
        let builder = SharedBuffers::builder().channels(2).slots(8).slot_size(512).device();
        let shared = builder.memory_source(gpu).build().unwrap();
        assert_eq!(library.held(), when_idle);

        let mut runs = [(0, Direction::Send), (0, Direction::Receive), (1, Direction::Send)]
            .map(|(channel, direction)| shared.take(channel, direction, 1000).unwrap());
        assert_eq!((library.held(), runs[0].region().kind()), (when_idle + 1, kind));
        assert_separate(&mut runs);
    });
}

#[test]
fn staging_pins_whole_segments_once_and_unpins_them_at_teardown() {
    with_each_gpu(|library| {
        let gpu = open_gpu(library, 0).unwrap();
        let when_idle = library.held();
        let staging = Staging::builder().domain(gpu).build().unwrap();
        let start = Barrier::new(4);
        let first_use = || {
            start.wait();
            staging.take(1001).unwrap()
        };
        let mut blocks = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(first_use)).map(|t| t.join().unwrap())
        });
        assert_separate(&mut blocks);
        drop(blocks);
        (0..100).for_each(|_| drop(staging.take(1001).unwrap()));
        assert_eq!(library.held(), when_idle + 1);
        drop(staging);
        assert_eq!(library.held(), 0);
    });
}

#[test]
fn staging_cuts_up_device_memory_without_the_host_touching_it() {
    with_each_gpu(|library| {
        let builder = Staging::builder().device().segment_size(1 << 20);
        let staging = builder.memory_source(open_gpu(library, 0).unwrap()).build().unwrap();
        for _ in 0..2 {
            assert_separate(&mut [1, 64, 5000, 70_000].map(|len| staging.take(len).unwrap()));
        }
    });
}
