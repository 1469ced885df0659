//! Release in stream order.

use std::thread;

use pinlane::buffer::{Buffer, Pool, Staging, StagingError, TakeError};
use pinlane::gpu::{self, Stream};
use pinlane_test_support::{ApplicationStream, Counting};

use crate::support::{contents, with_each_gpu};

#[test]
fn a_block_is_not_reused_while_a_kernel_may_read_it() {
    with_each_gpu(|gpu| {
        // Within a size class, and above the largest.
        for len in [100_000, 5 << 20] {
            let (theirs, stream) = gpu.busy_stream();
            let staging = Staging::builder().domain(gpu.device.clone()).max_bytes(len * 3 / 2);
            let (staging, output) = (staging.build().unwrap(), gpu.on_device(&[0; 4]));
            let mut block = staging.take(len).unwrap();
            block[..4].copy_from_slice(b"mine");
            // SAFETY: the block is released in this stream's order, and the output outlives it.
            unsafe { theirs.launch_copy(output.address(), block.address(), 4) };
            stream.release(block).unwrap();
            assert!(matches!(staging.take(len), Err(StagingError::AtCap { .. })));
            assert_eq!(staging.trim(), 0);
            theirs.finish();
            staging.take(len).unwrap().fill(0);
            assert_eq!(contents(&output), b"mine");
        }
    });
}

#[test]
fn an_entry_comes_back_to_each_way_of_taking_only_when_its_stream_has_passed() {
    with_each_gpu(|gpu| {
        for (implicit, through_a_cache) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let builder = Pool::builder(64).device().memory_source(gpu.device.clone());
            let pool = builder.max_entries(64).implicit_cache(implicit).build().unwrap();
            let (mut cache, (theirs, stream)) = (pool.cache(), gpu.busy_stream());
            let mut take = || if through_a_cache { cache.take() } else { pool.take() };
            let mut all: Vec<_> = (0..64).map(|_| take().unwrap()).collect();
            stream.release(all.pop().unwrap()).unwrap();
            assert!(matches!(take(), Err(TakeError::AtCap { .. })));
            theirs.finish();
            take().unwrap();
        }
    });
}

#[test]
fn a_slow_stream_holds_back_no_others_blocks() {
    with_each_gpu(|gpu| {
        let [(slow, on_slow), (fast, on_fast)] = [(); 2].map(|()| gpu.busy_stream());
        let pool = Pool::builder(64).max_entries(2).domain(gpu.device.clone()).build().unwrap();
        on_slow.release(pool.take().unwrap()).unwrap();
        fast.finish();
        let free = pool.take().unwrap().index();
        for _ in 0..20 {
            let entry = pool.take().unwrap();
            assert_eq!(entry.index(), free);
            on_fast.release(entry).unwrap();
        }
        assert_eq!(gpu::reclaim(), 1);
        slow.finish();
    });
}

#[test]
fn trimming_finds_what_has_been_released_even_after_its_stream_has_gone() {
    with_each_gpu(|gpu| {
        let staging = Staging::builder().domain(gpu.device.clone()).build().unwrap();
        let pool = Pool::builder(64).domain(gpu.device.clone()).build().unwrap();
        Stream::new(&gpu.device).unwrap().release(staging.take(10).unwrap()).unwrap();
        assert_eq!(staging.trim(), 4 << 20);
        Stream::new(&gpu.device).unwrap().release(pool.take().unwrap()).unwrap();
        assert!(pool.trim() > 0);
    });
}

#[test]
fn a_warm_take_and_release_allocates_nothing_and_reserves_no_more() {
    with_each_gpu(|gpu| {
        let staging = Staging::builder().domain(gpu.device.clone()).build().unwrap();
        let stream = Stream::new(&gpu.device).unwrap();
        let rounds = |count| {
            (0..count).for_each(|_| stream.release(staging.take(1 << 20).unwrap()).unwrap())
        };
        rounds(3);
        let warm = (staging.stats().blocks_cut, gpu.library.held(), Counting::on_this_thread());
        rounds(100);
        assert_eq!(Counting::on_this_thread(), warm.2);
        assert_eq!((staging.stats().blocks_cut, gpu.library.held()), (warm.0, warm.1));
    });
}

#[test]
fn threads_with_a_stream_each_never_see_a_block_reused_early() {
    const ROUNDS: usize = 200;
    with_each_gpu(|gpu| {
        let staging = Staging::builder().domain(gpu.device.clone()).build().unwrap();
        let work = |thread: u8| {
            let (theirs, output) =
                (ApplicationStream::new(gpu.library, 1), gpu.on_device(&[0; 2 * ROUNDS]));
            // SAFETY: the stream is this device's, and outlives its wrapper.
            let stream = unsafe { Stream::from_raw(&gpu.device, theirs.as_raw(), ()) }.unwrap();
            let expected: Vec<_> = (0..ROUNDS).map(|round| [thread, round as u8]).collect();
            for (round, bytes) in expected.iter().enumerate() {
                let mut block = staging.take(2).unwrap();
                block.copy_from_slice(bytes);
                // SAFETY: the block is released in this stream's order, and the output outlives it.
                unsafe {
                    theirs.launch_copy(output.address().wrapping_add(2 * round), block.address(), 2)
                };
                stream.release(block).unwrap();
            }
            theirs.finish();
            assert_eq!(contents(&output), expected.concat());
        };
        thread::scope(|scope| (1..=3).for_each(|thread| _ = scope.spawn(move || work(thread))));
    });
}
