//! Closes an endpoint if the provider would survive that, and otherwise leaves it open for good.
//!
//! Peers learn of our going only from the close, so bytes that are on their way in get a moment to
//! arrive. An endpoint that is left open is never polled again.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use pinlane_libfabric_sys as sys;

use super::neighbours::Neighbours;
use crate::domain::DomainError;
use crate::domain::libfabric::{Arrival, Closing, EndpointObjects};

/// How long closing waits for bytes that have begun to arrive. The engine does nothing else then.
const GRACE: Duration = Duration::from_millis(100);

/// It polls at least this often too, so that losing the processor for a while leaks nothing.
const FEWEST_POLLS: u32 = 1024;

/// Peers are taken to have stopped sending once nothing has come for this long.
const SILENCE: Duration = Duration::from_millis(10);

/// tcp gives a longer early message an allocation of its own.
const TCP_BUFFER_LEN: usize = 16 << 10;

/// How many reads and receives the provider has.
#[derive(Debug, Default)]
pub(super) struct Inbound {
    reads: usize,
    receives: usize,
}

impl Inbound {
    #[inline]
    pub(super) fn count_read(&mut self) {
        self.reads += 1;
    }

    #[inline]
    pub(super) fn count_receive(&mut self) {
        self.receives += 1;
    }

    /// Takes the flags of a completion or error entry that has a context.
    #[inline]
    pub(super) fn count_ended(&mut self, flags: u64) {
        if flags & sys::FI_RECV != 0 {
            self.receives = self.receives.saturating_sub(1);
        } else if flags & sys::FI_READ != 0 {
            self.reads = self.reads.saturating_sub(1);
        }
    }
}

/// After an error, the provider or a peer may still use the transfers that are `pending`.
pub(super) fn close(
    objects: EndpointObjects,
    neighbours: Option<Neighbours>,
    inbound: Inbound,
    pending: bool,
) -> Result<(), DomainError> {
    let (caller, closing) = (Arc::clone(objects.ep.caller()), objects.behaviour.closing);
    if caller.is_inherited() {
        // The provider's state is a copy, which the child never runs, so nothing uses its buffers.
        return Ok(());
    }
    let mut probe = Box::<sys::fi_context2>::default();
    if let Closing::CrashesOver(arrivals) = closing {
        let inbound = if pending { inbound } else { Inbound::default() };
        let deadline = Instant::now() + GRACE;
        let mut drain = Drain { objects: &objects, inbound, probe: &mut probe, deadline, polls: 0 };
        if let Some(&arrival) = arrivals.iter().find(|&&arrival| drain.finish(arrival).is_err()) {
            mem::forget((objects, probe));
            let what = match arrival {
                Arrival::Read => "a read",
                Arrival::Receive => "a receive",
                Arrival::EarlyLong => "an early message",
                Arrival::Unpolled => "a stream of messages",
            };
            return Err(caller.unsupported(format!(
                "closing over {what} that may have partly arrived; the endpoint stays open"
            )));
        }
    }
    drop(neighbours);
    // Bound regions and neighbours hold the endpoint too. The last of them closes it.
    let closed = Arc::into_inner(objects.ep).map(|ep| ep.close()).transpose()?.is_some();
    if pending && (closing == Closing::PeersKeepCopying || !closed) {
        return Err(caller.unsupported("withdrawing the transfers that are pending"));
    }
    Ok(())
}

/// The provider may be in the middle of an arrival.
struct InDoubt;

struct Drain<'a> {
    objects: &'a EndpointObjects,
    inbound: Inbound,
    /// The provider's scratch while we look for early messages.
    probe: &'a mut sys::fi_context2,
    deadline: Instant,
    polls: u32,
}

/// A completion or an error entry.
struct Ended {
    context: *mut c_void,
    /// The length, or the positive code.
    result: Result<usize, i32>,
}

impl Drain<'_> {
    fn finish(&mut self, arrival: Arrival) -> Result<(), InDoubt> {
        match arrival {
            Arrival::Read => {
                while self.inbound.reads > 0 {
                    self.poll()?;
                }
            }
            Arrival::Receive => {
                while self.inbound.receives > 0 {
                    self.poll()?;
                }
            }
            // Receiving one whose connection broke would read freed memory.
            Arrival::EarlyLong => {
                while let Some(len) = self.claim_early_message()? {
                    if len > TCP_BUFFER_LEN {
                        return Err(InDoubt);
                    }
                }
            }
            // An early message makes no completion, so only claiming it shows that it came.
            Arrival::Unpolled => {
                let mut last_arrival = Instant::now();
                loop {
                    let is_silent = last_arrival.elapsed() >= SILENCE;
                    match self.claim_early_message()? {
                        Some(_) => last_arrival = Instant::now(),
                        None if is_silent => break,
                        None => thread::sleep(SILENCE / 4),
                    }
                }
            }
        }
        Ok(())
    }

    /// Takes the oldest early message out of matching, and gives its length.
    fn claim_early_message(&mut self) -> Result<Option<usize>, InDoubt> {
        let (ep, context) = (&self.objects.ep, ptr::from_mut(self.probe).cast());
        let message = sys::fi_msg_tagged {
            addr: sys::FI_ADDR_UNSPEC,
            ignore: u64::MAX,
            context,
            ..Default::default()
        };
        let flags = sys::FI_PEEK | sys::FI_CLAIM | sys::FI_COMPLETION;
        // SAFETY: the endpoint is enabled, and there are no bytes. Unless the result comes, `close`
        // leaks the probe.
        let posted = ep
            .caller()
            .call("fi_trecvmsg", || unsafe { sys::fi_trecvmsg(ep.as_ptr(), &message, flags) as _ });
        posted.map_err(|_| InDoubt)?;
        loop {
            match self.poll()?.filter(|ended| ended.context == context).map(|ended| ended.result) {
                Some(Ok(len)) => return Ok(Some(len)),
                Some(Err(sys::FI_ENOMSG)) => return Ok(None),
                Some(Err(_)) => return Err(InDoubt),
                None => {}
            }
        }
    }

    /// Makes progress, and reads one entry. Its op hears only that the endpoint has closed.
    fn poll(&mut self) -> Result<Option<Ended>, InDoubt> {
        self.polls += 1;
        let is_late = Instant::now() > self.deadline;
        if is_late && self.polls > FEWEST_POLLS {
            return Err(InDoubt);
        }
        let cq = &self.objects.cq;
        let (mut entry, mut error) =
            (sys::fi_cq_tagged_entry::default(), sys::fi_cq_err_entry::default());
        let turn = cq.caller().turn();
        // SAFETY: the queue is open, and this has room for one entry.
        let count = unsafe { sys::fi_cq_read(cq.as_ptr(), (&raw mut entry).cast(), 1) };
        // SAFETY: the queue is open, and the entry is zeroed, with room for later releases.
        let mut read_error = || unsafe { sys::fi_cq_readerr(cq.as_ptr(), &mut error, 0) } == 1;
        let (flags, ended) = if count == 1 {
            (entry.flags, Ended { context: entry.op_context, result: Ok(entry.len) })
        } else if count == -(sys::FI_EAVAIL as isize) && read_error() {
            let result = Err(error.err.saturating_abs());
            (error.flags, Ended { context: error.op_context, result })
        } else {
            drop(turn);
            if !is_late {
                thread::yield_now();
            }
            return Ok(None);
        };
        if !ended.context.is_null() && ended.context != ptr::from_mut(self.probe).cast() {
            self.inbound.count_ended(flags);
        }
        Ok(Some(ended))
    }
}
