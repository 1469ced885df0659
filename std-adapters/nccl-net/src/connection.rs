//! NCCL's one-way connections, any number of which share a peer.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use pinlane::buffer::View;
use pinlane::progress::{Direction, Lane, OpError, Refusal, Ticket};
use pinlane::transport::{RecvAnyOp, SendOp};

use crate::abi::{MAX_REQUESTS, Status};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::lock;
use crate::network::{Network, Peer};
use crate::registration::Registration;
use crate::request::{Part, Request, State};
use crate::tags::{Channel, Tags};

/// The most buffers of one receive.
pub(crate) const MAX_GROUP: usize = 8;

/// Waits for the empty message with which a sender greets its channel, and so learns who that is.
pub(crate) struct Listener {
    channel: Channel,
    /// `None` once it has accepted.
    greeting: Option<Ticket<RecvAnyOp<View>>>,
    lane: Lane,
    _listening: Arc<()>,
    network: Arc<Network>,
}

impl Listener {
    pub(crate) fn new(network: Arc<Network>) -> Result<(Self, Handle)> {
        let (endpoint, (channel, _listening)) = (&network.endpoint, network.start_listening()?);
        let lane = endpoint.engine().independent_lane(Direction::Receive);
        let greeting = lane.submit(endpoint.recv_any(channel.greeting(), network.empty.clone()))?;
        let handle = Handle::new(channel.number, endpoint.address());
        Ok((Self { channel, greeting: Some(greeting), lane, _listening, network }, handle))
    }

    pub(crate) fn accept(&mut self) -> Result<Option<Connection>> {
        let spent = || Status::InvalidArgument.because("the listener has accepted already");
        let Some(outcome) = self.greeting.as_mut().ok_or_else(spent)?.try_wait() else {
            return Ok(None);
        };
        self.greeting = None;
        let source = outcome.map_err(OpError::from)?.source().expect("it has taken a message");
        let (peer, network) = (self.network.peer(|| Ok(source))?, Arc::clone(&self.network));
        Ok(Some(Connection::new(network, peer, self.channel, self.lane.clone())))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.greeting.iter().for_each(Ticket::cancel);
    }
}

/// One buffer of a send or a receive, as NCCL names it.
pub(crate) struct Transfer<'a> {
    pub(crate) address: *mut u8,
    pub(crate) size: c_int,
    pub(crate) tag: c_int,
    pub(crate) registration: Option<&'a Registration>,
}

pub(crate) struct Connection {
    lane: Lane,
    requests: Box<[Request]>,
    /// Only NCCL's progress thread takes this lock.
    posting: Mutex<Posting>,
    greeting: Option<Ticket<SendOp<View>>>,
    peer: Arc<Peer>,
    pub(crate) network: Arc<Network>,
}

struct Posting {
    tags: Tags,
    /// Where to look first for a free request.
    next: usize,
}

impl Connection {
    fn new(network: Arc<Network>, peer: Arc<Peer>, channel: Channel, lane: Lane) -> Self {
        let (count, parts) = match lane.direction() {
            Direction::Send => (MAX_REQUESTS * MAX_GROUP, 1),
            Direction::Receive => (MAX_REQUESTS, MAX_GROUP),
        };
        let requests = (0..count).map(|_| Request::with_room_for(parts)).collect();
        let posting = Mutex::new(Posting { tags: Tags::new(channel), next: 0 });
        Self { lane, requests, posting, greeting: None, peer, network }
    }

    /// It need not wait: sends queue behind the greeting, and fail if the listener has died.
    pub(crate) fn connect(network: Arc<Network>, handle: &Handle) -> Result<Self> {
        let (endpoint, (number, address)) = (&network.endpoint, handle.read()?);
        let channel = Channel::new(number, endpoint)?;
        let peer = network.peer(|| Ok(endpoint.add_peer(address)?))?;
        let lane = endpoint.engine().independent_lane(Direction::Send);
        let greeting = endpoint.send(peer.rank, channel.greeting(), network.empty.clone());
        let greeting = Some(lane.submit(greeting)?);
        Ok(Self { greeting, ..Self::new(network, peer, channel, lane) })
    }

    /// Posts all of `transfers` as one request, or none if there is no room yet.
    pub(crate) fn post<'a>(
        &self,
        direction: Direction,
        transfers: impl Iterator<Item = Transfer<'a>>,
    ) -> Result<Option<&Request>> {
        if direction != self.lane.direction() {
            return Err(Status::InvalidArgument.because("the comm goes the other way"));
        }
        let Posting { tags, next } = &mut *lock(&self.posting);
        let mut order = (*next..self.requests.len()).chain(0..*next);
        let Some((index, mut parts)) = order.find_map(|at| Some((at, self.requests[at].claim()?)))
        else {
            return Ok(None);
        };
        match self.submit(transfers, tags, &mut parts) {
            Ok(true) => *next = index + 1,
            outcome => {
                parts.clear();
                return outcome.map(|_| None);
            }
        }
        Ok(Some(&self.requests[index]))
    }

    /// Says whether the engine had room. An early return drops the batch, so that no op starts.
    fn submit<'a>(
        &self,
        transfers: impl Iterator<Item = Transfer<'a>>,
        tags: &mut Tags,
        parts: &mut Vec<Part>,
    ) -> Result<bool> {
        let mut batch = self.lane.engine().batch();
        let (endpoint, lane, rank) = (&self.network.endpoint, &self.lane, self.peer.rank);
        for transfer in transfers {
            let (view, tag) = (self.view(&transfer)?, tags.fold(transfer.tag)?);
            let pushed = match lane.direction() {
                Direction::Send => {
                    let send = endpoint.send(rank, tag, view);
                    batch.push(lane, send).map(State::Sending).map_err(Refusal::from)
                }
                Direction::Receive => {
                    let receive = endpoint.recv(rank, tag, view);
                    batch.push(lane, receive).map(State::Receiving).map_err(Refusal::from)
                }
            };
            if let Err(Refusal::Full { .. }) = pushed {
                return Ok(false);
            }
            let registration = transfer.registration.map_or(0, |to| ptr::from_ref(to).addr());
            parts.push(Part { state: pushed?, registration });
        }
        batch.commit()?;
        Ok(true)
    }

    fn view(&self, &Transfer { address, size, registration, .. }: &Transfer<'_>) -> Result<View> {
        if size == 0 {
            return Ok(self.network.empty.clone());
        }
        let len = usize::try_from(size).ok();
        registration.zip(len).and_then(|(lent, len)| lent.view(address, len)).ok_or_else(|| {
            let reason = format!("{size} bytes at {address:p} are not within their mhandle");
            Status::InvalidArgument.because(reason)
        })
    }

    /// Aborts the requests that use the registration, and waits for the provider to let go of them.
    #[allow(clippy::boxed_local, reason = "requests know it by its address")]
    pub(crate) fn deregister(&self, registration: Box<Registration>) -> Result {
        let address = ptr::from_ref(&*registration).addr();
        self.requests.iter().for_each(|request| request.abort(|part| part.registration == address));
        registration.end(self.network.patience_with(&self.peer))
    }

    pub(crate) fn close(mut self) -> Result {
        self.requests.iter().for_each(|request| request.abort(|_| true));
        let outcome = self.flush(self.network.patience_with(&self.peer));
        let network = Arc::clone(&self.network);
        drop(self);
        network.remove_departed_peers();
        outcome
    }

    /// Waits until the peer has our completed sends, and our word that its own have arrived. Until
    /// then they may be in our provider's queues, which the last comm closes.
    fn flush(&mut self, patience: Duration) -> Result {
        let deadline = Instant::now() + patience;
        // If this fails, so does the flush.
        let _ = self.greeting.as_mut().map(|greeting| greeting.wait(patience));
        let mut flush = self.lane.submit(self.network.endpoint.flush(self.peer.rank))?;
        match flush.wait(deadline.saturating_duration_since(Instant::now())) {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(failure)) => match Error::from(failure.error) {
                // NCCL's ranks close with no barrier, so the peer may simply have been first.
                Error { status: Status::RemoteError, .. } => Ok(()),
                error => Err(error),
            },
            Err(_) => {
                *lock(&self.peer.overdue) = Some(flush);
                mem::forget(Arc::clone(&self.network));
                Err(Status::RemoteError.because(format_args!(
                    "the peer has not answered in {patience:?}; the endpoint stays open until \
                     this process exits, so that what was sent can still arrive"
                )))
            }
        }
    }
}
