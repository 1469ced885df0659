//! The one table of how providers behave, by name and version. No other code compares their names.
//!
//! To add a column, give [`ProviderBehaviour`] a field, [`OTHER`] its usual value, and the rows that
//! differ theirs. `docs/back-ends.md` shows the table, and a test keeps the two equal.

use pinlane_libfabric_sys::Version;

use super::faults::{self, ProviderFault};

/// What pinlane knows of one libfabric provider, in a range of versions.
///
/// ```
/// use pinlane::domain::{Libfabric, LibfabricOptions, ProviderBehaviour};
///
/// let version = Libfabric::version(&LibfabricOptions::new())?;
/// let tcp = ProviderBehaviour::of("tcp;ofi_rxm", version);
/// assert!(tcp.uses_ip_sockets());
/// tcp.faults().for_each(|fault| eprintln!("warning: {fault}"));
/// # Ok::<(), pinlane::domain::DomainError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ProviderBehaviour {
    /// As `fi_info` prints them. A core provider's row also serves for layers that have none.
    pub(super) names: &'static [&'static str],
    /// The first version that the row does not cover. Rows of one name go from old to new.
    pub(super) before: Option<Version>,
    pub(crate) medium: Medium,
    /// Whether it survives a message that is longer than its receive.
    pub(crate) truncates: bool,
    /// Whether `ofi_rxm` copies messages through pools that it registers at the first connection.
    pub(crate) registers_rxm_pools: bool,
    /// The longest send that is injected, if the provider allows as much.
    pub(crate) longest_inject: usize,
    /// Whether the first send that is not injected has it allocate 16 MiB, which takes over 10 ms.
    pub(crate) allocates_at_first_send: bool,
    /// Whether `ofi_rxm` would cut some messages into segments. It crashes or hangs the receiver if
    /// the sender goes in the middle of one, so we send those in fragments of our own.
    pub(crate) needs_fragments: bool,
    /// Whether the rendezvous of `ofi_rxm` can crash a receiver as its sender goes, and 64 bits of
    /// completion data leave room for one of our own.
    pub(super) needs_rendezvous: bool,
    pub(crate) sign_of_life: SignOfLife,
    /// Whether `fi_trecv` says `FI_ENOMEM` for a full queue, where others say `FI_EAGAIN`.
    pub(crate) full_queue_is_enomem: bool,
    /// Whether traffic makes a completion queue's descriptor readable.
    pub(crate) wakes_sleepers: bool,
    /// Whether it sizes hardware queues from the completion queue, and so should choose the size.
    pub(crate) sizes_own_queues: bool,
    /// Whether it aborts the process over an error that it has no event queue to report on.
    pub(crate) needs_event_queue: bool,
    /// Whether it reaches this host through an shm endpoint, which an option can turn off.
    pub(crate) optional_inner_shm: bool,
    /// Whether one failed transfer can be reported many times.
    pub(crate) repeats_errors: bool,
    /// Whether it checks keys only if remote addresses are offsets.
    pub(crate) needs_offsets: bool,
    /// Whether receiving a long message of a lost peer crashes it unless it has another connection.
    /// With one, `fi_trecv` gives `FI_EOTHER`.
    pub(crate) needs_a_connection: bool,
    /// Whether it crashes on a handshake from a peer whose file has gone before we mapped it.
    pub(crate) needs_peers_early: bool,
    /// Whether both ends of a pair keep state in their address vectors, so that removing a live peer
    /// from one would break the pair for good.
    pub(crate) remembers_peers: bool,
    /// Whether a receive may ignore tag bits. Where not, an early message is matched with the ignored
    /// bits of some earlier receive, so one such receive spoils the matching of all that follow.
    pub(crate) has_wildcards: bool,
    pub(crate) device_codes: DeviceCodes,
    pub(crate) finished_write: FinishedWrite,
    /// Whether writes that are posted in a row share one ordered stream, which any failure breaks, and
    /// which is replaced only while we poll. Then the delivery of the last shows that of all.
    pub(crate) groups_writes: bool,
    pub(crate) closing: Closing,
    /// What a process with one endpoint takes before it has any data, measured and rounded up.
    pub(super) footprint_mib: u32,
    pub(super) faults: &'static [ProviderFault],
}

/// What moves the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    IpSockets,
    SharedMemory,
    Device,
}

/// What tells a dead peer from one that is slow, or has only dropped its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SignOfLife {
    /// Its address is a TCP port that accepts connections.
    Listener,
    /// Its address names its process and a file.
    Process,
    /// Only that a message gets through.
    Probe,
}

/// Whose numbers an error entry's `prov_errno` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeviceCodes {
    Unknown,
    Verbs,
    Efa,
    Cxi,
}

/// Where the bytes of a write to host memory are when it completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FinishedWrite {
    Visible,
    /// `FI_DELIVERY_COMPLETE` is accepted and ignored.
    AtPeersNic,
}

/// What `fi_close` does about transfers that are under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closing {
    Withdraws,
    /// The peer does the copying, and closing our side does not stop it.
    PeersKeepCopying,
    /// It withdraws them, but crashes or hangs over one of these that has partly arrived.
    CrashesOver(&'static [Arrival]),
}

/// Bytes on their way in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    Read,
    Receive,
    /// A message that has no receive yet, and that tcp keeps in an allocation of its own.
    EarlyLong,
    /// A message that the NIC has taken in since the last poll. Closing posts its buffer again, on
    /// a connection that it has just freed.
    Unpolled,
}

const fn before(major: u16, minor: u16) -> Option<Version> {
    Some(Version { major, minor })
}

/// A provider with no row is taken to keep to libfabric's manual.
pub(super) const OTHER: ProviderBehaviour = ProviderBehaviour {
    names: &[],
    before: None,
    medium: Medium::Device,
    truncates: true,
    registers_rxm_pools: false,
    // Past a page, the copy costs more than the completion that it saves.
    longest_inject: 4096,
    allocates_at_first_send: false,
    needs_fragments: false,
    needs_rendezvous: false,
    sign_of_life: SignOfLife::Probe,
    full_queue_is_enomem: false,
    wakes_sleepers: true,
    sizes_own_queues: false,
    needs_event_queue: false,
    optional_inner_shm: false,
    repeats_errors: false,
    needs_offsets: false,
    needs_a_connection: false,
    needs_peers_early: false,
    remembers_peers: false,
    has_wildcards: true,
    device_codes: DeviceCodes::Unknown,
    finished_write: FinishedWrite::Visible,
    groups_writes: false,
    closing: Closing::Withdraws,
    footprint_mib: 40,
    faults: &[],
};

const OVER_IP: ProviderBehaviour =
    ProviderBehaviour { medium: Medium::IpSockets, truncates: false, ..OTHER };

const TCP_RXM: ProviderBehaviour = ProviderBehaviour {
    names: &["tcp;ofi_rxm", "net;ofi_rxm"],
    // It holds a longer one in its transmit queue, with no completion to say when it has left.
    longest_inject: 64,
    allocates_at_first_send: true,
    groups_writes: true,
    sign_of_life: SignOfLife::Listener,
    footprint_mib: 128,
    faults: &[faults::EARLY_MESSAGES_UNBOUNDED, faults::SOCKETS_SURVIVE_EXEC],
    needs_rendezvous: true,
    needs_a_connection: true,
    ..OVER_IP
};

const SHM: ProviderBehaviour = ProviderBehaviour {
    names: &["shm"],
    medium: Medium::SharedMemory,
    truncates: false,
    sign_of_life: SignOfLife::Process,
    full_queue_is_enomem: true,
    wakes_sleepers: false,
    needs_offsets: true,
    remembers_peers: true,
    closing: Closing::PeersKeepCopying,
    faults: &[faults::UNFINISHED_POST_BLOCKS],
    ..OTHER
};

const VERBS: ProviderBehaviour = ProviderBehaviour {
    names: &["verbs"],
    device_codes: DeviceCodes::Verbs,
    finished_write: FinishedWrite::AtPeersNic,
    footprint_mib: 208,
    faults: &[faults::CACHE_KEEPS_KEYS],
    ..OTHER
};

const VERBS_RXM: ProviderBehaviour = ProviderBehaviour {
    names: &["verbs;ofi_rxm"],
    // As on tcp: this is what a NIC takes inline, less rxm's header.
    longest_inject: 192,
    needs_fragments: true,
    truncates: false,
    registers_rxm_pools: true,
    closing: Closing::CrashesOver(&[Arrival::Receive, Arrival::Unpolled]),
    faults: &[faults::CACHE_KEEPS_KEYS, faults::LOST_SENDER_CRASH, faults::LAST_MESSAGE_CRASH],
    ..VERBS
};

const EFA: ProviderBehaviour = ProviderBehaviour {
    names: &["efa"],
    needs_event_queue: true,
    optional_inner_shm: true,
    remembers_peers: true,
    device_codes: DeviceCodes::Efa,
    ..OTHER
};

pub(super) const TABLE: &[ProviderBehaviour] = &[
    ProviderBehaviour {
        // This tcp has no reliable endpoints of its own, so its name alone means the same.
        names: &["tcp;ofi_rxm", "tcp"],
        before: before(1, 18),
        // A read whose answer has begun is on two lists, so closing fails it twice, the second
        // time with a null context that rxm follows. A long receive is such a read.
        closing: Closing::CrashesOver(&[Arrival::Read, Arrival::Receive]),
        ..TCP_RXM
    },
    ProviderBehaviour { before: before(1, 20), ..TCP_RXM },
    // From here on rxm sends in segments over tcp too.
    ProviderBehaviour {
        before: before(2, 0),
        closing: Closing::CrashesOver(&[Arrival::Receive]),
        needs_fragments: true,
        ..TCP_RXM
    },
    ProviderBehaviour {
        closing: Closing::CrashesOver(&[Arrival::Receive]),
        footprint_mib: 208,
        needs_fragments: true,
        ..TCP_RXM
    },
    ProviderBehaviour {
        names: &["tcp"],
        sign_of_life: SignOfLife::Listener,
        // If the connection broke first, the message is freed twice.
        closing: Closing::CrashesOver(&[Arrival::EarlyLong]),
        faults: &[faults::SOCKETS_SURVIVE_EXEC, faults::LOST_EARLY_MESSAGE_CRASH],
        ..OVER_IP
    },
    ProviderBehaviour { names: &["net", "udp"], ..OVER_IP },
    // It works through queued injects one poll at a time, and an engine that sees no completions
    // naps between polls.
    ProviderBehaviour {
        names: &["sockets"],
        longest_inject: 0,
        wakes_sleepers: false,
        remembers_peers: true,
        ..OVER_IP
    },
    ProviderBehaviour {
        before: before(1, 19),
        has_wildcards: false,
        needs_peers_early: true,
        faults: &[
            faults::SHARED_SPIN_LOCK,
            faults::LONG_SEND_BLOCKS,
            faults::EARLY_MESSAGES_BLOCK,
            faults::LOST_HANDSHAKE_CRASH,
        ],
        ..SHM
    },
    ProviderBehaviour {
        before: before(2, 1),
        needs_peers_early: true,
        faults: &[faults::UNFINISHED_POST_BLOCKS, faults::LOST_HANDSHAKE_CRASH],
        ..SHM
    },
    SHM,
    // Some patch releases of 1.17 and 1.18 replace a queue pair that has failed, as later ones do.
    ProviderBehaviour {
        before: before(1, 19),
        footprint_mib: 128,
        faults: &[
            faults::CACHE_KEEPS_KEYS,
            faults::LOST_SENDER_CRASH,
            faults::LAST_MESSAGE_CRASH,
            faults::NO_RECONNECTION,
        ],
        ..VERBS_RXM
    },
    ProviderBehaviour { before: before(2, 0), footprint_mib: 128, ..VERBS_RXM },
    VERBS_RXM,
    VERBS,
    ProviderBehaviour {
        before: before(1, 21),
        optional_inner_shm: false,
        repeats_errors: true,
        closing: Closing::PeersKeepCopying,
        faults: &[faults::INNER_SHM],
        ..EFA
    },
    // 2.3.1 is mended, but the library tells only two parts of its version.
    ProviderBehaviour { before: before(2, 4), repeats_errors: true, ..EFA },
    EFA,
    ProviderBehaviour {
        names: &["cxi"],
        sizes_own_queues: true,
        device_codes: DeviceCodes::Cxi,
        ..OTHER
    },
    // Only their own progress signals the descriptor, and we ask for manual progress.
    ProviderBehaviour { names: &["psm2", "psm3"], wakes_sleepers: false, ..OTHER },
];

impl ProviderBehaviour {
    /// Looks up a provider, named as `fi_info` does, in a major and minor version of libfabric.
    /// One that pinlane does not know is taken to keep to libfabric's manual.
    pub fn of(provider: &str, (major, minor): (u16, u16)) -> &'static Self {
        let version = Version { major, minor };
        let row = |name: &str| {
            TABLE.iter().find(|row| {
                row.names.iter().any(|known| known.eq_ignore_ascii_case(name))
                    && row.before.is_none_or(|end| version < end)
            })
        };
        row(provider).or_else(|| row(provider.split_once(';')?.0)).unwrap_or(&OTHER)
    }

    /// The faults that only the provider can mend, less those that this process's environment
    /// already avoids.
    pub fn faults(&self) -> impl Iterator<Item = &'static ProviderFault> + use<> {
        self.faults.iter().filter(|fault| !fault.is_avoided())
    }

    /// Whether it works through the kernel's IP sockets, and so uses loopback by default.
    pub fn uses_ip_sockets(&self) -> bool {
        self.medium == Medium::IpSockets
    }

    /// Whether a finished write to host memory is visible to the peer's processor. If not, it has
    /// reached the peer's NIC, and is visible once a later send from the same endpoint arrives.
    pub fn finished_writes_are_visible(&self) -> bool {
        self.finished_write == FinishedWrite::Visible
    }

    /// About how many bytes a process with one endpoint takes before it has any data.
    pub fn footprint(&self) -> u64 {
        u64::from(self.footprint_mib) << 20
    }

    /// Whether receiving a message can crash because its sender has gone.
    pub(crate) fn crashes_over_lost_senders(&self) -> bool {
        [faults::LOST_SENDER_CRASH, faults::LOST_EARLY_MESSAGE_CRASH]
            .iter()
            .any(|fault| self.faults().any(|own| own == fault))
    }

    /// Whether the processor, and no device, moves the bytes.
    pub(crate) fn is_software(&self) -> bool {
        self.medium != Medium::Device
    }
}
