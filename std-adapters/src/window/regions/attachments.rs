//! The regions that this rank has attached to a dynamic window, and the list that peers read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::keyed::KeyedRegion;
use crate::buffer::Region;
use crate::domain::{Access, Domain};
use crate::fork::Origin;
use crate::lock::lock;
use crate::memory::Memory;
use crate::window::layout::place::local_offset;
use crate::window::layout::plan::LIST_OFFSET;
use crate::window::layout::topology::Topology;
use crate::window::wire::record::{ListedRegion, RegionList};
use crate::window::{ExposeError, WindowError};

/// Memory on its way out of a dynamic window. See [`Window::detach`](crate::window::Window::detach).
///
/// If this is dropped, the memory is freed once it is safe to.
#[derive(Debug)]
pub struct Detached {
    memory: Arc<Mutex<Option<Memory>>>,
    origin: Origin,
}

impl Detached {
    fn new(memory: Arc<Mutex<Option<Memory>>>) -> Self {
        Self { memory, origin: Origin::current() }
    }

    /// The memory, once a [`fence`](crate::window::Window::fence) or [`close`](crate::window::Window::close) that
    /// began after the detach has succeeded. Until then, and in a forked child, it gives itself
    /// back. Takes a brief lock; does not allocate.
    pub fn into_memory(self) -> Result<Memory, Self> {
        if self.origin.is_inherited() {
            return Err(self);
        }
        let memory = lock(&self.memory).take();
        memory.ok_or(self)
    }
}

#[derive(Default)]
pub(crate) struct Attachments {
    generation: u64,
    attached: BTreeMap<u64, KeyedRegion>,
    /// Unlisted but still registered, oldest first: a put that began earlier may yet land in them.
    retired: Vec<(Region, Detached)>,
}

impl Attachments {
    pub(crate) fn attach(
        &mut self,
        topology: &Topology,
        segment: &Region,
        domains: &[Arc<dyn Domain>],
        address: u64,
        memory: Memory,
    ) -> Result<(), ExposeError> {
        if let Err(reason) = self.check_room(topology, address, memory.len() as u64) {
            return Err(ExposeError::new(reason, Some(memory)));
        }
        self.attached.insert(address, KeyedRegion::new(memory, domains, Access::all())?);
        self.publish(topology, segment);
        Ok(())
    }

    fn check_room(&self, topology: &Topology, address: u64, len: u64) -> Result<(), WindowError> {
        let max = topology.plan.max_regions;
        if self.attached.len() + self.retired.len() >= max as usize {
            return Err(WindowError::TooManyRegions { limit: max });
        }
        // An empty region still needs its address to itself, to be detached by.
        let end = address.checked_add(len.max(1)).ok_or_else(|| {
            WindowError::invalid(format_args!("{len} bytes at address {address:#x} wrap around"))
        })?;
        match self.attached.range(..end).next_back() {
            Some((&attached, other)) if attached + (other.region.len() as u64).max(1) > address => {
                Err(WindowError::Overlap { address, len, attached })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn detach(
        &mut self,
        topology: &Topology,
        segment: &Region,
        address: u64,
    ) -> Result<Detached, WindowError> {
        let KeyedRegion { region, .. } = self.attached.remove(&address).ok_or_else(|| {
            WindowError::invalid(format_args!("no region is attached at address {address:#x}"))
        })?;
        let handle = Arc::default();
        self.retired.push((region, Detached::new(Arc::clone(&handle))));
        self.publish(topology, segment);
        Ok(Detached::new(handle))
    }

    /// The region that holds `len` bytes at `address`, and how far into it they start.
    pub(crate) fn find(&self, address: u64, len: u64) -> Option<(&Memory, usize)> {
        let (start, KeyedRegion { region, .. }) = self.attached.range(..=address).next_back()?;
        let offset = address - start;
        (offset.checked_add(len)? <= region.len() as u64)
            .then(|| (region.memory(), local_offset(offset)))
    }

    pub(crate) fn retired(&self) -> usize {
        self.retired.len()
    }

    /// Deregisters the `count` oldest retired regions.
    ///
    /// # Safety
    ///
    /// No peer can be using them any more.
    pub(crate) unsafe fn release(&mut self, count: usize) -> Result<(), WindowError> {
        let mut outcome = Ok(());
        for (region, Detached { memory: handle, .. }) in self.retired.drain(..count) {
            // SAFETY: the caller's promise.
            match unsafe { region.into_memory_unchecked() } {
                Ok(memory) => *lock(&handle) = Some(memory),
                Err(error) => outcome = outcome.and(Err(error.into())),
            }
        }
        outcome
    }

    /// Deregisters everything.
    ///
    /// # Safety
    ///
    /// No peer can be using any region any more.
    pub(crate) unsafe fn release_all(mut self) -> Result<(), WindowError> {
        let attached = std::mem::take(&mut self.attached).into_values();
        self.retired.extend(attached.map(|each| (each.region, Detached::new(Arc::default()))));
        // SAFETY: the caller's promise.
        unsafe { self.release(self.retired.len()) }
    }

    /// Writes the next generation of the list, and then its stamp.
    fn publish(&mut self, topology: &Topology, segment: &Region) {
        const FITS: &str = "a slot has room for `max_regions`, and the segment for every slot";
        let Topology { plan, me, node, .. } = topology;
        self.generation += 1;
        let listed = |(&address, KeyedRegion { region, keys }): (&u64, &KeyedRegion)| {
            ListedRegion { address, len: region.len() as u64, keys: keys.clone() }
        };
        let regions = self.attached.iter().map(listed).filter(|region| region.len > 0).collect();
        let list = RegionList { generation: self.generation, regions };
        let (owner, segment) = (plan.owner(*me), segment.memory());
        let slot = plan.slot_offset(node.own_local_rank());
        segment.copy_in(local_offset(slot + LIST_OFFSET), &list.encode(owner)).expect(FITS);
        segment.copy_in(local_offset(slot), &list.stamp().encode(owner)).expect(FITS);
    }
}
