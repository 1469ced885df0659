//! The mistakes that C code makes with a pool's entries, one for each argument.
//!
//! `scripts/check-poison` builds this with the `poison` feature and AddressSanitizer, which must
//! report every one. They touch only the pool's own mapping, so otherwise they go unnoticed.

use std::error::Error;

use pinlane::buffer::{Buffer, Pool};

/// It fills its stride exactly, so that only a red zone separates it from the next entry.
const ENTRY_SIZE: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    let fault = std::env::args().nth(1).unwrap_or_else(|| "none".into());
    let implicit = fault == "after-implicit-drop";
    let pool = Pool::builder(ENTRY_SIZE).initial(4).implicit_cache(implicit).build()?;
    let mut cache = pool.cache();
    let (first, second, third) = (pool.take()?, pool.take()?, pool.take()?);
    let start = second.address();
    let stride = start.addr() - first.address().addr();

    let target = match fault.as_str() {
        "none" => start.wrapping_add(ENTRY_SIZE - 1),
        "overrun" => start.wrapping_add(ENTRY_SIZE),
        "underrun" => start.wrapping_sub(1),
        "never-taken" => third.address().wrapping_add(stride),
        "after-drop" | "after-implicit-drop" => {
            drop(second);
            start
        }
        "after-put" => {
            cache.put(second);
            start
        }
        _ => return Err(format!("there is no fault called {fault:?}").into()),
    };
    // SAFETY: the byte is in the pool's one chunk, which is mapped, and no reference covers it.
    unsafe { target.write_volatile(1) };
    Ok(())
}
