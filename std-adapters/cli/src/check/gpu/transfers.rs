//! A GPU's buffers in messages, a write and a read, from one endpoint to itself.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use pinlane::buffer::{Device, Exposed, Exposure, Registered};
use pinlane::domain::{Accelerator, Domain, DomainError};
use pinlane::memory::MemorySource;
use pinlane::transport::{DeviceEndpoint, embedded};

use super::bench::filled;
use crate::args::CheckArgs;
use crate::check::step::Step;
use crate::check::transfers::{Loopback, RANK, SHORT, TAG, compare, submit};
use crate::fabric::Fabric;

/// More chunks than a staged read or write has in flight, and a part of one.
const LONG: usize = 2_700_007;

/// Staging is checked on every provider, and the direct way where the provider has one.
pub(in crate::check) fn run(gpu: &Arc<Accelerator>, args: &CheckArgs) -> Result<Vec<Step>> {
    let transport = match Fabric::for_device_memory(Fabric::new(&args.fabric).options()) {
        Err(DomainError::Unavailable { .. }) if args.fabric.given().is_none() => {
            embedded::Network::new().open()?.into()
        }
        opened => opened?,
    };
    let loopback = Loopback::connect(transport, args.timeout)?;
    let endpoint = DeviceEndpoint::new(&loopback.endpoint, gpu)?;
    let (name, long) = (loopback.endpoint.name(), LONG.min(loopback.endpoint.max_message_len()));
    let mut steps = Vec::new();
    for (step, domains) in [("staged", &[][..]), ("direct", endpoint.domains())] {
        let result = if step == "direct" && domains.is_empty() {
            format!("not checked: {name} does not take this memory; name a --provider with FI_HMEM")
        } else {
            let way = Way { loopback: &loopback, endpoint: &endpoint, gpu, domains };
            let context = |what| format!("the {step} {what} failed");
            way.message(SHORT)
                .and_then(|()| way.message(long))
                .with_context(|| context("message"))?;
            way.write().with_context(|| context("write"))?;
            way.read().with_context(|| context("read"))?;
            format!("messages, a write and a read on {name}, moved and compared")
        };
        steps.push(Step { step, result });
    }
    drop(endpoint);
    loopback
        .engine
        .shutdown(args.timeout)
        .map_err(|report| anyhow!("cannot shut down: {report}"))?;
    Ok(steps)
}

struct Way<'a> {
    loopback: &'a Loopback,
    endpoint: &'a DeviceEndpoint,
    gpu: &'a Accelerator,
    /// None, for buffers that are to be staged.
    domains: &'a [Arc<dyn Domain>],
}

impl Way<'_> {
    fn on_device<E: Exposure>(&self, len: usize) -> Result<Registered<E>> {
        Ok(Registered::new(self.gpu.allocate(len, 1)?, self.domains)?)
    }

    /// What a peer reads or writes, which staging leaves on the host.
    fn exposed(&self) -> Result<Registered<Exposed>> {
        if self.domains.is_empty() { self.loopback.zeros(LONG) } else { self.on_device(LONG) }
    }

    fn flush(&self) -> Result<()> {
        Ok(if self.domains.is_empty() { Ok(()) } else { self.gpu.flush_remote_writes() }?)
    }

    fn message(&self, len: usize) -> Result<()> {
        let (source, target) =
            (filled(self.on_device::<Device>(len)?)?, self.on_device::<Device>(len)?);
        let receiving = submit(&self.loopback.receives, self.endpoint.recv(RANK, TAG, target))?;
        self.loopback.wait(submit(&self.loopback.sends, self.endpoint.send(RANK, TAG, source))?)?;
        let op = self.loopback.wait(receiving)?;
        ensure!(op.received() == len, "{} bytes arrived in place of {len}", op.received());
        self.flush()?;
        compare(op.buffer())
    }

    fn write(&self) -> Result<()> {
        let (source, target) = (filled(self.on_device::<Device>(LONG)?)?, self.exposed()?);
        let key = target.remote_key(&**self.loopback.endpoint.domain())?;
        self.loopback
            .wait(submit(&self.loopback.sends, self.endpoint.write(RANK, &key, source))?)?;
        // A NIC may report a write before it has passed it on, but not deliver a later message before.
        self.loopback.message(SHORT)?;
        self.flush()?;
        compare(&target)
    }

    fn read(&self) -> Result<()> {
        let (source, target) = (filled(self.exposed()?)?, self.on_device::<Device>(LONG)?);
        let key = source.remote_key(&**self.loopback.endpoint.domain())?;
        let op = self
            .loopback
            .wait(submit(&self.loopback.receives, self.endpoint.read(RANK, &key, target))?)?;
        self.flush()?;
        compare(op.buffer())
    }
}
