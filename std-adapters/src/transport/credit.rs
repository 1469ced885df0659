//! Keeps a sender from running ahead of its receiver.

use std::mem;
use std::ops::{Deref, DerefMut};

use super::driver::Driver;
use super::roster::Intent;
use super::transfer::Transfer;
use super::{RecvOp, SendOp, Tag, TransportError};
use crate::buffer::{Readable, View};
use crate::progress::{Context, Custody, Op, OpError, Step};

/// A receive that grants its sender a credit, or a send that uses one. It dereferences to that op.
///
/// A long send that waits in the provider for its receive cannot be recalled, and takes up a queue
/// that all of its peer's tags share. One that waits for a credit does neither.
///
/// ```
/// # use std::time::Duration;
/// # use pinlane::buffer::{Local, Registered};
/// # use pinlane::progress::{Direction, Engine};
/// # use pinlane::transport::{Endpoint, Tag, embedded::Network};
/// # let engine = Engine::spawn()?;
/// # let endpoint = Endpoint::open(&engine, Network::new().open()?)?;
/// # let (peer, minute) = (endpoint.rank(), Duration::from_secs(60));
/// # let megabyte = || Registered::<Local>::new(vec![0; 1 << 20].into(), &[endpoint.domain().clone()]);
/// # let (sends, receives) = (engine.lane(Direction::Send), engine.lane(Direction::Receive));
/// let (data, credits) = (Tag::new(1), Tag::new(2));
/// sends.submit(endpoint.send(peer, data, megabyte()?).with_credit(credits))?;
///
/// // At the other end:
/// let mut ticket = receives.submit(endpoint.recv(peer, data, megabyte()?).with_credit(credits))?;
/// assert_eq!(ticket.wait(minute)??.received(), 1 << 20);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct WithCredit<O> {
    op: O,
    tag: Tag,
    /// A send's receive of its credit.
    wait: Transfer<View>,
    /// Whether the credit for the op's next message has been granted, or used.
    is_settled: bool,
}

impl<B> SendOp<B> {
    /// Has the send wait until its receive, made [`with_credit`](RecvOp::with_credit), has started.
    /// Up to 256 sends of at most 4 KiB go ahead of theirs.
    ///
    /// While it waits it can be cancelled, and holds its lane, so give each tag a lane of its own.
    #[must_use]
    pub fn with_credit(self, credits: Tag) -> WithCredit<Self> {
        let wait = Transfer::new(self.transfer.endpoint(), self.peer(), View::empty());
        WithCredit { op: self, tag: credits, wait, is_settled: false }
    }
}

impl<B> RecvOp<B> {
    /// Has the receive tell its sender that it has started, in an empty message with the tag
    /// `credits`. No other message or receive between the two may have or match that tag.
    ///
    /// If it ends without a message its credit stands, so submit the same op again to grant no other.
    #[must_use]
    pub fn with_credit(self, credits: Tag) -> WithCredit<Self> {
        let wait = Transfer::new(self.transfer.endpoint(), self.peer(), View::empty());
        WithCredit { op: self, tag: credits, wait, is_settled: false }
    }
}

impl<O> WithCredit<O> {
    /// The send or the receive alone.
    pub fn into_inner(self) -> O {
        self.op
    }

    /// The endpoint, if it is open and the credits' peer and tag are right.
    fn driver<'a>(&self, cx: &'a mut Context<'_>) -> Result<&'a mut Driver, TransportError> {
        let driver = cx.source(self.wait.endpoint()).filter(|driver| !driver.is_closed());
        let driver = driver.ok_or(TransportError::Closed)?;
        driver.catch_up();
        driver.roster.contact(self.wait.peer())?;
        driver.roster.tags.pack(self.wait.peer(), self.tag)?;
        Ok(driver)
    }
}

impl<B: Readable> WithCredit<SendOp<B>> {
    /// `Step::Done` once the send may go.
    fn use_credit(&mut self, cx: &mut Context<'_>) -> Result<Step, TransportError> {
        if !self.wait.is_in_flight() {
            let (driver, peer) = (self.driver(cx)?, self.op.peer());
            // A send that is wrong must fail at once, and not when its credit comes.
            let bytes = self.op.buffer().extent();
            let (_, local) = driver.roster.check(Intent::Send(self.op.tag), peer, bytes, 0)?;
            if driver.borrow_credit(peer, self.tag, local.bytes.len()) {
                return Ok(Step::Done);
            }
        }
        Ok(self.wait.poll(Intent::Receive(self.tag), false, cx))
    }
}

impl<B: Readable> Op for WithCredit<SendOp<B>> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        if !self.is_settled {
            match self.use_credit(cx) {
                Ok(Step::Done) => {}
                Ok(step) => return step,
                Err(error) => return Step::Failed(OpError::new(error)),
            }
        }
        let step = self.op.poll(cx);
        self.is_settled = !matches!(step, Step::Done);
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        if !self.is_settled {
            self.op.abandon(cx);
            return self.wait.stop(cx);
        }
        let custody = self.op.stop(cx);
        self.is_settled = custody == Custody::Retained;
        // The receive that granted it is still waiting, and will grant no other.
        if !self.is_settled
            && !self.op.is_sent()
            && let Ok(driver) = self.driver(cx)
        {
            driver.refund_credit(self.op.peer(), self.tag);
        }
        custody
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        self.op.abandon(cx);
    }
}

impl<B: Readable> Op for WithCredit<RecvOp<B>> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let is_new = !mem::replace(&mut self.is_settled, true);
        if is_new && let Err(error) = self.driver(cx) {
            self.op.abandon(cx);
            self.is_settled = false;
            return Step::Failed(OpError::new(error));
        }
        // First, so that the message finds its receive posted.
        let (step, token) = (self.op.poll(cx), cx.token());
        let is_refused = matches!(&step, Step::Failed(error) if !is_truncation(error));
        if is_new
            && !is_refused
            && let Ok(driver) = self.driver(cx)
        {
            driver.grant_credit(self.op.peer(), self.tag, token);
        }
        self.is_settled = !matches!(step, Step::Done | Step::Failed(_));
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        let custody = self.op.stop(cx);
        self.is_settled &= self.op.received() == 0;
        custody
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        self.op.abandon(cx);
    }
}

/// A receive that fails so has still taken a message.
fn is_truncation(error: &OpError) -> bool {
    matches!(error.downcast_ref(), Some(TransportError::Truncated { .. }))
}

impl<O> Deref for WithCredit<O> {
    type Target = O;

    fn deref(&self) -> &O {
        &self.op
    }
}

impl<O> DerefMut for WithCredit<O> {
    fn deref_mut(&mut self) -> &mut O {
        &mut self.op
    }
}
