//! What callers may rely on across the whole API, which no one area's tests would notice losing.

use std::error::Error;
use std::time::Duration;

use pinlane::buffer::{self, Block, Buffer, Cache, Entry, Pool, Registered, SharedBuffers};
use pinlane::buffer::{SlotRun, Staging};
use pinlane::progress::{self, Direction, Engine, Failure, Refused};
use pinlane::transport::{self, Endpoint, SendOp, Tag, TransportError, embedded};
use pinlane::window::{self, RmaOp, Window};
use pinlane::{Rank, domain, memory, pattern};
use static_assertions::assert_impl_all;

type Boxed = Box<dyn Error + Send + Sync>;

macro_rules! assert_each {
    ($bounds:tt: $($type:ty),* $(,)?) => { $(assert_each!(@one $type, $bounds);)* };
    (@one $type:ty, [$($bound:path),*]) => { assert_impl_all!($type: $($bound),*); };
}

assert_each!([Error, Send, Sync, Into<Boxed>]:
    buffer::BuildError, buffer::ReclaimError, buffer::RegisterError, buffer::SharedBuffersError,
    buffer::JoinError<Entry>, buffer::LendError, buffer::RangeError, buffer::StillInUse,
    buffer::SliceError<Entry>, buffer::StagingError, buffer::TakeError,
    buffer::LoanError<()>,
    domain::DomainError, domain::KeyError, memory::MemoryError, pattern::PatternError,
    progress::AuditError, progress::BuildError, progress::OpError, progress::Refusal,
    progress::Report, progress::WaitError, TransportError, pinlane::gpu::GpuError,
    window::ExposeError, window::RecordError, window::WindowError,
    // Those that hand something back are only as shareable as it is.
    Failure<SendOp<Entry>>, Failure<transport::RecvOp<Block>>, Failure<transport::ReadOp<SlotRun>>,
    Failure<transport::WriteOp<Registered>>, Failure<RmaOp<Entry>>, Failure<window::FlushOp>,
    Failure<transport::PagedOp<buffer::View, Entry>>, Failure<transport::PagedOp<Registered>>,
    Failure<window::ContactOp>, Refused<SendOp<Entry>>, window::Refused<Entry>,
    Failure<pinlane::gpu::CopyOp<Entry, Block>>, pinlane::gpu::ReleaseError<Block>,
    Failure<transport::DeviceOp<Entry>>,
);

assert_each!([Send, Sync]:
    Pool, Cache, Entry, SharedBuffers, SlotRun, Staging, Block, Registered, memory::Memory,
    buffer::Piece<Entry>, buffer::Frozen<Entry>, buffer::Loan, buffer::View,
    buffer::RegistrationCache,
    Engine, progress::Handle, Endpoint, embedded::Network, embedded::Faults, Window,
);

assert_each!([Send]:
    buffer::PoolBuilder, buffer::SharedBuffersBuilder, buffer::StagingBuilder,
    progress::EngineBuilder, progress::Submitter, transport::Transport, window::WindowBuilder,
);

#[test]
fn a_builder_that_refuses_names_the_setting() {
    assert_eq!(Pool::builder(0).build().unwrap_err().field(), Some("entry_size"));
    assert_eq!(SharedBuffers::builder().slots(0).build().unwrap_err().field(), Some("slots"));
    let error = Staging::builder().segment_size(0).build().unwrap_err();
    assert_eq!(error.field(), Some("segment_size"));
    let error = Engine::builder().max_in_flight(0).build().unwrap_err();
    assert_eq!(error.field(), Some("max_in_flight"));
}

#[test]
fn a_buffer_can_be_recovered_from_a_boxed_error() -> Result<(), Boxed> {
    let engine = Engine::inline()?;
    let endpoint = embedded::Network::new().connect_all(&[&engine])?.remove(0);
    let pool = Pool::builder(64).domain(endpoint.domain().clone()).build()?;
    let entry = pool.take()?;
    let address = entry.address();

    let send = || -> Result<(), Boxed> {
        let op = endpoint.send(Rank::new(1), Tag::new(0), entry);
        engine.lane(Direction::Send).submit(op)?.wait(Duration::from_secs(60))??;
        Ok(())
    };
    let failure = send().unwrap_err().downcast::<Failure<SendOp<Entry>>>().unwrap();
    assert!(matches!(failure.error.downcast_ref(), Some(TransportError::NoSuchRank { .. })));
    assert_eq!(failure.op.unwrap().into_buffer().address(), address);
    Ok(())
}
