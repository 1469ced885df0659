//! Refuses a job that cannot fit, which the kernel would let start and then kill.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::output::counted;
use crate::settings::Settings;
use crate::size::Bytes;
use crate::{args, ops};

/// What a rank on the embedded transport takes before it has any data.
pub(crate) const THREAD_OVERHEAD: u128 = 4 << 20;

/// Checks that this machine has the memory for `local_ranks` ranks of the job, each of which
/// takes `overhead` bytes besides its buffers.
pub(crate) fn check(settings: &Settings, local_ranks: u32, overhead: u128) -> Result<()> {
    let needed = (ops::memory_per_rank(settings) + overhead) * u128::from(local_ranks);
    let available = available(Path::new("/")).unwrap_or(isize::MAX as u64).into();
    ensure!(
        needed <= available,
        "{} of {} does not fit in memory: {} on this machine would need about {}, and {} is \
         available; lower --size{} or --ranks",
        args::word(settings.op),
        settings.size(),
        counted(local_ranks, "rank"),
        Bytes(needed),
        Bytes(available),
        if settings.pages > 0 { ", --pages" } else { "" },
    );
    Ok(())
}

/// The value, in its own unit, of one line of a file like `/proc/meminfo`.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.trim_end_matches(':') == name).then(|| words.next()?.parse().ok())?
    })
}

/// The file names of one version of control groups.
struct Cgroups {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count page cache, which the kernel gives back on demand.
    reclaimable: [&'static str; 2],
}

const CGROUPS: [Cgroups; 2] = [
    Cgroups {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: ["active_file", "inactive_file"],
    },
    Cgroups {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_active_file", "total_inactive_file"],
    },
];

/// The least room left in the machine and in each control group around this process.
fn available(root: &Path) -> Option<u64> {
    let meminfo = read(&root.join("proc/meminfo"));
    let machine = field(&meminfo, "MemAvailable").map(|kib| kib.saturating_mul(1024));
    let membership = read(&root.join("proc/self/cgroup"));
    let groups = CGROUPS.iter().filter_map(|version| version.room(root, &membership));
    groups.chain(machine).min()
}

impl Cgroups {
    fn room(&self, root: &Path, membership: &str) -> Option<u64> {
        let group = membership.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == self.controller).then_some(group)
        })?;
        let mount = root.join("sys/fs/cgroup").join(self.controller);
        Path::new(group).ancestors().filter_map(|group| self.room_in(&mount.join(group))).min()
    }

    fn room_in(&self, group: &Path) -> Option<u64> {
        let number = |name| read(&group.join(name)).trim().parse::<u64>().ok();
        let stat = read(&group.join("memory.stat"));
        let cache = self.reclaimable.iter().filter_map(|name| field(&stat, name)).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cache)))
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available(root.path())
    }

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   10 kB\n");

    #[test]
    fn the_machine_is_the_limit_outside_a_control_group() {
        assert_eq!(available_with(&[MEMINFO]), Some(10_240));
        assert_eq!(available_with(&[]), None);
    }

    #[test]
    fn a_limit_on_an_outer_group_counts_and_its_page_cache_is_free() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.current", "100\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "3000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 2500\ninactive_file 400\nactive_file 100\n"),
        ];
        assert_eq!(available_with(&files), Some(2500));
    }

    #[test]
    fn a_container_sees_its_version_1_group_at_the_mount() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/a\n4:memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(available_with(&files), Some(3000));
    }
}
