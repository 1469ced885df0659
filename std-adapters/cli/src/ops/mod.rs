//! What the ranks do.

mod alltoall;
mod collective;
mod exercise;
mod gpu;
mod gpu_pingpong;
mod paged;
mod pingpong;
mod pipeline;
mod relay;
mod ring;
mod rma;
mod series;
#[cfg(test)]
mod tests;
mod vector;

use std::sync::Arc;

use anyhow::Result;
use pinlane::domain::Accelerator;

use self::exercise::measure;
use self::pipeline::{DEPTH, PIECE};
pub(crate) use self::series::ELEMENT;
use crate::control::Measurement;
use crate::session::Session;
use crate::settings::{Op, Settings};

pub(crate) fn run(session: &Session<'_>, gpu: Option<&Arc<Accelerator>>) -> Result<Measurement> {
    use self::collective::Collective;
    if let Some(gpu) = gpu {
        return run_on_gpu(session, &gpu::Gpu::new(session, gpu)?);
    }
    match session.settings.op {
        Op::Allreduce => measure(session, Collective::ring_allreduce(session)?),
        Op::TreeAllreduce => measure(session, Collective::tree_allreduce(session)?),
        Op::Broadcast => measure(session, Collective::broadcast(session)?),
        Op::Reduce => measure(session, Collective::reduce(session)?),
        Op::Alltoall => measure(session, alltoall::Alltoall::new(session)?),
        Op::Pingpong => pingpong::measure(session),
        Op::Rma => measure(session, rma::Rma::allocated(session)?),
        Op::RmaDynamic => measure(session, rma::Rma::dynamic(session)?),
        Op::Paged => measure(session, paged::Paged::on_host(session)?),
    }
}

fn run_on_gpu(session: &Session<'_>, gpu: &gpu::Gpu) -> Result<Measurement> {
    let measurement = match session.settings.op {
        Op::Paged => measure(session, paged::Paged::on_gpu(session, gpu)?)?,
        _ => gpu_pingpong::Pingpong::measure(session, gpu)?,
    };
    Ok(Measurement { gpu: Some(gpu.usage()?), ..measurement })
}

/// An upper estimate of the buffers of one rank, in bytes.
pub(crate) fn memory_per_rank(settings: &Settings) -> u128 {
    let copies = match settings.op {
        Op::Allreduce | Op::TreeAllreduce | Op::Broadcast | Op::Reduce => 1,
        Op::Pingpong => 2,
        Op::Alltoall => 2 * u128::from(settings.ranks),
        Op::Rma | Op::RmaDynamic => rma::COPIES,
        Op::Paged => return paged::memory_per_rank(settings),
    };
    let in_flight = settings.bytes.min(PIECE) * 8 * DEPTH;
    copies * settings.bytes as u128 + in_flight as u128
}
