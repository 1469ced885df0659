mod inspect;
mod trial;

use alloc::collections::TryReserveError;
use alloc::vec::Vec;

use super::list::{List, NONE};
use super::{Direction, LaneId, OpId, Placement, Token, Turn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Vacant,
    /// On its lane's waiting list.
    Waiting,
    /// On the ready list with this index.
    Ready(u8),
    /// Handed out by `next_turn`, and on no list.
    Current,
    /// As `Current`, and woken meanwhile, so that it must not park.
    CurrentWoken,
    Parked,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub(super) previous: u32,
    pub(super) next: u32,
    lane: u32,
    generation: u32,
    /// The serial number, within the lane, of the op's group. Groups never span a reset.
    group: u64,
    /// How often the lane had been reset when the op was appended.
    epoch: u64,
    place: Place,
    direction: Direction,
    held: bool,
    started: bool,
    retained: bool,
    /// The op is counted in its lane's `blockers`.
    blocking: bool,
    dependent: bool,
    /// An earlier op of its lane and epoch did not succeed. It is kept up only while the op waits.
    follows_failure: bool,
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
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Lane {
    waiting: List,
    len: u32,
    /// How many of those are on `waiting`.
    waiting_len: u32,
    /// Ops whose turn has come and that are not yet posted. The next group waits for them.
    blockers: u32,
    running_group: u64,
    last_group: u64,
    last_group_number: Option<u64>,
    epoch: u64,
    /// Ops of earlier epochs than this must not start.
    first_sound_epoch: u64,
    /// An op of the current epoch did not succeed.
    has_failure: bool,
}

impl Lane {
    const NEW: Self = Self {
        waiting: List::EMPTY,
        len: 0,
        waiting_len: 0,
        blockers: 0,
        running_group: 0,
        last_group: 0,
        last_group_number: None,
        epoch: 0,
        first_sound_epoch: 0,
        has_failure: false,
    };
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
    slots: Vec<Slot>,
    lanes: Vec<Lane>,
    /// Two rounds, this one and the next, of two lists each: receives, then sends.
    ready: [List; 4],
    /// The index in `ready` of this round's first list.
    round: u8,
    len: usize,
}

impl Lanes {
    /// Makes room for ops in slots `0..capacity`.
    ///
    /// # Errors
    /// If there is no memory for the slots.
    pub fn new(capacity: u32) -> Result<Self, TryReserveError> {
        let vacant = Slot {
            previous: NONE,
            next: NONE,
            lane: 0,
            generation: 0,
            group: 0,
            epoch: 0,
            place: Place::Vacant,
            direction: Direction::Send,
            held: false,
            started: false,
            retained: false,
            blocking: false,
            dependent: false,
            follows_failure: false,
        };
        let mut slots = Vec::new();
        slots.try_reserve_exact(capacity as usize)?;
        slots.resize(capacity as usize, vacant);
        Ok(Self { slots, lanes: Vec::new(), ready: [List::EMPTY; 4], round: 0, len: 0 })
    }

    /// Puts `op` at the back of `lane`. Give every op of a lane the same direction.
    ///
    /// # Panics
    /// If the slot is in use.
    #[inline]
    pub fn append(&mut self, op: OpId, lane: LaneId, direction: Direction, placement: Placement) {
        assert!(self.slots[op.index()].place == Place::Vacant, "the slot is in use");
        if lane.0 as usize >= self.lanes.len() {
            self.grow_to(lane);
        }
        self.enrol(op, lane, direction, placement);
        self.slots[op.index()].place = Place::Waiting;
        self.lanes[lane.0 as usize].waiting_len += 1;
        let waiting = &mut self.lanes[lane.0 as usize].waiting;
        let is_first = waiting.is_empty();
        waiting.push_back(&mut self.slots, op.0);
        if is_first {
            self.advance(lane.0);
        }
    }

    /// Counts `op` in its lane and group, and fills in all of its slot but its place.
    #[inline]
    fn enrol(&mut self, op: OpId, lane: LaneId, direction: Direction, placement: Placement) {
        let state = &mut self.lanes[lane.0 as usize];
        let joins = placement.group.is_some() && placement.group == state.last_group_number;
        if !joins || placement.dependent {
            state.last_group += 1;
        }
        state.last_group_number = placement.group;
        state.len += 1;
        self.len += 1;
        let slot = &mut self.slots[op.index()];
        (slot.lane, slot.direction) = (lane.0, direction);
        (slot.group, slot.epoch) = (state.last_group, state.epoch);
        (slot.held, slot.started, slot.retained) = (placement.held, false, false);
        slot.blocking = false;
        (slot.dependent, slot.follows_failure) = (placement.dependent, state.has_failure);
    }

    #[cold]
    fn grow_to(&mut self, lane: LaneId) {
        self.lanes.resize(lane.0 as usize + 1, Lane::NEW);
    }

    /// Moves every op whose turn has come from the front of `lane` to this round.
    #[inline]
    fn advance(&mut self, lane: u32) {
        let state = &mut self.lanes[lane as usize];
        while let Some(index) = state.waiting.front() {
            let slot = &mut self.slots[index as usize];
            if !slot.is_doomed(state) {
                let is_behind_group = state.blockers > 0 && slot.group != state.running_group;
                let is_behind_any = state.len > state.waiting_len;
                if slot.held || is_behind_group || (slot.dependent && is_behind_any) {
                    break;
                }
                state.running_group = slot.group;
                state.blockers += 1;
                slot.blocking = true;
            }
            let list = self.round + slot.direction as u8;
            slot.place = Place::Ready(list);
            state.waiting.remove(&mut self.slots, index);
            state.waiting_len -= 1;
            self.ready[list as usize].push_back(&mut self.slots, index);
        }
    }

    /// Lets a held op start when its turn comes.
    pub fn release(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()];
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
        if self.is_round_over() {
            self.round ^= 2;
        }
    }

    #[inline]
    fn is_round_over(&self) -> bool {
        self.ready[self.current_list()].is_empty()
    }

    /// The index in `ready` of this round's receives, or of its sends once there are none.
    #[inline]
    fn current_list(&self) -> usize {
        let round = self.round as usize & 2;
        round + usize::from(self.ready[round].is_empty())
    }

    /// The next op of this round, receives first. Follow it with [`requeue`](Self::requeue),
    /// [`park`](Self::park), [`retain`](Self::retain) or [`remove`](Self::remove).
    ///
    /// An op gets at most one turn in a round, so a round always ends.
    #[inline]
    pub fn next_turn(&mut self) -> Option<(OpId, Turn)> {
        let list = &mut self.ready[self.current_list()];
        let index = list.front()?;
        list.remove(&mut self.slots, index);
        let slot = &mut self.slots[index as usize];
        slot.place = Place::Current;
        let turn = if slot.retained {
            Turn::Recheck
        } else if slot.started || !slot.is_doomed(&self.lanes[slot.lane as usize]) {
            slot.started = true;
            Turn::Poll
        } else {
            Turn::Reject
        };
        Some((OpId(index), turn))
    }

    /// An op whose turn is a few away, so that the caller can start to fetch it.
    #[inline]
    #[doc(hidden)]
    pub fn upcoming(&self) -> Option<OpId> {
        let list = &self.ready[self.current_list()];
        let after = |index: u32| self.slots.get(index as usize).map(|slot| slot.next);
        after(after(after(list.front()?)?)?).filter(|&index| index != NONE).map(OpId)
    }

    /// Ends `op`'s turn, and gives it one in the next round.
    #[inline]
    pub fn requeue(&mut self, op: OpId) {
        if matches!(self.slots[op.index()].place, Place::Current | Place::CurrentWoken) {
            self.schedule(op);
        }
    }

    #[inline]
    fn schedule(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()];
        let list = (self.round ^ 2) + slot.direction as u8;
        slot.place = Place::Ready(list);
        self.ready[list as usize].push_back(&mut self.slots, op.0);
    }

    /// Ends `op`'s turn, and gives it no other until it is woken. A wake during the turn counts.
    #[inline]
    pub fn park(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()];
        match slot.place {
            Place::Current => slot.place = Place::Parked,
            Place::CurrentWoken => self.schedule(op),
            _ => {}
        }
    }

    /// Gives a parked op a turn in the next round, and returns whether there was such an op.
    #[inline]
    pub fn wake(&mut self, token: Token) -> bool {
        let Some(slot) = self.slots.get_mut(token.op.index()) else { return false };
        match slot.place {
            _ if slot.generation != token.generation => return false,
            Place::Parked => self.schedule(token.op),
            Place::Current => slot.place = Place::CurrentWoken,
            _ => return false,
        }
        true
    }

    /// Stops a started op from holding back the next group of its lane.
    #[inline]
    pub fn mark_posted(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()];
        if slot.started && slot.blocking {
            slot.blocking = false;
            let lane = slot.lane;
            self.lanes[lane as usize].blockers -= 1;
            self.advance(lane);
        }
    }

    /// Fails the lane of a started op: each op that has not started gets [`Turn::Reject`], up to
    /// the first [`reset`](Self::reset) after `op` was appended.
    ///
    /// Returns whether that is news, which it is not if the lane had failed as far already.
    pub fn fail(&mut self, op: OpId) -> bool {
        let slot = self.slots[op.index()];
        if !slot.started || slot.retained {
            return false;
        }
        let state = &mut self.lanes[slot.lane as usize];
        let is_news = slot.epoch >= state.first_sound_epoch;
        if is_news {
            state.first_sound_epoch = slot.epoch + 1;
            self.advance(slot.lane);
        }
        is_news
    }

    /// Notes that `op`, started or not, will not succeed. Call it before `op` fails or leaves its lane.
    ///
    /// Each dependent op behind it gets [`Turn::Reject`], up to the first [`reset`](Self::reset)
    /// after `op` was appended. `doomed` is told of those that are there now and were not doomed
    /// so before. Returns whether it is the first failure to doom those yet to be appended.
    /// Costs amortised O(1).
    pub fn record_failure(&mut self, op: OpId, mut doomed: impl FnMut(OpId)) -> bool {
        let Slot { place, lane, epoch, retained, next, .. } = self.slots[op.index()];
        if place == Place::Vacant || retained {
            return false;
        }
        let state = &mut self.lanes[lane as usize];
        let is_news = epoch == state.epoch && !state.has_failure;
        state.has_failure |= is_news;
        let mut behind = match place {
            Place::Waiting => next,
            _ => state.waiting.front().unwrap_or(NONE),
        };
        // All that follow a marked op in its epoch are marked, so no op is visited twice.
        while let Some(slot) = self.slots.get_mut(behind as usize)
            && slot.epoch == epoch
            && !slot.follows_failure
        {
            slot.follows_failure = true;
            if slot.dependent {
                doomed(OpId(behind));
            }
            behind = slot.next;
        }
        self.advance(lane);
        is_news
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
        let slot = self.slots[op.index()];
        if slot.started && !slot.retained {
            self.lanes[slot.lane as usize].len -= 1;
            self.mark_posted(op);
            self.advance(slot.lane);
            self.slots[op.index()].retained = true;
        }
        self.park(op);
    }

    /// Frees `op`'s slot, in any phase, and lets the ops behind it move up.
    #[inline]
    pub fn remove(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()];
        let Slot { place, lane, blocking, retained, .. } = *slot;
        if place == Place::Vacant {
            return;
        }
        (slot.place, slot.started) = (Place::Vacant, false);
        slot.generation = slot.generation.wrapping_add(1);
        self.len -= 1;
        let state = &mut self.lanes[lane as usize];
        match place {
            Place::Waiting => {
                state.waiting.remove(&mut self.slots, op.0);
                state.waiting_len -= 1;
            }
            Place::Ready(list) => self.ready[list as usize].remove(&mut self.slots, op.0),
            _ => {}
        }
        if !retained {
            state.len -= 1;
            state.blockers -= u32::from(blocking);
            if !state.waiting.is_empty() {
                self.advance(lane);
            }
        }
    }

    /// The token that wakes the op now in this slot.
    #[inline]
    pub fn token(&self, op: OpId) -> Token {
        Token { op, generation: self.slots[op.index()].generation }
    }
}
