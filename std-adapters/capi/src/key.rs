//! Keys, to send to peers and to use when they arrive.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use libc::EMSGSIZE;
use pinlane::domain::{KeyError, Registration, RemoteKey};

use crate::arguments::{Versioned, array, required};
use crate::buffer::{Bytes, inspect, pinlane_buffer};
use crate::domain::pinlane_domain;
use crate::error::{fail, guard};

/// The bytes in a packed key.
pub const PINLANE_PACKED_KEY_SIZE: usize = 64;
/// The most bytes in a device's own key.
pub const PINLANE_MAX_TOKEN_SIZE: usize = 24;

const _: () = assert!(PINLANE_PACKED_KEY_SIZE == RemoteKey::PACKED_LEN);
const _: () = assert!(PINLANE_MAX_TOKEN_SIZE == RemoteKey::MAX_TOKEN_LEN);

/// What a read or write of a peer's buffer needs.
#[repr(C)]
pub struct pinlane_key {
    /// The size of this struct, which you set.
    pub struct_size: usize,
    /// The remote address of the first byte, which is an offset on devices that work by offsets.
    pub base: u64,
    /// The bytes that the key covers.
    pub length: u64,
    /// The first 8 bytes of the token as a little-endian number: the key of fi_read and fi_write.
    pub value: u64,
    /// PINLANE_ACCESS_ bits.
    pub access: u32,
    /// How many bytes of the token are set.
    pub token_size: u32,
    /// The device's own key.
    pub token: [u8; PINLANE_MAX_TOKEN_SIZE],
}

// SAFETY: its fields are words, a pair of `u32` and three words of bytes, and each may be zero.
unsafe impl Versioned for pinlane_key {}

impl From<RemoteKey> for pinlane_key {
    fn from(key: RemoteKey) -> Self {
        let mut token = [0; PINLANE_MAX_TOKEN_SIZE];
        token[..key.token().len()].copy_from_slice(key.token());
        Self {
            struct_size: size_of::<Self>(),
            base: key.base(),
            length: key.len(),
            value: u64::from_le_bytes(std::array::from_fn(|index| token[index])),
            access: key.access().bits().into(),
            token_size: key.token().len() as u32,
            token,
        }
    }
}

/// Writes the PINLANE_PACKED_KEY_SIZE bytes with which a peer reaches `buffer` through `domain`,
/// into the `size` bytes at `packed`. They are versioned, checksummed and the same on every host.
/// The device would let that peer reach the whole region that the buffer is part of. Wait-free.
/// -ENOKEY: the memory has no remote access, or no key from that domain. -EMSGSIZE: no room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_key_pack(
    buffer: *const pinlane_buffer,
    domain: Option<&pinlane_domain>,
    packed: *mut c_void,
    size: usize,
) -> c_int {
    guard(|| {
        let domain = required(domain, "domain")?.get();
        let packed = required(NonNull::new(packed), "packed")?;
        if size < PINLANE_PACKED_KEY_SIZE {
            let needed = PINLANE_PACKED_KEY_SIZE;
            return Err(fail(EMSGSIZE, format_args!("a key needs {needed} bytes, not {size}")));
        }
        let narrow = |bytes: Bytes<'_>| match bytes {
            Bytes::Owned(bytes) => {
                let whole = bytes.region().registration(domain).and_then(Registration::key);
                Ok(whole
                    .ok_or(KeyError::NoKey)?
                    .slice(bytes.offset() as u64, bytes.len() as u64)?)
            }
            Bytes::Lent(view) => Ok(view.remote_key(domain)?),
        };
        // SAFETY: the caller holds the buffer, and has `size` bytes at `packed`.
        unsafe { packed.cast().write(domain.pack_key(&inspect(buffer, narrow)?)) };
        Ok(())
    })
}

/// Checks and reads the `size` bytes that a peer's pinlane_key_pack wrote. Wait-free.
/// -EINVAL: they are damaged, or no key. -EXDEV: they are from another kind of domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_key_unpack(
    domain: Option<&pinlane_domain>,
    packed: *const c_void,
    size: usize,
    key: *mut pinlane_key,
) -> c_int {
    // SAFETY: the caller has `size` bytes at `packed`, and vouches for `key`.
    guard(|| unsafe {
        let bytes = array(packed.cast::<u8>(), size, "packed")?;
        pinlane_key::from(required(domain, "domain")?.get().unpack_key(bytes)?).write(key, "key")
    })
}
