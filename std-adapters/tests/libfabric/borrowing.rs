//! Registering through a domain that the host runtime opened.

use std::ffi::{CString, c_int};
use std::sync::Arc;
use std::{ptr, thread};

use pinlane::buffer::{Buffer, Exposed};
use pinlane::domain::{Domain, DomainError, Libfabric, RawDomain};
use pinlane_libfabric_sys::{self as sys, Library};
use pinlane_test_support::LibfabricDouble;

use crate::support::{expose, key_number, register};

/// A runtime that uses libfabric by hand.
struct HostRuntime {
    library: Library,
    info: *mut sys::fi_info,
    domain: *mut sys::fid_domain,
    /// In the order of opening.
    objects: Vec<*mut sys::fid>,
}

// SAFETY: the one test that shares it makes its calls inside `exclusively`.
unsafe impl Sync for HostRuntime {}

impl HostRuntime {
    fn on(double: &LibfabricDouble, provider: &str) -> Self {
        // SAFETY: the double keeps to libfabric's contract.
        Self::open(unsafe { Library::load_from(double.path()) }.unwrap(), provider, !0b11)
    }

    fn open(library: Library, provider: &str, mr_mode: c_int) -> Self {
        let (mut info, mut fabric, mut domain) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the sequence of `fi_getinfo(3)`, with each result checked.
        unsafe {
            let hints = library.fi_dupinfo(ptr::null());
            (*hints).caps = sys::FI_RMA | sys::FI_TAGGED;
            (*hints).mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*(*hints).ep_attr).r#type = sys::FI_EP_RDM;
            (*(*hints).domain_attr).mr_mode = mr_mode;
            (*(*hints).fabric_attr).prov_name =
                libc::strdup(CString::new(provider).unwrap().as_ptr());
            assert_eq!(library.fi_getinfo(ptr::null(), ptr::null(), 0, hints, &mut info), 0);
            library.fi_freeinfo(hints);
            assert_eq!(library.fi_fabric((*info).fabric_attr, &mut fabric), 0);
            assert_eq!(sys::fi_domain(fabric, info, &mut domain), 0);
        }
        Self { library, info, domain, objects: vec![fabric.cast(), domain.cast()] }
    }

    fn open_endpoint(&mut self) -> *mut sys::fid_ep {
        let (mut av, mut cq, mut ep) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let mut av_attr = sys::fi_av_attr { r#type: sys::FI_AV_TABLE, ..Default::default() };
        let mut cq_attr =
            sys::fi_cq_attr { size: 128, format: sys::FI_CQ_FORMAT_TAGGED, ..Default::default() };
        // SAFETY: the sequence of `fi_endpoint(3)`, with each result checked.
        unsafe {
            assert_eq!(sys::fi_av_open(self.domain, &mut av_attr, &mut av), 0);
            assert_eq!(sys::fi_cq_open(self.domain, &mut cq_attr, &mut cq), 0);
            assert_eq!(sys::fi_endpoint(self.domain, self.info, &mut ep), 0);
            assert_eq!(sys::fi_ep_bind(ep, av.cast(), 0), 0);
            assert_eq!(sys::fi_ep_bind(ep, cq.cast(), sys::FI_TRANSMIT | sys::FI_RECV), 0);
            assert_eq!(sys::fi_enable(ep), 0);
        }
        self.objects.extend([av.cast(), cq.cast(), ep.cast::<sys::fid>()]);
        ep
    }

    fn try_register(&self, requested_key: u64) -> Result<*mut sys::fid, c_int> {
        static BYTES: [u8; 8] = [0; 8];
        let range = sys::iovec { iov_base: BYTES.as_ptr().cast_mut().cast(), iov_len: BYTES.len() };
        let attr = sys::fi_mr_attr {
            mr_iov: &range,
            iov_count: 1,
            access: sys::FI_REMOTE_READ,
            requested_key,
            ..Default::default()
        };
        let mut mr = ptr::null_mut();
        // SAFETY: the domain is open, and the bytes are static and only to be read.
        match unsafe { sys::fi_mr_regattr(self.domain, &attr, 0, &mut mr) } {
            0 => Ok(mr.cast()),
            code => Err(code),
        }
    }

    fn describe(&self) -> RawDomain {
        // SAFETY: the info lives as long as `self`.
        let attr = unsafe { &*(*self.info).domain_attr };
        RawDomain::new(self.domain.cast(), attr.mr_mode, attr.mr_key_size, attr.threading)
    }
}

impl Drop for HostRuntime {
    fn drop(&mut self) {
        // SAFETY: each object is ours and open, and they close last first.
        unsafe {
            self.objects.iter().rev().for_each(|&object| assert_eq!(sys::fi_close(object), 0));
            self.library.fi_freeinfo(self.info);
        }
    }
}

fn borrow(raw: RawDomain) -> Result<Arc<dyn Domain>, DomainError> {
    // SAFETY: each test drops the result before its host. A false description is refused unused.
    Ok(unsafe { Libfabric::from_raw(raw) }?)
}

#[test]
fn a_borrowed_domain_registers_and_is_left_open() {
    let double = LibfabricDouble::load();
    let host = HostRuntime::on(&double, "verbs");
    let domain = borrow(host.describe()).unwrap();
    let buffer = expose(&domain);
    assert_eq!(buffer.remote_key(&*domain).unwrap().base(), buffer.address().addr() as u64);
    drop((buffer, domain));
    assert_eq!(double.open_objects(), ["domain", "fabric", "info"]);
}

#[test]
fn keys_that_the_host_holds_are_skipped_on_real_providers() {
    for provider in ["tcp;ofi_rxm", "shm", "sockets"] {
        let mut host = HostRuntime::open(Library::load().unwrap(), provider, 0);
        let taken: Vec<_> = (10..19).map(|key| host.try_register(key).unwrap()).collect();
        host.objects.extend(taken);
        let domain = borrow(host.describe().keys(10..20)).unwrap();
        let buffer = expose(&domain);
        assert_eq!(key_number(&buffer, &domain), 19, "{provider}");
        assert_eq!(host.try_register(19), Err(-sys::FI_ENOKEY), "{provider}");
        let error = register::<Exposed>(&domain, 1).unwrap_err();
        assert!(error.to_string().contains("more than 1 registrations"), "{provider}: {error}");
    }
}

#[test]
fn the_old_basic_mode_means_addresses_and_provider_keys() {
    let host = HostRuntime::open(Library::load().unwrap(), "sockets", sys::FI_MR_BASIC);
    let domain = borrow(host.describe()).unwrap();
    let buffer = expose(&domain);
    assert_eq!(buffer.remote_key(&*domain).unwrap().base(), buffer.address().addr() as u64);
    assert_eq!(domain.info().max_registrations, None);
}

#[test]
fn regions_are_bound_to_the_hosts_endpoint() {
    let double = LibfabricDouble::load();
    let mut host = HostRuntime::on(&double, "cxi-prov-key");
    let error = borrow(host.describe()).unwrap_err();
    assert!(error.to_string().contains("RawDomain::endpoint"), "{error}");

    let endpoint = host.open_endpoint();
    expose(&borrow(host.describe().endpoint(endpoint.cast())).unwrap());
    assert_eq!((double.calls("fi_mr_bind"), double.calls("fi_mr_enable")), (1, 1));
}

#[test]
fn the_host_and_pinlane_take_turns_on_a_serialised_domain() {
    let double = LibfabricDouble::load();
    double.limit_threading(sys::FI_THREAD_DOMAIN);
    let host = HostRuntime::on(&double, "efa");
    // SAFETY: it is dropped before the host, whose calls are all inside `exclusively`.
    let borrowed = unsafe { Libfabric::from_raw(host.describe()) }.unwrap();
    let domain: Arc<dyn Domain> = borrowed.clone();
    thread::scope(|scope| {
        scope.spawn(|| (0..30).for_each(|_| drop(expose(&domain))));
        for _ in 0..30 {
            // SAFETY: the region was just opened.
            borrowed.exclusively(|| unsafe { sys::fi_close(host.try_register(0).unwrap()) });
        }
    });
    assert_eq!(double.calls("fi_close(mr)"), 60);
}

#[test]
fn what_cannot_be_obeyed_is_refused_by_name() {
    let double = LibfabricDouble::load();
    let host = HostRuntime::on(&double, "one-byte-keys");
    let described = |mr_mode, key_size| {
        RawDomain::new(host.domain.cast(), mr_mode, key_size, sys::FI_THREAD_SAFE)
    };
    for (raw, named) in [
        (RawDomain::new(ptr::null_mut(), 0, 8, sys::FI_THREAD_SAFE), "null"),
        (described(sys::FI_MR_RAW, 8), "FI_MR_RAW"),
        (described(0, 16), "more than 8 bytes"),
        (described(1 << 20, 8), "0x100000"),
        (host.describe().keys(7..7), "7..7"),
        (host.describe().keys(0..300), "below 255"),
    ] {
        let error = borrow(raw).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
}

/// A double that saw nothing would make every other test pass.
#[test]
fn the_double_notices_misuse_and_leaks() {
    let double = LibfabricDouble::load();
    let mut host = HostRuntime::on(&double, "cxi");
    assert_eq!(host.try_register(5), Err(-sys::FI_EINVAL));
    host.try_register(500).unwrap();
    let ep = host.open_endpoint();
    let mut byte = 0u8;
    // SAFETY: the double refuses these calls, and touches nothing.
    unsafe {
        sys::fi_close(host.domain.cast());
        sys::fi_trecv(
            ep,
            (&raw mut byte).cast(),
            1,
            ep.cast(),
            sys::FI_ADDR_UNSPEC,
            0,
            0,
            ptr::null_mut(),
        );
    }
    host.objects.clear();
    drop(host);
    assert_eq!(
        double.take_violations(),
        [
            "fi_mr_regattr: cxi's keys 0-99 are special",
            "fi_close(domain): 4 objects are still open",
            "fi_trecv: a stale or foreign descriptor",
        ]
    );
    assert_eq!(double.into_leaks(), ["av", "cq", "domain", "ep", "fabric", "mr"]);
}
