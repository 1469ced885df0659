//! Round trips. Each even rank sends to the next rank, which sends the same bytes back, so one
//! check covers both directions. An even rank with no next one sends to itself.
//!
//! Each send and each receive is submitted on its own, and has its own ticket.

use std::ops::RangeInclusive;
use std::time::Instant;

use anyhow::{Context as _, Result};
use pinlane::Rank;
use pinlane::buffer::{Buffer, Entry, Pool, Slice};

use super::series::{Salt, Series};
use crate::control::Measurement;
use crate::session::Session;

/// The buffer for sends, and the one for receives.
type Buffers = (Slice<Entry>, Slice<Entry>);

pub(super) fn measure(session: &Session<'_>) -> Result<Measurement> {
    let (rank, iters, bytes) =
        (session.rank().get(), session.settings.iters, session.settings.bytes);
    let peer = Rank::new((rank ^ 1).min(session.settings.ranks - 1));
    let builder = Pool::builder(bytes.max(1)).name("pingpong").initial(2).max_entries(2);
    let pool = builder.domain(session.domain()).build()?;
    let buffers = (pool.take()?.slice(..bytes)?, pool.take()?.slice(..bytes)?);
    let play = if rank % 2 == 0 { ping } else { echo };

    // The first trip makes the connection and faults in the pages, so it is not timed.
    let (buffers, _) = play(session, peer, buffers, iters..=iters)?;
    session.finish_connecting()?;
    Ok(play(session, peer, buffers, 0..=iters - 1)?.1)
}

/// Makes one trip for each of `salts`, from the top.
fn ping(
    session: &Session<'_>,
    peer: Rank,
    (mut outgoing, mut incoming): Buffers,
    salts: RangeInclusive<u64>,
) -> Result<(Buffers, Measurement)> {
    let (factor, mut measurement) = (u64::from(session.rank().get()) + 1, Measurement::default());
    for iterations_left in salts.rev() {
        let series = Series::salted(factor, Salt::new(iterations_left));
        series.fill_whole(session.mailbox, &mut outgoing);
        let start = Instant::now();
        // The send goes first, so that all the rest happens while its message travels.
        let sending = session.send(peer, 0, outgoing)?;
        let receiving;
        if peer == session.rank() {
            receiving = session.receive(peer, 0, incoming)?;
            outgoing = session.sent(sending)?;
        } else {
            outgoing = session.sent(sending)?;
            receiving = session.receive(peer, 0, incoming)?;
        }
        session.mailbox.note_iteration();
        incoming = session.received(receiving)?;
        measurement.timed += start.elapsed();
        let checksum = series.check_whole(session.mailbox, &incoming);
        measurement.checksum = Some(checksum.context("the reply")?);
    }
    Ok(((outgoing, incoming), measurement))
}

fn echo(
    session: &Session<'_>,
    peer: Rank,
    (unused, mut message): Buffers,
    salts: RangeInclusive<u64>,
) -> Result<(Buffers, Measurement)> {
    for _ in salts {
        message = session.received(session.receive(peer, 0, message)?)?;
        message = session.sent(session.send(peer, 0, message)?)?;
        session.mailbox.note_iteration();
    }
    Ok(((unused, message), Measurement::default()))
}
