//! `pingpong/`: one-way time between two processes on loopback, beside libfabric's own
//! `fi_pingpong` on the same provider. Both use tagged messages and poll without a thread.

use std::fs;
use std::io::{self, Error};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use super::programs::{Binary, Process};
use crate::harness::{Contender, OURS, Suite};

#[derive(Clone, Copy)]
struct Shape {
    provider: &'static str,
    bytes: u32,
    /// Enough for about a third of a second.
    round_trips: u32,
}

pub(super) fn run(suite: &mut Suite<'_>) {
    let tcp = "tcp;ofi_rxm";
    for (name, shape) in [
        ("pingpong/tcp-64B", Shape { provider: tcp, bytes: 64, round_trips: 20_000 }),
        ("pingpong/tcp-1MiB", Shape { provider: tcp, bytes: 1 << 20, round_trips: 500 }),
        ("pingpong/shm-64B", Shape { provider: "shm", bytes: 64, round_trips: 300_000 }),
    ] {
        let mut binary = Binary::new(suite.options());
        suite.case(name, |case| {
            case.spans_cpus();
            case.enter(OURS, |contender| {
                steady_state(contender, shape, move |shape| ours(&mut binary, shape));
            });
            case.enter("fi_pingpong", |contender| steady_state(contender, shape, fi_pingpong));
        });
    }
}

/// `total_ns` runs a program and says how long it reports its round trips took in all. The first
/// of them includes connecting, 40 ms on tcp, so the time of a run of one is taken off.
fn steady_state(
    contender: &mut Contender,
    shape: Shape,
    mut total_ns: impl FnMut(Shape) -> io::Result<f64> + 'static,
) {
    let mut first_trips = Vec::new();
    contender.external(move || {
        while first_trips.len() < 3 {
            first_trips.push(total_ns(Shape { round_trips: 1, ..shape })?);
            first_trips.sort_by(f64::total_cmp);
        }
        Ok((total_ns(shape)? - first_trips[1]) / f64::from(2 * (shape.round_trips - 1)))
    });
}

fn ours(binary: &mut Binary, shape: Shape) -> io::Result<f64> {
    let ns = binary.time("pingpong", shape.provider, shape.bytes, shape.round_trips, &[])?;
    Ok(ns * f64::from(shape.round_trips))
}

fn fi_pingpong(shape: Shape) -> io::Result<f64> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let start = |role: &[&str]| {
        let mut command = Command::new("fi_pingpong");
        command.args(["-p", shape.provider, "-e", "rdm", "-m", "tagged"]);
        command.args(["-S", &shape.bytes.to_string(), "-I", &shape.round_trips.to_string()]);
        if shape.provider != "shm" {
            command.args(["-d", "lo"]).env("FI_TCP_IFACE", "lo");
        }
        Process::start(command.args(role), "install libfabric-bin")
    };
    let mut server = start(&["-B", &port.to_string()])?;
    server.wait_until(|| is_listening(port))?;
    if server.child.try_wait()?.is_some() {
        return Err(server
            .finish()
            .err()
            .unwrap_or_else(|| Error::other("fi_pingpong left early")));
    }
    let output = start(&["-P", &port.to_string(), "127.0.0.1"])?.finish()?;
    server.finish()?;
    let one_way = one_way_ns(&output, shape.bytes);
    let one_way = one_way.ok_or_else(|| Error::other(format!("fi_pingpong printed: {output}")))?;
    Ok(one_way * f64::from(2 * shape.round_trips))
}

/// `MB/sec` and `usec/xfer` say the same to two decimals, so the larger is the more exact.
fn one_way_ns(table: &str, bytes: u32) -> Option<f64> {
    let (header, row) = table.split_once('\n')?;
    let column = |name| {
        let mut cells = header.split_whitespace().zip(row.split_whitespace());
        cells.find(|&(title, _)| title == name)?.1.parse::<f64>().ok()
    };
    let (bytes_per_usec, usec) = (column("MB/sec")?, column("usec/xfer")?);
    Some(1e3 * if usec > bytes_per_usec { usec } else { f64::from(bytes) / bytes_per_usec })
}

/// Asks the kernel, because the server would take a trial connection for its client.
fn is_listening(port: u16) -> bool {
    let listener = format!(":{port:04X} 00000000:0000 0A ");
    fs::read_to_string("/proc/net/tcp").is_ok_and(|sockets| sockets.contains(&listener))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_more_exact_column_of_fi_pingpong_is_read() {
        let header =
            "bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec";
        let fast = format!("{header}\n64      200k    =200k    24m   0.13s  197.94   0.32  3.09\n");
        let slow =
            format!("{header}\n64      1       =1       128   0.04s  0.00  20429.50  0.00\n");
        assert_eq!(one_way_ns(&fast, 64).map(f64::round), Some(323.0));
        assert_eq!(one_way_ns(&slow, 64), Some(20_429_500.0));
        assert_eq!(one_way_ns("fi_getinfo(): No data available\n", 64), None);
    }
}
