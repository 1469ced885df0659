//! Round trips. Each even rank sends to the next rank, which sends the same bytes back, so one
//! check covers both directions. An even rank with no next one sends to itself.
//!
//! A rank's side is one op of our own that holds a send and a receive, as a runtime's proxy op
//! would. It answers a message in the engine's pass that finds it, with no ticket in between.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use pinlane::Rank;
use pinlane::buffer::{Buffer, Entry, Pool, Slice};
use pinlane::progress::{Context, Custody, Op, OpError, Step};
use pinlane::transport::{RecvOp, SendOp};

use super::series::{Salt, Series};
use crate::control::{Mailbox, Measurement};
use crate::output;
use crate::rank::{Session, step_tag};

type Message = Slice<Entry>;

pub(super) fn measure(session: &Session<'_>) -> Result<Measurement> {
    let iters = session.settings.iters;
    let peer = Rank::new((session.rank().get() ^ 1).min(session.settings.ranks - 1));
    let play = |rally| session.wait(session.submit("exchange with", peer, rally)?);

    // The first trip makes the connection and faults in the pages, so it is not timed.
    let mut rally = play(Box::new(Rally::new(session, peer, iters..=iters)?))?;
    session.finish_connecting()?;
    (rally.salts, rally.measurement) = (0..=iters - 1, Measurement::default());
    Ok(play(rally)?.measurement)
}

struct Rally {
    side: Side,
    send: Leg<SendOp<Message>>,
    receive: Leg<RecvOp<Message>>,
    /// One for each trip that has yet to begin, taken from the top.
    salts: RangeInclusive<u64>,
    measurement: Measurement,
    mailbox: Arc<Mailbox>,
}

enum Side {
    /// `trip` is what the ping under way holds, and when it left.
    Ping {
        factor: u64,
        trip: Option<(Series, Instant)>,
    },
    Echo {
        owes_reply: bool,
    },
}

impl Rally {
    fn new(session: &Session<'_>, peer: Rank, salts: RangeInclusive<u64>) -> Result<Self> {
        let (rank, bytes) = (session.rank().get(), session.settings.bytes);
        let pool = Pool::builder(bytes.max(1))
            .name("pingpong")
            .initial(2)
            .max_entries(2)
            .domain(session.domain())
            .build()?;
        let message = || anyhow::Ok(pool.take()?.slice(..bytes)?);
        Ok(Self {
            side: match rank % 2 {
                0 => Side::Ping { factor: u64::from(rank) + 1, trip: None },
                _ => Side::Echo { owes_reply: false },
            },
            send: Leg::new(session.endpoint.send(peer, step_tag(0), message()?)),
            receive: Leg::new(session.endpoint.recv(peer, step_tag(0), message()?)),
            salts,
            measurement: Measurement::default(),
            mailbox: session.mailbox.clone(),
        })
    }

    /// Ends the last trip and begins the next, if there is one. Neither leg is under way.
    fn turn(&mut self) -> Result<()> {
        let (send, receive) = (&mut self.send, &mut self.receive);
        match &mut self.side {
            Side::Ping { factor, trip } => {
                if let Some((series, start)) = trip.take() {
                    self.measurement.timed += start.elapsed();
                    let checksum = series.check_whole(&self.mailbox, whole(&mut receive.op)?);
                    self.measurement.checksum = Some(checksum.context("the reply")?);
                }
                if let Some(iterations_left) = self.salts.next_back() {
                    let series = Series::salted(*factor, Salt::new(iterations_left));
                    series.fill_whole(&self.mailbox, send.op.buffer_mut());
                    (send.is_under_way, receive.is_under_way) = (true, true);
                    *trip = Some((series, Instant::now()));
                }
            }
            Side::Echo { owes_reply } => {
                if *owes_reply {
                    mem::swap(whole(&mut receive.op)?, send.op.buffer_mut());
                    send.is_under_way = true;
                }
                *owes_reply = self.salts.next_back().is_some();
                receive.is_under_way = *owes_reply;
            }
        }
        Ok(())
    }

    fn is_between_trips(&self) -> bool {
        !self.send.is_under_way && !self.receive.is_under_way
    }
}

impl Op for Rally {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        loop {
            let is_new_trip = self.is_between_trips();
            if is_new_trip {
                if let Err(error) = self.turn() {
                    return Step::Failed(OpError::new(output::describe(&error)));
                }
                if self.is_between_trips() {
                    return Step::Done;
                }
            }
            // The send goes first, so that all the rest happens while its message travels.
            let has_message = is_new_trip && self.send.is_under_way;
            let steps = (self.send.poll(cx), self.receive.poll(cx));
            if has_message {
                self.mailbox.note_iteration();
            }
            match steps {
                (Step::Done, Step::Done) => {}
                (Step::Failed(error), _) | (_, Step::Failed(error)) => return Step::Failed(error),
                (Step::Done | Step::Parked, Step::Done | Step::Parked) => return Step::Parked,
                _ if is_new_trip => return Step::Progressed,
                _ => return Step::Idle,
            }
        }
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        match (self.send.op.stop(cx), self.receive.op.stop(cx)) {
            (Custody::Released, Custody::Released) => Custody::Released,
            _ => Custody::Retained,
        }
    }
}

/// A transfer that is run again and again.
struct Leg<O> {
    op: O,
    is_under_way: bool,
}

impl<O: Op> Leg<O> {
    fn new(op: O) -> Self {
        Self { op, is_under_way: false }
    }

    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let step = if self.is_under_way { self.op.poll(cx) } else { Step::Done };
        self.is_under_way = !matches!(step, Step::Done);
        step
    }
}

/// The message that a finished receive holds, which must have filled its buffer.
fn whole(receive: &mut RecvOp<Message>) -> Result<&mut Message> {
    let (received, expected) = (receive.received(), receive.buffer().len());
    ensure!(received == expected, "{received} bytes came in place of {expected}");
    Ok(receive.buffer_mut())
}
