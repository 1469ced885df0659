//! Giving an op its first turn before it joins any list.

use super::{Lanes, Place};
use crate::lanes::{Direction, LaneId, OpId, Placement};

impl Lanes {
    /// Ends `lane`'s last group, for a lone op that is to follow, and says whether that op would be
    /// the next to be polled.
    ///
    /// If so it may be polled at once *on trial*, which spares one that finishes all the lists.
    /// Only [`token`](Self::token) and [`wake`](Self::wake) may be called during a trial. The answer
    /// holds across those that are [dismissed](Self::dismiss).
    #[inline]
    #[doc(hidden)]
    pub fn prepare_trial(&mut self, lane: LaneId) -> bool {
        let Some(state) = self.lanes.get_mut(lane.0 as usize) else { return false };
        state.last_group_number = None;
        let is_sound = state.epoch >= state.first_sound_epoch;
        is_sound && state.waiting.is_empty() && state.blockers == 0 && self.is_round_over()
    }

    /// Begins `op`'s trial.
    ///
    /// # Panics
    /// If the slot is in use.
    #[inline]
    #[doc(hidden)]
    pub fn begin_trial(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()];
        assert!(slot.place == Place::Vacant, "the slot is in use");
        slot.place = Place::Current;
    }

    /// Ends the trial of an op that has finished, and frees its slot.
    #[inline]
    #[doc(hidden)]
    pub fn dismiss(&mut self, op: OpId) {
        let slot = &mut self.slots[op.index()];
        (slot.place, slot.generation) = (Place::Vacant, slot.generation.wrapping_add(1));
    }

    /// Ends the trial of an op that has not finished. It is then as if it had been appended, and
    /// had its turn from [`next_turn`](Self::next_turn).
    #[inline]
    #[doc(hidden)]
    pub fn keep(&mut self, op: OpId, lane: LaneId, direction: Direction) {
        self.enrol(op, lane, direction, Placement::default());
        let (slot, state) = (&mut self.slots[op.index()], &mut self.lanes[lane.0 as usize]);
        (state.running_group, state.blockers) = (slot.group, 1);
        (slot.started, slot.blocking) = (true, true);
    }
}
