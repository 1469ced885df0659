//! The engine's book of a window's running ops: their deadlines, who queues behind which first
//! contact, and what each flush still waits for. Only the engine touches it, so it has no lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::flush::LastOp;
use super::keeper::{Keeper, keep};
use super::shared::Shared;
use super::{Destination, WindowError};
use crate::Rank;
use crate::progress::{Activity, Context, Lane, Sleep, Source, SourceKey, Ticket, Token, Wakeups};

/// Running ops for which there is room from the start. More allocate, once.
const INITIAL_ROOM: usize = 64;

/// A running op's line in the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LineId(usize);

/// Which earlier ops a flush waits for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scope {
    /// `None` for every rank.
    pub(super) target: Option<Rank>,
    /// Also wait until no device holds the buffer of an op that has failed.
    pub(super) until_released: bool,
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
    Access { destination: Destination, stage: Stage },
    Flush { scope: Scope, waiting_for: usize },
}

struct Line {
    /// Ops are numbered in the order in which they start, which is that of their submission.
    number: u64,
    token: Token,
    role: Role,
    deadline: Option<Instant>,
    expired: bool,
    /// Failures of other ops, by their target, of which this op must report one.
    inherited: BTreeMap<Rank, WindowError>,
}

impl Line {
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
    /// It was its endpoint's first to be dropped, and stays to keep the memory of all.
    Keeping { _keeper: Keeper },
}

pub(super) struct Ledger {
    /// Given up by a successful close. Otherwise it goes to a [`Keeper`], for the peers' sake.
    shared: Option<Arc<Shared>>,
    phase: Phase,
    pub(super) closing: bool,
    lines: Vec<Option<Line>>,
    free: Vec<LineId>,
    flushes: Vec<LineId>,
    started: u64,
    /// No deadline is earlier than this.
    next_deadline: Option<Instant>,
    /// The first failure towards each rank that no flush has reported yet.
    unreported: BTreeMap<Rank, WindowError>,
    /// Ops to wake, which the op that is running does on our behalf.
    to_wake: Vec<Token>,
    /// Boxes that ops have finished with, so that the next ones need not allocate.
    #[expect(clippy::vec_box, reason = "the boxes are what is being reused")]
    pub(super) spare: Vec<Box<super::inquiry::Inquiry>>,
}

pub(super) fn closed() -> WindowError {
    WindowError::invalid("the window is closed, or belongs to another engine")
}

/// Runs `change` on the ledger, then wakes the ops that it has news for.
#[inline]
pub(super) fn with<R>(
    key: SourceKey<Ledger>,
    cx: &mut Context<'_>,
    change: impl FnOnce(&mut Ledger) -> R,
) -> Result<R, WindowError> {
    let ledger = cx.source(key).ok_or_else(closed)?;
    let result = change(ledger);
    if !ledger.to_wake.is_empty() {
        let mut tokens = std::mem::take(&mut ledger.to_wake);
        tokens.drain(..).for_each(|token| cx.wake(token));
        cx.source(key).ok_or_else(closed)?.to_wake = tokens;
    }
    Ok(result)
}

impl Ledger {
    pub(super) fn new(shared: Arc<Shared>, lane: Lane) -> Self {
        Self {
            shared: Some(shared),
            phase: Phase::InUse(lane),
            closing: false,
            lines: Vec::with_capacity(INITIAL_ROOM),
            free: Vec::with_capacity(INITIAL_ROOM),
            flushes: Vec::with_capacity(INITIAL_ROOM),
            started: 0,
            next_deadline: None,
            unreported: BTreeMap::new(),
            to_wake: Vec::with_capacity(INITIAL_ROOM),
            spare: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn shared(&self) -> Result<&Shared, WindowError> {
        self.shared.as_deref().ok_or_else(closed)
    }

    /// Lets go of the window's memory. The engine then drops the ledger.
    pub(super) fn retire(&mut self) {
        self.shared = None;
    }

    /// Passes the memory of a window whose handle has gone to a keeper, once its ops have ended.
    fn leave_if_dropped(&mut self) {
        let Some(shared) = &mut self.shared else { return };
        match &self.phase {
            // The count is only a cheap first look. `get_mut` orders us after the handle's last use.
            Phase::InUse(lane) if Arc::strong_count(shared) == 1 => {
                // If the engine is full, the next poll tries again.
                if let Some(Ok(ticket)) = Arc::get_mut(shared).map(|_| lane.submit(LastOp)) {
                    self.phase = Phase::Dropped(ticket);
                }
            }
            Phase::Dropped(last) if last.is_resolved() && self.free.len() == self.lines.len() => {
                let keeper = keep(&shared.endpoints[0], Arc::clone(shared));
                self.shared = None;
                if let Some(keeper) = keeper {
                    self.phase = Phase::Keeping { _keeper: keeper };
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn line(&mut self, id: LineId) -> &mut Line {
        self.lines[id.0].as_mut().expect("an op keeps its line until it removes it")
    }

    fn add(&mut self, token: Token, role: Role, timeout: Duration) -> LineId {
        let deadline = Instant::now().checked_add(timeout);
        self.next_deadline = self.next_deadline.into_iter().chain(deadline).min();
        let id = self.free.pop().unwrap_or_else(|| {
            self.lines.push(None);
            LineId(self.lines.len() - 1)
        });
        self.started += 1;
        let number = self.started;
        self.lines[id.0] = Some(Line {
            number,
            token,
            role,
            deadline,
            expired: false,
            inherited: BTreeMap::new(),
        });
        id
    }

    pub(super) fn add_access(&mut self, token: Token, target: Rank, timeout: Duration) -> LineId {
        let destination = Destination::direct(target);
        self.add(token, Role::Access { destination, stage: Stage::Running }, timeout)
    }

    pub(super) fn add_flush(&mut self, token: Token, scope: Scope, timeout: Duration) -> LineId {
        let waiting_for =
            self.lines.iter().flatten().filter_map(|line| line.holds_up(scope)).count();
        let id = self.add(token, Role::Flush { scope, waiting_for }, timeout);
        self.flushes.push(id);
        self.line(id).inherited = match scope.target {
            Some(target) => self.unreported.remove_entry(&target).into_iter().collect(),
            None => std::mem::take(&mut self.unreported),
        };
        id
    }

    /// Notes whom an op is now waiting for, so that a timeout can name them.
    #[inline]
    pub(super) fn set_destination(&mut self, id: LineId, now: Destination) {
        if let Role::Access { destination, .. } = &mut self.line(id).role {
            *destination = now;
        }
    }

    /// Has an op woken when the first contact with its target ends.
    pub(super) fn enqueue(&mut self, id: LineId) {
        if let Role::Access { stage, .. } = &mut self.line(id).role {
            *stage = Stage::Queued;
        }
    }

    /// Wakes, in order, the ops that queue behind the first contact with `rank`. If that failed,
    /// they fail with it; otherwise they look again.
    pub(super) fn end_first_contact(&mut self, rank: Rank, failure: Option<&WindowError>) {
        let mut queued = Vec::new();
        for line in self.lines.iter_mut().flatten() {
            if let Role::Access { destination, stage: stage @ Stage::Queued } = &mut line.role
                && destination.rank == rank
            {
                *stage = Stage::Running;
                line.inherited.extend(failure.map(|failure| (rank, failure.clone())));
                queued.push((line.number, line.token));
            }
        }
        queued.sort_unstable_by_key(|&(number, _)| number);
        self.to_wake.extend(queued.into_iter().map(|(_, token)| token));
    }

    /// The failure of another op that this one has to report.
    #[inline]
    pub(super) fn inherited(&mut self, id: LineId) -> Result<(), WindowError> {
        match &mut self.line(id).inherited {
            none if none.is_empty() => Ok(()),
            failures => std::mem::take(failures).into_values().next().map_or(Ok(()), Err),
        }
    }

    /// Removes a flush that was stopped. What it had yet to report goes to the flushes that are
    /// behind it, or else is kept for the next.
    pub(super) fn withdraw_flush(&mut self, id: LineId) {
        let (number, failures) =
            (self.line(id).number, std::mem::take(&mut self.line(id).inherited));
        self.remove(id);
        for (rank, failure) in failures {
            let mut is_passed_on = false;
            for line in self.lines.iter_mut().flatten().filter(|line| line.number > number) {
                if matches!(line.role, Role::Flush { scope, .. } if scope.covers(rank)) {
                    line.inherited.insert(rank, failure.clone());
                    is_passed_on = true;
                }
            }
            if !is_passed_on {
                self.unreported.insert(rank, failure);
            }
        }
    }

    /// Whether a flush has nothing left to wait for.
    pub(super) fn is_settled(&mut self, id: LineId) -> bool {
        matches!(self.line(id).role, Role::Flush { waiting_for: 0, .. })
    }

    /// Fails if the op's deadline has passed.
    #[inline]
    pub(super) fn in_time(&mut self, id: LineId) -> Result<(), WindowError> {
        if self.line(id).expired { Err(WindowError::TimedOut(self.culprit(id))) } else { Ok(()) }
    }

    /// Whom an op is waiting for. One that waits for other ops blames what the oldest waits for.
    #[cold]
    fn culprit(&mut self, id: LineId) -> Destination {
        let scope = match self.line(id).role {
            Role::Access { destination, stage: Stage::Queued } => {
                Scope { target: Some(destination.rank), until_released: false }
            }
            Role::Access { destination, .. } => return destination,
            Role::Flush { scope, .. } => scope,
        };
        let ahead = self.lines.iter().flatten();
        let ahead = ahead.filter_map(|line| Some((line.number, line.holds_up(scope)?)));
        let oldest = ahead.min_by_key(|&(number, _)| number);
        oldest.expect("a waiting op waits for at least one").1
    }

    /// Notes that an access has ended badly, for a flush to report. Only the first cause counts.
    pub(super) fn fail(&mut self, id: LineId, failure: &WindowError) {
        let Role::Access { destination, stage: Stage::Running | Stage::Queued } =
            self.line(id).role
        else {
            return;
        };
        if !self.tell_flushes(id, Some(failure), |scope| !scope.until_released) {
            self.unreported.entry(destination.rank).or_insert_with(|| failure.clone());
        }
        self.line(id).role = Role::Access { destination, stage: Stage::Stopped };
    }

    /// Removes the line of an op that has ended and whose buffer no device holds.
    #[inline]
    pub(super) fn remove(&mut self, id: LineId) {
        if !self.flushes.is_empty() {
            self.flushes.retain(|&flush| flush != id);
            self.tell_flushes(id, None, |_| true);
        }
        self.lines[id.0] = None;
        self.free.push(id);
        if self.free.len() == self.lines.len() {
            self.next_deadline = None;
        }
    }

    /// Gives `failure` to the flushes that wait for op `id`, ends that wait for those that
    /// `satisfied` picks, and says whether there were any.
    fn tell_flushes(
        &mut self,
        id: LineId,
        failure: Option<&WindowError>,
        satisfied: impl Fn(Scope) -> bool,
    ) -> bool {
        let mut any = false;
        for flush in &self.flushes {
            let Ok([Some(op), Some(flush)]) = self.lines.get_disjoint_mut([id.0, flush.0]) else {
                continue;
            };
            let Role::Flush { scope, waiting_for } = &mut flush.role else { continue };
            let Some(to) = op.holds_up(*scope).filter(|_| op.number < flush.number) else {
                continue;
            };
            any = true;
            if let Some(failure) = failure {
                flush.inherited.entry(to.rank).or_insert_with(|| failure.clone());
            }
            *waiting_for -= usize::from(satisfied(*scope));
            if *waiting_for == 0 {
                self.to_wake.push(flush.token);
            }
        }
        any
    }
}

impl Source for Ledger {
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
        self.leave_if_dropped();
        if self.shared.is_none() && !matches!(self.phase, Phase::Keeping { .. }) {
            return Activity::Finished;
        }
        let Some(due) = self.next_deadline else { return Activity::Idle };
        let now = Instant::now();
        if now < due {
            return Activity::Idle;
        }
        for line in self.lines.iter_mut().flatten() {
            if line.deadline.take_if(|deadline| *deadline <= now).is_some() {
                line.expired = true;
                wakeups.wake(line.token);
            }
        }
        self.next_deadline = self.lines.iter().flatten().filter_map(|line| line.deadline).min();
        Activity::Progressed
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        match (&self.shared, self.next_deadline) {
            _ if matches!(self.phase, Phase::Keeping { .. }) => Sleep::Indefinitely,
            (None, _) => Sleep::Busy,
            (_, Some(_)) => Sleep::Backoff,
            (_, None) => Sleep::Indefinitely,
        }
    }
}
