//! A pool's settings, and their checks.

use std::error::Error;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use pinlane_core::pool::{Config, MAX_ENTRIES};

use super::addresses::AddressIndex;
use super::chunk::{EntryView, Supplied};
use super::geometry::Geometry;
use super::implicit::Implicit;
use super::poison::{self, GRANULE, RED_ZONE};
use super::source::{ChunkSource, CorePool, FiniHook, InitHook, LeakHook, Supply};
use super::thread_table::MAX_POOLS;
use super::{LeakReport, Pool};
use crate::buffer::build_error::BuildCause;
use crate::buffer::{BuildError, Device, Exposed, Exposure, Local, Region};
use crate::domain::{Access, Domain};
use crate::fork::Origin;
use crate::memory::{HostMemory, Memory, MemorySource};

const DEFAULT_CHUNK_BYTES: usize = 2 << 20;
const MAX_DEFAULT_STEP: usize = 1024;
const MAGAZINE_BYTES: usize = 256 << 10;

/// The settings of a [`Pool`], starting from [`Pool::builder`].
///
/// ```
/// use pinlane::buffer::Pool;
///
/// let pool = Pool::builder(4096)
///     .name("rx-eager")
///     .initial(16)
///     .growth_step(16)
///     .max_entries(64)
///     .state(|entry| Ok::<_, String>(format!("request {}", entry.index())))
///     .build()?;
/// assert_eq!(pool.take()?.state(), "request 0");
///
/// let error = Pool::builder(4096).initial(65).max_entries(64).build().unwrap_err();
/// assert_eq!(error.field(), Some("initial"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct PoolBuilder<E: Exposure = Local, S = ()> {
    settings: Settings,
    init: InitHook<S>,
    fini: FiniHook<S>,
    exposure: PhantomData<E>,
}

/// All that does not depend on the builder's type.
struct Settings {
    name: Arc<str>,
    entry_size: usize,
    alignment: usize,
    initial: usize,
    growth_step: Option<usize>,
    max_entries: Option<usize>,
    magazine_size: Option<usize>,
    implicit_cache: bool,
    page_size: usize,
    indexes_addresses: bool,
    source: Box<dyn MemorySource>,
    memory: Option<Memory>,
    domains: Vec<Arc<dyn Domain>>,
    access: Access,
    on_leak: Option<LeakHook>,
}

impl<E: Exposure> PoolBuilder<E> {
    /// As [`Pool::builder`], for code that is generic over the exposure.
    pub fn new(entry_size: usize) -> Self {
        let settings = Settings {
            name: "unnamed".into(),
            entry_size,
            alignment: 64,
            initial: 0,
            growth_step: None,
            max_entries: None,
            magazine_size: None,
            implicit_cache: false,
            page_size: 1,
            indexes_addresses: false,
            source: Box::new(HostMemory),
            memory: None,
            domains: Vec::new(),
            access: Access::all(),
            on_leak: None,
        };
        let (init, fini): (InitHook<()>, FiniHook<()>) =
            (Box::new(|_| Ok(())), Box::new(|_, ()| ()));
        Self { settings, init, fini, exposure: PhantomData }
    }

    /// Gives each entry a state, which `init` makes once, when the entry is added, and which is
    /// dropped with its chunk. It lives on the host, apart from the registered bytes.
    ///
    /// If `init` fails or panics, that growth is undone, and the take that wanted it says why.
    pub fn state<S, F: Into<Box<dyn Error + Send + Sync>>>(
        self,
        init: impl Fn(EntryView<'_>) -> Result<S, F> + Send + Sync + 'static,
    ) -> PoolBuilder<E, S> {
        self.state_with_fini(init, |_, state| drop(state))
    }

    /// As [`state`](Self::state), and `fini` gets each state that `init` made, once, while the
    /// entry is still registered. A panic in it is logged, and teardown goes on.
    pub fn state_with_fini<S, F: Into<Box<dyn Error + Send + Sync>>>(
        self,
        init: impl Fn(EntryView<'_>) -> Result<S, F> + Send + Sync + 'static,
        fini: impl Fn(EntryView<'_>, S) + Send + Sync + 'static,
    ) -> PoolBuilder<E, S> {
        PoolBuilder {
            settings: self.settings,
            init: Box::new(move |entry| init(entry).map_err(Into::into)),
            fini: Box::new(fini),
            exposure: PhantomData,
        }
    }
}

impl<E: Exposure, S: Send + 'static> PoolBuilder<E, S> {
    fn with_exposure<To: Exposure>(self) -> PoolBuilder<To, S> {
        let Self { settings, init, fini, .. } = self;
        PoolBuilder { settings, init, fini, exposure: PhantomData }
    }

    /// Lets peers read and write the entries, which then give keys and copies instead of slices.
    pub fn exposed(self) -> PoolBuilder<Exposed, S> {
        self.with_exposure()
    }

    /// Allows memory that the host cannot dereference. Entries then give an address and copies.
    pub fn device(self) -> PoolBuilder<Device, S> {
        self.with_exposure()
    }

    /// The name in errors, logs and the leak report.
    pub fn name(mut self, name: impl Into<Arc<str>>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// Each entry's alignment, a power of two. By default 64, so that no two share a cache line.
    pub fn alignment(mut self, alignment: usize) -> Self {
        self.settings.alignment = alignment;
        self
    }

    /// The entries that [`build`](Self::build) makes, as one chunk. By default none.
    pub fn initial(mut self, entries: usize) -> Self {
        self.settings.initial = entries;
        self
    }

    /// The entries that a take adds to an empty pool, as one chunk. By default as many as fit in
    /// 2 MiB, from 1 to 1,024.
    pub fn growth_step(mut self, entries: usize) -> Self {
        self.settings.growth_step = Some(entries);
        self
    }

    /// Gives each chunk as many more entries as fit in its last page of `page_size` bytes, a power of
    /// two. That raises `initial`, `growth_step` and the count of a [`Pool::grow`], but not the cap.
    pub fn fill_pages(mut self, page_size: usize) -> Self {
        self.settings.page_size = page_size;
        self
    }

    /// Keeps what [`Pool::raw_at_address`] needs: four bytes for each entry.
    #[doc(hidden)]
    pub fn index_addresses(mut self) -> Self {
        self.settings.indexes_addresses = true;
        self
    }

    /// The exact cap; the last chunk is cut to fit. Without one, the limit is 2<sup>28</sup> − 2.
    pub fn max_entries(mut self, entries: usize) -> Self {
        self.settings.max_entries = Some(entries);
        self
    }

    /// The entries that move between a cache and the pool at once, up to 256. A cache holds at most
    /// twice as many; with 0 it holds none. By default as many as fit in 256 KiB, at least one, but
    /// never more than a sixteenth of the cap.
    ///
    /// With the default, all caches together park at most half of the cap. Setting a size lifts that.
    pub fn magazine_size(mut self, entries: usize) -> Self {
        self.settings.magazine_size = Some(entries);
        self
    }

    /// Gives each thread a cache behind [`Pool::take`] and `drop`, so that those are fast too.
    ///
    /// The price: entries are parked wherever they were dropped, and after the last handle has
    /// gone the pool lives until each other thread that used it exits or calls
    /// [`flush_implicit_caches`](super::flush_implicit_caches). Up to 2<sup>18</sup> pools at once
    /// can have it.
    pub fn implicit_cache(mut self, on: bool) -> Self {
        self.settings.implicit_cache = on;
        self
    }

    /// Where chunks come from: [`HostMemory`] by default, [`HugePages`](crate::memory::HugePages),
    /// or an accelerator.
    pub fn memory_source(mut self, source: impl MemorySource) -> Self {
        self.settings.source = Box::new(source);
        self
    }

    /// Makes the caller's memory the only chunk, instead of using a source. The pool starts with as
    /// many entries as fit, up to any cap, and never grows.
    pub fn memory(mut self, memory: Memory) -> Self {
        self.settings.memory = Some(memory);
        self
    }

    /// Registers each chunk with `domain` too, after those named before it. By default with none.
    pub fn domain(mut self, domain: Arc<dyn Domain>) -> Self {
        self.settings.domains.push(domain);
        self
    }

    /// Registers with fewer rights than the exposure allows.
    pub fn access(mut self, access: Access) -> Self {
        self.settings.access = access;
        self
    }

    /// Calls `report` if the last handle and cache go while entries are out. There is a `tracing`
    /// warning either way.
    pub fn on_leak(mut self, report: impl Fn(&LeakReport) + Send + Sync + 'static) -> Self {
        self.settings.on_leak = Some(Box::new(report));
        self
    }

    /// Makes the pool and its initial entries. Blocking; allocates.
    ///
    /// # Errors
    ///
    /// Names the setting that is wrong, or says why the initial entries could not be made.
    pub fn build(mut self) -> Result<Pool<E, S>, BuildError> {
        let plan = self.settings.plan();
        let build = Arc::new(());
        let supplied = self.settings.memory.take().map(|memory| Supplied::new(memory, &build));
        plan.and_then(|plan| self.start(plan, supplied.clone())).map_err(|cause| {
            let memory = supplied.and_then(|supplied| supplied.replace(None)).map(Box::new);
            BuildError { cause, memory }
        })
    }

    fn start(self, plan: Plan, supplied: Option<Supplied>) -> Result<Pool<E, S>, BuildCause> {
        let Self { settings, init, fini, exposure } = self;
        let implicit = Implicit::new(settings.implicit_cache).ok_or_else(|| {
            let fault = format!("is on, but no more than {MAX_POOLS} pools at once can have it");
            settings.wrong("implicit_cache", fault)
        })?;
        let number = implicit.number;
        let source = ChunkSource {
            implicit,
            name: settings.name.clone(),
            geometry: plan.geometry,
            addresses: settings.indexes_addresses.then(|| AddressIndex::new(plan.geometry)),
            supply: supplied.map_or(Supply::Source(settings.source), Supply::Caller),
            register: Region::with_access::<E>,
            access: settings.access,
            init,
            fini,
            on_leak: settings.on_leak,
            domains: settings.domains,
            counters: Default::default(),
            grower: Default::default(),
            origin: Origin::current(),
        };
        let core = CorePool::new(source, plan.config).map_err(|error| BuildCause::PoolField {
            pool: settings.name,
            field: error.field,
            fault: format!("is {}, but must be from {} to {}", error.value, error.min, error.max),
        })?;
        let pool = Pool { core, number, exposure };
        pool.grow(plan.initial)?;
        Ok(pool)
    }
}

struct Plan {
    geometry: Geometry,
    config: Config,
    initial: usize,
}

impl Settings {
    fn wrong(&self, field: &'static str, fault: String) -> BuildCause {
        BuildCause::PoolField { pool: self.name.clone(), field, fault }
    }

    fn geometry(&self) -> Result<Geometry, BuildCause> {
        let Self { entry_size, alignment, page_size, .. } = *self;
        if !page_size.is_power_of_two() {
            let fault = format!("is {page_size}, but must be a power of two");
            return Err(self.wrong("fill_pages", fault));
        }
        if entry_size == 0 {
            return Err(self.wrong("entry_size", "is 0, but must be at least 1".into()));
        }
        if !alignment.is_power_of_two() || !fits(alignment, 1) {
            let fault = format!("is {alignment}, but must be a power of two that memory can have");
            return Err(self.wrong("alignment", fault));
        }
        // A debugging aid must not change how many entries the caller's memory gives.
        let (gap, unit) = match poison::ENABLED && self.memory.is_none() {
            true => (RED_ZONE, alignment.max(GRANULE)),
            false => (0, alignment),
        };
        let stride = entry_size.checked_add(gap).and_then(|len| len.checked_next_multiple_of(unit));
        let stride = stride.filter(|&stride| fits(stride, 1)).ok_or_else(|| {
            self.wrong("entry_size", format!("is {entry_size}, which overflows an allocation"))
        })?;
        Ok(Geometry { entry_size, alignment, stride, page_size })
    }

    fn plan(&self) -> Result<Plan, BuildCause> {
        let geometry = self.geometry()?;
        let stride = geometry.stride;
        let (mut initial, mut cap) = (self.initial, self.max_entries.unwrap_or(MAX_ENTRIES));
        if initial > cap {
            return Err(self.wrong("initial", format!("is {initial}, above the cap of {cap}")));
        }
        if let Some(memory) = &self.memory {
            let room =
                memory.len().saturating_sub(geometry.first_offset(memory.address())) / stride;
            if room < initial.max(1) {
                let (len, needed) = (memory.len(), initial.max(1));
                let fault = format!("is {len} bytes, which hold {room} entries and not {needed}");
                return Err(self.wrong("memory", fault));
            }
            cap = cap.min(room);
            initial = cap;
        }
        let default_step = (DEFAULT_CHUNK_BYTES / stride).clamp(1, MAX_DEFAULT_STEP);
        let step = geometry.fill(self.growth_step.unwrap_or(default_step)).min(cap.max(1));
        for (field, entries) in [("initial", initial), ("growth_step", step)] {
            if !fits(stride, entries) {
                let fault = format!("is {entries}, which overflows with entries of {stride} bytes");
                return Err(self.wrong(field, fault));
            }
        }
        let mut config = Config::new(step, Some(cap));
        let by_bytes = (MAGAZINE_BYTES / self.entry_size).max(1);
        config.magazine_size = self.magazine_size.unwrap_or(config.magazine_size.min(by_bytes));
        if cap < MAX_ENTRIES {
            // With a size of the caller's there is no bound, only a count for `TakeError::AtCap`.
            config.max_parked =
                Some(if self.magazine_size.is_some() { usize::MAX } else { cap / 2 });
        }
        Ok(Plan { geometry, config, initial })
    }
}

/// Whether one allocation can be this large.
fn fits(stride: usize, entries: usize) -> bool {
    stride.checked_mul(entries).is_some_and(|bytes| isize::try_from(bytes).is_ok())
}

impl<E: Exposure, S> fmt::Debug for PoolBuilder<E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { name, entry_size, initial, max_entries, domains, .. } = &self.settings;
        f.debug_struct("PoolBuilder")
            .field("name", name)
            .field("entry_size", entry_size)
            .field("initial", initial)
            .field("max_entries", max_entries)
            .field("domains", domains)
            .finish_non_exhaustive()
    }
}
