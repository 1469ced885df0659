//! The progress engine: it runs ops, on a thread of its own or on yours.
//!
//! An [`Op`] is a state machine that owns its buffers. Any thread submits one on a [`Lane`], with
//! no lock, and gets a [`Ticket`]. The [`Engine`] polls the op until it ends, and the ticket gives
//! it back. Every accepted op resolves exactly once, whatever races with it.
//!
//! ```
//! use std::time::Duration;
//! use pinlane::progress::{Context, Direction, Engine, Op, Step};
//!
//! /// Sums its bytes, a piece at a time.
//! struct Checksum { bytes: Vec<u8>, done: usize, sum: u64 }
//!
//! impl Op for Checksum {
//!     fn poll(&mut self, _: &mut Context<'_>) -> Step {
//!         let Some(piece) = self.bytes[self.done..].chunks(256).next() else { return Step::Done };
//!         self.sum += piece.iter().map(|&byte| u64::from(byte)).sum::<u64>();
//!         self.done += piece.len();
//!         Step::Progressed
//!     }
//! }
//!
//! let engine = Engine::spawn()?;
//! let lane = engine.lane(Direction::Send);
//! let mut ticket = lane.submit(Checksum { bytes: vec![2; 1000], done: 0, sum: 0 })?;
//! let checksum = ticket.wait(Duration::from_secs(10))??;
//! assert_eq!(checksum.sum, 2000);
//! engine.shutdown(Duration::from_secs(10))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Once the engine is warm, submitting, running and waiting take no lock, allocate nothing, and
//! make no system call except to sleep or to wake a sleeper. Failures allocate.
//!
//! In a forked child, all that was inherited refuses with a `Forked` error or does nothing.

mod batch;
mod builder;
mod clock;
mod counter;
mod descriptor;
mod diagnosis;
mod driver;
mod engine;
mod error;
mod handle;
mod idle;
mod lane;
mod op;
mod options;
mod shared;
mod sleep;
mod source;
mod submitter;
mod ticket;
mod unwind;
mod wait;

pub use batch::Batch;
pub use builder::{EngineBuilder, MAX_IN_FLIGHT};
pub use counter::Counter;
pub use diagnosis::{AuditError, DescriptorCounts, LaneSnapshot, OpSnapshot, Report, Snapshot};
pub use engine::Engine;
pub use error::{BuildError, Failure, OpError, Outcome, Refusal, Refused, WaitError};
pub use handle::Handle;
pub use idle::Idle;
pub use lane::Lane;
pub use op::{Context, Custody, MAX_OP_ALIGN, MAX_OP_SIZE, Op, Step};
pub use options::Options;
pub use pinlane_core::lanes::{Corruption, Direction, LaneId, Phase, Token};
pub use source::{Activity, Sleep, Source, SourceKey, Wakeups};
pub use submitter::Submitter;
pub use ticket::Ticket;
use unwind::{attempt, contain};

static_assertions::assert_impl_all!(Engine: Send, Sync);
static_assertions::assert_impl_all!(Lane: Send, Sync);
static_assertions::assert_impl_all!(Counter: Send, Sync);
static_assertions::assert_impl_all!(Ticket<Box<dyn Op>>: Send, Sync, Unpin);
