//! Everything that reads bytes from a peer: keys, segment names, endpoint addresses, and the
//! records and messages of a window.
//!
//! No decoder may panic, and what one accepts must encode to the same bytes again.

pub(crate) mod forge;

use arbitrary::{Result, Unstructured};
use pinlane::Rank;
use pinlane::domain::{Access, DomainInfo, KeyFamily, RemoteKey, Ugni};
use pinlane::memory::SharedName;
use pinlane::progress::Engine;
use pinlane::transport::embedded::Network;
use pinlane::transport::{Endpoint, Transport, TransportError};
use pinlane::window::fuzzing::reencode;

/// The window and rank that frames are expected from.
const WINDOW: u64 = 1;
const RANK: Rank = Rank::new(5);

/// Decodes the bytes of `data`, either as they are or with their headers and checksums made right,
/// since no fuzzer would get past a checksum.
pub fn run(data: &[u8]) {
    let _ = play(&mut Unstructured::new(data));
}

fn play(input: &mut Unstructured<'_>) -> Result<()> {
    let endpoints = input.int_in_range(1..=2)?;
    let bytes = match input.int_in_range(0..=7)? {
        0 => return check_address(input),
        1 => forge::sealed(input.bytes(input.len())?.to_vec()),
        2 => input.bytes(input.len())?.to_vec(),
        _ => forge::frame(input)?,
    };
    check_key(&bytes);
    check_ucx_key(&bytes);
    if let Ok(name) = SharedName::unpack(&bytes) {
        assert_eq!(name.pack()[..], bytes);
    }
    let accepted = reencode(&bytes, WINDOW, RANK, endpoints);
    assert!(accepted.len() <= 1, "one frame was read as two kinds");
    assert!(accepted.iter().all(|again| *again == bytes), "{bytes:?} came back as {accepted:?}");
    Ok(())
}

fn check_key(bytes: &[u8]) {
    let Ok(key) = RemoteKey::unpack(bytes) else { return };
    assert_eq!(key.pack()[..], *bytes);
    assert!(key.token().len() <= RemoteKey::MAX_TOKEN_LEN && Access::REMOTE.contains(key.access()));
    let end = key.slice(key.len(), 0).expect("the end is in range");
    assert_eq!(Some(end.base()), key.base().checked_add(key.len()));
    assert!(key.slice(key.len(), 1).is_err() && key.slice(u64::MAX, u64::MAX).is_err());
}

fn check_ucx_key(bytes: &[u8]) {
    let mut nic = DomainInfo::new("ugni");
    nic.key_family = Some(KeyFamily::new(*b"ugni"));
    if let Ok(key) = Ugni::unpack_ucx_key_as(&nic, bytes) {
        assert_eq!(Ugni::pack_ucx_key(&key).expect("it is a uGNI key")[..], *bytes);
    }
}

/// Offers an endpoint a peer's address: a real one, edited as `input` says.
fn check_address(input: &mut Unstructured<'_>) -> Result<()> {
    let network = Network::new();
    let [own, peer] = [(); 2].map(|()| Transport::from(network.open().expect("a port opens")));
    let real = peer.address();
    let (keep, reseal) = (input.int_in_range(0..=real.len())?, input.arbitrary()?);
    let mut record = [&real[..keep], input.bytes(input.len())?].concat();
    if reseal {
        record = forge::sealed(record);
    }

    let engine = Engine::builder().inline().max_in_flight(1).build().expect("an engine starts");
    let addresses = [own.address(), record];
    let record = &addresses[1];
    // The magic and the version, then the domain, then the network.
    let is_sound = record.len() >= 24 && record[..8] == real[..8] && forge::is_sealed(record);
    match Endpoint::with_addresses(&engine, own, Rank::new(0), &addresses) {
        Ok(endpoint) => {
            assert!(is_sound || record.is_empty());
            assert_eq!(endpoint.reaches(Rank::new(1)), record.get(16..20) == real.get(16..20));
        }
        Err(error) => assert!(!is_sound && matches!(error, TransportError::Bootstrap(_))),
    }
    Ok(())
}
