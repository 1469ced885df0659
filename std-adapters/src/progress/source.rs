//! What the engine polls even when it has no ops.

use std::any::TypeId;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use pinlane_core::lanes::Lanes;

use super::{OpError, Token};

/// Something that needs progress whether or not any op is running, such as a transport.
///
/// The engine owns its sources. An op reaches one through
/// [`Context::source`](super::Context::source), with no lock in between.
///
/// ```
/// use std::time::Duration;
/// use pinlane::progress::{Activity, Context, Direction, Engine, Op, Source, SourceKey};
/// use pinlane::progress::{Step, Token, Wakeups};
///
/// /// Stands for a completion queue: it finishes whatever was posted since its last poll.
/// struct Device { posted: Vec<Token> }
///
/// impl Source for Device {
///     fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
///         let Some(token) = self.posted.pop() else { return Activity::Idle };
///         wakeups.wake(token);
///         Activity::Progressed
///     }
/// }
///
/// struct Request { device: SourceKey<Device>, is_posted: bool }
///
/// impl Op for Request {
///     fn poll(&mut self, cx: &mut Context<'_>) -> Step {
///         let token = cx.token();
///         let device = cx.source(self.device).expect("the device never finishes");
///         if !std::mem::replace(&mut self.is_posted, true) {
///             device.posted.push(token);
///         }
///         // A wake can be spurious, so ask the device.
///         if device.posted.contains(&token) { Step::Parked } else { Step::Done }
///     }
/// }
///
/// let engine = Engine::inline()?;
/// let device = engine.attach(Device { posted: Vec::new() })?;
/// let mut ticket = engine.lane(Direction::Send).submit(Request { device, is_posted: false })?;
/// assert!(ticket.wait(Duration::from_secs(60))??.is_posted);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Source: Send + 'static {
    /// Makes progress without blocking, and wakes the ops that it has news for.
    ///
    /// A panic here, or in [`prepare_sleep`](Source::prepare_sleep), is [`Activity::Fatal`].
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity;

    /// Says how the engine, which is about to sleep, will learn that there is work.
    ///
    /// The engine may decide not to sleep after all. Either way it polls the source next.
    fn prepare_sleep(&mut self) -> Sleep<'_> {
        Sleep::Backoff
    }

    /// Lets go of every buffer that it can. It is called once, and `poll` never follows it.
    ///
    /// When the engine stops, the ops that are still retained are asked once more after this
    /// call, and can still reach the source.
    fn close(&mut self) {}
}

/// What one call of [`Source::poll`] achieved.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub enum Activity {
    /// Nothing.
    Idle,
    /// Something, so the engine stays awake.
    Progressed,
    /// The source is no longer needed. The engine closes and drops it, and wakes every parked op.
    Finished,
    /// The engine cannot go on. It resolves every op with this cause and refuses new ones.
    Fatal(OpError),
}

/// A source's answer to [`Source::prepare_sleep`].
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub enum Sleep<'a> {
    /// There is work already: do not sleep.
    Busy,
    /// Sleep until this descriptor is readable. The source clears it in its next `poll`.
    Until(BorrowedFd<'a>),
    /// As `Until`, but for no longer than this, when the source has something to retry or check.
    UntilWithin(BorrowedFd<'a>, Duration),
    /// There is no descriptor: sleep briefly, for longer each time up to a cap, and poll again.
    Backoff,
    /// The source has work only when an op gives it some: sleep for as long as the others allow.
    Indefinitely,
}

/// Wakes parked ops.
pub struct Wakeups<'a> {
    pub(super) lanes: &'a mut Lanes,
    /// A wake is progress: the engine must not sleep before the woken op has had its turn.
    pub(super) woke: bool,
}

impl Wakeups<'_> {
    /// Has the op behind `token` polled again, or asked again to stop if it is retained.
    ///
    /// Wait-free; does not allocate. A token whose op has gone is ignored.
    #[inline]
    pub fn wake(&mut self, token: Token) {
        self.woke |= self.lanes.wake(token);
    }
}

impl fmt::Debug for Wakeups<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wakeups").finish_non_exhaustive()
    }
}

/// Names a source of type `S` that was attached to an engine.
pub struct SourceKey<S> {
    /// ```text
    /// | unique in the process, so that it finds no other source | its number in its engine |
    /// ```
    pub(super) id: u64,
    pub(super) source: PhantomData<fn() -> S>,
}

impl<S> Clone for SourceKey<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for SourceKey<S> {}

impl<S> PartialEq for SourceKey<S> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl<S> Eq for SourceKey<S> {}

impl<S> Hash for SourceKey<S> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl<S> fmt::Debug for SourceKey<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SourceKey").field(&self.id).finish()
    }
}

/// How many bits of a key are the source's number.
pub(super) const NUMBER_BITS: u32 = 20;

pub(crate) struct Attached {
    pub(super) id: u64,
    pub(super) type_id: TypeId,
    pub(super) source: Box<dyn Source>,
}

/// The number in a key's `id`.
#[inline]
pub(super) fn number_of(id: u64) -> usize {
    (id % (1 << NUMBER_BITS)) as usize
}

/// An engine's sources.
#[derive(Default)]
pub(crate) struct Sources {
    /// In the order in which they were attached. After a change, call `reindex`.
    pub(super) list: Vec<Attached>,
    /// By number, where in the list a source is.
    positions: Vec<usize>,
}

impl Sources {
    pub(super) fn reindex(&mut self, from: usize) {
        for (position, attached) in self.list.iter().enumerate().skip(from) {
            let number = number_of(attached.id);
            self.positions.resize(self.positions.len().max(number + 1), 0);
            self.positions[number] = position;
        }
    }

    #[inline]
    pub(super) fn get<S: Source>(&mut self, key: SourceKey<S>) -> Option<&mut S> {
        let attached = self.list.get_mut(*self.positions.get(number_of(key.id))?)?;
        let is_it = attached.id == key.id && attached.type_id == TypeId::of::<S>();
        // SAFETY: `attach` noted the type of what it boxed.
        is_it.then(|| unsafe { &mut *std::ptr::from_mut(&mut *attached.source).cast::<S>() })
    }
}
