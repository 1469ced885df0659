//! Both allocators on the real CUDA and HIP adapters, over stand-in libraries that abort on a leak.

use pinlane::buffer::{Buffer, SharedBuffers, Staging, StagingError};
use pinlane::domain::Accelerator;
use pinlane::memory::Vendor;
use pinlane::progress::Direction;
use pinlane_test_support::{StandIn, isolated};

use crate::doubles::{KIB, MIB};

const GPUS: [(StandIn, Vendor); 2] =
    [(StandIn::Cuda, Vendor::Cuda), (StandIn::Hip(6), Vendor::Hip)];
const OUT_OF_MEMORY: i32 = 2;

fn with_each_gpu(body: impl Fn(StandIn, Vendor)) {
    isolated(
        |command| StandIn::install(&GPUS.map(|(library, _)| library), command),
        || GPUS.into_iter().for_each(|(library, vendor)| body(library, vendor)),
    );
}

#[test]
fn staging_pins_each_segment_once_reports_a_refusal_and_unpins() {
    with_each_gpu(|library, vendor| {
        let gpu = Accelerator::open(vendor, 0).unwrap();
        let staging = Staging::builder().segment_size(MIB).domain(gpu).build().unwrap();
        let unpinned = library.held();
        // Two calls set the device and the capture mode.
        library.fail(3, OUT_OF_MEMORY);
        assert!(matches!(staging.take(KIB), Err(StagingError::Registration { .. })));

        let blocks: Vec<_> = (0..32).map(|_| staging.take(64 * KIB).unwrap()).collect();
        assert_eq!(library.held(), unpinned + 2);
        drop((staging, blocks));
        assert_eq!(library.held(), 0);
    });
}

#[test]
fn shared_buffers_live_in_device_memory() {
    with_each_gpu(|library, vendor| {
        let gpu = Accelerator::open(vendor, 0).unwrap();
        let shared = SharedBuffers::builder().slots(2).memory_source(gpu).device().build().unwrap();
        let mut run = shared.take(0, Direction::Send, 4).unwrap();
        let mut bytes = [0; 4];
        run.copy_in(0, b"gpu!").unwrap();
        run.copy_out(0, &mut bytes).unwrap();
        assert_eq!(&bytes, b"gpu!");
        drop((shared, run));
        assert_eq!(library.held(), 0);
    });
}
