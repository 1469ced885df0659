//! The driver's side of snapshots and audits.

use std::collections::BTreeMap;

use pinlane_core::lanes::{LaneId, OpId, Phase};

use super::Driver;
use crate::progress::clock::Time;
use crate::progress::{AuditError, DescriptorCounts, LaneSnapshot, OpSnapshot, Snapshot};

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
        let failed = self.lane_records.iter().zip(0..).filter_map(|(record, number)| {
            let id = LaneId::new(number);
            let (failure, direction) =
                record.failure.clone().filter(|_| self.lanes.has_failed(id))?;
            let failure = Some((*failure).clone());
            Some((id, LaneSnapshot { id, direction, failure, groups: Vec::new() }))
        });
        let mut lanes: BTreeMap<_, _> = failed.collect();
        let (mut retained, mut last_group) = (Vec::new(), None);
        for id in self.ops_in_order() {
            let (Some(op), Some(job)) = (self.describe(id, now), &self.ops[id.index()].job) else {
                continue;
            };
            if op.phase == Phase::Retained {
                retained.push(op);
                continue;
            }
            let direction = job.route().direction();
            let sound = LaneSnapshot { id: op.lane, direction, failure: None, groups: Vec::new() };
            let groups = &mut lanes.entry(op.lane).or_insert(sound).groups;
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
