//! The driver's side of snapshots and audits.

use std::collections::BTreeMap;

use pinlane_core::lanes::{LaneId, OpId, Phase};

use super::Driver;
use crate::progress::clock::Time;
use crate::progress::{
    AuditError, DescriptorCounts, Direction, LaneSnapshot, OpSnapshot, Snapshot,
};

impl Driver {
    pub(crate) fn has(&self, op: OpId) -> bool {
        self.ops[op.index()].job.is_some()
    }

    /// Every op, by lane and then by group.
    pub(super) fn ops_in_order(&self) -> Vec<OpId> {
        let mut ops: Vec<_> = self.lanes.ops().collect();
        ops.sort_by_key(|&op| (self.lanes.lane_of(op), self.lanes.group_of(op)));
        ops
    }

    fn describe(&self, op: OpId, now: Time) -> Option<OpSnapshot> {
        let record = &self.ops[op.index()];
        Some(OpSnapshot {
            kind: (record.job.as_ref()?.vtable().name)(),
            lane: self.lanes.lane_of(op),
            phase: self.lanes.phase(op)?,
            age: now.since(record.admitted),
        })
    }

    pub(crate) fn describe_ops(&self) -> Vec<OpSnapshot> {
        let now = Time::now();
        self.ops_in_order().into_iter().filter_map(|op| self.describe(op, now)).collect()
    }

    pub(crate) fn snapshot(&self, descriptors: DescriptorCounts) -> Snapshot {
        let now = Time::now();
        let describe_lane = |id: LaneId| {
            let record = &self.lane_records[id.get() as usize];
            let failure = record.failure.as_deref().filter(|_| self.lanes.has_failed(id)).cloned();
            LaneSnapshot {
                id,
                direction: record.direction.unwrap_or(Direction::Send),
                failure,
                groups: Vec::new(),
            }
        };
        let ids = (0..self.lane_records.len() as u32).map(LaneId::new);
        let failed = ids.filter(|&id| self.lanes.has_failed(id));
        let mut lanes: BTreeMap<_, _> = failed.map(|id| (id, describe_lane(id))).collect();
        let (mut retained, mut last_group) = (Vec::new(), None);
        for id in self.ops_in_order() {
            let Some(op) = self.describe(id, now) else { continue };
            if op.phase == Phase::Retained {
                retained.push(op);
                continue;
            }
            let groups = &mut lanes.entry(op.lane).or_insert_with(|| describe_lane(op.lane)).groups;
            let group = Some((op.lane, self.lanes.group_of(id)));
            match groups.last_mut() {
                Some(ops) if group == last_group => ops.push(op),
                _ => groups.push(vec![op]),
            }
            last_group = group;
        }
        let lanes = lanes.into_values().collect();
        Snapshot { lanes, retained, leaked: self.leaked, descriptors, stopped: None }
    }

    /// Checks the lists, and returns how many ops the engine has.
    pub(crate) fn audit(&self) -> Result<usize, AuditError> {
        self.lanes.audit()?;
        Ok(self.lanes.len())
    }
}
