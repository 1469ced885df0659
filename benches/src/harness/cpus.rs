//! Which CPUs this process may use, and which thread goes where.

use std::sync::LazyLock;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Read on first use, which is before any thread is pinned.
static ALLOWED: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let set = sched_getaffinity(None).expect("a thread can read its own affinity");
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
});

pub(crate) fn count() -> usize {
    ALLOWED.len()
}

/// The CPU for a contender's thread `index`. Threads share CPUs once there are too few.
pub(crate) fn for_thread(index: usize) -> usize {
    ALLOWED[index % count()]
}

/// Pins the calling thread to the CPU for thread `index`.
pub(crate) fn pin(index: usize) {
    let mut set = CpuSet::new();
    set.set(for_thread(index));
    sched_setaffinity(None, &set).expect("a thread can move to a CPU that it is allowed");
}

/// The thread counts of contended cases.
pub(crate) fn thread_counts() -> Vec<usize> {
    thread_counts_for(count())
}

/// 2 and 8 everywhere; on a bigger machine, also each power of two that fits, and every CPU.
fn thread_counts_for(cpus: usize) -> Vec<usize> {
    let mut counts = vec![2, 8, cpus.max(2)];
    counts.extend((2..).map(|power| 1 << power).take_while(|&threads| threads < cpus));
    counts.sort_unstable();
    counts.dedup();
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thread_counts_grow_with_the_machine() {
        assert_eq!(thread_counts_for(1), [2, 8]);
        assert_eq!(thread_counts_for(2), [2, 8]);
        assert_eq!(thread_counts_for(48), [2, 4, 8, 16, 32, 48]);
    }
}
