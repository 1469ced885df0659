//! Ways in which a caller might free or reuse bytes that a stream is still using.

use std::time::Duration;

use pinlane::buffer::{Buffer, Loan, Local, Pool, Registered};
use pinlane::domain::Access;
use pinlane::gpu::{self, Copier, GpuError, Stream};
use pinlane::memory::{Memory, MemorySource, page_size};
use pinlane::progress::Engine;

use crate::support::{contents, finish, run, settle, start, with_each_gpu};

#[test]
fn a_copy_that_never_reaches_the_callers_stream_keeps_its_buffers_from_the_pool() {
    with_each_gpu(|gpu| {
        let (engine, (theirs, stream)) = (Engine::inline().unwrap(), gpu.busy_stream());
        let copier = Copier::new(&engine, &gpu.device).unwrap();
        let pool = Pool::builder(1).max_entries(1).domain(gpu.device.clone()).build().unwrap();
        drop(copier.copy(pool.take().unwrap(), gpu.on_device(b"x")).on(&stream).unwrap());
        assert!(pool.take().is_err());
        theirs.finish();
        pool.take().unwrap();
    });
}

#[test]
fn a_copy_that_is_cancelled_while_it_waits_keeps_its_buffers_until_the_kernel_has_ended() {
    with_each_gpu(|gpu| {
        let engine = Engine::inline().unwrap();
        let copier = Copier::new(&engine, &gpu.device).unwrap();
        for has_started in [false, true] {
            let ((theirs, stream), input) = (gpu.busy_stream(), gpu.on_device(b"new"));
            let output = gpu.pinned(b"old");
            // SAFETY: the copy keeps the output, and the input outlives the kernel.
            unsafe { theirs.launch_copy(output.address(), input.address(), 3) };
            let copy = copier.copy(output, gpu.on_device(b"old")).after(&stream).unwrap();
            let ticket = start(&engine, copy);
            if has_started {
                settle(&engine);
            }
            ticket.cancel();
            let refused = finish(ticket).unwrap_err().op.unwrap().into_buffers().unwrap_err();
            assert_eq!(refused.reason, GpuError::InUse);
            theirs.finish();
            let (output, target) = refused.value.into_buffers().unwrap();
            assert_eq!((&output[..], &contents(&target)[..]), (&b"new"[..], &b"old"[..]));
        }
    });
}

#[test]
fn a_copy_for_the_callers_stream_keeps_its_buffers_while_that_is_busy_and_can_still_run() {
    with_each_gpu(|gpu| {
        let (engine, (theirs, stream)) = (Engine::inline().unwrap(), gpu.busy_stream());
        let copier = Copier::new(&engine, &gpu.device).unwrap();
        let [first, second] = [(); 2].map(|()| {
            let copy = copier.copy(gpu.pinned(b"new"), gpu.on_device(b"old"));
            let refused = copy.on(&stream).unwrap().into_buffers().unwrap_err();
            assert_eq!(refused.reason, GpuError::InUse);
            refused.value
        });
        theirs.finish();
        assert_eq!(contents(&first.into_buffers().unwrap().1), b"old");
        assert_eq!(contents(&run(&engine, second).unwrap().into_buffers().unwrap().1), b"new");
    });
}

#[test]
fn a_dropped_copy_waits_for_both_of_the_streams_that_it_was_told_of() {
    with_each_gpu(|gpu| {
        let engine = Engine::inline().unwrap();
        let copier = Copier::new(&engine, &gpu.device).unwrap();
        let pool = Pool::builder(1).max_entries(1).domain(gpu.device.clone()).build().unwrap();
        for first in [0, 1] {
            let streams = [(); 2].map(|()| gpu.busy_stream());
            let copy = copier.copy(pool.take().unwrap(), gpu.on_device(b"x"));
            drop(copy.on(&streams[0].1).unwrap().after(&streams[1].1).unwrap());
            streams[first].0.finish();
            assert!(pool.take().is_err() && pool.take().is_err());
            streams[1 - first].0.finish();
        }
        pool.take().unwrap();
    });
}

#[test]
fn a_queued_copy_can_be_released_behind_the_kernel_that_reads_its_target() {
    with_each_gpu(|gpu| {
        let (engine, (theirs, stream)) = (Engine::inline().unwrap(), gpu.busy_stream());
        let copier = Copier::new(&engine, &gpu.device).unwrap();
        let pool = Pool::builder(4).device().memory_source(gpu.device.clone());
        let (pool, output) = (pool.max_entries(1).build().unwrap(), gpu.on_device(b"none"));
        let (own, target) = (Stream::new(&gpu.device).unwrap(), pool.take().unwrap());
        let address = target.address();
        let copy = copier.copy(gpu.pinned(b"ping"), target).on(&own).unwrap();
        let queued = copy.enqueue().unwrap();
        stream.wait_for(&queued).unwrap();
        // SAFETY: the target is released in this stream's order, and the output outlives it.
        unsafe { theirs.launch_copy(output.address(), address, 4) };
        stream.release(queued).unwrap();
        // The copy has ended once what is behind it has.
        own.release(()).unwrap();
        while gpu::reclaim() > 1 {
            std::thread::yield_now();
        }
        assert!(pool.take().is_err());
        theirs.finish();
        pool.take().unwrap();
        assert_eq!(contents(&output), b"ping");
    });
}

#[test]
fn a_release_frees_and_unpins_nothing() {
    with_each_gpu(|gpu| {
        let stream = Stream::new(&gpu.device).unwrap();
        let buffers: Vec<_> = (0..20).map(|_| gpu.on_device(b"x")).collect();
        for buffer in buffers {
            let before = gpu.library.held();
            stream.release(buffer).unwrap();
            assert!(gpu.library.held() >= before);
        }
    });
}

#[test]
fn allocating_first_frees_what_streams_have_finished_with() {
    with_each_gpu(|gpu| {
        let stream = Stream::new(&gpu.device).unwrap();
        stream.release(gpu.on_device(b"x")).unwrap();
        let before = gpu.library.held();
        let _next = gpu.device.allocate(1, 1).unwrap();
        assert_eq!(gpu.library.held(), before);
    });
}

#[test]
fn a_loan_is_idle_once_the_stream_has_passed_its_released_view() {
    with_each_gpu(|gpu| {
        let ((theirs, stream), memory) = (gpu.busy_stream(), Memory::host(1).unwrap());
        // SAFETY: the memory outlives the loan, and nothing touches it.
        let mut loan = unsafe { Loan::new(memory.span(), &[], Access::LOCAL, ()) }.unwrap();
        stream.release(loan.view(..).unwrap()).unwrap();
        theirs.finish();
        loan.wait_idle(Duration::from_secs(1)).unwrap();
    });
}

#[test]
fn no_copy_runs_on_a_page_that_a_neighbour_may_unpin() {
    with_each_gpu(|gpu| {
        let engine = Engine::inline().unwrap();
        let copier = Copier::new(&engine, &gpu.device).unwrap();
        let page = |bytes: &Vec<u8>| bytes.as_ptr().addr() / page_size();
        // Neighbours in the heap: the first reaches into the page that holds all of the second.
        let long = page_size() + 1000;
        let mut all: Vec<_> = (0..200).flat_map(|_| [vec![1u8; long], vec![2; 8]]).collect();
        let pairs = (0..all.len()).flat_map(|a| (0..all.len()).map(move |b| (a, b)));
        let (a, b) = { pairs }
            .find(|&(a, b)| all[a].len() > 8 && all[b].len() == 8 && page(&all[a]) == page(&all[b]))
            .unwrap();
        let [first, second] = [a, b].map(|at| {
            Registered::<Local>::new(std::mem::take(&mut all[at]).into(), &[gpu.device.clone()])
                .unwrap()
        });
        gpu.library.pause_streams(true);
        let refused = copier.copy(second, gpu.on_device(&[0; 8])).enqueue().unwrap_err();
        assert_eq!(refused.reason, GpuError::SharedPage);
        let _queued = copier.copy(first, gpu.on_device(&vec![0; long])).enqueue().unwrap();
        drop(refused);
    });
}
