//! Reads and writes of several ranges in one call.

use std::ptr;

use pinlane_libfabric_sys as sys;

use crate::domain::libfabric::Entry;
use crate::transport::backend::{Action, Request};
use crate::transport::segments::{MOST_SEGMENTS, SegmentLimits};

pub(super) fn limits(entry: Entry<'_>) -> SegmentLimits {
    let (local, remote) = entry.iov_limits();
    SegmentLimits::new(local, remote)
}

/// Posts a read or write that has segments. Gives the call's name and its code.
///
/// # Safety
///
/// As for [`Backend::post`](crate::transport::backend::Backend::post), with `ep` enabled, the peer
/// in its address vector, and the caller's turn at the domain.
#[inline(never)]
pub(super) unsafe fn post(ep: *mut sys::fid_ep, request: &Request<'_>) -> (&'static str, isize) {
    // SAFETY: the request is being posted.
    let segments = unsafe { request.segments() };
    let (Action::Read(remote) | Action::Write(remote), Some(segments)) = (request.action, segments)
    else {
        unreachable!("only a read or write has segments");
    };
    let mut local = [sys::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; MOST_SEGMENTS];
    for (iov, segment) in local.iter_mut().zip(&segments.local) {
        let bytes = request.local.part(segment.offset, segment.len).bytes;
        *iov = sys::iovec { iov_base: bytes.address().cast(), iov_len: bytes.len() };
    }
    let mut target = [const { sys::fi_rma_iov { addr: 0, len: 0, key: 0 } }; MOST_SEGMENTS];
    for (iov, segment) in target.iter_mut().zip(&segments.remote) {
        let addr = remote.address + segment.offset as u64;
        *iov = sys::fi_rma_iov { addr, len: segment.len, key: remote.key };
    }
    let mut descriptors = [request.local.descriptor; MOST_SEGMENTS];
    let message = sys::fi_msg_rma {
        msg_iov: local.as_ptr(),
        desc: descriptors.as_mut_ptr(),
        iov_count: segments.local.len(),
        addr: request.peer.0,
        rma_iov: target.as_ptr(),
        rma_iov_count: segments.remote.len(),
        context: request.context.as_ptr().cast(),
        data: 0,
    };
    // SAFETY: the ranges are inside the bytes that the caller keeps registered until completion.
    // The provider copies the lists of ranges and descriptors before it returns.
    unsafe {
        if matches!(request.action, Action::Read(_)) {
            ("fi_readmsg", sys::fi_readmsg(ep, &message, sys::FI_COMPLETION))
        } else {
            let level = match segments.is_unconfirmed {
                true => sys::FI_INJECT_COMPLETE,
                false => sys::FI_DELIVERY_COMPLETE,
            };
            ("fi_writemsg", sys::fi_writemsg(ep, &message, sys::FI_COMPLETION | level))
        }
    }
}
