//! Sizes that `ofi_rxm` takes from the environment, and does not report.

use std::env;

use crate::transport::backend::{Fragmenting, ReadyToSend};

/// A pool grows by this many buffers, each with a header of less than `HEADER` bytes.
const POOL_BUFFERS: usize = 1024;
const HEADER: usize = 512;

const SEGMENTS_PER_MESSAGE: usize = 8;

/// Our fragments are the segments that rxm would make.
pub(super) fn fragmenting() -> Fragmenting {
    let longest_message = setting("FI_OFI_RXM_SAR_LIMIT").unwrap_or(default_segmented_limit());
    Fragmenting { len: buffer_len().max(1), longest_message }
}

/// The longest message that is sent in segments, with our settings or by a peer with the default.
/// A longer one is read by its receiver.
pub(super) fn segmented_limit() -> usize {
    fragmenting().longest_message.max(default_segmented_limit())
}

/// The longest message that rxm sends without a rendezvous, where it has segments or not.
pub(super) fn rendezvous_threshold(has_segments: bool) -> usize {
    let segmented = if has_segments { fragmenting().longest_message } else { 0 };
    segmented.max(buffer_len()).max(ReadyToSend::SHORTEST)
}

fn default_segmented_limit() -> usize {
    buffer_len().saturating_mul(SEGMENTS_PER_MESSAGE)
}

/// What one pool of bounce buffers registers. An endpoint has one to send and one to receive.
pub(super) fn pool_len() -> usize {
    buffer_len().saturating_add(HEADER).saturating_mul(POOL_BUFFERS)
}

fn buffer_len() -> usize {
    setting("FI_OFI_RXM_BUFFER_SIZE").unwrap_or(16 << 10)
}

fn setting(name: &str) -> Option<usize> {
    let text = env::var(name).ok()?;
    match text.trim().strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None => text.trim().parse().ok(),
    }
}
