//! The warm path allocates nothing, on any thread.

use pinlane::Rank;
use pinlane_test_support::{Counting, isolated};

use crate::support::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn warm_puts_gets_and_flushes_allocate_nothing() {
    let body = || {
        for fabric in BOTH {
            let job = job(fabric, 3);
            for flavour in FLAVOURS {
                let windows = windows(&job, flavour, 2);
                let (window, mut spare) = (&windows[0], Some(job[0].buffer(&[1; 64])));
                let mut rounds = |count: usize| {
                    for target in (0..3).cycle().take(3 * count).map(Rank::new) {
                        let put = window.put(target, 0, spare.take().unwrap()).unwrap();
                        finish(window.flush(target).unwrap()).unwrap();
                        let get = window.get(target, 0, finish(put).unwrap().into_buffer());
                        spare = Some(finish(get.unwrap()).unwrap().into_buffer());
                    }
                };
                rounds(50);
                let before = Counting::on_every_thread();
                rounds(150);
                assert_eq!(Counting::on_every_thread() - before, 0, "{fabric:?} {flavour:?}");
                close(&job, windows);
            }
        }
    };
    isolated(|_| (), body);
}
