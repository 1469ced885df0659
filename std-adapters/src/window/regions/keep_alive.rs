//! Keeps the memory of windows that were never closed, which peers may still be using.
//!
//! The engine polls every source in every pass, so all such windows of an endpoint share one.

use std::sync::Arc;

use crate::lock::lock;
use crate::progress::{Activity, Handle, Sleep, Source, SourceKey, Wakeups};
use crate::transport::{Endpoint, KeptMemory};
use crate::window::WindowError;

/// An engine must own this until it stops, which closes its endpoints first.
#[must_use]
pub(crate) struct KeepAlive {
    _kept: Arc<KeptMemory>,
}

/// Adds `memory` to what is kept for `endpoint`. The first call for an endpoint returns the
/// [`KeepAlive`] that owns it all.
pub(crate) fn keep(endpoint: &Endpoint, memory: impl Send + 'static) -> Option<KeepAlive> {
    let mut current = lock(endpoint.kept_memory());
    let existing = current.upgrade();
    let is_new = existing.is_none();
    let kept = existing.unwrap_or_default();
    *current = Arc::downgrade(&kept);
    drop(current);
    lock(&kept).push(Box::new(memory));
    is_new.then_some(KeepAlive { _kept: kept })
}

/// Gives the engine a source that holds memory which peers may be using, or leaks it if refused.
pub(crate) fn attach_or_leak<S: Source>(
    engine: &Handle,
    source: S,
) -> Result<SourceKey<S>, WindowError> {
    engine.attach(source).map_err(|refused| {
        // The engine is stopping, but may not have closed its endpoints yet.
        std::mem::forget(refused.value);
        refused.reason.into()
    })
}

impl Source for KeepAlive {
    fn poll(&mut self, _: &mut Wakeups<'_>) -> Activity {
        Activity::Idle
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        Sleep::Indefinitely
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::progress::{Context, Direction, Engine, Op, SourceKey, Step};
    use crate::transport::embedded::Network;
    use crate::window::Window;
    use crate::window::ops::tracker::OpTracker;

    /// Forgets the trackers that the engine no longer polls.
    struct Attached(Vec<SourceKey<OpTracker>>);

    impl Op for Attached {
        fn poll(&mut self, cx: &mut Context<'_>) -> Step {
            self.0.retain(|&key| cx.source(key).is_some());
            Step::Done
        }
    }

    #[test]
    fn four_hundred_dropped_windows_leave_the_engine_one_source_to_poll() {
        // So small that most windows find it full when they are dropped.
        let engine = Engine::builder().inline().max_in_flight(8).build().unwrap();
        let endpoint = Network::new().connect_all(&[&engine]).unwrap().remove(0);
        let make = |_| Window::builder(&endpoint).allocate(64).unwrap();
        let windows: Vec<_> = (0..400).map(make).collect();
        let attached = |keys| {
            (0..1000).for_each(|_| _ = engine.poll());
            let mut ticket = engine.lane(Direction::Send).submit(Attached(keys)).unwrap();
            ticket.wait(Duration::from_secs(60)).unwrap().ok().unwrap().0
        };
        let keys = attached(windows.iter().map(|window| window.tracker).collect());
        assert_eq!(keys.len(), 400);
        drop(windows);
        assert_eq!(attached(keys).len(), 1);
    }
}
