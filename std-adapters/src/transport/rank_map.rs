//! A map from ranks that costs one mask and one load to look into.

use crate::Rank;

/// A rank's place is its low bits. Whoever deals out ranks picks those whose places are
/// [vacant](Self::is_vacant), so the map stays small however high the numbers get.
#[derive(Clone, Debug)]
pub(super) struct RankMap<T> {
    /// The length is a power of two. Ranks that differ in their places still do once it doubles.
    places: Vec<Option<Box<(Rank, T)>>>,
    len: usize,
}

impl<T> RankMap<T> {
    /// A map in which the ranks below `ranks` each have a place.
    pub(super) fn new(ranks: usize) -> Self {
        Self { places: (0..ranks.next_power_of_two()).map(|_| None).collect(), len: 0 }
    }

    #[inline]
    fn place(&self, rank: Rank) -> usize {
        rank.index() & (self.places.len() - 1)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn get(&self, rank: Rank) -> Option<&T> {
        let (found, value) = self.places[self.place(rank)].as_deref()?;
        (*found == rank).then_some(value)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, rank: Rank) -> Option<&mut T> {
        let place = self.place(rank);
        let (found, value) = self.places[place].as_deref_mut()?;
        (*found == rank).then_some(value)
    }

    /// As [`get`](Self::get), for a rank that is known to be in the map.
    #[inline]
    pub(super) fn occupant(&self, rank: Rank) -> Option<&T> {
        let (found, value) = self.places[self.place(rank)].as_deref()?;
        debug_assert_eq!(*found, rank);
        Some(value)
    }

    #[inline]
    pub(super) fn occupant_mut(&mut self, rank: Rank) -> Option<&mut T> {
        let place = self.place(rank);
        let (found, value) = self.places[place].as_deref_mut()?;
        debug_assert_eq!(*found, rank);
        Some(value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Rank, &T)> {
        self.places.iter().flatten().map(|entry| (entry.0, &entry.1))
    }

    /// Whether `rank` can be inserted without growing the map.
    pub(super) fn is_vacant(&self, rank: Rank) -> bool {
        self.places[self.place(rank)].is_none()
    }

    /// Leaves at least half of the places vacant.
    pub(super) fn make_room(&mut self) {
        if 2 * self.len >= self.places.len() {
            self.double();
        }
    }

    pub(super) fn insert(&mut self, rank: Rank, value: T) {
        self.remove(rank);
        while !self.is_vacant(rank) {
            self.double();
        }
        let place = self.place(rank);
        self.places[place] = Some(Box::new((rank, value)));
        self.len += 1;
    }

    pub(super) fn remove(&mut self, rank: Rank) -> Option<T> {
        let place = self.place(rank);
        let entry = self.places[place].take_if(|entry| entry.0 == rank)?;
        self.len -= 1;
        Some(entry.1)
    }

    fn double(&mut self) {
        let doubled = Self::new(2 * self.places.len()).places;
        for entry in std::mem::replace(&mut self.places, doubled).into_iter().flatten() {
            let place = self.place(entry.0);
            self.places[place] = Some(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_never_finds_the_value_of_another_with_the_same_place() {
        let mut map = RankMap::new(4);
        map.insert(Rank::new(1), 'a');
        assert_eq!((map.get(Rank::new(5)).copied(), map.remove(Rank::new(5))), (None, None));
        map.insert(Rank::new(17), 'b');
        assert_eq!([1, 17].map(|rank| map.get(Rank::new(rank))), [Some(&'a'), Some(&'b')]);
        assert_eq!((map.remove(Rank::new(1)), map.len()), (Some('a'), 1));
    }
}
