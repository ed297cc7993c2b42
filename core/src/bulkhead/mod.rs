//! A limit on calls at once, with a bounded queue that is served in order.
//!
//! A freed slot goes straight to the longest waiter, so a newcomer cannot slip in between. The
//! count of taken slots outlives every change of policy.
//!
//! While the limit is fixed and nobody waits, it and the count live in one word, and calls come and
//! go without the lock. Whoever takes the lock first moves the count out of that word.

mod gradient;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::task::Waker;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use gradient::{Gradient, Sample};

use crate::breaker::Clock;
use crate::policy::BulkheadRules;
use crate::sync::{AtomicU64, Mutex};

/// Threads that one resource's blocking work may hold when its policy has no bulkhead.
pub const MAX_THREADS: u32 = 512;
/// A word with no room and no slot taken, which sends every call to the lock.
const LOCKED: u64 = 0;

/// One resource's bulkhead in one agent.
#[derive(Debug, Default)]
pub struct Bulkhead {
    on: AtomicBool,
    /// The limit in the high half and the taken slots in the low, or [`LOCKED`].
    word: CachePadded<AtomicU64>,
    slots: Box<Mutex<Slots>>,
}

#[derive(Debug, Default)]
struct Slots {
    rules: Option<BulkheadRules>,
    gradient: Option<Box<Gradient>>,
    taken: u32,
    /// A place that is no longer here has been given a slot.
    queue: BTreeMap<u64, Option<Waker>>,
    places: u64,
}

/// Leave to run. Not `Clone`: it is released once.
#[derive(Debug)]
#[must_use = "a slot stays taken until it is released"]
pub struct Slot(Sample);

/// A place in the queue.
#[derive(Debug)]
#[must_use = "a place is kept until it is left"]
pub struct Place(u64);

/// The bulkhead's answer to a call.
#[derive(Debug)]
pub enum Entry {
    /// There is no bulkhead.
    Unlimited,
    /// It may run.
    Admitted(Slot),
    /// It may wait, for at most this long.
    Queued(Place, Duration),
    /// It may do neither.
    Full,
}

impl Bulkhead {
    /// Takes new rules. Calls that run or wait keep their slots and places.
    pub fn configure(&self, rules: Option<BulkheadRules>) {
        self.step(|slots| {
            slots.rules = rules;
            slots.gradient = rules.filter(|rules| rules.adaptive).map(|rules| {
                let new = || Box::new(Gradient::new(rules.max_concurrent));
                let mut gradient = slots.gradient.take().unwrap_or_else(new);
                gradient.set_max(rules.max_concurrent);
                gradient
            });
            self.on.store(rules.is_some(), Relaxed);
        });
    }

    /// Asks for a slot. A call that `needs_thread` is limited even without rules.
    #[inline(always)]
    pub fn enter(&self, may_wait: bool, needs_thread: bool, clock: &impl Clock) -> Entry {
        if !self.on.load(Relaxed) && !needs_thread {
            return Entry::Unlimited;
        }
        let take = |word: u64| (u64::from(word as u32) < word >> 32).then(|| word + 1);
        if self.word.fetch_update(AcqRel, Relaxed, take).is_ok() {
            return Entry::Admitted(Slot(Sample::NONE));
        }
        self.step(|slots| slots.enter(may_wait, clock))
    }

    /// The place's slot if its turn has come. If not, `waker` is woken when it does.
    pub fn claim(&self, place: Place, waker: &Waker, clock: &impl Clock) -> Result<Slot, Place> {
        // Dropping a waker can drop a task, and with it another place in this queue. So this and
        // `leave` do that after the step.
        let claimed = self.step(|slots| match slots.queue.get_mut(&place.0) {
            Some(waiting) => Err(waiting.replace(waker.clone())),
            None => Ok(slots.slot(clock)),
        });
        claimed.map_err(|_old| place)
    }

    /// Gives up a place, and the slot that it may just have been given.
    pub fn leave(&self, place: Place) {
        self.step(|slots| {
            let waiting = slots.queue.remove(&place.0);
            slots.taken -= u32::from(waiting.is_none());
            waiting
        });
    }

    /// Frees a slot. `telling` says whether the call's duration shows how loaded the resource is:
    /// a quick error or a dropped call does not.
    #[inline]
    pub fn release(&self, Slot(sample): Slot, telling: bool, clock: &impl Clock) {
        let free = |word: u64| (word != LOCKED).then(|| word - 1);
        if self.word.fetch_update(AcqRel, Relaxed, free).is_err() {
            self.step(move |slots| {
                slots.taken -= 1;
                if let Some(gradient) = &mut slots.gradient {
                    gradient.end(sample, telling, clock);
                }
            });
        }
    }

    /// Changes the exact state, then gives the free slots to those that wait.
    #[inline(never)]
    fn step<R>(&self, step: impl FnOnce(&mut Slots) -> R) -> R {
        let mut slots = self.slots.lock();
        match self.word.swap(LOCKED, AcqRel) {
            LOCKED => {}
            word => slots.taken = word as u32,
        }
        let result = step(&mut slots);
        let served = slots.serve_queue();
        if let Some(limit @ 1..) = slots.limit()
            && slots.gradient.is_none()
            && slots.queue.is_empty()
        {
            self.word.store(u64::from(limit) << 32 | u64::from(slots.taken), Release);
        }
        drop(slots);
        served.into_iter().for_each(Waker::wake);
        result
    }
}

impl Slots {
    fn limit(&self) -> Option<u32> {
        self.gradient
            .as_ref()
            .map(|gradient| gradient.limit())
            .or(self.rules.map(|rules| rules.max_concurrent))
    }

    fn enter(&mut self, may_wait: bool, clock: &impl Clock) -> Entry {
        if self.taken < self.limit().unwrap_or(MAX_THREADS) {
            self.taken += 1;
            return Entry::Admitted(self.slot(clock));
        }
        match self.rules {
            Some(rules)
                if may_wait
                    && !rules.max_wait.is_zero()
                    && self.queue.len() < rules.max_queue as usize =>
            {
                self.places += 1;
                self.queue.insert(self.places, None);
                Entry::Queued(Place(self.places), rules.max_wait)
            }
            _ => Entry::Full,
        }
    }

    fn slot(&mut self, clock: &impl Clock) -> Slot {
        let sample = self.gradient.as_mut().and_then(|gradient| gradient.start(self.taken, clock));
        Slot(sample.unwrap_or(Sample::NONE))
    }

    /// Returns the wakers of those that got a slot.
    fn serve_queue(&mut self) -> Vec<Waker> {
        let mut served = Vec::new();
        while self.taken < self.limit().unwrap_or(u32::MAX)
            && let Some((_, waker)) = self.queue.pop_first()
        {
            self.taken += 1;
            served.extend(waker);
        }
        served
    }
}
