//! What these tests share.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Buffer, Device, Exposure, Local, Registered};
use pinlane::domain::{Accelerator, Domain};
use pinlane::gpu::{self, Stream};
use pinlane::memory::{Memory, MemorySource, Vendor};
use pinlane::progress::{Direction, Engine, Failure, Op, Outcome, Ticket};
use pinlane::transport::{Endpoint, Tag, Transport};
use pinlane_test_support::{ApplicationStream, StandIn, isolated_rounds};

pub(crate) type Fallible<T = ()> = Result<T, Box<dyn Error>>;

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const A: Rank = Rank::new(0);
pub(crate) const B: Rank = Rank::new(1);
pub(crate) const TAG: Tag = Tag::new(7);
const GPUS: [StandIn; 3] = [StandIn::Cuda, StandIn::Hip(5), StandIn::Hip(7)];

/// Device 1 of a stand-in, which is current on no thread unless pinlane makes it so.
pub(crate) struct Gpu {
    pub(crate) library: StandIn,
    pub(crate) device: Arc<Accelerator>,
}

/// Runs `body` in a process for each GPU library. A leak fails the test, and so does a call on a
/// progress thread that could wait for the device.
pub(crate) fn with_each_gpu(body: impl FnOnce(&Gpu)) {
    isolated_rounds(
        |command, round| {
            StandIn::install(&[GPUS[round]], command);
            command.env("STAND_IN_PROGRESS_THREAD", "pinlane");
        },
        |round| {
            body(&Gpu::open(GPUS[round], 1).unwrap());
            GPUS[round].finish_streams();
            assert_eq!((gpu::reclaim(), GPUS[round].held()), (0, 0));
            round + 1 < GPUS.len()
        },
    );
}

impl Gpu {
    pub(crate) fn open(library: StandIn, ordinal: u32) -> Fallible<Self> {
        let vendor = if library == StandIn::Cuda { Vendor::Cuda } else { Vendor::Hip };
        Ok(Self { library, device: Accelerator::open(vendor, ordinal)? })
    }

    pub(crate) fn other(&self) -> Self {
        Self::open(self.library, 0).unwrap()
    }

    pub(crate) fn try_pinned(&self, bytes: &[u8]) -> Fallible<Registered<Local>> {
        host(bytes, &[self.device.clone()])
    }

    pub(crate) fn pinned(&self, bytes: &[u8]) -> Registered<Local> {
        self.try_pinned(bytes).unwrap()
    }

    pub(crate) fn registered<E: Exposure>(
        &self,
        bytes: &[u8],
        domains: &[Arc<dyn Domain>],
    ) -> Fallible<Registered<E>> {
        let memory = self.device.allocate(bytes.len(), 1)?;
        memory.copy_in(0, bytes)?;
        Ok(Registered::new(memory, domains)?)
    }

    pub(crate) fn on_device(&self, bytes: &[u8]) -> Registered<Device> {
        self.registered(bytes, &[]).unwrap()
    }

    /// A stream of the application's, which is stuck in a kernel until it is restarted.
    pub(crate) fn busy_stream(&self) -> (Arc<ApplicationStream>, Stream) {
        let theirs = Arc::new(ApplicationStream::new(self.library, self.device.device().ordinal));
        theirs.pause(true);
        // SAFETY: the kernel copies nothing, and the owner keeps the stream, which is this device's.
        let stream = unsafe {
            theirs.launch_copy(std::ptr::null_mut(), std::ptr::null(), 0);
            Stream::from_raw(&self.device, theirs.as_raw(), Arc::clone(&theirs))
        };
        (theirs, stream.unwrap())
    }
}

pub(crate) fn host<E: Exposure>(
    bytes: &[u8],
    domains: &[Arc<dyn Domain>],
) -> Fallible<Registered<E>> {
    let memory = Memory::host(bytes.len())?;
    memory.copy_in(0, bytes)?;
    Ok(Registered::new(memory, domains)?)
}

/// Bytes that differ from their neighbours, from zero, and from those a power of two away.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = (1..=251).collect::<Vec<u8>>().repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

pub(crate) fn contents(buffer: &impl Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.copy_out(0, &mut bytes).unwrap();
    bytes
}

/// Starts `op` on a lane of its own.
pub(crate) fn start<O: Op>(engine: &Engine, op: O) -> Ticket<O> {
    engine.lane(Direction::Send).submit(op).unwrap()
}

pub(crate) fn finish<O: Op>(mut ticket: Ticket<O>) -> Outcome<O> {
    ticket.wait(PATIENCE).unwrap()
}

pub(crate) fn run<O: Op>(engine: &Engine, op: O) -> Outcome<O> {
    finish(start(engine, op))
}

/// Polls an inline engine until it has nothing more to do.
pub(crate) fn settle(engine: &Engine) {
    while engine.poll() {}
}

#[track_caller]
pub(crate) fn cause<E: Error + Clone + 'static, O>(failure: &Failure<O>) -> E {
    failure.error.downcast_ref::<E>().unwrap_or_else(|| panic!("{}", failure.error)).clone()
}

/// Ranks `A` and `B`, on one engine.
pub(crate) fn connect(engine: &Engine, [a, b]: [Transport; 2]) -> [Endpoint; 2] {
    let addresses = [a.address(), b.address()];
    [(a, A), (b, B)]
        .map(|(own, rank)| Endpoint::with_addresses(engine, own, rank, &addresses).unwrap())
}
