use core::iter::FusedIterator;
use core::{fmt, mem, ptr};

use super::stack::{Nodes, Run};
use super::{Freelist, Slot};

/// The owner of several values of a [`Freelist`], linked through their nodes.
///
/// Iterating takes slots off the top, and is wait-free. Dropping it pushes the rest back with one
/// CAS, which is lock-free. Neither allocates.
///
/// ```
/// use pinlane_core::freelist::{Freelist, Node};
///
/// let list = Freelist::new([1, 2, 3].map(Node::new));
/// let mut done = list.chain();
/// for mut slot in list.pop_chain(2) {
///     *slot *= 10;
///     done.push(slot).unwrap();
/// }
/// drop(done);
/// assert_eq!(list.pop_all().map(|slot| *slot).collect::<Vec<_>>(), [20, 10, 3]);
/// ```
#[doc(alias = "push_chain")]
pub struct Chain<'list, T, const N: usize> {
    list: &'list Freelist<T, N>,
    run: Run,
}

impl<'list, T, const N: usize> Chain<'list, T, N> {
    pub(super) fn new(list: &'list Freelist<T, N>, run: Run) -> Self {
        Self { list, run }
    }

    /// Puts `slot` on top. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// Hands back a slot of another list.
    #[inline]
    pub fn push(&mut self, slot: Slot<'list, T, N>) -> Result<(), Slot<'list, T, N>> {
        if !ptr::eq(slot.list, self.list) {
            return Err(slot);
        }
        let index = mem::ManuallyDrop::new(slot).index;
        if self.run.len == 0 {
            self.run.last = index;
        } else {
            self.list.nodes[index as usize].link.chain_to(Freelist::<T, N>::encode(self.run.first));
        }
        self.run.first = index;
        self.run.len += 1;
        Ok(())
    }

    /// Whether it holds no slot. Wait-free.
    pub fn is_empty(&self) -> bool {
        self.run.len == 0
    }
}

impl<'list, T, const N: usize> Iterator for Chain<'list, T, N> {
    type Item = Slot<'list, T, N>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.run.len = self.run.len.checked_sub(1)?;
        let index = self.run.first;
        let stored = self.list.nodes[index as usize].link.peek();
        self.run.first = Freelist::<T, N>::decode(index, stored);
        Some(Slot::new(self.list, index))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.run.len, Some(self.run.len))
    }
}

impl<T, const N: usize> ExactSizeIterator for Chain<'_, T, N> {}

impl<T, const N: usize> FusedIterator for Chain<'_, T, N> {}

impl<T, const N: usize> Drop for Chain<'_, T, N> {
    fn drop(&mut self) {
        if self.run.len > 0 {
            self.list.push(self.run.first, self.run.last);
        }
    }
}

impl<T, const N: usize> fmt::Debug for Chain<'_, T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain").field("len", &self.run.len).finish_non_exhaustive()
    }
}
