//! Remote keys and their packed form.

use super::{Access, DomainId, DomainInfo, KeyFamily};
use crate::wire::{Reader, Writer};

const MAGIC: [u8; 4] = *b"PLKY";
const VERSION: u8 = 1;
/// The checksum is the last field, and covers all the others.
const CHECKED_LEN: usize = RemoteKey::PACKED_LEN - size_of::<u32>();

/// Lets a peer reach a range of registered memory. It owns nothing: its issuer must keep the
/// memory registered for as long as peers may use it.
///
/// The packed form, version 1, is 64 little-endian bytes:
///
/// | Offset | Bytes | Field |
/// |---|---|---|
/// | 0 | 4 | `PLKY` |
/// | 4 | 1 | version |
/// | 5 | 1 | length of the token |
/// | 6 | 2 | remote rights, as [`Access`] bits |
/// | 8 | 8 | id of the issuing domain |
/// | 16 | 8 | base |
/// | 24 | 8 | length |
/// | 32 | 24 | token, the device's own key, padded with zeros |
/// | 56 | 4 | [`KeyFamily`] |
/// | 60 | 4 | CRC-32 of the bytes before it |
///
/// ```
/// use pinlane::domain::{Access, DomainInfo, KeyFamily, RemoteKey};
///
/// let mut nic = DomainInfo::new("my-nic");
/// nic.key_family = Some(KeyFamily::new(*b"mine"));
/// let key = RemoteKey::new(&nic, &7u32.to_le_bytes(), 0x1000, 4096, Access::REMOTE_READ)?;
///
/// let tail = RemoteKey::unpack(&key.pack())?.slice(4000, 96)?;
/// assert_eq!((tail.base(), tail.len()), (0x1000 + 4000, 96));
/// assert!(tail.slice(0, 97).is_err());
/// # Ok::<(), pinlane::domain::KeyError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteKey {
    issuer: DomainId,
    base: u64,
    len: u64,
    token: [u8; Self::MAX_TOKEN_LEN],
    token_len: u8,
    access: Access,
    family: KeyFamily,
}

/// Why a key could not be made, read or narrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// There are too few bytes, or too many.
    #[error("a packed key is {expected} bytes long, not {found}")]
    WrongLength {
        /// The length of this form of key.
        expected: usize,
        /// The length given.
        found: usize,
    },
    /// The bytes do not start as a key does.
    #[error("these bytes are not a packed key")]
    NotAKey,
    /// A later release packed the key.
    #[error("the key has format version {0}, and this release reads version {VERSION}")]
    UnknownVersion(u8),
    /// The checksum or a field is wrong.
    #[error("the key is corrupt: {0}")]
    Corrupt(&'static str),
    /// Another kind of domain issued the key.
    #[error("the key is of family {found:?}, which this domain cannot use")]
    ForeignDomain {
        /// This domain's family, if it has keys at all.
        expected: Option<KeyFamily>,
        /// The key's.
        found: KeyFamily,
    },
    /// The range is not all inside the key's.
    #[error("{len} bytes at offset {offset} are outside the key's {size} bytes")]
    OutOfRange {
        /// Where the range starts.
        offset: u64,
        /// How long it is.
        len: u64,
        /// How many bytes the key covers.
        size: u64,
    },
    /// The device's own key is longer than [`RemoteKey::MAX_TOKEN_LEN`].
    #[error("a device key of {0} bytes is above the limit of {max}", max = RemoteKey::MAX_TOKEN_LEN)]
    TokenTooLong(usize),
    /// The memory is not registered with the domain, or the domain gave it no key.
    #[error("the domain has issued no key for this memory")]
    NoKey,
}

impl RemoteKey {
    /// The length of a packed key.
    pub const PACKED_LEN: usize = 64;
    /// The most bytes that a device's own key can have.
    pub const MAX_TOKEN_LEN: usize = 24;

    /// Makes a key, in a domain's `register`. `token` is the device's own key, and `base` is what
    /// peers call the first byte: its address, or 0 on a device that works by offsets.
    pub fn new(
        issuer: &DomainInfo,
        token: &[u8],
        base: u64,
        len: u64,
        access: Access,
    ) -> Result<Self, KeyError> {
        let mut padded = [0; Self::MAX_TOKEN_LEN];
        let room = padded.get_mut(..token.len()).ok_or(KeyError::TokenTooLong(token.len()))?;
        room.copy_from_slice(token);
        Self {
            issuer: issuer.id,
            base,
            len,
            token: padded,
            token_len: token.len() as u8,
            access: access & Access::REMOTE,
            family: issuer.key_family.ok_or(KeyError::NoKey)?,
        }
        .validated()
    }

    fn validated(self) -> Result<Self, KeyError> {
        let padding = self.token.get(self.token_len.into()..);
        if !padding.is_some_and(|padding| padding.iter().all(|&byte| byte == 0)) {
            Err(KeyError::Corrupt("its token's length is wrong"))
        } else if !Access::REMOTE.contains(self.access) {
            Err(KeyError::Corrupt("it has unknown rights"))
        } else if self.base.checked_add(self.len).is_none() {
            Err(KeyError::Corrupt("its range wraps around"))
        } else {
            Ok(self)
        }
    }

    /// What peers call the first byte.
    #[inline]
    pub fn base(&self) -> u64 {
        self.base
    }

    /// How many bytes the key covers.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the key covers no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The remote rights that the key gives.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// The device's own key.
    #[inline]
    pub fn token(&self) -> &[u8] {
        &self.token[..self.token_len.into()]
    }

    /// The kind of domain that issued it.
    #[inline]
    pub fn family(&self) -> KeyFamily {
        self.family
    }

    #[inline]
    pub(crate) fn issuer(&self) -> DomainId {
        self.issuer
    }

    /// The key for `len` bytes at `offset` within this one. Wait-free; allocates nothing.
    #[inline]
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self, KeyError> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(Self { base: self.base + offset, len, ..*self }),
            _ => Err(KeyError::OutOfRange { offset, len, size: self.len }),
        }
    }

    /// The key with only those of its rights that are in `access`, if that leaves any.
    pub(crate) fn restrict(self, access: Access) -> Result<Self, KeyError> {
        let access = self.access & access;
        if access.is_empty() { Err(KeyError::NoKey) } else { Ok(Self { access, ..self }) }
    }

    /// The packed form. Wait-free; allocates nothing.
    pub fn pack(&self) -> [u8; Self::PACKED_LEN] {
        let mut bytes = [0; Self::PACKED_LEN];
        let (fields, checksum) = bytes.split_at_mut(CHECKED_LEN);
        Writer::new(fields)
            .bytes(&MAGIC)
            .u8(VERSION)
            .u8(self.token_len)
            .u16(self.access.bits())
            .u64(self.issuer.0)
            .u64(self.base)
            .u64(self.len)
            .bytes(&self.token)
            .bytes(&self.family.0);
        Writer::new(checksum).u32(crc32fast::hash(fields));
        bytes
    }

    /// Reads a packed key of any family; [`Domain::unpack_key`](super::Domain::unpack_key) checks
    /// the family too. Wait-free; allocates nothing.
    pub fn unpack(bytes: &[u8]) -> Result<Self, KeyError> {
        let wrong_length = KeyError::WrongLength { expected: Self::PACKED_LEN, found: bytes.len() };
        let mut from = Reader::new(bytes);
        if from.array().ok_or(wrong_length)? != MAGIC {
            return Err(KeyError::NotAKey);
        }
        match from.u8().ok_or(wrong_length)? {
            VERSION => {}
            other => return Err(KeyError::UnknownVersion(other)),
        }
        let (key, checksum) = Self::read_fields(from).ok_or(wrong_length)?;
        if checksum != crc32fast::hash(&bytes[..CHECKED_LEN]) {
            return Err(KeyError::Corrupt("its checksum is wrong"));
        }
        key.validated()
    }

    fn read_fields(mut from: Reader<'_>) -> Option<(Self, u32)> {
        let key = Self {
            token_len: from.u8()?,
            access: Access::from_bits_retain(from.u16()?),
            issuer: DomainId(from.u64()?),
            base: from.u64()?,
            len: from.u64()?,
            token: from.array()?,
            family: KeyFamily(from.array()?),
        };
        let checksum = from.u32()?;
        from.rest().is_empty().then_some((key, checksum))
    }
}
