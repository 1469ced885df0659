//! The result of `pinlane run`, for a person or a script.

use anyhow::Result;
use serde::Serialize;

use crate::args::word;
use crate::control::{Measurement, Verdict};
use crate::exit::Exit;
use crate::output::{self, counted};
use crate::settings::{Memory, Op, Progress, Settings};

/// How the ranks were started.
pub(crate) enum Launch {
    /// `fallback` is why libfabric was not used, if it was wanted.
    Threads {
        fallback: Option<String>,
    },
    Processes,
}

pub(crate) struct Report<'a> {
    pub settings: &'a Settings,
    pub launch: Launch,
    pub json: bool,
}

/// Scripts rely on these names.
#[derive(Serialize)]
struct Summary<'a> {
    op: Op,
    transport: &'static str,
    provider: Option<&'a str>,
    ranks: u32,
    bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pages: Option<u32>,
    iters: u64,
    verified: bool,
    /// In decimal, because many readers of JSON round large numbers.
    checksum: String,
    usec_per_iter: f64,
    progress: Progress,
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ranks_per_node: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peers_set_up: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fallback: Option<&'a str>,
    #[serde(flatten)]
    gpu: Option<GpuSummary<'a>>,
}

#[derive(Serialize)]
struct GpuSummary<'a> {
    memory: Memory,
    device: &'a str,
    staged: bool,
    /// Where the pages of `paged` went.
    #[serde(skip_serializing_if = "Option::is_none")]
    target_memory: Option<Memory>,
}

impl Report<'_> {
    /// Prints the result, or the one message of the failure.
    pub(crate) fn announce(&self, verdict: &Verdict) -> Exit {
        match verdict {
            Verdict::Verified(measurements) => self
                .print(measurements)
                .map_or_else(|error| Exit::explain(&error), |()| Exit::Success),
            Verdict::Failed(message) => {
                output::complain(message);
                Exit::Failure
            }
            Verdict::Interrupted(signal) => {
                output::complain(format_args!("interrupted by {signal}"));
                Exit::Interrupted(*signal)
            }
        }
    }

    fn print(&self, measurements: &[Measurement]) -> Result<()> {
        let summary = self.summarise(measurements);
        if self.json { output::print_json(&summary) } else { output::print(&self.text(&summary)) }
    }

    fn summarise<'a>(&'a self, measurements: &'a [Measurement]) -> Summary<'a> {
        let &Settings { op, ranks, ranks_per_node, bytes, pages, iters, progress, .. } =
            self.settings;
        let (transport, fallback) = match &self.launch {
            Launch::Threads { fallback } => ("embedded", fallback.as_deref()),
            Launch::Processes => ("libfabric", None),
        };
        let slowest = measurements.iter().map(|rank| rank.timed).max().unwrap_or_default();
        let checksum = measurements.iter().find_map(|rank| rank.checksum);
        let peers_set_up = measurements.iter().filter_map(|rank| rank.peers_set_up).max();
        let gpus = || measurements.iter().filter_map(|rank| rank.gpu.as_ref());
        let (memory, staged) = (self.settings.memory, gpus().any(|gpu| gpu.is_staged));
        let target_memory = (op == Op::Paged).then_some(if staged { Memory::Host } else { memory });
        let gpu = gpus().next().map(|gpu| GpuSummary {
            memory,
            device: &gpu.name,
            staged,
            target_memory,
        });
        Summary {
            gpu,
            op,
            transport,
            provider: measurements.iter().find_map(|rank| rank.provider.as_deref()),
            ranks,
            bytes,
            pages: (op == Op::Paged).then_some(pages),
            iters,
            verified: checksum.is_some(),
            checksum: checksum.unwrap_or(0).to_string(),
            usec_per_iter: (slowest.as_nanos() as f64 / iters as f64).round() / 1e3,
            progress,
            network: measurements.iter().find_map(|rank| rank.network.as_deref()),
            ranks_per_node: peers_set_up.map(|_| ranks_per_node),
            peers_set_up,
            fallback,
        }
    }

    fn text(&self, summary: &Summary<'_>) -> String {
        let &Summary { op, ranks, bytes, iters, usec_per_iter, .. } = summary;
        let size = self.settings.size();
        let (ranks, iters) = (counted(ranks, "rank"), counted(iters, "iteration"));
        let heading = format!("{} of {size} on {ranks}, {iters}", word(op));

        let mut rows = vec![("transport", transport(summary))];
        rows.extend(summary.fallback.map(|why| ("fallback", why.to_owned())));
        rows.extend(summary.gpu.as_ref().map(|gpu| ("memory", memory(gpu))));
        rows.push(("progress", word(summary.progress)));
        let each = if op == Op::Pingpong { "round trip" } else { "iteration" };
        rows.push(("time", format!("{} per {each}", time(usec_per_iter))));
        if bytes > 0 && summary.ranks > 1 && usec_per_iter > 0.0 {
            let bytes_per_usec = payloads(self.settings) * bytes as f64 / usec_per_iter;
            rows.push(("bandwidth", rate(bytes_per_usec)));
        }
        rows.extend(summary.peers_set_up.map(|most| ("peers", format!("at most {most} set up"))));
        rows.push(("verified", format!("every byte, checksum {}", summary.checksum)));
        output::table(&heading, &rows)
    }
}

fn transport(summary: &Summary<'_>) -> String {
    let Some(provider) = summary.provider else {
        return "embedded, threads of one process".to_owned();
    };
    let network = summary.network.map(|name| format!(" over {name}")).unwrap_or_default();
    format!("libfabric ({provider}), separate processes{network}")
}

fn memory(gpu: &GpuSummary<'_>) -> String {
    let path = match (gpu.staged, gpu.target_memory) {
        (false, _) => "direct, with FI_HMEM",
        (true, None) => "staged, with no FI_HMEM",
        (true, Some(_)) => "staged; with no FI_HMEM, the pages go to host memory",
    };
    format!("{} ({}), {path}", word(gpu.memory), gpu.device)
}

/// How many times `--size` one rank's iteration is worth.
fn payloads(settings: &Settings) -> f64 {
    match settings.op {
        Op::Allreduce | Op::TreeAllreduce | Op::Broadcast | Op::Reduce => 1.0,
        Op::Pingpong => 2.0,
        Op::Rma | Op::RmaDynamic => 4.0,
        Op::Paged => f64::from(settings.pages),
        Op::Alltoall => f64::from(settings.ranks - 1),
    }
}

fn time(usec: f64) -> String {
    match usec {
        ..1e3 => format!("{usec:.2} us"),
        1e3..1e6 => format!("{:.2} ms", usec / 1e3),
        _ => format!("{:.2} s", usec / 1e6),
    }
}

fn rate(megabytes_per_second: f64) -> String {
    match megabytes_per_second {
        ..1e3 => format!("{megabytes_per_second:.2} MB/s"),
        _ => format!("{:.2} GB/s", megabytes_per_second / 1e3),
    }
}
