//! Tells how far apart the first two CPUs are right now.
//!
//! A hypervisor moves virtual CPUs between cores that share a cache and cores that do not. That
//! changes the cost of a contended line several-fold, so only samples of one mode are comparable.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Instant;

use crossbeam_utils::CachePadded;

use super::cpus;

/// Round trips within one cache take about 100 ns, and between caches over 400.
const FAR_FROM_NS: f64 = 250.0;
const BURSTS: u64 = 5;
const TRIPS_PER_BURST: u64 = 50;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Mode {
    Near,
    Far,
}

impl Mode {
    pub(crate) const ALL: [Self; 2] = [Self::Near, Self::Far];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Near => "near",
            Self::Far => "far",
        }
    }
}

/// Two pinned threads that bounce a cache line when asked, and sleep otherwise.
pub(crate) struct Probe {
    requests: [Sender<()>; 2],
    round_trips: Receiver<f64>,
}

impl Probe {
    /// Returns `None` where there is only one CPU.
    pub(crate) fn start() -> Option<Self> {
        if cpus::count() < 2 {
            return None;
        }
        let ball = Arc::new(CachePadded::new(AtomicU64::new(0)));
        let (results, round_trips) = channel();
        let requests = [0, 1].map(|side| {
            let (request, requests) = channel();
            let (ball, results) = (Arc::clone(&ball), results.clone());
            thread::spawn(move || {
                cpus::pin(side);
                let mut turn = side as u64;
                for () in requests {
                    // The fastest burst is the one that no interrupt or late partner held up.
                    let bursts = (0..BURSTS).map(|_| burst(&ball, &mut turn));
                    let _ = results.send(bursts.fold(f64::INFINITY, f64::min));
                }
            });
            request
        });
        Some(Self { requests, round_trips })
    }

    pub(crate) fn mode(&self) -> Mode {
        for request in &self.requests {
            request.send(()).expect("probe threads outlive the probe");
        }
        let slower_side = self.round_trips.iter().take(2).fold(0.0, f64::max);
        if slower_side < FAR_FROM_NS { Mode::Near } else { Mode::Far }
    }
}

/// Plays one side of a burst, and returns nanoseconds per round trip.
fn burst(ball: &AtomicU64, turn: &mut u64) -> f64 {
    let start = Instant::now();
    for _ in 0..TRIPS_PER_BURST {
        // No spin hint: one `pause` is a quarter of what is being measured.
        #[allow(clippy::missing_spin_loop)]
        while ball.load(Ordering::Relaxed) != *turn {}
        ball.store(*turn + 1, Ordering::Relaxed);
        *turn += 2;
    }
    start.elapsed().as_nanos() as f64 / TRIPS_PER_BURST as f64
}
