//! Asks the kernel whether a peer still exists, since the software providers do not say.

use std::ffi::CStr;
use std::fs;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{set_socket_linger, socket_error};
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use crate::domain::libfabric::{SHM_DIRECTORY, SignOfLife};
use crate::transport::backend::Liveness;

/// Where to look for one peer.
pub(super) enum Whereabouts {
    /// The port that its endpoint listens on. The kernel accepts for a stopped process too.
    Listener { address: SocketAddr, connecting: Option<OwnedFd> },
    /// Its process, and the shm file that it maps.
    Process { pid: Pid, file: String },
}

impl Whereabouts {
    /// Takes the provider's own form of the peer's address. `shares_ids` says that its process is
    /// known to be in our namespace.
    pub(super) fn of(address: &[u8], sign: SignOfLife, shares_ids: bool) -> Option<Self> {
        match sign {
            SignOfLife::Listener => {
                Some(Self::Listener { address: socket_address(address)?, connecting: None })
            }
            SignOfLife::Process => {
                let name = file_name(address)?;
                let pid =
                    Pid::from_raw(name.split(':').next()?.parse().ok().filter(|&pid| pid > 0)?)?;
                // One that cannot be seen now may be in another namespace.
                if !shares_ids {
                    pidfd_open(pid, PidfdFlags::empty()).ok()?;
                }
                Some(Self::Process { pid, file: format!("{SHM_DIRECTORY}/{name}") })
            }
            SignOfLife::Probe => None,
        }
    }

    /// It does not block.
    pub(super) fn look(&mut self) -> Liveness {
        let exists = match self {
            Self::Listener { address, connecting } => knock(address, connecting),
            Self::Process { pid, file } if has_closed(*pid, file) => Err(Errno::SRCH),
            Self::Process { pid, .. } => is_running(*pid),
        };
        match exists {
            Ok(()) => Liveness::Alive,
            Err(Errno::CONNREFUSED | Errno::SRCH) => Liveness::Dead,
            Err(Errno::INPROGRESS) => Liveness::Checking,
            Err(_) => Liveness::Unknown,
        }
    }
}

fn file_name(address: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(address).ok()?.to_str().ok()?.rsplit('/').next()
}

/// Whether the file of the shm endpoint at `address` exists, or this process has it mapped.
pub(super) fn is_mappable(address: &[u8]) -> bool {
    let file = file_name(address).map(|name| format!("{SHM_DIRECTORY}/{name}"));
    file.is_some_and(|file| !has_closed(getpid(), &file))
}

/// Connects, or goes on connecting, and resets the connection as soon as there is one.
fn knock(address: &SocketAddr, connecting: &mut Option<OwnedFd>) -> Result<(), Errno> {
    let socket = match connecting.take() {
        Some(socket) => socket,
        None => {
            let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let socket = socket_with(family, SocketType::STREAM, flags, None)?;
            set_socket_linger(&socket, Some(Duration::ZERO))?;
            match connect(&socket, address) {
                Err(Errno::INPROGRESS) => socket,
                connected => return connected,
            }
        }
    };
    if is_ready(&socket, PollFlags::OUT)? {
        return socket_error(&socket)?;
    }
    *connecting = Some(socket);
    Err(Errno::INPROGRESS)
}

/// Closing removes the file, but a rank may also remove it early so as to leave nothing behind.
fn has_closed(pid: Pid, file: &str) -> bool {
    let is_mapped = |maps: String| maps.split_whitespace().any(|word| word == file);
    matches!(fs::exists(file), Ok(false))
        && fs::read_to_string(format!("/proc/{}/maps", pid.as_raw_nonzero()))
            .is_ok_and(|maps| !is_mapped(maps))
}

/// A process that has exited keeps its id until it is waited for, but its pidfd is readable.
fn is_running(pid: Pid) -> Result<(), Errno> {
    let has_exited = is_ready(&pidfd_open(pid, PidfdFlags::empty())?, PollFlags::IN)?;
    if has_exited { Err(Errno::SRCH) } else { Ok(()) }
}

fn is_ready(descriptor: &OwnedFd, event: PollFlags) -> Result<bool, Errno> {
    Ok(poll(&mut [PollFd::new(descriptor, event)], Some(&Timespec::default()))? > 0)
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    match u16::from_ne_bytes(*family).into() {
        libc::AF_INET => Some(SocketAddr::new(IpAddr::from(*rest.first_chunk::<4>()?), port)),
        libc::AF_INET6 => {
            let (host, scope) = rest.get(size_of::<u32>()..)?.split_first_chunk::<16>()?;
            let scope = u32::from_ne_bytes(*scope.first_chunk()?);
            Some(SocketAddrV6::new((*host).into(), port, 0, scope).into())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_port_is_alive_while_it_listens_even_if_nobody_accepts() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port().to_be_bytes();
        let address = [&(libc::AF_INET as u16).to_ne_bytes()[..], &port, &[127, 0, 0, 1], &[0; 8]];
        let mut peer = Whereabouts::of(&address.concat(), SignOfLife::Listener, false).unwrap();
        let mut verdict =
            || std::iter::repeat_with(|| peer.look()).find(|&seen| seen != Liveness::Checking);
        assert_eq!(verdict(), Some(Liveness::Alive));
        drop(listener);
        assert_eq!(verdict(), Some(Liveness::Dead));
    }

    #[test]
    fn an_ipv6_address_keeps_its_port_and_scope() {
        let family = (libc::AF_INET6 as u16).to_ne_bytes();
        let bytes =
            [&family[..], &[1, 2], &[0; 4], &1u128.to_be_bytes(), &7u32.to_ne_bytes()].concat();
        assert_eq!(socket_address(&bytes), "[::1%7]:258".parse().ok());
        assert_eq!(socket_address(&bytes[..27]), None);
    }
}
