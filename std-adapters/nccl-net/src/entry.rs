//! The functions that NCCL calls.
//!
//! # Safety
//!
//! Each relies on NCCL's contract: a pointer is null, or is valid for its type and count. An object
//! of ours has not been closed or deregistered, and no other call is using one that this call ends.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::slice;

use pinlane::domain::Dmabuf;

use crate::abi::{Logger, Out, Properties, Status};
use crate::connection::{Connection, Listener, MAX_GROUP, Transfer};
use crate::error::{Result, guarded};
use crate::handle::Handle;
use crate::registration::Registration;
use crate::request::Request;
use crate::{device, log};

fn given<T>(pointer: *const T, name: &str) -> Result<NonNull<T>> {
    let null = || Status::InvalidArgument.because(format_args!("`{name}` is null"));
    NonNull::new(pointer.cast_mut()).ok_or_else(null)
}

/// Stores what `make` gives, and null if it fails.
///
/// # Safety
///
/// `out` is null or writable.
unsafe fn output<T>(out: Out<T>, make: impl FnOnce() -> Result<Option<*const T>>) -> Result {
    let out = given(out, "the output")?;
    let made = make();
    // SAFETY: the caller's promise.
    unsafe { out.write(made.as_ref().ok().copied().flatten().unwrap_or(ptr::null())) };
    made.map(drop)
}

fn boxed<T>(object: T) -> *const T {
    Box::into_raw(Box::new(object))
}

/// # Safety
///
/// `first` is null, or has `n` elements for `'a`.
unsafe fn group<'a, T>(first: *const T, n: c_int, name: &str) -> Result<&'a [T]> {
    let len = usize::try_from(n).ok().filter(|len| (1..=MAX_GROUP).contains(len));
    let wrong = || Status::InvalidArgument.because(format!("{n} buffers, not 1 to {MAX_GROUP}"));
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(given(first, name)?.as_ptr(), len.ok_or_else(wrong)?) })
}

/// It declines by finding no device, since some releases of NCCL crash after a failed `init`.
pub(crate) extern "C" fn init(logger: Option<Logger>) -> Status {
    guarded("init", || {
        log::send_to(logger);
        device::init();
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    guarded("devices", || {
        // SAFETY: NCCL's contract.
        unsafe { given(count, "ndev")?.write(device::all().len() as c_int) };
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn get_properties(dev: c_int, out: *mut Properties) -> Status {
    guarded("getProperties", || {
        // SAFETY: NCCL's contract.
        unsafe { given(out, "props")?.write(device::get(dev)?.properties()) };
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn listen(
    dev: c_int,
    handle: *mut Handle,
    out: Out<Listener>,
) -> Status {
    // SAFETY: NCCL's contract, by which a handle has room for 128 bytes.
    guarded("listen", || unsafe {
        output(out, || {
            let room = given(handle, "handle")?;
            let (listener, handle) = Listener::new(device::get(dev)?.network()?)?;
            room.write(handle);
            Ok(Some(boxed(listener)))
        })
    })
}

pub(crate) unsafe extern "C" fn connect(
    dev: c_int,
    handle: *const Handle,
    out: Out<Connection>,
    _: *mut c_void,
) -> Status {
    // SAFETY: NCCL's contract, and any bytes are a `Handle`.
    guarded("connect", || unsafe {
        output(out, || {
            let handle = given(handle, "handle")?.as_ref();
            Ok(Some(boxed(Connection::connect(device::get(dev)?.network()?, handle)?)))
        })
    })
}

pub(crate) unsafe extern "C" fn accept(
    listener: *mut Listener,
    out: Out<Connection>,
    _: *mut c_void,
) -> Status {
    // SAFETY: NCCL's contract, by which one thread at a time uses a listener.
    guarded("accept", || unsafe {
        output(out, || Ok(given(listener, "listenComm")?.as_mut().accept()?.map(boxed)))
    })
}

pub(crate) unsafe extern "C" fn reg_mr(
    comm: *const Connection,
    data: *mut u8,
    size: usize,
    kind: c_int,
    out: Out<Registration>,
) -> Status {
    // SAFETY: the same contract.
    unsafe { reg_mr_dma_buf(comm, data, size, kind, 0, -1, out) }
}

/// As in NCCL's own transport, a descriptor of -1 stands for none.
pub(crate) unsafe extern "C" fn reg_mr_dma_buf(
    comm: *const Connection,
    data: *mut u8,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    out: Out<Registration>,
) -> Status {
    // SAFETY: NCCL's contract. It keeps the descriptor open for the call, frees memory only after
    // deregistering it, and leaves a request's bytes to the network.
    guarded("regMr", || unsafe {
        output(out, || {
            let network = &given(comm, "comm")?.as_ref().network;
            let dmabuf = (fd != -1).then(|| Dmabuf::new(BorrowedFd::borrow_raw(fd), offset));
            Ok(Some(boxed(Registration::new(network, (data, size), kind, dmabuf)?)))
        })
    })
}

pub(crate) unsafe extern "C" fn dereg_mr(
    comm: *const Connection,
    mhandle: *const Registration,
) -> Status {
    // SAFETY: NCCL's contract, and `reg_mr_dma_buf` boxed the registration.
    guarded("deregMr", || unsafe {
        let comm = given(comm, "comm")?.as_ref();
        comm.deregister(Box::from_raw(given(mhandle, "mhandle")?.as_ptr()))
    })
}

pub(crate) unsafe extern "C" fn isend(
    comm: *const Connection,
    address: *mut u8,
    size: c_int,
    tag: c_int,
    mhandle: *const Registration,
    out: Out<Request>,
) -> Status {
    // SAFETY: NCCL's contract.
    guarded("isend", || unsafe {
        output(out, || {
            let send = Transfer { address, size, tag, registration: mhandle.as_ref() };
            Ok(given(comm, "sendComm")?.as_ref().send(&send)?.map(ptr::from_ref))
        })
    })
}

pub(crate) unsafe extern "C" fn irecv(
    comm: *const Connection,
    n: c_int,
    data: *const *mut u8,
    sizes: *const c_int,
    tags: *const c_int,
    mhandles: *const *const Registration,
    out: Out<Request>,
) -> Status {
    // SAFETY: NCCL's contract, by which each array has `n` elements.
    guarded("irecv", || unsafe {
        output(out, || {
            let (data, sizes) = (group(data, n, "data")?, group(sizes, n, "sizes")?);
            let (tags, mhandles) = (group(tags, n, "tags")?, group(mhandles, n, "mhandles")?);
            let receives = (0..data.len()).map(|at| Transfer {
                address: data[at],
                size: sizes[at],
                tag: tags[at],
                registration: mhandles[at].as_ref(),
            });
            Ok(given(comm, "recvComm")?.as_ref().receive(receives)?.map(ptr::from_ref))
        })
    })
}

/// The driver's flush waits for no peer and no kernel, so it is done at once: the request is null.
pub(crate) unsafe extern "C" fn iflush(
    _: *const Connection,
    n: c_int,
    _: *const *mut u8,
    sizes: *const c_int,
    mhandles: *const *const Registration,
    out: Out<Request>,
) -> Status {
    // SAFETY: NCCL's contract, by which each array has `n` elements.
    guarded("iflush", || unsafe {
        output(out, || {
            let buffers = group(sizes, n, "sizes")?.iter().zip(group(mhandles, n, "mhandles")?);
            let mut filled =
                buffers.filter(|(size, _)| **size > 0).filter_map(|(_, at)| at.as_ref());
            filled.try_for_each(Registration::flush).map(|()| None)
        })
    })
}

pub(crate) unsafe extern "C" fn test(
    request: *const Request,
    done: *mut c_int,
    sizes: *mut c_int,
) -> Status {
    // SAFETY: NCCL's contract, by which `sizes` has room for each buffer of the request.
    guarded("test", || unsafe {
        let (request, done) = (given(request, "request")?.as_ref(), given(done, "done")?);
        let outcome = request.test(|index, len| {
            NonNull::new(sizes).inspect(|sizes| sizes.add(index).write(len as c_int));
        });
        done.write(matches!(outcome, Ok(true)).into());
        outcome.map(drop)
    })
}

pub(crate) unsafe extern "C" fn close(comm: *const Connection) -> Status {
    // SAFETY: NCCL's contract, and `connect` or `accept` boxed it.
    guarded("close", || unsafe { Box::from_raw(given(comm, "comm")?.as_ptr()) }.close())
}

pub(crate) unsafe extern "C" fn close_listen(listener: *mut Listener) -> Status {
    guarded("closeListen", || {
        // SAFETY: NCCL's contract, and `listen` boxed it.
        drop(unsafe { Box::from_raw(given(listener, "listenComm")?.as_ptr()) });
        Ok(())
    })
}
