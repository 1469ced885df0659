//! The host memory that this process has pinned.
//!
//! A pin is whole pages, and serves every device of its vendor. CUDA refuses a second one and HIP
//! does not count it, so a registration pins only those of its pages that nobody has pinned yet.
//!
//! A page that no registration covers may be freed, and a pin that outlived it would send copies to
//! the old page. A driver unpins only a whole pin, so that pin is made anew for the rest.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::driver::Driver;
use super::status::ALREADY_REGISTERED;
use crate::domain::DomainError;
use crate::fork::PerProcess;
use crate::memory::{Coverage, Span, Vendor, page_size};

static PINS: PerProcess<HashMap<Vendor, Pins>> = PerProcess::new();

#[derive(Default)]
struct Pins {
    /// Our own, by first address. They never overlap.
    by_start: BTreeMap<usize, Pin>,
    /// The pages of every registration, whoever pinned them.
    registered: Coverage,
}

#[derive(Clone)]
struct Pin {
    span: Span,
    /// Whoever pinned it: the pin would go with that context.
    driver: Arc<Driver>,
}

/// Says whether some of the span is in a pin that reaches beyond its pages, and so may be made anew.
///
/// # Safety
///
/// `span` is host memory that stays allocated until [`unpin`] succeeds.
pub(super) unsafe fn pin(driver: &Arc<Driver>, span: Span) -> Result<bool, DomainError> {
    let mut all = PINS.lock();
    let pins = all.entry(driver.device.vendor).or_default();
    for gap in pins.gaps(span.pages()) {
        // SAFETY: each page has a byte of the span, which our caller keeps allocated.
        if let Err(error) = unsafe { pins.pin_gap(driver, span, gap) } {
            if let Err(error) = pins.unpin_unregistered(span.pages()) {
                tracing::error!(%error, "cannot undo a part of a pin that failed");
            }
            return Err(error);
        }
    }
    pins.registered.add(span.pages());
    let Range { start, end } = span.pages();
    let is_wider = |pin: &Pin| pin.span.addresses().start < start || end < pin.span.addresses().end;
    Ok(pins.touching(start..end).any(is_wider))
}

/// # Safety
///
/// This undoes one successful [`pin`] of `span`.
pub(super) unsafe fn unpin(driver: &Driver, span: Span) -> Result<(), DomainError> {
    let mut all = PINS.lock();
    let pins = all.entry(driver.device.vendor).or_default();
    pins.registered.remove(span.pages());
    // After an error the memory stays allocated for good, and so counts as registered.
    pins.unpin_unregistered(span.pages()).inspect_err(|_| pins.registered.add(span.pages()))
}

impl Pins {
    /// Our pins that have any of `pages`, in order.
    fn touching(&self, pages: Range<usize>) -> impl Iterator<Item = &Pin> {
        let before = self.by_start.range(..pages.start).next_back();
        let before = before.filter(|(_, pin)| pin.span.addresses().end > pages.start);
        before.into_iter().chain(self.by_start.range(pages)).map(|(_, pin)| pin)
    }

    /// The parts of `pages` that we have not pinned.
    fn gaps(&self, pages: Range<usize>) -> Vec<Range<usize>> {
        let (mut gaps, mut next) = (Vec::new(), pages.start);
        for pinned in self.touching(pages.clone()).map(|pin| pin.span.addresses()) {
            gaps.push(next..pinned.start);
            next = pinned.end;
        }
        gaps.push(next..pages.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    /// Pins those pages of `gap` that the application has not.
    ///
    /// # Safety
    ///
    /// `gap` is pages of `span`, which stay allocated for as long as a registration covers them.
    unsafe fn pin_gap(
        &mut self,
        driver: &Arc<Driver>,
        span: Span,
        gap: Range<usize>,
    ) -> Result<(), DomainError> {
        // CUDA says if any of them is pinned, which spares asking about each.
        if driver.device.vendor == Vendor::Cuda {
            // SAFETY: the caller's promise.
            match unsafe { self.add(driver, span.with_addresses(gap.clone())) } {
                Err(DomainError::Call { code: ALREADY_REGISTERED, .. }) => {}
                outcome => return outcome,
            }
        }
        let mut runs = Vec::<Range<usize>>::new();
        for page in gap.step_by(page_size()) {
            // The application's pin may start where the span does, within the page.
            if !driver.is_pinned(span.address().with_addr(page.max(span.addresses().start)))? {
                match runs.last_mut() {
                    Some(run) if run.end == page => run.end += page_size(),
                    _ => runs.push(page..page + page_size()),
                }
            }
        }
        // SAFETY: the caller's promise.
        runs.into_iter().try_for_each(|run| unsafe { self.add(driver, span.with_addresses(run)) })
    }

    /// # Safety
    ///
    /// `span` is whole pages, which stay allocated for as long as a registration covers them.
    unsafe fn add(&mut self, driver: &Arc<Driver>, span: Span) -> Result<(), DomainError> {
        // SAFETY: `unpin_unregistered` unpins it as soon as a page has no registration.
        unsafe { driver.pin(span)? };
        self.by_start.insert(span.addresses().start, Pin { span, driver: Arc::clone(driver) });
        Ok(())
    }

    /// Leaves none of `pages` pinned by us unless a registration covers it.
    fn unpin_unregistered(&mut self, pages: Range<usize>) -> Result<(), DomainError> {
        for gap in self.registered.gaps(pages) {
            for Pin { span, driver } in self.touching(gap).cloned().collect::<Vec<_>>() {
                // SAFETY: this driver pinned the span.
                unsafe { driver.unpin(span)? };
                self.by_start.remove(&span.addresses().start);
                for rest in self.registered.covered(span.addresses()) {
                    // SAFETY: a registration covers these pages.
                    if let Err(error) = unsafe { self.add(&driver, span.with_addresses(rest)) } {
                        tracing::error!(%error, "pages that two registrations shared are left unpinned");
                    }
                }
            }
        }
        Ok(())
    }
}
