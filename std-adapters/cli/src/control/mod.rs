//! The control plane: what ranks say beside the transport, and who acts on it.
//!
//! Each rank keeps a [`Status`] in its [`Mailbox`]. A launcher carries copies to the job's one
//! [`Watch`], and carries each finished all-gather back. Both kinds of message hold a whole state,
//! not a change, so they may be repeated or skipped, and can travel in a socket or a file alike.
//!
//! The ranks' own waits have no deadlines. The supervisor has the one deadline, because only it can
//! tell a slow job from a stuck one, and the rank at fault from those that wait for it.

mod bootstrap;
mod mailbox;
mod status;
mod supervisor;
mod watch;

pub(crate) use self::bootstrap::Bootstrap;
pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::status::{Gathered, GpuUse, Measurement, Status, Verdict, all_ranks};
pub(crate) use self::supervisor::{names, never_joined, unresponsive};
pub(crate) use self::watch::{Stopwatch, Watch};
