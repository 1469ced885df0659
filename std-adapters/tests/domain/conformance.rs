//! What every domain must do, alone or composed with others.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;

use pinlane::buffer::{Buffer, Exposed, Local, Pool, Registered};
use pinlane::domain::{Access, Domain, DomainInfo, KeyError, KeyFamily, MemoryKinds, RemoteKey};
use pinlane::memory::{Memory, page_size};

use crate::support::{assert_mentions, pattern};
use crate::user::UserNic;

type Domains<'a> = &'a [Arc<dyn Domain>];

/// Ends part-way through a page.
const LEN: usize = 5000;

/// Runs the whole suite on memory that is registered with all of `domains` at once.
pub(crate) fn check(domains: Domains<'_>) {
    let holders = || domains.iter().map(Arc::strong_count).collect::<Vec<_>>();
    let holders_before = holders();
    for domain in domains {
        it_describes_itself(domain.info());
        it_refuses_bytes_that_are_not_its_key(&**domain);
    }
    registering_keeps_the_contents(domains);
    memory_with_no_remote_right_has_no_key(domains);
    a_key_carries_the_bounds_and_the_rights(domains);
    live_registrations_have_different_keys(domains);
    empty_memory_registers(domains);
    a_vector_registers_and_comes_back(domains);
    a_later_refusal_undoes_the_registrations(domains);
    threads_register_at_once_and_release_each_others(domains);
    a_pool_grows_and_each_entry_has_its_own_key(domains);
    assert_eq!(holders(), holders_before, "something still holds a domain");
}

fn filled(len: usize) -> Memory {
    let memory = Memory::host(len).unwrap();
    memory.copy_in(0, &pattern(len)).unwrap();
    memory
}

fn with_keys(domains: Domains<'_>) -> impl Iterator<Item = &dyn Domain> {
    domains.iter().map(|domain| &**domain).filter(|domain| domain.info().key_family.is_some())
}

fn it_describes_itself(info: &DomainInfo) {
    assert!(!info.name.is_empty());
    assert!(info.memory_kinds.contains(MemoryKinds::HOST));
    assert!(info.max_registration_len >= page_size() && info.max_registrations != Some(0));
    assert!(info.key_size <= RemoteKey::MAX_TOKEN_LEN);
    assert_eq!(info.key_size > 0, info.key_family.is_some());
    assert!(info.registration_cost.is_none_or(|c| c.fixed_ns >= 0.0 && c.per_byte_ns >= 0.0));
}

fn it_refuses_bytes_that_are_not_its_key(domain: &dyn Domain) {
    let mut stranger = DomainInfo::new("stranger");
    stranger.key_family = Some(KeyFamily::new(*b"????"));
    let foreign = RemoteKey::new(&stranger, &[1; 8], 0, 1, Access::REMOTE).unwrap().pack();
    assert!(matches!(domain.unpack_key(&foreign), Err(KeyError::ForeignDomain { .. })));
    assert_eq!(domain.unpack_key(&[0; RemoteKey::PACKED_LEN]), Err(KeyError::NotAKey));
}

fn registering_keeps_the_contents(domains: Domains<'_>) {
    let mut memory = filled(LEN);
    // The second time shows that the first was really undone.
    for _ in 0..2 {
        let buffer = Registered::<Local>::new(memory, domains).unwrap();
        assert_eq!(buffer[..], pattern(LEN));
        assert!(domains.iter().all(|domain| buffer.descriptor(&**domain).is_some()));
        memory = buffer.into_memory().unwrap();
    }
    assert_eq!(memory.as_mut_slice().unwrap(), pattern(LEN));
}

fn memory_with_no_remote_right_has_no_key(domains: Domains<'_>) {
    for access in [Access::LOCAL_READ, Access::LOCAL_WRITE, Access::LOCAL] {
        let buffer = Registered::<Exposed>::with_access(filled(LEN), domains, access).unwrap();
        for domain in domains {
            assert_eq!(buffer.remote_key(&**domain), Err(KeyError::NoKey));
        }
    }
}

fn a_key_carries_the_bounds_and_the_rights(domains: Domains<'_>) {
    for remote in [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE] {
        let access = Access::LOCAL | remote;
        let buffer = Registered::<Exposed>::with_access(filled(LEN), domains, access).unwrap();
        for domain in domains {
            let (info, key) = (domain.info(), buffer.remote_key(&**domain));
            let Some(family) = info.key_family else {
                assert_eq!(key, Err(KeyError::NoKey));
                continue;
            };
            let key = key.unwrap();
            assert_eq!((key.len(), key.access(), key.family()), (LEN as u64, remote, family));
            assert_eq!(key.token().len(), info.key_size);
            assert!([0, buffer.address().addr() as u64].contains(&key.base()));
            a_key_travels_whole_or_not_at_all(&**domain, key);

            let tail = key.slice(LEN as u64 - 10, 10).unwrap();
            assert_eq!((tail.base(), tail.token()), (key.base() + LEN as u64 - 10, key.token()));
            for (offset, len) in [(0, 11), (11, 0), (1, u64::MAX)] {
                assert!(matches!(tail.slice(offset, len), Err(KeyError::OutOfRange { .. })));
            }
        }
    }
}

fn a_key_travels_whole_or_not_at_all(domain: &dyn Domain, key: RemoteKey) {
    let packed = domain.pack_key(&key);
    assert_eq!(domain.unpack_key(&packed), Ok(key));
    let padded = [&packed[..], &[0]].concat();
    for len in (0..=padded.len()).filter(|&len| len != packed.len()) {
        let wrong_length = KeyError::WrongLength { expected: packed.len(), found: len };
        assert_eq!(domain.unpack_key(&padded[..len]), Err(wrong_length));
    }
    for bit in 0..packed.len() * 8 {
        let mut damaged = packed;
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(domain.unpack_key(&damaged).is_err(), "bit {bit} was flipped");
    }
}

fn live_registrations_have_different_keys(domains: Domains<'_>) {
    let buffers = [(); 4].map(|()| Registered::<Exposed>::new(filled(1), domains).unwrap());
    for domain in with_keys(domains) {
        let token = |buffer: &Registered<_>| buffer.remote_key(domain).unwrap().token().to_vec();
        assert_eq!(buffers.iter().map(token).collect::<HashSet<_>>().len(), buffers.len());
    }
}

fn empty_memory_registers(domains: Domains<'_>) {
    for memory in [Memory::host(0).unwrap(), Vec::new().into()] {
        let buffer = Registered::<Exposed>::new(memory, domains).unwrap();
        for domain in with_keys(domains) {
            let key = domain.unpack_key(&domain.pack_key(&buffer.remote_key(domain).unwrap()));
            assert!(key.unwrap().is_empty());
        }
    }
}

fn a_vector_registers_and_comes_back(domains: Domains<'_>) {
    let buffer = Registered::<Exposed>::new(pattern(LEN).into(), domains).unwrap();
    assert_eq!(buffer.into_memory().unwrap().into_vec().unwrap(), pattern(LEN));
}

fn a_later_refusal_undoes_the_registrations(domains: Domains<'_>) {
    let then_a_full_one = [domains, &[UserNic::new(0)]].concat();
    let error = Registered::<Exposed>::new(filled(LEN), &then_a_full_one).unwrap_err();
    assert_mentions(&error, &["user-nic"]);
    let buffer = Registered::<Local>::new(error.into_memory().unwrap(), domains).unwrap();
    assert_eq!(buffer[..], pattern(LEN));
}

fn threads_register_at_once_and_release_each_others(domains: Domains<'_>) {
    let register = || Registered::<Exposed>::new(filled(1), domains).unwrap();
    thread::scope(|scope| {
        for mut buffer in [(); 4].map(|()| register()) {
            scope.spawn(move || {
                for _ in 0..20 {
                    std::mem::replace(&mut buffer, register()).into_memory().unwrap();
                }
            });
        }
    });
}

fn a_pool_grows_and_each_entry_has_its_own_key(domains: Domains<'_>) {
    let builder = Pool::builder(100).initial(2).growth_step(2).exposed();
    let pool = domains.iter().cloned().fold(builder, |builder, d| builder.domain(d)).build();
    let pool = pool.unwrap();
    let entries = [(); 5].map(|()| pool.take().unwrap());
    assert_eq!(pool.capacity(), 6);
    // The entries keep their chunks registered.
    drop(pool);
    for domain in with_keys(domains) {
        let keys = entries.each_ref().map(|entry| entry.remote_key(domain).unwrap());
        assert_eq!(HashSet::from(keys).len(), entries.len());
        assert_eq!(keys.iter().map(RemoteKey::token).collect::<HashSet<_>>().len(), 3);
        for (entry, key) in entries.iter().zip(keys) {
            assert_eq!(key.len(), 100);
            assert!([entry.offset(), entry.address().addr()].contains(&(key.base() as usize)));
        }
    }
}
