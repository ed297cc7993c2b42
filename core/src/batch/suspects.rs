//! Tells a bad item from an outage, which look the same from one failed write.
//!
//! An item that fails alone is set aside. It is bad only if another write then succeeds and
//! it still fails. The breaker's state cannot decide this: an outage begins while the breaker is
//! closed, and one bad item can open it. At the end of the input no other write is left, so time
//! has to decide.

use std::collections::VecDeque;

/// With so many items set aside, a job takes on no more until one of them is settled.
const MAX_SUSPECTS: usize = 1000;

/// The items that are set aside, oldest first.
#[derive(Debug)]
pub struct Suspects<T> {
    items: VecDeque<T>,
    /// How many items at the front failed before the latest successful write.
    retestable: usize,
    scan: Scan,
    any_success: bool,
}

/// The results so far of writing the latest failed chunk item by item.
#[derive(Debug, Default)]
struct Scan {
    success: bool,
    failure: bool,
}

impl<T> Default for Suspects<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), retestable: 0, scan: Scan::default(), any_success: false }
    }
}

impl<T> Suspects<T> {
    /// A chunk failed, and its items are about to be written one by one.
    pub fn begin_scan(&mut self) {
        self.scan = Scan::default();
    }

    /// A write succeeded.
    pub fn record_success(&mut self) {
        (self.scan.success, self.any_success) = (true, true);
        self.retestable = self.items.len();
    }

    /// An item failed alone for the first time. Says whether that already proves it bad, as it does
    /// for the `last` of a chunk whose other items were all written since the chunk failed.
    pub fn record_failure(&mut self, last: bool) -> bool {
        let first = !std::mem::replace(&mut self.scan.failure, true);
        last && first && self.scan.success
    }

    /// The input has ended, and the item last taken has failed alone for a long time. Says whether
    /// it is bad, and then so is each other that fails again.
    ///
    /// It is if an outage would have had to begin at the very last item, or between the items of
    /// a chunk that had already failed.
    pub fn record_lasting_failure(&mut self) -> bool {
        let bad = self.scan.success || (self.any_success && self.items.is_empty());
        if bad {
            self.retestable = self.items.len();
        }
        bad
    }

    /// Keeps an item until a write succeeds.
    pub fn set_aside(&mut self, item: T) {
        self.items.push_back(item);
    }

    /// An item that failed before a successful write, and so is bad if it fails again.
    pub fn take_retestable(&mut self) -> Option<T> {
        self.retestable = self.retestable.checked_sub(1)?;
        self.items.pop_front()
    }

    /// The item that has waited longest, to test the dependency when no other item can.
    pub fn take_oldest(&mut self) -> Option<T> {
        self.retestable = self.retestable.saturating_sub(1);
        self.items.pop_front()
    }

    /// Whether no item is set aside.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Whether no more items may be set aside.
    pub fn is_full(&self) -> bool {
        self.items.len() >= MAX_SUSPECTS
    }
}
