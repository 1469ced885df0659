//! Tickets, kept in the caller's memory so that submitting allocates nothing.

use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};
use std::time::Duration;

use libc::{EALREADY, EDEADLK};
use pinlane::progress::{Ticket, WaitError};

use crate::arguments::required;
use crate::error::{Failed, Result, fail, guard};
use crate::op::ForeignOp;

/// Marks a ticket that is not spent, with a value that stray memory is unlikely to have.
const LIVE: u64 = u64::from_le_bytes(*b"pl.tickt");
/// Marks one that is being waited for, which a callback inside that wait may only cancel.
const WAITING: u64 = u64::from_le_bytes(*b"pl.waits");

/// The claim to one op's outcome, for one thread at a time. You may move it, but only one copy may
/// be used. It is all zeros once it is spent.
#[repr(C)]
pub struct pinlane_ticket {
    /// Private.
    pub opaque: [u64; 4],
}

/// What is in `opaque`.
#[repr(C)]
struct Contents {
    mark: u64,
    ticket: MaybeUninit<Ticket<ForeignOp>>,
}

const _: () = assert!(size_of::<Contents>() <= size_of::<pinlane_ticket>());
const _: () = assert!(align_of::<Contents>() <= align_of::<pinlane_ticket>());

/// How an op ended.
#[repr(C)]
pub struct pinlane_outcome {
    /// The status that `complete` gets. If it is not 0, pinlane_last_error says more.
    pub status: c_int,
    /// 0 if the op has completed. 1 if it is retained: its buffers and context are still in use.
    pub retained: c_int,
}

impl pinlane_ticket {
    const SPENT: Self = Self { opaque: [0; 4] };

    #[inline]
    pub(crate) fn issue(out: &mut MaybeUninit<Self>, ticket: Ticket<ForeignOp>) {
        let contents = Contents { mark: LIVE, ticket: MaybeUninit::new(ticket) };
        out.write(Self::SPENT);
        // SAFETY: the assertions above show that it fits.
        unsafe { out.as_mut_ptr().cast::<Contents>().write(contents) };
    }

    #[inline]
    fn contents(&mut self) -> &mut Contents {
        // SAFETY: it fits, and any bytes are valid `Contents`.
        unsafe { &mut *ptr::from_mut(self).cast::<Contents>() }
    }

    /// The ticket, if it is live or has the mark `also`.
    #[inline]
    fn get(&mut self, also: u64) -> Result<&mut Ticket<ForeignOp>> {
        let contents = self.contents();
        match contents.mark {
            mark if mark == LIVE || mark == also => {
                // SAFETY: `issue` put a ticket beside the mark, and the caller uses only one copy.
                Ok(unsafe { contents.ticket.assume_init_mut() })
            }
            WAITING => Err(fail(EDEADLK, "this is a callback inside a wait for the same ticket")),
            _ => Err(fail(EALREADY, "the ticket is spent, or was never issued")),
        }
    }

    /// Runs `wait`, which may run callbacks that are given the ticket too.
    ///
    /// # Safety
    ///
    /// `this` stays valid throughout, and no other thread uses it.
    #[inline]
    unsafe fn waiting<T>(
        mut this: NonNull<Self>,
        wait: impl FnOnce(&mut Ticket<ForeignOp>) -> T,
    ) -> Result<T> {
        // SAFETY: no reference to `this` lasts through `wait`, which has a copy. The mark lets the
        // original only cancel meanwhile, and the copy then replaces it.
        unsafe {
            let mut ticket = ManuallyDrop::new(ptr::read(this.as_mut().get(LIVE)?));
            this.as_mut().contents().mark = WAITING;
            let result = wait(&mut ticket);
            Self::issue(this.cast().as_mut(), ManuallyDrop::into_inner(ticket));
            Ok(result)
        }
    }

    #[inline]
    pub(crate) fn spend(&mut self) -> Result {
        // SAFETY: the next line removes the mark, so this is the ticket's last use.
        let ticket = unsafe { ptr::read(self.get(LIVE)?) };
        *self = Self::SPENT;
        drop(ticket);
        Ok(())
    }
}

/// Waits for an op to end, and spends the ticket. It drives an inline engine meanwhile. With a
/// timeout of 0 it makes one pass and does not block. The op's own error goes in `outcome`, which
/// must not be in memory that `complete` frees.
/// -ETIMEDOUT: the op goes on, and the ticket is still good. -EALREADY: the ticket is spent.
/// -EDEADLK: this is one of the engine's own callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_ticket_wait(
    ticket: *mut pinlane_ticket,
    timeout_ns: u64,
    outcome: *mut pinlane_outcome,
) -> c_int {
    guard(|| {
        let mut ticket = required(NonNull::new(ticket), "ticket")?;
        let out = required(NonNull::new(outcome), "outcome")?;
        let wait = |ticket: &mut Ticket<ForeignOp>| match timeout_ns {
            0 => ticket.try_wait().ok_or(WaitError::TimedOut),
            _ => ticket.wait(Duration::from_nanos(timeout_ns)),
        };
        // SAFETY: the caller keeps both out of memory that a callback frees.
        unsafe {
            out.write(match pinlane_ticket::waiting(ticket, wait)?? {
                Ok(_) => pinlane_outcome { status: 0, retained: 0 },
                Err(failure) => pinlane_outcome {
                    retained: failure.op.is_none().into(),
                    status: Failed::from(failure.error).0,
                },
            });
            ticket.as_mut().spend()
        }
    })
}

/// Asks the engine to end the op with -ECANCELED. It may finish first. Lock-free.
/// -EALREADY: the ticket is spent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_ticket_cancel(ticket: Option<&mut pinlane_ticket>) -> c_int {
    guard(|| required(ticket, "ticket")?.get(WAITING).map(|ticket| ticket.cancel()))
}

/// Spends a ticket without waiting. The op runs on. Lock-free.
/// -EALREADY: the ticket is spent. -EDEADLK: this is a callback inside a wait for that ticket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_ticket_release(ticket: Option<&mut pinlane_ticket>) -> c_int {
    guard(|| required(ticket, "ticket")?.spend())
}
