//! Keeps one entry in `ofi_rxm`'s map of connections for as long as the endpoint lives.
//!
//! rxm frees that map with its last entry, yet looks in it when a receive matches a long early
//! message. If the sender has gone and was our only peer, that is a SIGSEGV. A connection that
//! fails at once stays in the map, and unlike a real one adds no socket to each poll.

use std::net::Ipv4Addr;
use std::{mem, ptr};

use pinlane_libfabric_sys as sys;

use super::object::Object;
use crate::domain::DomainError;

/// Loopback's broadcast address. The kernel refuses a TCP connection to it, and sends nothing.
const NOWHERE: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 255);

/// The address vector refuses port 0.
const PORT: u16 = 9;

/// `format` is that of the endpoint's addresses, which are IP's.
pub(super) fn add_connection(
    ep: &Object<sys::fid_ep>,
    av: &Object<sys::fid_av>,
    format: u32,
) -> Result<(), DomainError> {
    // SAFETY: all zeroes is a valid socket address.
    let (mut v4, mut v6): (libc::sockaddr_in, libc::sockaddr_in6) = unsafe { mem::zeroed() };
    (v4.sin_family, v4.sin_port) = (libc::AF_INET as _, PORT.to_be());
    v4.sin_addr.s_addr = NOWHERE.to_bits().to_be();
    (v6.sin6_family, v6.sin6_port) = (libc::AF_INET6 as _, PORT.to_be());
    v6.sin6_addr.s6_addr = NOWHERE.to_ipv6_mapped().octets();
    let is_v6 = format == sys::FI_SOCKADDR_IN6;
    let address = if is_v6 { (&raw const v6).cast() } else { (&raw const v4).cast() };

    let (caller, mut entry) = (ep.caller(), sys::FI_ADDR_NOTAVAIL);
    // SAFETY: the address vector is open, and this is one whole address of its format.
    let inserted = caller.call("fi_av_insert", || unsafe {
        sys::fi_av_insert(av.as_ptr(), address, 1, &mut entry)
    })?;
    if inserted != 1 || entry == sys::FI_ADDR_NOTAVAIL {
        return Err(caller.error("fi_av_insert", sys::FI_EADDRNOTAVAIL));
    }
    // Failing is its purpose.
    // SAFETY: the endpoint is enabled, the entry is in its address vector, and there are no bytes.
    let _ = caller.call("fi_tinject", || unsafe {
        sys::fi_tinject(ep.as_ptr(), ptr::dangling(), 0, entry, 0) as _
    });
    Ok(())
}
