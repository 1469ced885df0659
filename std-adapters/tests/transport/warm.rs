//! The warm path leaves the heap alone, on every thread.

use std::time::{Duration, Instant};

use pinlane::buffer::Pool;
use pinlane::progress::Engine;
use pinlane_test_support::{Counting, isolated};

use crate::job::{Fabric, Member, TAG, done, inline, join, threaded};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

on_transports!([embedded, tcp, shm] { nothing_is_allocated_with_a_progress_thread, nothing_is_allocated_inline, nothing_is_allocated_between_open_endpoints });

fn nothing_is_allocated_with_a_progress_thread(fabric: Fabric) {
    isolated(|_| {}, || assert_no_warm_allocation(fabric, threaded()));
}

fn nothing_is_allocated_inline(fabric: Fabric) {
    isolated(|_| {}, || assert_no_warm_allocation(fabric, inline()));
}

/// It lasts for several sweeps for silent peers.
fn nothing_is_allocated_between_open_endpoints(fabric: Fabric) {
    let body = || {
        let [first, second] = fabric.open();
        let server = Member::open(first, inline());
        let client = server.beside(second);
        let (to_server, to_client) = client.meet(&server);
        let mut buffers = Some([&client, &server].map(|member| member.buffer([0; 64])));
        let mut run = |time| {
            let began = Instant::now();
            while began.elapsed() < time {
                let [ours, theirs] = buffers.take().unwrap();
                let request = client.sends.submit(client.endpoint.send(to_server, TAG, ours));
                let taken =
                    done(server.receives.submit(server.endpoint.recv_any(TAG, theirs)).unwrap());
                let reply =
                    server.sends.submit(server.endpoint.send(to_client, TAG, taken.into_buffer()));
                let answer =
                    client.endpoint.recv(to_server, TAG, done(request.unwrap()).into_buffer());
                let ours = done(client.receives.submit(answer).unwrap()).into_buffer();
                buffers = Some([ours, done(reply.unwrap()).into_buffer()]);
            }
        };
        run(Duration::from_millis(300));
        let warm = Counting::on_every_thread();
        run(Duration::from_millis(600));
        assert_eq!(Counting::on_every_thread(), warm);
    };
    isolated(|_| {}, body);
}

/// A round is one take, submit, complete and return, on each side. Rounds go 50 at a time, so that
/// the test does not spend its life waiting for a busy machine's scheduler.
fn assert_no_warm_allocation(fabric: Fabric, engine: Engine) {
    const AT_ONCE: usize = 50;
    let [only] = join(fabric.open(), [engine]);
    let builder = Pool::builder(256).initial(2 * AT_ONCE).domain(only.endpoint.domain().clone());
    let mut cache = builder.build().unwrap().cache();
    let mut run = |rounds: usize| {
        for round in 0..rounds / AT_ONCE {
            let tickets = [(); AT_ONCE].map(|()| {
                let receive = only.endpoint.recv(only.rank(), TAG, cache.take().unwrap());
                let mut message = cache.take().unwrap();
                message[0] = round as u8;
                let send = only.endpoint.send(only.rank(), TAG, message);
                (only.receives.submit(receive).unwrap(), only.sends.submit(send).unwrap())
            });
            for (received, sent) in tickets {
                cache.put(done(sent).into_buffer());
                let entry = done(received).into_buffer();
                assert_eq!(entry[0], round as u8);
                cache.put(entry);
            }
        }
    };
    run(5000);
    let warm = Counting::on_every_thread();
    run(100_000);
    assert!(warm > 0, "the allocator is not counting");
    assert_eq!(Counting::on_every_thread(), warm);
}
