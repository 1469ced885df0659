//! The meeting point of a rank's thread and the thread that speaks for it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use pinlane::Rank;

use super::{Gathered, Measurement, Status};
use crate::output;

pub(crate) struct Mailbox {
    state: Mutex<State>,
    delivered: Condvar,
    /// Called for news that should not wait for the next heartbeat.
    urgent: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    status: Status,
    answer: Option<Vec<Vec<u8>>>,
    abandoned: bool,
}

/// The rank's side.
impl Mailbox {
    pub(crate) fn note_progress(&self) {
        self.lock().advance();
    }

    pub(crate) fn note_iteration(&self) {
        let mut state = self.lock();
        state.advance();
        state.status.iterations += 1;
    }

    /// Notes a long wait for `peer`, and fails if there is no point in waiting longer.
    pub(crate) fn note_waiting(&self, peer: Rank) -> Result<()> {
        let mut state = self.lock();
        state.status.waits_for = Some(peer.get());
        state.check_wanted()
    }

    /// Enters the next all-gather.
    pub(crate) fn offer(&self, part: &[u8]) {
        let mut state = self.lock();
        state.advance();
        state.status.round += 1;
        state.status.part = Some(part.to_vec());
        drop(state);
        (self.urgent)();
    }

    /// Every rank's part of the all-gather, if they arrive within `patience`.
    pub(crate) fn answer(&self, patience: Duration) -> Result<Option<Vec<Vec<u8>>>> {
        let pending = |state: &mut State| state.answer.is_none() && !state.abandoned;
        let waited = self.delivered.wait_timeout_while(self.lock(), patience, pending);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.check_wanted().map(|()| state.answer.take())
    }

    pub(crate) fn finish(&self, measurement: Measurement) {
        self.end(Ok(measurement));
    }

    pub(crate) fn fail(&self, error: &anyhow::Error) {
        self.end(Err(output::describe(error)));
    }

    /// Records the rank's end. The first one stands.
    fn end(&self, end: Result<Measurement, String>) {
        let mut state = self.lock();
        state.advance();
        state.status.end.get_or_insert(end);
        drop(state);
        (self.urgent)();
    }

    pub(crate) fn wait_until_abandoned(&self) {
        drop(self.delivered.wait_while(self.lock(), |state| !state.abandoned));
    }
}

/// The launcher's side.
impl Mailbox {
    pub(crate) fn new(urgent: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        let urgent = Box::new(urgent);
        Arc::new(Self { state: Mutex::default(), delivered: Condvar::new(), urgent })
    }

    /// The status to pass on. Each call is one heartbeat.
    pub(crate) fn beat(&self) -> Status {
        let mut state = self.lock();
        state.status.beats += 1;
        state.status.clone()
    }

    /// Hands over an answer, unless the rank has already had it.
    pub(crate) fn deliver(&self, gathered: &Gathered) {
        let mut state = self.lock();
        if gathered.round == state.status.round && state.status.part.take().is_some() {
            state.answer = Some(gathered.parts.clone());
            state.advance();
            self.delivered.notify_all();
        }
    }

    /// Tells the rank that the job is over.
    pub(crate) fn abandon(&self) {
        self.lock().abandoned = true;
        self.delivered.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn advance(&mut self) {
        self.status.progress += 1;
        self.status.waits_for = None;
    }

    fn check_wanted(&self) -> Result<()> {
        ensure!(!self.abandoned, "the job is over");
        Ok(())
    }
}
