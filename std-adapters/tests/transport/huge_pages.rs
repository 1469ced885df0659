//! Reserved huge pages, which only root can set aside: `scripts/verbs huge-pages` does.

use std::fs;

use pinlane::buffer::{Buffer, Pool};
use pinlane::memory::{HugePages, PageKind};

use crate::job::{TAG, contents, done, pattern, tcp};

const PAGE: usize = 2 << 20;

fn free_pages() -> usize {
    let count = fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    count.unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs three reserved huge pages to itself"]
fn a_pool_uses_every_reserved_page_then_falls_back_and_returns_them() {
    assert_eq!(free_pages(), 3);
    let [a, b] = tcp().job();
    let domain = b.endpoint.domain();
    let builder = Pool::builder(PAGE).exposed().memory_source(HugePages).domain(domain.clone());
    let pool = builder.initial(1).growth_step(1).build().unwrap();
    let entries = [(); 5].map(|()| pool.take().unwrap());
    let (huge, fallback) = (PageKind::Huge, PageKind::HugeFallback);
    let kinds = entries.each_ref().map(|entry| entry.region().page_kind());
    assert_eq!(kinds, [huge, huge, huge, fallback, fallback]);
    assert_eq!(pool.stats().huge_page_fallbacks, 2);

    for (entry, seed) in entries.into_iter().zip(1..) {
        let key = entry.remote_key(&**domain).unwrap();
        let write = a.endpoint.write(b.rank(), &key, a.buffer(pattern(PAGE, seed)));
        done(a.sends.submit(write).unwrap());
        let sent = b.sends.submit(b.endpoint.send(a.rank(), TAG, entry)).unwrap();
        assert!(a.receive(&b, TAG, PAGE) == pattern(PAGE, seed), "entry {seed}");
        assert!(contents(done(sent).buffer()) == pattern(PAGE, seed), "entry {seed}");
    }
    assert_eq!(free_pages(), 0);
    drop((pool, a, b));
    assert_eq!(free_pages(), 3);
}
