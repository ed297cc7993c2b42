//! A limit on calls at once, with a bounded queue that is served by priority.
//!
//! A freed slot goes straight to the first waiter, so a newcomer cannot slip in between. In a full
//! queue, an attempt displaces the last waiter if it would stand before that one. The count of taken
//! slots outlives every change of policy.
//!
//! While the limit is fixed and nobody waits, it and the count live in one word, and calls come and
//! go without the lock. Whoever takes the lock first moves the count out of that word.

mod gradient;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use gradient::{Gradient, Sample, Signal};

use crate::link::GuardKind;
use crate::mechanism::{Completion, Grant, Mechanism, Refused, Request};
use crate::policy::{BulkheadRules, Classification, Resolved};
use crate::sync::{AtomicU64, Mutex};
use crate::{Clock, Priority, Time};

/// Threads that one resource's blocking work may hold when its policy has no bulkhead.
const MAX_THREADS: u32 = 512;
/// A word with no room and no slot taken, which sends every call to the lock.
const LOCKED: u64 = 0;

/// One resource's bulkhead in one agent.
#[derive(Debug, Default)]
pub(crate) struct Bulkhead {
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
    /// A place that is neither here nor in `displaced` has been given a slot.
    queue: BTreeMap<Place, Option<Waker>>,
    /// Places that were lost to a more important attempt, each until its call gives it back.
    displaced: BTreeSet<Place>,
    /// Those to wake once the lock is released.
    to_wake: Vec<Waker>,
    arrivals: u64,
}

/// A place in the queue, in one word so that a [`Slot`] stays small. The lowest is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place(u64);

impl Place {
    /// Orders by priority, then first attempts before retries, then by arrival.
    fn new(request: Request<'_>, arrival: u64) -> Self {
        let priority = Priority::Critical as u64 - request.priority as u64;
        Self(priority << 62 | u64::from(request.is_retry) << 61 | arrival)
    }
}

/// An attempt's part of the bulkhead. It is freed once.
#[derive(Debug, Default)]
#[must_use = "a slot stays taken until it is freed"]
pub struct Slot(SlotState);

#[derive(Debug, Default)]
enum SlotState {
    #[default]
    Nothing,
    Slot(Sample),
    /// A place in the queue, and the time from which a slot is of no use.
    Place(Place, Time),
}

impl Mechanism for Bulkhead {
    const KIND: GuardKind = GuardKind::Bulkhead;
    type Permit = Slot;

    fn new(_: usize, _: u64) -> Self {
        Self::default()
    }

    /// Calls that run or wait keep their slots and places.
    fn configure(&self, rules: &Resolved, _: Time) {
        let rules = rules.bulkhead;
        self.step(|slots| {
            // A limit that shadow mode arrived at must not refuse calls.
            if slots.rules.map(|old| old.mode) != rules.map(|new| new.mode) {
                slots.gradient = None;
            }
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

    /// An attempt that needs a thread is limited even without rules.
    #[inline(always)]
    fn acquire(&self, request: Request<'_>, clock: &impl Clock) -> Result<Grant<Slot>, Refused> {
        if !self.on.load(Relaxed) && !request.needs_thread {
            return Ok(Grant::now(Slot::default()));
        }
        let take = |word: u64| (u64::from(word as u32) < word >> 32).then(|| word + 1);
        if self.word.fetch_update(AcqRel, Relaxed, take).is_ok() {
            return Ok(Grant::now(Slot(SlotState::Slot(Sample::NONE))));
        }
        self.step(move |slots| slots.acquire(request, clock)).ok_or(Refused::FOR_NOW)
    }

    fn poll_ready(
        &self,
        slot: &mut Slot,
        due: bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Result<bool, Refused> {
        let SlotState::Place(place, start_by) = slot.0 else { return Ok(true) };
        // A slot that comes with no time left would load the resource, and blame it for a timeout.
        if clock.now() >= start_by {
            return Err(Refused::FOR_NOW);
        }
        // Dropping a waker can drop a task, and with it another place in this queue. So that is
        // done after the step, here and in `end`.
        let claimed = self.step(|slots| match slots.queue.get_mut(&place) {
            Some(waiting) => Err(waiting.replace(waker.clone())),
            None => Ok((!slots.displaced.contains(&place)).then(|| slots.slot(clock))),
        });
        match claimed {
            Ok(claimed) => *slot = claimed.ok_or(Refused::FOR_NOW)?,
            Err(_) if due => return Err(Refused::FOR_NOW),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    #[inline(always)]
    fn give_back(&self, slot: Slot, clock: &impl Clock) {
        self.free(slot, false, clock);
    }

    #[inline(always)]
    fn release(&self, slot: Slot, end: Completion, clock: &impl Clock) {
        let signal = match end.counts_as {
            _ if end.timed_out => Signal::TimedOut,
            Classification::Success => Signal::Answered,
            // A quick error says nothing about load.
            _ => Signal::None,
        };
        self.end(slot, signal, clock);
    }
}

impl Bulkhead {
    /// Frees every slot and place. If an attempt ends all the same, the count is one too low until
    /// it next reaches zero.
    pub(crate) fn forget_attempts(&self) {
        let queue = self.step(|slots| {
            slots.taken = 0;
            std::mem::take(&mut slots.queue)
        });
        // Dropping a waker could drop a task of a runtime whose threads are gone.
        std::mem::forget(queue);
    }

    /// Frees a slot, or gives up a place and the slot that it may just have been given.
    #[inline(always)]
    pub(crate) fn free(&self, slot: Slot, succeeded: bool, clock: &impl Clock) {
        self.end(slot, if succeeded { Signal::Answered } else { Signal::None }, clock);
    }

    #[inline(always)]
    fn end(&self, Slot(held): Slot, signal: Signal, clock: &impl Clock) {
        let free = |word: u64| (word as u32 > 0).then(|| word - 1);
        match held {
            SlotState::Nothing => {}
            SlotState::Slot(_) if self.word.fetch_update(AcqRel, Relaxed, free).is_ok() => {}
            SlotState::Slot(sample) => self.step(move |slots| {
                slots.taken = slots.taken.saturating_sub(1);
                if let Some(gradient) = &mut slots.gradient {
                    gradient.end(sample, signal, clock);
                }
            }),
            SlotState::Place(place, _) => drop(self.step(move |slots| {
                let waiting = slots.queue.remove(&place);
                let has_slot = waiting.is_none() && !slots.displaced.remove(&place);
                slots.taken = slots.taken.saturating_sub(has_slot.into());
                waiting
            })),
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
        slots.serve_queue();
        let to_wake = std::mem::take(&mut slots.to_wake);
        if let Some(limit @ 1..) = slots.limit()
            && slots.gradient.is_none()
            && slots.queue.is_empty()
        {
            self.word.store(u64::from(limit) << 32 | u64::from(slots.taken), Release);
        }
        drop(slots);
        to_wake.into_iter().for_each(Waker::wake);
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

    fn acquire(&mut self, request: Request<'_>, clock: &impl Clock) -> Option<Grant<Slot>> {
        if self.taken < self.limit().unwrap_or(MAX_THREADS) {
            self.taken += 1;
            return Some(Grant::now(self.slot(clock)));
        }
        let (rules, Request { start_by, shadow, .. }) = (self.rules?, request);
        if shadow || rules.max_wait.is_zero() || start_by <= clock.now() {
            return None;
        }
        let place = Place::new(request, self.arrivals);
        if self.queue.len() >= rules.max_queue as usize {
            let last = self.queue.last_entry().filter(|last| place < *last.key())?;
            let (lost, waker) = last.remove_entry();
            self.displaced.insert(lost);
            self.to_wake.extend(waker);
        }
        self.arrivals += 1;
        self.queue.insert(place, None);
        let wait_until = Some(start_by.min(clock.now() + rules.max_wait));
        Some(Grant { permit: Slot(SlotState::Place(place, start_by)), wait_until })
    }

    fn slot(&mut self, clock: &impl Clock) -> Slot {
        let sample = self.gradient.as_mut().and_then(|gradient| gradient.start(self.taken, clock));
        Slot(SlotState::Slot(sample.unwrap_or(Sample::NONE)))
    }

    fn serve_queue(&mut self) {
        while self.taken < self.limit().unwrap_or(u32::MAX)
            && let Some((_, waker)) = self.queue.pop_first()
        {
            self.taken += 1;
            self.to_wake.extend(waker);
        }
    }
}
