//! A job of three ranks, of which one is in a process that the test can stop and kill.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{self, Child, ChildStdout, Command, Stdio};
use std::{env, io, thread};

use pinlane::Rank;
use pinlane::domain::{Libfabric, RemoteKey};
use pinlane::transport::{Tag, Transport};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::job::{Fabric, Member, done, pattern, threaded};

pub(crate) const VICTIM: Rank = Rank::new(2);
/// The length of the memory that the victim exposes.
pub(crate) const EXPOSED_LEN: usize = 4 << 20;
/// The tag of the victim's two last messages to rank 0, which are `pattern(100, 1)` and empty.
pub(crate) const LAST_WORDS: Tag = Tag::new(1000);

const HELLO: Tag = Tag::new(1001);
const IS_VICTIM: &str = "PINLANE_TEST_VICTIM";
const MARK: &str = "bytes: ";

pub(crate) struct Victim {
    child: Child,
    /// To its exposed memory.
    pub(crate) key: RemoteKey,
}

pub(crate) fn write_bytes(to: &mut impl Write, bytes: &[u8]) {
    let numbers: Vec<_> = bytes.iter().map(u8::to_string).collect();
    writeln!(to, "\n{MARK}{}", numbers.join(" ")).unwrap();
}

pub(crate) fn read_bytes(from: &mut Lines<impl BufRead>) -> Vec<u8> {
    let line = from.find_map(|line| Some(line.unwrap().strip_prefix(MARK)?.to_owned())).unwrap();
    line.split(' ').map(|number| number.parse().unwrap()).collect()
}

/// Whether rank 0 and the victim have exchanged messages.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contact {
    Made,
    NotYet,
}

/// Ranks 0 and 1, and the victim. Call it first in a test: the victim runs the same test up to here.
pub(crate) fn job_with_victim(fabric: Fabric, contact: Contact) -> ([Member; 2], Victim) {
    if env::var_os(IS_VICTIM).is_some() {
        be_the_victim(fabric, contact);
    }
    let mut child = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(IS_VICTIM, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut from: Lines<BufReader<ChildStdout>> =
        BufReader::new(child.stdout.take().unwrap()).lines();
    let transports = fabric.open::<2>();
    let mut addresses = transports.each_ref().map(Transport::address).to_vec();
    addresses.iter().for_each(|address| write_bytes(child.stdin.as_mut().unwrap(), address));
    addresses.push(read_bytes(&mut from));
    let mut ranks = (0..).map(Rank::new);
    let members =
        transports.map(|each| Member::new(each, threaded(), ranks.next().unwrap(), &addresses));
    let first = &members[0];
    if contact == Contact::Made {
        done(
            first.sends.submit(first.endpoint.send(VICTIM, HELLO, first.buffer("hello"))).unwrap(),
        );
    }
    let key = first.endpoint.domain().unpack_key(&read_bytes(&mut from)).unwrap();
    (members, Victim { child, key })
}

fn be_the_victim(fabric: Fabric, contact: Contact) -> ! {
    let ([transport], mut from) = (fabric.open(), io::stdin().lines());
    let addresses = [read_bytes(&mut from), read_bytes(&mut from), transport.address()];
    write_bytes(&mut io::stdout(), &addresses[2]);
    let me = Member::new(transport, threaded(), VICTIM, &addresses);
    if contact == Contact::Made {
        let first = Rank::new(0);
        done(me.receives.submit(me.endpoint.recv(first, HELLO, me.buffer([0; 8]))).unwrap());
        for message in [pattern(100, 1), Vec::new()] {
            done(me.sends.submit(me.endpoint.send(first, LAST_WORDS, me.buffer(message))).unwrap());
        }
    }
    let (_memory, key) = me.expose(vec![0; EXPOSED_LEN]);
    write_bytes(&mut io::stdout(), me.endpoint.domain().pack_key(&key).as_ref());
    // The input ends if the test's process dies.
    from.count();
    process::exit(1)
}

impl Victim {
    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    pub(crate) fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    pub(crate) fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        self.kill();
        Libfabric::remove_files_of(self.child.id()).unwrap();
    }
}
