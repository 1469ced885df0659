/// Exponential back-off for a CAS loop. It only spins: it never yields or sleeps.
#[derive(Debug, Default)]
pub(crate) struct Backoff(crossbeam_utils::Backoff);

impl Backoff {
    /// Starts at the shortest pause.
    #[inline]
    pub(crate) fn new() -> Self {
        Self::default()
    }

    /// Pauses after a lost race, for twice as long as the last time, up to a cap.
    #[inline]
    pub(crate) fn spin(&mut self) {
        // Under loom a pause only multiplies the interleavings, and a yield hides some.
        if cfg!(not(pinlane_loom)) {
            self.0.spin();
        }
    }
}
