//! The two ends of a stream of paged writes.
//!
//! Each write has a range of its own, and a notice with its number. The target checks the range as
//! soon as the notice comes, and the writer reads it back. The last write starts alone and is never
//! cancelled, so its notice is the last to come.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pinlane::buffer::Buffer;
use pinlane::progress::Lane;
use pinlane::transport::{PageList, PagedOp, RecvOp, Tag};

use super::flight::{Ending, Flight, Patience};
use super::flow::{Bytes, Flow, Tools};
use crate::pattern::compare;
use crate::plan::{HEADER_LEN, Stream};
use crate::protocol::{Log, Sent};

/// More than one op has with the provider at a time.
const MOST_PAGES: usize = 1000;

/// The bytes of transfer `number`, cut into pages and shuffled: once for the writer's buffer, and
/// once for the target's range, which is at the stream's `base`.
fn layout(stream: &Stream, base: usize, number: u32) -> [Vec<Range<usize>>; 2] {
    let item = stream.item(number);
    let mut rng = Rng::with_seed(item.start as u64);
    [0, base + number as usize * stream.max_len].map(|start| {
        let page = item.len.div_ceil((rng.usize(..MOST_PAGES) >> rng.u8(..8)) + 1).max(1);
        let range = |at| start + at..start + item.len.min(at + page);
        let mut pages: Vec<_> = (0..item.len).step_by(page).map(range).collect();
        // The rest stay in order, and merge.
        let shuffled = pages.len() - pages.len() / 4;
        rng.shuffle(&mut pages[..shuffled]);
        pages
    })
}

pub(super) struct PageWriter {
    stream: Stream,
    base: usize,
    may_fail: bool,
    lane: Lane,
    writes: VecDeque<Flight<PagedOp<Bytes, Bytes>>>,
    reads: VecDeque<(u32, Flight<PagedOp<Bytes>>)>,
    sends: Vec<Sent>,
    is_halted: bool,
}

impl PageWriter {
    pub(super) fn new(stream: Stream, base: usize, may_fail: bool, lane: Lane) -> Self {
        let (writes, reads, sends, is_halted) = Default::default();
        Self { stream, base, may_fail, lane, writes, reads, sends, is_halted }
    }

    fn started(&self) -> u32 {
        self.ended() + self.writes.len() as u32
    }

    fn write(&mut self, number: u32, tools: &mut Tools) -> Result<()> {
        let (stream, links) = (self.stream, tools.links.as_ref().context("the rank has closed")?);
        let [local, remote] = layout(&stream, self.base, number);
        let mut bytes = tools.pattern.part(stream.item(number));
        let (mut buffer, mut notice) = (tools.buffer(bytes.len())?, tools.buffer(HEADER_LEN)?);
        for page in &local {
            buffer[page.clone()].copy_from_slice(bytes.split_off(..page.len()).context("too few")?);
        }
        notice.copy_from_slice(&number.to_le_bytes());
        let [local, remote] = [local, remote].map(PageList::ranges);
        let key = &links.keys[stream.to.index()];
        let write = links.endpoint.write_pages(stream.to, key, buffer, local, remote);
        let write = write.notice_with(Tag::new(stream.id), notice).pipelined();
        let patience =
            Patience::choose(stream.impatient && !stream.is_last(number), &mut tools.rng);
        self.writes.push_back(Flight::submit(&self.lane, write, patience)?);
        Ok(())
    }

    fn read_back(&mut self, number: u32, tools: &mut Tools) -> Result<()> {
        let Some(links) = tools.links.as_ref().filter(|_| !self.is_halted) else { return Ok(()) };
        let (stream, len) = (self.stream, self.stream.item(number).len);
        let ([_, remote], mut buffer) = (layout(&stream, self.base, number), tools.buffer(len)?);
        buffer.fill(0);
        let (local, remote) = (PageList::contiguous(0..len), PageList::ranges(remote));
        let key = &links.keys[stream.to.index()];
        let read = links.endpoint.read_pages(stream.to, key, buffer, local, remote).pipelined();
        let patience = Patience::choose(stream.impatient, &mut tools.rng);
        self.reads.push_back((number, Flight::submit(&self.lane, read, patience)?));
        Ok(())
    }
}

impl Flow for PageWriter {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn step(&mut self, tools: &mut Tools) -> Result<bool> {
        let (stream, before) = (self.stream, (self.started(), self.ended(), self.reads.len()));
        self.writes.iter_mut().for_each(Flight::cancel_if_due);
        self.reads.iter_mut().for_each(|(_, read)| read.cancel_if_due());
        while let Some((number, read)) = self.reads.front_mut()
            && let Some(ending) = read.ending(self.may_fail).context("reading pages")?
        {
            if let Ending::Done(read) = ending {
                compare(read.buffer(), tools.pattern.part(stream.item(*number)))
                    .with_context(|| format!("reading back the pages of write {number}"))?;
            }
            self.reads.pop_front();
        }
        while let Some(write) = self.writes.front_mut()
            && let Some(ending) = write.ending(self.may_fail).context("writing pages")?
        {
            let succeeded = matches!(ending, Ending::Done(_));
            if succeeded {
                self.read_back(self.ended(), tools)?;
            }
            self.writes.pop_front();
            self.sends.push(Sent { is_empty: false, succeeded });
        }
        while !self.is_halted
            && self.writes.len() < if stream.is_last(self.started()) { 1 } else { stream.depth }
            && self.started() < tools.allowed(&stream)
        {
            self.write(self.started(), tools)?;
        }
        Ok(before != (self.started(), self.ended(), self.reads.len()))
    }

    fn halt(&mut self) {
        self.is_halted = true;
    }

    fn cancel_all(&mut self) {
        self.writes.iter_mut().for_each(Flight::cancel);
        self.reads.iter_mut().for_each(|(_, read)| read.cancel());
    }

    fn ended(&self) -> u32 {
        self.sends.len() as u32
    }

    fn is_done(&self) -> bool {
        let is_idle = self.writes.is_empty() && self.reads.is_empty();
        is_idle && (self.is_halted || self.ended() == self.stream.count)
    }

    fn waiting_for(&self) -> String {
        let (writes, reads) = (self.writes.len(), self.reads.len());
        format!("{writes} paged writes from number {}, and {reads} paged reads", self.ended())
    }

    fn log(&self) -> Log {
        Log::Sent { stream: self.stream.id, sends: self.sends.clone() }
    }
}

pub(super) struct PageTarget {
    stream: Stream,
    base: usize,
    may_fail: bool,
    lane: Lane,
    receive: Option<Flight<RecvOp<Bytes>>>,
    notices: Vec<Option<u32>>,
    is_halted: bool,
}

impl PageTarget {
    pub(super) fn new(stream: Stream, base: usize, may_fail: bool, lane: Lane) -> Self {
        let (receive, notices, is_halted) = Default::default();
        Self { stream, base, may_fail, lane, receive, notices, is_halted }
    }

    fn take_notice(&mut self, notice: &RecvOp<Bytes>, tools: &Tools) -> Result<()> {
        let number = u32::from_le_bytes(notice.buffer()[..notice.received()].try_into()?);
        ensure!(number < self.stream.count, "a notice has number {number}");
        let ([_, remote], mut found) = (layout(&self.stream, self.base, number), Vec::new());
        for page in remote {
            let at = found.len();
            found.resize(at + page.len(), 0);
            tools.exposed.copy_out(page.start, &mut found[at..])?;
        }
        compare(&found, tools.pattern.part(self.stream.item(number)))
            .with_context(|| format!("the pages of write {number}, when its notice came"))?;
        self.notices.push(Some(number));
        self.is_halted |= self.stream.is_last(number);
        Ok(())
    }
}

impl Flow for PageTarget {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn step(&mut self, tools: &mut Tools) -> Result<bool> {
        let before = self.notices.len();
        if let Some(receive) = &mut self.receive
            && let Some(ending) = receive.ending(self.may_fail).context("receiving a notice")?
        {
            self.receive = None;
            match ending {
                Ending::Done(notice) => self.take_notice(&notice, tools)?,
                Ending::Early(_) | Ending::Lost(_) => self.halt(),
            }
        }
        if let Some(links) = tools.links.as_ref().filter(|_| !self.is_halted)
            && self.receive.is_none()
        {
            let (stream, room) = (self.stream, tools.buffer(HEADER_LEN)?);
            let receive = links.endpoint.recv(stream.from, Tag::new(stream.id), room);
            self.receive = Some(Flight::submit(&self.lane, receive, Patience::Endless)?);
        }
        Ok(before != self.notices.len())
    }

    fn halt(&mut self) {
        self.is_halted = true;
    }

    fn cancel_all(&mut self) {
        self.receive.iter_mut().for_each(Flight::cancel);
    }

    fn ended(&self) -> u32 {
        0
    }

    fn is_done(&self) -> bool {
        self.receive.is_none() && self.is_halted
    }

    fn waiting_for(&self) -> String {
        format!("a notice, after those of {:?}", self.notices)
    }

    /// Writes that are under way together may finish in any order.
    fn log(&self) -> Log {
        let mut arrivals = self.notices.clone();
        arrivals.sort_unstable();
        Log::Received { stream: self.stream.id, arrivals }
    }
}
