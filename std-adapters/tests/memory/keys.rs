use pinlane::domain::{Access, DomainInfo, KeyError, KeyFamily, RemoteKey};

fn issuer() -> DomainInfo {
    let mut info = DomainInfo::new("test");
    info.key_family = Some(KeyFamily::new(*b"test"));
    info
}

fn key() -> RemoteKey {
    RemoteKey::new(&issuer(), b"abc", 0x1000, 100, Access::all()).unwrap()
}

#[test]
fn a_version_1_key_keeps_opening() {
    let mut packed = Vec::from(*b"PLKY\x01\x03\x04\x00");
    for field in [0x0102_0304_0506_0708u64, 0x1000, 100] {
        packed.extend(field.to_le_bytes());
    }
    packed.extend(b"abc".iter().chain(&[0; 21]).chain(b"test"));
    packed.extend(0x1557_1f01_u32.to_le_bytes());

    let key = RemoteKey::unpack(&packed).unwrap();
    assert_eq!((key.base(), key.len(), key.token()), (0x1000, 100, &b"abc"[..]));
    assert_eq!((key.access(), key.family()), (Access::REMOTE_READ, KeyFamily::new(*b"test")));
    assert_eq!(key.pack()[..], packed);
}

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    let packed = key().pack();
    for found in 0..packed.len() {
        let refusal = Err(KeyError::WrongLength { expected: 64, found });
        assert_eq!(RemoteKey::unpack(&packed[..found]), refusal);
    }
    assert!(RemoteKey::unpack(&[&packed[..], &[0]].concat()).is_err());
    for bit in 0..packed.len() * 8 {
        let mut damaged = packed;
        damaged[bit / 8] ^= 1 << (bit % 8);
        match (bit / 8, RemoteKey::unpack(&damaged)) {
            (0..4, Err(KeyError::NotAKey)) | (4, Err(KeyError::UnknownVersion(_))) => {}
            (5.., Err(KeyError::Corrupt(_))) => {}
            (byte, other) => panic!("byte {byte}: {other:?}"),
        }
    }
}

#[test]
fn a_slice_stays_inside_its_key() {
    assert_eq!(key().slice(100, 0).unwrap().base(), 0x1000 + 100);
    for (offset, len) in [(0, 101), (101, 0), (u64::MAX, 2), (2, u64::MAX)] {
        assert_eq!(key().slice(offset, len), Err(KeyError::OutOfRange { offset, len, size: 100 }));
    }
}

#[test]
fn a_key_that_could_not_be_packed_cannot_be_made() {
    let make = |info: &DomainInfo, token: &[u8], base| {
        RemoteKey::new(info, token, base, 2, Access::REMOTE)
    };
    assert_eq!(make(&issuer(), &[1; 25], 0), Err(KeyError::TokenTooLong(25)));
    assert!(matches!(make(&issuer(), &[], u64::MAX), Err(KeyError::Corrupt(_))));
    assert_eq!(make(&DomainInfo::new("keyless"), &[], 0), Err(KeyError::NoKey));
}
