//! A stream that is being captured into a graph. The stand-ins abort if anything would spoil that.

use pinlane::buffer::{Device, Pool, Registered};
use pinlane::gpu::{Copier, GpuError};
use pinlane::memory::MemorySource;
use pinlane::progress::Engine;

use crate::support::{Gpu, contents, run, with_each_gpu};

/// Runs `body` while an application's stream is being captured, in the global mode.
fn during_a_capture<T>(gpu: &Gpu, body: impl FnOnce() -> T) -> T {
    let (theirs, _) = gpu.busy_stream();
    theirs.finish();
    theirs.capture(true);
    let result = body();
    assert_eq!(gpu.library.capture_mode(), 0);
    theirs.capture(false);
    result
}

#[test]
fn pinning_and_unpinning_disturb_no_capture() {
    with_each_gpu(|gpu| {
        during_a_capture(gpu, || {
            let before = gpu.library.held();
            let pinned = gpu.pinned(b"x");
            assert_eq!(gpu.library.held(), before + 1);
            drop(pinned);
            assert_eq!(gpu.library.held(), before);
        });
    });
}

#[test]
fn a_pool_grows_zeroed_and_is_freed_during_a_capture() {
    with_each_gpu(|gpu| {
        let (before, pool) = (gpu.library.held(), Pool::builder(4).device());
        let pool = pool.memory_source(gpu.device.clone()).build().unwrap();
        let entry = during_a_capture(gpu, || pool.take().unwrap());
        assert_eq!(contents(&entry), [0; 4]);
        during_a_capture(gpu, || drop((entry, pool)));
        assert_eq!(gpu.library.held(), before);
    });
}

#[test]
fn a_capture_is_refused_on_its_own_stream_and_not_disturbed_from_others() {
    with_each_gpu(|gpu| {
        let (engine, (theirs, stream)) = (Engine::inline().unwrap(), gpu.busy_stream());
        let copier = Copier::new(&engine, &gpu.device).unwrap();
        let target = || Registered::<Device>::new(gpu.device.allocate(1, 1).unwrap(), &[]).unwrap();
        let copy = || copier.copy(gpu.pinned(b"a"), target());
        theirs.finish();
        theirs.capture(true);
        assert_eq!(copy().after(&stream).unwrap_err().reason, GpuError::Capturing);
        let never_queued = copy().on(&stream).unwrap().enqueue().unwrap_err();
        assert_eq!(never_queued.reason, GpuError::Capturing);
        let refused = stream.release(gpu.pinned(b"kept")).unwrap_err();
        assert_eq!(refused.cause(), &GpuError::Capturing);
        assert_eq!(&refused.into_buffer()[..], b"kept");
        run(&engine, copy()).unwrap();
        theirs.capture(false);
    });
}
