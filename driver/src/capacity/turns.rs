//! The queue that limits how many branches run their steps at once, as `--jobs` asks. A *branch* is one
//! network of machines and one Python process, and a *step* is a piece of the test's Python.
//!
//! Each branch takes a ticket when it is created. It is a branch's *turn* once fewer than `jobs` older
//! tickets exist. So branches start in the order of their creation, however long each takes to restore.

use std::collections::BTreeSet;

use parking_lot::{Condvar, Mutex};
use store_core::{CancellationToken, Result};

pub(super) struct TurnQueue {
    /// The numbers of the tickets that exist.
    tickets: Mutex<BTreeSet<u64>>,
    changed: Condvar,
}

/// A place in the queue, which is given up when this is dropped.
pub(crate) struct Ticket {
    queue: &'static TurnQueue,
    number: u64,
    jobs: usize,
}

impl TurnQueue {
    pub(super) const fn new() -> Self {
        Self { tickets: Mutex::new(BTreeSet::new()), changed: Condvar::new() }
    }

    pub(super) fn take_ticket(&'static self, jobs: usize) -> Ticket {
        let mut tickets = self.tickets.lock();
        let number = tickets.last().map_or(0, |last| last + 1);
        tickets.insert(number);
        Ticket { queue: self, number, jobs }
    }
}

impl Ticket {
    pub(crate) fn has_turn(&self) -> bool {
        self.has_turn_among(&self.queue.tickets.lock())
    }

    /// Waits for the ticket's turn, or fails when `cancellation` ends the wait.
    pub(super) fn wait_for_turn(&self, cancellation: &CancellationToken) -> Result<()> {
        let queue = self.queue;
        let _wake_on_cancel = cancellation.on_cancel(move || {
            // With the lock held, the waiter cannot be between its check and its wait.
            let _tickets = queue.tickets.lock();
            queue.changed.notify_all();
        });
        let mut tickets = queue.tickets.lock();
        while !self.has_turn_among(&tickets) {
            cancellation.check()?;
            queue.changed.wait(&mut tickets);
        }
        Ok(())
    }

    fn has_turn_among(&self, tickets: &BTreeSet<u64>) -> bool {
        tickets.range(..self.number).count() < self.jobs
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.queue.tickets.lock().remove(&self.number);
        self.queue.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn turns_come_in_the_order_of_the_tickets_until_a_wait_is_cancelled() {
        static QUEUE: TurnQueue = TurnQueue::new();
        let [first, second, third, fourth] = [(); 4].map(|()| QUEUE.take_ticket(2));
        assert_eq!([&first, &second, &third].map(Ticket::has_turn), [true, true, false]);
        let cancellation = CancellationToken::new();
        thread::scope(|scope| {
            let [third_wait, fourth_wait] =
                [&third, &fourth].map(|ticket| scope.spawn(|| ticket.wait_for_turn(&cancellation)));
            drop(second);
            assert!(third_wait.join().unwrap().is_ok());
            cancellation.cancel();
            assert!(fourth_wait.join().unwrap().is_err());
        });
    }
}
