//! What a GPU pins when spans are not whole pages of their own. The stand-ins abort on a page that
//! is pinned twice, and on a pin that outlives its memory.

use std::ops::Range;

use pinlane::domain::{Access, Domain};
use pinlane::memory::{Memory, MemoryKind, Span, page_size};
use pinlane_test_support::StandIn;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::{assert_mentions, open_gpu, with_each_gpu};

const PAGES: usize = 12;

fn span(memory: &Memory, bytes: Range<usize>) -> Span {
    Span::new(memory.address().wrapping_add(bytes.start), bytes.len(), MemoryKind::Host)
}

fn pinned_pages(library: StandIn, memory: &Memory) -> Vec<usize> {
    // SAFETY: this is the type in `gpu.h`.
    let is_pinned =
        unsafe { library.function::<extern "C" fn(*mut u8) -> bool>("stand_in_is_pinned") };
    (0..PAGES).filter(|page| is_pinned(memory.address().wrapping_add(page * page_size()))).collect()
}

/// Runs `body` while the application has pinned `pages` itself.
fn pinned_by_a_framework(
    library: StandIn,
    memory: &Memory,
    pages: Range<usize>,
    body: impl FnOnce(),
) {
    let start = memory.address().wrapping_add(pages.start * page_size());
    // SAFETY: these are the types in `gpu.h`.
    unsafe {
        library.function::<extern "C" fn(*mut u8, usize)>("stand_in_pin")(
            start,
            pages.len() * page_size(),
        );
        body();
        library.function::<extern "C" fn(*mut u8)>("stand_in_unpin")(start);
    }
}

#[test]
fn exactly_the_pages_of_live_registrations_are_pinned_however_they_overlap() {
    with_each_gpu(|library| {
        let gpus = [0, 1].map(|ordinal| open_gpu(library, ordinal).unwrap());
        let memory = Memory::host(PAGES * page_size()).unwrap();
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
        let mut live = Vec::new();
        pinned_by_a_framework(library, &memory, 5..7, || {
            for step in (0..300).rev() {
                if step > live.len() && (live.is_empty() || live.len() < 4 && random.random()) {
                    let start = random.random_range(0..memory.len());
                    let bytes = start..random.random_range(start + 1..=memory.len());
                    let gpu = &gpus[step % 2];
                    // SAFETY: the memory outlives every registration.
                    let registration =
                        unsafe { gpu.register(span(&memory, bytes.clone()), Access::LOCAL) };
                    live.push((gpu, bytes, registration.unwrap()));
                } else if !live.is_empty() {
                    let (gpu, bytes, registration) =
                        live.swap_remove(random.random_range(0..live.len()));
                    // SAFETY: this domain made it for this span.
                    unsafe { gpu.deregister(span(&memory, bytes), &registration) }.unwrap();
                }
                let has = |page, bytes: &Range<usize>| {
                    (bytes.start / page_size()..bytes.end.div_ceil(page_size())).contains(&page)
                };
                let expected = (0..PAGES).filter(|&page| {
                    (5..7).contains(&page) || live.iter().any(|(_, bytes, _)| has(page, bytes))
                });
                assert_eq!(pinned_pages(library, &memory), expected.collect::<Vec<_>>());
            }
        });
        assert_eq!(pinned_pages(library, &memory), [0; 0]);
    });
}

#[test]
fn memory_that_a_framework_has_pinned_is_accepted_and_left_pinned() {
    with_each_gpu(|library| {
        let (gpu, memory) =
            (open_gpu(library, 0).unwrap(), Memory::host(PAGES * page_size()).unwrap());
        pinned_by_a_framework(library, &memory, 0..PAGES, || {
            let (held, tensor) = (library.held(), span(&memory, 100..3 * page_size()));
            // SAFETY: the memory outlives the registration, which is undone once.
            unsafe {
                let registration = gpu.register(tensor, Access::LOCAL).unwrap();
                assert_eq!(library.held(), held);
                gpu.deregister(tensor, &registration).unwrap();
            }
            assert_eq!(pinned_pages(library, &memory).len(), PAGES);
        });
    });
}

#[test]
fn a_pin_that_fails_half_way_leaves_nothing_pinned() {
    with_each_gpu(|library| {
        let (gpu, memory) = (open_gpu(library, 0).unwrap(), Memory::host(3 * page_size()).unwrap());
        let middle = span(&memory, page_size()..2 * page_size());
        // SAFETY: the memory outlives the registrations, and each is undone once.
        unsafe {
            let kept = gpu.register(middle, Access::LOCAL).unwrap();
            let (held, mut refusals) = (library.held(), 0);
            for call in 1..20 {
                library.fail(call, 999);
                let outcome = gpu.register(memory.span(), Access::LOCAL);
                library.fail(0, 0);
                match outcome {
                    Ok(registration) => gpu.deregister(memory.span(), &registration).unwrap(),
                    Err(error) => {
                        assert_mentions(error, &["(999)"]);
                        refusals += 1;
                    }
                }
                assert_eq!(library.held(), held);
            }
            assert!(refusals >= 4, "the second pin never failed");
            gpu.deregister(middle, &kept).unwrap();
        }
    });
}
