//! The least that lets the example link, where a board's runtime crate would go.

#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    loop {
        super::main();
    }
}

#[panic_handler]
fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
