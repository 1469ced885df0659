//! Where a network device is, and how fast.

use std::fs;
use std::path::{Path, PathBuf};

/// The network device behind a domain, for a runtime that weighs one path against another.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NicInfo {
    /// The provider, as `fi_info` names it.
    pub provider: String,
    /// What `fi_info` calls the domain, such as `eth0` or `mlx5_0`.
    pub interface: String,
    /// Such as `0000:3b:00.0`, if the provider gives one.
    pub pci_address: Option<String>,
    /// The device's directory under `/sys/devices`. A virtual interface has none.
    pub sysfs_path: Option<PathBuf>,
    /// The link's speed, if the provider or the kernel knows it.
    pub bits_per_second: Option<u64>,
}

impl NicInfo {
    /// Adds what the kernel knows, since the providers over sockets say nothing of their device.
    pub(super) fn completed_from(mut self, sysfs: &Path) -> Self {
        let class = |name| sysfs.join("class").join(name).join(&self.interface);
        let on_bus = self.pci_address.iter().map(|at| sysfs.join("bus/pci/devices").join(at));
        let by_name = ["net", "infiniband"].map(|name| class(name).join("device"));
        self.sysfs_path = on_bus.chain(by_name).find_map(|link| fs::canonicalize(link).ok());

        // A link that is down, or virtual, says -1 or cannot be read.
        let megabits = fs::read_to_string(class("net").join("speed")).ok();
        let megabits = megabits.and_then(|text| text.trim().parse::<u32>().ok());
        let from_kernel = megabits.map(|megabits| u64::from(megabits) * 1_000_000);
        self.bits_per_second = self.bits_per_second.into_iter().chain(from_kernel).find(|&s| s > 0);
        self
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_kernel_supplies_only_what_the_provider_does_not() {
        let root = tempfile::tempdir().unwrap();
        let sysfs = root.path().canonicalize().unwrap();
        for (link, device) in [
            ("class/net/eth0/device", "devices/a"),
            ("class/infiniband/mlx5_0/device", "devices/b"),
            ("bus/pci/devices/0000:3b:00.0", "devices/c"),
            ("class/net/down/device", "devices/d"),
        ] {
            fs::create_dir_all(sysfs.join(link).parent().unwrap()).unwrap();
            fs::create_dir_all(sysfs.join(device)).unwrap();
            symlink(sysfs.join(device), sysfs.join(link)).unwrap();
        }
        fs::write(sysfs.join("class/net/eth0/speed"), "25000\n").unwrap();
        fs::write(sysfs.join("class/net/down/speed"), "-1\n").unwrap();
        let found = |interface: &str, pci_address: Option<&str>, bits_per_second| {
            let (provider, interface) = (String::new(), interface.to_owned());
            let pci_address = pci_address.map(str::to_owned);
            let nic =
                NicInfo { provider, interface, pci_address, sysfs_path: None, bits_per_second };
            let nic = nic.completed_from(&sysfs);
            (nic.sysfs_path, nic.bits_per_second)
        };
        let device = |name| Some(sysfs.join("devices").join(name));
        assert_eq!(found("eth0", None, Some(0)), (device("a"), Some(25_000_000_000)));
        assert_eq!(found("mlx5_0", None, Some(7)), (device("b"), Some(7)));
        assert_eq!(found("eth0", Some("0000:3b:00.0"), Some(7)), (device("c"), Some(7)));
        assert_eq!(found("down", None, None), (device("d"), None));
        assert_eq!(found("lo", None, None), (None, None));
    }
}
