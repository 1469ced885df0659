//! uGNI, on its stand-in.

use std::process::{self, Command};
use std::sync::Arc;
use std::thread;

use pinlane::buffer::{Buffer, Exposed, Registered};
use pinlane::domain::{Access, DomainError, Host, KeyError, Ugni};
use pinlane::memory::{Memory, page_size};
use pinlane_test_support::StandIn::Ugni as LIBRARY;
use pinlane_test_support::{CLibrary, StandIn, isolated, isolated_rounds};

use crate::conformance;
use crate::support::{assert_mentions, assert_missing, with};
use crate::user::UserNic;

fn with_changes(change: impl FnOnce(&mut Command) -> &mut Command, body: impl FnOnce()) {
    let prepare = |command: &mut Command| {
        StandIn::install(&[LIBRARY], command);
        change(command);
    };
    isolated(prepare, body);
}

fn expose(nic: &Arc<Ugni>, access: Access) -> Registered<Exposed> {
    Registered::with_access(Memory::host(page_size()).unwrap(), &[nic.clone()], access).unwrap()
}

/// The address, length and flags that the library has for a memory handle.
fn resolve(handle: *const [u64; 2]) -> [u64; 3] {
    type Resolve = unsafe extern "C" fn(*const [u64; 2], &mut [u64; 3]);
    let mut found = [0; 3];
    // SAFETY: this is the type in `ugni.c`, and every caller passes a live handle.
    unsafe { LIBRARY.function::<Resolve>("stand_in_resolve")(handle, &mut found) };
    found
}

fn newest_instance() -> u32 {
    // SAFETY: this is the type in `ugni.c`.
    unsafe { LIBRARY.function::<extern "C" fn() -> u32>("stand_in_instance")() }
}

#[test]
fn ugni_conforms() {
    with(&[LIBRARY], || conformance::check(&[Ugni::open().unwrap()]));
}

#[test]
fn ugni_conforms_beside_other_domains() {
    with(&[LIBRARY], || {
        conformance::check(&[Host::plain(), Ugni::open().unwrap(), UserNic::new(100)]);
    });
}

#[test]
fn one_domain_is_shared_until_its_last_user_goes_and_can_then_be_reopened() {
    with(&[LIBRARY], || {
        let (first, second) = (Ugni::open().unwrap(), Ugni::open().unwrap());
        assert!(Arc::ptr_eq(&first, &second));
        assert_eq!((LIBRARY.held(), first.address()), (1, 5494));
        let (buffer, instance) = (expose(&first, Access::all()), newest_instance());

        drop((first, second));
        assert_eq!(LIBRARY.held(), 2, "the registration keeps the domain");
        drop(buffer);
        assert_eq!(LIBRARY.held(), 0);

        let _buffer = expose(&Ugni::open().unwrap(), Access::all());
        assert_eq!(LIBRARY.held(), 2);
        assert_ne!(newest_instance(), instance);
    });
}

#[test]
fn calls_never_overlap_while_threads_open_register_and_close() {
    with(&[LIBRARY], || {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    (0..40).for_each(|_| drop(expose(&Ugni::open().unwrap(), Access::all())))
                });
            }
        });
        assert_eq!(LIBRARY.held(), 0);
    });
}

#[test]
fn the_instance_id_holds_the_process_id_where_ucx_has_it() {
    with(&[LIBRARY], || {
        let _nic = Ugni::open().unwrap();
        let pid_max = std::fs::read_to_string("/proc/sys/kernel/pid_max").unwrap();
        let shift = 32 - pid_max.trim().parse::<u32>().unwrap().next_power_of_two().ilog2();
        let first_of_ucx = 1 << 31 | process::id() << shift;
        assert_eq!(newest_instance() >> shift, first_of_ucx >> shift);
        assert!(newest_instance() - first_of_ucx >= 512);
    });
}

#[test]
fn memory_with_no_right_to_write_is_registered_read_only() {
    with(&[LIBRARY], || {
        let nic = Ugni::open().unwrap();
        for (access, flags) in [
            (Access::LOCAL_READ | Access::REMOTE_READ, 0x101),
            (Access::LOCAL_WRITE, 0x100),
            (Access::REMOTE_WRITE, 0x100),
        ] {
            let buffer = expose(&nic, access);
            let expected = [buffer.address().addr() as u64, page_size() as u64, flags];
            assert_eq!(resolve(buffer.descriptor(&*nic).unwrap().cast()), expected);
        }
    });
}

#[test]
fn the_ucx_key_is_the_magic_and_the_handle_byte_for_byte() {
    with(&[LIBRARY], || {
        let nic = Ugni::open().unwrap();
        let buffer = expose(&nic, Access::all());
        let key = buffer.remote_key(&*nic).unwrap();
        // The stand-in's first handle.
        let handle = [0x1122_3344_5566_7788, 1];
        assert_eq!(resolve(&handle)[0], key.base());

        let packed = Ugni::pack_ucx_key(&key).unwrap();
        assert_eq!(
            packed,
            [0xdead_beef, handle[0], handle[1]].map(u64::to_ne_bytes).as_flattened()
        );
        let misaligned = [&[0], &packed[..]].concat();
        assert_eq!(
            nic.unpack_ucx_key(&misaligned[1..], key.base(), key.len(), key.access()),
            Ok(key)
        );
    });
}

#[test]
fn a_truncated_or_foreign_ucx_key_is_refused() {
    with(&[LIBRARY], || {
        let nic = Ugni::open().unwrap();
        let unpack = |bytes: &[u8], base| nic.unpack_ucx_key(bytes, base, 8, Access::REMOTE);
        let words = [0xdead_beef, 1, 2, 3].map(u64::to_ne_bytes);
        let bytes = words.as_flattened();
        for found in (0..=32).filter(|&len| len != 24) {
            assert_eq!(
                unpack(&bytes[..found], 0),
                Err(KeyError::WrongLength { expected: 24, found })
            );
        }
        assert_eq!(unpack(&bytes[8..], 0), Err(KeyError::NotAKey));
        assert!(matches!(unpack(&bytes[..24], u64::MAX), Err(KeyError::Corrupt(_))));

        let other = UserNic::new(1);
        let buffer = Registered::<Exposed>::new(vec![0].into(), &[other.clone()]).unwrap();
        let foreign = Ugni::pack_ucx_key(&buffer.remote_key(&*other).unwrap());
        assert!(matches!(foreign, Err(KeyError::ForeignDomain { .. })));

        let empty = Registered::<Exposed>::new(Vec::new().into(), &[nic.clone()]).unwrap();
        assert_eq!(Ugni::pack_ucx_key(&empty.remote_key(&*nic).unwrap()), Err(KeyError::NoKey));
    });
}

#[test]
fn a_cookie_that_was_written_back_as_a_negative_number_is_accepted() {
    with_changes(|job| job.env("PMI_GNI_COOKIE", "-706871296"), || drop(Ugni::open().unwrap()));
}

#[test]
fn a_missing_or_malformed_variable_is_named() {
    const CASES: [(&str, Option<&str>); 7] = [
        ("PMI_GNI_PTAG", None),
        ("PMI_GNI_PTAG", Some("")),
        ("PMI_GNI_PTAG", Some("256:1")),
        ("PMI_GNI_PTAG", Some("-1")),
        ("PMI_GNI_COOKIE", None),
        ("PMI_GNI_COOKIE", Some("0x10")),
        ("PMI_GNI_COOKIE", Some("4294967296")),
    ];
    isolated_rounds(
        |command, round| {
            StandIn::install(&[LIBRARY], command);
            match CASES[round] {
                (name, Some(value)) => command.env(name, value),
                (name, None) => command.env_remove(name),
            };
        },
        |round| {
            let (name, value) = CASES[round];
            assert_missing(Ugni::open(), &[name, value.unwrap_or("is not set")]);
            round + 1 < CASES.len()
        },
    );
}

#[test]
fn a_machine_that_is_no_cray_is_told_of_both_the_library_and_the_variable() {
    with_changes(
        |job| job.env("PINLANE_UGNI", "/nonexistent").env_remove("PMI_GNI_PTAG"),
        || assert_missing(Ugni::open(), &["libugni.so.0", "/nonexistent", "PMI_GNI_PTAG"]),
    );
}

#[test]
fn a_library_that_lacks_a_function_names_it() {
    let hollow = CLibrary::new("hollow.so").file("hollow.c", "int nothing;");
    with_changes(
        |job| job.env("PINLANE_UGNI", hollow.build().join("hollow.so")),
        || assert_missing(Ugni::open(), &["has no GNI_GetNumLocalDevices"]),
    );
}

#[test]
fn a_node_with_no_nic_says_so() {
    with_changes(
        |job| job.env("STAND_IN_DEVICES", "0"),
        || assert_missing(Ugni::open(), &["no Gemini or Aries device"]),
    );
}

#[test]
fn an_interrupted_attach_is_tried_again() {
    with(&[LIBRARY], || {
        LIBRARY.fail(4, 1);
        let _nic = Ugni::open().unwrap();
        assert_eq!(LIBRARY.failed_call(), Some("GNI_CdmAttach"));
    });
}

#[test]
fn an_attach_that_is_always_interrupted_gives_up() {
    with_changes(
        |job| job.env("STAND_IN_FAIL", "GNI_CdmAttach:1"),
        || assert_mentions(Ugni::open().unwrap_err(), &["GNI_CdmAttach", "GNI_RC_NOT_DONE"]),
    );
}

#[test]
fn errors_keep_the_call_and_the_code_and_suggest_a_cure() {
    with(&[LIBRARY], || {
        let nic = Ugni::open().unwrap();
        for (code, words) in [
            (3, "GNI_RC_ERROR_RESOURCE (3); a node has only about a thousand registrations"),
            (13, "GNI_RC_ERROR_NOMEM (13)"),
            (14, "an unknown code (14)"),
            (-1, "an unknown code (-1)"),
        ] {
            LIBRARY.fail(1, code);
            let error = Registered::<Exposed>::new(vec![0].into(), &[nic.clone()]).unwrap_err();
            let Some(&DomainError::Call { call, code: kept, .. }) = error.domain_error() else {
                panic!("{error:?}");
            };
            assert_eq!((call, kept), ("GNI_MemRegister", code));
            assert_mentions(error, &[words]);
        }
    });
}
