//! The calls that the C headers define inline: each goes through a table in its object.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::constants::{FI_ENABLE, FI_ENOSYS};
use crate::types::*;

/// Declares `fn name(arguments) = table.entry(what is passed)`.
macro_rules! calls {
    ($(
        $page:literal
        fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty =
            $object:ident $(.$table:ident)+ => $entry:ident($($passed:expr),*);
    )*) => {$(
        #[doc = concat!("`", stringify!($name), "`, or `-FI_ENOSYS` if the provider has none.")]
        ///
        /// # Safety
        ///
        #[doc = concat!("`", stringify!($object), "` must be open, and the call must keep to `")]
        #[doc = concat!($page, "(3)` and to the domain's threading level.")]
        #[inline]
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller passes an open object, whose tables the provider keeps valid, and
            // arguments that keep to the manual.
            unsafe {
                let table = (*$object)$(.$table)+;
                match if table.is_null() { None } else { (*table).$entry } {
                    Some(entry) => entry($($passed),*),
                    None => -(FI_ENOSYS as $result),
                }
            }
        }
    )*};
}

/// As `calls!`, for entries that a table's declaration leaves untyped or stops short of. Those
/// declarations are public, and so cannot change. Each entry is found by its position.
macro_rules! calls_by_position {
    ($(
        $page:literal
        fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty =
            $object:ident.$table:ident => $struct:ident.$entry:ident[$position:literal]
            ($($passed:expr => $as:ty),*);
    )*) => {
        $(
            #[doc = concat!("`", stringify!($name), "`, or `-FI_ENOSYS` if the provider has none.")]
            ///
            /// # Safety
            ///
            #[doc = concat!("`", stringify!($object), "` must be open, and the call must keep to `")]
            #[doc = concat!($page, "(3)` and to the domain's threading level.")]
            #[allow(clippy::too_many_arguments)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                // SAFETY: as in `calls!`. Every release's table has this entry at this position.
                unsafe {
                    let table: *mut $struct = (*$object).$table;
                    let table = table.cast::<Option<unsafe extern "C" fn($($as),*) -> $result>>();
                    match if table.is_null() { None } else { *table.add($position) } {
                        Some(entry) => entry($($passed),*),
                        None => -(FI_ENOSYS as $result),
                    }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) const POSITIONS: &[(&str, &str, usize)] =
            &[$((stringify!($struct), stringify!($entry), $position),)*];
    };
}

calls_by_position! {
    "fi_cntr"
    fn fi_cntr_open(
        domain: *mut fid_domain, attr: *mut fi_cntr_attr, counter: *mut *mut fid_cntr
    ) -> c_int = domain.ops => fi_ops_domain.cntr_open[5](
        domain => *mut fid_domain, attr => *mut fi_cntr_attr, counter => *mut *mut fid_cntr,
        ptr::null_mut() => *mut c_void
    );
    "fi_eq"
    fn fi_eq_open(fabric: *mut fid_fabric, attr: *mut fi_eq_attr, eq: *mut *mut fid_eq) -> c_int =
        fabric.ops => fi_ops_fabric.eq_open[3](
            fabric => *mut fid_fabric, attr => *mut fi_eq_attr, eq => *mut *mut fid_eq,
            ptr::null_mut() => *mut c_void
        );
    "fi_endpoint"
    fn fi_setopt(
        ep: *mut fid_ep, level: c_int, option: c_int, value: *const c_void, len: usize
    ) -> c_int = ep.ops => fi_ops_ep.setopt[3](
        ep.cast() => *mut fid, level => c_int, option => c_int, value => *const c_void, len => usize
    );
    "fi_av"
    fn fi_av_remove(av: *mut fid_av, addresses: *mut fi_addr_t, count: usize) -> c_int =
        av.ops => fi_ops_av.remove[4](
            av => *mut fid_av, addresses => *mut fi_addr_t, count => usize, 0 => u64
        );
    "fi_cm"
    fn fi_setname(ep: *mut fid_ep, name: *mut c_void, len: usize) -> c_int =
        ep.cm => fi_ops_cm.setname[1](ep.cast() => *mut fid, name => *mut c_void, len => usize);
    "fi_tagged"
    fn fi_trecvmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize =
        ep.tagged => fi_ops_tagged.recvmsg[3](
            ep => *mut fid_ep, message => *const fi_msg_tagged, flags => u64
        );
    "fi_tagged"
    fn fi_tsenddata(
        ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
        peer: fi_addr_t, tag: u64, context: *mut c_void
    ) -> isize = ep.tagged => fi_ops_tagged.senddata[8](
        ep => *mut fid_ep, buf => *const c_void, len => usize, desc => *mut c_void, data => u64,
        peer => fi_addr_t, tag => u64, context => *mut c_void
    );
    "fi_rma"
    fn fi_readmsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize =
        ep.rma => fi_ops_rma.readmsg[3](
            ep => *mut fid_ep, message => *const fi_msg_rma, flags => u64
        );
}

/// The `iov_limit` and `rma_iov_limit` that follow the declared fields of `fi_tx_attr`.
///
/// # Safety
///
/// `attr` must point to a whole attribute that libfabric made.
pub unsafe fn iov_limits(attr: *const fi_tx_attr) -> (usize, usize) {
    // SAFETY: every release has these two fields there.
    unsafe { attr.add(1).cast::<[usize; 2]>().read() }.into()
}

calls! {
    "fi_fabric"
    fn fi_close(object: *mut fid) -> c_int = object.ops => close(object);
    "fi_control"
    fn fi_control(object: *mut fid, command: c_int, argument: *mut c_void) -> c_int =
        object.ops => control(object, command, argument);
    "fi_poll"
    fn fi_trywait(fabric: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int =
        fabric.ops => trywait(fabric, objects, count);
    "fi_domain"
    fn fi_domain(fabric: *mut fid_fabric, info: *mut fi_info, domain: *mut *mut fid_domain) -> c_int =
        fabric.ops => domain(fabric, info, domain, ptr::null_mut());

    "fi_mr"
    fn fi_mr_regattr(
        domain: *mut fid_domain, attr: *const fi_mr_attr, flags: u64, mr: *mut *mut fid_mr
    ) -> c_int = domain.mr => regattr(domain.cast(), attr, flags, mr);
    "fi_mr"
    fn fi_mr_bind(mr: *mut fid_mr, object: *mut fid, flags: u64) -> c_int =
        mr.fid.ops => bind(mr.cast(), object, flags);
    "fi_mr"
    fn fi_mr_enable(mr: *mut fid_mr) -> c_int =
        mr.fid.ops => control(mr.cast(), FI_ENABLE, ptr::null_mut());

    "fi_av"
    fn fi_av_open(domain: *mut fid_domain, attr: *mut fi_av_attr, av: *mut *mut fid_av) -> c_int =
        domain.ops => av_open(domain, attr, av, ptr::null_mut());
    "fi_av"
    fn fi_av_insert(
        av: *mut fid_av, names: *const c_void, count: usize, addresses: *mut fi_addr_t
    ) -> c_int = av.ops => insert(av, names, count, addresses, 0, ptr::null_mut());

    "fi_cq"
    fn fi_cq_open(domain: *mut fid_domain, attr: *mut fi_cq_attr, cq: *mut *mut fid_cq) -> c_int =
        domain.ops => cq_open(domain, attr, cq, ptr::null_mut());
    "fi_cq"
    fn fi_cq_read(cq: *mut fid_cq, entries: *mut c_void, count: usize) -> isize =
        cq.ops => read(cq, entries, count);
    "fi_cq"
    fn fi_cq_readerr(cq: *mut fid_cq, entry: *mut fi_cq_err_entry, flags: u64) -> isize =
        cq.ops => readerr(cq, entry, flags);

    "fi_cntr"
    fn fi_cntr_read(counter: *mut fid_cntr) -> i64 = counter.ops => read(counter);

    "fi_eq"
    fn fi_eq_readerr(eq: *mut fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize =
        eq.ops => readerr(eq, entry, flags);

    "fi_endpoint"
    fn fi_endpoint(domain: *mut fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep) -> c_int =
        domain.ops => endpoint(domain, info, ep, ptr::null_mut());
    "fi_endpoint"
    fn fi_ep_bind(ep: *mut fid_ep, object: *mut fid, flags: u64) -> c_int =
        ep.fid.ops => bind(ep.cast(), object, flags);
    "fi_endpoint"
    fn fi_enable(ep: *mut fid_ep) -> c_int =
        ep.fid.ops => control(ep.cast(), FI_ENABLE, ptr::null_mut());
    "fi_endpoint"
    fn fi_cancel(ep: *mut fid_ep, context: *mut c_void) -> isize =
        ep.ops => cancel(ep.cast(), context);
    "fi_cm"
    fn fi_getname(ep: *mut fid_ep, name: *mut c_void, len: *mut usize) -> c_int =
        ep.cm => getname(ep.cast(), name, len);

    "fi_tagged"
    fn fi_tsend(
        ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
        tag: u64, context: *mut c_void
    ) -> isize = ep.tagged => send(ep, buf, len, desc, peer, tag, context);
    "fi_tagged"
    fn fi_tinject(
        ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t, tag: u64
    ) -> isize = ep.tagged => inject(ep, buf, len, peer, tag);
    "fi_tagged"
    fn fi_trecv(
        ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
        tag: u64, ignore: u64, context: *mut c_void
    ) -> isize = ep.tagged => recv(ep, buf, len, desc, peer, tag, ignore, context);
    "fi_tagged"
    fn fi_trecvv(
        ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize, peer: fi_addr_t,
        tag: u64, ignore: u64, context: *mut c_void
    ) -> isize = ep.tagged => recvv(ep, iov, desc, count, peer, tag, ignore, context);

    "fi_rma"
    fn fi_read(
        ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
        address: u64, key: u64, context: *mut c_void
    ) -> isize = ep.rma => read(ep, buf, len, desc, peer, address, key, context);
    "fi_rma"
    fn fi_writemsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize =
        ep.rma => writemsg(ep, message, flags);
}
