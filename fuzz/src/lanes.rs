//! The lanes against a reference that keeps no counts or links, and works out everything afresh.

use std::collections::{BTreeMap, VecDeque};

use arbitrary::{Result, Unstructured};
use pinlane_core::lanes::{Direction, LaneId, Lanes, OpId, Phase, Placement, Token, Turn};

const SLOTS: u32 = 12;
const LANES: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Waiting,
    Due,
    Current { woken: bool },
    Parked,
}

struct Op {
    lane: usize,
    group: usize,
    /// Its place in the order of all appends.
    serial: usize,
    dependent: bool,
    /// How many resets its lane had seen.
    epoch: usize,
    token: Token,
    place: Place,
    held: bool,
    started: bool,
    /// Its turn has come and it is not posted, so the next group waits.
    blocks: bool,
    retained: bool,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<OpId>,
    groups: usize,
    last_number: Option<u64>,
    epoch: usize,
    last_failed_epoch: Option<usize>,
    /// The epoch and serial number of each op that did not succeed.
    failures: Vec<(usize, usize)>,
}

#[derive(Default)]
struct Reference {
    ops: BTreeMap<OpId, Op>,
    lanes: [Lane; LANES as usize],
    this_round: Vec<OpId>,
    next_round: Vec<OpId>,
    /// Every token that was ever made, so most are stale.
    tokens: Vec<Token>,
}

fn direction(lane: usize) -> Direction {
    [Direction::Receive, Direction::Send][lane % 2]
}

/// Plays the calls that `data` spells out, whether or not they fit an op's phase.
pub fn run(data: &[u8]) {
    let (mut lanes, mut reference) = (Lanes::new(SLOTS).unwrap(), Reference::default());
    let mut input = Unstructured::new(data);
    while !input.is_empty() && reference.step(&mut input, &mut lanes).is_ok() {
        reference.admit();
        reference.compare(&lanes);
    }
    // Nothing is stranded: with holds lifted and sleepers woken, every op gets a turn.
    for (&id, op) in &reference.ops {
        lanes.release(id);
        lanes.requeue(id);
        lanes.wake(op.token);
    }
    while lanes.has_turns() {
        lanes.begin_round();
        lanes.next_turn().into_iter().for_each(|(id, _)| lanes.remove(id));
    }
    assert!(lanes.is_empty());
}

impl Reference {
    fn is_doomed(&self, op: &Op) -> bool {
        let has_lane_failed = Some(op.epoch) <= self.lanes[op.lane].last_failed_epoch;
        !op.started && (has_lane_failed || self.has_failed_dependency(op))
    }

    fn has_failed_dependency(&self, op: &Op) -> bool {
        let is_earlier = |&(epoch, serial): &_| epoch == op.epoch && serial < op.serial;
        op.dependent && self.lanes[op.lane].failures.iter().any(is_earlier)
    }

    fn has_recorded_failure(&self, lane: usize) -> bool {
        self.lanes[lane].failures.iter().any(|&(epoch, _)| epoch == self.lanes[lane].epoch)
    }

    /// The waiting ops that a failure newly dooms, and whether it is the first of the lane's epoch.
    fn record_failure(&mut self, id: OpId) -> (Vec<OpId>, bool) {
        let Some(op) = self.ops.get(&id).filter(|op| !op.retained) else { return (vec![], false) };
        let (lane, failure) = (op.lane, (op.epoch, op.serial));
        let mut hopeful = Vec::from(self.lanes[lane].waiting.clone());
        hopeful.retain(|id| !self.has_failed_dependency(&self.ops[id]));
        let had_failure = self.has_recorded_failure(lane);
        self.lanes[lane].failures.push(failure);
        hopeful.retain(|id| self.has_failed_dependency(&self.ops[id]));
        (hopeful, self.has_recorded_failure(lane) && !had_failure)
    }

    /// Gives a turn in this round to each op that nothing holds back any longer.
    fn admit(&mut self) {
        for lane in 0..self.lanes.len() {
            while let Some(&id) = self.lanes[lane].waiting.front() {
                let op = &self.ops[&id];
                let is_doomed = self.is_doomed(op);
                let is_ahead = |it: &Op| {
                    let is_needed = op.dependent && !it.retained && it.serial < op.serial;
                    it.lane == lane && (is_needed || (it.blocks && it.group != op.group))
                };
                if !is_doomed && (op.held || self.ops.values().any(is_ahead)) {
                    break;
                }
                let op = self.ops.get_mut(&id).unwrap();
                (op.place, op.blocks) = (Place::Due, !is_doomed);
                self.lanes[lane].waiting.pop_front();
                self.this_round.push(id);
            }
        }
    }

    fn append(&mut self, id: OpId, lane: usize, placement: Placement, token: Token) {
        assert!(!self.tokens.contains(&token), "a token was given out twice");
        self.tokens.push(token);
        let line = &mut self.lanes[lane];
        let is_apart = placement.group.is_none_or(|n| line.last_number != Some(n));
        line.groups += usize::from(is_apart || placement.dependent);
        line.last_number = placement.group;
        line.waiting.push_back(id);
        let op = Op {
            lane,
            group: line.groups,
            serial: self.tokens.len(),
            dependent: placement.dependent,
            epoch: line.epoch,
            token,
            place: Place::Waiting,
            held: placement.held,
            started: false,
            blocks: false,
            retained: false,
        };
        self.ops.insert(id, op);
    }

    fn next_turn(&mut self) -> Option<(OpId, Turn)> {
        self.this_round.sort_by_key(|id| direction(self.ops[id].lane) == Direction::Send);
        let id = (!self.this_round.is_empty()).then(|| self.this_round.remove(0))?;
        let is_doomed = self.is_doomed(&self.ops[&id]);
        let op = self.ops.get_mut(&id).unwrap();
        (op.place, op.started) = (Place::Current { woken: false }, !is_doomed);
        Some(match (op.retained, is_doomed) {
            (true, _) => (id, Turn::Recheck),
            (_, true) => (id, Turn::Reject),
            _ => (id, Turn::Poll),
        })
    }

    fn end_turn(&mut self, id: OpId, parks: bool) {
        let Some(op) = self.ops.get_mut(&id) else { return };
        match op.place {
            Place::Current { woken: false } if parks => op.place = Place::Parked,
            Place::Current { .. } => {
                op.place = Place::Due;
                self.next_round.push(id);
            }
            _ => {}
        }
    }

    fn wake(&mut self, token: Token) -> bool {
        let Some(op) = self.ops.values_mut().find(|op| op.token == token) else { return false };
        match op.place {
            Place::Current { woken: false } => op.place = Place::Current { woken: true },
            Place::Parked => {
                op.place = Place::Due;
                self.next_round.push(token.op());
            }
            _ => return false,
        }
        true
    }

    fn remove(&mut self, id: OpId) {
        self.ops.remove(&id);
        self.lanes.iter_mut().for_each(|lane| lane.waiting.retain(|&other| other != id));
        self.this_round.retain(|&other| other != id);
        self.next_round.retain(|&other| other != id);
    }

    fn step(&mut self, input: &mut Unstructured<'_>, lanes: &mut Lanes) -> Result<()> {
        let (call, subject) = (input.int_in_range(0..=16)?, input.arbitrary::<u8>()?);
        let id = OpId::new(u32::from(subject) % SLOTS);
        let lane = LaneId::new(u32::from(subject) / SLOTS % LANES);
        let number = lane.get() as usize;
        let started = self.ops.get_mut(&id).filter(|op| op.started && !op.retained);
        match call {
            0..=3 if lanes.phase(id).is_none() => {
                let mut placement = Placement::default();
                (placement.group, placement.held) =
                    (*input.choose(&[None, Some(0), Some(1)])?, call == 3);
                placement.dependent = input.ratio(1, 3)?;
                lanes.append(id, lane, direction(number), placement);
                self.append(id, number, placement, lanes.token(id));
            }
            0..=4 => assert_eq!(lanes.next_turn(), self.next_turn()),
            5 => {
                lanes.begin_round();
                if self.this_round.is_empty() {
                    self.this_round.append(&mut self.next_round);
                }
            }
            6 => {
                lanes.requeue(id);
                self.end_turn(id, false);
            }
            7 => {
                lanes.park(id);
                self.end_turn(id, true);
            }
            8 => {
                let made = self.tokens.iter().rev().nth(subject.into()).copied();
                let token = made.map_or_else(|| input.arbitrary().map(Token::from_bits), Ok)?;
                assert_eq!(lanes.wake(token), self.wake(token));
            }
            9 => {
                lanes.mark_posted(id);
                started.into_iter().for_each(|op| op.blocks = false);
            }
            10 => {
                let is_news = started.is_some_and(|op| {
                    let last = &mut self.lanes[op.lane].last_failed_epoch;
                    std::mem::replace(last, Some(op.epoch).max(*last)) < Some(op.epoch)
                });
                assert_eq!(lanes.fail(id), is_news);
            }
            11 => {
                lanes.reset(lane);
                self.lanes[number].epoch += 1;
                self.lanes[number].last_number = None;
            }
            12 => {
                lanes.retain(id);
                started.into_iter().for_each(|op| (op.blocks, op.retained) = (false, true));
                self.end_turn(id, true);
            }
            13 => {
                lanes.release(id);
                self.ops.entry(id).and_modify(|op| op.held = false);
            }
            16 => {
                let mut doomed = Vec::new();
                let is_news = lanes.record_failure(id, |op| doomed.push(op));
                assert_eq!((doomed, is_news), self.record_failure(id));
            }
            _ => {
                lanes.remove(id);
                self.remove(id);
            }
        }
        Ok(())
    }

    fn compare(&self, lanes: &Lanes) {
        assert_eq!(lanes.audit(), Ok(()));
        assert!(lanes.ops().eq(self.ops.keys().copied()) && lanes.len() == self.ops.len());
        assert_eq!(lanes.has_turns(), self.this_round.len() + self.next_round.len() > 0);
        for (&id, op) in &self.ops {
            let phase = match op.place {
                _ if op.retained => Phase::Retained,
                Place::Waiting if op.held => Phase::Held,
                Place::Waiting => Phase::Queued,
                Place::Parked => Phase::Parked,
                Place::Due | Place::Current { .. } => Phase::Running,
            };
            assert_eq!((lanes.phase(id), lanes.has_started(id)), (Some(phase), op.started));
            assert_eq!(lanes.group_of(id), op.group as u64);
        }
        for (number, lane) in self.lanes.iter().enumerate() {
            let id = LaneId::new(number as u32);
            let len = self.ops.values().filter(|op| op.lane == number && !op.retained).count();
            assert_eq!(lanes.lane_len(id), len);
            assert_eq!(lanes.has_recorded_failure(id), self.has_recorded_failure(number));
            assert_eq!(lanes.has_failed(id), lane.last_failed_epoch == Some(lane.epoch));
        }
    }
}
