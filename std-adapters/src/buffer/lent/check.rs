//! What can be checked about a span before it is registered.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::LendError;
use crate::domain::Accelerator;
use crate::memory::{DeviceId, MemoryKind, Span, page_size};

/// The addresses of `span`, if it has some and could exist.
#[inline]
pub(super) fn existing(span: Span) -> Option<Range<usize>> {
    let start = span.address().addr();
    start.checked_add(span.len()).filter(|_| span.len().cast_signed() > 0).map(|end| start..end)
}

/// As [`existing`], with the reason.
pub(super) fn addresses(span: Span) -> Result<Range<usize>, LendError> {
    existing(span).ok_or(if span.is_empty() { LendError::Empty } else { LendError::Overflow(span) })
}

/// Checks that `span` is mapped, and gives the device that has it unless that is the host.
pub(super) fn locate(
    span: Span,
    open: impl FnOnce(DeviceId) -> Result<Arc<Accelerator>, LendError>,
) -> Result<Option<Arc<Accelerator>>, LendError> {
    let range = addresses(span)?;
    if span.address().is_null() || range.end.checked_next_multiple_of(page_size()).is_none() {
        return Err(LendError::Unmapped(span));
    }
    let (MemoryKind::Device(id) | MemoryKind::Managed(id)) = span.kind() else {
        return if has_a_hole(span) { Err(LendError::Unmapped(span)) } else { Ok(None) };
    };
    let device = open(id)?;
    for address in [range.start, range.end - 1] {
        if device.classify(span.address().with_addr(address))? != span.kind() {
            return Err(LendError::Unmapped(span));
        }
    }
    Ok(Some(device))
}

/// A software provider would register it all the same, and fault in the middle of a transfer.
fn has_a_hole(span: Span) -> bool {
    let (pages, mut residency) = (span.pages(), [0u8; 4096]);
    let step = residency.len() * page_size();
    pages.clone().step_by(step).any(|start| {
        let (address, len) = (span.address().with_addr(start), step.min(pages.end - start));
        // SAFETY: it only looks the pages up, and writes a byte for each, which `residency` holds.
        let failed = unsafe { libc::mincore(address.cast(), len, residency.as_mut_ptr()) } != 0;
        failed && io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
    })
}
