//! What a block is, and who may hold one.

use std::sync::{Barrier, mpsc};
use std::thread;

use pinlane::buffer::{Block, Buffer, Staging, StagingError};

use crate::doubles::{FakeDevice, KIB, Ledger, MIB};

#[test]
fn blocks_of_any_size_and_alignment_do_not_overlap() {
    let staging = Staging::builder().build().unwrap();
    for _round in 0..2 {
        let mut blocks = Vec::new();
        for len in [0, 1, 63, 64, 65, 1000, 4097, 300 * KIB, 4 * MIB, 4 * MIB + 1] {
            for align in [1, 64, 128, 4096, 8192, 2 * MIB, 16 * MIB] {
                let block = staging.take_aligned(len, align).unwrap();
                assert_eq!((block.len(), block.address().addr() % align.max(64)), (len, 0));
                assert!(block.range().end <= block.region().len());
                blocks.push(block);
            }
        }
        blocks.sort_by_key(Buffer::address);
        assert!(blocks.is_sorted_by(|a, b| a.address().addr() + a.len() <= b.address().addr()));
        assert_eq!(staging.stats().live_bytes, blocks.iter().map(Buffer::len).sum::<usize>());
    }
}

#[test]
fn an_aligned_hole_is_found_behind_many_misaligned_ones() {
    let staging = Staging::builder().max_bytes(64 * KIB).build().unwrap();
    let mut blocks: Vec<_> = (0..1024).map(|_| staging.take(64).unwrap()).collect();
    let wanted = blocks[1024 - 64].address();
    blocks.retain(|block| block.address() != wanted && block.offset() % 256 != 128);
    assert_eq!(staging.take_aligned(64, 4096).unwrap().address(), wanted);
}

#[test]
fn an_impossible_request_is_refused_and_reserves_nothing() {
    let staging = Staging::builder().build().unwrap();
    for align in [0, 3, usize::MAX] {
        assert_eq!(
            staging.take_aligned(1, align).unwrap_err(),
            StagingError::BadAlignment { align }
        );
    }
    for len in [isize::MAX as usize, usize::MAX] {
        assert!(matches!(staging.take(len), Err(StagingError::TooLarge { .. })));
    }
    let beyond_the_address_space = [(1 << 62, 1), (1, 1 << 62), (1 << 62, 1 << 63)];
    for (len, align) in beyond_the_address_space {
        assert!(matches!(staging.take_aligned(len, align), Err(StagingError::Memory { .. })));
    }
    assert_eq!(staging.stats().reserved_bytes, 0);
}

#[test]
fn a_bad_setting_is_named() {
    let cases = [
        (Staging::builder().segment_size(0), "segment_size"),
        (Staging::builder().segment_size(usize::MAX), "segment_size"),
        (Staging::builder().max_bytes(100), "max_bytes"),
    ];
    for (builder, field) in cases {
        assert_eq!(builder.build().unwrap_err().field(), Some(field));
    }
}

#[test]
fn the_allocator_never_touches_its_segments() {
    let staging = Staging::builder().memory_source(FakeDevice).device().build().unwrap();
    for len in [64, 5000, 5 * MIB] {
        let mut blocks: Vec<_> = (0..5).map(|_| staging.take(len).unwrap()).collect();
        for (stamp, block) in blocks.iter_mut().enumerate() {
            block.copy_in(len - 8, &[stamp as u8; 8]).unwrap();
        }
        for (stamp, block) in blocks.iter().enumerate() {
            let mut bytes = [9; 8];
            block.copy_out(len - 8, &mut bytes).unwrap();
            assert_eq!(bytes, [stamp as u8; 8]);
        }
    }
    assert_eq!(staging.stats().reserved_bytes, staging.trim());
}

#[test]
fn device_memory_is_refused_where_slices_are_given() {
    let error = Staging::builder().memory_source(FakeDevice).build().unwrap().take(1).unwrap_err();
    assert!(error.to_string().contains("needs `Device` or `Exposed`"), "{error}");
}

#[test]
fn the_key_of_a_block_covers_just_that_block() {
    let ledger = Ledger::new();
    let staging = Staging::builder().domain(ledger.clone()).exposed().build().unwrap();
    let [_first, block] = [100, 300].map(|len| staging.take(len).unwrap());
    let key = block.remote_key(&*ledger).unwrap();
    assert_eq!((key.base(), key.len()), (block.address().addr() as u64, 300));
}

#[test]
fn many_threads_at_first_use_register_one_segment() {
    let ledger = Ledger::new();
    let staging = Staging::builder().domain(ledger.clone()).build().unwrap();
    let start = Barrier::new(8);
    let blocks = thread::scope(|scope| {
        let take = || {
            start.wait();
            staging.take(KIB).unwrap()
        };
        [(); 8].map(|()| scope.spawn(take)).map(|thread| thread.join().unwrap())
    });
    assert_eq!((ledger.registrations(), staging.stats().live_bytes), (1, blocks.len() * KIB));
}

#[test]
fn a_block_freed_by_a_thread_that_has_gone_is_reused() {
    let staging = Staging::builder().build().unwrap();
    let clone = staging.clone();
    let address = thread::spawn(move || clone.take(KIB).unwrap().address().addr()).join().unwrap();
    assert_eq!(staging.take(KIB).unwrap().address().addr(), address);
}

#[test]
fn blocks_cross_threads_while_others_trim_and_the_allocator_goes() {
    let ledger = Ledger::new();
    let builder = Staging::builder().segment_size(64 * KIB).max_bytes(256 * KIB);
    let staging = builder.domain(ledger.clone()).build().unwrap();
    let (sender, receiver) = mpsc::sync_channel::<(Block, u8)>(16);
    thread::scope(|scope| {
        for thread in 0..4 {
            let (staging, sender) = (staging.clone(), sender.clone());
            scope.spawn(move || {
                for round in 0..3000 {
                    let stamp = (thread * 64 + round % 64) as u8;
                    match staging.take(1 + round * 7919 % (32 * KIB)) {
                        Ok(mut block) => {
                            block.copy_in(0, &vec![stamp; block.len()]).unwrap();
                            sender.send((block, stamp)).unwrap();
                        }
                        Err(StagingError::AtCap { .. }) => _ = staging.trim(),
                        Err(error) => panic!("{error}"),
                    }
                }
            });
        }
        drop((staging, sender));
        let check = |(block, stamp): (Block, u8)| assert!(block[..] == vec![stamp; block.len()]);
        assert!(receiver.into_iter().map(check).count() > 0);
    });
    assert_eq!(ledger.bytes(), 0);
    assert!(ledger.peak_bytes() <= 256 * KIB);
}
