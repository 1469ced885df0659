//! The host memory that this process has pinned.
//!
//! A pin serves every device of its vendor. CUDA refuses a second one and HIP does not count it,
//! so the domains of two devices share the first.

use std::sync::Arc;

use super::driver::Driver;
use super::status::name_of;
use crate::domain::DomainError;
use crate::fork::PerProcess;
use crate::memory::{Span, page_size};

static PINS: PerProcess<Vec<Pin>> = PerProcess::new();

struct Pin {
    span: Span,
    users: usize,
    /// Whoever pinned it: the pin would go with that context.
    driver: Arc<Driver>,
}

impl Pin {
    fn overlaps(&self, driver: &Driver, span: Span) -> bool {
        let (ours, theirs) = (self.span.address().addr(), span.address().addr());
        self.driver.device.vendor == driver.device.vendor
            && ours < theirs + span.len()
            && theirs < ours + self.span.len()
    }
}

/// # Safety
///
/// `span` is host memory that stays allocated until [`unpin`] succeeds.
pub(super) unsafe fn pin(driver: &Arc<Driver>, span: Span) -> Result<(), DomainError> {
    let unsupported = |request: &str| DomainError::Unsupported {
        domain: name_of(driver.device.vendor).into(),
        request: request.into(),
    };
    // A driver pins whole pages, and so whatever else lies in them.
    if !(span.address().addr() | span.len()).is_multiple_of(page_size()) {
        return Err(unsupported("pinning part of a page; `Memory::host` gives whole ones"));
    }
    let mut pins = PINS.lock();
    match pins.iter_mut().find(|pin| pin.overlaps(driver, span)) {
        Some(pin) if pin.span == span => pin.users += 1,
        Some(_) => return Err(unsupported("pinning a range that overlaps a pinned one")),
        None => {
            // SAFETY: our caller keeps the span allocated.
            unsafe { driver.pin(span)? };
            pins.push(Pin { span, users: 1, driver: Arc::clone(driver) });
        }
    }
    Ok(())
}

/// # Safety
///
/// This undoes one successful [`pin`] of `span`.
pub(super) unsafe fn unpin(driver: &Driver, span: Span) -> Result<(), DomainError> {
    let mut pins = PINS.lock();
    let Some(index) = pins.iter().position(|pin| pin.overlaps(driver, span)) else {
        unreachable!("only a pinned span is unpinned");
    };
    let pin = &mut pins[index];
    if pin.users > 1 {
        pin.users -= 1;
        return Ok(());
    }
    // SAFETY: this driver pinned the span, and our caller was its last user.
    unsafe { pin.driver.unpin(span)? };
    pins.swap_remove(index);
    Ok(())
}
