//! The C structures, as far as libfabric 1.15 has them and we use them.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

pub use libc::iovec;

/// A peer's index in an address vector.
pub type fi_addr_t = u64;

/// A table entry that is declared without its type.
pub type Unused = *const c_void;

/// C's `struct fi_mr_dmabuf`, of libfabric 1.20 and later.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_mr_dmabuf {
    /// The dma-buf.
    pub fd: c_int,
    /// How far into it the region starts.
    pub offset: u64,
    /// The region's length.
    pub len: usize,
    /// The address of the dma-buf's first byte.
    pub base_addr: *mut c_void,
}

/// C's `struct fi_info`, as far as the field that follows those of [`fi_info`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_info_with_nic {
    /// The fields before it.
    pub info: fi_info,
    /// The NIC's attributes, or null.
    pub nic: *mut fid_nic,
}

/// Declares C structures, and lists their layouts for the check against the C headers.
///
/// Structures grow at the end between releases, so each is one of:
/// - `Exact`: the same size in every release.
/// - `Prefix`: the library allocates it, and we declare no more than its oldest form.
/// - `Padded`: we allocate it, so it ends in zeroed room for fields that newer releases read.
macro_rules! structures {
    ($($fit:ident $name:ident { $($field:ident: $type:ty,)* $(..$room:literal)? })*) => {
        $(
            #[doc = concat!("C's `struct ", stringify!($name), "`.")]
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            #[allow(missing_docs)]
            pub struct $name {
                $(pub $field: $type,)*
                $(
                    /// Room for the fields of newer releases. It must stay zeroed.
                    pub room: [u64; $room],
                )?
            }

            structures!(@default $fit $name);
        )*

        #[cfg(test)]
        pub(crate) const LAYOUTS: &[crate::header_check::Layout] = &[$(
            crate::header_check::Layout {
                name: stringify!($name),
                fit: crate::header_check::Fit::$fit,
                size: size_of::<$name>(),
                align: align_of::<$name>(),
                fields: &[$(
                    (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
                )*],
            },
        )*];
    };
    (@default Prefix $name:ident) => {};
    (@default $fit:ident $name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the fields are integers and raw pointers, for which zero is valid.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

structures! {
    Exact fid {
        fclass: usize,
        context: *mut c_void,
        ops: *mut fi_ops,
    }
    Prefix fi_ops {
        size: usize,
        close: Option<unsafe extern "C" fn(*mut fid) -> c_int>,
        bind: Option<unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int>,
        control: Option<unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int>,
    }
    Exact fi_context2 {
        internal: [*mut c_void; 8],
    }

    Prefix fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut c_void,
        dest_addr: *mut c_void,
        handle: *mut fid,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
    }
    Prefix fid_nic {
        fid: fid,
        device_attr: Unused,
        bus_attr: *mut fi_bus_attr,
        link_attr: *mut fi_link_attr,
    }
    Prefix fi_bus_attr {
        bus_type: c_int,
        attr: fi_pci_attr,
    }
    Exact fi_pci_attr {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }
    Prefix fi_link_attr {
        address: *mut c_char,
        mtu: usize,
        speed: usize,
    }
    Prefix fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
    }
    Prefix fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }
    Prefix fi_ep_attr {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
    }
    Prefix fi_domain_attr {
        domain: *mut fid_domain,
        name: *mut c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
        mr_key_size: usize,
    }
    Prefix fi_fabric_attr {
        fabric: *mut fid_fabric,
        name: *mut c_char,
        prov_name: *mut c_char,
        prov_version: u32,
        api_version: u32,
    }

    Prefix fid_fabric {
        fid: fid,
        ops: *mut fi_ops_fabric,
    }
    Prefix fi_ops_fabric {
        size: usize,
        domain: Option<
            unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, *mut c_void)
                -> c_int,
        >,
        passive_ep: Unused,
        eq_open: Unused,
        wait_open: Unused,
        trywait: Option<unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int>,
    }

    Prefix fid_domain {
        fid: fid,
        ops: *mut fi_ops_domain,
        mr: *mut fi_ops_mr,
    }
    Prefix fi_ops_domain {
        size: usize,
        av_open: Option<
            unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, *mut c_void)
                -> c_int,
        >,
        cq_open: Option<
            unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, *mut c_void)
                -> c_int,
        >,
        endpoint: Option<
            unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, *mut c_void)
                -> c_int,
        >,
    }

    Prefix fid_mr {
        fid: fid,
        mem_desc: *mut c_void,
        key: u64,
    }
    Prefix fi_ops_mr {
        size: usize,
        reg: Unused,
        regv: Unused,
        regattr: Option<
            unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
        >,
    }
    Padded fi_mr_attr {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: *mut c_void,
        auth_key_size: usize,
        auth_key: *mut u8,
        iface: c_int,
        device: u64,
        ..16
    }

    Prefix fid_av {
        fid: fid,
        ops: *mut fi_ops_av,
    }
    Prefix fi_ops_av {
        size: usize,
        insert: Option<
            unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64, *mut c_void)
                -> c_int,
        >,
    }
    Padded fi_av_attr {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: *mut c_void,
        flags: u64,
        ..8
    }

    Prefix fid_cq {
        fid: fid,
        ops: *mut fi_ops_cq,
    }
    Prefix fi_ops_cq {
        size: usize,
        read: Option<unsafe extern "C" fn(*mut fid_cq, *mut c_void, usize) -> isize>,
        readfrom: Unused,
        readerr: Option<unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize>,
    }
    Padded fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: *mut c_void,
        ..8
    }
    Exact fi_cq_msg_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
    }
    Exact fi_cq_data_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
    }
    Exact fi_cq_tagged_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
    }
    Padded fi_cq_err_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
        ..8
    }

    Exact fi_cntr_attr {
        events: c_int,
        wait_obj: c_int,
        wait_set: *mut c_void,
        flags: u64,
    }
    Prefix fid_cntr {
        fid: fid,
        ops: *mut fi_ops_cntr,
    }
    Prefix fi_ops_cntr {
        size: usize,
        read: Option<unsafe extern "C" fn(*mut fid_cntr) -> i64>,
    }

    Prefix fid_eq {
        fid: fid,
        ops: *mut fi_ops_eq,
    }
    Prefix fi_ops_eq {
        size: usize,
        read: Unused,
        readerr: Option<unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize>,
    }
    Padded fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_set: *mut c_void,
        ..8
    }
    Padded fi_eq_err_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
        ..8
    }

    Prefix fid_ep {
        fid: fid,
        ops: *mut fi_ops_ep,
        cm: *mut fi_ops_cm,
        msg: Unused,
        rma: *mut fi_ops_rma,
        tagged: *mut fi_ops_tagged,
    }
    Prefix fi_ops_ep {
        size: usize,
        cancel: Option<unsafe extern "C" fn(*mut fid, *mut c_void) -> isize>,
    }
    Prefix fi_ops_cm {
        size: usize,
        setname: Unused,
        getname: Option<unsafe extern "C" fn(*mut fid, *mut c_void, *mut usize) -> c_int>,
    }
    Prefix fi_ops_tagged {
        size: usize,
        recv: Option<
            unsafe extern "C" fn(
                *mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void,
            ) -> isize,
        >,
        recvv: Option<
            unsafe extern "C" fn(
                *mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, u64, *mut c_void,
            ) -> isize,
        >,
        recvmsg: Unused,
        send: Option<
            unsafe extern "C" fn(
                *mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, u64, *mut c_void,
            ) -> isize,
        >,
        sendv: Unused,
        sendmsg: Unused,
        inject: Option<
            unsafe extern "C" fn(*mut fid_ep, *const c_void, usize, fi_addr_t, u64) -> isize,
        >,
    }
    Exact fi_msg_tagged {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        tag: u64,
        ignore: u64,
        context: *mut c_void,
        data: u64,
    }
    Prefix fi_ops_rma {
        size: usize,
        read: Option<
            unsafe extern "C" fn(
                *mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void,
            ) -> isize,
        >,
        readv: Unused,
        readmsg: Unused,
        write: Unused,
        writev: Unused,
        writemsg: Option<unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize>,
    }
    Exact fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }
    Exact fi_msg_rma {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: *mut c_void,
        data: u64,
    }
}

// The provider is promised eight pointers of scratch, whichever context mode it asks for.
static_assertions::assert_eq_size!(fi_context2, [usize; 8]);
