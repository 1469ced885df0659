//! Faults that only a provider can mend. The table of behaviour says which has which.

use std::{env, fmt};

/// A fault of a libfabric provider that pinlane cannot work round. It displays as one warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProviderFault {
    name: &'static str,
    description: &'static str,
    avoided_by: Option<(&'static str, &'static str)>,
}

impl ProviderFault {
    const fn new(name: &'static str, description: &'static str) -> Self {
        Self { name, description, avoided_by: None }
    }

    const fn unless(self, variable: &'static str, value: &'static str) -> Self {
        Self { avoided_by: Some((variable, value)), ..self }
    }

    /// A short name that stays the same between releases, such as `shared-spin-lock`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What goes wrong, and when.
    pub fn description(&self) -> &'static str {
        self.description
    }

    /// The environment variable and value with which the provider avoids it, if there is one.
    /// Every rank needs it from its start; pinlane sets none.
    pub fn avoided_by(&self) -> Option<(&'static str, &'static str)> {
        self.avoided_by
    }

    pub(super) fn is_avoided(&self) -> bool {
        self.avoided_by.is_some_and(|(name, value)| env::var(name).is_ok_and(|set| set == value))
    }
}

impl fmt::Display for ProviderFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.description)?;
        self.avoided_by.map_or(Ok(()), |(variable, value)| write!(f, "; set {variable}={value}"))
    }
}

pub(super) const EARLY_MESSAGES_UNBOUNDED: ProviderFault = ProviderFault::new(
    "early-messages-unbounded",
    "each message that arrives before its receive costs the receiver 17 KiB, with no bound",
);

pub(super) const SOCKETS_SURVIVE_EXEC: ProviderFault = ProviderFault::new(
    "sockets-survive-exec",
    "child processes inherit its sockets across exec, and can keep a dead rank's connections open",
);

pub(super) const LOST_EARLY_MESSAGE_CRASH: ProviderFault = ProviderFault::new(
    "lost-early-message-crash",
    "a peer that goes in the middle of an early message of over 16 KiB can hang its receive, or \
     crash the receiver",
)
.unless("FI_TCP_MAX_SAVED_SIZE", "16384");

pub(super) const LOST_SENDER_CRASH: ProviderFault = ProviderFault::new(
    "lost-sender-crash",
    "receiving an early message of over 128 KiB after its sender has gone can crash the receiver",
);

pub(super) const LAST_MESSAGE_CRASH: ProviderFault = ProviderFault::new(
    "last-message-crash",
    "a message that arrives in the instant that its connection closes can crash its receiver",
)
.unless("FI_OFI_RXM_USE_SRX", "1");

pub(super) const NO_RECONNECTION: ProviderFault = ProviderFault::new(
    "no-reconnection",
    "once a peer has refused a key, its connection is never replaced, so that peer is lost",
);

pub(super) const LOST_HANDSHAKE_CRASH: ProviderFault = ProviderFault::new(
    "lost-handshake-crash",
    "a peer that starts a transfer to us, and closes before our endpoint is connected, crashes us",
);

pub(super) const SHARED_SPIN_LOCK: ProviderFault = ProviderFault::new(
    "shared-spin-lock",
    "a peer that dies or stops while it holds a shared spin lock freezes our engine",
);

/// A sender reserves a place in its receiver's one queue and commits it later, and places are read in order.
pub(super) const UNFINISHED_POST_BLOCKS: ProviderFault = ProviderFault::new(
    "unfinished-post-blocks",
    "a peer that dies or stops in the middle of posting to us blocks what every other peer sends, \
     until it goes on",
);

pub(super) const LONG_SEND_BLOCKS: ProviderFault = ProviderFault::new(
    "long-send-blocks",
    "one long send that has no receive yet holds up transfers to other peers",
);

pub(super) const EARLY_MESSAGES_BLOCK: ProviderFault = ProviderFault::new(
    "early-messages-block",
    "more than about 1,024 messages that have no receive yet block later ones",
);

pub(super) const CACHE_KEEPS_KEYS: ProviderFault = ProviderFault::new(
    "cache-keeps-keys",
    "with libfabric's registration cache on, a deregistered key still works, and its pages stay \
     pinned",
)
.unless("FI_MR_CACHE_MAX_COUNT", "0");

pub(super) const INNER_SHM: ProviderFault = ProviderFault::new(
    "inner-shm",
    "it reaches its own host through shm, which can hang on a message that is longer than its \
     receive, and crash when another endpoint of the process closes",
)
.unless("FI_EFA_ENABLE_SHM_TRANSFER", "0");
