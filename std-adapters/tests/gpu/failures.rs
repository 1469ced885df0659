//! Fails each driver call of a piece of work in turn.

use std::sync::mpsc::Receiver;

use pinlane::buffer::{Buffer, Device, Exposed, Staging};
use pinlane::domain::LibfabricOptions;
use pinlane::gpu::{self, Copier, Stream};
use pinlane::progress::{Direction, Engine, Op, OpError, Ticket};
use pinlane::transport::embedded::Network;
use pinlane::transport::{DeviceEndpoint, PageList, Transport};
use pinlane_test_support::{LibfabricDouble, StandIn, error_log, isolated_rounds};

use crate::support::{A, B, Fallible, Gpu, TAG, connect, finish, host, run, settle};

/// Means nothing to either library, so that none of it is explained away.
const CODE: i32 = 999;
/// A process's stand-in has room for 256 streams.
const CALLS_PER_PROCESS: usize = 30;
const MOST_CALLS: usize = 600;

/// The work ends with the right bytes or with the driver's error, and whatever stays held has been
/// reported. It makes at least `calls` calls, which shows that the rounds did not stop early.
fn fail_each_call(library: StandIn, calls: usize, work: impl Fn(&Gpu) -> Fallible) {
    isolated_rounds(
        |command, _| {
            StandIn::install(&[library], command);
            command.env("STAND_IN_LATENCY", "0");
        },
        |round| {
            let first = round * CALLS_PER_PROCESS + 1;
            let (subscriber, reports) = error_log();
            tracing::subscriber::set_global_default(subscriber).unwrap();
            let mut all = first..first + CALLS_PER_PROCESS;
            let beyond = all.find(|&nth| !fail_one(library, nth, &reports, &work));
            assert!(beyond.is_none_or(|nth| nth > calls), "there were only {beyond:?} calls");
            assert!(first < MOST_CALLS, "the work never ends");
            beyond.is_none()
        },
    );
}

/// A test of [`fail_each_call`] for each vendor.
macro_rules! each_call_of {
    ($name:ident, $calls:expr, $work:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn cuda() {
                fail_each_call(StandIn::Cuda, $calls, $work);
            }

            #[test]
            fn hip() {
                fail_each_call(StandIn::Hip(6), $calls, $work);
            }
        }
    };
}

/// Says whether there was an `nth` call.
fn fail_one(
    library: StandIn,
    nth: usize,
    reports: &Receiver<String>,
    work: impl Fn(&Gpu) -> Fallible,
) -> bool {
    if library != StandIn::Cuda {
        // The last failure may have left another device current, which would spare some calls.
        // SAFETY: this is the type in `hip.c`.
        unsafe { library.function::<extern "C" fn(i32) -> i32>("hipSetDevice")(0) };
    }
    library.fail(nth, CODE);
    // An error may hold buffers.
    let outcome =
        Gpu::open(library, 1).and_then(|gpu| work(&gpu)).map_err(|error| error.to_string());
    library.finish_streams();
    // The one failure may strike the first attempt.
    assert!(gpu::reclaim() == 0 || gpu::reclaim() == 0);
    let (failed, reports) = (library.failed_call(), reports.try_iter().collect::<Vec<_>>());
    library.fail(0, 0);
    let context = format!("call {nth}, {failed:?}, led to {outcome:?} and {reports:?}");
    let told = outcome.err().into_iter().chain(reports.clone());
    told.for_each(|text| assert!(failed.is_some_and(|call| text.contains(call)), "{context}"));
    let is_reported =
        |report: &String| report.contains("leaked") || report.contains("stays mapped");
    assert_eq!(library.held() > 0, reports.iter().any(is_reported), "{context}");
    library.accept_leaks();
    failed.is_some()
}

/// Waits for an op with the streams in step with the engine, so that the calls are the same each time.
fn in_step<O: Op>(gpu: &Gpu, engine: &Engine, mut ticket: Ticket<O>) -> Fallible<O> {
    while !ticket.is_resolved() {
        gpu.library.pause_streams(true);
        engine.poll();
        gpu.library.finish_streams();
    }
    Ok(ticket.try_wait().expect("it is resolved").map_err(|failure| failure.error)?)
}

fn run_in_step<O: Op>(gpu: &Gpu, engine: &Engine, op: O) -> Fallible<O> {
    in_step(gpu, engine, engine.lane(Direction::Send).submit(op)?)
}

each_call_of!(no_failure_in_a_copy_leaks_more_than_it_reports, 100, |gpu| {
    let (engine, stream) = (Engine::inline()?, Stream::new(&gpu.device)?);
    let copier = Copier::new(&engine, &gpu.device)?;
    let up = copier.copy(gpu.try_pinned(b"ping")?, gpu.registered::<Device>(&[0; 4], &[])?);
    let (mut pinned, on_device) = run_in_step(gpu, &engine, up.after(&stream)?)?.into_buffers()?;
    pinned.fill(0);
    let down = copier.copy(on_device, pinned).after(&stream)?.enqueue()?;
    stream.wait_for(&down)?;
    let (_, pinned) = run_in_step(gpu, &engine, down)?.into_buffers()?;
    assert_eq!(&pinned[..], b"ping");
    Ok(())
});

each_call_of!(no_failure_in_a_release_leaks_more_than_it_reports, 50, |gpu| {
    let stream = Stream::new(&gpu.device)?;
    let staging = Staging::builder().segment_size(1).domain(gpu.device.clone()).build()?;
    for _ in 0..2 {
        stream.release(staging.take(4096)?)?;
    }
    Ok(())
});

each_call_of!(no_failure_in_a_direct_transfer_leaks_more_than_it_reports, 60, |gpu| {
    let double = LibfabricDouble::load();
    // SAFETY: the double keeps to libfabric's contract.
    let options = unsafe { LibfabricOptions::new().provider("verbs").library(double.path()) };
    let outcome = (|| {
        let (engine, options) = (Engine::inline()?, options.device_memory(true));
        let [a, b] =
            connect(&engine, [Transport::libfabric(&options)?, Transport::libfabric(&options)?]);
        let source = gpu.registered::<Device>(b"ping", &[a.domain().clone()])?;
        let target = host::<Exposed>(&[0; 4], &[b.domain().clone()])?;
        run_in_step(gpu, &engine, a.write(B, &target.remote_key(&**b.domain())?, source))?;
        assert_eq!(crate::support::contents(&target), b"ping");
        gpu.device.name()?;
        Ok(gpu.device.flush_remote_writes()?)
    })();
    // A region that could not be closed keeps its domain open.
    let open = double.into_leaks();
    assert!(open.is_empty() || pinlane::buffer::leaked_bytes() > 0, "{open:?}");
    outcome
});

each_call_of!(no_failure_in_passing_on_a_direct_message_leaks_more_than_it_reports, 80, |gpu| {
    let double = LibfabricDouble::load();
    let outcome = (|| {
        let (engine, options) = (Engine::inline()?, crate::direct::options(&double, "verbs"));
        let [a, b] =
            connect(&engine, [Transport::libfabric(&options)?, Transport::libfabric(&options)?]);
        let room = || gpu.registered::<Device>(b"none", &[b.domain().clone()]);
        let (first, second, lane) = (room()?, room()?, engine.lane(Direction::Send));
        double.fail("fi_cancel", u32::MAX, pinlane_libfabric_sys::FI_ENOSYS);
        let stopped = lane.submit(b.recv(A, TAG, first))?;
        settle(&engine);
        stopped.cancel();
        match finish(stopped).expect_err("nothing has been sent").error {
            OpError::Cancelled => {}
            error => return Err(error.into()),
        }
        let message = host::<Exposed>(b"kept", &[a.domain().clone()])?;
        // A poll goes on even with no context, for the host's sake, which the double would object to.
        gpu.library.uncounted(|| {
            run(&engine, a.send(B, TAG, message)).unwrap();
            settle(&engine);
        });
        let received = run(&engine, b.recv(A, TAG, second)).map_err(|failure| failure.error)?;
        let mut bytes = [0; 4];
        received.buffer().copy_out(0, &mut bytes)?;
        assert_eq!(&bytes, b"kept");
        Ok(())
    })();
    let open = double.into_leaks();
    assert!(open.is_empty() || pinlane::buffer::leaked_bytes() > 0, "{open:?}");
    outcome
});

each_call_of!(no_failure_in_a_staged_transfer_leaks_more_than_it_reports, 70, |gpu| {
    let (engine, network) = (Engine::inline()?, Network::new());
    let [a, b] = connect(&engine, [network.open()?.into(), network.open()?.into()]);
    let target = host::<Exposed>(&[0; 4], &[b.domain().clone()])?;
    let (a, key) = (DeviceEndpoint::new(&a, &gpu.device)?, target.remote_key(&**b.domain())?);
    // HIP is asked about each page of a segment.
    gpu.library.uncounted(|| a.staging().take(1))?;
    // Two copies for one chunk, so that the second can fail while the first is running.
    let lists = [PageList::numbered(vec![1, 0], 2), PageList::contiguous(0..4)];
    let write = a.write_pages(B, &key, gpu.registered::<Device>(b"ngpi", &[])?, lists, None);
    let buffer = run_in_step(gpu, &engine, write)?.into_buffer();
    let _send = engine.lane(Direction::Send).submit(b.send(A, TAG, target))?;
    let (received, mut bytes) = (run_in_step(gpu, &engine, a.recv(B, TAG, buffer))?, [0; 4]);
    received.buffer().copy_out(0, &mut bytes)?;
    assert_eq!(&bytes, b"ping");
    Ok(())
});
