//! A device that finishes requests out of order.

use std::time::Duration;

/// How long each request may take.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);
const MOST_PER_POLL: usize = 64;

/// Stands for a completion queue. `T` names a request.
pub(crate) struct Device<T> {
    posted: Vec<T>,
    random: fastrand::Rng,
}

impl<T> Device<T> {
    pub(crate) fn new(in_flight: usize) -> Self {
        Self { posted: Vec::with_capacity(in_flight), random: fastrand::Rng::with_seed(1) }
    }

    #[inline]
    pub(crate) fn post(&mut self, request: T) {
        self.posted.push(request);
    }

    pub(crate) fn posted(&self) -> &[T] {
        &self.posted
    }

    /// Completes a random half of what is posted, rounded up, and says whether that was anything.
    #[inline]
    pub(crate) fn poll(&mut self, mut complete: impl FnMut(T)) -> bool {
        let count = self.posted.len().div_ceil(2).min(MOST_PER_POLL);
        for _ in 0..count {
            complete(self.posted.swap_remove(self.random.usize(..self.posted.len())));
        }
        count > 0
    }
}
