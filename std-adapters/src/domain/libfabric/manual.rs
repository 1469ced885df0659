//! Keeps the tables in `docs/back-ends.md` equal to the code's.

use std::fs;

use pinlane_libfabric_sys::{API_VERSION, Version};

use super::behaviour::{FinishedWrite, TABLE};
use super::{Arrival, Closing, ProviderBehaviour, ProviderFault, SignOfLife};

fn quoted<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// Where the row before this one of the same name ends.
fn since(position: usize) -> Option<Version> {
    let name = TABLE[position].names[0];
    TABLE[..position].iter().rfind(|row| row.names.contains(&name))?.before
}

fn versions(position: usize) -> String {
    match (since(position), TABLE[position].before) {
        (None, None) => "All".to_owned(),
        (None, Some(end)) => format!("Before {end}"),
        (Some(start), None) => format!("From {start}"),
        (Some(start), Some(end)) => format!("From {start}, before {end}"),
    }
}

fn closing(row: &ProviderBehaviour) -> String {
    let arrival = |arrival: &Arrival| match arrival {
        Arrival::Read => "reads",
        Arrival::Receive => "receives",
        Arrival::EarlyLong => "no long early message",
        Arrival::Unpolled => "silence",
    };
    match row.closing {
        Closing::Withdraws => "Withdraws".to_owned(),
        Closing::PeersKeepCopying => "Leaks what is pending".to_owned(),
        Closing::CrashesOver([only @ Arrival::EarlyLong]) => format!("Needs {}", arrival(only)),
        Closing::CrashesOver(all) => {
            format!("Waits for {}", all.iter().map(arrival).collect::<Vec<_>>().join(" and "))
        }
    }
}

fn measures(row: &ProviderBehaviour) -> String {
    let all = [
        (!row.truncates, "spill"),
        (!row.wakes_sleepers, "no sleep"),
        (row.allocates_at_first_send, "first send"),
        (row.needs_fragments, "fragments"),
        (row.needs_rendezvous, "rendezvous"),
        (row.groups_writes, "grouped writes"),
        (row.needs_offsets, "offsets"),
        (row.needs_a_connection, "placeholder"),
        (row.needs_peers_early, "early peers"),
        (row.remembers_peers, "kept addresses"),
        (!row.has_wildcards, "announcements"),
        (row.registers_rxm_pools, "headroom"),
        (row.needs_event_queue, "event queue"),
        (row.optional_inner_shm, "no inner shm"),
        (row.repeats_errors, "fresh contexts"),
        (row.sizes_own_queues, "own queue size"),
    ];
    all.iter().filter(|(taken, _)| *taken).map(|(_, name)| *name).collect::<Vec<_>>().join(", ")
}

fn behaviour_rows() -> Vec<String> {
    let row = |(position, row): (usize, &ProviderBehaviour)| {
        let write = match row.finished_write {
            FinishedWrite::Visible => "Visible",
            FinishedWrite::AtPeersNic => "At the NIC",
        };
        let sign = match row.sign_of_life {
            SignOfLife::Listener => "Port",
            SignOfLife::Process => "Process",
            SignOfLife::Probe => "Message",
        };
        let (inject, closing, measures) = (row.longest_inject, closing(row), measures(row));
        let (names, versions) = (quoted(row.names.iter().copied()), versions(position));
        let faults = quoted(row.faults.iter().map(ProviderFault::name));
        format!(
            "| {names} | {versions} | {inject} | {sign} | {write} | {closing} | {measures} | {faults} |"
        )
    };
    TABLE.iter().enumerate().map(row).collect()
}

fn fault_rows() -> Vec<String> {
    let mut rows = Vec::new();
    for fault in TABLE.iter().flat_map(|row| row.faults) {
        let cure = fault.avoided_by().map(|(variable, value)| format!("`{variable}={value}`"));
        let (name, description) = (fault.name(), fault.description());
        let row = format!("| `{name}` | {description} | {} |", cure.unwrap_or_default());
        if !rows.contains(&row) {
            rows.push(row);
        }
    }
    rows
}

#[test]
fn the_manual_shows_the_tables() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/back-ends.md");
    let manual = fs::read_to_string(path).unwrap();
    for (heading, rows) in
        [("| Provider | Versions |", behaviour_rows()), ("| Fault |", fault_rows())]
    {
        let from_heading = manual.lines().skip_while(|line| !line.starts_with(heading));
        let shown: Vec<_> = from_heading.skip(2).take_while(|line| line.starts_with('|')).collect();
        assert!(shown == rows, "under {heading} the manual should have:\n{}\n", rows.join("\n"));
    }
}

#[test]
fn every_row_is_found_from_its_first_version_and_every_name_has_a_last_row() {
    let found = |name, Version { major, minor }| ProviderBehaviour::of(name, (major, minor));
    let newest = Version { major: u16::MAX, minor: 0 };
    for (position, row) in TABLE.iter().enumerate() {
        let first = found(row.names[0], since(position).unwrap_or(API_VERSION));
        assert_eq!((first.names, first.before), (row.names, row.before));
        assert!(row.names.iter().all(|name| found(name, newest).names.contains(name)), "{row:?}");
    }
}

#[test]
fn a_layer_with_no_row_has_its_core_providers_and_a_stranger_has_no_faults() {
    assert_eq!(ProviderBehaviour::of("UDP;ofi_rxd", (1, 17)).names, ["net", "udp"]);
    let stranger = ProviderBehaviour::of("carrier-pigeon;ofi_rxm", (1, 17));
    assert!(stranger.names.is_empty() && stranger.faults().next().is_none());
}
