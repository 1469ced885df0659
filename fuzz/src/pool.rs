//! The registered pool against a list of its chunks and a set of the entries that are out, while
//! registration and initialisation fail on request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use arbitrary::{Result, Unstructured};
use pinlane::buffer::{
    Buffer, Cache, Entry, EntryIndex, Local, Pool, PoolBuilder, TakeError, flush_implicit_caches,
};
use pinlane::domain::{Access, Domain, DomainError, DomainInfo, Registration};
use pinlane::memory::Span;

const MAX_STEPS: usize = 300;

/// Each entry's state is the byte that it is filled with.
type Stamped = Entry<Local, u8>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Registration,
    Init,
}

#[derive(Default)]
struct Ledger {
    /// Strikes the next growth.
    fault: Option<Fault>,
    registered: BTreeSet<usize>,
    /// Each entry's chunk, by its address.
    initialised: BTreeMap<EntryIndex, usize>,
    leaked: usize,
}

struct Nic(DomainInfo, Mutex<Ledger>);

impl Nic {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.1.lock().unwrap()
    }

    fn strikes(&self, fault: Fault) -> bool {
        self.ledger().fault.take_if(|next| *next == fault).is_some()
    }
}

// SAFETY: it never touches the memory.
unsafe impl Domain for Nic {
    fn info(&self) -> &DomainInfo {
        &self.0
    }

    unsafe fn register(&self, span: Span, _: Access) -> Result<Registration, DomainError> {
        if self.strikes(Fault::Registration) {
            return Err(DomainError::Unsupported { domain: "nic".into(), request: "it".into() });
        }
        assert!(self.ledger().registered.insert(span.address().addr()));
        Ok(Registration::new(span.address().cast()).with_descriptor(span.address().cast()))
    }

    unsafe fn deregister(&self, span: Span, _: &Registration) -> Result<(), DomainError> {
        assert!(self.ledger().registered.remove(&span.address().addr()));
        Ok(())
    }
}

struct Model {
    nic: Arc<Nic>,
    alignment: usize,
    step: usize,
    cap: usize,
    /// `None` for the default.
    magazine_size: Option<usize>,
    capacity: usize,
    chunks: usize,
    held: Vec<Stamped>,
    detached: BTreeSet<EntryIndex>,
}

/// Plays the takes, returns, trims, failures and teardown that `data` spells out.
pub fn run(data: &[u8]) {
    let _ = play(&mut Unstructured::new(data));
}

fn play(input: &mut Unstructured<'_>) -> Result<()> {
    let (mut model, pool, implicit) = Model::new(input)?;
    let mut caches = [pool.cache(), pool.cache()];
    for _ in 0..MAX_STEPS {
        if input.is_empty() {
            break;
        }
        model.step(input, &pool, &mut caches)?;
        // The model cannot see into an implicit cache, so it is emptied before each prediction.
        if implicit {
            flush_implicit_caches();
        }
        let (stats, parked) = (pool.stats(), caches.each_ref().map(Cache::parked));
        assert_eq!((stats.capacity, stats.chunks), (model.capacity, model.chunks));
        assert_eq!(stats.available + parked.iter().sum::<usize>() + model.out(), model.capacity);
        let magazine_size = model.magazine_size.unwrap_or(model.cap / 16);
        assert!(parked.iter().all(|&parked| parked <= 2 * magazine_size));
        let ledger = model.nic.ledger();
        assert_eq!(
            (ledger.initialised.len(), ledger.registered.len()),
            (stats.capacity, stats.chunks)
        );
    }

    model.held.extend(model.detached.iter().map(|&index| pool.reclaim(index).unwrap()));
    drop((pool, caches));
    assert_eq!(model.nic.ledger().leaked, model.held.len());
    while let Some(entry) = model.held.pop() {
        model.check(&entry);
    }
    let ledger = model.nic.ledger();
    assert!(ledger.registered.is_empty() && ledger.initialised.is_empty());
    Ok(())
}

impl Model {
    fn new(input: &mut Unstructured<'_>) -> Result<(Self, Pool<Local, u8>, bool)> {
        let nic = Arc::new(Nic(DomainInfo::new("nic"), Mutex::default()));
        let (alignment, step) = (1 << input.int_in_range(0..=7)?, input.int_in_range(1..=9)?);
        let (cap, magazine_size) = (input.int_in_range(1..=60)?, input.int_in_range(0..=6)?);
        let magazine_size = Some(magazine_size).filter(|&size| size < 6);
        let (initial, implicit) = (input.int_in_range(0..=cap)?, input.arbitrary()?);
        let [on_leak, init, fini] = [(); 3].map(|()| nic.clone());
        let builder = Pool::builder(input.int_in_range(1..=130)?);
        let pool = magazine_size
            .into_iter()
            .fold(builder, PoolBuilder::magazine_size)
            .alignment(alignment)
            .initial(initial)
            .growth_step(step)
            .max_entries(cap)
            .implicit_cache(implicit)
            .domain(nic.clone())
            .on_leak(move |leak| on_leak.ledger().leaked = leak.missing)
            .state_with_fini(
                move |entry| {
                    // On the chunk's last entry, so that there is most to undo.
                    let chunk = entry.region().address().addr();
                    let made = init.ledger().initialised.clone();
                    let before = made.values().filter(|&&other| other == chunk).count();
                    let last = before + 1 == step || made.len() + 1 == cap;
                    let lowest = (0..).map(EntryIndex::new).find(|each| !made.contains_key(each));
                    assert_eq!(Some(entry.index()), lowest);
                    if last && init.strikes(Fault::Init) {
                        return Err("refused");
                    }
                    init.ledger().initialised.insert(entry.index(), chunk);
                    Ok(0)
                },
                move |entry, _| assert!(fini.ledger().initialised.remove(&entry.index()).is_some()),
            );
        let (capacity, chunks) = (initial, initial.min(1));
        let (held, detached) = Default::default();
        let model =
            Self { nic, alignment, step, cap, magazine_size, capacity, chunks, held, detached };
        Ok((model, pool.build().expect("the settings are valid"), implicit))
    }

    fn out(&self) -> usize {
        self.held.len() + self.detached.len()
    }

    fn check(&self, entry: &Stamped) {
        assert!(entry.iter().all(|byte| byte == entry.state()), "{entry:?} was overwritten");
        assert_eq!(entry.address().addr() % self.alignment, 0);
        let chunk = entry.descriptor(&*self.nic).expect("it is registered").addr();
        assert_eq!(chunk + entry.offset(), entry.address().addr());
        assert!(self.nic.ledger().registered.contains(&chunk));
    }

    fn hold(&mut self, mut entry: Stamped) {
        self.check(&entry);
        let index = entry.index();
        assert!(self.nic.ledger().initialised.contains_key(&index));
        assert!(!self.detached.contains(&index));
        assert!(self.held.iter().all(|held| held.index() != index), "{index} has two owners");
        let stamp = entry.state().wrapping_mul(7).wrapping_add(index.get() as u8 + 1);
        entry.fill(stamp);
        *entry.state_mut() = stamp;
        self.held.push(entry);
    }

    /// Every chunk with no entry out must go, unless a cache has one of its entries.
    fn trim(&mut self, pool: &Pool<Local, u8>, parked: usize) {
        let before = self.nic.ledger().initialised.clone();
        let out = self.held.iter().map(Entry::index).chain(self.detached.iter().copied());
        let in_use: BTreeSet<_> = out.map(|index| before[&index]).collect();
        let bytes = pool.stats().reserved_bytes;
        assert_eq!(pool.trim(), bytes - pool.stats().reserved_bytes);

        let ledger = self.nic.ledger();
        assert!(ledger.registered.is_superset(&in_use));
        assert!(ledger.registered.len() <= in_use.len() + parked);
        let stayed = before.iter().filter(|(_, chunk)| ledger.registered.contains(chunk));
        assert!(stayed.eq(&ledger.initialised));
        (self.capacity, self.chunks) = (ledger.initialised.len(), ledger.registered.len());
    }

    /// Grows as a take of `count` must when it sees `reach` entries. An error of `None` is the cap.
    fn predict(&mut self, count: usize, mut reach: usize) -> Result<usize, Option<Fault>> {
        while reach < count {
            if count > self.cap || self.capacity == self.cap {
                return Err(None);
            }
            if let Some(fault) = self.nic.ledger().fault {
                return Err(Some(fault));
            }
            let added = self.step.min(self.cap - self.capacity);
            (self.capacity, self.chunks, reach) =
                (self.capacity + added, self.chunks + 1, reach + added);
        }
        Ok(count)
    }

    fn step(
        &mut self,
        input: &mut Unstructured<'_>,
        pool: &Pool<Local, u8>,
        caches: &mut [Cache<Local, u8>; 2],
    ) -> Result<()> {
        let parked: usize = caches.iter().map(Cache::parked).sum();
        let cache = caches.get_mut(input.int_in_range(0..=2)?);
        let elsewhere = parked - cache.as_ref().map_or(0, |cache| cache.parked());
        let reach = self.capacity - self.out() - elsewhere;
        let bulk: bool = input.arbitrary()?;
        let count = if bulk { input.int_in_range(0..=14)? } else { 1 };
        let mut taken = Vec::new();

        match input.int_in_range(0..=10)? {
            0..=2 => {
                let expected = self.predict(count, reach);
                let result = match (cache, bulk) {
                    (Some(cache), true) => cache.take_many(count, &mut taken),
                    (Some(cache), false) => cache.take().map(|entry| taken.push(entry)),
                    (None, true) => pool.take_many(count, &mut taken),
                    (None, false) => pool.take().map(|entry| taken.push(entry)),
                };
                let result = result.map(|()| taken.len()).map_err(|error| match error {
                    TakeError::AtCap { parked, .. } => {
                        assert!(parked >= elsewhere);
                        None
                    }
                    TakeError::Registration { .. } => Some(Fault::Registration),
                    TakeError::Init { .. } => Some(Fault::Init),
                    other => panic!("{other}"),
                });
                assert_eq!((result, taken.len()), (expected, expected.unwrap_or(0)));
            }
            3 => {
                match (cache, bulk) {
                    (Some(cache), true) => _ = cache.try_take_many(count, &mut taken),
                    (Some(cache), false) => taken.extend(cache.try_take()),
                    (None, true) => _ = pool.try_take_many(count, &mut taken),
                    (None, false) => taken.extend(pool.try_take()),
                }
                assert_eq!(taken.len(), count.min(reach));
            }
            4..=6 => {
                let start = input.int_in_range(0..=self.held.len())?;
                let end = self.held.len().min(start + count);
                let entries = self.held.drain(start..end);
                match (cache, bulk) {
                    (Some(cache), true) => cache.put_many(entries),
                    (Some(cache), false) => entries.for_each(|entry| cache.put(entry)),
                    (None, true) => pool.put_many(entries),
                    (None, false) => drop(entries),
                }
            }
            7 => match cache {
                Some(cache) if bulk => *cache = pool.cache(),
                Some(cache) => cache.flush(),
                None => self.detached.extend(self.held.pop().map(Entry::detach)),
            },
            8 => {
                let index = EntryIndex::new(input.int_in_range(0..=self.cap as u32)?);
                let index = self.detached.first().copied().filter(|_| bulk).unwrap_or(index);
                taken.extend(pool.reclaim(index));
                assert_eq!(taken.len() == 1, self.detached.remove(&index));
            }
            10 => self.trim(pool, parked),
            _ => {
                self.nic.ledger().fault = Some(*input.choose(&[Fault::Registration, Fault::Init])?)
            }
        }
        taken.into_iter().for_each(|entry| self.hold(entry));
        Ok(())
    }
}
