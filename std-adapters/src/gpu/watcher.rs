//! The source that wakes ops when their events fire.
//!
//! A stream's events fire in order, so a pass queries only the oldest of each stream that has any.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use pinlane_core::sync::{AtomicU64, Ordering};

use super::Stream;
use crate::domain::accelerator::{RawEvent, RawStream};
use crate::domain::{Accelerator, DomainError};
use crate::progress::{Activity, Sleep, Source, Token, Wakeups};

/// How many events of one stream a pass retires, so that other sources get their turn.
const BATCH: usize = 16;
/// How long a stopping engine gives the copies that are running, whose buffers it must else leak.
const GRACE: Duration = Duration::from_millis(100);

/// Tells one recording of an event from every other. Later ones on a stream have higher numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Serial(u64);

impl Serial {
    pub(super) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub(crate) struct Watcher {
    fifos: Vec<Fifo>,
    /// The queries that failed, until their ops have been told.
    failures: Vec<(Serial, DomainError)>,
    /// The copier and its ops. The watcher finishes when they have all gone.
    users: Weak<dyn Send + Sync>,
}

/// The events of one stream, oldest first. An empty one serves any stream next.
#[derive(Default)]
struct Fifo {
    /// The accelerator keeps the events' handles live, even if an op is dropped while it is watched.
    stream: Option<(Arc<Accelerator>, RawStream)>,
    watches: VecDeque<Watch>,
}

struct Watch {
    serial: Serial,
    event: RawEvent,
    token: Token,
}

impl Fifo {
    fn is_of(&self, stream: &Stream) -> bool {
        let is_it =
            |(gpu, raw): &(_, RawStream)| Arc::ptr_eq(gpu, stream.gpu()) && *raw == stream.raw();
        self.stream.as_ref().is_some_and(is_it)
    }

    /// Takes out the events that have fired, and the first whose query fails.
    fn retire(&mut self, mut ended: impl FnMut(Watch, Result<(), DomainError>)) {
        let Some((gpu, _)) = self.stream.as_ref().filter(|_| !self.watches.is_empty()) else {
            return;
        };
        let mut api = gpu.streams();
        for _ in 0..BATCH {
            let Some(oldest) = self.watches.front() else { break };
            let api = api.as_mut().map_err(|error| error.clone());
            // SAFETY: the event is from the pool of this accelerator, which we keep.
            let outcome = match api.and_then(|api| unsafe { api.has_fired(oldest.event) }) {
                Ok(false) => break,
                outcome => outcome.map(drop),
            };
            let has_failed = outcome.is_err();
            ended(self.watches.pop_front().expect("it was just seen"), outcome);
            if has_failed {
                break;
            }
        }
    }
}

impl Watcher {
    pub(super) fn new(users: Weak<dyn Send + Sync>) -> Self {
        Self { fifos: Vec::new(), failures: Vec::new(), users }
    }

    /// Wakes `token` once `event`, which is of `stream`'s accelerator, has fired.
    pub(super) fn watch(&mut self, stream: &Stream, serial: Serial, event: RawEvent, token: Token) {
        let position = self.fifos.iter().position(|fifo| fifo.is_of(stream)).unwrap_or_else(|| {
            let vacant = self.fifos.iter().position(|fifo| fifo.watches.is_empty());
            let position = vacant.unwrap_or_else(|| {
                self.fifos.push(Fifo::default());
                self.fifos.len() - 1
            });
            self.fifos[position].stream = Some((Arc::clone(stream.gpu()), stream.raw()));
            position
        });
        // Copies that were queued by their callers may be submitted in another order.
        let watches = &mut self.fifos[position].watches;
        let place = watches.partition_point(|watch| watch.serial < serial);
        watches.insert(place, Watch { serial, event, token });
    }

    /// Whether an event that was watched has fired. After `true` or an error, it no longer is.
    pub(super) fn has_fired(
        &mut self,
        stream: &Stream,
        serial: Serial,
    ) -> Result<bool, DomainError> {
        if let Some(position) = self.failures.iter().position(|(failed, _)| *failed == serial) {
            return Err(self.failures.swap_remove(position).1);
        }
        Ok(self.find(stream, serial).is_none())
    }

    /// Stops watching.
    pub(super) fn forget(&mut self, stream: &Stream, serial: Serial) {
        self.failures.retain(|(failed, _)| *failed != serial);
        self.find(stream, serial).map(|(watches, place)| watches.remove(place));
    }

    fn find(&mut self, stream: &Stream, serial: Serial) -> Option<(&mut VecDeque<Watch>, usize)> {
        let watches = &mut self.fifos.iter_mut().find(|fifo| fifo.is_of(stream))?.watches;
        let place = watches.binary_search_by_key(&serial, |watch| watch.serial).ok()?;
        Some((watches, place))
    }

    fn is_idle(&self) -> bool {
        self.fifos.iter().all(|fifo| fifo.watches.is_empty())
    }

    fn retire(&mut self, mut wake: impl FnMut(Token)) {
        for fifo in &mut self.fifos {
            fifo.retire(|watch, outcome| {
                self.failures.extend(outcome.err().map(|error| (watch.serial, error)));
                wake(watch.token);
            });
        }
    }
}

impl Source for Watcher {
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
        if self.is_idle() && self.users.strong_count() == 0 {
            return Activity::Finished;
        }
        // A wake counts as progress.
        self.retire(|token| wakeups.wake(token));
        Activity::Idle
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        // A host function could wake the engine, but it would hold up the work behind it.
        if !self.is_idle() {
            return Sleep::Backoff;
        }
        // Nothing wakes us when the copier goes, and its device should be free to close then.
        self.fifos.iter_mut().for_each(|fifo| fifo.stream = None);
        Sleep::Indefinitely
    }

    fn close(&mut self) {
        let start = Instant::now();
        while !self.is_idle() && start.elapsed() < GRACE {
            self.retire(drop);
            thread::yield_now();
        }
    }
}
