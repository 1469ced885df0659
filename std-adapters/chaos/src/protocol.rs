//! What the supervisor and a rank say to each other: lines of JSON, on the rank's standard streams.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::thread;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// From the supervisor, in the order in which they come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Connect to these, one for each rank.
    Connect(Vec<Card>),
    /// Start the first half of each stream.
    Start,
    /// The fault has been injected: start the second half.
    Resume,
    /// Cancel whatever waits for a rank that has gone.
    GiveUp,
    /// Fence and close the window, and drain the engine.
    Conclude,
    Exit,
    /// At any time: say what you are waiting for.
    Explain,
}

/// How to reach a rank, and its exposed memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) address: Vec<u8>,
    pub(crate) key: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Card(Card),
    Reached(Milestone),
    /// Transfers are still ending, so the rank is slow and not stuck.
    Busy,
    Log(Log),
    Explanation(String),
    Failed(String),
    /// The stack at a segmentation fault.
    Crashed(String),
}

/// How far a rank has got. It may skip some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Milestone {
    Spawned,
    Opened,
    Connected,
    /// The victim is as far as the plan wants it when the fault comes.
    Onset,
    /// The streams that do not involve the victim have ended.
    SurvivorsServed,
    /// Every op has resolved.
    Resolved,
    Concluded,
    Exited,
}

/// What one end saw of a stream.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Log {
    Sent {
        stream: u32,
        sends: Vec<Sent>,
    },
    /// In the order in which the receives were submitted. An empty message has no number.
    Received {
        stream: u32,
        arrivals: Vec<Option<u32>>,
    },
    /// How many reads and writes had their bytes checked.
    Accessed {
        checked: u32,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Sent {
    pub(crate) is_empty: bool,
    pub(crate) succeeded: bool,
}

pub(crate) fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Gives `hear` each message, on a thread of its own, and then `None`.
pub(crate) fn listen<M: DeserializeOwned>(
    from: impl Read + Send + 'static,
    mut hear: impl FnMut(Option<M>) + Send + 'static,
) {
    thread::spawn(move || {
        for line in BufReader::new(from).lines().map_while(Result::ok) {
            match serde_json::from_str(&line) {
                Ok(message) => hear(Some(message)),
                Err(_) => eprintln!("chaos: not a message: {line}"),
            }
        }
        hear(None);
    });
}
