//! Questions about the schedule, none of which changes it.

use super::{Lanes, Place, Slot};
use crate::lanes::list::{List, NONE, Node};
use crate::lanes::{Corruption, LaneId, OpId, Phase};

impl Lanes {
    /// How far `op` has got, or `None` if its slot is free.
    #[inline]
    pub fn phase(&self, op: OpId) -> Option<Phase> {
        let slot = &self.slots[op.index()].value;
        Some(match slot.place {
            Place::Vacant => return None,
            _ if slot.retained => Phase::Retained,
            Place::Waiting if slot.held => Phase::Held,
            Place::Waiting => Phase::Queued,
            Place::Parked => Phase::Parked,
            Place::Ready | Place::Current | Place::CurrentWoken => Phase::Running,
        })
    }

    /// Whether `op` has been given [`Turn::Poll`](crate::lanes::Turn::Poll).
    #[inline]
    pub fn has_started(&self, op: OpId) -> bool {
        self.slots[op.index()].value.started
    }

    /// The lane that `op` was appended to.
    #[inline]
    pub fn lane_of(&self, op: OpId) -> LaneId {
        LaneId(self.slots[op.index()].value.lane)
    }

    /// The serial number of `op`'s group. The groups of a lane count up in the order they run.
    pub fn group_of(&self, op: OpId) -> u64 {
        self.slots[op.index()].value.group
    }

    /// Whether an op appended to `lane` now would be rejected.
    pub fn has_failed(&self, lane: LaneId) -> bool {
        self.lanes.get(lane.0 as usize).is_some_and(|lane| lane.epoch < lane.first_sound_epoch)
    }

    /// Whether a dependent op appended to `lane` now would be rejected for an earlier op's failure.
    #[inline]
    pub fn has_recorded_failure(&self, lane: LaneId) -> bool {
        self.lanes.get(lane.0 as usize).is_some_and(|lane| lane.has_failure)
    }

    /// How many ops `lane` has. Retained ops have left it.
    #[inline]
    pub fn lane_len(&self, lane: LaneId) -> usize {
        self.lanes.get(lane.0 as usize).map_or(0, |lane| lane.len as usize)
    }

    /// How many slots are in use.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no slot is in use.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether any op has a turn coming, in this round or the next.
    #[inline]
    pub fn has_turns(&self) -> bool {
        // Word by word, because one wide load of heads that were just stored has to wait for them.
        self.ready().fold(NONE, |all, list| all & list.head) != NONE
    }

    #[inline]
    fn ready(&self) -> impl Iterator<Item = &List> {
        self.this_round.iter().chain(&self.next_round)
    }

    /// Every slot in use. Costs O(capacity).
    pub fn ops(&self) -> impl Iterator<Item = OpId> {
        let slots = (0..).map(OpId).zip(&self.slots);
        slots.filter(|(_, slot)| slot.value.place != Place::Vacant).map(|(op, _)| op).take(self.len)
    }

    /// Walks every list. Costs O(capacity + lanes).
    ///
    /// # Errors
    /// If a list loops, or an op that should be on one is not.
    pub fn audit(&self) -> Result<(), Corruption> {
        let lists = self.ready().chain(self.lanes.iter().map(|lane| &lane.waiting));
        let found = lists.map(|list| list.checked_len(&self.slots)).sum::<Option<usize>>();
        let found = found.ok_or(Corruption::Looped)?;
        let is_listed =
            |slot: &&Node<Slot>| matches!(slot.value.place, Place::Waiting | Place::Ready);
        let expected = self.slots.iter().filter(is_listed).count();
        if found == expected { Ok(()) } else { Err(Corruption::Lost { expected, found }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lanes::{Direction, Placement};

    fn three_held_ops() -> Lanes {
        let mut lanes = Lanes::new(3).unwrap();
        for op in 0..3 {
            let held = Placement { held: true, ..Placement::default() };
            lanes.append(OpId(op), LaneId(0), Direction::Send, held);
        }
        assert_eq!(lanes.audit(), Ok(()));
        lanes
    }

    #[test]
    fn the_audit_finds_a_loop() {
        let mut lanes = three_held_ops();
        lanes.slots[2].next = 1;
        assert_eq!(lanes.audit(), Err(Corruption::Looped));
    }

    #[test]
    fn the_audit_finds_a_lost_op() {
        let mut lanes = three_held_ops();
        lanes.lanes[0].waiting.remove(&mut lanes.slots, 1);
        assert_eq!(lanes.audit(), Err(Corruption::Lost { expected: 3, found: 2 }));
    }
}
