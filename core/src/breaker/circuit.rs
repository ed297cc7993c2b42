//! The breaker as threads share it: healthy calls and refusals take no lock and allocate nothing.
//!
//! The arbiter publishes its stance in a *gate* word, which admits or refuses with one load. A
//! harmless success is one add to the thread's lane. Anything else takes the lock, seals the lanes,
//! folds them into the exact window, and decides there, so the result is that of a plain breaker.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::arbiter::Arbiter;
use super::lanes::{self, Lane, Lanes};
use super::local::Stance;
use super::ticket::{Clock, Observer, Outcome, Refused, Role, Stamp, Ticket};
use crate::link::{Divided, Force, Forced, GuardKind, Report, Usage, Verdict};
use crate::policy::{Judgement, Mode, Resolved};
use crate::sync::{AtomicU64, Mutex};
use crate::time::nanos;
use crate::{State, Time, latency};

/// Flags of the gate. The era fills the bits above them.
const ADMIT: u64 = 1;
const REFUSE: u64 = 2;
/// The stance holds only before `gate_until`.
const EXPIRES: u64 = 4;
const SHADOW: u64 = 8;
const FLAG_BITS: u32 = 8;

/// One resource's breaker in one agent, with the counts that it reports.
#[derive(Debug)]
pub struct Circuit<O> {
    gate: AtomicU64,
    gate_until: AtomicU64,
    retry_at: AtomicU64,
    /// Unless it is `u64::MAX`, every attempt is timed.
    slow_call: AtomicU64,
    harmless_until: AtomicU64,
    lanes: Lanes,
    latency: Box<[AtomicU64]>,
    locked: Box<Mutex<Locked>>,
    observer: O,
}

#[derive(Debug)]
struct Locked {
    arbiter: Arbiter,
    mode: Mode,
}

impl<O: Observer> Circuit<O> {
    /// A circuit with no policy yet, for about this many threads. `seed` feeds its jitter.
    pub fn new(observer: O, threads: usize, seed: u64) -> Self {
        Self {
            gate: AtomicU64::new(ADMIT),
            gate_until: AtomicU64::new(u64::MAX),
            retry_at: AtomicU64::new(u64::MAX),
            slow_call: AtomicU64::new(u64::MAX),
            harmless_until: AtomicU64::new(u64::MAX),
            lanes: Lanes::new(threads),
            latency: (0..latency::BUCKETS).map(|_| AtomicU64::new(0)).collect(),
            locked: Box::new(Mutex::new(Locked {
                arbiter: Arbiter::new(seed),
                mode: Mode::Enforce,
            })),
            observer,
        }
    }

    /// The observer that it was made with.
    pub fn observer(&self) -> &O {
        &self.observer
    }

    /// Asks for one attempt. In shadow mode a refusal is counted, and the attempt admitted.
    #[inline(always)]
    pub fn admit(&self, clock: &impl Clock) -> Result<Ticket, Refused> {
        let (gate, lane) = (self.gate.load(Acquire), self.lanes.get(clock.lane()));
        let stamp = match gate & (ADMIT | EXPIRES) {
            ADMIT => Stamp::new(gate >> FLAG_BITS, Role::Plain),
            _ => self.admit_by_the_clock(gate, lane, clock)?,
        };
        Ok(match lane.sample() {
            0 if self.slow_call.load(Relaxed) == u64::MAX => Ticket { stamp, started: Time::NEVER },
            0 => Ticket { stamp, started: clock.now() },
            weight => Ticket { stamp: stamp.weighing(weight), started: clock.now() },
        })
    }

    #[inline(never)]
    fn admit_by_the_clock(
        &self,
        gate: u64,
        lane: &Lane,
        clock: &impl Clock,
    ) -> Result<Stamp, Refused> {
        let now = clock.now();
        let retry_at = Time::from_nanos(self.retry_at.load(Acquire));
        // The second look at the gate shows that the times are those of the first.
        let holds =
            now.as_nanos() < self.gate_until.load(Acquire) && self.gate.load(Acquire) == gate;
        let (decision, gate) = match gate & (ADMIT | REFUSE) {
            ADMIT if holds => (Ok(Role::Plain), gate),
            REFUSE if holds => (Err(retry_at), gate),
            _ => self.step(now, |locked| locked.arbiter.admit()),
        };
        let role = decision.or_else(|retry_at| {
            let shadow = gate & SHADOW != 0;
            lane.add_refusal(GuardKind::Breaker, shadow);
            if shadow { Ok(Role::Shadowed) } else { Err(Refused::until(retry_at, now)) }
        })?;
        Ok(Stamp::new(gate >> FLAG_BITS, role))
    }

    /// Takes an attempt's end, and says what it counted as.
    #[inline(always)]
    pub fn finish(&self, ticket: Ticket, outcome: Outcome<'_>, clock: &impl Clock) -> Judgement {
        let Ticket { stamp, started } = ticket;
        let ended = if started == Time::NEVER { Time::NEVER } else { clock.now() };
        let took = ended.as_nanos().saturating_sub(started.as_nanos());
        if stamp.weight() > 0 && !matches!(outcome, Outcome::Ignored | Outcome::Abandoned) {
            self.add_sample(took, stamp);
        }
        let end = || if ended == Time::NEVER { clock.now() } else { ended };
        let harmless = || {
            let until = self.harmless_until.load(Relaxed);
            took <= self.slow_call.load(Relaxed) && (until == u64::MAX || end().as_nanos() < until)
        };
        if matches!((outcome, stamp.role()), (Outcome::Success, Role::Plain))
            && self.lanes.get(clock.lane()).add_success(stamp.era(), harmless)
        {
            return Judgement::Success;
        }
        self.finish_under_the_lock(Ticket { stamp, started }, outcome, end())
    }

    #[cold]
    fn add_sample(&self, took_nanos: u64, stamp: Stamp) {
        let bucket = latency::bucket(Duration::from_nanos(took_nanos));
        self.latency[bucket].fetch_add(stamp.weight().into(), Relaxed);
    }

    #[cold]
    fn finish_under_the_lock(
        &self,
        ticket: Ticket,
        outcome: Outcome<'_>,
        ended: Time,
    ) -> Judgement {
        self.step(ended, |locked| locked.arbiter.finish(ticket, outcome, ended)).0
    }

    /// Takes back the ticket of an attempt that never began. Nothing is recorded.
    #[inline]
    pub fn give_back(&self, Ticket { stamp, .. }: Ticket, clock: &impl Clock) {
        if matches!(stamp.role(), Role::Probe(_) | Role::Leased) {
            self.step(clock.now(), |locked| locked.arbiter.settle(stamp, None));
        }
    }

    /// Takes an attempt that shadow mode lets past another guard out of every window.
    pub fn shadow(&self, ticket: Ticket, clock: &impl Clock) -> Ticket {
        let stamp = Stamp::new(ticket.stamp.era(), Role::Shadowed).weighing(ticket.stamp.weight());
        let shadowed = Ticket { stamp, ..ticket };
        self.give_back(ticket, clock);
        shadowed
    }

    /// Asks again for an attempt that has waited in a queue, since the breaker may have opened
    /// meanwhile. Its duration starts now.
    pub fn renew(&self, ticket: Ticket, clock: &impl Clock) -> Result<Ticket, Refused> {
        if ticket.stamp.era() != self.gate.load(Acquire) >> FLAG_BITS {
            self.give_back(ticket, clock);
            return self.admit(clock);
        }
        let started = if ticket.started == Time::NEVER { Time::NEVER } else { clock.now() };
        Ok(Ticket { started, ..ticket })
    }

    /// Counts another guard's refusal, or with `shadow`, one that it would have made.
    #[inline]
    pub fn count_refusal(&self, by: GuardKind, shadow: bool, clock: &impl Clock) {
        self.lanes.get(clock.lane()).add_refusal(by, shadow);
    }

    /// Reports an error that belongs to no attempt, and that no breaker judges.
    pub fn count_error(&self, class: &str) {
        self.locked.lock().arbiter.count_error(class);
    }

    /// The state at `now`. Asking also ends hung probes, lapsed verdicts and expired forces.
    pub fn state(&self, now: Time) -> State {
        self.step(now, |locked| locked.arbiter.state()).0
    }

    /// Takes a new policy, and keeps its state.
    pub fn configure(&self, rules: &Resolved, now: Time) {
        self.step(now, |locked| {
            locked.mode = rules.mode;
            locked.arbiter.configure(rules);
        });
    }

    /// Takes the fleet's latest verdict.
    pub fn follow(&self, verdict: Verdict, now: Time) {
        self.step(now, |locked| locked.arbiter.follow(verdict));
    }

    /// Takes all the forces that cover the resource, the most specific first.
    pub fn set_forces(&self, forces: impl Iterator<Item = Force>, now: Time) {
        self.step(now, |locked| locked.arbiter.set_forces(forces));
    }

    /// Sets or clears this process's own force, which overrules all others.
    pub fn set_override(&self, state: Option<Forced>, now: Time) {
        self.step(now, |locked| locked.arbiter.set_override(state));
    }

    /// What happened since the last report, if anything did.
    pub fn take_report(&self, now: Time) -> Option<Report> {
        self.take_report_with(Divided::default(), now)
    }

    /// As [`Self::take_report`], with a demand for shares, which is worth a report by itself.
    pub fn take_report_with(&self, usage: Divided<Usage>, now: Time) -> Option<Report> {
        let ((mut report, news), _) = self.step(now, |locked| locked.arbiter.take_report());
        self.lanes.drain(&mut report.traffic);
        for (bucket, calls) in self.latency.iter().enumerate() {
            report.traffic.latency.add(bucket, lanes::take(calls));
        }
        report.usage = usage;
        (news || !usage.is_empty() || report.traffic != Default::default()).then_some(report)
    }

    /// Starts reporting to a new stream: drops the counts gathered without one, and has the next
    /// report name the resource and its state.
    pub fn reconnect(&self, now: Time) {
        self.take_report(now);
        self.step(now, |locked| locked.arbiter.reconnect());
    }

    /// Runs one step on the exact state. Returns its result, and the gate that follows it.
    #[inline(never)]
    fn step<R>(&self, now: Time, step: impl FnOnce(&mut Locked) -> R) -> (R, u64) {
        let mut locked = self.locked.lock();
        locked.arbiter.add_successes(self.lanes.seal());
        locked.arbiter.advance(now, &self.observer);
        let result = step(&mut locked);
        locked.arbiter.conclude(&self.observer);
        (result, self.publish(&locked))
    }

    fn publish(&self, Locked { arbiter, mode }: &Locked) -> u64 {
        let (stance, until) = arbiter.stance();
        let (decision, retry_at) = match stance {
            Stance::Admit => (ADMIT, Time::NEVER),
            Stance::Refuse { retry_at } => (REFUSE, retry_at),
            Stance::Decide => (0, Time::NEVER),
        };
        let flag = |flag: u64, set: bool| if set { flag } else { 0 };
        let gate = arbiter.era() << FLAG_BITS
            | decision
            | flag(EXPIRES, until != Time::NEVER)
            | flag(SHADOW, *mode == Mode::Shadow);
        let harmless_until = arbiter.successes_are_harmless_until();
        let times = [
            (&self.gate_until, until.as_nanos()),
            (&self.retry_at, retry_at.as_nanos()),
            (&self.slow_call, arbiter.slow_call().map_or(u64::MAX, nanos)),
            (&self.harmless_until, harmless_until.as_nanos()),
        ];
        // Every thread reads these words on every call, so write them only when they change.
        if self.gate.load(Relaxed) != gate
            || times.iter().any(|(word, new)| word.load(Relaxed) != *new)
        {
            self.gate.store(0, Release);
            times.iter().for_each(|(word, new)| word.store(*new, Release));
            self.gate.store(gate, Release);
        }
        if harmless_until != Time::ZERO {
            self.lanes.open(arbiter.era());
        }
        gate
    }
}
