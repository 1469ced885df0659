//! Rank `B` in another process, which makes progress only when told to.

use std::any::Any;
use std::io::{self, BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, thread};

use pinlane::Rank;
use pinlane::buffer::{Exposed, Local, Registered};
use pinlane::domain::{Libfabric, RemoteKey};
use pinlane::progress::{Direction, Engine, Lane, Op};
use pinlane::transport::{Endpoint, Transport};
use pinlane_test_support::as_first_release;

use crate::job::{A, B, PATIENCE, TAG, start, zeroed};
use crate::support::real;

/// Longer than the kernel's socket buffers, so that one poll moves only a part.
pub(crate) const LONG: usize = 32 << 20;

const IS_PEER: &str = "PINLANE_TEST_PEER";
const ANSWER: &str = "answer:";

/// One rank of two, with memory that the other may read and write.
pub(crate) struct Side {
    pub(crate) engine: Engine,
    pub(crate) endpoint: Endpoint,
    pub(crate) target: Registered<Exposed>,
    other: Rank,
    key: RemoteKey,
    lane: Lane,
    tickets: Vec<Box<dyn Any>>,
}

impl Side {
    /// `swap` trades some bytes for the other rank's.
    fn open(provider: &str, rank: Rank, mut swap: impl FnMut(&[u8]) -> Vec<u8>) -> Self {
        let engine = Engine::inline().unwrap();
        let transport = Transport::libfabric(&real(provider)).unwrap();
        let mut addresses = [transport.address(), swap(&transport.address())];
        addresses.rotate_left(rank.index());
        let endpoint = Endpoint::with_addresses(&engine, transport, rank, &addresses).unwrap();
        let (target, domain) = (zeroed::<Exposed>(&endpoint, LONG), endpoint.domain());
        let packed = swap(&domain.pack_key(&target.remote_key(&**domain).unwrap()));
        let (key, lane) = (domain.unpack_key(&packed).unwrap(), engine.lane(Direction::Send));
        let other = if rank == A { B } else { A };
        Self { engine, endpoint, target, other, key, lane, tickets: Vec::new() }
    }

    /// Submits `count` of "send", "recv", "read" or "write", of `len` bytes each.
    pub(crate) fn submit(&mut self, kind: &str, count: usize, len: usize) {
        fn ticket(lane: &Lane, op: impl Op) -> Box<dyn Any> {
            Box::new(lane.submit(op).map_err(|refused| refused.reason).unwrap())
        }
        let Self { endpoint, other, key, lane, .. } = self;
        self.tickets.extend((0..count).map(|_| {
            let buffer = zeroed::<Local>(endpoint, len);
            match kind {
                "send" => ticket(lane, endpoint.send(*other, TAG, buffer)),
                "recv" => ticket(lane, endpoint.recv(*other, TAG, buffer)),
                "read" => ticket(lane, endpoint.read(*other, key, buffer).pipelined()),
                "write" => ticket(lane, endpoint.write(*other, key, buffer).pipelined()),
                _ => panic!("no such op: {kind}"),
            }
        }));
    }
}

/// How the peer sends long messages on `tcp;ofi_rxm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rendezvous {
    Ours,
    Providers,
}

pub(crate) struct Peer {
    pub(crate) rendezvous: Rendezvous,
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    /// A test that has a peer starts with this, and returns if it is true: the peer's process runs
    /// the same test.
    pub(crate) fn serve() -> bool {
        if env::var_os(IS_PEER).is_none() {
            return false;
        }
        let next = || io::stdin().lines().next().map(Result::unwrap);
        let mut side = None;
        while let Some(order) = next() {
            match (&order.split(' ').collect::<Vec<_>>()[..], &mut side) {
                (["open", provider], _) => {
                    println!("\n{ANSWER}");
                    side = Some(Side::open(provider, B, |ours| {
                        let theirs = from_text(&next().unwrap());
                        println!("{ANSWER}{}", to_text(ours));
                        theirs
                    }));
                    continue;
                }
                (["poll"], Some(side)) => _ = side.engine.poll(),
                (["close"], _) => side.take().unwrap().engine.abort(),
                ([kind, count, len], Some(side)) => {
                    side.submit(kind, count.parse().unwrap(), len.parse().unwrap());
                }
                _ => panic!("no such order: {order}"),
            }
            println!("{ANSWER}");
        }
        true
    }

    pub(crate) fn start() -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(IS_PEER, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { rendezvous: Rendezvous::Ours, answers, child }
    }

    /// Gives an order, such as "poll", "close" or "send 1 100", and waits until it is carried out.
    pub(crate) fn order(&mut self, order: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{order}").unwrap();
        let answer =
            self.answers.find_map(|line| Some(line.ok()?.strip_prefix(ANSWER)?.to_owned()));
        answer.unwrap_or_else(|| panic!("the peer ended with {}", self.child.wait().unwrap()))
    }

    /// Opens both ranks, which have yet to meet.
    pub(crate) fn open(&mut self, provider: &str) -> Side {
        self.order(&format!("open {provider}"));
        Side::open(provider, A, |ours| {
            let is_disguised =
                self.rendezvous == Rendezvous::Providers && ours.starts_with(b"PLAD");
            let ours = if is_disguised { &as_first_release(ours) } else { ours };
            from_text(&self.order(&to_text(ours)))
        })
    }

    /// Opens both ranks, and moves a message each way.
    pub(crate) fn connect(&mut self, provider: &str) -> Side {
        let side = self.open(provider);
        let Side { engine, endpoint, .. } = &side;
        self.order("recv 1 1");
        let sent = start(engine, endpoint.send(B, TAG, zeroed::<Local>(endpoint, 1)));
        engine
            .wait_until(PATIENCE, || self.order("poll").is_empty() && sent.is_resolved())
            .unwrap();
        self.order("send 1 1");
        let came = start(engine, endpoint.recv(B, TAG, zeroed::<Local>(endpoint, 1)));
        engine
            .wait_until(PATIENCE, || self.order("poll").is_empty() && came.is_resolved())
            .unwrap();
        side
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.child.kill().unwrap();
            self.child.wait().unwrap();
        }
        Libfabric::remove_files_of(self.child.id()).unwrap();
    }
}

pub(crate) fn to_text(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte},")).collect()
}

pub(crate) fn from_text(text: &str) -> Vec<u8> {
    text.split_terminator(',').map(|byte| byte.parse().unwrap()).collect()
}
