//! NCCL's one-way connections, any number of which share a peer.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use pinlane::buffer::View;
use pinlane::progress::{Direction, Lane, OpError, Options, Refusal, Ticket};
use pinlane::transport::{RecvAnyOp, SendOp, Tag};

use crate::abi::{MAX_REQUESTS, Status};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::lock;
use crate::network::{Network, Peer};
use crate::registration::Registration;
use crate::request::{Part, Request, State};
use crate::stream::Stream;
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
        let greeting = lane.submit(endpoint.recv_any(channel.greeting(), View::empty()))?;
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
        let (peer, network) = (self.network.peer(source), Arc::clone(&self.network));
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

impl Transfer<'_> {
    fn part(&self, state: State) -> Part {
        Part { state, registration: self.registration.map_or(0, |lent| ptr::from_ref(lent).addr()) }
    }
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
    streams: HashMap<Tag, Stream>,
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
        let posting =
            Mutex::new(Posting { tags: Tags::new(channel), streams: HashMap::new(), next: 0 });
        Self { lane, requests, posting, greeting: None, peer, network }
    }

    /// It need not wait: sends wait for the listener's engine, and fail if the listener has died.
    pub(crate) fn connect(network: Arc<Network>, handle: &Handle) -> Result<Self> {
        let (endpoint, (number, address)) = (&network.endpoint, handle.read()?);
        let channel = Channel::new(number, endpoint)?;
        let lane = endpoint.engine().independent_lane(Direction::Send);
        let peer = network.add_peer(address)?;
        let greeting = endpoint.send(peer.rank, channel.greeting(), View::empty());
        let greeting = Some(lane.submit(greeting)?);
        Ok(Self { greeting, ..Self::new(network, peer, channel, lane) })
    }

    /// `None` if there is no room yet.
    pub(crate) fn send(&self, transfer: &Transfer<'_>) -> Result<Option<&Request>> {
        self.post(Direction::Send, |Posting { tags, streams, .. }, parts| {
            let (view, tags) = (self.view(transfer)?, tags.fold(transfer.tag)?);
            let stream =
                streams.entry(tags.data).or_insert_with(|| Stream::new(self.lane.engine()));
            let send = self.network.endpoint.send(self.peer.rank, tags.data, view);
            let sending = stream.submit(send.with_credit(tags.credits));
            Ok(sending.map(|sending| parts.push(transfer.part(State::Sending(sending)))))
        })
    }

    /// Posts all of `transfers` as one request, or none if there is no room yet.
    pub(crate) fn receive<'a>(
        &self,
        transfers: impl Iterator<Item = Transfer<'a>>,
    ) -> Result<Option<&Request>> {
        self.post(Direction::Receive, |Posting { tags, .. }, parts| {
            // An early return drops the batch, so that none of its ops starts.
            let mut batch = self.lane.engine().batch();
            for transfer in transfers {
                let (view, tags) = (self.view(&transfer)?, tags.fold(transfer.tag)?);
                let receive = self.network.endpoint.recv(self.peer.rank, tags.data, view);
                match batch.push(&self.lane, receive.with_credit(tags.credits)) {
                    Ok(ticket) => parts.push(transfer.part(State::Receiving(ticket))),
                    Err(refused) => return Ok(Err(refused.into())),
                }
            }
            Ok(batch.commit())
        })
    }

    /// Has `submit` fill a free request. Its outer error is NCCL's, and its inner one the engine's.
    fn post(
        &self,
        direction: Direction,
        submit: impl FnOnce(&mut Posting, &mut Vec<Part>) -> Result<std::result::Result<(), Refusal>>,
    ) -> Result<Option<&Request>> {
        if direction != self.lane.direction() {
            return Err(Status::InvalidArgument.because("the comm goes the other way"));
        }
        let posting = &mut *lock(&self.posting);
        let mut order = (posting.next..self.requests.len()).chain(0..posting.next);
        let Some((index, mut parts)) = order.find_map(|at| Some((at, self.requests[at].claim()?)))
        else {
            return Ok(None);
        };
        let outcome = submit(posting, &mut parts);
        if !matches!(outcome, Ok(Ok(()))) {
            parts.clear();
        }
        posting.next = index + 1;
        match outcome? {
            Ok(()) => Ok(Some(&self.requests[index])),
            Err(Refusal::Full { .. }) => Ok(None),
            Err(refusal) => Err(refusal.into()),
        }
    }

    fn view(&self, &Transfer { address, size, registration, .. }: &Transfer<'_>) -> Result<View> {
        if size == 0 {
            return Ok(View::empty());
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
        let left = || deadline.saturating_duration_since(Instant::now());
        let flush = self.network.endpoint.flush(self.peer.rank);
        let mut flush = self.lane.submit_with(flush, Options::new().wait_for_room(left()))?;
        match flush.wait(left()) {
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
