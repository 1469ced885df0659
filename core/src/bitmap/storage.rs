//! Where a map's words live: first those with the slots, then the summary.

#[cfg(feature = "alloc")]
use alloc::{boxed::Box, vec::Vec};

#[cfg(feature = "alloc")]
use super::CapacityError;
use super::{MAX_SLOTS, word};
use crate::sync::AtomicUsize;

/// The words that one summary word describes.
pub(super) const GROUP: usize = usize::BITS as usize;

/// The size of the [`Inline`] storage for `capacity` slots or ids: just over two bits each.
pub const fn words_for(capacity: usize) -> usize {
    slot_words(capacity) + slot_words(capacity).div_ceil(GROUP)
}

#[inline]
pub(super) const fn slot_words(capacity: usize) -> usize {
    capacity.div_ceil(word::SLOTS)
}

const fn initial_word(position: usize, capacity: usize) -> usize {
    if position < slot_words(capacity) {
        word::with_usable(capacity - position * word::SLOTS)
    } else {
        0
    }
}

/// The storage of a bitmap or an id pool: [`Inline`], or `Heap` with the `alloc` feature.
pub trait Storage: sealed::Words {}

mod sealed {
    pub trait Words {
        fn words(&self) -> &[crate::sync::AtomicUsize];
    }
}

/// Storage inside the value itself, which can then be a `static`. Size it with [`words_for`].
#[derive(Debug)]
pub struct Inline<const WORDS: usize>([AtomicUsize; WORDS]);

impl<const WORDS: usize> Inline<WORDS> {
    const_unless_loom! {
        pub(super) const fn new<const CAPACITY: usize>() -> Self {
            const {
                assert!(CAPACITY <= MAX_SLOTS, "the capacity is above `MAX_SLOTS`");
                assert!(WORDS >= words_for(CAPACITY), "size `Inline` with `words_for(capacity)`");
            }
            let mut words = zeroed();
            if CAPACITY > 0 {
                let last = slot_words(CAPACITY) - 1;
                words[last] = AtomicUsize::new(initial_word(last, CAPACITY));
            }
            Self(words)
        }
    }
}

const_unless_loom! {
    pub(super) const fn zeroed<const WORDS: usize>() -> [AtomicUsize; WORDS] {
        #[cfg(pinlane_loom)]
        return core::array::from_fn(|_| AtomicUsize::new(0));
        #[cfg(not(pinlane_loom))]
        [const { AtomicUsize::new(0) }; WORDS]
    }
}

impl<const WORDS: usize> Storage for Inline<WORDS> {}

impl<const WORDS: usize> sealed::Words for Inline<WORDS> {
    #[inline]
    fn words(&self) -> &[AtomicUsize] {
        &self.0
    }
}

/// Storage on the heap, sized at run time.
#[cfg(feature = "alloc")]
#[derive(Debug)]
pub struct Heap(Box<[AtomicUsize]>);

#[cfg(feature = "alloc")]
impl Heap {
    pub(super) fn new(capacity: usize) -> Result<Self, CapacityError> {
        if capacity > MAX_SLOTS {
            return Err(CapacityError::TooLarge { capacity });
        }
        let count = words_for(capacity);
        let mut words = Vec::new();
        words.try_reserve_exact(count).map_err(|_| CapacityError::OutOfMemory { capacity })?;
        words.extend((0..count).map(|position| AtomicUsize::new(initial_word(position, capacity))));
        Ok(Self(words.into_boxed_slice()))
    }
}

#[cfg(feature = "alloc")]
impl Storage for Heap {}

#[cfg(feature = "alloc")]
impl sealed::Words for Heap {
    #[inline]
    fn words(&self) -> &[AtomicUsize] {
        &self.0
    }
}
