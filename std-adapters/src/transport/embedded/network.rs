//! Networks, and opening ports on them.

use std::fmt;
use std::sync::Arc;

use super::Faults;
use super::domain::{EmbeddedDomain, NAME};
use super::nic::Nic;
use super::packet::Mailbox;
use super::ports::Ports;
use crate::Rank;
use crate::domain::{Domain, DomainError};
use crate::progress::Handle;
use crate::transport::backend::{Limits, Parting};
use crate::transport::segments::SegmentLimits;
use crate::transport::{Endpoint, Transport, TransportError};

/// The narrowest limits among real providers that carry long messages: those of `cxi`. Its queues
/// grow as they must, and it gathers and scatters as tcp does.
const LIMITS: Limits = Limits {
    max_message: u32::MAX as usize,
    max_rma: u32::MAX as usize,
    segments: SegmentLimits::new(4, 4),
    groups_writes: false,
    tag_bits: 48,
    transmit_queue: usize::MAX,
    inject_below: 0,
    injects_first_send: false,
    fragmenting: None,
    rendezvous_above: usize::MAX,
    receive_queue: usize::MAX,
    repeats_errors: false,
    has_wildcards: true,
    parting: Parting { is_hazardous: false, needs_handshake: false, reuses_addresses: false },
};

/// Ports that can reach each other. Clones are the same network.
#[derive(Clone)]
pub struct Network {
    id: u64,
    ports: Arc<Ports>,
}

/// One rank's transport on a [`Network`]. Give it to [`Endpoint::connect`].
#[derive(Debug)]
pub struct Port {
    transport: Transport,
    faults: Faults,
}

impl Network {
    /// A network with no ports. Ports of different networks are unreachable to each other.
    pub fn new() -> Self {
        Self { id: crate::wire::unique_id(), ports: Arc::new(Ports::new()) }
    }

    /// Opens a port, with a domain of its own. It takes one file descriptor. Blocking; allocates.
    pub fn open(&self) -> Result<Port, TransportError> {
        self.open_on(None)
    }

    fn open_on(&self, domain: Option<Arc<EmbeddedDomain>>) -> Result<Port, TransportError> {
        DomainError::check_origin(self.ports.origin, NAME)?;
        let mailbox = Arc::new(Mailbox::new().map_err(|errno| DomainError::Call {
            domain: NAME.into(),
            call: "eventfd",
            code: errno.raw_os_error(),
            meaning: errno.to_string().into(),
            cure: Some("each port takes a file descriptor, so raise `ulimit -n`".into()),
        })?);
        let number = self.ports.add(Arc::clone(&mailbox));
        let faults = Faults::new(Arc::clone(&mailbox));
        let domain = domain.unwrap_or_else(|| Arc::new(EmbeddedDomain::new(faults.clone())));
        let (network, shared) = (self.clone(), Arc::clone(&domain));
        let nic = Nic::new(
            (Arc::clone(&self.ports), number),
            mailbox,
            Arc::clone(&domain),
            faults.clone(),
        );
        let transport = Transport {
            backend: Box::new(nic),
            domain,
            name: NAME.into(),
            address: number.to_le_bytes().into(),
            network: self.id.to_le_bytes().into(),
            limits: LIMITS,
            siblings: Arc::new(move || Ok(network.open_on(Some(Arc::clone(&shared)))?.into())),
        };
        Ok(Port { transport, faults })
    }

    /// Connects a whole job: rank `i` gets a new port, on `engines[i]`. Ranks may share an engine.
    /// Blocking; allocates.
    pub fn connect_all(&self, engines: &[&Handle]) -> Result<Vec<Endpoint>, TransportError> {
        let ports = engines.iter().map(|_| self.open()).collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> = ports.iter().map(|port| port.transport.address()).collect();
        let connect = |((port, engine), rank): ((Port, &&Handle), u32)| {
            Endpoint::with_addresses(engine, port, Rank::new(rank), &addresses)
        };
        ports.into_iter().zip(engines).zip(0..).map(connect).collect()
    }
}

impl Default for Network {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Port {
    /// The handle that makes this port misbehave. It works after the port is connected.
    pub fn faults(&self) -> Faults {
        self.faults.clone()
    }

    /// The domain that the port's buffers must be registered with.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        self.transport.domain()
    }

    /// Lowers the longest message, as on `efa-direct`, and has longer reads and writes go in pieces.
    #[must_use]
    pub fn with_max_message_len(mut self, len: std::num::NonZeroUsize) -> Self {
        self.transport.limits.max_message = len.get().min(LIMITS.max_message);
        self.transport.limits.max_rma = len.get().min(LIMITS.max_rma);
        self
    }
}

impl From<Port> for Transport {
    fn from(port: Port) -> Self {
        port.transport
    }
}
