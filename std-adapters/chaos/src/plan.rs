//! What a round does. The supervisor and every rank work out the same plan from its seed.

use std::fmt;

use fastrand::Rng;
use pinlane::Rank;
use pinlane::domain::{ProviderBehaviour, ProviderFault};

use crate::pattern::{Item, MAX_LEN, TABLE_LEN};

/// The lengths at which providers change protocol: inline, inject, eager, segmented, rendezvous.
const SIZES: [usize; 6] = [64, INJECT, 16 << 10, 128 << 10, 1 << 20, MAX_LEN];
const INJECT: usize = 4 << 10;
/// A message that is not empty starts with its number.
pub(crate) const HEADER_LEN: usize = size_of::<u32>();
/// More than any provider's queue holds.
const DEEP: usize = 2500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The victim is stopped until the others have finished with each other, and then continued.
    Stop,
    Kill,
    /// The victim closes in mid-transfer.
    Close(Closing),
    /// The victim is stopped and continued many times.
    Stutter,
    /// The victim is stopped, so that transfers pile up, and then killed.
    StopThenKill,
    /// Every rank closes in mid-transfer.
    CloseAll(Closing),
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closing {
    DropEndpoint,
    ShutDownEngine,
    DropEngine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flavour {
    Allocated,
    Created,
    Dynamic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driving {
    Inline,
    Sleeping,
    Yielding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Endpoint,
    Window,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Messages {
        /// How many receives are kept posted.
        posted: usize,
        /// Whether some of them are cancelled, or have short deadlines.
        impatient_receives: bool,
    },
    Reads(Route),
    /// Each write has a range of its own, from `base` on, and is read back.
    Writes {
        route: Route,
        base: usize,
    },
    /// As `Writes`, in shuffled pages, each write with a notice.
    Pages {
        base: usize,
    },
}

/// A run of like transfers from one rank to another. Half of them start only after the fault.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    /// Its place in the plan, and the tag of its messages.
    pub(crate) id: u32,
    pub(crate) from: Rank,
    pub(crate) to: Rank,
    pub(crate) kind: Kind,
    pub(crate) count: u32,
    /// How many are in flight at once.
    pub(crate) depth: usize,
    pub(crate) max_len: usize,
    /// Whether some of them are cancelled, or have short deadlines.
    pub(crate) impatient: bool,
    seed: u64,
}

impl Stream {
    /// The bytes of transfer `number`: of any size up to the stream's, and often near a threshold.
    pub(crate) fn item(&self, number: u32) -> Item {
        let mut rng = Rng::with_seed(self.seed.wrapping_add(number.into()));
        let limit = SIZES[rng.usize(..SIZES.len())].min(self.max_len);
        let len = match rng.u8(..8) {
            0 if !self.is_last(number) => 0,
            1 => limit,
            2 => (limit - 2 + rng.usize(..5)).min(self.max_len),
            _ => rng.usize(HEADER_LEN..=limit),
        };
        Item::new(&mut rng, len)
    }

    pub(crate) fn is_burst(&self) -> bool {
        self.depth == DEEP
    }

    pub(crate) fn is_last(&self, number: u32) -> bool {
        number + 1 == self.count
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, from, to, kind, count, depth, max_len, impatient, .. } = self;
        let impatient = if *impatient { ", impatient" } else { "" };
        write!(f, "stream {id} from {from} to {to} ({kind:?}, {count} of up to {max_len} B, ")?;
        write!(f, "{depth} deep{impatient})")
    }
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) seed: u64,
    pub(crate) provider: &'static str,
    pub(crate) fault: Fault,
    pub(crate) victim: Rank,
    /// The percentage of its early transfers that the victim has ended when the fault comes.
    pub(crate) onset: u32,
    /// One for each rank.
    pub(crate) engines: Vec<Driving>,
    /// Whether a rank's streams share its lanes, or each has its own.
    pub(crate) shared_lanes: bool,
    pub(crate) window: Option<Flavour>,
    pub(crate) streams: Vec<Stream>,
    /// The bytes that each rank exposes: the pattern's table, and then room for writes.
    pub(crate) exposed_len: usize,
    /// The known faults of the provider that this round would meet, and keeps clear of.
    pub(crate) faults: Vec<ProviderFault>,
}

/// With these, a process that is stopped or killed inside the provider holds up its peers.
pub(crate) const CRITICAL_SECTIONS: [&str; 2] = ["shared-spin-lock", "unfinished-post-blocks"];
pub(crate) const LONG_SEND_BLOCKS: &str = "long-send-blocks";

/// How a round keeps clear of a fault that only the provider can mend, if it does.
pub(crate) fn precaution(known: &ProviderFault) -> Option<String> {
    match (known.name(), known.avoided_by()) {
        (name, _) if CRITICAL_SECTIONS.contains(&name) => {
            Some("the victim was stopped or killed only between polls".into())
        }
        (LONG_SEND_BLOCKS, _) => Some("the victim was sent only messages of up to 4 KiB".into()),
        (_, Some((variable, value))) => Some(format!("the ranks had {variable}={value}")),
        _ => None,
    }
}

impl Plan {
    /// Which of the two libraries a round uses. Any 28 seeds in a row have every fault on both
    /// providers of both.
    pub(crate) fn library(seed: u64) -> usize {
        (seed % 2) as usize
    }

    pub(crate) fn provider(seed: u64) -> &'static str {
        ["tcp;ofi_rxm", "shm"][(seed / 2 % 2) as usize]
    }

    pub(crate) fn new(seed: u64, version: (u16, u16)) -> Self {
        let mut rng = Rng::with_seed(seed);
        let provider = Self::provider(seed);
        let closing =
            pick(&mut rng, [Closing::DropEndpoint, Closing::ShutDownEngine, Closing::DropEngine]);
        let fault = match seed % 7 {
            0 => Fault::Stop,
            1 => Fault::Kill,
            2 => Fault::Close(closing),
            3 => Fault::Stutter,
            4 => Fault::StopThenKill,
            5 => Fault::CloseAll(closing),
            _ => Fault::None,
        };
        let ranks = rng.u32(3..=4);
        let victim = Rank::new(rng.u32(..ranks));
        let would_meet = |known: &&ProviderFault| match (fault, known.name()) {
            (Fault::Stutter | Fault::None, _) => false,
            (Fault::Close(_) | Fault::CloseAll(_), name) if CRITICAL_SECTIONS.contains(&name) => {
                false
            }
            (Fault::CloseAll(_), LONG_SEND_BLOCKS) => false,
            (Fault::Stop, name) => CRITICAL_SECTIONS.contains(&name) || name == LONG_SEND_BLOCKS,
            _ => precaution(known).is_some(),
        };
        let faults = ProviderBehaviour::of(provider, version).faults().filter(would_meet);
        let drivings = [Driving::Inline, Driving::Inline, Driving::Sleeping, Driving::Yielding];
        let engines = (0..ranks).map(|_| pick(&mut rng, drivings)).collect();
        let flavour = pick(&mut rng, [Flavour::Allocated, Flavour::Created, Flavour::Dynamic]);
        let mut plan = Self {
            seed,
            provider,
            fault,
            victim,
            onset: if rng.u8(..6) == 0 { 0 } else { rng.u32(..90) },
            engines,
            shared_lanes: rng.u8(..3) > 0,
            window: (rng.u8(..3) > 0).then_some(flavour),
            streams: Vec::new(),
            exposed_len: TABLE_LEN,
            faults: faults.copied().collect(),
        };
        if plan.is_harmed_between_polls() {
            plan.engines[victim.index()] = Driving::Inline;
        }
        // A window keeps its endpoint open.
        if let Fault::Close(Closing::DropEndpoint) | Fault::CloseAll(Closing::DropEndpoint) = fault
        {
            plan.window = None;
        }
        let has_bursts = rng.bool();
        for from in plan.ranks() {
            for to in plan.ranks().filter(|&to| to != from) {
                plan.add_streams(&mut rng, from, to, has_bursts);
            }
        }
        plan
    }

    fn add_streams(&mut self, rng: &mut Rng, from: Rank, to: Rank, has_bursts: bool) {
        let is_spared = self.has(LONG_SEND_BLOCKS) && to == self.victim;
        let mut kinds = Vec::new();
        for _ in 0..3 {
            let posted = pick(rng, [1, 2, 4, 8]);
            kinds.push(Kind::Messages { posted, impatient_receives: rng.bool() });
        }
        let routes = [Route::Endpoint].into_iter().chain(self.window.map(|_| Route::Window));
        for route in routes.filter(|_| !is_spared) {
            kinds.extend([Kind::Reads(route), Kind::Writes { route, base: 0 }]);
        }
        let bursts = has_bursts && (to == self.victim || rng.u8(..4) == 0);
        let burst = bursts.then(|| rng.usize(..kinds.len()));
        kinds.extend((!is_spared).then_some(Kind::Pages { base: 0 }));

        for (index, mut kind) in kinds.into_iter().enumerate() {
            let (max_len, count, depth) = match rng.u8(..16) {
                _ if burst == Some(index) => {
                    if let Kind::Messages { posted, .. } = &mut kind {
                        *posted = pick(rng, [*posted, DEEP]);
                    }
                    (pick(rng, [64, INJECT, 20 << 10]), 2 * DEEP as u32, DEEP)
                }
                _ if matches!(kind, Kind::Pages { .. }) => {
                    (SIZES[rng.usize(1..5)], 16, pick(rng, [1, 4]))
                }
                0 => (MAX_LEN, 12, 2),
                1..=4 => (1 << 20, 30, pick(rng, [1, 4])),
                _ => (SIZES[rng.usize(..4)], 100, pick(rng, [1, 4, 32])),
            };
            let max_len = if is_spared { max_len.min(INJECT) } else { max_len };
            if let Kind::Writes { base, .. } | Kind::Pages { base } = &mut kind {
                *base = self.exposed_len;
                self.exposed_len += max_len * count as usize;
            }
            let (id, impatient, seed) = (self.streams.len() as u32, rng.u8(..3) == 0, rng.u64(..));
            self.streams.push(Stream {
                id,
                from,
                to,
                kind,
                count,
                depth,
                max_len,
                impatient,
                seed,
            });
        }
    }

    /// Whether the round keeps clear of the provider's fault with this name.
    fn has(&self, name: &str) -> bool {
        self.faults.iter().any(|known| known.name() == name)
    }

    pub(crate) fn is_harmed_between_polls(&self) -> bool {
        CRITICAL_SECTIONS.iter().any(|name| self.has(name))
    }

    pub(crate) fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.engines.len() as u32).map(Rank::new)
    }

    /// Whether `rank` dies or closes, so that transfers with it may fail.
    pub(crate) fn is_doomed(&self, rank: Rank) -> bool {
        match self.fault {
            Fault::Kill | Fault::StopThenKill | Fault::Close(_) => rank == self.victim,
            Fault::CloseAll(_) => true,
            Fault::Stop | Fault::Stutter | Fault::None => false,
        }
    }

    pub(crate) fn loses_a_rank(&self) -> bool {
        self.is_doomed(self.victim)
    }

    pub(crate) fn may_fail(&self, stream: &Stream) -> bool {
        self.is_doomed(stream.from) || self.is_doomed(stream.to)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { provider, fault, victim, onset, engines, .. } = self;
        write!(f, "{provider}, {fault:?} of rank {victim} at {onset}%, {engines:?}")?;
        if let Some(flavour) = self.window {
            write!(f, ", {flavour:?} window")?;
        }
        if self.streams.iter().any(Stream::is_burst) {
            write!(f, ", bursts")?;
        }
        write!(f, "{}", if self.shared_lanes { ", shared lanes" } else { "" })
    }
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
