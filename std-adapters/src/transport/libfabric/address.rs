//! Endpoint addresses, and which of them can reach each other.

use std::fs;
use std::os::unix::fs::MetadataExt;

use pinlane_libfabric_sys as sys;

use crate::domain::DomainError;
use crate::domain::libfabric::{EndpointObjects, Entry, Object, SHM_DIRECTORY};

/// The longest address of any provider, which is shm's path.
const MAX_LEN: usize = 256;

/// An address as `fi_av_insert` wants it: aligned, and followed by zeros.
#[repr(C, align(8))]
pub(super) struct Padded(pub(super) [u8; MAX_LEN]);

/// Enters an address that [`Form::check`] has passed.
pub(super) fn insert(
    av: &Object<sys::fid_av>,
    address: &Padded,
) -> Result<sys::fi_addr_t, DomainError> {
    let mut entry = sys::FI_ADDR_NOTAVAIL;
    // SAFETY: the address vector is open, and the check made sure of one whole address.
    let inserted = av.caller().call("fi_av_insert", || unsafe {
        sys::fi_av_insert(av.as_ptr(), address.0.as_ptr().cast(), 1, &mut entry)
    })?;
    if inserted != 1 || entry == sys::FI_ADDR_NOTAVAIL {
        return Err(av.caller().error("fi_av_insert", sys::FI_EADDRNOTAVAIL));
    }
    Ok(entry)
}

/// What a peer's address must look like, since `fi_av_insert` is not told its length.
#[derive(Debug)]
pub(super) enum Form {
    Text,
    /// The length, and for a socket address its family, which is what gives the provider the length.
    Fixed {
        len: usize,
        prefix: Vec<u8>,
    },
}

impl Form {
    pub(super) fn like(own: &[u8], entry: Entry<'_>) -> Self {
        let family_len = match entry.info().addr_format {
            sys::FI_ADDR_STR => return Self::Text,
            sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6 => {
                size_of::<libc::sa_family_t>()
            }
            _ => 0,
        };
        Self::Fixed { len: own.len(), prefix: own.iter().copied().take(family_len).collect() }
    }

    pub(super) fn check(&self, address: &[u8]) -> Option<Padded> {
        let fits = match self {
            Self::Text => address.first() != Some(&0) && address.last() == Some(&0),
            Self::Fixed { len, prefix } => address.len() == *len && address.starts_with(prefix),
        };
        let mut padded = Padded([0; MAX_LEN]);
        padded.0.get_mut(..address.len())?.copy_from_slice(address);
        fits.then_some(padded)
    }
}

/// The endpoint's own address.
pub(super) fn of(endpoint: &EndpointObjects) -> Result<Vec<u8>, DomainError> {
    let (mut address, mut len) = (Padded([0; MAX_LEN]), MAX_LEN);
    // SAFETY: the endpoint is enabled, and `len` says how much room there is.
    endpoint.ep.caller().call("fi_getname", || unsafe {
        sys::fi_getname(endpoint.ep.as_ptr(), address.0.as_mut_ptr().cast(), &mut len)
    })?;
    Ok(address.0[..len.min(MAX_LEN)].to_vec())
}

/// Bytes that are equal for endpoints that can reach each other.
pub(super) fn network(entry: Entry<'_>) -> Vec<u8> {
    // Containers on one host may have their own shared memory and loopback.
    let shared = if entry.is_shm() {
        Some(SHM_DIRECTORY)
    } else {
        entry.is_loopback().then_some("/proc/thread-self/ns/net")
    };
    let place = shared.map(|path| {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let (device, inode) = fs::metadata(path).map_or((0, 0), |file| (file.dev(), file.ino()));
        format!("{} {device} {inode}", boot.trim())
    });
    let (provider, format) = (entry.provider(), entry.info().addr_format);
    // A peer that cannot join fragments would take the first for a whole message.
    let protocol = if entry.behaviour().needs_fragments { " in fragments" } else { "" };
    format!("libfabric {provider} {format} {}{protocol}", place.unwrap_or_default()).into_bytes()
}

/// Bytes that are equal for processes that know each other by the same ids.
pub(super) fn process_namespace() -> [u8; 8] {
    fs::metadata("/proc/thread-self/ns/pid").map_or(0, |file| file.ino()).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_address_of_our_own_form_reaches_the_provider() {
        let socket = Form::Fixed { len: 4, prefix: vec![2, 0] };
        assert_eq!(socket.check(&[2, 0, 7, 7]).unwrap().0[..5], [2, 0, 7, 7, 0]);
        for wrong in [&[2, 0, 7][..], &[2, 0, 7, 7, 7], &[10, 0, 7, 7], &[]] {
            assert!(socket.check(wrong).is_none(), "{wrong:?}");
        }

        assert!(Form::Text.check(b"fi_shm://1:0:0\0").is_some());
        let too_long = [&[b'x'; MAX_LEN][..], b"\0"].concat();
        for wrong in [&b"unterminated"[..], b"\0", b"", &too_long] {
            assert!(Form::Text.check(wrong).is_none(), "{wrong:?}");
        }
    }
}
