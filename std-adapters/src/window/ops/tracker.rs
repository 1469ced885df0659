//! Tracks a window's running ops: their deadlines, which of them wait for another's first contact,
//! and which each flush still waits for. It is a source of the engine, so it needs no lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::reader::RecordReader;
use crate::Rank;
use crate::progress::{
    Activity, Context, Lane, Op, Sleep, Source, SourceKey, Step, Ticket, Token, Wakeups,
};
use crate::window::inner::WindowInner;
use crate::window::regions::keep_alive::{KeepAlive, keep};
use crate::window::{Destination, WindowError};

/// How many running ops fit before the tracker's vectors have to grow.
const INITIAL_ROOM: usize = 64;

/// The index of a running op in the tracker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TrackingId(usize);

/// Which earlier ops a flush waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scope {
    /// `None` for every rank.
    pub(crate) target: Option<Rank>,
    /// Also wait until no device holds the buffer of an op that has failed.
    pub(crate) until_released: bool,
}

impl Scope {
    fn covers(self, rank: Rank) -> bool {
        self.target.is_none_or(|target| target == rank)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Running,
    /// Waiting for another op's first contact with the target.
    Queued,
    /// It has failed or been cancelled, but a device may still be at work on it.
    Stopped,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    /// A put, a get or a contact.
    Access {
        destination: Destination,
        stage: Stage,
    },
    Flush {
        scope: Scope,
        waiting_for: usize,
    },
}

struct TrackedOp {
    /// Ops are numbered in the order in which they start, which is that of their submission.
    number: u64,
    token: Token,
    role: Role,
    deadline: Option<Instant>,
    expired: bool,
    /// Failures of other ops, by their target, of which this op must report one.
    to_report: BTreeMap<Rank, WindowError>,
}

impl TrackedOp {
    /// The destination of this op, if it is one that a flush of `scope` has to wait for.
    fn holds_up(&self, scope: Scope) -> Option<Destination> {
        let Role::Access { destination, stage } = self.role else { return None };
        let concerned = scope.covers(destination.rank);
        (concerned && (scope.until_released || stage != Stage::Stopped)).then_some(destination)
    }
}

/// How far a window that is never closed has come towards leaving the engine.
enum Phase {
    /// The handle may submit more ops to this lane.
    InUse(Lane),
    /// The handle has gone, and some of its ops may be unfinished.
    Dropped(Ticket<LastOp>),
    /// This was the first window of its endpoint to be dropped. Its tracker stays attached, and keeps
    /// the memory of every such window alive.
    KeepingAlive { _keep_alive: KeepAlive },
}

/// The last op of a window whose handle has gone. Once it has run, all the others have started.
struct LastOp;

impl Op for LastOp {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        Step::Done
    }
}

pub(crate) struct OpTracker {
    /// Given up by a successful close. Otherwise it goes to a [`KeepAlive`], for the peers' sake.
    inner: Option<Arc<WindowInner>>,
    phase: Phase,
    /// A close has begun, so no further put or get is admitted.
    pub(crate) closing: bool,
    ops: Vec<Option<TrackedOp>>,
    free: Vec<TrackingId>,
    flushes: Vec<TrackingId>,
    /// How many ops have started, which numbers the next.
    started: u64,
    /// No deadline is earlier than this.
    next_deadline: Option<Instant>,
    /// The first failure towards each rank that no flush has reported yet.
    unreported: BTreeMap<Rank, WindowError>,
    /// Ops to wake. Only a running op has a context to wake them with, so [`with`] does it.
    to_wake: Vec<Token>,
    /// Boxes that ops have finished with, so that the next ones need not allocate.
    #[expect(clippy::vec_box, reason = "the boxes are what is being reused")]
    pub(crate) spare_readers: Vec<Box<RecordReader>>,
}

/// Runs `change` on the tracker, then wakes the ops whose waits that has ended.
#[inline]
pub(crate) fn with<R>(
    key: SourceKey<OpTracker>,
    cx: &mut Context<'_>,
    change: impl FnOnce(&mut OpTracker) -> R,
) -> Result<R, WindowError> {
    let tracker = cx.source(key).ok_or_else(WindowError::closed)?;
    let result = change(tracker);
    if !tracker.to_wake.is_empty() {
        let mut tokens = std::mem::take(&mut tracker.to_wake);
        tokens.drain(..).for_each(|token| cx.wake(token));
        cx.source(key).ok_or_else(WindowError::closed)?.to_wake = tokens;
    }
    Ok(result)
}

impl OpTracker {
    pub(crate) fn new(inner: Arc<WindowInner>, lane: Lane) -> Self {
        Self {
            inner: Some(inner),
            phase: Phase::InUse(lane),
            closing: false,
            ops: Vec::with_capacity(INITIAL_ROOM),
            free: Vec::with_capacity(INITIAL_ROOM),
            flushes: Vec::with_capacity(INITIAL_ROOM),
            started: 0,
            next_deadline: None,
            unreported: BTreeMap::new(),
            to_wake: Vec::with_capacity(INITIAL_ROOM),
            spare_readers: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn inner(&self) -> Result<&WindowInner, WindowError> {
        self.inner.as_deref().ok_or_else(WindowError::closed)
    }

    /// Lets go of the window's memory. The engine then drops the tracker.
    pub(crate) fn retire(&mut self) {
        self.inner = None;
    }

    /// Passes the memory of a window whose handle has gone to a [`KeepAlive`], once its ops have ended.
    fn leave_if_dropped(&mut self) {
        let Some(inner) = &mut self.inner else { return };
        match &self.phase {
            // The count is a cheap test that the handle has gone. `get_mut` confirms it, and orders
            // us after the handle's last use.
            Phase::InUse(lane) if Arc::strong_count(inner) == 1 => {
                // If the engine is full, the next poll tries again.
                if let Some(Ok(ticket)) = Arc::get_mut(inner).map(|_| lane.submit(LastOp)) {
                    self.phase = Phase::Dropped(ticket);
                }
            }
            Phase::Dropped(last) if last.is_resolved() && self.free.len() == self.ops.len() => {
                let keep_alive = keep(&inner.endpoints[0], Arc::clone(inner));
                self.inner = None;
                if let Some(keep_alive) = keep_alive {
                    self.phase = Phase::KeepingAlive { _keep_alive: keep_alive };
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn op(&mut self, id: TrackingId) -> &mut TrackedOp {
        self.ops[id.0].as_mut().expect("an op is tracked until it removes itself")
    }

    fn add(&mut self, token: Token, role: Role, timeout: Duration) -> TrackingId {
        let deadline = Instant::now().checked_add(timeout);
        self.next_deadline = self.next_deadline.into_iter().chain(deadline).min();
        let id = self.free.pop().unwrap_or_else(|| {
            self.ops.push(None);
            TrackingId(self.ops.len() - 1)
        });
        self.started += 1;
        let number = self.started;
        self.ops[id.0] = Some(TrackedOp {
            number,
            token,
            role,
            deadline,
            expired: false,
            to_report: BTreeMap::new(),
        });
        id
    }

    pub(crate) fn add_access(
        &mut self,
        token: Token,
        target: Rank,
        timeout: Duration,
    ) -> TrackingId {
        let destination = Destination::direct(target);
        self.add(token, Role::Access { destination, stage: Stage::Running }, timeout)
    }

    pub(crate) fn add_flush(
        &mut self,
        token: Token,
        scope: Scope,
        timeout: Duration,
    ) -> TrackingId {
        let waiting_for = self.ops.iter().flatten().filter_map(|op| op.holds_up(scope)).count();
        let id = self.add(token, Role::Flush { scope, waiting_for }, timeout);
        self.flushes.push(id);
        self.op(id).to_report = match scope.target {
            Some(target) => self.unreported.remove_entry(&target).into_iter().collect(),
            None => std::mem::take(&mut self.unreported),
        };
        id
    }

    /// Notes which rank an op now waits for, so that a timeout can name it.
    #[inline]
    pub(crate) fn set_destination(&mut self, id: TrackingId, now: Destination) {
        if let Role::Access { destination, .. } = &mut self.op(id).role {
            *destination = now;
        }
    }

    /// Marks an op to be woken when the first contact with its target ends.
    pub(crate) fn enqueue(&mut self, id: TrackingId) {
        if let Role::Access { stage, .. } = &mut self.op(id).role {
            *stage = Stage::Queued;
        }
    }

    /// Wakes, in order, the ops that queue behind the first contact with `rank`. If that failed,
    /// they fail with it; otherwise they look again.
    pub(crate) fn end_first_contact(&mut self, rank: Rank, failure: Option<&WindowError>) {
        let mut queued = Vec::new();
        for op in self.ops.iter_mut().flatten() {
            if let Role::Access { destination, stage: stage @ Stage::Queued } = &mut op.role
                && destination.rank == rank
            {
                *stage = Stage::Running;
                op.to_report.extend(failure.map(|failure| (rank, failure.clone())));
                queued.push((op.number, op.token));
            }
        }
        queued.sort_unstable_by_key(|&(number, _)| number);
        self.to_wake.extend(queued.into_iter().map(|(_, token)| token));
    }

    /// The failure of another op that this one has to report.
    #[inline]
    pub(crate) fn take_failure_to_report(&mut self, id: TrackingId) -> Result<(), WindowError> {
        match &mut self.op(id).to_report {
            none if none.is_empty() => Ok(()),
            failures => std::mem::take(failures).into_values().next().map_or(Ok(()), Err),
        }
    }

    /// Removes a flush that was stopped. What it had yet to report goes to the flushes that are
    /// behind it, or else is kept for the next.
    pub(crate) fn withdraw_flush(&mut self, id: TrackingId) {
        let (number, failures) = (self.op(id).number, std::mem::take(&mut self.op(id).to_report));
        self.remove(id);
        for (rank, failure) in failures {
            let mut is_passed_on = false;
            for op in self.ops.iter_mut().flatten().filter(|op| op.number > number) {
                if matches!(op.role, Role::Flush { scope, .. } if scope.covers(rank)) {
                    op.to_report.insert(rank, failure.clone());
                    is_passed_on = true;
                }
            }
            if !is_passed_on {
                self.unreported.insert(rank, failure);
            }
        }
    }

    /// Whether a flush has nothing left to wait for.
    pub(crate) fn is_settled(&mut self, id: TrackingId) -> bool {
        matches!(self.op(id).role, Role::Flush { waiting_for: 0, .. })
    }

    /// Fails if the op's deadline has passed.
    #[inline]
    pub(crate) fn check_deadline(&mut self, id: TrackingId) -> Result<(), WindowError> {
        if self.op(id).expired { Err(WindowError::TimedOut(self.waiting_on(id))) } else { Ok(()) }
    }

    /// The destination that a timeout should name. For an op that waits for other ops, it is that
    /// of the oldest of them.
    #[cold]
    fn waiting_on(&mut self, id: TrackingId) -> Destination {
        let scope = match self.op(id).role {
            Role::Access { destination, stage: Stage::Queued } => {
                Scope { target: Some(destination.rank), until_released: false }
            }
            Role::Access { destination, .. } => return destination,
            Role::Flush { scope, .. } => scope,
        };
        let ahead = self.ops.iter().flatten();
        let ahead = ahead.filter_map(|op| Some((op.number, op.holds_up(scope)?)));
        let oldest = ahead.min_by_key(|&(number, _)| number);
        oldest.expect("a waiting op waits for at least one").1
    }

    /// Notes that an access has ended badly, for a flush to report. Only the first cause counts.
    pub(crate) fn fail(&mut self, id: TrackingId, failure: &WindowError) {
        let Role::Access { destination, stage: Stage::Running | Stage::Queued } = self.op(id).role
        else {
            return;
        };
        if !self.tell_flushes(id, Some(failure), |scope| !scope.until_released) {
            self.unreported.entry(destination.rank).or_insert_with(|| failure.clone());
        }
        self.op(id).role = Role::Access { destination, stage: Stage::Stopped };
    }

    /// Forgets an op that has ended and whose buffer no device holds.
    #[inline]
    pub(crate) fn remove(&mut self, id: TrackingId) {
        if !self.flushes.is_empty() {
            self.flushes.retain(|&flush| flush != id);
            self.tell_flushes(id, None, |_| true);
        }
        self.ops[id.0] = None;
        self.free.push(id);
        if self.free.len() == self.ops.len() {
            self.next_deadline = None;
        }
    }

    /// Gives `failure` to the flushes that wait for op `id`, ends that wait for those that
    /// `satisfied` picks, and says whether there were any.
    fn tell_flushes(
        &mut self,
        id: TrackingId,
        failure: Option<&WindowError>,
        satisfied: impl Fn(Scope) -> bool,
    ) -> bool {
        let mut any = false;
        for flush in &self.flushes {
            let Ok([Some(op), Some(flush)]) = self.ops.get_disjoint_mut([id.0, flush.0]) else {
                continue;
            };
            let Role::Flush { scope, waiting_for } = &mut flush.role else { continue };
            let Some(to) = op.holds_up(*scope).filter(|_| op.number < flush.number) else {
                continue;
            };
            any = true;
            if let Some(failure) = failure {
                flush.to_report.entry(to.rank).or_insert_with(|| failure.clone());
            }
            *waiting_for -= usize::from(satisfied(*scope));
            if *waiting_for == 0 {
                self.to_wake.push(flush.token);
            }
        }
        any
    }
}

impl Source for OpTracker {
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
        self.leave_if_dropped();
        if self.inner.is_none() && !matches!(self.phase, Phase::KeepingAlive { .. }) {
            return Activity::Finished;
        }
        let Some(due) = self.next_deadline else { return Activity::Idle };
        let now = Instant::now();
        if now < due {
            return Activity::Idle;
        }
        for op in self.ops.iter_mut().flatten() {
            if op.deadline.take_if(|deadline| *deadline <= now).is_some() {
                op.expired = true;
                wakeups.wake(op.token);
            }
        }
        self.next_deadline = self.ops.iter().flatten().filter_map(|op| op.deadline).min();
        Activity::Progressed
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        match (&self.inner, self.next_deadline) {
            _ if matches!(self.phase, Phase::KeepingAlive { .. }) => Sleep::Indefinitely,
            (None, _) => Sleep::Busy,
            (_, Some(_)) => Sleep::Backoff,
            (_, None) => Sleep::Indefinitely,
        }
    }
}
