//! The rights of a registration.

bitflags::bitflags! {
    /// What a device may do with registered memory.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u16 {
        /// Be the source of this rank's sends and writes.
        const LOCAL_READ = 1;
        /// Be the target of this rank's receives and reads.
        const LOCAL_WRITE = 1 << 1;
        /// Be read by a peer that has the key.
        const REMOTE_READ = 1 << 2;
        /// Be written by a peer that has the key.
        const REMOTE_WRITE = 1 << 3;
        /// Both local rights.
        const LOCAL = Self::LOCAL_READ.bits() | Self::LOCAL_WRITE.bits();
        /// Both remote rights.
        const REMOTE = Self::REMOTE_READ.bits() | Self::REMOTE_WRITE.bits();
    }
}
