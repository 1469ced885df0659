//! The files behind the shm provider's endpoints, which are named `PID:NUMBER:NUMBER`.

use std::ffi::CString;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io, process};

use pinlane_core::sync::{AtomicU32, Ordering};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, test_kill_process};

use super::object::Caller;
use crate::domain::DomainError;

pub(crate) const SHM_DIRECTORY: &str = "/dev/shm";

const SCHEME: &str = "fi_shm://";

/// The file of an endpoint that is about to be enabled.
///
/// The provider's own names count from 0 in each process id, so they collide with files from before
/// an `exec`, and from other containers that share the directory.
pub(super) struct ShmFile(String);

impl ShmFile {
    pub(super) fn unique() -> Self {
        static NAMED: AtomicU32 = AtomicU32::new(0);
        Self(format!("{}{}", own_prefix(), NAMED.fetch_add(1, Ordering::Relaxed)))
    }

    pub(super) fn address(&self) -> CString {
        CString::new(format!("{SCHEME}{}", self.0)).expect("it is digits and punctuation")
    }

    /// The provider leaves the file sparse, so that once the directory has filled up, the first
    /// touch of a page would be a SIGBUS, here or in a peer.
    pub(super) fn reserve(&self, caller: &Caller) -> Result<(), DomainError> {
        let allocate = || {
            let file = File::options().write(true).open(Path::new(SHM_DIRECTORY).join(&self.0))?;
            let len = file.metadata()?.len();
            io::Result::Ok(retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, len))?)
        };
        allocate()
            .map_err(|error| caller.error("fallocate", error.raw_os_error().unwrap_or(libc::EIO)))
    }
}

/// `PID:NUMBER:`, with a number that an `exec` changes.
fn own_prefix() -> String {
    static IMAGE: OnceLock<u32> = OnceLock::new();
    let image = IMAGE.get_or_init(|| RandomState::new().hash_one(()) as u32);
    format!("{}:{image}:", process::id())
}

/// Whether this is the address of an shm endpoint that this process opened.
pub(crate) fn is_of_this_process(address: &[u8]) -> bool {
    let name = address.strip_prefix(SCHEME.as_bytes());
    name.is_some_and(|name| name.starts_with(own_prefix().as_bytes()))
}

/// Whether `name` is that of an endpoint of process `pid`.
fn is_shm_name_of(pid: u32, name: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let numbers = name.strip_prefix(&format!("{pid}:")).and_then(|rest| rest.split_once(':'));
    numbers.is_some_and(|(first, second)| is_number(first) && is_number(second))
}

pub(super) fn remove_files_of(pid: u32) -> io::Result<usize> {
    let other = i32::try_from(pid).ok().and_then(Pid::from_raw).filter(|_| pid != process::id());
    if other.is_some_and(|other| test_kill_process(other) != Err(Errno::SRCH)) {
        let message = format!("process {pid} is still running, or has not been waited for");
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
    }
    let is_gone = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    let files = match fs::read_dir(SHM_DIRECTORY) {
        Err(error) if is_gone(&error) => return Ok(0),
        files => files?,
    };
    let mut removed = 0;
    for file in files {
        let file = file?;
        if file.file_name().to_str().is_some_and(|name| is_shm_name_of(pid, name)) {
            match fs::remove_file(file.path()) {
                Ok(()) => removed += 1,
                Err(error) if is_gone(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(removed)
}
