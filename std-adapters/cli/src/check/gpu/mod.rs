//! What `pinlane check` does on a GPU beyond its pools: copies, streams, transfers and timings.

mod bench;
mod driver;
mod streams;
mod timing;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pinlane::domain::Accelerator;
use pinlane::gpu::{self, Copier};
use pinlane::progress::{Direction, Engine};
use serde::Serialize;

use self::bench::Bench;
use self::driver::Driver;
pub(super) use self::transfers::run as transfers;
use super::step::Step;
use crate::size::Bytes;

#[derive(Serialize)]
pub(super) struct Checked {
    device: String,
    streams: Vec<Step>,
    timings: Vec<timing::Timing>,
    /// One take from a staging allocator, and its release in stream order.
    release_nsec: f64,
}

impl Checked {
    pub(super) fn into_steps(self) -> impl Iterator<Item = Step> {
        let timings = self.timings.into_iter().map(|timing| {
            let timing::Timing { direction, bytes, usec, driver_usec, ratio } = timing;
            let size = Bytes(bytes as u128);
            let result = format!("{size}: {usec:.2} us a copy, the driver's own {driver_usec:.2} us; ratio {ratio:.2}");
            Step { step: direction, result }
        });
        let release =
            Step { step: "take and release", result: format!("{:.0} ns", self.release_nsec) };
        let device = Step { step: "device", result: self.device };
        [device].into_iter().chain(self.streams).chain(timings).chain([release])
    }
}

pub(super) fn run(gpu: &Arc<Accelerator>, timeout: Duration) -> Result<Checked> {
    let engine = Engine::spawn()?;
    let (driver, copier) = (Driver::open(gpu.device())?, Copier::new(&engine, gpu)?);
    let bench =
        Bench { gpu: Arc::clone(gpu), driver, copier, lane: engine.lane(Direction::Send), timeout };
    let streams = streams::STEPS.iter().map(|&(step, check, result)| {
        check(&bench).with_context(|| format!("the check of {step} failed"))?;
        Ok(Step { step, result: result.to_owned() })
    });
    let checked = Checked {
        device: gpu.name()?,
        streams: streams.collect::<Result<_>>()?,
        timings: timing::copies(&bench).context("cannot time copies")?,
        release_nsec: timing::release(&bench).context("cannot time releases")?,
    };
    drop(bench);
    engine.shutdown(timeout).map_err(|report| anyhow!("cannot shut down: {report}"))?;
    let left = gpu::reclaim();
    ensure!(left == 0, "{left} released buffers are still waiting for idle streams");
    Ok(checked)
}
