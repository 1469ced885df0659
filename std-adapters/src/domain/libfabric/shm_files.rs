//! The files behind the shm provider's endpoints, which are named `PID:NUMBER:NUMBER`.

use std::{fs, io, process};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

pub(crate) const SHM_DIRECTORY: &str = "/dev/shm";

/// Whether `name` is that of an endpoint of process `pid`.
pub(crate) fn is_shm_name_of(pid: u32, name: &str) -> bool {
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
