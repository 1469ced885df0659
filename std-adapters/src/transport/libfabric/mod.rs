//! The libfabric transport.

mod address;
mod address_vector;
mod backend;
mod closing;
mod events;
mod failure;
mod headroom;
mod liveness;
mod neighbours;
mod rendezvous;
mod rxm;
mod scatter;
mod served;
mod spill;

use std::sync::Arc;

use self::backend::LibfabricBackend;
use super::TransportError;
use super::backend::{Limits, Parting, Transport};
use crate::domain::libfabric::{EndpointObjects, Fabric, Setup, SignOfLife};
use crate::domain::{Domain, DomainError, Libfabric, LibfabricOptions};

impl Transport {
    /// Loads libfabric, and opens a domain and a reliable endpoint on it. Blocking; signal handlers
    /// are left as they were.
    ///
    /// A short send completes once the provider has copied it, so let the peers finish, with a
    /// barrier, before closing the endpoint.
    ///
    /// ```
    /// use pinlane::domain::LibfabricOptions;
    /// use pinlane::transport::Transport;
    ///
    /// let transport = Transport::libfabric(&LibfabricOptions::new().provider("shm"))?;
    /// assert_eq!(transport.name(), "shm");
    /// # Ok::<(), pinlane::domain::DomainError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`DomainError::Unavailable`] if the library, provider or interface is missing. It lists the
    /// providers or interfaces that there are. On verbs, also if the locked-memory limit leaves no
    /// room for the provider's own buffers.
    pub fn libfabric(options: &LibfabricOptions) -> Result<Self, DomainError> {
        let _setup = Setup::begin()?;
        let fabric = Fabric::open(options)?;
        let endpoint = fabric.open_endpoint()?;
        let domain: Arc<dyn Domain> = Libfabric::on(&fabric, Some(&endpoint))?;
        Self::on_endpoint(Arc::new(fabric), domain, endpoint)
    }

    fn beside(fabric: &Arc<Fabric>, domain: &Arc<dyn Domain>) -> Result<Self, TransportError> {
        fabric.check_sharing()?;
        let _setup = Setup::begin()?;
        Ok(Self::on_endpoint(Arc::clone(fabric), Arc::clone(domain), fabric.open_endpoint()?)?)
    }

    /// Call this during a [`Setup`].
    fn on_endpoint(
        fabric: Arc<Fabric>,
        domain: Arc<dyn Domain>,
        endpoint: EndpointObjects,
    ) -> Result<Self, DomainError> {
        let address = address::of(&endpoint)?;
        let shared = (Arc::clone(&fabric), Arc::clone(&domain));

        let entry = fabric.offer.entry();
        let attr = entry.ep_attr();
        // The format's highest set bit is the highest that the provider matches on.
        let tag_bits = attr.mem_tag_format.checked_ilog2().map_or(u64::BITS, |highest| highest + 1);
        let has_rendezvous = entry.has_own_rendezvous();
        Ok(Self {
            backend: Box::new(LibfabricBackend::new(endpoint, entry, &address, &domain)?),
            domain,
            name: entry.provider().into_owned(),
            address,
            network: address::network(entry),
            limits: Limits {
                max_message: attr.max_msg_size,
                max_rma: attr.max_msg_size,
                segments: scatter::limits(entry),
                groups_writes: entry.behaviour().groups_writes,
                tag_bits,
                transmit_queue: entry.tx_attr().size,
                inject_below: match entry
                    .tx_attr()
                    .inject_size
                    .min(entry.behaviour().longest_inject)
                {
                    0 => 0,
                    limit => limit + 1,
                },
                injects_first_send: !entry.behaviour().allocates_at_first_send,
                fragmenting: entry.behaviour().needs_fragments.then(rxm::fragmenting),
                rendezvous_above: match has_rendezvous {
                    true => rxm::rendezvous_threshold(entry.behaviour().needs_fragments),
                    false => usize::MAX,
                },
                // One entry is for acknowledgements.
                receive_queue: entry.rx_attr().size.saturating_sub(has_rendezvous.into()),
                repeats_errors: entry.behaviour().repeats_errors,
                has_wildcards: entry.behaviour().has_wildcards,
                parting: Parting {
                    is_hazardous: entry.behaviour().crashes_over_lost_senders(),
                    needs_handshake: entry.behaviour().needs_peers_early,
                    reuses_addresses: entry.behaviour().sign_of_life == SignOfLife::Listener,
                },
            },
            siblings: Arc::new(move || Self::beside(&shared.0, &shared.1)),
        })
    }
}
