//! A direct receive that ends early passes its message on, and the engine waits for no copy.

use std::thread;
use std::time::Instant;

use pinlane::buffer::{Device, Local, Registered};
use pinlane::progress::{Engine, OpError, Ticket};
use pinlane::transport::{Endpoint, RecvOp, Tag, Tags, TransportError};
use pinlane_test_support::{LibfabricDouble, StandIn};

use crate::direct::transports;
use crate::support::{
    A, B, Gpu, PATIENCE, TAG, cause, connect, contents, finish, host, run, start, with_each_gpu,
};

type Receiving = Ticket<RecvOp<Registered<Device>>>;

/// Two ranks on one engine, whose provider cancels nothing.
struct Job {
    a: Endpoint,
    b: Endpoint,
    engine: Engine,
    double: LibfabricDouble,
    /// The device that needs a flush before it shows what a NIC has written.
    gpu: Gpu,
}

fn with_each_job(body: impl FnOnce(Job)) {
    with_each_job_on(|| Engine::spawn().unwrap(), body);
}

fn with_each_job_on(engine: fn() -> Engine, body: impl FnOnce(Job)) {
    with_each_gpu(|gpu| {
        let (double, engine) = (LibfabricDouble::load(), engine());
        let [a, b] = connect(&engine, transports(&double, "verbs"));
        double.fail("fi_cancel", u32::MAX, pinlane_libfabric_sys::FI_ENOSYS);
        body(Job { a, b, engine, double, gpu: gpu.other() });
    });
}

fn until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE);
        thread::yield_now();
    }
}

impl Job {
    fn room(&self, len: usize) -> Registered<Device> {
        self.gpu.registered(&vec![b'?'; len], &[self.b.domain().clone()]).unwrap()
    }

    fn receive(&self, len: usize) -> Receiving {
        start(&self.engine, self.b.recv(A, TAG, self.room(len)))
    }

    fn posted(&self, len: usize) -> Receiving {
        let (before, ticket) = (self.double.calls("fi_trecv"), self.receive(len));
        self.engine.wait_until(PATIENCE, || self.double.calls("fi_trecv") > before).unwrap();
        ticket
    }

    /// Cancels a receive that the provider goes on with.
    fn stop(&self, ticket: Receiving) {
        ticket.cancel();
        assert!(finish(ticket).unwrap_err().op.is_none());
    }

    fn send(&self, tag: Tag, bytes: &[u8]) {
        let message = host::<Local>(bytes, &[self.a.domain().clone()]).unwrap();
        run(&self.engine, self.a.send(B, tag, message)).unwrap();
    }

    /// Leaves a message saved.
    fn save(&self, bytes: &[u8]) {
        self.stop(self.posted(8));
        self.send(TAG, bytes);
        self.engine.drain(PATIENCE).unwrap();
    }

    fn message_in(&self, op: &RecvOp<Registered<Device>>) -> Vec<u8> {
        self.gpu.device.flush_remote_writes().unwrap();
        contents(op.buffer())[..op.received()].to_vec()
    }

    fn message_of(&self, ticket: Receiving) -> Vec<u8> {
        self.message_in(&finish(ticket).unwrap())
    }
}

#[test]
fn each_message_moves_on_to_the_next_receive_in_order() {
    with_each_job(|job| {
        let [first, second, third] = [(); 3].map(|()| job.posted(8));
        job.stop(first);
        let messages = [&b"one"[..], b"and two", b"three"];
        messages.iter().for_each(|message| job.send(TAG, message));
        assert_eq!(job.message_of(second), messages[0]);
        // Only now, since this provider would never give back a fourth that was posted.
        let rest = [third, job.receive(8)].map(|ticket| job.message_of(ticket));
        assert_eq!(rest, messages[1..]);
        // The default stream, which would wait for the application's kernels, counts none.
        assert_eq!(job.gpu.library.copies(), 6);
    });
}

#[test]
fn no_receive_is_posted_behind_a_message_that_is_being_saved() {
    with_each_job(|job| {
        let ([first, second], library) = ([(); 2].map(|()| job.posted(8)), job.gpu.library);
        job.stop(first);
        library.pause_streams(true);
        [b"one", b"two"].into_iter().for_each(|message| job.send(TAG, message));
        until(|| library.copies() == 1);
        let third = job.receive(8);
        job.send(Tag::new(8), b"a pass of the engine");
        assert_eq!(job.double.calls("fi_trecv"), 2);
        library.pause_streams(false);
        assert_eq!([second, third].map(|ticket| job.message_of(ticket)), [b"one", b"two"]);
    });
}

#[test]
fn an_inline_engine_copies_on_its_callers_thread() {
    let inline = || Engine::inline().unwrap();
    with_each_job_on(inline, |job| {
        // SAFETY: no other thread of this process is running.
        unsafe { std::env::set_var("STAND_IN_PROGRESS_THREAD", "pinlane-copy") };
        job.save(b"kept");
        assert_eq!(job.message_of(job.receive(8)), b"kept");
    });
}

#[test]
fn a_message_that_cannot_be_saved_fails_the_receive_that_it_was_due_to_and_no_other() {
    let inline = || Engine::inline().unwrap();
    with_each_job_on(inline, |job| {
        let call =
            if job.gpu.library == StandIn::Cuda { "cuMemcpyAsync" } else { "hipMemcpyAsync" };
        // SAFETY: no other thread of this process is running.
        unsafe { std::env::set_var("STAND_IN_FAIL", format!("{call}:999")) };
        job.save(b"lost");
        let error = finish(job.receive(8)).unwrap_err().error.to_string();
        assert!(error.contains(call), "{error}");
        let next = job.posted(8);
        job.send(TAG, b"next");
        assert_eq!(job.message_of(next), b"next");
    });
}

#[test]
fn other_messages_flow_while_a_copy_is_held_up() {
    with_each_job(|job| {
        let (other, library) = (Tag::new(8), job.gpu.library);
        job.stop(job.posted(8));
        library.pause_streams(true);
        job.send(TAG, b"slow");
        until(|| library.copies() == 1);
        let next = job.receive(8);
        let fast = start(&job.engine, job.b.recv(A, other, job.room(8)));
        job.send(other, b"fast");
        assert_eq!(job.message_of(fast), b"fast");
        assert!(!next.is_resolved());
        library.pause_streams(false);
        assert_eq!(job.message_of(next), b"slow");
    });
}

#[test]
fn a_receive_that_is_stopped_as_a_message_is_copied_in_reports_it() {
    with_each_job(|job| {
        job.save(b"kept");
        job.gpu.library.pause_streams(true);
        let ticket = start(&job.engine, job.b.recv_any(Tags::ANY, job.room(4)));
        until(|| job.gpu.library.copies() == 2);
        ticket.cancel();
        job.send(Tag::new(8), b"a pass of the engine");
        assert!(!ticket.is_resolved());
        job.gpu.library.pause_streams(false);
        let failure = finish(ticket).unwrap_err();
        assert!(matches!(failure.error, OpError::Cancelled));
        let op = failure.op.unwrap();
        assert_eq!((op.received(), op.source(), op.tag()), (4, Some(A), Some(TAG)));
        assert_eq!(contents(op.buffer()), b"kept");
    });
}

#[test]
fn a_receive_that_is_stopped_as_it_makes_room_saves_its_own_message() {
    with_each_job(|job| {
        let ([first, second], library) = ([(); 2].map(|()| job.posted(8)), job.gpu.library);
        job.stop(first);
        job.send(TAG, b"one");
        until(|| library.copies() == 1);
        library.pause_streams(true);
        job.send(TAG, b"two");
        until(|| library.copies() == 2);
        second.cancel();
        job.send(Tag::new(8), b"a pass of the engine");
        library.pause_streams(false);
        assert_eq!(finish(second).unwrap_err().op.unwrap().received(), 0);
        assert_eq!([(); 2].map(|()| job.message_of(job.receive(8))), [b"one", b"two"]);
    });
}

#[test]
fn a_saved_message_that_does_not_fit_is_truncated() {
    with_each_job(|job| {
        job.save(b"long");
        let failure = finish(job.receive(3)).unwrap_err();
        assert_eq!(cause::<TransportError, _>(&failure), TransportError::Truncated { capacity: 3 });
    });
}

#[test]
fn a_copy_outlasts_the_endpoints_handles() {
    with_each_job(|job| {
        job.save(b"kept");
        job.gpu.library.pause_streams(true);
        let ticket = job.receive(4);
        until(|| job.gpu.library.copies() == 2);
        let Job { a, b, engine, double, gpu } = job;
        drop((a, b));
        until(|| double.calls("fi_close(ep)") == 2);
        gpu.library.pause_streams(false);
        assert_eq!(contents(finish(ticket).unwrap().buffer()), b"kept");
        drop(engine);
    });
}
