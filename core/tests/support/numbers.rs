//! A pool whose items know their index and can be counted.

use std::sync::Arc;

use pinlane_core::pool::{Config, Entry, Index, Pool, Source};

#[derive(Default)]
pub(crate) struct Numbers {
    live: Arc<()>,
    /// Making the item with this index panics.
    pub(crate) cursed: std::sync::Mutex<Option<u32>>,
}

pub(crate) struct Number {
    pub(crate) value: u32,
    _live: Arc<()>,
}

/// Counts the items of one pool, also after it has gone.
pub(crate) struct Live(std::sync::Weak<()>);

impl Live {
    pub(crate) fn items(&self) -> usize {
        self.0.strong_count().saturating_sub(1)
    }
}

impl Numbers {
    pub(crate) fn live(&self) -> Live {
        Live(Arc::downgrade(&self.live))
    }
}

impl Source for Numbers {
    type Item = Number;
    type Chunk = ();
    type Error = ();

    fn chunk(&self, _: usize) -> Result<(), ()> {
        Ok(())
    }

    fn item(&self, _: &mut (), _: usize, index: Index) -> Result<Number, ()> {
        let cursed = *self.cursed.lock().unwrap();
        assert_ne!(cursed, Some(index.get()), "this item is cursed");
        Ok(Number { value: index.get(), _live: self.live.clone() })
    }
}

pub(crate) fn pool(step: usize, cap: usize, magazine_size: usize) -> Pool<Numbers> {
    let mut config = Config::new(step, Some(cap));
    config.magazine_size = magazine_size;
    Pool::new(Numbers::default(), config).unwrap()
}

pub(crate) fn assert_all_free(pool: &Pool<Numbers>, entries: u32) {
    let all = std::iter::from_fn(|| pool.try_take()).take(entries as usize + 1);
    let mut all: Vec<_> = all.collect();
    all.sort_unstable_by_key(Entry::index);
    assert!(all.iter().map(|entry| entry.value).eq(0..entries), "{all:?}");
}
