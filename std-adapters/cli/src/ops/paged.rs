//! Paged writes, as a prefill worker makes them of a KV cache.
//!
//! Each even rank writes every second page of one region to shuffled places in the next rank's, in
//! one op that ends with a notice. An even rank with no next one writes to itself.

use anyhow::{Context, Result, ensure};
use pinlane::Rank;
use pinlane::buffer::{Buffer, Device, Exposed, Local, Registered, Slice};
use pinlane::domain::RemoteKey;
use pinlane::memory::{HugePages, MemorySource};
use pinlane::transport::PageList;

use super::exercise::Exercise;
use super::gpu::Gpu;
use super::pipeline::PIECE;
use super::series::{POISON, Salt, Series};
use crate::session::{Session, step_tag};
use crate::settings::Settings;

const KEY_STEP: usize = 0;
const NOTICE_STEP: usize = 1;

/// An upper estimate of one rank's regions and lists, in bytes.
pub(super) fn memory_per_rank(settings: &Settings) -> u128 {
    let regions = if settings.ranks % 2 == 1 { 2 } else { 1 };
    u128::from(settings.pages) * (2 * regions * settings.bytes as u128 + 16) + (4 << 20)
}

/// `S` and `T` are the buffers of the source and of the target.
pub(super) struct Paged<S, T> {
    peer: Rank,
    /// Every second page.
    sources: PageList,
    /// The target's pages, shuffled. The first half are written, and the others must stay as they are.
    places: Vec<u32>,
    targets: PageList,
    writer: Option<(S, RemoteKey)>,
    target: Option<T>,
    notice: Option<Slice<Registered>>,
    /// The regions are filled and checked through this.
    scratch: Vec<u8>,
    gpu: Option<Gpu>,
}

impl Paged<Registered<Local>, Registered<Exposed>> {
    /// On huge pages, as a tensor library would put regions of this size.
    pub(super) fn on_host(session: &Session<'_>) -> Result<Self> {
        let (domain, allocate) = (session.domain(), |len| HugePages.allocate(len, 1));
        let domains = std::slice::from_ref(&domain);
        let source = |len| Ok(Registered::new(allocate(len)?, domains)?);
        Self::new(session, source, |len| {
            let target = Registered::<Exposed>::new(allocate(len)?, domains)?;
            let key = target.remote_key(&*domain)?;
            Ok((target, key))
        })
    }
}

impl Paged<Registered<Device>, Registered<Exposed>> {
    /// The target is on the host if peers cannot write the GPU's memory.
    pub(super) fn on_gpu(session: &Session<'_>, gpu: &Gpu) -> Result<Self> {
        let paged = Self::new(
            session,
            |len| gpu.buffer(len),
            |len| {
                let target: Registered<Exposed> = match gpu.endpoint.is_direct() {
                    true => gpu.buffer(len)?,
                    false => Registered::new(HugePages.allocate(len, 1)?, &[session.domain()])?,
                };
                let key = target.remote_key(&*session.domain())?;
                Ok((target, key))
            },
        )?;
        Ok(Self { gpu: Some(gpu.clone()), ..paged })
    }
}

impl<S: Buffer, T: Buffer> Paged<S, T> {
    /// Each function makes a region of the given length, if this rank needs one.
    pub(super) fn new(
        session: &Session<'_>,
        source: impl FnOnce(usize) -> Result<S>,
        target: impl FnOnce(usize) -> Result<(T, RemoteKey)>,
    ) -> Result<Self> {
        let (&Settings { ranks, pages, bytes, .. }, rank) = (session.settings, session.rank());
        let peer = Rank::new((rank.get() ^ 1).min(ranks - 1));
        let (len, places) = (bytes.saturating_mul(2 * pages as usize).max(1), shuffled(2 * pages));
        let mut paged = Self {
            peer,
            sources: PageList::numbered((0..pages).map(|page| 2 * page).collect(), bytes),
            targets: PageList::numbered(places[..pages as usize].to_vec(), bytes),
            places,
            writer: None,
            target: None,
            notice: Some(message(session, &[])?),
            scratch: vec![POISON; bytes.clamp(1, PIECE)],
            gpu: None,
        };
        let mut key_sent = None;
        if rank >= peer {
            let (mut target, key) = target(len)?;
            for offset in (0..len).step_by(paged.scratch.len()) {
                target.copy_in(offset, &paged.scratch[..paged.scratch.len().min(len - offset)])?;
                session.mailbox.note_progress();
            }
            let packed = message(session, session.domain().pack_key(&key).as_ref())?;
            (paged.target, key_sent) = (Some(target), Some(session.send(peer, KEY_STEP, packed)?));
        }
        if rank <= peer {
            let (source, room) = (source(len)?, message(session, &[0; RemoteKey::PACKED_LEN])?);
            let packed = session.received(session.receive(peer, KEY_STEP, room)?)?;
            paged.writer = Some((source, session.domain().unpack_key(&packed)?));
        }
        key_sent.map(|sending| session.sent(sending)).transpose()?;
        Ok(paged)
    }
}

impl<S: Buffer, T: Buffer> Exercise for Paged<S, T> {
    fn fill(&mut self, session: &Session<'_>, salt: Salt) -> Result<()> {
        let (Some((source, _)), bytes) = (&mut self.writer, session.settings.bytes) else {
            return Ok(());
        };
        for page in 0..self.sources.len() {
            for (offset, len) in pieces(bytes) {
                series(page, salt).fill(offset, &mut self.scratch[..len]);
                source.copy_in(2 * page * bytes + offset, &self.scratch[..len])?;
                session.mailbox.note_progress();
            }
        }
        Ok(())
    }

    fn exchange(&mut self, session: &Session<'_>) -> Result<()> {
        let (peer, room) = (self.peer, self.notice.take_if(|_| self.target.is_some()));
        let notice = room.map(|room| session.receive(peer, NOTICE_STEP, room)).transpose()?;
        if let Some((source, key)) = self.writer.take() {
            let (from, to) = (self.sources.clone(), self.targets.clone());
            let landed = step_tag(NOTICE_STEP);
            let source = if let Some(gpu) = &self.gpu {
                let write = gpu.endpoint.write_pages(peer, &key, source, [from, to], Some(landed));
                session.wait(session.submit("write to", peer, write)?)?.into_buffer()
            } else {
                let write = session.endpoint.write_pages(peer, &key, source, from, to);
                session.wait(session.submit("write to", peer, write.notice(landed))?)?.into_buffer()
            };
            self.writer = Some((source, key));
        }
        self.notice = notice.map(|notice| session.received(notice)).transpose()?;
        self.gpu.iter().filter(|_| self.target.is_some()).try_for_each(Gpu::flush)?;
        Ok(())
    }

    fn check(&mut self, session: &Session<'_>, salt: Salt) -> Result<Option<u64>> {
        let (Some(target), bytes) = (&self.target, session.settings.bytes) else { return Ok(None) };
        let (written, mut checksum) = (self.targets.len(), 0u64);
        // A stray write stays, so one look at the other pages is enough.
        let checked = if salt.iterations_left == 0 { self.places.len() } else { written };
        for (page, &place) in self.places[..checked].iter().enumerate() {
            for (offset, len) in pieces(bytes) {
                let found = &mut self.scratch[..len];
                target.copy_out(place as usize * bytes + offset, found)?;
                if page < written {
                    let share = series(page, salt).check(offset, found);
                    checksum =
                        checksum.wrapping_add(share.with_context(|| format!("page {page}"))?);
                } else {
                    let is_intact = found.iter().all(|&byte| byte == POISON);
                    ensure!(is_intact, "verification failed: place {place} was written by mistake");
                }
                session.mailbox.note_progress();
            }
        }
        Ok(Some(checksum))
    }
}

fn series(page: usize, salt: Salt) -> Series {
    Series::salted(page as u64 + 1, salt)
}

/// The offset and length of each piece of a page.
fn pieces(bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..bytes).step_by(PIECE).map(move |offset| (offset, PIECE.min(bytes - offset)))
}

fn message(session: &Session<'_>, bytes: &[u8]) -> Result<Slice<Registered>> {
    let memory = [bytes, &[0]].concat().into();
    Ok(Registered::new(memory, &[session.domain()])?.slice(..bytes.len())?)
}

/// The numbers below `count`, in an order that is the same on every rank.
fn shuffled(count: u32) -> Vec<u32> {
    let mut numbers: Vec<u32> = (0..count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    numbers
}
