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

use super::own_records::{self, Part};
use crate::Rank;
use crate::buffer::Region;
use crate::domain::{Access, Domain, RemoteKey};
use crate::memory::{Memory, MemoryError};
use crate::progress::WaitError;
use crate::window::collective::communicator::{Communicator, RoundTimer};
use crate::window::collective::message::{
    Body, CollectiveError, Grant, Holders, Proposal, Request,
};
use crate::window::inner::WindowInner;
use crate::window::layout::node::Node;
use crate::window::layout::place::{EndpointIndex, local_offset};
use crate::window::layout::plan::{Flavour, Plan};
use crate::window::layout::topology::{EndpointSelector, Topology};
use crate::window::peers::table::Peers;
use crate::window::regions::keep_alive::{attach_or_leak, keep};
use crate::window::regions::keyed::KeyedRegion;
use crate::window::regions::scratch::Scratch;
use crate::window::wire::frame::require;
use crate::window::wire::record::DirectoryEntry;
use crate::window::{
    Destination, ExposeError, RecordError, Shape, Window, WindowBuilder, WindowError,
};

// When each step of the second round gives up, in percent of the timeout. The tree starts at 75.
const REQUESTS_BY: u32 = 55;
const GRANTS_BY: u32 = 62;
const ENTRIES_BY: u32 = 70;

impl WindowBuilder {
    /// Makes a window in which this rank has `size` zeroed bytes, in its node's shared segment.
    ///
    /// Ranks of one node copy host buffers to each other directly. All else goes through the node's
    /// leader.
    pub fn allocate(self, size: usize) -> Result<Window, WindowError> {
        Ok(create(self, Content::Allocated(size))?)
    }

    /// Makes a window over `memory`, of any kind that the endpoints' domains can register.
    /// [`Window::close`] gives it back, and so does an error.
    pub fn create(self, memory: Memory) -> Result<Window, ExposeError> {
        create(self, Content::Created(memory))
    }

    /// Makes a window with no memory until ranks [`attach`](Window::attach) some.
    pub fn dynamic(self) -> Result<Window, WindowError> {
        Ok(create(self, Content::Dynamic)?)
    }
}

enum Content {
    Created(Memory),
    Allocated(usize),
    Dynamic,
}

struct Creation {
    options: WindowBuilder,
    domains: Vec<Arc<dyn Domain>>,
    communicator: Communicator,
    scratch: Scratch,
}

fn create(options: WindowBuilder, content: Content) -> Result<Window, ExposeError> {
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
    let communicator = Communicator::new(&options.endpoints);
    let creation = match Scratch::new(&domains, Holders::MAX_LEN) {
        Ok(scratch) => Creation { options, domains, communicator, scratch },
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
            placement_checksum: node.placement_checksum(),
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
        let timer = RoundTimer::start(options.timeout);
        let Proposal { plan, placement_checksum } =
            self.communicator.all_reduce(&self.scratch, ours, timer)?;
        if placement_checksum != 0 || plan.holders.is_empty() {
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
        let timer = RoundTimer::start(self.options.timeout);
        let request = Request(if plan.flavour == Flavour::Allocated { shape.size } else { 0 });
        let mut descriptor = None;
        let joined = match node.is_led_by_us() {
            true => self.lead(&plan, &node, request, timer, &mut descriptor),
            false => self.follow(&plan, &node, request, timer),
        };
        let own_keys = own.as_ref().map_or(&[][..], |own| &own.keys);
        let directory_keys = self.publish(&plan, &node, borrow(&joined), shape, own_keys, timer);
        // Whatever can fail does so before the last round, so that all ranks fail together.
        let longest = plan.list_len(plan.max_regions) as usize;
        let tables =
            Peers::new(&plan).and_then(|peers| Ok((peers, Scratch::new(&self.domains, longest)?)));
        let ours =
            directory_keys.and_then(|directory_keys| borrow(&tables).and(Ok(directory_keys)));
        let topology =
            self.communicator.all_reduce(&self.scratch, ours, timer).and_then(|holders| {
                Topology::new(plan, self.me(), node, &holders.0, self.endpoint_selector())
                    .map_err(|error| CollectiveError { error, unanimous: false })
            });

        let Self {
            options: WindowBuilder { endpoints, timeout, .. }, domains, communicator, ..
        } = self;
        match (topology, joined, tables) {
            (Ok(topology), Ok((segment, grant)), Ok((peers, scratch))) => {
                let inner = WindowInner {
                    topology,
                    peers,
                    counters: Default::default(),
                    scratch,
                    segment,
                    data_keys: own.as_ref().map_or(grant.keys, |own| own.keys.clone()),
                    own: own.map(|own| own.region),
                    attachments: Default::default(),
                    domains,
                    endpoints,
                };
                Window::start(inner, descriptor, communicator, shape, grant.offset, timeout)
                    .map_err(|reason| ExposeError::new(reason, None))
            }
            (Err(CollectiveError { error, unanimous: false }), joined, _) => {
                let regions = joined.map(|(segment, _)| segment).into_iter();
                let regions: Vec<_> = regions.chain(own.map(|own| own.region)).collect();
                // Some ranks may think that the window exists.
                if let Some(keep_alive) = keep(&endpoints[0], (regions, endpoints.clone())) {
                    // If the engine refuses, `error` is still the cause to report.
                    let _ = attach_or_leak(endpoints[0].engine(), keep_alive);
                }
                Err(ExposeError::new(error, None))
            }
            (Err(CollectiveError { error, .. }), ..) | (_, Err(error), _) | (.., Err(error)) => {
                // SAFETY: no rank saw success: the error says so, or we sent the others our own.
                Err(ExposeError::new(error, unsafe { take_back(own) }))
            }
        }
    }

    fn endpoint_selector(&self) -> EndpointSelector {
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
        timer: RoundTimer,
    ) -> Result<Holders, WindowError> {
        let entry = joined.clone().and_then(|(segment, grant)| {
            let part = Part { shape, offset: grant.offset, own_keys };
            let (state, entry) = own_records::records(plan, node, &grant.keys, &part)?;
            let slot = plan.slot_offset(node.own_local_rank());
            segment.memory().copy_in(local_offset(slot), &state)?;
            Ok(entry)
        });
        let segment = joined.as_ref().ok().map(|(segment, _)| segment.memory());
        self.fill_directory(plan, node, segment, entry, timer)?;
        own_records::directory_keys(plan, node, &joined?.1.keys)
    }

    /// Makes and registers the node's segment, and gives each rank its place in it.
    fn lead(
        &self,
        plan: &Plan,
        node: &Node,
        ours: Request,
        timer: RoundTimer,
        descriptor: &mut Option<OwnedFd>,
    ) -> Result<(Region, Grant), WindowError> {
        let followers = &node.members()[1..];
        let ask = |&rank| {
            Ok(self.communicator.receive(&self.scratch, rank, timer.until(REQUESTS_BY))??)
        };
        let requests: Result<Vec<Request>, WindowError> =
            [Ok(ours)].into_iter().chain(followers.iter().map(ask)).collect();
        let made = requests.and_then(|requests| {
            let (offsets, len) = own_records::lay_out(plan, node, &requests)?;
            let mut memory = Memory::shared(len)?;
            *descriptor = memory.take_descriptor();
            let name = memory.shared_name().ok_or(MemoryError::Unsuitable("it has no name"))?;
            // Peers only read records, so a segment with no data needs no remote write.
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
            Err(error) => Err(CollectiveError::from(error.clone())),
        };
        let tell = |(index, &rank)| {
            self.communicator.send(&self.scratch, rank, &grant(index + 1), timer.until(GRANTS_BY))
        };
        let sends: Vec<_> = followers.iter().enumerate().map(tell).collect();
        let grant = grant(0)?;
        sends.into_iter().try_for_each(|send| send.wait())?;
        Ok((made?.0.region, grant))
    }

    /// Asks the leader for a place in the node's segment, and maps it.
    fn follow(
        &self,
        plan: &Plan,
        node: &Node,
        request: Request,
        timer: RoundTimer,
    ) -> Result<(Region, Grant), WindowError> {
        let Self { communicator, scratch, .. } = self;
        let leader = node.leader();
        communicator.send(scratch, leader, &Ok(request), timer.until(GRANTS_BY)).wait()?;
        let grant: Grant = communicator.receive(scratch, leader, timer.until(GRANTS_BY))??;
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
        ours: Result<DirectoryEntry, WindowError>,
        timer: RoundTimer,
    ) -> Result<(), WindowError> {
        let Self { communicator, scratch, .. } = self;
        let (me, ours) = (self.me(), ours.map_err(CollectiveError::from));
        let holder = plan.holders[plan.entry_of(me).0];
        let send = (holder != me)
            .then(|| communicator.send(scratch, holder, &ours, timer.until(ENTRIES_BY)));
        let mut outcome = ours.clone().map(drop).map_err(WindowError::from);
        for rank in plan.held_by(me).map(Rank::new) {
            let entry = match rank == me {
                true => Ok(ours.clone()),
                false => {
                    communicator.receive::<DirectoryEntry>(scratch, rank, timer.until(ENTRIES_BY))
                }
            };
            // After a rank's report of failure, still receive the other entries, so that none is left
            // unmatched. After a timeout there is no time for that.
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
        outcome.and(send.map_or(Ok(()), |send| send.wait()))
    }
}
