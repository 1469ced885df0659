//! Round trips. Each even rank sends to the next rank, which sends the same bytes back, so one
//! check covers both directions. An even rank with no next one sends to itself.

use std::time::Duration;

use anyhow::{Context, Result};
use pinlane::Rank;
use pinlane::buffer::{Buffer, Entry, Pool, Slice};

use super::Exercise;
use super::series::{Salt, Series};
use crate::control::Measurement;
use crate::rank::Session;

type Message = Slice<Entry>;

const IN_FLIGHT: &str = "a message is still in flight";

pub(super) enum Pingpong {
    Ping { peer: Rank, messages: Option<(Message, Message)> },
    Echo { peer: Rank, message: Option<Message> },
}

impl Pingpong {
    pub(super) fn new(session: &Session<'_>) -> Result<Self> {
        let (rank, bytes) = (session.rank().get(), session.settings.bytes);
        let peer = Rank::new((rank ^ 1).min(session.settings.ranks - 1));
        let pool = Pool::builder(bytes.max(1))
            .name("pingpong")
            .initial(2)
            .max_entries(2)
            .domain(session.domain())
            .build()?;
        let message = || anyhow::Ok(pool.take()?.slice(..bytes)?);
        Ok(match rank % 2 {
            0 => Self::Ping { peer, messages: Some((message()?, message()?)) },
            _ => Self::Echo { peer, message: Some(message()?) },
        })
    }
}

impl Exercise for Pingpong {
    fn fill(&mut self, session: &Session<'_>, salt: Salt) -> Result<()> {
        if let Self::Ping { messages, .. } = self {
            let (ping, _) = messages.as_mut().context(IN_FLIGHT)?;
            series_of(session, salt).fill_whole(session.mailbox, ping);
        }
        Ok(())
    }

    #[inline]
    fn exchange(&mut self, session: &Session<'_>) -> Result<()> {
        match self {
            Self::Ping { peer, messages } => {
                let (ping, pong) = messages.take().context(IN_FLIGHT)?;
                let sending = session.send(*peer, 0, ping)?;
                // The receive can be prepared while the ping travels.
                session.post();
                let receiving = session.receive(*peer, 0, pong)?;
                *messages = Some((session.sent(sending)?, session.received(receiving)?));
            }
            Self::Echo { peer, message } => {
                let room = message.take().context(IN_FLIGHT)?;
                let ping = session.received(session.receive(*peer, 0, room)?)?;
                *message = Some(session.sent(session.send(*peer, 0, ping)?)?);
            }
        }
        Ok(())
    }

    fn check(&mut self, session: &Session<'_>, salt: Salt) -> Result<Option<u64>> {
        let Self::Ping { peer, messages } = self else { return Ok(None) };
        let (_, pong) = messages.as_ref().context(IN_FLIGHT)?;
        let checksum = series_of(session, salt).check_whole(session.mailbox, pong);
        checksum.map(Some).with_context(|| format!("the reply from rank {peer}"))
    }

    /// The echo neither fills nor checks, so it is always ready.
    fn line_up(&mut self, _: &Session<'_>) -> Result<()> {
        Ok(())
    }

    fn finish(self, measurement: Measurement) -> Result<Measurement> {
        Ok(match self {
            Self::Ping { .. } => measurement,
            // Its time includes the wait while its peer fills and checks.
            Self::Echo { .. } => Measurement { timed: Duration::ZERO, ..measurement },
        })
    }
}

fn series_of(session: &Session<'_>, salt: Salt) -> Series {
    Series::salted(u64::from(session.rank().get()) + 1, salt)
}
