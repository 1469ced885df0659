//! Records whose checksums are right and whose fields are anything.

use arbitrary::{Result, Unstructured};

use super::{RANK, WINDOW};

const KINDS: [&[u8; 4]; 5] = [b"PLWD", b"PLWS", b"PLWG", b"PLWR", b"PLWM"];
const VERSION: u32 = 1;

pub(crate) fn sealed(mut record: Vec<u8>) -> Vec<u8> {
    record.extend(crc32fast::hash(&record).to_le_bytes());
    record
}

pub(crate) fn is_sealed(record: &[u8]) -> bool {
    record.split_last_chunk::<4>().is_some_and(|(fields, _)| sealed(fields.to_vec()) == record)
}

/// A window's frame: a sound header, then any sequence of the fields that frames are made of.
pub(super) fn frame(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let mut frame = input.choose(&KINDS)?.to_vec();
    frame.extend(VERSION.to_le_bytes());
    frame.extend(WINDOW.to_le_bytes());
    frame.extend(RANK.get().to_le_bytes());
    while !input.is_empty() {
        match input.arbitrary::<u8>()? {
            small @ 0..128 => frame.extend(u32::from(small % 8).to_le_bytes()),
            128..136 => frame.extend(input.arbitrary::<[u8; 4]>()?),
            136..192 => frame.extend(number(input)?.to_le_bytes()),
            192..240 => frame.extend(key(input)?),
            240..248 => {
                frame.extend([*b"PLSM", VERSION.to_le_bytes()].as_flattened());
                frame.extend([input.arbitrary::<u8>()?; 24]);
            }
            _ => frame.push(input.arbitrary()?),
        }
    }
    Ok(sealed(frame))
}

/// Mostly near 0 or the top, so that ranges meet, match and wrap.
fn number(input: &mut Unstructured<'_>) -> Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        low @ 0..192 => u64::from(low % 8),
        high @ 192..248 => u64::MAX - u64::from(high % 8),
        _ => input.arbitrary()?,
    })
}

fn key(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let mut key = vec![0; 60];
    key[..5].copy_from_slice(b"PLKY\x01");
    key[16..24].copy_from_slice(&number(input)?.to_le_bytes());
    key[24..32].copy_from_slice(&number(input)?.to_le_bytes());
    Ok(sealed(key))
}
