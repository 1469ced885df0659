//! `pinlane check`: takes one memory domain through a pool's whole life, and moves data if it has a
//! transport.

mod gpu;
mod step;
mod transfers;

use std::process;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pinlane::buffer::{self, Buffer, Entry, Exposed, Exposure, Pool, PoolBuilder};
use pinlane::domain::{Accelerator, Domain, Host, Ugni};
use pinlane::memory::Vendor;
use pinlane::transport::{Transport, embedded};
use serde::Serialize;

use self::step::Step;
use crate::args::{CheckArgs, DomainName, word};
use crate::exit::{Exit, ensure_usage};
use crate::fabric::{self, Fabric};
use crate::size::Bytes;
use crate::{output, tracing_errors};

// Small enough for the lowest locked-memory limit in common use, 64 KiB.
const ENTRY_BYTES: usize = 4096;
const ENTRIES_PER_CHUNK: usize = 4;
const CHUNKS: usize = 3;

#[derive(Serialize)]
struct Passed {
    domain: String,
    passed: bool,
    steps: Vec<Step>,
    transfers: Vec<Step>,
    #[serde(flatten)]
    gpu: Option<gpu::Checked>,
}

#[derive(Default)]
struct Steps {
    domain: Vec<Step>,
    transfers: Vec<Step>,
    gpu: Option<gpu::Checked>,
}

pub(crate) fn run(args: &CheckArgs) -> Result<Exit> {
    if let Some(flag) = args.fabric.given() {
        let has_use =
            matches!(args.domain, DomainName::Libfabric | DomainName::Cuda | DomainName::Hip);
        ensure_usage!(has_use, "{flag} needs --domain libfabric, cuda or hip");
    }
    let mut steps = Steps::default();
    let outcome = tracing_errors::as_failures(|| match args.domain {
        DomainName::Embedded => {
            steps.transport(embedded::Network::new().open()?.into(), args.timeout)
        }
        DomainName::Host => steps.domain(Host::locked()),
        DomainName::Libfabric => {
            let options = Fabric::new(&args.fabric).options();
            steps.transport(Transport::libfabric(&options)?, args.timeout)
        }
        DomainName::Ugni => steps.domain(Ugni::open()?),
        DomainName::Cuda => steps.accelerator(Accelerator::open(Vendor::Cuda, 0)?, args),
        DomainName::Hip => steps.accelerator(Accelerator::open(Vendor::Hip, 0)?, args),
    });
    // An endpoint that was stuck is still open.
    outcome.inspect_err(|_| fabric::remove_files_of(process::id()))?;

    let Steps { domain: steps, transfers, gpu } = steps;
    let passed = Passed { domain: word(args.domain), passed: true, steps, transfers, gpu };
    if args.json {
        output::print_json(&passed)?;
    } else {
        let Passed { mut steps, transfers, gpu, .. } = passed;
        let teardown = steps.pop();
        let on_gpu = gpu.into_iter().flat_map(gpu::Checked::into_steps);
        let steps = steps.into_iter().chain(on_gpu).chain(transfers).chain(teardown);
        let rows: Vec<_> = steps.map(|done| (done.step, done.result)).collect();
        output::print(&output::table(&format!("{} passed every check", passed.domain), &rows))?;
    }
    Ok(Exit::Success)
}

impl Steps {
    fn domain(&mut self, domain: Arc<dyn Domain>) -> Result<()> {
        self.record("open", domain.info().name.clone());
        self.registered_pool(&domain)?;
        self.close(domain)
    }

    fn transport(&mut self, transport: Transport, timeout: Duration) -> Result<()> {
        let domain = transport.domain().clone();
        self.record("open", domain.info().name.clone());
        self.registered_pool(&domain)?;
        self.transfers = transfers::run(transport, timeout)?;
        self.close(domain)
    }

    fn accelerator(&mut self, accelerator: Arc<Accelerator>, args: &CheckArgs) -> Result<()> {
        self.record("open", accelerator.device().to_string());
        let domain: Arc<dyn Domain> = accelerator.clone();
        self.registered_pool(&domain)?;
        let on_device = Pool::builder(ENTRY_BYTES).device().memory_source(accelerator.clone());
        self.grow_and_copy("device pool", on_device)?;
        self.gpu = Some(gpu::run(&accelerator, args.timeout)?);
        self.transfers = gpu::transfers(&accelerator, args)?;
        drop(accelerator);
        self.close(domain)
    }

    fn registered_pool(&mut self, domain: &Arc<dyn Domain>) -> Result<()> {
        let pool = Pool::builder(ENTRY_BYTES).domain(domain.clone());
        if domain.info().key_family.is_none() {
            self.grow_and_copy("pool", pool)?;
            self.record("keys", "none in this domain".to_owned());
            return Ok(());
        }
        let entries = self.grow_and_copy("pool", pool.exposed())?;
        entries.iter().try_for_each(|entry| round_trip_key(entry, &**domain))?;
        self.record("keys", format!("{} packed and unpacked", entries.len()));
        Ok(())
    }

    /// Takes entries until the pool has grown, and checks that each holds its own bytes.
    fn grow_and_copy<E: Exposure>(
        &mut self,
        step: &'static str,
        builder: PoolBuilder<E>,
    ) -> Result<Vec<Entry<E>>> {
        let pool =
            builder.name(step).initial(ENTRIES_PER_CHUNK).growth_step(ENTRIES_PER_CHUNK).build()?;
        let mut entries = Vec::new();
        for number in 0..CHUNKS * ENTRIES_PER_CHUNK {
            let mut entry = pool.take()?;
            entry.copy_in(0, &contents(number)).context("cannot copy into an entry")?;
            entries.push(entry);
        }
        for (number, entry) in entries.iter().enumerate() {
            let mut found = [0; ENTRY_BYTES];
            entry.copy_out(0, &mut found).context("cannot copy out of an entry")?;
            ensure!(found == contents(number), "entry {number} of the {step} changed its bytes");
        }
        let chunks = pool.stats().chunks;
        ensure!(chunks == CHUNKS, "the {step} grew to {chunks} chunks, not {CHUNKS}");
        let (count, size) = (entries.len(), Bytes(ENTRY_BYTES as u128));
        self.record(step, format!("grew to {chunks} chunks; {count} entries of {size} read back"));
        Ok(entries)
    }

    fn close(&mut self, domain: Arc<dyn Domain>) -> Result<()> {
        let leaked = buffer::leaked_bytes();
        let name = &domain.info().name;
        ensure!(leaked == 0, "{name} refused to deregister {}", Bytes(leaked as u128));
        ensure!(
            Arc::strong_count(&domain) == 1,
            "{name} is still in use after its pools have gone"
        );
        drop(domain);
        self.record("teardown", "everything deregistered and closed".to_owned());
        Ok(())
    }

    fn record(&mut self, step: &'static str, result: String) {
        self.domain.push(Step { step, result });
    }
}

fn round_trip_key(entry: &Entry<Exposed>, domain: &dyn Domain) -> Result<()> {
    let key = entry.remote_key(domain).context("cannot get an entry's key")?;
    let unpacked = domain.unpack_key(&domain.pack_key(&key)).context("cannot unpack a key")?;
    ensure!(unpacked == key, "the key {key:?} came back as {unpacked:?}");
    Ok(())
}

/// Bytes that differ from one entry to the next, and do not repeat with a power-of-two period.
fn contents(entry: usize) -> [u8; ENTRY_BYTES] {
    std::array::from_fn(|offset| ((entry + offset) % 251 + 1) as u8)
}
