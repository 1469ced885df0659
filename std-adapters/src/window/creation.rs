//! Creating a window, in two rounds.
//!
//! 1. The ranks agree on a [`Plan`], up and down the tree.
//! 2. Each leader makes its node's segment. Each rank writes its state there and sends its line of
//!    the directory to the leader that holds it. Then the holders' keys go up and down the tree,
//!    so nobody can read a record before all have been written.
//!
//! A rank that fails still sends every message that is expected of it, with the failure in it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::atlas::{Atlas, Chooser, EndpointIndex};
use super::frame::require;
use super::keeper::keep;
use super::message::{Body, Grant, Holders, Proposal, Request, Setback};
use super::messenger::{Clock, Messenger};
use super::node::Node;
use super::peers::Peers;
use super::plan::{Flavour, Plan};
use super::publication::{self, Part};
use super::record::Entry;
use super::scratch::Scratch;
use super::shared::{KeyedRegion, Shared, local_offset};
use super::{Destination, ExposeError, RecordError, Shape, Window, WindowBuilder, WindowError};
use crate::Rank;
use crate::buffer::Region;
use crate::domain::{Access, Domain, RemoteKey};
use crate::memory::{Memory, MemoryError};
use crate::progress::{Handle, Source, SourceKey, WaitError};

// When each step of the second round gives up, in percent of the timeout. The tree starts at 75.
const REQUESTS_BY: u32 = 55;
const GRANTS_BY: u32 = 62;
const ENTRIES_BY: u32 = 70;

pub(super) enum Content {
    Created(Memory),
    Allocated(usize),
    Dynamic,
}

struct Creation {
    options: WindowBuilder,
    domains: Vec<Arc<dyn Domain>>,
    messenger: Messenger,
    scratch: Scratch,
}

pub(super) fn create(options: WindowBuilder, content: Content) -> Result<Window, ExposeError> {
    let (flavour, size, mut memory) = match content {
        Content::Created(memory) => (Flavour::Created, memory.len(), Some(memory)),
        Content::Allocated(size) => (Flavour::Allocated, size, None),
        Content::Dynamic => (Flavour::Dynamic, 0, None),
    };
    if options.endpoints.iter().any(|each| each.engine().check_may_wait() == Err(WaitError::Forked))
    {
        return Err(ExposeError::new(WindowError::Forked, memory));
    }
    let shape = Shape { size: size as u64, displacement_unit: options.displacement_unit };
    let domains: Vec<_> = options.endpoints.iter().map(|each| Arc::clone(each.domain())).collect();
    let messenger = Messenger::new(&options.endpoints);
    let creation = match Scratch::new(&domains, Holders::MAX_LEN) {
        Ok(scratch) => Creation { options, domains, messenger, scratch },
        Err(reason) => return Err(ExposeError::new(reason, memory)),
    };

    let mut own = None;
    let node = creation.options.check(flavour == Flavour::Dynamic).and_then(|node| {
        let expose = |memory| KeyedRegion::new(memory, &creation.domains, Access::all());
        own = memory.take().map(expose).transpose().map_err(|refused| {
            memory = refused.memory.map(|memory| *memory);
            refused.reason
        })?;
        Ok(node)
    });
    match creation.agree(flavour, shape, node) {
        Ok((plan, node)) => creation.build(plan, node, shape, own),
        // SAFETY: no rank can finish without our part in the second round.
        Err(reason) => Err(ExposeError::new(reason, memory.or_else(|| unsafe { take_back(own) }))),
    }
}

/// # Safety
///
/// No rank has seen the creation succeed.
unsafe fn take_back(own: Option<KeyedRegion>) -> Option<Memory> {
    // SAFETY: only a window's ops use its keys, and there is no window.
    unsafe { own?.region.into_memory_unchecked() }.ok()
}

fn borrow<T>(result: &Result<T, WindowError>) -> Result<&T, WindowError> {
    result.as_ref().map_err(Clone::clone)
}

/// Gives the engine a source that holds memory which peers may be using.
pub(super) fn entrust<S: Source>(engine: &Handle, source: S) -> Result<SourceKey<S>, WindowError> {
    engine.attach(source).map_err(|refused| {
        // The engine is stopping, but may not have closed its endpoints yet.
        std::mem::forget(refused.value);
        refused.reason.into()
    })
}

impl Creation {
    fn me(&self) -> Rank {
        self.options.endpoints[0].rank()
    }

    fn agree(
        &self,
        flavour: Flavour,
        shape: Shape,
        node: Result<Node, WindowError>,
    ) -> Result<(Plan, Node), WindowError> {
        let options = &self.options;
        let ours = borrow(&node).map(|node| Proposal {
            balance: node.balance(),
            plan: Plan {
                window: crate::wire::unique_id(),
                ranks: options.endpoints[0].ranks(),
                flavour,
                endpoints: options.endpoints.len(),
                max_regions: if flavour == Flavour::Dynamic { options.max_regions } else { 0 },
                shape: Some(shape),
                holders: node.is_led_by_us().then_some(self.me()).into_iter().collect(),
            },
        });
        let clock = Clock::start(options.timeout);
        let Proposal { plan, balance } = self.messenger.all_reduce(&self.scratch, ours, clock)?;
        if balance != 0 || plan.holders.is_empty() {
            return Err(WindowError::invalid(
                "the ranks disagree about which of them share a node",
            ));
        }
        Ok((plan, node?))
    }

    fn build(
        self,
        plan: Plan,
        node: Node,
        shape: Shape,
        own: Option<KeyedRegion>,
    ) -> Result<Window, ExposeError> {
        let clock = Clock::start(self.options.timeout);
        let request = Request(if plan.flavour == Flavour::Allocated { shape.size } else { 0 });
        let mut descriptor = None;
        let joined = match node.is_led_by_us() {
            true => self.lead(&plan, &node, request, clock, &mut descriptor),
            false => self.follow(&plan, &node, request, clock),
        };
        let own_keys = own.as_ref().map_or(&[][..], |own| &own.keys);
        let holding = self.publish(&plan, &node, borrow(&joined), shape, own_keys, clock);
        // Whatever can fail does so before the last round, so that all ranks fail together.
        let longest = plan.list_len(plan.max_regions) as usize;
        let tables =
            Peers::new(&plan).and_then(|peers| Ok((peers, Scratch::new(&self.domains, longest)?)));
        let ours = holding.and_then(|holding| borrow(&tables).and(Ok(holding)));
        let atlas = self.messenger.all_reduce(&self.scratch, ours, clock).and_then(|holders| {
            Atlas::new(plan, self.me(), node, &holders, self.chooser())
                .map_err(|error| Setback { error, unanimous: false })
        });

        let Self { options: WindowBuilder { endpoints, timeout, .. }, domains, messenger, .. } =
            self;
        match (atlas, joined, tables) {
            (Ok(atlas), Ok((segment, grant)), Ok((peers, scratch))) => {
                let shared = Shared {
                    atlas,
                    peers,
                    counters: Default::default(),
                    scratch,
                    segment,
                    own: own.map(|own| own.region),
                    attachments: Default::default(),
                    domains,
                    endpoints,
                };
                Window::start(shared, descriptor, messenger, shape, grant.offset, timeout)
                    .map_err(|reason| ExposeError::new(reason, None))
            }
            (Err(Setback { error, unanimous: false }), joined, _) => {
                let regions = joined.map(|(segment, _)| segment).into_iter();
                let regions: Vec<_> = regions.chain(own.map(|own| own.region)).collect();
                // Some ranks may think that the window exists.
                if let Some(keeper) = keep(&endpoints[0], (regions, endpoints.clone())) {
                    // `error` says more than a refusal would.
                    let _ = entrust(endpoints[0].engine(), keeper);
                }
                Err(ExposeError::new(error, None))
            }
            (Err(Setback { error, .. }), ..) | (_, Err(error), _) | (.., Err(error)) => {
                // SAFETY: the setback is unanimous, or we told the others of our own failure.
                Err(ExposeError::new(error, unsafe { take_back(own) }))
            }
        }
    }

    fn chooser(&self) -> Chooser {
        let endpoints = self.options.endpoints.clone();
        Box::new(move |rank| {
            let found = endpoints.iter().position(|endpoint| endpoint.reaches(rank));
            found.map(|index| EndpointIndex(index as u8))
        })
    }

    /// Writes our slot and our part of the directory, and returns our keys for that part.
    fn publish(
        &self,
        plan: &Plan,
        node: &Node,
        joined: Result<&(Region, Grant), WindowError>,
        shape: Shape,
        own_keys: &[RemoteKey],
        clock: Clock,
    ) -> Result<Holders, WindowError> {
        let entry = joined.clone().and_then(|(segment, grant)| {
            let part = Part { shape, offset: grant.offset, own_keys };
            let (state, entry) = publication::records(plan, node, &grant.keys, &part)?;
            let slot = plan.slot_offset(node.own_local_rank());
            segment.memory().copy_in(local_offset(slot), &state)?;
            Ok(entry)
        });
        let segment = joined.as_ref().ok().map(|(segment, _)| segment.memory());
        self.fill_directory(plan, node, segment, entry, clock)?;
        publication::holding(plan, node, &joined?.1.keys)
    }

    /// Makes and registers the node's segment, and gives each rank its place in it.
    fn lead(
        &self,
        plan: &Plan,
        node: &Node,
        ours: Request,
        clock: Clock,
        descriptor: &mut Option<OwnedFd>,
    ) -> Result<(Region, Grant), WindowError> {
        let followers = &node.members()[1..];
        let ask =
            |&rank| Ok(self.messenger.receive(&self.scratch, rank, clock.until(REQUESTS_BY))??);
        let requests: Result<Vec<Request>, WindowError> =
            [Ok(ours)].into_iter().chain(followers.iter().map(ask)).collect();
        let made = requests.and_then(|requests| {
            let (offsets, len) = publication::lay_out(plan, node, &requests)?;
            let mut memory = Memory::shared(len)?;
            *descriptor = memory.take_descriptor();
            let name = memory.shared_name().ok_or(MemoryError::Unsuitable("it has no name"))?;
            // Only data is ever written from afar.
            let access = match plan.flavour {
                Flavour::Allocated => Access::all(),
                Flavour::Created | Flavour::Dynamic => Access::LOCAL | Access::REMOTE_READ,
            };
            Ok((KeyedRegion::new(memory, &self.domains, access)?, name, offsets))
        });
        let grant = |local_rank: usize| match &made {
            Ok((segment, name, offsets)) => Ok(Grant {
                segment: *name,
                offset: offsets[local_rank],
                keys: segment.keys.clone(),
            }),
            Err(error) => Err(Setback::from(error.clone())),
        };
        let tell = |(index, &rank)| {
            self.messenger.send(&self.scratch, rank, &grant(index + 1), clock.until(GRANTS_BY))
        };
        let sendings: Vec<_> = followers.iter().enumerate().map(tell).collect();
        let grant = grant(0)?;
        sendings.into_iter().try_for_each(|sending| sending.wait())?;
        Ok((made?.0.region, grant))
    }

    /// Asks the leader for a place in the node's segment, and maps it.
    fn follow(
        &self,
        plan: &Plan,
        node: &Node,
        request: Request,
        clock: Clock,
    ) -> Result<(Region, Grant), WindowError> {
        let Self { messenger, scratch, .. } = self;
        let leader = node.leader();
        messenger.send(scratch, leader, &Ok(request), clock.until(GRANTS_BY)).wait()?;
        let grant: Grant = messenger.receive(scratch, leader, clock.until(GRANTS_BY))??;
        let memory = Memory::open_shared(grant.segment)?;
        let fits = grant.keys.len() == plan.endpoints
            && grant.offset >= plan.data_offset(node)
            && grant.offset.checked_add(request.0).is_some_and(|end| end <= memory.len() as u64);
        require(fits, "it grants a place that does not fit the segment")
            .map_err(|cause| WindowError::Corrupt(Destination::direct(leader), cause))?;
        Ok((KeyedRegion::new(memory, &[], Access::all())?.region, grant))
    }

    /// Sends our entry to its holder, and writes those that we hold into `segment`.
    fn fill_directory(
        &self,
        plan: &Plan,
        node: &Node,
        segment: Option<&Memory>,
        ours: Result<Entry, WindowError>,
        clock: Clock,
    ) -> Result<(), WindowError> {
        let Self { messenger, scratch, .. } = self;
        let (me, ours) = (self.me(), ours.map_err(Setback::from));
        let holder = plan.holders[plan.entry_of(me).0];
        let sending =
            (holder != me).then(|| messenger.send(scratch, holder, &ours, clock.until(ENTRIES_BY)));
        let mut outcome = ours.clone().map(drop).map_err(WindowError::from);
        for rank in plan.held_by(me).map(Rank::new) {
            let entry = match rank == me {
                true => Ok(ours.clone()),
                false => messenger.receive::<Entry>(scratch, rank, clock.until(ENTRIES_BY)),
            };
            // A report of failure is no reason to leave the other messages lying; silence is.
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => return outcome.and(Err(error)),
            };
            outcome = outcome.and_then(|()| {
                let entry = entry?;
                if entry.keys.len() != plan.endpoints {
                    return Err(WindowError::Corrupt(
                        Destination::direct(rank),
                        RecordError::WrongLength,
                    ));
                }
                let offset = local_offset(plan.table_len(node) + plan.entry_of(rank).1);
                let bytes = entry.encode(plan.owner(rank));
                Ok(segment.map_or(Ok(()), |segment| segment.copy_in(offset, &bytes))?)
            });
        }
        outcome.and(sending.map_or(Ok(()), |sending| sending.wait()))
    }
}
