mod inspect;

use alloc::collections::TryReserveError;
use alloc::vec::Vec;

use super::list::{List, Node};
use super::{Direction, LaneId, OpId, Placement, Token, Turn};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Vacant,
    /// On its lane's waiting list.
    Waiting,
    /// On a ready list.
    Ready,
    /// Handed out by `next_turn`, and on no list.
    Current,
    /// As `Current`, and woken meanwhile, so that it must not park.
    CurrentWoken,
    Parked,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct Slot {
    /// The serial number, within the lane, of the op's group. Groups never span a reset.
    group: u64,
    /// How often the lane had been reset when the op was appended.
    epoch: u64,
    lane: u32,
    generation: u32,
    place: Place,
    is_send: bool,
    started: bool,
    retained: bool,
    /// The op is counted in its lane's `blockers`.
    blocking: bool,
    held: bool,
    dependent: bool,
    /// An earlier op of its lane and epoch did not succeed. It is kept up only while the op waits.
    follows_failure: bool,
}

/// The ops that have a turn in one round: receives, then sends.
type Round = [List; 2];

#[inline(always)]
fn schedule(round: &mut Round, slots: &mut [Node<Slot>], op: OpId) {
    let slot = &mut slots[op.index()].value;
    slot.place = Place::Ready;
    round[usize::from(slot.is_send)].push_back(slots, op.0);
}

impl Slot {
    /// Whether an op that has not started never will.
    #[inline]
    fn is_doomed(&self, lane: &Lane) -> bool {
        self.epoch < lane.first_sound_epoch || (self.dependent && self.follows_failure)
    }
}

/// In this order, so that `last_group` and `epoch` are apart: one wide load of both would have to
/// wait for the store that has just counted the group.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct Lane {
    waiting: List,
    /// How many ops are in the lane.
    len: u32,
    /// How many of those have left `waiting`.
    active: u32,
    /// Ops whose turn has come and that are not yet posted. The next group waits for them.
    blockers: u32,
    /// An op of the current epoch did not succeed.
    has_failure: bool,
    running_group: u64,
    last_group: u64,
    last_group_number: Option<u64>,
    epoch: u64,
    /// Ops of earlier epochs than this must not start.
    first_sound_epoch: u64,
}

impl Lane {
    /// Counts the op at the front as active if its turn has come, and says whether it has.
    #[inline(always)]
    fn activate(&mut self, slot: &mut Slot) -> bool {
        if !slot.is_doomed(self) {
            let is_behind_group = self.blockers > 0 && slot.group != self.running_group;
            if slot.held || is_behind_group || (slot.dependent && self.active > 0) {
                return false;
            }
            (self.running_group, slot.blocking) = (slot.group, true);
            self.blockers += 1;
        }
        self.active += 1;
        true
    }

    /// Moves every op whose turn has come from the front of the lane to `round`.
    #[inline(always)]
    fn advance(&mut self, round: &mut Round, slots: &mut [Node<Slot>]) {
        while let op = self.waiting.head
            && slots.get_mut(op as usize).is_some_and(|node| self.activate(&mut node.value))
        {
            self.waiting.pop_front(slots);
            schedule(round, slots, OpId(op));
        }
    }
}

/// Decides which ops may run, and in which order.
///
/// One thread owns it, so it has no atomics. Each call is wait-free and costs O(1) for every op
/// that it moves, however many ops and lanes there are, unless it says otherwise. Only
/// [`new`](Self::new), and the first use of a lane number, allocate.
///
/// The caller keeps the ops themselves, and names them by slot. A call that does not fit the op's
/// phase changes nothing. A slot beyond the capacity panics, except in a [`Token`].
///
/// ```
/// use pinlane_core::lanes::{Direction, LaneId, Lanes, OpId, Placement, Turn};
///
/// let mut lanes = Lanes::new(8)?;
/// let (first, second) = (OpId::new(0), OpId::new(1));
/// for op in [first, second] {
///     lanes.append(op, LaneId::new(0), Direction::Send, Placement::default());
/// }
/// assert_eq!(lanes.next_turn(), Some((first, Turn::Poll)));
/// assert_eq!(lanes.next_turn(), None);
/// lanes.remove(first);
/// assert_eq!(lanes.next_turn(), Some((second, Turn::Poll)));
/// # Ok::<(), std::collections::TryReserveError>(())
/// ```
#[derive(Debug)]
pub struct Lanes {
    slots: Vec<Node<Slot>>,
    lanes: Vec<Lane>,
    this_round: Round,
    next_round: Round,
    len: usize,
}

impl Lanes {
    /// Makes room for ops in slots `0..capacity`.
    ///
    /// # Errors
    /// If there is no memory for the slots.
    pub fn new(capacity: u32) -> Result<Self, TryReserveError> {
        let slots = crate::try_vec(capacity as usize, Node::default)?;
        let (this_round, next_round) = Default::default();
        Ok(Self { slots, lanes: Vec::new(), this_round, next_round, len: 0 })
    }

    /// Puts `op` at the back of `lane`. Give every op of a lane the same direction.
    ///
    /// # Panics
    /// If the slot is in use.
    #[inline(always)]
    pub fn append(&mut self, op: OpId, lane: LaneId, direction: Direction, placement: Placement) {
        let state = match self.lanes.get_mut(lane.0 as usize) {
            Some(state) => state,
            None => grow_to(&mut self.lanes, lane),
        };
        let slots = &mut *self.slots;
        let slot = &mut slots[op.index()].value;
        assert!(slot.place == Place::Vacant, "the slot is in use");
        let joins = placement.group.is_some() && placement.group == state.last_group_number;
        state.last_group += u64::from(!joins || placement.dependent);
        state.last_group_number = placement.group;
        (self.len, state.len) = (self.len + 1, state.len + 1);
        *slot = Slot {
            lane: lane.0,
            generation: slot.generation,
            group: state.last_group,
            epoch: state.epoch,
            place: Place::Waiting,
            is_send: direction == Direction::Send,
            held: placement.held,
            dependent: placement.dependent,
            follows_failure: state.has_failure,
            ..Slot::default()
        };
        if state.waiting.is_empty() && state.activate(slot) {
            schedule(&mut self.this_round, slots, op);
        } else {
            state.waiting.push_back(slots, op.0);
        }
    }

    fn advance(&mut self, lane: u32) {
        self.lanes[lane as usize].advance(&mut self.this_round, &mut self.slots);
    }

    /// Lets a held op start when its turn comes.
    pub fn release(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()].value;
        if slot.place == Place::Waiting {
            slot.held = false;
            let lane = slot.lane;
            self.advance(lane);
        }
    }

    /// Begins the next round, unless this one still has turns to give.
    ///
    /// An op whose turn comes joins the current round. So call this before appending, or a steady
    /// stream of new ops keeps that round going, and starves the ops that wait for the next.
    #[inline]
    pub fn begin_round(&mut self) {
        if self.this_round.iter().all(List::is_empty) {
            for (this, next) in self.this_round.iter_mut().zip(&mut self.next_round) {
                this.take_from(next);
            }
        }
    }

    /// The next op of this round, receives first. Follow it with [`requeue`](Self::requeue),
    /// [`park`](Self::park), [`retain`](Self::retain) or [`remove`](Self::remove).
    ///
    /// An op gets at most one turn in a round, so a round always ends.
    #[inline(always)]
    pub fn next_turn(&mut self) -> Option<(OpId, Turn)> {
        let [receives, sends] = &mut self.this_round;
        let (index, slot) = match receives.is_empty() {
            true => sends.pop_front(&mut self.slots)?,
            false => receives.pop_front(&mut self.slots)?,
        };
        slot.place = Place::Current;
        let turn = if slot.started {
            if slot.retained { Turn::Recheck } else { Turn::Poll }
        } else if slot.is_doomed(&self.lanes[slot.lane as usize]) {
            Turn::Reject
        } else {
            slot.started = true;
            Turn::Poll
        };
        Some((OpId(index), turn))
    }

    /// Ends `op`'s turn, and gives it one in the next round.
    #[inline]
    pub fn requeue(&mut self, op: OpId) {
        if matches!(self.slots[op.index()].value.place, Place::Current | Place::CurrentWoken) {
            schedule(&mut self.next_round, &mut self.slots, op);
        }
    }

    /// Ends `op`'s turn, and gives it no other until it is woken. A wake during the turn counts.
    #[inline(always)]
    pub fn park(&mut self, op: OpId) {
        match &mut self.slots[op.index()].value.place {
            place @ Place::Current => *place = Place::Parked,
            _ => self.requeue(op),
        }
    }

    /// Gives a parked op a turn in the next round, and returns whether there was such an op.
    #[inline(always)]
    pub fn wake(&mut self, token: Token) -> bool {
        let slots = &mut *self.slots;
        let Some(Node { value: slot, .. }) = slots.get_mut(token.op().index()) else {
            return false;
        };
        match slot.place {
            _ if slot.generation != (token.0 >> 32) as u32 => return false,
            Place::Parked => schedule(&mut self.next_round, slots, token.op()),
            Place::Current => slot.place = Place::CurrentWoken,
            _ => return false,
        }
        true
    }

    /// Stops a started op from holding back the next group of its lane.
    #[inline(always)]
    pub fn mark_posted(&mut self, op: OpId) {
        let slots = &mut *self.slots;
        let slot = &mut slots[op.index()].value;
        if slot.started && slot.blocking {
            let lane = &mut self.lanes[slot.lane as usize];
            (slot.blocking, lane.blockers) = (false, lane.blockers - 1);
            lane.advance(&mut self.this_round, slots);
        }
    }

    /// Fails the lane of a started op: each op that has not started gets [`Turn::Reject`], up to
    /// the first [`reset`](Self::reset) after `op` was appended.
    ///
    /// Returns whether that is a new failure, which it is not if the lane had failed as far already.
    pub fn fail(&mut self, op: OpId) -> bool {
        let Slot { started, retained, lane, epoch, .. } = self.slots[op.index()].value;
        if !started || retained {
            return false;
        }
        let state = &mut self.lanes[lane as usize];
        let is_new = epoch >= state.first_sound_epoch;
        if is_new {
            state.first_sound_epoch = epoch + 1;
            self.advance(lane);
        }
        is_new
    }

    /// Notes that `op`, started or not, will not succeed. Call it before `op` fails or leaves its lane.
    ///
    /// Each dependent op behind it gets [`Turn::Reject`], up to the first [`reset`](Self::reset)
    /// after `op` was appended. `doomed` is told of those that are there now and were not doomed
    /// so before. Returns whether it is the first failure to doom those yet to be appended.
    /// Costs amortised O(1).
    pub fn record_failure(&mut self, op: OpId, mut doomed: impl FnMut(OpId)) -> bool {
        let Node { next, value: Slot { place, lane, epoch, retained, .. }, .. } =
            self.slots[op.index()];
        if place == Place::Vacant || retained {
            return false;
        }
        let state = &mut self.lanes[lane as usize];
        let is_new = epoch == state.epoch && !state.has_failure;
        state.has_failure |= is_new;
        let mut behind = if place == Place::Waiting { next } else { state.waiting.head };
        // All that follow a marked op in its epoch are marked, so no op is visited twice.
        while let Some(Node { next, value: slot, .. }) = self.slots.get_mut(behind as usize)
            && slot.epoch == epoch
            && !slot.follows_failure
        {
            slot.follows_failure = true;
            if slot.dependent {
                doomed(OpId(behind));
            }
            behind = *next;
        }
        self.advance(lane);
        is_new
    }

    /// Shields the ops appended to `lane` from now on from failures of those appended before.
    pub fn reset(&mut self, lane: LaneId) {
        // A lane that has never been used has nothing to shield against.
        if let Some(state) = self.lanes.get_mut(lane.0 as usize) {
            state.epoch += 1;
            (state.last_group_number, state.has_failure) = (None, false);
        }
    }

    /// Takes a started op out of its lane, but keeps its slot and token, and parks it. Each wake
    /// then gives it [`Turn::Recheck`].
    pub fn retain(&mut self, op: OpId) {
        if let Slot { started: true, retained: false, lane, .. } = self.slots[op.index()].value {
            let state = &mut self.lanes[lane as usize];
            (state.len, state.active) = (state.len - 1, state.active - 1);
            self.mark_posted(op);
            self.advance(lane);
            self.slots[op.index()].value.retained = true;
        }
        self.park(op);
    }

    /// Frees `op`'s slot, in any phase, and lets the ops behind it move up.
    #[inline(always)]
    pub fn remove(&mut self, op: OpId) {
        let slots = &mut *self.slots;
        let slot = &mut slots[op.index()].value;
        let Slot { place, lane, blocking, retained, .. } = *slot;
        if place == Place::Vacant {
            return;
        }
        (slot.place, slot.started) = (Place::Vacant, false);
        slot.generation = slot.generation.wrapping_add(1);
        self.len -= 1;
        let lane = &mut self.lanes[lane as usize];
        if !retained {
            (lane.len, lane.active) =
                (lane.len - 1, lane.active - u32::from(place != Place::Waiting));
            lane.blockers -= u32::from(blocking);
        }
        if matches!(place, Place::Waiting | Place::Ready) {
            let ready = self.this_round.iter_mut().chain(&mut self.next_round);
            List::remove_from_any(ready.chain([&mut lane.waiting]), slots, op.0);
        }
        lane.advance(&mut self.this_round, slots);
    }

    /// The token that wakes the op now in this slot.
    #[inline]
    pub fn token(&self, op: OpId) -> Token {
        Token(u64::from(self.slots[op.index()].value.generation) << 32 | u64::from(op.0))
    }
}

#[cold]
fn grow_to(lanes: &mut Vec<Lane>, lane: LaneId) -> &mut Lane {
    lanes.resize(lane.0 as usize + 1, Lane::default());
    &mut lanes[lane.0 as usize]
}
