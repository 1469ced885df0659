//! The bitmap against an array of flags, and the id pool against a set.

use std::collections::{BTreeMap, BTreeSet};

use arbitrary::{Result, Unstructured};
use pinlane_core::bitmap::{Bitmap, FreeError, Heap, Id, IdPool, Run, SlotIndex, TakeError};

const MAX_STEPS: usize = 400;

/// Runs the operations that `data` describes, and panics where the reference disagrees.
pub fn run(data: &[u8]) {
    // Running out of bytes just ends the sequence.
    let _ = drive_map(&mut Unstructured::new(data));
    let _ = drive_ids(&mut Unstructured::new(data));
}

struct Model<'a> {
    map: &'a Bitmap<Heap>,
    taken: Vec<bool>,
    /// Each run's length and handle, by its start.
    runs: BTreeMap<usize, (usize, Option<Run<'a, Heap>>)>,
}

impl Model<'_> {
    /// Returns whether a run was taken.
    fn take(&mut self, len: usize, with_handle: bool) -> bool {
        let capacity = self.taken.len();
        let outcome = if with_handle {
            self.map.take_run(len).map(|run| (run.index().get(), Some(run)))
        } else {
            self.map.take_index(len).map(|index| (index.get(), None))
        };
        match outcome {
            Ok((start, handle)) => {
                assert!(len.is_power_of_two() && start % len == 0);
                let flags = &mut self.taken[start..start + len];
                assert!(!flags.contains(&true), "{len} slots at {start} overlap another run");
                flags.fill(true);
                self.runs.insert(start, (len, handle));
                return true;
            }
            Err(error) if !len.is_power_of_two() => {
                assert_eq!(error, TakeError::NotPowerOfTwo { len });
            }
            Err(error) if len > capacity => assert_eq!(error, TakeError::TooLong { len, capacity }),
            Err(error) => {
                assert_eq!(error, TakeError::Full);
                assert!(self.taken.chunks_exact(len).all(|run| run.contains(&true)));
            }
        }
        false
    }

    fn free(&mut self, index: usize, given: usize) {
        let expected = match (self.taken.get(index), self.runs.get(&index)) {
            (None, _) => Err(FreeError::OutOfRange { index, capacity: self.taken.len() }),
            (Some(false), _) => Err(FreeError::AlreadyFree { index }),
            (_, None) => Err(FreeError::InsideRun { index }),
            (_, Some((_, Some(_)))) => Err(FreeError::HeldByHandle { index }),
            (_, Some(&(actual, _))) if actual != given => {
                Err(FreeError::WrongLength { index, given, actual })
            }
            _ => Ok(()),
        };
        assert_eq!(self.map.free(SlotIndex::new(index), given), expected);
        if expected.is_ok() {
            self.forget(index);
        }
    }

    /// Drops the run's handle too, if it has one.
    fn forget(&mut self, start: usize) {
        let (len, _handle) = self.runs.remove(&start).unwrap();
        self.taken[start..start + len].fill(false);
    }
}

fn length(input: &mut Unstructured) -> Result<usize> {
    Ok(match input.int_in_range(0..=15)? {
        order @ 0..=9 => 1 << order,
        10 => input.int_in_range(0..=70)?,
        _ => 1,
    })
}

fn drive_map(input: &mut Unstructured) -> Result<()> {
    // The largest maps have more than one summary word.
    let most = *input.choose(&[40, 300, 4500])?;
    let capacity = input.int_in_range(0..=most)?;
    let map = Bitmap::new(capacity).unwrap();
    let mut model = Model { map: &map, taken: vec![false; capacity], runs: BTreeMap::new() };
    for _ in 0..MAX_STEPS.min(input.len()) {
        let index = input.int_in_range(0..=capacity + 1)?;
        let run = model.runs.range(index..).next().map(|(&start, &(len, _))| (start, len));
        match (input.int_in_range(0..=15)?, run) {
            (0, _) => {
                let (len, with_handle) = (length(input)?, input.arbitrary()?);
                while model.take(len, with_handle) {}
            }
            (1, _) => model.free(index, length(input)?),
            (2, Some((start, _))) => model.free(start, length(input)?),
            (3, Some((start, _))) => {
                if let Some(handle) = model.runs.get_mut(&start).unwrap().1.take() {
                    assert_eq!(handle.into_index().get(), start);
                }
            }
            (4..=9, Some((start, _))) if model.runs[&start].1.is_some() => model.forget(start),
            (4..=9, Some((start, len))) => model.free(start, len),
            _ => _ = model.take(length(input)?, input.arbitrary()?),
        }
    }
    while model.take(1, true) {}
    Ok(())
}

fn drive_ids(input: &mut Unstructured) -> Result<()> {
    let capacity = input.int_in_range(0..=140)?;
    let pool = IdPool::new(capacity as usize).unwrap();
    let mut free: BTreeSet<u32> = (0..capacity).collect();
    for _ in 0..MAX_STEPS.min(input.len()) {
        if input.arbitrary()? {
            match pool.take_id() {
                Some(id) => assert!(free.remove(&id.get()), "id {id} was not free"),
                None => assert!(free.is_empty()),
            }
        } else {
            let id = input.int_in_range(0..=capacity)?;
            assert_eq!(pool.free(Id::new(id)).is_ok(), id < capacity && free.insert(id));
        }
        assert_eq!(pool.available(), free.len());
    }
    Ok(())
}
