//! One send, or a group of receives, from its posting until NCCL has seen it end.

use std::sync::{Mutex, MutexGuard};

use pinlane::buffer::View;
use pinlane::progress::Ticket;
use pinlane::transport::{RecvOp, WithCredit};

use crate::abi::Status;
use crate::error::Result;
use crate::lock;
use crate::stream::Sending;

/// It has no parts while it is free. Only an abort, from NCCL's other thread, contends for the lock.
pub(crate) struct Request(Mutex<Vec<Part>>);

pub(crate) struct Part {
    pub(crate) state: State,
    /// The address of the registration that its buffer is a view of.
    pub(crate) registration: usize,
}

pub(crate) enum State {
    Sending(Sending),
    Receiving(Ticket<WithCredit<RecvOp<View>>>),
    /// With the length of the message. The view has gone.
    Ended(Result<usize>),
}

impl State {
    fn poll(&mut self) -> Option<Result<usize>> {
        let result = match self {
            Self::Sending(Sending { ticket, .. }) => {
                ticket.try_wait()?.map(|op| op.send.buffer().len()).map_err(|failure| failure.error)
            }
            Self::Receiving(ticket) => {
                ticket.try_wait()?.map(|op| op.received()).map_err(|failure| failure.error)
            }
            Self::Ended(result) => return Some(result.clone()),
        };
        *self = Self::Ended(result.map_err(Into::into));
        self.poll()
    }

    /// Cancels it unless it has ended. The engine drops the view once the provider lets go.
    fn abort(&mut self) {
        self.poll();
        match self {
            Self::Sending(sending) => sending.cancel(),
            Self::Receiving(ticket) => ticket.cancel(),
            Self::Ended(_) => return,
        }
        *self = Self::Ended(Err(Status::InvalidUsage.because("its memory was deregistered")));
    }
}

impl Request {
    pub(crate) fn with_room_for(parts: usize) -> Self {
        Self(Mutex::new(Vec::with_capacity(parts)))
    }

    /// Its parts, to fill, if it is free.
    pub(crate) fn claim(&self) -> Option<MutexGuard<'_, Vec<Part>>> {
        Some(lock(&self.0)).filter(|parts| parts.is_empty())
    }

    /// Says whether it is done, and if so reports each part's length. That frees it, as an error does.
    pub(crate) fn test(&self, mut report: impl FnMut(usize, usize)) -> Result<bool> {
        let mut parts = lock(&self.0);
        if parts.is_empty() {
            return Err(Status::InvalidArgument.because("the request has ended already"));
        }
        if let Some(error) = parts.iter_mut().find_map(|part| part.state.poll()?.err()) {
            parts.drain(..).for_each(|mut part| part.state.abort());
            return Err(error);
        }
        if !parts.iter().all(|part| matches!(part.state, State::Ended(Ok(_)))) {
            return Ok(false);
        }
        for (index, part) in parts.drain(..).enumerate() {
            if let State::Ended(Ok(len)) = part.state {
                report(index, len);
            }
        }
        Ok(true)
    }

    pub(crate) fn abort(&self, is_affected: impl Fn(&Part) -> bool) {
        let mut parts = lock(&self.0);
        parts.iter_mut().filter(|part| is_affected(part)).for_each(|part| part.state.abort());
    }
}
