//! Copies as ops, and buffers that follow a stream, for CUDA and HIP alike.
//!
//! | To | Use |
//! |---|---|
//! | copy to, from or between devices, without blocking | [`Copier::copy`] |
//! | make a copy wait for your stream | [`CopyOp::after`] |
//! | make your stream wait for a copy | [`CopyOp::enqueue`], then [`Stream::wait_for`] |
//! | hand back a buffer that your stream is still using | [`Stream::release`] |
//!
//! ```no_run
//! use std::time::Duration;
//! use pinlane::buffer::{Pool, Staging};
//! use pinlane::domain::Accelerator;
//! use pinlane::gpu::Copier;
//! use pinlane::memory::Vendor;
//! use pinlane::progress::{Direction, Engine};
//!
//! let (engine, gpu) = (Engine::spawn()?, Accelerator::open(Vendor::Cuda, 0)?);
//! let copier = Copier::new(&engine, &gpu)?;
//! let pinned = Staging::builder().domain(gpu.clone()).build()?;
//! let on_device = Pool::builder(1 << 20).device().memory_source(gpu).build()?;
//!
//! let mut block = pinned.take(1 << 20)?;
//! block.fill(7);
//! let mut ticket = engine.lane(Direction::Send).submit(copier.copy(block, on_device.take()?))?;
//! let (_block, _filled) = ticket.wait(Duration::from_secs(5))??.into_buffers()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each uses only those before it: error, release, stream, watcher, fence, copier, copy.
mod copier;
mod copy;
mod error;
mod fence;
mod release;
mod stream;
mod watcher;

pub use copier::Copier;
pub use copy::{CopyOp, QueuedCopy};
pub use error::{GpuError, ReleaseError};
pub use release::reclaim;
pub use stream::Stream;

pub(crate) use fence::Fence;

static_assertions::assert_impl_all!(Copier: Send, Sync);
static_assertions::assert_impl_all!(Stream: Send, Sync);
