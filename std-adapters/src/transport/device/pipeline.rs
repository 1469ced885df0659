//! Moves a GPU's bytes between the device and the network, a chunk at a time.
//!
//! ```text
//!   out:  free --> copying to the host --> on the wire --> free
//!   in:   free --> on the wire --> copying to the device --> free
//! ```
//!
//! An op has all its staging from the start. So it never waits for another's, and a peer that stops
//! holds back only its own transfers.

use std::convert::Infallible;
use std::sync::Arc;
use std::{mem, thread};

use pinlane_core::pool::{self, Config, Entry, Index, Pool};

use super::plan::{Arrival, Cursor, Plan, Verb, Wire};
use crate::buffer::{Block, Buffer, Readable, Slice, Staging};
use crate::domain::Access;
use crate::gpu::{Copier, Fence, GpuError};
use crate::memory::{MemoryError, MemoryKind, Span};
use crate::progress::{Context, Custody, OpError, Step};
use crate::transport::TransportError;

/// As NCCL and UCX have it. Nothing has been measured here.
pub(super) const CHUNK: usize = 512 << 10;
pub(super) const DEPTH: usize = 4;

/// What the staged ops of one endpoint share.
pub(super) struct Stager {
    pub(super) copier: Copier,
    pub(super) staging: Staging,
    /// A run is too large for an op's descriptor, and a box for each would allocate.
    runs: Pool<Runs>,
}

struct Runs;

impl pool::Source for Runs {
    type Item = Option<Run>;
    type Chunk = ();
    type Error = Infallible;

    fn chunk(&self, _entries: usize) -> Result<(), Infallible> {
        Ok(())
    }

    fn item(&self, (): &mut (), _position: usize, _: Index) -> Result<Option<Run>, Infallible> {
        Ok(None)
    }

    fn wait(&self, _attempt: u32) -> Result<(), Infallible> {
        thread::yield_now();
        Ok(())
    }
}

impl Stager {
    pub(super) fn new(copier: Copier, staging: Staging) -> Self {
        let runs = Pool::new(Runs, Config::new(16, None)).expect("the settings are constants");
        Self { copier, staging, runs }
    }
}

pub(super) struct Pipeline(Entry<Runs>);

struct Run {
    plan: Plan,
    copier: Copier,
    slots: [Option<Slot>; DEPTH],
    /// The bytes of the transfer, and the most of them in one chunk.
    len: usize,
    chunk_len: usize,
    is_pipelined: bool,
    progress: Progress,
    arrival: Arrival,
}

/// It is at its default while the op is not running.
#[derive(Default)]
struct Progress {
    /// How many chunks have begun. Each takes the slot after its predecessor's.
    begun: usize,
    /// How many have been given to the endpoint, which happens in order.
    wired: usize,
    local: Cursor,
    remote: Cursor,
    is_notice_sent: bool,
}

struct Slot {
    fence: Fence,
    stage: Stage,
    /// The chunk's number, its length, and where in the buffer it begins.
    number: usize,
    len: usize,
    local: Cursor,
}

#[allow(clippy::large_enum_variant, reason = "a box would allocate for each chunk")]
enum Stage {
    Free(Block),
    Copying(Block),
    OnWire(Wire<Slice<Block>>),
    /// Only in the middle of a change.
    Changing,
}

impl Pipeline {
    /// Checks the transfer, and takes all that it will need.
    pub(super) fn new(
        stager: &Arc<Stager>,
        plan: Plan,
        buffer: &impl Readable,
    ) -> Result<Self, TransportError> {
        let (span, device) = (Readable::span_of(buffer), stager.copier.accelerator().device());
        let (from, to, needed) = match plan.is_outbound() {
            true => (span.kind(), MemoryKind::Host, Access::LOCAL_READ),
            false => (MemoryKind::Host, span.kind(), Access::LOCAL_WRITE),
        };
        if span.kind().device() != Some(device) {
            return Err(GpuError::WrongMemory { device, from, to }.into());
        }
        if !buffer.extent().access.contains(needed) {
            return Err(TransportError::AccessDenied(needed));
        }
        let len = plan.check(span.len())?;
        let chunk_len = if plan.is_message() { len } else { len.min(CHUNK) }.max(1);
        let mut slots = [const { None }; DEPTH];
        for slot in slots.iter_mut().take(len.div_ceil(chunk_len).max(1)) {
            let block = stager
                .staging
                .take(chunk_len)
                .map_err(|error| TransportError::Staging(error.into()))?;
            let (fence, local) = (stager.copier.fence(from, to)?, Cursor::default());
            *slot = Some(Slot { fence, stage: Stage::Free(block), number: 0, len: 0, local });
        }
        let mut entry =
            stager.runs.take().map_err(|_| MemoryError::OutOfMemory { len: size_of::<Run>() })?;
        let (copier, (progress, arrival)) = (stager.copier.clone(), Default::default());
        *entry = Some(Run {
            plan,
            copier,
            slots,
            len,
            chunk_len,
            is_pipelined: false,
            progress,
            arrival,
        });
        Ok(Self(entry))
    }

    fn run(&self) -> &Run {
        self.0.as_ref().expect("only the drop takes it")
    }

    fn run_mut(&mut self) -> &mut Run {
        self.0.as_mut().expect("only the drop takes it")
    }

    pub(super) fn set_pipelined(&mut self) {
        self.run_mut().is_pipelined = true;
    }

    pub(super) fn arrival(&self) -> Arrival {
        self.run().arrival
    }

    pub(super) fn forget_arrival(&mut self) {
        self.run_mut().arrival = Arrival::default();
    }

    /// Whether the GPU may be using the buffer or the staging.
    pub(super) fn is_copying(&self) -> bool {
        self.run().slots.iter().flatten().any(|slot| slot.fence.is_pending())
    }

    /// # Safety
    ///
    /// `buffer` is the bytes that this was made for. While it [is copying](Self::is_copying), the
    /// caller keeps them, and this, for the device alone.
    pub(super) unsafe fn poll(
        &mut self,
        buffer: Span,
        cx: &mut Context<'_>,
    ) -> Result<Step, OpError> {
        let run = self.run_mut();
        // Another engine would never learn of a copy's end.
        if cx.source(run.plan.driver).is_none() {
            return Err(OpError::new(TransportError::Closed));
        }
        if run.progress.begun == 0 {
            run.arrival = Arrival::default();
        }
        if run.is_pipelined && !run.plan.is_message() && cx.is_lane_independent() {
            cx.mark_posted();
        }
        let (mut has_moved, oldest) = (false, run.progress.begun);
        for turn in oldest..oldest + DEPTH {
            // SAFETY: the caller's promise.
            has_moved |= unsafe { run.advance(turn % DEPTH, buffer, cx) }?;
        }
        let is_free = |slot: &Slot| matches!(slot.stage, Stage::Free(_));
        if run.progress.begun < run.chunks() || !run.slots.iter().flatten().all(is_free) {
            return Ok(if has_moved { Step::Progressed } else { Step::Parked });
        }
        if let (Some(tag), false, Some(slot)) =
            (run.plan.notice(), run.progress.is_notice_sent, &mut run.slots[0])
        {
            run.progress.is_notice_sent = true;
            slot.put_on_wire(0, |nothing| run.plan.wire(Verb::Send(tag), nothing));
            return Ok(Step::Progressed);
        }
        run.progress = Progress::default();
        Ok(Step::Done)
    }

    /// # Safety
    ///
    /// As for [`poll`](Self::poll).
    pub(super) unsafe fn stop(&mut self, buffer: Span, cx: &mut Context<'_>) -> Custody {
        let run = self.run_mut();
        let mut custody = Custody::Released;
        for slot in run.slots.iter_mut().flatten() {
            if let Stage::OnWire(wire) = &mut slot.stage {
                if wire.op().stop(cx) == Custody::Retained {
                    custody = Custody::Retained;
                    continue;
                }
                run.arrival = wire.arrival();
                slot.len = run.arrival.len;
                slot.free();
                // The endpoint has let go of the message, so it must reach the buffer.
                // SAFETY: the caller's promise.
                let copied = (slot.len > 0).then(|| unsafe { slot.copy(&run.plan, buffer) });
                if let Some(Err(error)) = copied {
                    run.arrival = Arrival::default();
                    tracing::error!(%error, "a stopped receive may have lost its message");
                }
            }
            if slot.fence.settle(run.copier.watcher(), cx) {
                slot.free();
            } else {
                custody = Custody::Retained;
            }
        }
        if run.arrival.len > 0 {
            cx.delay_outcome();
        }
        run.progress = Progress::default();
        custody
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        *self.0 = None;
    }
}

impl Run {
    /// An empty transfer has one, so that the endpoint checks it.
    fn chunks(&self) -> usize {
        self.len.div_ceil(self.chunk_len).max(1)
    }

    /// Takes one slot a step further if it can, and says whether it did.
    ///
    /// # Safety
    ///
    /// As for [`Pipeline::poll`].
    unsafe fn advance(
        &mut self,
        position: usize,
        buffer: Span,
        cx: &mut Context<'_>,
    ) -> Result<bool, OpError> {
        let chunks = self.chunks();
        let Self { plan, progress, slots, .. } = self;
        let Some(slot) = &mut slots[position] else { return Ok(false) };
        let failed = |error: GpuError| OpError::new(TransportError::from(error));
        let is_due_on_wire = match &mut slot.stage {
            Stage::Free(_) if progress.begun < chunks && progress.begun % DEPTH == position => {
                slot.len = self.chunk_len.min(self.len - progress.begun * self.chunk_len);
                (slot.number, slot.local) = (progress.begun, progress.local);
                progress.local.take(plan.local_list(), slot.len).for_each(drop);
                progress.begun += 1;
                if plan.is_outbound() {
                    // SAFETY: the caller's promise.
                    unsafe { slot.copy(plan, buffer) }.map_err(failed)?;
                }
                !plan.is_outbound()
            }
            Stage::Copying(_) => {
                let is_next = !plan.is_outbound() || slot.number == progress.wired;
                if !(slot.fence.poll(self.copier.watcher(), cx).map_err(failed)? && is_next) {
                    return Ok(false);
                }
                slot.free();
                plan.is_outbound()
            }
            Stage::OnWire(wire) => {
                // The lane moves on as it would behind a plain op, when the last chunk is posted.
                let step = match progress.is_notice_sent {
                    true => cx.keeping_lane(|cx| wire.op().poll(cx)),
                    false => wire.op().poll(cx),
                };
                match step {
                    Step::Parked => return Ok(false),
                    Step::Idle | Step::Progressed => return Ok(true),
                    Step::Failed(error) => return Err(error),
                    Step::Done => self.arrival = wire.arrival(),
                }
                slot.free();
                if !plan.is_outbound() && !progress.is_notice_sent {
                    slot.len = if plan.is_message() { self.arrival.len } else { slot.len };
                    // SAFETY: the caller's promise.
                    unsafe { slot.copy(plan, buffer) }.map_err(failed)?;
                    // A receive that was done at once has not said so, and need not hold its lane.
                    if plan.is_message() || self.is_pipelined && progress.wired == chunks {
                        cx.mark_posted();
                    }
                }
                false
            }
            Stage::Free(_) | Stage::Changing => return Ok(false),
        };
        if is_due_on_wire {
            progress.wired += 1;
            let (len, lets_lane_go) = (slot.len, self.is_pipelined && progress.wired == chunks);
            slot.put_on_wire(len, |chunk| match plan.part(&mut progress.remote, len, chunk) {
                wire if lets_lane_go => wire.pipelined(),
                wire => wire,
            });
            // At once, so that it keeps its place among the ops that started with it.
            // SAFETY: the caller's promise.
            unsafe { self.advance(position, buffer, cx) }?;
        }
        Ok(true)
    }
}

impl Slot {
    /// The caller knows that no device has it.
    fn take_block(&mut self) -> Block {
        match mem::replace(&mut self.stage, Stage::Changing) {
            Stage::Free(block) | Stage::Copying(block) => block,
            Stage::OnWire(wire) => wire.into_buffer().into_inner(),
            Stage::Changing => unreachable!("every change ends with a stage"),
        }
    }

    fn free(&mut self) {
        self.stage = Stage::Free(self.take_block());
    }

    fn put_on_wire(&mut self, len: usize, wire: impl FnOnce(Slice<Block>) -> Wire<Slice<Block>>) {
        let chunk = self.take_block().slice(..len).expect("no chunk is longer than its block");
        self.stage = Stage::OnWire(wire(chunk));
    }

    /// Queues the copies between the free block and the chunk's ranges of the buffer.
    ///
    /// # Safety
    ///
    /// As for [`Pipeline::poll`].
    unsafe fn copy(&mut self, plan: &Plan, buffer: Span) -> Result<(), GpuError> {
        let block = self.take_block();
        let (mut staged, mut local) = (block.address(), self.local);
        self.stage = Stage::Copying(block);
        let copies = local.take(plan.local_list(), self.len).map(|range| {
            let (on_device, on_host) = (buffer.address().wrapping_add(range.start), staged);
            staged = staged.wrapping_add(range.len());
            match plan.is_outbound() {
                true => (Span::new(on_device, range.len(), buffer.kind()), on_host),
                false => (Span::host(on_host, range.len()), on_device),
            }
        });
        // SAFETY: the block is pinned and has room for the chunk, and `Plan::check` found the ranges
        // inside the buffer. The block stays in this slot while the fence is pending, and our caller
        // keeps the buffer.
        unsafe { self.fence.copy(copies, None) }
    }
}
