//! The table against a map from rank to state.

use std::collections::BTreeMap;
use std::rc::Rc;

use arbitrary::{Result, Unstructured};
use pinlane_core::Rank;
use pinlane_core::table::{Claim, Lookup, Table, TableError};

/// A number, and a count that shows whether every value is dropped exactly once.
type Value = (u32, Rc<()>);

/// Plays the lookups, publications and failures that `data` spells out.
pub fn run(data: &[u8]) {
    let _ = play(&mut Unstructured::new(data));
}

fn play(input: &mut Unstructured<'_>) -> Result<()> {
    let ranks = *input.choose(&[0, 1, 63, 64, 65, 200, 100_000])?;
    let table = Table::<Value>::new(ranks).expect("a small table fits");
    let alive = Rc::new(());
    let mut claims = BTreeMap::<Rank, Claim<Value>>::new();
    let mut published = BTreeMap::<Rank, u32>::new();

    while !input.is_empty() {
        // Few ranks, so that steps meet, and those at the edges of leaves and of the table.
        let near = *input.choose(&[0, 62, 126, ranks.saturating_sub(2), u32::MAX - 3])?;
        let rank = Rank::new(near + input.int_in_range(0..=3)?);
        match input.int_in_range(0..=3)? {
            0 => drop(claims.remove(&rank)),
            1 => {
                if let Some(claim) = claims.remove(&rank) {
                    let number = input.arbitrary()?;
                    claim.publish((number, Rc::clone(&alive)));
                    published.insert(rank, number);
                }
            }
            _ => match table.lookup(rank) {
                Ok(Lookup::Ready(value)) => assert_eq!(published.get(&rank), Some(&value.0)),
                Ok(Lookup::Pending) => assert!(claims.contains_key(&rank)),
                Ok(Lookup::Claimed(claim)) => {
                    assert!(rank.get() < ranks && !published.contains_key(&rank));
                    assert_eq!(claim.rank(), rank);
                    assert!(claims.insert(rank, claim).is_none(), "two claims on rank {rank}");
                }
                Err(error) => {
                    assert!(rank.get() >= ranks);
                    assert_eq!(error, TableError::OutOfRange { rank, ranks });
                }
            },
        }
        assert_eq!(table.get(rank).map(|value| &value.0), published.get(&rank));
    }

    assert!(table.iter().map(|(rank, value)| (rank, value.0)).eq(published));
    drop(table);
    // Claims outlive their table, and what they publish then is dropped too.
    claims.into_values().for_each(|claim| claim.publish((0, Rc::clone(&alive))));
    assert_eq!(Rc::strong_count(&alive), 1);
    Ok(())
}
