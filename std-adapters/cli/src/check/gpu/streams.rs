//! Copies and releases, in order with an application's streams.
//!
//! A stream is made slow by a row of long copies. Each step would then give wrong bytes if a wait
//! were missing, and passes however fast the device is.

#![allow(unsafe_code)]

use std::sync::{Arc, mpsc};
use std::thread::{self, ThreadId};
use std::{mem, ptr};

use anyhow::{Result, ensure};
use pinlane::buffer::Staging;
use pinlane::gpu::{self, GpuError, Stream};
use pinlane::memory::MemorySource;
use pinlane::progress::{Context, Op, Refused, Step};

use super::bench::{Bench, filled};
use super::driver::Place;
use crate::check::transfers::compare;

const LEN: usize = 64 << 10;
const BALLAST: usize = 4 << 20;
const BALLAST_COPIES: usize = 8;

type Check = fn(&Bench) -> Result<()>;

pub(super) const STEPS: [(&str, Check, &str); 5] = [
    ("copies", copies, "to the device, across it and back"),
    ("waits", waits, "a copy waited for a stream, and a stream for a copy"),
    ("own stream", own_stream, "a copy ran behind the work of the caller's stream"),
    ("release", release, "a block outlasted its stream's work, and held back no other's"),
    ("progress thread", progress_thread, "left a free for the caller's thread"),
];

fn reason<T>(refused: Refused<T, GpuError>) -> GpuError {
    refused.reason
}

/// Runs `work` on a stream that is busy for a while, and waits for that stream whatever happens.
/// So what the caller made beforehand outlasts the stream's copies.
fn with_busy_stream<T>(bench: &Bench, work: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
    let (from, to, stream) =
        (bench.pinned(BALLAST)?, bench.on_device(BALLAST)?, Stream::new(&bench.gpu)?);
    // SAFETY: nothing else uses them, and they are dropped only after the wait has succeeded.
    let (source, target) = unsafe { (Place::of(&from), Place::of(&to)) };
    let outcome = (0..BALLAST_COPIES).try_for_each(|_| bench.driver.copy(source, target, &stream));
    let outcome = outcome.and_then(|()| work(&stream));
    bench.driver.synchronize(&stream).inspect_err(|_| mem::forget((from, to)))?;
    outcome
}

fn copies(bench: &Bench) -> Result<()> {
    let up = bench.copier.copy(filled(bench.pinned(LEN)?)?, bench.on_device(LEN)?);
    let across =
        bench.copier.copy(bench.run(up)?.into_buffers().map_err(reason)?.1, bench.on_device(LEN)?);
    let down =
        bench.copier.copy(bench.run(across)?.into_buffers().map_err(reason)?.1, bench.pinned(LEN)?);
    compare(&bench.run(down)?.into_buffers().map_err(reason)?.1)
}

fn waits(bench: &Bench) -> Result<()> {
    let (input, output) = (filled(bench.on_device(LEN)?)?, bench.on_device(LEN)?);
    let [first, second, third] =
        [bench.on_device(LEN)?, bench.on_device(LEN)?, bench.on_device(LEN)?];
    // SAFETY: each stream is waited for before the buffers that it uses are dropped. A copy that
    // fails keeps its own until the stream that it waits for has passed.
    let [from, to, at_first, at_second, at_third] =
        [&input, &output, &first, &second, &third].map(|buffer| unsafe { Place::of(buffer) });
    let on_host = bench.pinned(LEN)?;
    let copy = with_busy_stream(bench, |producer| {
        bench.driver.copy(from, at_first, producer)?;
        bench.run(bench.copier.copy(first, on_host).after(producer).map_err(reason)?)
    })?;
    compare(&copy.into_buffers().map_err(reason)?.1)?;

    let consumer = Stream::new(&bench.gpu)?;
    let _queued = with_busy_stream(bench, |producer| {
        bench.driver.copy(from, at_second, producer)?;
        let copy = bench.copier.copy(second, third).after(producer).map_err(reason)?;
        let queued = copy.enqueue().map_err(reason)?;
        consumer.wait_for(&queued)?;
        bench.driver.copy(at_third, to, &consumer)?;
        bench.driver.synchronize(&consumer)?;
        bench.run(queued)
    })?;
    compare(&output)
}

fn own_stream(bench: &Bench) -> Result<()> {
    let (input, middle, output) =
        (filled(bench.on_device(LEN)?)?, bench.on_device(LEN)?, bench.pinned(LEN)?);
    // SAFETY: as in `waits`.
    let (from, to) = unsafe { (Place::of(&input), Place::of(&middle)) };
    let copy = with_busy_stream(bench, |stream| {
        let copy = bench.copier.copy(middle, output).on(stream).map_err(reason)?;
        bench.driver.copy(from, to, stream)?;
        bench.run(copy)
    })?;
    compare(&copy.into_buffers().map_err(reason)?.1)
}

fn release(bench: &Bench) -> Result<()> {
    let staging = Staging::builder().domain(bench.gpu.clone()).max_bytes(2 * LEN).build()?;
    let (held, other) = (filled(staging.take(LEN)?)?, staging.take(LEN)?);
    let (output, idle) = (bench.on_device(LEN)?, Stream::new(&bench.gpu)?);
    // SAFETY: the block is released in the stream's order, and the output outlasts the wait.
    let (from, to) = unsafe { (Place::of(&held), Place::of(&output)) };
    with_busy_stream(bench, |busy| {
        bench.driver.copy(from, to, busy)?;
        busy.release(held)?;
        idle.release(other)?;
        bench.driver.synchronize(&idle)?;
        // There is no room for a third. Whatever comes back is overwritten at once.
        let mut blocks = vec![staging.take(LEN)?];
        blocks.extend(staging.take(LEN));
        blocks.iter_mut().for_each(|block| block.fill(0));
        Ok(())
    })?;
    let _both = (staging.take(LEN)?, staging.take(LEN)?);
    compare(&output)
}

fn progress_thread(bench: &Bench) -> Result<()> {
    /// Says on which thread it frees its memory.
    struct Tensor(pinlane::memory::Memory, mpsc::Sender<ThreadId>);

    impl Drop for Tensor {
        fn drop(&mut self) {
            let _ = self.1.send(thread::current().id());
        }
    }

    struct Discard(Option<pinlane::memory::Memory>);

    impl Op for Discard {
        fn poll(&mut self, _: &mut Context<'_>) -> Step {
            self.0 = None;
            Step::Done
        }
    }

    let (report, freed_on) = mpsc::channel();
    let tensor = Arc::new(Tensor(bench.gpu.allocate(LEN, 1)?, report));
    let start = ptr::NonNull::new(tensor.0.address()).expect("an allocation has an address");
    // SAFETY: these are all of the tensor's bytes, which nothing touches.
    let adopted = unsafe { bench.gpu.adopt(start, LEN, &tensor) }?;
    drop(tensor);
    bench.run(Discard(Some(adopted)))?;
    gpu::reclaim();
    ensure!(
        freed_on.try_recv() == Ok(thread::current().id()),
        "the caller's thread did not free it"
    );
    Ok(())
}
