//! Holds what arrived against what was sent.

use anyhow::{Context, Result, bail, ensure};

use crate::plan::{Kind, Plan};
use crate::protocol::{Log, Sent};

/// What a round moved and checked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) messages: usize,
    pub(crate) accesses: usize,
}

pub(crate) fn round(plan: &Plan, logs: &[Log]) -> Result<Tally> {
    let (mut sent, mut received) = (vec![None; plan.streams.len()], vec![None; plan.streams.len()]);
    let mut tally = Tally::default();
    for log in logs {
        match log {
            Log::Sent { stream, sends } => sent[*stream as usize] = Some(&sends[..]),
            Log::Received { stream, arrivals } => {
                received[*stream as usize] = Some(&arrivals[..]);
                tally.messages += arrivals.len();
            }
            Log::Accessed { checked } => tally.accesses += *checked as usize,
        }
    }
    for (stream, logs) in plan.streams.iter().zip(sent.into_iter().zip(received)) {
        match (stream.kind, logs) {
            (Kind::Reads(_) | Kind::Writes { .. }, _) => Ok(()),
            (_, (_, arrivals)) if plan.may_fail(stream) => in_order(arrivals.unwrap_or_default()),
            (_, (Some(sends), Some(arrivals))) if sends.len() == stream.count as usize => {
                exactly_once(sends, arrivals)
            }
            _ => bail!("{stream} has no complete log"),
        }
        .with_context(|| stream.to_string())?;
    }
    Ok(tally)
}

/// All that holds for a rank that has gone: nothing came twice, or overtook.
fn in_order(arrivals: &[Option<u32>]) -> Result<()> {
    let numbers: Vec<_> = arrivals.iter().flatten().collect();
    match numbers.windows(2).find(|pair| pair[0] >= pair[1]) {
        Some(pair) => bail!("message {} arrived after message {}", pair[1], pair[0]),
        None => Ok(()),
    }
}

/// Empty messages are all alike, so between survivors they are never cancelled.
fn exactly_once(sends: &[Sent], arrivals: &[Option<u32>]) -> Result<()> {
    in_order(arrivals)?;
    let mut arrivals = arrivals.iter().copied().peekable();
    for (number, sent) in (0..).zip(sends) {
        let has_arrived = arrivals.next_if_eq(&(!sent.is_empty).then_some(number)).is_some();
        let name = |arrival: &Option<u32>| match arrival {
            Some(number) => format!("message {number}"),
            None => "an empty message".to_owned(),
        };
        ensure!(
            has_arrived || !sent.succeeded,
            "message {number}{} was sent, but in its place came {}",
            if sent.is_empty { ", which is empty," } else { "" },
            arrivals.peek().map_or("nothing".to_owned(), name)
        );
    }
    ensure!(arrivals.peek().is_none(), "{} more messages came than were sent", arrivals.count());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SENDS: [Sent; 4] = [
        Sent { is_empty: false, succeeded: true },
        Sent { is_empty: false, succeeded: false },
        Sent { is_empty: true, succeeded: true },
        Sent { is_empty: false, succeeded: true },
    ];

    #[test]
    fn a_message_whose_send_ended_early_may_arrive_or_not() {
        exactly_once(&SENDS, &[Some(0), Some(1), None, Some(3)]).unwrap();
        exactly_once(&SENDS, &[Some(0), None, Some(3)]).unwrap();
    }

    #[test]
    fn a_lost_repeated_or_overtaken_message_is_found() {
        let wrong: [&[_]; 7] = [
            &[None, Some(3)],
            &[Some(0), Some(3)],
            &[Some(0), None],
            &[Some(0), Some(1), Some(1), None, Some(3)],
            &[Some(0), None, Some(3), None],
            &[Some(0), None, Some(1), Some(3)],
            &[Some(1), Some(0), None, Some(3)],
        ];
        for arrivals in wrong {
            assert!(exactly_once(&SENDS, arrivals).is_err(), "{arrivals:?}");
        }
    }
}
