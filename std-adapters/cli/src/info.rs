//! `pinlane info`: what this machine offers.

use std::fs;

use anyhow::Result;
use pinlane::domain::{Accelerator, Host, Libfabric, LibfabricOptions, ProviderBehaviour, Ugni};
use pinlane::memory::Vendor;
use serde::Serialize;

use crate::args::InfoArgs;
use crate::exit::Exit;
use crate::size::Bytes;
use crate::{capacity, output};

#[derive(Serialize)]
struct Info {
    version: &'static str,
    back_ends: Vec<BackEnd>,
    /// The libfabric providers that `--provider` can name.
    providers: Vec<String>,
    /// The faults of those providers that this environment does not avoid.
    warnings: Vec<Warning>,
    /// In bytes, or `None` for no limit.
    locked_memory_limit: Option<u64>,
    huge_pages: Option<HugePages>,
}

#[derive(Serialize)]
struct BackEnd {
    name: &'static str,
    usable: bool,
    /// What was found, or what is missing.
    reason: String,
}

#[derive(Serialize)]
struct Warning {
    provider: String,
    /// The fault's name in the manual.
    fault: &'static str,
    message: String,
}

#[derive(Serialize)]
struct HugePages {
    page_bytes: u64,
    reserved: u64,
    free: u64,
}

pub(crate) fn run(args: &InfoArgs) -> Result<Exit> {
    let providers = Libfabric::providers(&LibfabricOptions::new()).unwrap_or_default();
    let back_ends = vec![
        BackEnd::new("embedded", Ok("ranks as threads; needs nothing installed".to_owned())),
        BackEnd::new("host", Ok("plain or locked memory".to_owned())),
        BackEnd::new("libfabric", libfabric(&providers)),
        BackEnd::new("ugni", ugni()),
        BackEnd::new("cuda", accelerator(Vendor::Cuda)),
        BackEnd::new("hip", accelerator(Vendor::Hip)),
    ];
    let info = Info {
        version: env!("CARGO_PKG_VERSION"),
        back_ends,
        warnings: warnings(&providers),
        providers,
        locked_memory_limit: Host::lock_limit(),
        huge_pages: HugePages::read(),
    };
    if args.json { output::print_json(&info) } else { output::print(&info.text()) }?;
    Ok(Exit::Success)
}

fn libfabric(providers: &[String]) -> Result<String> {
    let (major, minor) = Libfabric::version(&LibfabricOptions::new())?;
    anyhow::ensure!(
        !providers.is_empty(),
        "version {major}.{minor} has no provider that works here"
    );
    Ok(format!("version {major}.{minor}, providers {}", providers.join(", ")))
}

fn warnings(providers: &[String]) -> Vec<Warning> {
    let Ok(version) = Libfabric::version(&LibfabricOptions::new()) else { return Vec::new() };
    let of_each = providers.iter().flat_map(|provider| {
        ProviderBehaviour::of(provider, version).faults().map(|fault| Warning {
            provider: provider.clone(),
            fault: fault.name(),
            message: fault.to_string(),
        })
    });
    of_each.collect()
}

fn ugni() -> Result<String> {
    Ok(format!("NIC address {:#x}", Ugni::open()?.address()))
}

fn accelerator(vendor: Vendor) -> Result<String> {
    Ok(Accelerator::open(vendor, 0)?.device().to_string())
}

impl BackEnd {
    fn new(name: &'static str, found: Result<String>) -> Self {
        Self { name, usable: found.is_ok(), reason: found.unwrap_or_else(|why| missing(&why)) }
    }
}

/// The reason alone, where the error would repeat the back end's name and verdict.
fn missing(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(pinlane::domain::DomainError::Unavailable { reason, .. }) => reason.clone(),
        _ => output::describe(error),
    }
}

impl HugePages {
    fn read() -> Option<Self> {
        let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
        let field = |name| capacity::field(&meminfo, name);
        Some(Self {
            page_bytes: field("Hugepagesize")?.checked_mul(1024)?,
            reserved: field("HugePages_Total")?,
            free: field("HugePages_Free")?,
        })
    }
}

impl Info {
    fn text(&self) -> String {
        let back_ends = self.back_ends.iter().map(|BackEnd { name, usable, reason }| {
            (name, format!("{:10}  {reason}", if *usable { "usable" } else { "not usable" }))
        });
        let limit = match self.locked_memory_limit {
            Some(bytes) => format!("{} (ulimit -l)", Bytes(bytes.into())),
            None => "unlimited".to_owned(),
        };
        let huge_pages = match self.huge_pages {
            Some(HugePages { reserved: 0, .. }) => "none reserved (vm.nr_hugepages)".to_owned(),
            Some(HugePages { page_bytes, reserved, free }) => {
                format!("{free} free of {reserved} reserved, {} each", Bytes(page_bytes.into()))
            }
            None => "not supported by this kernel".to_owned(),
        };
        let mut text = format!(
            "pinlane {}\n\n{}\n{}",
            self.version,
            output::table("Back ends", &back_ends.collect::<Vec<_>>()),
            output::table("Memory", &[("locked-memory limit", limit), ("huge pages", huge_pages)]),
        );
        if !self.warnings.is_empty() {
            let rows = self.warnings.iter().map(|each| (&each.provider, each.message.clone()));
            text = format!("{text}\n{}", output::table("Warnings", &rows.collect::<Vec<_>>()));
        }
        text
    }
}
