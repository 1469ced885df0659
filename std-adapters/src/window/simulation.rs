//! Windows too big to run. The plan, the layout, the records and first contact are the shipped
//! code; only messages and RMA are replaced, by copies between vectors.

use std::collections::HashMap;

use pinlane_test_support::Counting;

use super::collective::message::{Holders, Proposal, Reduce, Request};
use super::layout::node::Node;
use super::layout::place::{EndpointIndex, Place};
use super::layout::plan::{Flavour, MAX_HOLDERS, Plan};
use super::layout::topology::Topology;
use super::lifecycle::own_records::{self, Part};
use super::peers::discovery::{Discovered, Discovery, ReadRequest};
use super::peers::table::{Peer, PeerStatus, Peers};
use super::wire::record::{DirectoryEntry, StateRecord};
use super::{RecordError, Shape, WindowError};
use crate::Rank;
use crate::domain::{Access, DomainInfo, KeyFamily, RemoteKey};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Ranks are dealt to the nodes in turn, so no node's ranks are neighbours.
#[derive(Clone, Copy)]
struct Job {
    ranks: u32,
    nodes: u32,
}

impl Job {
    fn node(self, rank: u32) -> Node {
        let members = (rank % self.nodes..self.ranks).step_by(self.nodes as usize).map(Rank::new);
        Node::new(Rank::new(rank), &members.collect::<Vec<_>>(), self.ranks).unwrap()
    }

    fn shape(rank: Rank) -> Shape {
        Shape { size: u64::from(rank.get() % 5) * 8, displacement_unit: 1 + rank.get() % 3 }
    }
}

/// An allocated window, of which the nodes with the given leaders exist.
struct World {
    job: Job,
    plan: Plan,
    holders: Holders,
    segments: HashMap<Rank, Vec<u8>>,
    /// Where each rank's leader put its data.
    offsets: HashMap<Rank, u64>,
}

impl World {
    fn new(job: Job, leaders: &[u32]) -> Self {
        let nodes: Vec<_> = leaders.iter().map(|&leader| job.node(leader)).collect();
        let plan = Self::agree(job, &nodes);
        let (segments, offsets) = Default::default();
        let mut world = Self { job, plan, holders: Holders::default(), segments, offsets };
        let entries: Vec<_> = nodes.iter().flat_map(|node| world.populate(node)).collect();
        for (rank, entry) in entries {
            world.write_entry(rank, &entry);
        }
        world
    }

    /// Merges the ranks' proposals pairwise, as the tree does.
    fn agree(job: Job, nodes: &[Node]) -> Plan {
        let propose = |&rank: &Rank| {
            let node = job.node(rank.get());
            let plan = Plan {
                window: 42,
                ranks: job.ranks,
                flavour: Flavour::Allocated,
                endpoints: 1,
                max_regions: 0,
                shape: Some(Job::shape(rank)),
                holders: node.is_led_by_us().then_some(rank).into_iter().collect(),
            };
            Proposal { plan, placement_checksum: node.placement_checksum() }
        };
        let mut tree: Vec<_> = nodes.iter().flat_map(Node::members).map(propose).collect();
        while tree.len() > 1 {
            let (child, position) = (tree.pop().unwrap(), tree.len());
            tree[(position - 1) / 2].merge(Rank::new(position as u32), child).unwrap();
        }
        assert_eq!(tree[0].placement_checksum, 0);
        tree.remove(0).plan
    }

    /// Makes `node`'s segment, and returns its ranks' lines of the directory.
    fn populate(&mut self, node: &Node) -> Vec<(Rank, DirectoryEntry)> {
        let plan = &self.plan;
        let sizes: Vec<_> =
            node.members().iter().map(|&rank| Request(Job::shape(rank).size)).collect();
        let (offsets, len) = own_records::lay_out(plan, node, &sizes).unwrap();
        let keys = [key_of(node.leader(), len)];
        let mut segment = vec![0; len];
        let mut entries = Vec::new();
        for (&rank, offset) in node.members().iter().zip(offsets) {
            let view = self.job.node(rank.get());
            let part = Part { shape: Job::shape(rank), offset, own_keys: &[] };
            let (state, entry) = own_records::records(plan, &view, &keys, &part).unwrap();
            let slot = plan.slot_offset(view.own_local_rank()) as usize;
            segment[slot..][..state.len()].copy_from_slice(&state);
            self.offsets.insert(rank, offset);
            entries.push((rank, entry));
        }
        let directory_keys = own_records::directory_keys(plan, node, &keys).unwrap();
        if !directory_keys.0.is_empty() {
            self.holders.merge(node.leader(), directory_keys).unwrap();
        }
        self.segments.insert(node.leader(), segment);
        entries
    }

    fn write_entry(&mut self, rank: Rank, entry: &DirectoryEntry) {
        let (holder, offset) = self.plan.entry_of(rank);
        let holder = self.plan.holders[holder];
        assert!(self.plan.held_by(holder).contains(&rank.get()));
        let offset = self.plan.table_len(&self.job.node(holder.get())) + offset;
        self.write(holder, offset, &entry.encode(self.plan.owner(rank)));
    }

    fn write(&mut self, leader: Rank, offset: u64, bytes: &[u8]) {
        let segment = self.segments.get_mut(&leader).unwrap();
        segment[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn topology(&self, me: u32) -> Topology {
        let choose = Box::new(|_| Some(EndpointIndex(0)));
        Topology::new(self.plan.clone(), Rank::new(me), self.job.node(me), &self.holders.0, choose)
            .unwrap()
    }

    /// Runs a first contact, and counts its remote reads.
    fn contact(&self, topology: &Topology, rank: Rank) -> Result<(Peer, usize), WindowError> {
        let (mut progress, mut reads) = (Discovery::start(topology, rank)?, 0);
        loop {
            let discovery = match progress {
                Discovered::Found(peer) => return Ok((peer, reads)),
                Discovered::Read(discovery) => discovery,
            };
            let ReadRequest { place, len } = discovery.next_read;
            if let Place::Remote { host, key, .. } = place {
                assert!(key.token() == host.get().to_le_bytes() && len as u64 <= key.len());
                reads += 1;
            }
            let (leader, offset) = resolve(topology, place);
            progress =
                discovery.on_record(topology, &self.segments[&leader][offset as usize..][..len])?;
        }
    }

    /// As `contact`, and checks that it finds the rank's own bytes.
    fn checked_contact(&self, topology: &Topology, rank: Rank) -> (Peer, usize) {
        let (peer, reads) = self.contact(topology, rank).unwrap();
        let Peer::Fixed { data, shape } = peer else { panic!("the window is not dynamic") };
        let leader = Rank::new(rank.get() % self.job.nodes);
        assert_eq!(
            (resolve(topology, data), shape),
            ((leader, self.offsets[&rank]), Job::shape(rank))
        );
        (peer, reads)
    }
}

fn key_of(leader: Rank, len: usize) -> RemoteKey {
    thread_local!(static NIC: DomainInfo = DomainInfo {
        key_family: Some(KeyFamily::new(*b"simu")),
        ..DomainInfo::new("simulation")
    });
    let token = leader.get().to_le_bytes();
    NIC.with(|nic| RemoteKey::new(nic, &token, 0, len as u64, Access::REMOTE).unwrap())
}

/// Whose segment `place` is in, and where.
fn resolve(topology: &Topology, place: Place) -> (Rank, u64) {
    match place {
        Place::Segment(offset) => (topology.node.leader(), offset),
        Place::Remote { host, key, .. } => (host, key.base()),
        Place::Own(_) => panic!("an allocated window has no memory of the caller's"),
    }
}

fn whole(job: Job) -> World {
    World::new(job, &(0..job.nodes).collect::<Vec<_>>())
}

#[test]
fn first_contact_takes_at_most_two_remote_reads_among_ten_ranks_or_a_hundred_thousand() {
    for (ranks, nodes) in [(10, 4), (1000, 1000), (100_000, 30_011)] {
        let world = whole(Job { ranks, nodes });
        assert_eq!(world.holders.0.len(), MAX_HOLDERS.min(nodes as usize));
        for me in [0, ranks - 1] {
            let topology = world.topology(me);
            let targets = (0..ranks).step_by(ranks.div_ceil(5000) as usize).chain([me, ranks - 1]);
            for rank in targets.map(Rank::new) {
                let holder = world.plan.holders[world.plan.entry_of(rank).0];
                let expected = match topology.node.local_rank(rank) {
                    Some(_) => 0,
                    None if holder == topology.node.leader() => 1,
                    None => 2,
                };
                assert_eq!(world.checked_contact(&topology, rank).1, expected, "{me} to {rank}");
            }
        }
    }
}

#[test]
fn a_million_ranks_with_a_hundred_touched_take_under_a_mebibyte() {
    // The worst case: every rank leads a node, and no two peers share a leaf of the table.
    let job = Job { ranks: 1_000_000, nodes: 1_000_000 };
    let touched = || (1..=100).map(|step| step * 9973);
    let world = World::new(job, &(0..MAX_HOLDERS as u32).chain(touched()).collect::<Vec<_>>());

    let before = Counting::bytes_on_this_thread();
    let (topology, peers) = (world.topology(1), Peers::new(&world.plan).unwrap());
    assert!(matches!(peers, Peers::Varied(_)));
    for rank in touched().map(Rank::new) {
        let Ok(PeerStatus::Claimed(claim)) = peers.lookup(rank) else { panic!("it is new") };
        claim.publish(world.checked_contact(&topology, rank).0);
        assert_eq!(peers.shape(rank), Some(Job::shape(rank)));
    }
    let bytes = Counting::bytes_on_this_thread() - before;
    assert!((100_000..1 << 20).contains(&bytes), "{bytes} bytes");
}

#[test]
fn records_with_good_checksums_and_bad_numbers_are_errors() {
    let job = Job { ranks: 12, nodes: 4 };
    let (rank, leader) = (Rank::new(10), Rank::new(2));
    let table = |world: &World| key_of(leader, world.plan.table_len(&job.node(2)) as usize);
    let cause = |world: &World, me| match world.contact(&world.topology(me), rank) {
        Err(WindowError::Corrupt(destination, cause)) if destination.rank == rank => cause,
        other => panic!("{other:?}"),
    };

    // A leader above the rank, one beyond the job, our own, a neighbour's slot, and no slot at all.
    for (claimed, local_rank) in [(11, 1), (u32::MAX, 1), (0, 2), (2, 1), (2, 3), (2, u32::MAX)] {
        let mut world = whole(job);
        let entry =
            DirectoryEntry { leader: Rank::new(claimed), local_rank, keys: vec![table(&world)] };
        world.write_entry(rank, &entry);
        cause(&world, 0);
    }

    let shape = Shape { size: 8, displacement_unit: 1 };
    let states = [
        (
            0,
            StateRecord {
                shape: Shape { displacement_unit: 0, ..shape },
                offset: 4096,
                keys: vec![key_of(leader, 8)],
            },
        ),
        (0, StateRecord { shape, offset: 4096, keys: vec![key_of(leader, 7)] }),
        (6, StateRecord { shape, offset: 0, keys: vec![key_of(leader, 8)] }),
    ];
    for (me, state) in states {
        let mut world = whole(job);
        world.write(leader, world.plan.slot_offset(2), &state.encode(world.plan.owner(rank)));
        assert!(matches!(cause(&world, me), RecordError::Field(_)));
    }
}
