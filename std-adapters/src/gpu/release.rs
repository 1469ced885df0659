//! Buffers that wait for their streams.
//!
//! ```text
//!   release --- one CAS ---> arrivals ---> a FIFO for each stream ---> dropped
//!                                          only the oldest is queried
//! ```
//!
//! One thread at a time sorts and queries, for all allocators: whichever finds its own empty.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{mem, thread};

use pinlane_core::queue::Queue;

use crate::deferred;
use crate::domain::DomainError;
use crate::domain::accelerator::{Event, Parcel, RawStream};
use crate::fork::PerProcess;

/// How long a thread gives another that is polling. That one may be in a destructor that blocks.
const PATIENCE: Duration = Duration::from_millis(100);

static ARRIVALS: Queue<Event> = Queue::new();
static WAITING: PerProcess<Vec<Fifo>> = PerProcess::new();

thread_local!(static IS_POLLING: Cell<bool> = const { Cell::new(false) });

/// The releases of one stream, oldest first. An empty one serves any stream next.
#[derive(Default)]
struct Fifo {
    events: VecDeque<Event>,
    /// Its last query failed, which has been reported.
    is_failing: bool,
}

/// Drops `parcel` once `event`, which has been recorded on `stream`, has fired.
pub(super) fn after(mut event: Event, stream: RawStream, parcel: Parcel) {
    deferred::on_poll_streams(poll_patiently);
    event.keep(stream, parcel);
    let pushed = ARRIVALS.push(event);
    debug_assert!(pushed.is_ok(), "the queue is never closed");
}

/// Drops the [released](super::Stream::release) buffers that their streams have finished with, and does
/// the frees and unpins that other calls have left. Returns how many releases still wait.
///
/// Pools, staging and accelerators do both as they need memory. So this is for `try_take`, shared
/// buffers and a registration cache, for a program that goes idle, and before exit. It waits for no
/// stream, but a free may wait for its whole device. On a progress thread it does only the first.
pub fn reclaim() -> usize {
    let waiting = match IS_POLLING.get() || deferred::is_progress_thread() {
        true => WAITING.try_lock(),
        false => Some(WAITING.lock()),
    };
    let left = waiting.map_or(0, |mut fifos| {
        sweep(&mut fifos);
        fifos.iter().map(|fifo| fifo.events.len()).sum()
    });
    deferred::run();
    left
}

/// Drops what it can unless another thread is doing so, and says whether there was any. It waits for
/// no device: frees and unpins are deferred.
pub(super) fn poll() -> bool {
    deferred::without_waiting(|| WAITING.try_lock().is_some_and(|mut fifos| sweep(&mut fifos)))
}

/// As [`poll`], for a caller that would otherwise grow or fail, and so had better let the other
/// thread finish.
fn poll_patiently() -> bool {
    let mut since = None;
    loop {
        if let Some(mut fifos) = WAITING.try_lock() {
            return sweep(&mut fifos) || since.is_some();
        }
        let may_wait = !IS_POLLING.get() && !deferred::is_progress_thread();
        if !may_wait || since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return true;
        }
        thread::yield_now();
    }
}

fn sweep(fifos: &mut Vec<Fifo>) -> bool {
    struct Polling;

    impl Drop for Polling {
        fn drop(&mut self) {
            IS_POLLING.set(false);
        }
    }

    IS_POLLING.set(true);
    let _polling = Polling;
    for event in ARRIVALS.consumer().map(|mut arrivals| arrivals.drain()).into_iter().flatten() {
        if event.is_inherited() {
            mem::forget(event);
            continue;
        }
        let same =
            |fifo: &Fifo| fifo.events.front().is_some_and(|first| first.stream() == event.stream());
        let found = fifos.iter().position(same);
        let position = found.or_else(|| fifos.iter().position(|fifo| fifo.events.is_empty()));
        let position = position.unwrap_or_else(|| {
            fifos.push(Fifo::default());
            fifos.len() - 1
        });
        fifos[position].events.push_back(event);
    }
    fifos.iter_mut().map(Fifo::drop_fired).sum::<usize>() > 0
}

impl Fifo {
    /// Counts what it dropped.
    fn drop_fired(&mut self) -> usize {
        let mut fired = 0;
        let outcome = self.count_fired(&mut fired);
        if let (false, Err(error)) = (mem::replace(&mut self.is_failing, outcome.is_err()), outcome)
        {
            let buffers = self.events.len() - fired;
            tracing::error!(%error, buffers, "released buffers are kept until their stream answers");
        }
        // The device is no longer current, so a destructor finds the thread as its caller left it.
        self.events.drain(..fired).for_each(deferred::drop_for_another);
        fired
    }

    fn count_fired(&self, fired: &mut usize) -> Result<(), DomainError> {
        let Some(first) = self.events.front() else { return Ok(()) };
        let mut api = first.api()?;
        for event in &self.events {
            // SAFETY: we keep the event, which is of the same device as the first.
            if !unsafe { api.has_fired(event.raw()) }? {
                break;
            }
            *fired += 1;
        }
        Ok(())
    }
}
