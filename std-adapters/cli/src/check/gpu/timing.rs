//! Times a stream of copies as ops, beside the same copies through the driver's own call.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::Result;
use pinlane::buffer::{Buffer, Piece, Staging};
use pinlane::gpu::Stream;
use serde::Serialize;

use super::bench::Bench;
use super::driver::Place;
use crate::check::transfers::submit;

const SIZES: [usize; 4] = [4 << 10, 64 << 10, 1 << 20, 4 << 20];
/// One round queues this many bytes, in at most this many copies, and then waits for them all.
const ROUND_BYTES: usize = 16 << 20;
const MOST_COPIES: usize = 256;
/// The first warms up, and the best of all counts.
const ROUNDS: usize = 3;
const RELEASES: u32 = 1000;

#[derive(Serialize)]
pub(super) struct Timing {
    pub(super) direction: &'static str,
    pub(super) bytes: usize,
    pub(super) usec: f64,
    pub(super) driver_usec: f64,
    /// The driver's time over ours.
    pub(super) ratio: f64,
}

pub(super) fn copies(bench: &Bench) -> Result<Vec<Timing>> {
    let mut timings = Vec::new();
    for bytes in SIZES {
        let len = ROUND_BYTES.min(MOST_COPIES * bytes);
        let (pinned, on_device) =
            (pieces(bench.pinned(len)?, bytes)?, pieces(bench.on_device(len)?, bytes)?);
        let (up, pairs) =
            time(bench, "to the device", pinned.into_iter().zip(on_device).collect())?;
        let (down, _) =
            time(bench, "to the host", pairs.into_iter().map(|(a, b)| (b, a)).collect())?;
        timings.extend([up, down]);
    }
    Ok(timings)
}

fn pieces<B: Buffer + Sync>(buffer: B, bytes: usize) -> Result<Vec<Piece<B>>> {
    let (count, mut rest) = (buffer.len() / bytes, Piece::new(buffer));
    Ok((0..count).map(|_| rest.split_to(bytes)).collect::<Result<_, _>>()?)
}

fn time<S: Buffer, T: Buffer>(
    bench: &Bench,
    direction: &'static str,
    mut pairs: Vec<(S, T)>,
) -> Result<(Timing, Vec<(S, T)>)> {
    let (count, bytes, stream) = (pairs.len(), pairs[0].0.len(), Stream::new(&bench.gpu)?);
    let (mut ours, mut theirs, mut tickets) =
        (Duration::MAX, Duration::MAX, Vec::with_capacity(count));
    for _ in 0..ROUNDS {
        let start = Instant::now();
        for (source, target) in pairs.drain(..) {
            tickets.push(submit(&bench.lane, bench.copier.copy(source, target).pipelined())?);
        }
        for mut ticket in tickets.drain(..) {
            let copy = ticket.wait(bench.timeout)?.map_err(|failure| failure.error)?;
            pairs.push(copy.into_buffers().map_err(|refused| refused.reason)?);
        }
        ours = ours.min(start.elapsed());

        let start = Instant::now();
        let queued = pairs.iter().try_for_each(|(source, target)| {
            // SAFETY: the buffers are left alone until the wait below.
            let (from, to) = unsafe { (Place::of(source), Place::of(target)) };
            bench.driver.copy(from, to, &stream)
        });
        bench.driver.synchronize(&stream).and(queued)?;
        theirs = theirs.min(start.elapsed());
    }
    let [usec, driver_usec] = [ours, theirs].map(|time| time.as_secs_f64() * 1e6 / count as f64);
    Ok((Timing { direction, bytes, usec, driver_usec, ratio: driver_usec / usec }, pairs))
}

/// Nanoseconds for one take and its release, on a stream with no other work.
pub(super) fn release(bench: &Bench) -> Result<f64> {
    let (staging, stream) =
        (Staging::builder().domain(bench.gpu.clone()).build()?, Stream::new(&bench.gpu)?);
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        for _ in 0..RELEASES {
            stream.release(staging.take(64 << 10)?)?;
        }
        best = best.min(start.elapsed());
    }
    bench.driver.synchronize(&stream)?;
    Ok(best.as_secs_f64() * 1e9 / f64::from(RELEASES))
}
