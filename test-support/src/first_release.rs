//! Makes an endpoint look like one of the first release to its peers.

/// Takes the mark of our own rendezvous out of a `tcp;ofi_rxm` address. Whoever is given the result
/// sends long messages there by the provider's rendezvous, and refuses that endpoint's keys.
pub fn as_first_release(address: &[u8]) -> Vec<u8> {
    let mut address = address.to_vec();
    assert_eq!(address[13..16], *b"\x01VR");
    address[13..16].fill(7);
    let (fields, checksum) = address.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(fields).to_le_bytes();
    address
}
