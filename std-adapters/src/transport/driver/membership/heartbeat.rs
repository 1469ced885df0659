//! Looks for the peers that have gone silent, whether or not any op waits for them.

use std::time::{Duration, Instant};

use super::guest::Stage;
use crate::Rank;
use crate::transport::backend::Liveness;
use crate::transport::driver::Driver;
use crate::transport::record::Kind;

pub(super) const SWEEP: Duration = Duration::from_millis(250);

/// A silent peer is looked for in one sweep of this many, or less often to keep within the next.
const SWEEPS_PER_LOOK: u32 = 3;
const MOST_LOOKS_PER_SWEEP: u32 = 128;

/// Where nothing else tells, a peer is dead once its records have failed this often, and this long.
/// Time alone would not do, since an engine that is not driven gives the peer no chance.
const MOST_STRIKES: u32 = 100;
const LONGEST_TROUBLE: Duration = Duration::from_secs(2);

impl Driver {
    pub(super) fn sweep(&mut self, now: Instant) {
        let guests = self.membership.guests.len() as u32;
        let period = SWEEPS_PER_LOOK.max(guests / MOST_LOOKS_PER_SWEEP);
        self.membership.next_sweep = (guests > 0).then(|| now + SWEEP);
        // It makes no list of them, since it runs while the endpoint is warm.
        let mut next = Rank::new(0);
        while let Some((&rank, _)) = self.membership.guests.range(next..).next() {
            self.sweep_guest(rank, period, now);
            next = Rank::new(rank.get() + 1);
        }
    }

    fn sweep_guest(&mut self, rank: Rank, period: u32, now: Instant) {
        let is_heard = std::mem::take(&mut self.peers[rank].is_heard);
        let has_transmits = self.transmit_share(rank).used > 0;
        let guest = self.membership.guest(rank);
        if guest.stage == Stage::Greeting
            && !guest.is_removed()
            && guest.deadline.is_some_and(|deadline| deadline <= now)
        {
            tracing::warn!(peer = %rank, "gave up on a new peer that did not answer in time");
            return self.note_bye(rank);
        }
        let is_awaited = guest.owes_an_answer();
        guest.silence = if is_heard && !is_awaited { 0 } else { guest.silence.saturating_add(1) };
        let (silence, stage, is_removed) = (guest.silence, guest.stage, guest.is_removed());
        let has_parted =
            stage == Stage::Left && guest.next_owed().is_none() && guest.sending.is_none();
        let is_over = guest.is_dead || has_parted && !has_transmits;
        let is_due = silence % period == period - 1 || silence == 1 && stage != Stage::Joined;
        let is_to_be_checked = !is_over && (is_due || guest.is_checking);
        let is_hopeless = guest.trouble.is_some_and(|trouble| {
            trouble.strikes >= MOST_STRIKES && now - trouble.since >= LONGEST_TROUBLE
        });
        // Only an answer tells it from a successor at its address.
        let may_be_succeeded = self.roster.limits.parting.reuses_addresses
            && stage == Stage::Joined
            && silence > period;
        if is_removed {
            self.membership.attend_to(rank);
        }
        // A connection that drops may lose a record after its send has completed.
        if (is_awaited && silence > SWEEPS_PER_LOOK || may_be_succeeded)
            && silence.is_power_of_two()
        {
            let is_unknown = stage == Stage::Greeting && !is_removed;
            self.membership.owe(rank, if is_unknown { Kind::Hello } else { Kind::Ping });
        }
        if !is_to_be_checked {
            return;
        }
        let liveness = self.liveness(rank);
        let is_checking = &mut self.membership.guest(rank).is_checking;
        let was_checking = std::mem::replace(is_checking, liveness == Liveness::Checking);
        match liveness {
            Liveness::Dead => self.note_death(rank),
            // Beyond this host, no check has its answer at once.
            Liveness::Checking if !was_checking => {}
            Liveness::Unknown | Liveness::Checking if is_hopeless => self.note_death(rank),
            Liveness::Unknown if stage == Stage::Joined => self.membership.owe(rank, Kind::Ping),
            _ => {}
        }
    }
}
