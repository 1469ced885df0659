//! Device buffers on providers without `FI_HMEM`.

use std::sync::mpsc;
use std::time::Duration;

use pinlane::buffer::{Buffer, Exposed, Local};
use pinlane::domain::{KeyError, LibfabricOptions};
use pinlane::gpu::GpuError;
use pinlane::progress::{Direction, Engine, OpError, Options};
use pinlane::transport::embedded::{Faults, Network};
use pinlane::transport::{DeviceEndpoint, Endpoint, PageList, Tag, Transport, TransportError};
use pinlane_test_support::Counting;

use crate::support::{
    A, B, Gpu, PATIENCE, TAG, cause, connect, contents, finish, host, pattern, run, settle, start,
    with_each_gpu,
};

const CHUNK: usize = 512 << 10;

/// Rank `A` has the GPU, and rank `B` knows of none.
struct Job {
    a: DeviceEndpoint,
    b: Endpoint,
    engine: Engine,
}

impl Job {
    fn new(gpu: &Gpu, engine: Engine, transports: [Transport; 2]) -> Self {
        let [a, b] = connect(&engine, transports);
        Self { a: DeviceEndpoint::new(&a, &gpu.device).unwrap(), b, engine }
    }

    fn on(gpu: &Gpu, provider: &str) -> Self {
        let options = LibfabricOptions::new().provider(provider).device_memory(provider == "shm");
        let transports = [(); 2].map(|()| Transport::libfabric(&options).unwrap());
        Self::new(gpu, Engine::spawn().unwrap(), transports)
    }

    /// With the faults of rank `B`.
    fn embedded(gpu: &Gpu) -> (Self, Faults) {
        let network = Network::new();
        let ports = [(); 2].map(|()| network.open().unwrap());
        let faults = ports[1].faults();
        (Self::new(gpu, Engine::inline().unwrap(), ports.map(Into::into)), faults)
    }

    fn at_b(&self, bytes: &[u8]) -> pinlane::buffer::Registered<Local> {
        host(bytes, &[self.b.domain().clone()]).unwrap()
    }

    fn exposed(&self, bytes: &[u8]) -> (impl Buffer + use<>, pinlane::domain::RemoteKey) {
        let buffer = host::<Exposed>(bytes, &[self.b.domain().clone()]).unwrap();
        let key = buffer.remote_key(&**self.b.domain()).unwrap();
        (buffer, key)
    }
}

#[test]
fn a_plain_peer_exchanges_messages_reads_and_writes_with_a_gpu_on_real_libfabric() {
    with_each_gpu(|gpu| {
        // shm offers `FI_HMEM`, and then refuses the stand-in's memory.
        for provider in ["tcp;ofi_rxm", "shm"] {
            let job @ Job { a, b, engine } = &Job::on(gpu, provider);
            assert!(!a.is_direct() && a.domains().is_empty());
            for len in [0, 1, 50_000, CHUNK, 5 * CHUNK + 1] {
                let (bytes, zeros) = (pattern(len), vec![0; len]);
                let receive = start(engine, a.recv(B, TAG, gpu.on_device(&vec![9; len + 1])));
                run(engine, b.send(A, TAG, job.at_b(&bytes))).unwrap();
                let received = finish(receive).unwrap();
                assert!(received.is_staged() && received.received() == len);
                assert!(contents(received.buffer()) == [&bytes[..], &[9]].concat());

                let (target, key) = job.exposed(&zeros);
                run(engine, a.write(B, &key, received.into_buffer().slice(..len).unwrap()))
                    .unwrap();
                assert!(contents(&target) == bytes, "{provider}, {len} bytes");
                let read = run(engine, a.read(B, &key, gpu.on_device(&zeros))).unwrap();
                // A finished op can go again.
                let read = run(engine, read).unwrap().into_buffer();

                let receive = start(engine, b.recv(A, TAG, job.at_b(&zeros)));
                run(engine, a.send(B, TAG, read)).unwrap();
                assert!(finish(receive).unwrap().buffer()[..] == bytes, "{provider}, {len} bytes");
            }
        }
    });
}

#[test]
fn pages_are_gathered_and_scattered_across_chunks_and_the_notice_comes_last() {
    const PAGE: usize = 100_003;
    with_each_gpu(|gpu| {
        let job @ Job { a, b, engine } = &Job::on(gpu, "tcp;ofi_rxm");
        let ours: Vec<u32> = (0..25).map(|n| if n < 5 { n } else { 34 - n }).collect();
        let theirs: Vec<u32> = (0..25).map(|n| n * 7 % 30).collect();
        let lists =
            || [ours.clone(), theirs.clone()].map(|numbers| PageList::numbered(numbers, PAGE));
        let (bytes, zeros) = (pattern(30 * PAGE), vec![0; 30 * PAGE]);
        let (mut written, mut read) = (zeros.clone(), zeros.clone());
        for (from, to) in
            ours.iter().zip(&theirs).map(|(&from, &to)| (from as usize * PAGE, to as usize * PAGE))
        {
            written[to..to + PAGE].copy_from_slice(&bytes[from..from + PAGE]);
            read[from..from + PAGE].copy_from_slice(&bytes[from..from + PAGE]);
        }
        let (target, key) = job.exposed(&zeros);
        let write =
            start(engine, a.write_pages(B, &key, gpu.on_device(&bytes), lists(), Some(TAG)));
        assert_eq!(run(engine, b.recv(A, TAG, job.at_b(b"x"))).unwrap().received(), 0);
        assert!(contents(&target) == written);
        finish(write).unwrap();
        let op =
            run(engine, a.read_pages(B, &key, gpu.on_device(&zeros), lists(), Some(TAG))).unwrap();
        assert!(contents(op.buffer()) == read);
        run(engine, b.recv(A, TAG, job.at_b(b"x"))).unwrap();
    });
}

#[test]
fn a_staged_receive_from_anyone_names_its_sender_even_if_the_message_is_too_long() {
    with_each_gpu(|gpu| {
        let (job @ Job { a, b, engine }, _) = &Job::embedded(gpu);
        let _sends =
            [&b"fits"[..], b"too long"].map(|bytes| start(engine, b.send(A, TAG, job.at_b(bytes))));
        let op = run(engine, a.recv_any(TAG, gpu.on_device(b"none"))).unwrap();
        assert_eq!((op.envelope(), contents(op.buffer())), (Some((B, TAG)), b"fits".to_vec()));
        let op = run(engine, op).unwrap_err().op.unwrap();
        assert_eq!((op.envelope(), op.received()), (Some((B, TAG)), 0));
    });
}

#[test]
fn copies_overlap_the_network_and_staging_is_bounded() {
    with_each_gpu(|gpu| {
        let (job, peer) = Job::embedded(gpu);
        let (bytes, (target, key)) = (pattern(9 * CHUNK), job.exposed(&vec![0; 9 * CHUNK]));
        let write = job.a.write(B, &key, gpu.on_device(&bytes));
        assert_eq!(job.a.staging().stats().live_bytes, 4 * CHUNK);
        peer.pause();
        let write = start(&job.engine, write);
        settle(&job.engine);
        gpu.library.finish_streams();
        settle(&job.engine);
        assert_eq!(gpu.library.copies(), 4, "the peer has taken nothing");
        gpu.library.pause_streams(true);
        peer.resume();
        settle(&job.engine);
        assert_eq!(gpu.library.copies(), 8, "the next copies are queued");
        assert!(contents(&target) == [&bytes[..4 * CHUNK], &vec![0; 5 * CHUNK]].concat());
        gpu.library.pause_streams(false);
        finish(write).unwrap();
        assert!(contents(&target) == bytes && job.a.staging().stats().live_bytes == 0);
    });
}

#[test]
fn staged_and_plain_messages_of_one_lane_keep_their_order() {
    with_each_gpu(|gpu| {
        let (job @ Job { a, b, engine }, _) = &Job::embedded(gpu);
        let lane = engine.independent_lane(Direction::Send);
        let plain = host::<Local>(b"2", &[a.endpoint().domain().clone()]).unwrap();
        let _sends = (
            lane.submit(a.send(B, TAG, gpu.on_device(b"1"))).unwrap(),
            lane.submit(a.send(B, TAG, plain)).unwrap(),
            lane.submit(a.send(B, TAG, gpu.on_device(b"3"))).unwrap(),
        );
        for expected in [b"1", b"2", b"3"] {
            assert_eq!(
                &run(engine, b.recv(A, TAG, job.at_b(b"0"))).unwrap().buffer()[..],
                expected
            );
        }
    });
}

#[test]
fn a_receive_that_is_cancelled_at_any_moment_loses_no_message() {
    with_each_gpu(|gpu| {
        let (job @ Job { a, b, engine }, _) = &Job::embedded(gpu);
        let mut in_outcome = 0;
        for polls in 0..6 {
            let receive = start(engine, a.recv(B, TAG, gpu.on_device(b"none")));
            settle(engine);
            gpu.library.pause_streams(true);
            let send = start(engine, b.send(A, TAG, job.at_b(b"only")));
            (0..polls).for_each(|_| _ = engine.poll());
            receive.cancel();
            settle(engine);
            gpu.library.pause_streams(false);
            let stopped = finish(receive).unwrap_err().op.unwrap();
            in_outcome += usize::from(stopped.received() > 0);
            let op = if stopped.received() > 0 { stopped } else { run(engine, stopped).unwrap() };
            assert_eq!(
                (op.received(), contents(op.buffer())),
                (4, b"only".to_vec()),
                "{polls} polls"
            );
            finish(send).unwrap();
        }
        assert!((1..6).contains(&in_outcome), "both ends should have been met");
    });
}

#[test]
fn a_write_is_retained_while_a_stream_or_a_stopped_peer_has_it_and_fails_if_the_peer_dies() {
    with_each_gpu(|gpu| {
        let (job @ Job { a, engine, .. }, peer) = &Job::embedded(gpu);
        let (_target, key) = job.exposed(&vec![0; 6 * CHUNK]);
        let write = || a.write(B, &key, gpu.on_device(&vec![1; 6 * CHUNK]));
        for is_the_stream in [true, false] {
            if is_the_stream {
                gpu.library.pause_streams(true)
            } else {
                peer.pause()
            }
            let ticket = start(engine, write());
            settle(engine);
            if !is_the_stream {
                gpu.library.finish_streams();
                settle(engine);
            }
            ticket.cancel();
            let failure = finish(ticket).unwrap_err();
            assert!(matches!(failure.error, OpError::Cancelled) && failure.op.is_none());
            assert!(engine.drain(Duration::from_millis(5)).is_err());
            gpu.library.pause_streams(false);
            peer.resume();
            engine.drain(PATIENCE).unwrap();
        }
        peer.kill();
        assert_eq!(
            cause::<TransportError, _>(&run(engine, write()).unwrap_err()),
            TransportError::PeerLost
        );
        engine.drain(PATIENCE).unwrap();
        assert_eq!(a.staging().stats().live_bytes, 0);
    });
}

#[test]
fn a_peer_that_closes_its_tcp_endpoint_ends_a_staged_write() {
    with_each_gpu(|gpu| {
        let job = Job::on(gpu, "tcp;ofi_rxm");
        let (target, key) = job.exposed(&vec![0; 6 * CHUNK]);
        let write =
            run(&job.engine, job.a.write(B, &key, gpu.on_device(&vec![1; 6 * CHUNK]))).unwrap();
        let Job { a: _a, b, engine } = job;
        drop((b, target));
        // The endpoint has closed once the engine has been round.
        (0..2).for_each(|_| _ = engine.snapshot(PATIENCE).unwrap());
        assert_eq!(
            cause::<TransportError, _>(&run(&engine, write).unwrap_err()),
            TransportError::PeerLost
        );
    });
}

#[test]
fn a_bad_transfer_moves_nothing_and_comes_back() {
    with_each_gpu(|gpu| {
        let (job @ Job { a, b, engine }, _) = &Job::embedded(gpu);
        let (target, key) = job.exposed(&vec![0; CHUNK]);
        let refused = |op| {
            let failure = run(engine, op).unwrap_err();
            let error: TransportError = cause(&failure);
            drop(pinlane::transport::DeviceOp::into_buffer(failure.op.unwrap()));
            error
        };
        let beyond = refused(a.write(B, &key, gpu.on_device(&vec![1; CHUNK + 1])));
        assert!(matches!(beyond, TransportError::Key(KeyError::OutOfRange { .. })), "{beyond}");
        let lists = [PageList::contiguous(0..2), PageList::contiguous(0..1)];
        let differ = refused(a.write_pages(B, &key, gpu.on_device(b"ab"), lists, None));
        assert_eq!(differ, TransportError::PageListsDiffer { local: 2, remote: 1 });
        let elsewhere = refused(a.write(B, &key, gpu.other().on_device(b"a")));
        assert!(
            matches!(&elsewhere, TransportError::Gpu(error) if matches!(**error, GpuError::WrongMemory { .. }))
        );
        assert!(gpu.library.copies() == 0 && contents(&target) == vec![0; CHUNK]);

        let _send = start(engine, b.send(A, Tag::new(1), job.at_b(b"too long")));
        assert_eq!(
            refused(a.recv(B, Tag::new(1), gpu.on_device(b"ab"))),
            TransportError::Truncated { capacity: 2 }
        );
    });
}

#[test]
fn an_op_that_is_made_on_the_progress_thread_uses_only_staging_that_is_there() {
    with_each_gpu(|gpu| {
        let job = Job::on(gpu, "tcp;ofi_rxm");
        let (lane, (_target, key)) =
            (job.engine.independent_lane(Direction::Send), job.exposed(b"x"));
        let from_a_callback = || {
            let ((a, buffer), (made, op)) = ((job.a.clone(), gpu.on_device(b"y")), mpsc::channel());
            let first = job.b.write(B, &key, job.at_b(b"z"));
            let make = move |_| made.send(a.write(B, &key, buffer)).unwrap();
            lane.submit_then(first, Options::new(), make).unwrap();
            run(&job.engine, op.recv_timeout(PATIENCE).unwrap())
                .map(drop)
                .map_err(|failure| failure.error)
        };
        assert!(from_a_callback().unwrap_err().to_string().contains("a progress thread pins none"));
        job.a.staging().take(1).unwrap();
        from_a_callback().unwrap();
    });
}

#[test]
fn a_warm_staged_write_allocates_nothing() {
    with_each_gpu(|gpu| {
        let (job, _) = Job::embedded(gpu);
        let (lane, (_target, key)) =
            (job.engine.lane(Direction::Send), job.exposed(&vec![0; 5 * CHUNK]));
        let round = |buffer| {
            finish(lane.submit(job.a.write(B, &key, buffer)).unwrap()).unwrap().into_buffer()
        };
        let buffer = round(round(gpu.on_device(&vec![1; 5 * CHUNK])));
        let warm = Counting::on_this_thread();
        let _buffer = (0..3).fold(buffer, |buffer, _| round(buffer));
        assert_eq!(Counting::on_this_thread(), warm);
    });
}
