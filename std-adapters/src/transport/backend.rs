//! What a transport must do. Ranks, tags, bounds, rights and buffer custody are checked above it.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::TransportError;
use super::segments::{SegmentLimits, Segments, SegmentsPtr};
use crate::buffer::Region;
use crate::domain::{Domain, DomainId};
use crate::memory::{MemoryKind, Span};

/// An open transport that does not know its peers yet. Give it to
/// [`Endpoint::connect`](super::Endpoint::connect) or [`Endpoint::open`](super::Endpoint::open).
pub struct Transport {
    pub(super) backend: Box<dyn Backend>,
    pub(super) domain: Arc<dyn Domain>,
    /// The provider's name, or "embedded".
    pub(super) name: String,
    /// What peers pass to [`Backend::add_peer`].
    pub(super) address: Vec<u8>,
    /// Equal for two transports exactly when they can reach each other: the same provider, and for
    /// shared memory the same host.
    pub(super) network: Vec<u8>,
    pub(super) limits: Limits,
    pub(super) siblings: Siblings,
}

/// Opens more transports on one domain.
pub(super) type Siblings = Arc<dyn Fn() -> Result<Transport, TransportError> + Send + Sync>;

impl Transport {
    /// Opens another transport on this one's domain. Buffers, pools and keys serve both, and either
    /// may close first. Blocking; allocates.
    ///
    /// # Errors
    ///
    /// If the provider binds each registration to one endpoint (`FI_MR_ENDPOINT`), as cxi does, or
    /// cannot open another.
    pub fn sibling(&self) -> Result<Self, TransportError> {
        (self.siblings)()
    }

    /// The domain that its buffers must be registered with.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    /// The provider's name, or `embedded`.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The longest send. Longer ones are refused.
    pub(super) max_message: usize,
    /// The longest read or write. Longer ones are posted in pieces.
    pub(super) max_rma: usize,
    /// How many ranges one read or write can gather and scatter.
    pub(super) segments: SegmentLimits,
    /// Whether a write's delivery shows that of the writes posted just before it, with no poll or
    /// refusal in between.
    pub(super) groups_writes: bool,
    /// How many low bits of a tag the provider matches on.
    pub(super) tag_bits: u32,
    /// How many entries the provider's transmit queue has, for all peers together.
    pub(super) transmit_queue: usize,
    /// Sends of host memory that are shorter than this can be injected.
    pub(super) inject_below: usize,
    /// Whether the first send to a peer may be. Where not, the provider sets up for the others then.
    pub(super) injects_first_send: bool,
    /// `None` if every message is sent whole.
    pub(super) fragmenting: Option<Fragmenting>,
    /// A longer send of host memory goes by [`Backend::post_rendezvous`], if its peer knows how.
    pub(super) rendezvous_above: usize,
    /// How many receives the provider holds at once.
    pub(super) receive_queue: usize,
    /// Whether a failed transfer's context can be reported again, and so must never be reused.
    pub(super) repeats_errors: bool,
    /// Whether a receive may ignore tag bits.
    pub(super) has_wildcards: bool,
    pub(super) parting: Parting,
}

/// What an open endpoint must look out for when it or a peer goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parting {
    /// A message whose sender has gone, or is just going, can crash its receiver.
    pub(super) is_hazardous: bool,
    /// Closing before a peer has answered our first transmit can crash that peer.
    pub(super) needs_handshake: bool,
    /// A later endpoint can take a dead peer's address, and is then seen as that peer's sign of life.
    pub(super) reuses_addresses: bool,
}

/// Which messages are sent in fragments. Each fragment takes an entry of the transmit queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fragmenting {
    /// The length of each fragment but the last.
    pub(super) len: usize,
    /// A longer message goes whole, once its receive is posted.
    pub(super) longest_message: usize,
}

impl Fragmenting {
    #[inline]
    pub(super) fn applies_to(self, len: usize) -> bool {
        self.len < len && len <= self.longest_message
    }
}

/// What a fragment carries as completion data. It has 32 bits, which is all that verbs promises.
///
/// ```text
/// | number of the message: 26 | position: 5 | is the last: 1 |
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FragmentMark(pub(super) u32);

impl FragmentMark {
    /// Position 0 never follows a fragment, so this ends a message as broken.
    pub(super) const ABORT: Self = Self(1);
    const POSITIONS: u32 = 32;
    const PER_MESSAGE: u32 = 2 * Self::POSITIONS;

    /// Tells apart the fragmented messages that one rank has under way. It wraps.
    pub(super) fn message(self) -> u32 {
        self.0 / Self::PER_MESSAGE
    }

    pub(super) fn is_last(self) -> bool {
        self.0 % 2 == 1
    }

    /// The first fragment's mark of the message after this one.
    pub(super) fn next_message(self) -> Self {
        Self((self.message() + 1).wrapping_mul(Self::PER_MESSAGE))
    }

    /// The mark of the fragment after this one. Positions wrap to 1.
    pub(super) fn next_fragment(self, is_last: bool) -> Self {
        let position = self.0 % Self::PER_MESSAGE / 2 % (Self::POSITIONS - 1) + 1;
        Self(self.message() * Self::PER_MESSAGE + position * 2 + u32::from(is_last))
    }
}

/// The completion data of the empty message that stands for a long one, and of its acknowledgement.
///
/// ```text
/// | length of the message: 38 | its number: 26 |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReadyToSend(pub(super) u64);

impl ReadyToSend {
    /// No other message has this tag's top bit, where there is a rendezvous.
    pub(super) const ACKNOWLEDGEMENT_TAG: u64 = u64::MAX;
    const NUMBER_BITS: u32 = 26;
    /// From this length on, it is wider than any [`FragmentMark`].
    pub(super) const SHORTEST: usize = 1 << (u32::BITS - Self::NUMBER_BITS);
    pub(super) const LONGEST: u64 = u64::MAX >> Self::NUMBER_BITS;

    /// It keeps the low bits of `number`.
    pub(super) fn new(number: u32, len: usize) -> Self {
        Self((len as u64) << Self::NUMBER_BITS | u64::from(number % (1 << Self::NUMBER_BITS)))
    }

    pub(super) fn number(self) -> u32 {
        self.0 as u32 % (1 << Self::NUMBER_BITS)
    }

    pub(super) fn len(self) -> usize {
        usize::try_from(self.0 >> Self::NUMBER_BITS).unwrap_or(usize::MAX)
    }

    /// The key of the bytes. An endpoint that has taken over a dead sender's port refuses it.
    pub(super) fn key(self, sender: DomainId) -> u64 {
        self.0 ^ sender.0
    }
}

/// What a message carries as completion data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Fragment(FragmentMark),
    Ready(ReadyToSend),
}

impl Mark {
    pub(super) fn from_data(data: u64) -> Self {
        u32::try_from(data)
            .map_or(Self::Ready(ReadyToSend(data)), |data| Self::Fragment(FragmentMark(data)))
    }

    pub(super) fn data(self) -> u64 {
        match self {
            Self::Fragment(mark) => mark.0.into(),
            Self::Ready(ready) => ready.0,
        }
    }
}

/// A backend's own number for a peer, such as an `fi_addr_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PeerAddress(pub(super) u64);

impl PeerAddress {
    /// That of a peer which the backend refused. Only receives, which ignore it, are posted with it.
    pub(super) const NONE: Self = Self(u64::MAX);

    pub(super) fn is_none(self) -> bool {
        self == Self::NONE
    }
}

/// Which side makes the first contact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Starter {
    Us,
    /// A message has come from it.
    Peer,
}

/// The provider's scratch for one transfer. It neither moves nor is reused until the transfer's
/// completion has been reported or the backend has closed.
#[repr(C)]
pub(super) struct ProviderContext {
    /// Room for `struct fi_context2`.
    pub(super) scratch: UnsafeCell<[*mut c_void; 8]>,
    pub(super) slot: u32,
    /// For the backend to note the longest length that the completion may report.
    pub(super) capacity: Cell<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    /// The tag holds the source rank, so matching on it alone is enough.
    Send { tag: u64 },
    /// From any address, with the tag's `ignore` bits left out of the match.
    Receive { tag: u64, ignore: u64 },
    /// As many bytes as the local ones, or as the segments hold. That is not 0.
    Read(Remote),
    /// As `Read`. It asks for completion only once the bytes have been delivered.
    Write(Remote),
}

/// Where a read or write starts, in the provider's own terms.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remote {
    pub(super) address: u64,
    pub(super) key: u64,
    /// Which bytes move, on both sides, if not all the local ones.
    pub(super) segments: Option<SegmentsPtr>,
}

/// The local bytes of a transfer. It borrows nothing, since a region may move while its bytes stay.
#[derive(Clone, Copy, Debug)]
pub(super) struct Local {
    pub(super) bytes: Span,
    /// All that was registered with them.
    pub(super) whole: Span,
    /// Whether nobody else can be copying them, so that `memcpy` will do.
    pub(super) is_exclusive: bool,
    /// From the registration with this backend's domain; null for an empty region.
    pub(super) descriptor: *mut c_void,
}

// SAFETY: it is only a description, and a descriptor belongs to no thread.
unsafe impl Send for Local {}

impl Local {
    /// No bytes, which need no registration.
    pub(super) const NONE: Self = {
        let bytes = Span::new(ptr::dangling_mut(), 0, MemoryKind::Host);
        Self { bytes, whole: bytes, is_exclusive: true, descriptor: ptr::null_mut() }
    };

    #[inline]
    pub(super) fn within(
        region: &Region,
        offset: usize,
        len: usize,
        descriptor: *mut c_void,
    ) -> Self {
        let bytes = Span::new(region.address().wrapping_add(offset), len, region.kind());
        Self {
            bytes,
            whole: region.reach_of(bytes),
            is_exclusive: region.is_exclusive(),
            descriptor,
        }
    }

    /// The `len` bytes at `offset`.
    pub(super) fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.bytes.len(), "a fragment outside its message");
        let bytes = Span::new(self.bytes.address().wrapping_add(offset), len, self.bytes.kind());
        Self { bytes, ..*self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Request<'a> {
    pub(super) action: Action,
    pub(super) peer: PeerAddress,
    pub(super) local: &'a Local,
    /// For a send, what the receiver's completion will carry.
    pub(super) mark: Option<Mark>,
    pub(super) context: NonNull<ProviderContext>,
}

impl Request<'_> {
    /// # Safety
    ///
    /// The request is being posted.
    #[inline]
    pub(super) unsafe fn segments(&self) -> Option<&Segments> {
        let (Action::Read(remote) | Action::Write(remote)) = self.action else { return None };
        // SAFETY: the op keeps them until a post has taken them, and does not run meanwhile.
        remote.segments.map(|segments| unsafe { segments.0.as_ref() })
    }
}

/// What a backend can find out about a peer without the peer's help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Liveness {
    /// Its endpoint exists, though it may be stopped.
    Alive,
    /// Its endpoint has gone for good.
    Dead,
    /// Ask again soon.
    Checking,
    /// There is no way to tell.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Posted {
    /// The device owns the bytes until `poll` reports the context.
    Pending,
    /// The bytes were injected. No completion follows.
    Complete,
    /// Nothing was queued: poll, then try again.
    Again,
}

#[derive(Debug)]
pub(super) struct Completion {
    pub(super) context: NonNull<ProviderContext>,
    /// For a receive, the length of the message; otherwise the number is ignored. Use `Truncated`
    /// (with any capacity), `Cancelled`, `PeerLost` and `RemoteAccess` where they apply.
    pub(super) result: Result<usize, TransportError>,
    /// For a receive, the [`Request::mark`] of the send that it matched.
    pub(super) mark: Option<Mark>,
    /// For a receive that has a message, even a truncated one, the message's tag.
    pub(super) tag: u64,
}

#[derive(Debug)]
pub(super) enum Rest<'a> {
    /// There is work: poll again.
    NotYet,
    /// This descriptor becomes readable when there is.
    UntilReadable(BorrowedFd<'a>),
    /// There is no descriptor to wait on.
    Briefly,
}

/// One endpoint, used by one thread at a time. Nothing here allocates or locks once warm.
///
/// # Safety
///
/// `poll` reports a context once for each pending post of it and no other, and from then on, or once `close`
/// has succeeded, the device touches neither the context nor the bytes.
pub(super) unsafe trait Backend: Send + 'static {
    /// Whether this peer must be entered before the first `poll`, rather than on first use.
    fn is_wanted_early(&self, _address: &[u8]) -> bool {
        false
    }

    /// Called once all of those have been entered.
    fn greet_early_peers(&mut self) {}

    /// Prepares for peers that come and go, and adds to `network` whatever they must share too.
    fn become_open(&mut self, _network: &mut Vec<u8>) {}

    /// Enters a peer in the address vector, with bytes that came from that peer. An open endpoint
    /// may enter one address several times.
    fn add_peer(&mut self, address: &[u8], starter: Starter)
    -> Result<PeerAddress, TransportError>;

    /// Ends, through `poll`, those of a peer's transfers that the device can let go of.
    fn abandon_transfers(&mut self, _peer: PeerAddress) {}

    /// Undoes one `add_peer`, whose transfers have all been reported. `is_dead` says that the
    /// peer's endpoint has gone.
    fn remove_peer(&mut self, peer: PeerAddress, is_dead: bool);

    /// Has `close` leave whatever peers need in order to find this endpoint.
    fn outlive_close(&mut self) {}

    /// Starts a transfer. After an error, nothing was queued, and only this transfer has failed.
    ///
    /// # Safety
    ///
    /// On `Pending`, the caller keeps the bytes registered, and both them and the context
    /// untouched, until the completion is reported or `close` succeeds.
    unsafe fn post(&mut self, request: &Request<'_>) -> Result<Posted, TransportError>;

    /// Starts a send whose receiver gets a [`ReadyToSend`], and reads the bytes. It completes when that
    /// is acknowledged. Only a backend that sets [`Limits::rendezvous_above`] is asked.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    unsafe fn post_rendezvous(&mut self, request: &Request<'_>) -> Result<Posted, TransportError> {
        // SAFETY: the same contract.
        unsafe { self.post(request) }
    }

    /// Ends the rendezvous sends that `is_lost` picks, whose peer is dead and will not acknowledge
    /// them: through `report` if the device has let go, and otherwise through `poll` once it has.
    /// It is not called while more transmits are posted than [`Limits::transmit_queue`].
    fn recall_rendezvous(
        &mut self,
        _is_lost: &dyn Fn(NonNull<ProviderContext>) -> bool,
        _report: &mut dyn FnMut(Completion),
    ) {
    }

    /// Sends by copying, with no context and no completion. Only a backend that sets
    /// [`Limits::inject_below`] is asked.
    ///
    /// # Safety
    ///
    /// `bytes` is host memory that can be read for the length of the call.
    unsafe fn inject(
        &mut self,
        _peer: PeerAddress,
        _tag: u64,
        _bytes: Span,
    ) -> Result<Posted, TransportError> {
        Ok(Posted::Again)
    }

    /// Makes progress, reports a batch of completions, and says whether anything happened. An error
    /// is fatal to the endpoint.
    fn poll(&mut self, report: &mut dyn FnMut(Completion)) -> Result<bool, TransportError>;

    /// Asks for a pending transfer to end early. Its completion is still reported, or never.
    fn cancel(&mut self, context: NonNull<ProviderContext>);

    /// Looks for a peer that has failed a transfer or gone silent. It does not block.
    fn liveness(&mut self, _peer: PeerAddress) -> Liveness {
        Liveness::Unknown
    }

    /// Says how the caller may sleep, now that `poll` has found nothing.
    fn prepare_sleep(&mut self) -> Rest<'_>;

    /// Closes the endpoint; only `drop` follows. After an error the device may still use pending
    /// transfers, so the caller leaks their buffers and contexts. `pending` says if there are any.
    fn close(&mut self, pending: bool) -> Result<(), TransportError>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_stay_in_their_message_and_never_come_back_to_the_first_position() {
        let first = FragmentMark(u32::MAX).next_message().next_message();
        let marks = std::iter::successors(Some(first), |mark| Some(mark.next_fragment(false)));
        for mark in marks.skip(1).take(100) {
            assert_eq!((mark.message(), mark.is_last()), (1, false));
            assert!(mark != first && mark.next_fragment(true).is_last());
        }
        assert_ne!(FragmentMark::default().next_fragment(true), FragmentMark::ABORT);
    }

    #[test]
    fn completion_data_tells_a_fragment_from_a_long_message_of_any_length() {
        let fragment = Mark::Fragment(FragmentMark(u32::MAX));
        assert_eq!(Mark::from_data(fragment.data()), fragment);
        for (number, len) in [(0, ReadyToSend::SHORTEST), (u32::MAX, ReadyToSend::LONGEST as usize)]
        {
            let ready = ReadyToSend::new(number, len);
            assert_eq!(Mark::from_data(Mark::Ready(ready).data()), Mark::Ready(ready));
            assert_eq!((ready.number(), ready.len()), (number >> 6, len));
        }
    }
}
