//! A copy is an op.

use std::ptr;
use std::time::Duration;

use pinlane::buffer::{Buffer, Loan, Local, Pool, Registered};
use pinlane::domain::Access;
use pinlane::gpu::{self, Copier, GpuError, Stream};
use pinlane::memory::Memory;
use pinlane::progress::{Direction, Engine, OpError, Options};
use pinlane_test_support::{Counting, in_a_forked_child};

use crate::support::{
    Gpu, PATIENCE, cause, contents, finish, host, pattern, run, settle, start, with_each_gpu,
};

fn inline(gpu: &Gpu) -> (Engine, Copier) {
    let engine = Engine::inline().unwrap();
    let copier = Copier::new(&engine, &gpu.device).unwrap();
    (engine, copier)
}

#[test]
fn bytes_go_to_the_device_across_it_to_another_and_back() {
    with_each_gpu(|gpu| {
        let (engine, other) = (Engine::spawn().unwrap(), gpu.other());
        let [copier, others] = [gpu, &other].map(|gpu| Copier::new(&engine, &gpu.device).unwrap());
        for len in [0, 1, 100_000] {
            let (bytes, zeros) = (pattern(len), vec![0; len]);
            let up = copier.copy(gpu.pinned(&bytes), gpu.on_device(&zeros));
            let (_, first) = run(&engine, up).unwrap().into_buffers().unwrap();
            let across = copier.copy(first, gpu.on_device(&zeros));
            let (_, second) = run(&engine, across).unwrap().into_buffers().unwrap();
            let over = copier.copy(second, other.on_device(&zeros));
            let (_, third) = run(&engine, over).unwrap().into_buffers().unwrap();
            let down = others.copy(third, gpu.pinned(&vec![9; len + 2]));
            let (_, back) = run(&engine, down).unwrap().into_buffers().unwrap();
            assert!(back[..] == [bytes, vec![9; 2]].concat(), "{len} bytes");
        }
    });
}

#[test]
fn a_copy_is_not_done_until_its_stream_has_run_and_only_the_oldest_event_is_queried() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        let (lane, before) = (engine.lane(Direction::Send), gpu.library.current_device());
        gpu.library.pause_streams(true);
        let copy = |n| copier.copy(gpu.pinned(&[n]), gpu.on_device(&[0])).pipelined();
        let tickets: Vec<_> = (1..=40).map(|n| lane.submit(copy(n)).unwrap()).collect();
        settle(&engine);
        let queries = gpu.library.queries();
        (0..10).for_each(|_| _ = engine.poll());
        assert_eq!((gpu.library.copies(), gpu.library.queries() - queries), (40, 10));
        assert!(tickets.iter().all(|ticket| !ticket.is_resolved()));
        gpu.library.pause_streams(false);
        for (n, ticket) in (1..).zip(tickets) {
            assert_eq!(contents(&finish(ticket).unwrap().into_buffers().unwrap().1), [n]);
        }
        assert_eq!((gpu.library.current_device(), gpu.library.capture_mode()), (before, 0));
    });
}

#[test]
fn a_copy_holds_its_lane_unless_it_is_pipelined() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        let lane = engine.lane(Direction::Send);
        gpu.library.pause_streams(true);
        let tickets = [(); 2]
            .map(|()| lane.submit(copier.copy(gpu.pinned(b"x"), gpu.on_device(b"y"))).unwrap());
        settle(&engine);
        assert_eq!(gpu.library.copies(), 1);
        gpu.library.pause_streams(false);
        tickets.into_iter().for_each(|ticket| drop(finish(ticket).unwrap()));
    });
}

#[test]
fn a_copy_waits_for_the_callers_kernel_and_holds_up_no_other() {
    with_each_gpu(|gpu| {
        let ((engine, copier), (theirs, stream)) = (inline(gpu), gpu.busy_stream());
        let (input, output) = (gpu.on_device(b"result"), gpu.on_device(b"stale!"));
        // SAFETY: both outlive the kernel.
        unsafe { theirs.launch_copy(output.address(), input.address(), 6) };
        let waiting = copier.copy(output, gpu.pinned(&[0; 6])).after(&stream).unwrap();
        let twice = waiting.after(&stream).unwrap_err();
        assert_eq!(twice.reason, GpuError::AlreadyWaiting);
        let waiting = start(&engine, twice.value);
        run(&engine, copier.copy(gpu.on_device(b"other"), gpu.pinned(&[0; 5]))).unwrap();
        assert!(!waiting.is_resolved());
        theirs.pause(false);
        assert_eq!(&finish(waiting).unwrap().into_buffers().unwrap().1[..], b"result");
    });
}

#[test]
fn a_copy_on_the_callers_stream_runs_behind_its_kernels() {
    with_each_gpu(|gpu| {
        let ((engine, copier), (theirs, stream)) = (inline(gpu), gpu.busy_stream());
        let (input, output) = (gpu.on_device(b"result"), gpu.on_device(b"stale!"));
        // SAFETY: both outlive the kernel.
        unsafe { theirs.launch_copy(output.address(), input.address(), 6) };
        let ticket = start(&engine, copier.copy(output, gpu.pinned(&[0; 6])).on(&stream).unwrap());
        settle(&engine);
        gpu.library.pause_streams(true);
        theirs.pause(false);
        assert_eq!(&finish(ticket).unwrap().into_buffers().unwrap().1[..], b"result");

        // SAFETY: null is the default stream, which is never destroyed.
        let default = unsafe { Stream::from_raw(&gpu.device, ptr::null_mut(), ()) }.unwrap();
        let copy = copier.copy(input, gpu.pinned(&[0; 6])).on(&default).unwrap();
        assert_eq!(&run(&engine, copy).unwrap().into_buffers().unwrap().1[..], b"result");
    });
}

#[test]
fn a_queued_copy_lies_between_two_of_the_callers_streams() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        let [(producer, before), (consumer, after)] = [(); 2].map(|()| gpu.busy_stream());
        let [input, source, target, output] =
            [b"new", b"old", b"old", b"old"].map(|b| gpu.on_device(b));
        let target_address = target.address();
        // SAFETY: all four buffers outlive the kernels.
        let queued = unsafe {
            producer.launch_copy(source.address(), input.address(), 3);
            let queued = copier.copy(source, target).after(&before).unwrap().enqueue().unwrap();
            after.wait_for(&queued).unwrap();
            consumer.launch_copy(output.address(), target_address, 3);
            queued
        };
        consumer.pause(false);
        // Time for a stream that does not wait to run too early.
        std::thread::sleep(Duration::from_millis(20));
        let queued = queued.into_buffers().unwrap_err().value;
        producer.pause(false);
        let _buffers = run(&engine, queued).unwrap().into_buffers().unwrap();
        consumer.finish();
        assert_eq!(contents(&output), b"new");
    });
}

#[test]
fn a_running_copy_is_retained_and_its_buffers_come_back_only_when_it_has_ended() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        let pool = Pool::builder(4).max_entries(1).domain(gpu.device.clone()).build().unwrap();
        let copy = || copier.copy(gpu.on_device(b"late"), pool.take().unwrap());
        gpu.library.pause_streams(true);
        let ticket = start(&engine, copy());
        settle(&engine);
        ticket.cancel();
        let failure = finish(ticket).unwrap_err();
        assert!(matches!(failure.error, OpError::Cancelled) && failure.op.is_none());
        assert!(pool.take().is_err());
        gpu.library.pause_streams(false);
        engine.drain(PATIENCE).unwrap();

        pool.take().unwrap().fill(0);
        gpu.library.pause_streams(true);
        let lane = engine.lane(Direction::Send);
        let ticket = lane.submit_with(copy(), Options::new().return_retained()).unwrap();
        settle(&engine);
        ticket.cancel();
        settle(&engine);
        assert!(!ticket.is_resolved());
        gpu.library.pause_streams(false);
        assert_eq!(&finish(ticket).unwrap_err().op.unwrap().into_buffers().unwrap().1[..], b"late");
    });
}

#[test]
fn a_copy_that_still_waits_times_out_at_once_and_keeps_its_buffers_from_the_pool() {
    with_each_gpu(|gpu| {
        let ((engine, copier), (theirs, stream)) = (inline(gpu), gpu.busy_stream());
        let pool = Pool::builder(1).max_entries(1).domain(gpu.device.clone()).build().unwrap();
        let copy = copier.copy(pool.take().unwrap(), gpu.on_device(b"x")).after(&stream).unwrap();
        let soon = Options::new().timeout(Duration::from_millis(5));
        let failure =
            finish(engine.lane(Direction::Send).submit_with(copy, soon).unwrap()).unwrap_err();
        assert!(matches!(failure.error, OpError::TimedOut) && failure.op.is_some());
        drop(failure);
        assert!(pool.take().is_err() && gpu.library.copies() == 0);
        theirs.finish();
        pool.take().unwrap();
    });
}

#[test]
fn a_queued_copy_that_is_dropped_or_never_starts_keeps_its_buffers_until_it_has_run() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        let pool = Pool::builder(1).max_entries(1).domain(gpu.device.clone()).build().unwrap();
        gpu.library.pause_streams(true);
        let queued = copier.copy(gpu.on_device(b"x"), pool.take().unwrap()).enqueue().unwrap();
        let ticket = start(&engine, queued);
        engine.abort();
        drop(finish(ticket).unwrap_err().op.unwrap().into_buffers().unwrap_err());
        assert!(pool.take().is_err() && gpu::reclaim() == 1);
        gpu.library.finish_streams();
        assert_eq!(&pool.take().unwrap()[..], b"x");
    });
}

#[test]
fn a_stopping_engine_gives_a_running_copy_time_to_end() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        gpu.library.pause_streams(true);
        let ticket = start(&engine, copier.copy(gpu.pinned(b"x"), gpu.on_device(b"y")));
        settle(&engine);
        gpu.library.finish_streams();
        drop(engine);
        assert_eq!(
            contents(&finish(ticket).unwrap_err().op.unwrap().into_buffers().unwrap().1),
            b"x"
        );
    });
}

#[test]
fn a_bad_copy_fails_before_anything_is_queued_and_comes_back() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        macro_rules! refused {
            ($source:expr, $target:expr) => {{
                let failure = run(&engine, copier.copy($source, $target)).unwrap_err();
                let error: GpuError = cause(&failure);
                assert_eq!(failure.op.unwrap().enqueue().unwrap_err().reason, error);
                error
            }};
        }
        let too_long = refused!(gpu.pinned(b"abc"), gpu.on_device(b"ab"));
        assert_eq!(too_long, GpuError::TooLong { len: 3, capacity: 2 });
        let pageable = || host::<Local>(b"a", &[]).unwrap();
        assert_eq!(refused!(pageable(), gpu.on_device(b"a")), GpuError::NotPinned);
        assert_eq!(refused!(gpu.on_device(b"a"), pageable()), GpuError::NotPinned);
        assert!(matches!(
            refused!(gpu.pinned(b"a"), gpu.pinned(b"a")),
            GpuError::WrongMemory { .. }
        ));
        let elsewhere = refused!(gpu.pinned(b"a"), gpu.other().on_device(b"a"));
        assert!(matches!(elsewhere, GpuError::WrongMemory { .. }));

        let tensor = gpu.on_device(&[0; 8]);
        let span = pinlane::buffer::Readable::span_of(&tensor);
        // SAFETY: the tensor outlives the loans, and no copy of them starts.
        let [all, read_only] = [Access::LOCAL, Access::LOCAL_READ]
            .map(|access| unsafe { Loan::new(span, &[], access, ()) }.unwrap());
        assert_eq!(refused!(all.view(..4).unwrap(), all.view(3..).unwrap()), GpuError::Overlap);
        let denied = refused!(gpu.pinned(b"a"), read_only.view(..).unwrap());
        assert_eq!(denied, GpuError::AccessDenied(Access::LOCAL_WRITE));

        let copy = || copier.copy(gpu.pinned(b"a"), gpu.on_device(b"a"));
        let foreign = run(&Engine::inline().unwrap(), copy()).unwrap_err();
        assert!(cause::<GpuError, _>(&foreign) == GpuError::Closed && foreign.op.is_some());
        let other_stream = Stream::new(&gpu.other().device).unwrap();
        assert!(matches!(
            copy().on(&other_stream).unwrap_err().reason,
            GpuError::WrongDevice { .. }
        ));
        // SAFETY: the handle is refused.
        let per_thread =
            unsafe { Stream::from_raw(&gpu.device, ptr::without_provenance_mut(2), ()) };
        assert_eq!(per_thread.unwrap_err(), GpuError::PerThreadStream);
        assert_eq!(gpu.library.copies(), 0);
    });
}

#[test]
fn memory_that_the_application_pinned_needs_no_registration() {
    with_each_gpu(|gpu| {
        let ((engine, copier), pinned) = (inline(gpu), gpu.pinned(b"theirs"));
        let span = pinlane::buffer::Readable::span_of(&pinned);
        // SAFETY: the buffer outlives the loan, and is not written.
        let loan = unsafe { Loan::new(span, &[], Access::LOCAL_READ, ()) }.unwrap();
        let copy = copier.copy(loan.view(..).unwrap(), gpu.on_device(&[0; 6]));
        assert_eq!(contents(&run(&engine, copy).unwrap().into_buffers().unwrap().1), b"theirs");
    });
}

#[test]
fn warm_copies_allocate_nothing_and_make_no_events() {
    with_each_gpu(|gpu| {
        let (engine, copier) = inline(gpu);
        let (lane, stream) = (engine.lane(Direction::Send), Stream::new(&gpu.device).unwrap());
        let round = |(source, target)| {
            let copy = copier.copy(source, target).after(&stream).unwrap();
            finish(lane.submit(copy).unwrap()).unwrap().into_buffers().unwrap()
        };
        let buffers = round(round((gpu.pinned(b"a"), gpu.on_device(b"b"))));
        let warm = (gpu.library.held(), Counting::on_this_thread());
        let _buffers = (0..20).fold(buffers, |buffers, _| round(buffers));
        assert_eq!((Counting::on_this_thread(), gpu.library.held()), (warm.1, warm.0));
    });
}

#[test]
fn a_forked_child_is_refused_and_frees_nothing_of_its_parents() {
    with_each_gpu(|gpu| {
        let (theirs, stream) = gpu.busy_stream();
        stream.release(gpu.on_device(b"the parent's")).unwrap();
        in_a_forked_child(|| {
            let buffer = Registered::<Local>::new(Memory::host(1).unwrap(), &[]).unwrap();
            let error = stream.release(buffer).unwrap_err();
            assert!(error.to_string().contains("fork"), "{error}");
            assert_eq!(gpu::reclaim(), 0);
        });
        assert_eq!(gpu::reclaim(), 1);
        theirs.finish();
    });
}
