//! Everything at once, on more threads than there are cores, with random failures and aborts.
//!
//! Every entry, block, slot and id is stamped with its owner by plain writes, which ThreadSanitizer
//! can see, and every entry and op is accounted for after each round.
//!
//! `PINLANE_STRESS_SEED` fixes each thread's choices, though not how threads interleave.
//! `PINLANE_STRESS_OPS` is the length of the run, in takes, returns, pushes and submissions.

mod dice;
mod holdings;
mod ledger;
mod round;
mod transfer;
mod work;
mod worker;

use std::io::{self, Write};
use std::{env, fs, panic, process};

use pinlane::memory::page_size;

use self::dice::Dice;
use self::holdings::Stores;
use self::ledger::LEDGER;
use self::round::Crew;

/// From this length on, the allocators have long reached their working size by half time.
const LONG_RUN: u64 = 100_000_000;
/// Room for the system allocator's own drift: under one byte for every ten operations.
const DRIFT: usize = 4 << 20;

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    env::var(name).map_or(default, parse)
}

fn resident_bytes() -> usize {
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * page_size()
}

#[test]
fn every_entry_has_one_owner_and_every_op_ends_once() {
    let (seed, length) =
        (setting("PINLANE_STRESS_SEED", 1), setting("PINLANE_STRESS_OPS", 600_000));
    // An engine contains panics, and other threads would wait for the one that failed.
    panic::set_hook(Box::new(move |failure| {
        _ = writeln!(io::stderr(), "with seed {seed}, {failure}\n{LEDGER}");
        process::abort();
    }));

    let (mut dice, stores, steady) = (Dice::new(seed), Stores::new(), Crew::steady());
    let (mut done, mut rounds, mut peaks) = (0, 0, [0; 4]);
    while done < length {
        let quarter = (done * 4 / length) as usize;
        let ops = (length / 24).clamp(1, 1 << 20);
        done += round::run(rounds, ops, &mut dice, &stores, &steady);
        peaks[quarter] = peaks[quarter].max(resident_bytes());
        rounds += 1;
    }
    steady.engine.shutdown(round::PATIENCE).unwrap();
    stores.assert_all_returned();
    LEDGER.assert_balanced();
    assert_eq!(pinlane::buffer::leaked_bytes(), 0);

    println!("seed {seed}: {done} operations in {rounds} rounds\n{LEDGER}");
    println!("most resident KiB in each quarter: {:?}", peaks.map(|bytes| bytes >> 10));
    LEDGER.assert_everything_happened();
    assert!(length < LONG_RUN || peaks[3] <= peaks[0].max(peaks[1]) + DRIFT, "memory grew");
}
