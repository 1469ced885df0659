//! `paged/`: the time for one page of a paged write between two processes on loopback, beside NIXL
//! on UCX. Both poll without a thread, and have their regions on transparent huge pages.

use std::env;
use std::io::{self, Error};
use std::process::Command;

use super::programs::{Binary, Process};
use crate::harness::{OURS, Suite};

const PAGES: u32 = 1024;

#[derive(Clone, Copy)]
struct Shape {
    /// libfabric's name for the transport, and that of `nixl_paged.py`.
    transport: (&'static str, &'static str),
    page_bytes: u32,
    iters: u32,
}

pub(super) fn run(suite: &mut Suite<'_>) {
    let (tcp, shm) = (("tcp;ofi_rxm", "tcp"), ("shm", "shm"));
    for (name, shape) in [
        ("paged/tcp-4KiB", Shape { transport: tcp, page_bytes: 4 << 10, iters: 10 }),
        ("paged/tcp-64KiB", Shape { transport: tcp, page_bytes: 64 << 10, iters: 3 }),
        ("paged/shm-4KiB", Shape { transport: shm, page_bytes: 4 << 10, iters: 10 }),
        ("paged/shm-64KiB", Shape { transport: shm, page_bytes: 64 << 10, iters: 3 }),
    ] {
        let mut binary = Binary::new(suite.options());
        suite.case(name, |case| {
            case.spans_cpus();
            case.halve_rounds();
            case.enter(OURS, |contender| contender.external(move || ours(&mut binary, shape)));
            case.enter("NIXL", |contender| {
                // Starting Python takes longer than a sample, so it stays, asleep between them.
                let mut running = None;
                contender.external(move || match &mut running {
                    Some(process) => nixl(process),
                    None => nixl(running.insert(start_nixl(shape)?)),
                });
            });
        });
    }
}

fn ours(binary: &mut Binary, shape: Shape) -> io::Result<f64> {
    let flags = ["--pages", &PAGES.to_string()];
    let ns = binary.time("paged", shape.transport.0, shape.page_bytes, shape.iters, &flags)?;
    Ok(ns / f64::from(PAGES))
}

fn start_nixl(shape: Shape) -> io::Result<Process> {
    let cure = "run scripts/bench, or set PINLANE_BENCH_NIXL to a Python that has nixl-cu12";
    let python = env::var_os("PINLANE_BENCH_NIXL");
    let mut command = Command::new(python.ok_or_else(|| Error::other(format!("no NIXL; {cure}")))?);
    command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/nixl_paged.py"), shape.transport.1]);
    command.args([PAGES, shape.page_bytes, shape.iters].map(|number| number.to_string()));
    Process::start(&mut command, cure)
}

fn nixl(process: &mut Process) -> io::Result<f64> {
    let answer = process.ask()?;
    let ns = answer.trim().parse::<f64>();
    Ok(ns.map_err(|_| Error::other(format!("NIXL printed: {answer}")))? / f64::from(PAGES))
}
