//! What a rank shares with the other ranks, and how it should wait because of that.

use std::num::NonZero;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use pinlane::progress::{Engine, Idle};
use serde::{Deserialize, Serialize};

use crate::control::Bootstrap;
use crate::settings::{Progress, Settings};

/// How long an idle thread stays awake if it shares its processor, and if it has one to itself. The
/// second outlasts any ordinary message, which would otherwise be timed with a sleep in it.
const CROWDED_AWAKE: Duration = Duration::from_micros(500);
const ROOMY_AWAKE: Duration = Duration::from_secs(1);

pub(super) struct Placement {
    /// How many ranks, this one included, are on this machine.
    pub local_ranks: u32,
    /// How many of those may run on the same processors.
    rivals: u32,
    pub spans_hosts: bool,
}

#[derive(Serialize, Deserialize)]
struct Whereabouts {
    /// Unlike the host name, this is the same in all the containers that share the memory.
    boot_id: String,
    network_namespace: String,
    allowed_cpus: String,
}

impl Placement {
    /// Ranks that one launcher of ours has started.
    pub(super) fn together(ranks: u32) -> Self {
        Self { local_ranks: ranks, rivals: ranks, spans_hosts: false }
    }

    /// Asks every rank where it is.
    pub(super) fn survey(bootstrap: Bootstrap<'_>) -> Result<Self> {
        let here = Whereabouts::read().context("cannot read /proc")?;
        let mut placement = Self::together(0);
        for part in bootstrap.all_gather(&serde_json::to_vec(&here)?)? {
            let there: Whereabouts = serde_json::from_slice(&part)?;
            let is_local = there.boot_id == here.boot_id;
            placement.local_ranks += u32::from(is_local);
            placement.rivals += u32::from(is_local && there.allowed_cpus == here.allowed_cpus);
            placement.spans_hosts |= !is_local || there.network_namespace != here.network_namespace;
        }
        Ok(placement)
    }

    pub(super) fn engine(&self, settings: &Settings) -> Result<Engine> {
        let builder = match settings.progress {
            Progress::Thread => Engine::builder(),
            Progress::Inline => Engine::builder().inline(),
        };
        // A thread that spins would take the processor from the one that it is waiting for.
        let idle = match self.is_crowded(settings) {
            true => Idle::YieldThenSleep { awake: CROWDED_AWAKE },
            false => Idle::Sleep { spin: ROOMY_AWAKE },
        };
        Ok(builder.idle(idle).build()?)
    }

    /// Whether the engine will sleep often enough to be worth a descriptor, whose upkeep costs the
    /// provider system calls.
    pub(super) fn wants_wait_descriptor(&self, settings: &Settings) -> bool {
        settings.progress == Progress::Thread || self.is_crowded(settings)
    }

    fn is_crowded(&self, settings: &Settings) -> bool {
        let threads_per_rank = match settings.progress {
            Progress::Thread => 2,
            Progress::Inline => 1,
        };
        let processors = thread::available_parallelism().map_or(1, NonZero::get);
        self.rivals as usize * threads_per_rank > processors
    }
}

impl Whereabouts {
    fn read() -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let allowed_cpus = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        let network_namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        Ok(Self {
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
            network_namespace: network_namespace.display().to_string(),
            allowed_cpus: allowed_cpus.unwrap_or_default().to_owned(),
        })
    }
}
