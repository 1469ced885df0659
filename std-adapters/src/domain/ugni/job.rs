//! What a process must present to uGNI: the job's credentials, and an id of its own.

use std::{env, fs, process};

const PTAG: &str = "PMI_GNI_PTAG";
const COOKIE: &str = "PMI_GNI_COOKIE";
const DEFAULT_PID_MAX: u32 = 1 << 15;
const LARGEST_PID_MAX: u32 = 1 << 22;

/// What the launcher gave every process of the job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Credentials {
    pub(super) ptag: u8,
    pub(super) cookie: u32,
}

impl Credentials {
    /// Reads them, or says what is wrong with the environment.
    pub(super) fn from_environment() -> Result<Self, String> {
        Ok(Self {
            ptag: first_entry(PTAG, "an 8-bit", |number| number.try_into().ok())?,
            // Some programs write the cookie back as a signed number.
            cookie: first_entry(COOKIE, "a 32-bit", |number| {
                number.try_into().ok().or(i32::try_from(number).ok().map(i32::cast_unsigned))
            })?,
        })
    }
}

fn first_entry<T>(name: &str, width: &str, narrow: fn(i64) -> Option<T>) -> Result<T, String> {
    let Some(list) = env::var_os(name) else {
        return Err(format!("{name} is not set (a Cray launcher or `PMI_Init` sets it)"));
    };
    let first = list.to_str().and_then(|list| list.split(':').next()?.trim().parse().ok());
    first
        .and_then(narrow)
        .ok_or_else(|| format!("{name} is {list:?}, which does not start with {width} number"))
}

/// An id for this process's `serial`th communication domain that is unique on the node.
pub(super) fn instance_id(serial: u32) -> u32 {
    let pid_max = fs::read_to_string("/proc/sys/kernel/pid_max").ok();
    let pid_max = pid_max.and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_PID_MAX);
    pack_instance_id(process::id(), pid_max, serial)
}

/// ```text
/// | 1 | pid, less its top bit | 1 | the pid's top bit | serial |
/// ```
///
/// The first 1 keeps clear of Open MPI's ids. UCX has the same first two fields and counts from 0
/// in the rest, so the second 1 keeps clear of a UCX in this process or any other.
fn pack_instance_id(pid: u32, pid_max: u32, serial: u32) -> u32 {
    let pid_bits = pid_max.max(pid + 1).clamp(2, LARGEST_PID_MAX).next_power_of_two().ilog2();
    let serial_bits = u32::BITS - pid_bits - 2;
    let marks = 0b10 | pid >> (pid_bits - 1);
    1 << 31 | pid << (serial_bits + 2) | marks << serial_bits | serial & ((1 << serial_bits) - 1)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn instance_ids_differ_from_each_other_and_from_those_of_ucx_and_open_mpi() {
        for (pid_max, shift) in [(32_768, 17), (99_999, 15), (4_194_304, 10)] {
            let half = 1 << (31 - shift);
            let pids = [1, 2, half - 1, half, half + 1, half + 2, pid_max - 1];
            let every = || pids.into_iter().flat_map(|pid| (0..256).map(move |n| (pid, n)));
            let mut taken: HashSet<u32> = every()
                .flat_map(|(pid, n)| [1 << 31 | ((pid << shift) + n), pid << 8 | n])
                .collect();
            for (pid, serial) in every() {
                assert!(taken.insert(pack_instance_id(pid, pid_max, serial)), "{pid}, {serial}");
            }
        }
    }
}
