//! Which provider and network a rank opens.

use std::fs;

use anyhow::{Context, Result};
use pinlane::domain::{DomainError, Libfabric, LibfabricOptions, ProviderBehaviour};
use pinlane::transport::Transport;
use serde::{Deserialize, Serialize};

use crate::args::FabricArgs;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fabric {
    pub provider: String,
    /// Without one, a provider over IP uses loopback and any other its first device.
    pub interface: Option<String>,
}

impl Fabric {
    pub(crate) fn new(args: &FabricArgs) -> Self {
        let provider = args.provider.as_deref().unwrap_or(LibfabricOptions::DEFAULT_PROVIDER);
        Self { provider: provider.to_owned(), interface: args.iface.clone() }
    }

    pub(crate) fn options(&self) -> LibfabricOptions {
        let options = LibfabricOptions::new().provider(&self.provider);
        match &self.interface {
            Some(name) => options.interface(name),
            None => options,
        }
    }

    /// Opens a transport that takes device memory, or else the best that the provider has.
    pub(crate) fn for_device_memory(options: LibfabricOptions) -> Result<Transport, DomainError> {
        match Transport::libfabric(&options.clone().device_memory(true)) {
            Err(DomainError::Unavailable { .. }) => Transport::libfabric(&options),
            opened => opened,
        }
    }

    /// What a rank's process takes before it has any data.
    pub(crate) fn overhead(&self) -> u128 {
        self.behaviour().footprint().into()
    }

    fn behaviour(&self) -> &'static ProviderBehaviour {
        // Without a library any version will do: opening the transport reports that.
        ProviderBehaviour::of(
            &self.provider,
            Libfabric::version(&self.options()).unwrap_or_default(),
        )
    }

    /// The network in use, if it has a name.
    pub(crate) fn network(&self) -> Option<&str> {
        self.interface.as_deref().or(self.is_over_ip().then_some("loopback"))
    }

    /// Moves off loopback, for a job whose ranks are not all on this host. The user's choice stands.
    pub(crate) fn leave_loopback(&mut self) -> Result<()> {
        if self.interface.is_none() && self.is_over_ip() {
            let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
            let interface = outward_interface(&routes).context(
                "the job spans hosts, and this one has no route; name a network with --iface",
            )?;
            self.interface = Some(interface.to_owned());
        }
        Ok(())
    }

    fn is_over_ip(&self) -> bool {
        self.behaviour().uses_ip_sockets()
    }
}

/// The interface of the default route in the kernel's table, or else of the first route.
fn outward_interface(table: &str) -> Option<&str> {
    let routes = table.lines().skip(1).filter_map(|line| {
        let mut columns = line.split_whitespace();
        Some((columns.next()?, columns.next()?))
    });
    let routes = routes.filter(|&(interface, _)| interface != "lo");
    routes.min_by_key(|&(_, destination)| destination != "00000000").map(|(interface, _)| interface)
}

/// Removes the files that the shm provider made for a process, and leaves if it is killed.
pub(crate) fn remove_files_of(process: u32) {
    let _ = Libfabric::remove_files_of(process);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_is_preferred_and_loopback_never_chosen() {
        let table = "Iface\tDestination\nlo\t0000007F\nib0\t0000000A\n";
        assert_eq!(outward_interface(&format!("{table}eth0\t00000000\n")), Some("eth0"));
        assert_eq!(outward_interface(table), Some("ib0"));
        assert_eq!(outward_interface("Iface\tDestination\nlo\t0000007F\n"), None);
    }
}
