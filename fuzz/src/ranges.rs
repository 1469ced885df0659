//! The registration cache's index against a list of entries.

use std::ops::Range;
use std::rc::Rc;

use arbitrary::{Result, Unstructured};
use pinlane_core::ranges::{Claim, Eviction, Hold, Rights, Stamp, Writer};

/// Its place in the model, and a count that shows whether the value has been dropped.
type Value = (usize, Rc<()>);

/// An entry of the model. None is ever removed.
struct Entry {
    range: Range<usize>,
    rights: Rights,
    claim: Option<Claim<Value>>,
    holds: Vec<Hold<Value>>,
    is_kept: bool,
    is_invalid: bool,
    last_used: Stamp,
    value: Rc<()>,
}

impl Entry {
    fn is_held(&self) -> bool {
        self.claim.is_some() || !self.holds.is_empty()
    }

    fn exists(&self) -> bool {
        self.is_held() || self.is_kept && !self.is_invalid
    }

    fn is_idle(&self) -> bool {
        self.exists() && !self.is_held()
    }

    fn covers(&self, range: &Range<usize>, rights: Rights) -> bool {
        let is_inside = self.range.start <= range.start && range.end <= self.range.end;
        self.exists() && !self.is_invalid && is_inside && rights.0 & !self.rights.0 == 0
    }
}

/// Plays the insertions, lookups, releases, invalidations and evictions that `data` spells out.
pub fn run(data: &[u8]) {
    let (mut writer, mut model) = (Writer::new(), Vec::new());
    let _ = play(&mut Unstructured::new(data), &mut writer, &mut model);
    writer.index().invalidate(0..usize::MAX);
    writer.index().reap();
    // Holds and claims outlive their index.
    drop(writer);
    for Entry { claim, holds, value, .. } in model {
        drop((claim, holds));
        assert_eq!(Rc::strong_count(&value), 1);
    }
}

/// Ranges of every size, near a few addresses so that they meet, or else part of an entry.
fn range(input: &mut Unstructured<'_>, model: &[Entry]) -> Result<Range<usize>> {
    if !model.is_empty() && input.arbitrary()? {
        let whole = &input.choose(model)?.range;
        let start = whole.start + *input.choose(&[0, whole.len() / 2, whole.len() - 1])?;
        let end = *input.choose(&[start + 1, whole.end, whole.end.saturating_add(1)])?;
        return Ok(start..end);
    }
    let scale = *input.choose(&[0, 0, 4, 12, usize::BITS - 7])?;
    let near = *input.choose(&[0, 4090, usize::MAX - 70])?;
    let start = usize::saturating_add(near, input.int_in_range(0..=63)? << scale);
    let start = start.min(usize::MAX - 1);
    Ok(start..start.saturating_add(input.int_in_range(1..=127)? << scale))
}

fn play(
    input: &mut Unstructured<'_>,
    writer: &mut Writer<Value>,
    model: &mut Vec<Entry>,
) -> Result<()> {
    let (index, mut now, mut hits) = (writer.index().clone(), Stamp(0), 0);
    while !input.is_empty() {
        now.0 += 1;
        match input.int_in_range(0..=11)? {
            0..=2 => {
                let (range, rights) = (range(input, model)?, Rights(input.int_in_range(0..=3)?));
                let claim = Some(writer.insert(range.clone(), rights, now));
                let (holds, value) = (Vec::new(), Rc::new(()));
                let (is_kept, is_invalid, last_used) = (false, false, now);
                model.push(Entry {
                    range,
                    rights,
                    claim,
                    holds,
                    is_kept,
                    is_invalid,
                    last_used,
                    value,
                });
            }
            3..=7 => {
                let held: Vec<_> = (0..model.len()).filter(|&at| model[at].is_held()).collect();
                let Ok(&number) = input.choose(&held) else { continue };
                let entry = &mut model[number];
                if let Some(hold) = entry.holds.pop() {
                    hold.touch(now);
                    entry.last_used = now;
                    if input.ratio(1, 8)? {
                        entry.holds.extend([hold.clone(), hold]);
                    }
                } else if let Some(claim) = entry.claim.take().filter(|_| now.0 % 8 != 0) {
                    entry.is_kept = now.0 % 4 != 1;
                    entry.holds.push(claim.publish((number, entry.value.clone()), entry.is_kept));
                }
            }
            8 | 9 => {
                let (range, rights) = (range(input, model)?, Rights(input.int_in_range(0..=3)?));
                let mut covering = model.iter().filter(|entry| entry.covers(&range, rights));
                assert_eq!(
                    index.peek(range.clone(), rights).is_some(),
                    covering.clone().count() > 0
                );
                let hold = index.get(range.clone(), rights);
                assert_eq!(hold.is_some(), covering.any(|entry| entry.claim.is_none()));
                if let Some(hold) = hold {
                    let entry = &mut model[hold.0];
                    assert!(entry.covers(&range, rights));
                    entry.holds.push(hold);
                    hits += 1;
                }
            }
            10 => {
                let range = range(input, model)?;
                let (mut count, mut any_idle) = (0, false);
                for entry in model.iter_mut().filter(|entry| entry.exists() && !entry.is_invalid) {
                    if entry.range.start < range.end && range.start < entry.range.end {
                        (count, any_idle) = (count + 1, any_idle || entry.is_idle());
                        entry.is_invalid = true;
                    }
                }
                assert_eq!(index.invalidate(range.clone()), count);
                assert_eq!(index.is_retiring(range), any_idle);
            }
            _ => {
                let idle = model.iter_mut().filter(|entry| entry.is_idle());
                let oldest = idle.min_by_key(|entry| entry.last_used);
                let expected = oldest.map_or(Eviction::AllInUse, |entry| {
                    entry.is_invalid = true;
                    Eviction::Evicted
                });
                assert_eq!(writer.evict(now), expected);
            }
        }
        index.reap();
        writer.collect(drop);
        for entry in model.iter() {
            let has_value = entry.exists() && entry.claim.is_none();
            assert_eq!(Rc::strong_count(&entry.value), 1 + usize::from(has_value));
        }
        let count = |test: fn(&Entry) -> bool| model.iter().filter(|entry| test(entry)).count();
        assert_eq!(
            (writer.entries(), writer.idle()),
            (count(Entry::exists), count(Entry::is_idle))
        );
        assert_eq!(writer.hits(), hits);
    }
    Ok(())
}
