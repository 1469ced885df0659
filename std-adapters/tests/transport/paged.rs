//! Paged writes and reads that run to their end, and those that are refused.

use std::ops::Range;
use std::slice;
use std::time::{Duration, Instant};

use pinlane::buffer::{Buffer, Frozen, Loan, Local, Registered};
use pinlane::domain::{Access, LibfabricOptions};
use pinlane::memory::{MemoryKind, Span};
use pinlane::progress::{Context, Direction, Engine, Idle, Op, Options, Step};
use pinlane::transport::{PageList, PageSide, Tag, Transport, TransportError};
use pinlane_test_support::{Counting, LibfabricDouble, isolated};

use crate::job::{
    Fabric, Member, PATIENCE, TAG, contents, done, embedded, inline, join, pattern, shm, threaded,
};

on_transports!({
    pages_land_in_their_places_before_the_notice_and_nothing_else_is_touched,
    ranges_of_any_lengths_pair_up_in_order_in_both_directions,
    one_source_feeds_two_peers_at_once,
    a_bad_op_is_refused_with_nothing_moved_and_no_notice,
    an_empty_transfer_still_sends_its_notice,
});

// The doubles look through every object and queue for each post, and `sockets` is slow.
mod at_scale {
    use super::*;

    on_transports!([embedded, tcp, shm] {
        a_hundred_thousand_pages_go_in_one_op,
        a_warm_paged_op_allocates_nothing,
    });
}

/// `count` page numbers below `2 * count`, scattered, of which no two in a row are neighbours.
pub(crate) fn scattered(count: u32) -> Vec<u32> {
    (0..u64::from(count)).map(|n| 2 * (n * 7919 % u64::from(count)) as u32).collect()
}

pub(crate) fn bytes_of(list: &PageList) -> impl Iterator<Item = usize> {
    (0..list.len()).flat_map(|position| list.get(position).unwrap())
}

/// What `target` holds after a transfer.
pub(crate) fn moved(source: &[u8], from: &PageList, mut target: Vec<u8>, to: &PageList) -> Vec<u8> {
    bytes_of(from).zip(bytes_of(to)).for_each(|(from, to)| target[to] = source[from]);
    target
}

/// Fails if a message with [`TAG`] is on its way from `from`: the marker would come after it.
#[track_caller]
pub(crate) fn assert_no_notice(from: &Member, to: &Member) {
    let marker = from.send(to, TAG, "marker");
    assert_eq!(to.receive(from, TAG, 8), b"marker");
    done(marker);
}

fn pages_land_in_their_places_before_the_notice_and_nothing_else_is_touched(fabric: Fabric) {
    let [a, b] = fabric.job();
    for (count, len) in [(1, 1), (301, 100), (67, 4096), (9, 70_001)] {
        let from = PageList::numbered((0..count).rev().collect(), len).with_stride(len + 3);
        let to = PageList::numbered(scattered(count), len).with_offset(5);
        let source = pattern(count as usize * (len + 3), 1);
        let before = vec![0xEE; 2 * count as usize * len + 5];
        let (target, key) = b.expose(before.clone());

        let buffer = a.buffer(source.clone());
        let write = a.endpoint.write_pages(b.rank(), &key, buffer, from.clone(), to.clone());
        let ticket = a.sends.submit(write.notice_with(TAG, a.buffer("request 7"))).unwrap();
        assert_eq!(b.receive(&a, TAG, 16), b"request 7");
        assert!(contents(&target) == moved(&source, &from, before, &to), "{count} of {len}");

        let write = done(ticket);
        assert_eq!(write.landed(), count as usize * len);
        let (buffer, payload) = write.into_parts();
        assert_eq!((&buffer[..], &payload.unwrap()[..]), (&source[..], &b"request 7"[..]));
    }
}

fn ranges_of_any_lengths_pair_up_in_order_in_both_directions(fabric: Fabric) {
    const LEN: usize = 3 << 20;
    let [a, b] = fabric.job();
    let ours = PageList::ranges(vec![90..100, 0..0, 100..2_200_000, 3..4, LEN - 9..LEN, 40..60]);
    let mut theirs: Vec<Range<usize>> = (0..30).map(|n| 1000 * n..1000 * n + n).collect();
    theirs.insert(7, 50_000..50_000 + bytes_of(&ours).count() - 435);
    let theirs = PageList::ranges(theirs);
    let (local, remote) = (pattern(LEN, 1), pattern(LEN, 100));
    let (target, key) = b.expose(remote.clone());

    // Offsets count from the start of a slice, and of a narrowed key.
    let (buffer, key) =
        (a.buffer([&[7; 11], &local[..]].concat()), key.slice(13, 3_000_000).unwrap());
    let buffer = buffer.slice(11..).unwrap();
    let read = a.endpoint.read_pages(b.rank(), &key, buffer, ours.clone(), theirs.clone());
    let mut buffer = done(a.sends.submit(read.notice(TAG)).unwrap()).into_buffer();
    assert_eq!(b.receive(&a, TAG, 8), b"");
    let theirs_in_all = theirs.clone().with_offset(13);
    assert!(contents(&buffer) == moved(&remote, &theirs_in_all, local.clone(), &ours));

    buffer.copy_in(0, &local).unwrap();
    let write = a.endpoint.write_pages(b.rank(), &key, buffer, ours.clone(), theirs);
    done(a.sends.submit(write.notice(TAG)).unwrap());
    b.receive(&a, TAG, 0);
    assert!(contents(&target) == moved(&local, &ours, remote, &theirs_in_all));
}

fn one_source_feeds_two_peers_at_once(fabric: Fabric) {
    let ([a, b, c], mut tensor) = (fabric.job(), pattern(400 * 512, 2));
    let (bytes, frozen) = (tensor.clone(), Frozen::new(a.buffer(tensor.clone())));
    let span = Span::new(tensor.as_mut_ptr(), tensor.len(), MemoryKind::Host);
    let domains = slice::from_ref(a.endpoint.domain());
    // SAFETY: the loan keeps the tensor, which nothing else touches.
    let mut loan = unsafe { Loan::new(span, domains, Access::LOCAL_READ, tensor) }.unwrap();
    let (from, to) = (PageList::numbered(scattered(200), 512), PageList::contiguous(0..200 * 512));
    let [(at_b, b_key), (at_c, c_key)] = [&b, &c].map(|peer| peer.expose(vec![0; 200 * 512]));

    let view = loan.view(..).unwrap();
    let to_b = a.endpoint.write_pages(b.rank(), &b_key, view, from.clone(), to.clone());
    let to_c = a.endpoint.write_pages(c.rank(), &c_key, frozen, from.clone(), to.clone());
    let to_b = a.sends.submit(to_b.notice(TAG).pipelined()).unwrap();
    let to_c = a.sends.submit(to_c.notice(TAG).pipelined()).unwrap();
    for (peer, target) in [(&b, at_b), (&c, at_c)] {
        peer.receive(&a, TAG, 0);
        assert!(contents(&target) == moved(&bytes, &from, vec![0; 200 * 512], &to));
    }
    drop((done(to_b), done(to_c)));
    loan.wait_idle(PATIENCE).unwrap();
}

fn a_bad_op_is_refused_with_nothing_moved_and_no_notice(fabric: Fabric) {
    use TransportError::{PageListsDiffer, PageOutOfRange, PageReversed};
    const COUNT: usize = 20_000;
    let [a, b] = fabric.job();
    let ((target, key), (_own, own_key)) = (b.expose(vec![0; 4 * COUNT]), a.expose(vec![0; 4]));
    let good = || PageList::numbered((0..COUNT as u32).collect(), 4);
    let ending_in = |last| {
        let mut ranges: Vec<_> = (0..COUNT).map(|n| 4 * n..4 * n + 4).collect();
        ranges[COUNT - 1] = last;
        PageList::ranges(ranges)
    };
    let write = |key, local, remote| {
        a.endpoint.write_pages(b.rank(), key, a.buffer(vec![1; 5 * COUNT]), local, remote)
    };
    let refusal = |local, remote| a.refusal(write(&key, local, remote).notice(TAG));

    let (position, size) = (COUNT - 1, 4 * COUNT);
    let error = refusal(good(), good().with_offset(1));
    assert_eq!(error, PageOutOfRange { side: PageSide::Remote, position, end: size + 1, size });
    let text = "entry 19999 of the remote page list ends at byte 80001, beyond the 80000 there are";
    assert_eq!(error.to_string(), text);
    let (side, size) = (PageSide::Local, 5 * COUNT);
    let error = refusal(ending_in(size - 3..size + 1), good());
    assert_eq!(error, PageOutOfRange { side, position, end: size + 1, size });
    let error = refusal(good().with_stride(usize::MAX), good());
    assert_eq!(error, PageOutOfRange { side, position: 1, end: usize::MAX, size });
    let error = refusal(ending_in(Range { start: 8, end: 4 }), good());
    assert_eq!(error, PageReversed { side, position });
    let error = refusal(good(), ending_in(0..3));
    assert_eq!(error, PageListsDiffer { local: 4 * COUNT, remote: 4 * COUNT - 1 });

    assert_eq!(a.refusal(write(&own_key, good(), good())), TransportError::WrongKey(b.rank()));
    let loose = || Registered::<Local>::new(vec![1; 4 * COUNT].into(), &[]).unwrap();
    let read = a.endpoint.read_pages(b.rank(), &key, loose(), good(), good());
    assert_eq!(a.refusal(read), TransportError::NotRegistered);
    let write = write(&key, good(), good()).notice_with(TAG, loose());
    assert_eq!(a.refusal(write), TransportError::NotRegistered);

    assert_no_notice(&a, &b);
    assert!(contents(&target).iter().all(|&byte| byte == 0));
}

fn an_empty_transfer_still_sends_its_notice(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (_target, key) = b.expose(vec![0; 8]);
    let (none, empty) = (PageList::numbered(Vec::new(), 4096), PageList::contiguous(8..8));
    let write = a.endpoint.write_pages(b.rank(), &key, a.buffer([1]), none, empty).notice(TAG);
    assert_eq!(done(a.sends.submit(write).unwrap()).landed(), 0);
    assert_eq!(b.receive(&a, TAG, 8), b"");
}

/// With one thread, because shm before 1.19 takes a round trip for each post of up to 4 KiB.
fn a_hundred_thousand_pages_go_in_one_op(fabric: Fabric) {
    const COUNT: u32 = 100_000;
    let [only] = join(fabric.open(), [inline()]);
    let from = PageList::numbered((0..COUNT).collect(), 8).with_stride(16);
    let (to, len) = (PageList::numbered(scattered(COUNT), 8), 16 * COUNT as usize);
    let (source, (target, key)) = (pattern(len, 3), only.expose(vec![0; len]));
    let buffer = only.buffer(source.clone());
    let write = only.endpoint.write_pages(only.rank(), &key, buffer, from.clone(), to.clone());
    done(only.sends.submit(write.notice(TAG)).unwrap());
    only.receive(&only, TAG, 0);
    assert!(contents(&target) == moved(&source, &from, vec![0; len], &to));
}

/// A target that took itself for idle would nap for longer and longer, once for each write.
#[test]
fn an_shm_target_stays_awake_while_its_memory_is_in_use() {
    let drowsy = Engine::builder().idle(Idle::Sleep { spin: Duration::ZERO }).max_backoff(PATIENCE);
    let [a, b] = join(shm().open(), [inline(), drowsy.build().unwrap()]);
    let (pages, (_target, key)) = (PageList::numbered(scattered(4), 8), b.expose(vec![0; 64]));
    let write = a.endpoint.write_pages(b.rank(), &key, a.buffer([1; 64]), pages.clone(), pages);
    let options = Options::new().deadline(Instant::now() + PATIENCE / 2);
    (0..300).fold(write, |write, _| done(a.sends.submit_with(write, options).unwrap()));
}

fn a_warm_paged_op_allocates_nothing(fabric: Fabric) {
    let test = || {
        let [only] = join(fabric.open(), [inline()]);
        let (pages, (_target, key)) =
            (PageList::numbered(scattered(64), 8), only.expose(vec![0; 1024]));
        let mut buffers = Some((only.buffer(vec![1; 1024]), only.buffer([0])));
        let mut run = |rounds| {
            for _ in 0..rounds {
                let (rank, (source, room)) = (only.rank(), buffers.take().unwrap());
                let write =
                    only.endpoint.write_pages(rank, &key, source, pages.clone(), pages.clone());
                let write = only.sends.submit(write.notice(TAG)).unwrap();
                let notice = only.receives.submit(only.endpoint.recv(rank, TAG, room)).unwrap();
                buffers = Some((done(write).into_buffer(), done(notice).into_buffer()));
            }
        };
        run(100);
        let warm = Counting::on_every_thread();
        run(100);
        assert!(warm > 0, "the allocator is not counting");
        assert_eq!(Counting::on_every_thread(), warm);
    };
    isolated(|_| {}, test);
}

#[test]
fn neighbours_merge_and_pages_go_as_many_to_a_post_as_the_provider_allows() {
    let (row, gaps) = (|| (0..64).collect::<Vec<_>>(), || scattered(64));
    // The last cuts every transfer at 8 KiB.
    let providers = [("verbs", [1, 16, 64]), ("cxi", [1, 64, 64]), ("efa-direct", [8, 64, 64])];
    for (provider, expected) in providers {
        let double = LibfabricDouble::load();
        double.forbid_overruns();
        // SAFETY: the double keeps to libfabric's contract.
        let options = unsafe { LibfabricOptions::new().library(double.path()) }.provider(provider);
        let transports = [(); 2].map(|()| Transport::libfabric(&options).unwrap());
        let [a, b] = join(transports, [threaded(), threaded()]);
        let (_target, key) = b.expose(vec![0; 128 << 10]);
        let posts = [[row(), row()], [gaps(), row()], [row(), gaps()]].map(|lists| {
            let [from, to] = lists.map(|numbers| PageList::numbered(numbers, 1024));
            let (buffer, before) = (a.buffer(vec![1; 128 << 10]), double.calls("fi_writemsg"));
            done(a.sends.submit(a.endpoint.write_pages(b.rank(), &key, buffer, from, to)).unwrap());
            double.calls("fi_writemsg") - before
        });
        assert_eq!(posts, expected, "{provider}");
    }
}

/// Counts the passes of its engine.
#[derive(Debug)]
pub(crate) struct Passes(pub(crate) u32);

impl Op for Passes {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        self.0 -= 1;
        if self.0 == 0 { Step::Done } else { Step::Progressed }
    }
}

#[test]
fn other_lanes_run_and_reach_the_same_peer_while_a_long_transfer_is_under_way() {
    const COUNT: u32 = 100_000;
    let [only] = join(embedded().open(), [inline()]);
    let (rank, (target, key)) = (only.rank(), only.expose(vec![0; 2 * COUNT as usize]));
    let (pages, source) =
        (PageList::numbered(scattered(COUNT), 1), only.buffer(vec![1; target.len()]));
    let write = only.endpoint.write_pages(rank, &key, source, pages.clone(), pages);
    let write = only.engine.lane(Direction::Send).submit(write).unwrap();
    let landed = || contents(&target).iter().filter(|&&byte| byte == 1).count();

    done(only.sends.submit(Passes(100)).unwrap());
    let sent = only.send(&only, Tag::new(1), "urgent");
    assert_eq!(only.receive(&only, Tag::new(1), 8), b"urgent");
    done(sent);
    assert!((1..COUNT as usize / 4).contains(&landed()), "{}", landed());
    done(write);
    assert_eq!(landed(), COUNT as usize);
}
