//! A parallel map on scoped threads.
//!
//! No thread outlives a call, so a forked process never inherits a pool whose workers are gone.

use std::sync::{Mutex, PoisonError};
use std::thread;

/// Enough to even out the threads, and few enough that they seldom meet at the queue.
const BATCHES_PER_THREAD: usize = 32;

/// Maps `work` over `items` in order, giving each thread its own `scratch()`.
pub fn map<Item: Send, Scratch, Output: Send>(
    threads: usize,
    items: Vec<Item>,
    scratch: impl Fn() -> Scratch + Sync,
    work: impl Fn(&mut Scratch, Item) -> Output + Sync,
) -> Vec<Output> {
    let helpers = threads.min(items.len()).saturating_sub(1);
    let batch_size = items.len().div_ceil((helpers + 1) * BATCHES_PER_THREAD);
    let mut outputs: Vec<Option<Output>> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.into_iter().zip(&mut outputs));
    let refill = |batch: &mut Vec<_>| {
        batch
            .extend(queue.lock().unwrap_or_else(PoisonError::into_inner).by_ref().take(batch_size));
        !batch.is_empty()
    };
    let drain = || {
        let (mut scratch, mut batch) = (scratch(), Vec::with_capacity(batch_size));
        while refill(&mut batch) {
            for (item, output) in batch.drain(..) {
                *output = Some(work(&mut scratch, item));
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..helpers {
            // If the system refuses a thread, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    drop(queue);
    outputs.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn keeps_order_at_any_thread_count() {
        for threads in [0, 1, 3, 500] {
            let squares = super::map(threads, (0..100).collect(), || (), |_, n: u32| n * n);
            assert_eq!(squares, (0..100).map(|n| n * n).collect::<Vec<_>>());
        }
    }
}
