//! Runs the example on a Cortex-M, with the SysTick interrupt as the producer.
//!
//! The main loop produces too, so that the interrupt lands inside pops and pushes as well as drains.
//! Each producer numbers its packets, and the main loop must receive each number once, in order. The
//! result goes to the host by semihosting.

use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use cortex_m::peripheral::syst::SystClkSource;
use cortex_m::peripheral::{Peripherals, SYST};
use cortex_m_rt::{entry, exception};
use cortex_m_semihosting::{debug, hprintln};
use panic_semihosting as _;

use super::{BUFFERS, POOL, on_receive, poll};

const TIMER_PACKETS: u32 = 20_000;
/// The shortest and longest time between two interrupts, in cycles. It varies, so that they land
/// on every instruction of the main loop.
const PERIODS: core::ops::Range<u32> = 2_000..6_001;

#[derive(Clone, Copy)]
enum Producer {
    Timer,
    MainLoop,
}

/// How many packets each producer has had accepted.
static SENT: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
static IS_SENDING: AtomicBool = AtomicBool::new(false);
/// Interrupts that came while the main loop was in `on_receive`.
static PREEMPTED_SENDS: AtomicU32 = AtomicU32::new(0);
/// Frames that found no free buffer, and were offered again later.
static REFUSED: AtomicU32 = AtomicU32::new(0);

fn frame(producer: Producer, number: u32) -> [u8; 5] {
    let [a, b, c, d] = number.to_le_bytes();
    [producer as u8, a, b, c, d]
}

fn send(producer: Producer) {
    let sent = &SENT[producer as usize];
    match on_receive(&frame(producer, sent.load(Relaxed))) {
        Some(()) => sent.fetch_add(1, Relaxed),
        None => REFUSED.fetch_add(1, Relaxed),
    };
}

#[exception]
fn SysTick() {
    static mut RANDOM: u32 = 1;
    *RANDOM = RANDOM.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
    // SAFETY: once the timer has started, only this handler writes its reload value.
    unsafe { (*SYST::PTR).rvr.write(PERIODS.start + (*RANDOM >> 8) % PERIODS.len() as u32) };

    PREEMPTED_SENDS.fetch_add(IS_SENDING.load(Relaxed).into(), Relaxed);
    send(Producer::Timer);
}

#[entry]
fn start() -> ! {
    assert!(is_in_bss(&POOL), "the pool takes room in the image");
    super::main();

    let mut timer = Peripherals::take().expect("nobody else takes them").SYST;
    timer.set_clock_source(SystClkSource::Core);
    timer.set_reload(PERIODS.start);
    timer.clear_current();
    timer.enable_interrupt();
    timer.enable_counter();

    let mut received = [0; 2];
    let mut check = |packet: &[u8]| {
        let producer = [Producer::Timer, Producer::MainLoop][usize::from(packet[0])];
        let next = &mut received[producer as usize];
        assert_eq!(packet, frame(producer, *next), "a packet was lost or doubled");
        *next += 1;
    };
    let mut bursts = (0..=BUFFERS).cycle();
    let mut turns_left = 100 * TIMER_PACKETS;
    while SENT[Producer::Timer as usize].load(Relaxed) < TIMER_PACKETS {
        turns_left =
            turns_left.checked_sub(1).expect("the buffers were lost, or the timer is dead");
        IS_SENDING.store(true, Relaxed);
        (0..bursts.next().unwrap_or(0)).for_each(|_| send(Producer::MainLoop));
        IS_SENDING.store(false, Relaxed);
        poll(&mut check);
    }
    timer.disable_interrupt();
    poll(&mut check);

    assert_eq!(received, SENT.each_ref().map(|sent| sent.load(Relaxed)), "a packet was lost");
    assert_eq!(POOL.available(), BUFFERS, "a buffer was lost");
    let (preempted, refused) = (PREEMPTED_SENDS.load(Relaxed), REFUSED.load(Relaxed));
    assert!(preempted > 0 && refused > 0, "the run met no race, or never emptied the pool");
    hprintln!(
        "{} packets from the timer and {} from the main loop arrived once each and in order; \
         {} interrupts came while the main loop was sending, and {} frames had to wait for a buffer",
        received[Producer::Timer as usize],
        received[Producer::MainLoop as usize],
        preempted,
        refused,
    );
    loop {
        debug::exit(debug::EXIT_SUCCESS);
    }
}

fn is_in_bss<T>(value: &T) -> bool {
    unsafe extern "C" {
        static __sbss: u8;
        static __ebss: u8;
    }
    (&raw const __sbss..&raw const __ebss).contains(&core::ptr::from_ref(value).cast())
}
