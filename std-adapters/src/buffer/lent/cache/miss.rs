//! What a miss does: wait for another thread's registration, or make room and register.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread;

use pinlane_core::ranges::{Claim, Eviction, Hold, Readiness, Rights};

use super::entry::{Entry, next_epoch, rights};
use super::state::WriterState;
use super::{RegistrationCache, Retention};
use crate::buffer::Region;
use crate::buffer::bindings::check_fit;
use crate::buffer::lent::leaks::Tracked;
use crate::buffer::lent::{LendError, check};
use crate::buffer::region::Tenure;
use crate::domain::{Accelerator, Access, BufferId, Dmabuf, DomainError};
use crate::lock::lock;
use crate::memory::{DeviceId, Span};

/// Wakes those who wait for a pending entry, however its registration ends.
struct WakeWaiters<'a>(&'a RegistrationCache);

impl Drop for WakeWaiters<'_> {
    fn drop(&mut self) {
        if self.0.lock_state().waiters > 0 {
            self.0.misses.settled.notify_all();
        }
    }
}

impl RegistrationCache {
    /// Takes the lock, and first unlinks the entries that have been deregistered.
    pub(super) fn lock_state(&self) -> MutexGuard<'_, WriterState> {
        let mut state = lock(&self.misses.state);
        let WriterState { writer, counts, .. } = &mut *state;
        writer.collect(|range| counts.bytes -= range.len());
        state
    }

    /// # Safety
    ///
    /// As for [`lend_with_dmabuf`](Self::lend_with_dmabuf).
    pub(super) unsafe fn miss(
        &self,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        access: Access,
    ) -> Result<Hold<Box<Entry>>, LendError> {
        // First, so that a request that can never succeed evicts nothing.
        let device = check::locate(span, |id| self.device(id))?;
        self.settings.domains.iter().try_for_each(|domain| check_fit(domain.info(), span))?;
        if span.len() > self.settings.max_bytes {
            return Err(full(span, ("max_bytes", self.settings.max_bytes)));
        }
        let (rights, mut can_fit) = (rights(span, access), false);
        loop {
            self.index.reap();
            if let Some(claim) = self.try_claim(span, rights, &mut can_fit)? {
                // The claim is published or dropped, even in a panic, before this is.
                let _wake = WakeWaiters(self);
                // SAFETY: the same contract.
                return unsafe { self.fill(claim, span, dmabuf, access, device) };
            }
            if let Some(hold) = self.hit(span, rights) {
                return Ok(hold);
            }
        }
    }

    /// Adds a pending entry. `None` means that something has changed, so look again.
    ///
    /// `can_fit` remembers that evicting would free enough bytes, so that a miss adds them up once.
    fn try_claim(
        &self,
        span: Span,
        rights: Rights,
        can_fit: &mut bool,
    ) -> Result<Option<Claim<Box<Entry>>>, LendError> {
        let mut state = self.lock_state();
        match self.index.peek(span.addresses(), rights) {
            Some(Readiness::Ready) => return Ok(None),
            Some(Readiness::Pending) => {
                state.waiters += 1;
                let woken = self.misses.settled.wait(state);
                woken.unwrap_or_else(PoisonError::into_inner).waiters -= 1;
                return Ok(None);
            }
            None => {}
        }
        let (max_entries, max_bytes) = (self.settings.max_entries, self.settings.max_bytes);
        let lacking = span.len().saturating_sub(max_bytes - state.counts.bytes);
        *can_fit = *can_fit || state.writer.can_free(lacking);
        if !*can_fit {
            return Err(full(span, ("max_bytes", max_bytes)));
        }
        let limit = if state.entries() >= max_entries {
            ("max_entries", max_entries)
        } else if lacking > 0 {
            ("max_bytes", max_bytes)
        } else {
            state.counts.misses += 1;
            state.counts.bytes += span.len();
            return Ok(Some(state.writer.insert(span.addresses(), rights, next_epoch())));
        };
        let outcome = state.evict();
        drop(state);
        match outcome {
            Eviction::Evicted => {}
            Eviction::Retiring => thread::yield_now(),
            Eviction::AllInUse => return Err(full(span, limit)),
        }
        Ok(None)
    }

    /// Registers the span of a pending entry, and publishes it.
    ///
    /// # Safety
    ///
    /// As for [`lend_with_dmabuf`](Self::lend_with_dmabuf).
    unsafe fn fill(
        &self,
        claim: Claim<Box<Entry>>,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        access: Access,
        device: Option<Arc<Accelerator>>,
    ) -> Result<Hold<Box<Entry>>, LendError> {
        // Both come before registering, so that no change to the memory after that goes unseen.
        let id = device.as_deref().and_then(|device| only_buffer_id(device, span));
        let (domains, kind) = (&self.settings.domains, span.kind().into());
        let may_outlive = domains.iter().all(|domain| domain.info().may_outlive.contains(kind));
        let watcher = self.watcher.filter(|_| device.is_none() && may_outlive);
        let watch = watcher.and_then(|watcher| watcher.pages().watch(span));
        let retention = self.settings.retention;
        let (keep, tenure) = match retention {
            Retention::UntilInvalidated if device.is_none() => (true, Tenure::Lent),
            Retention::WhileInUse => (false, Tenure::Lent),
            _ if watch.is_some() || (id.is_some() && may_outlive) => (true, Tenure::Revocable),
            _ => (false, Tenure::Lent),
        };
        // SAFETY: the same contract.
        let region = unsafe { self.register(span, dmabuf, access, device.as_deref(), tenure)? };
        if !keep && retention != Retention::WhileInUse {
            self.lock_state().counts.unwatchable += 1;
        }
        let allocation = device.map(|device| (device, id));
        Ok(claim.publish(Box::new(Entry { region, allocation, _watch: watch }), keep))
    }

    /// Evicts twice as many entries each time that a domain lacks resources.
    ///
    /// # Safety
    ///
    /// As for [`lend_with_dmabuf`](Self::lend_with_dmabuf).
    unsafe fn register(
        &self,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        access: Access,
        device: Option<&Accelerator>,
        tenure: Tenure,
    ) -> Result<Tracked, DomainError> {
        let (domains, mut batch) = (&self.settings.domains, 1usize);
        loop {
            // SAFETY: our caller keeps the memory while it has views, and then until it has been
            // invalidated, unless the watcher or the buffer id will find that it has gone.
            let region = unsafe { Region::lent(span, device, access, tenure) };
            let mut region = Tracked::new(region, &self.misses.leaks);
            // SAFETY: our caller vouches for the dma-buf.
            let Err(error) = (unsafe { region.bind(domains, dmabuf) }) else { return Ok(region) };
            drop(region);
            if !domains.iter().any(|domain| error.is_exhaustion_of(domain.info())) {
                return Err(error);
            }
            match self.evict(batch) {
                (0, Eviction::AllInUse) => return Err(error),
                (0, _) => thread::yield_now(),
                _ => {}
            }
            // Other threads could supply idle entries for ever.
            batch = batch.checked_mul(2).ok_or(error)?;
        }
    }

    /// Deregisters up to `most` idle entries. Gives their number, and how the last attempt ended.
    pub(super) fn evict(&self, most: usize) -> (usize, Eviction) {
        let (mut state, mut count, mut outcome) = (self.lock_state(), 0, Eviction::Evicted);
        while count < most && outcome == Eviction::Evicted {
            outcome = state.evict();
            count += usize::from(outcome == Eviction::Evicted);
        }
        drop(state);
        self.index.reap();
        (count, outcome)
    }

    fn device(&self, id: DeviceId) -> Result<Arc<Accelerator>, LendError> {
        let mut devices = lock(&self.misses.devices);
        if let Some(open) = devices.iter().find(|device| device.device() == id) {
            return Ok(Arc::clone(open));
        }
        let device = Accelerator::open(id.vendor, id.ordinal)?;
        devices.push(Arc::clone(&device));
        Ok(device)
    }
}

/// The id of the allocation that has all of `span`. A span that was mapped piece by piece has none.
fn only_buffer_id(device: &Accelerator, span: Span) -> Option<BufferId> {
    let id_at = |offset| device.buffer_id(span.address().wrapping_add(offset)).ok().flatten();
    id_at(0).filter(|&first| id_at(span.len() - 1) == Some(first))
}

fn full(span: Span, (setting, limit): (&'static str, usize)) -> LendError {
    LendError::Full { len: span.len(), setting, limit }
}
