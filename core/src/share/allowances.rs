//! One guard's rate limit and retry budget, as threads share them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::bucket::Bucket;
use super::budget::Purse;
use super::limiter::Limiter;
use crate::Time;
use crate::breaker::{Clock, Refused};
use crate::link::{Divided, Share, Usage};
use crate::policy::{Resolved, Scope};
use crate::time::nanos;

/// Flags of the gate.
const LIMITED: u8 = 1;
/// The fleet divides the limit, so demand is counted.
const DIVIDED: u8 = 2;
/// The share is a few dozen calls for each `per` at most, and they are counted under the lock.
const COUNTED: u8 = 4;
const BUDGETED: u8 = 8;

/// What one agent may send to one resource: calls under its rate limit, and repeats under its
/// retry budget.
#[derive(Debug, Default)]
pub struct Allowances {
    gate: AtomicU8,
    max_wait: AtomicU64,
    expiry: AtomicU64,
    bucket: Bucket,
    lanes: Box<[Lane; 4]>,
    locked: Box<Mutex<Locked>>,
}

/// Counters on a cache line of their own.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Lane {
    first_attempts: AtomicU64,
    taken: AtomicU64,
    refused: AtomicU64,
    returned: AtomicU64,
}

#[derive(Debug, Default)]
struct Locked {
    limiter: Limiter,
    purse: Purse,
}

/// One call's turn under the rate limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    /// [`Time::NEVER`] if there was no limit.
    at: Time,
    waits: bool,
}

impl Token {
    /// When the call may start, unless that is now.
    #[inline]
    pub fn ready_at(&self) -> Option<Time> {
        self.waits.then_some(self.at)
    }
}

impl Allowances {
    /// Allowances with no policy yet, which allow everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes a new policy, and keeps what is saved or owed.
    pub fn configure(&self, rules: &Resolved, now: Time) {
        self.step(now, |Locked { limiter, purse }| {
            limiter.rules = rules.rate_limit;
            let divided = rules.rate_limit.is_some_and(|limit| limit.scope == Scope::Fleet);
            limiter.holding.set_divided(divided);
            limiter.shape(&self.bucket, now);
            purse.rules = rules.budget();
            purse.holding.set_divided(rules.fleet_floor && purse.rules.is_some());
        });
    }

    /// Until the first share arrives, takes an even part of a fleet limit among so many agents.
    pub fn expect_holders(&self, holders: u32, now: Time) {
        self.step(now, |Locked { limiter, .. }| {
            limiter.holding.holders = holders;
            limiter.shape(&self.bucket, now);
        });
    }

    /// Asks for one call's turn, no later than the lesser of `max_wait` and the policy's.
    #[inline(always)]
    pub fn take_token(&self, clock: &impl Clock, max_wait: Duration) -> Result<Token, Refused> {
        let gate = self.gate.load(Acquire);
        if gate & LIMITED == 0 {
            return Ok(Token { at: Time::NEVER, waits: false });
        }
        let now = clock.now().as_nanos();
        let latest = now.saturating_add(nanos(max_wait).min(self.max_wait.load(Relaxed)));
        let turn = if gate & DIVIDED == 0 {
            self.bucket.take(now, latest)
        } else {
            self.take_from_share(gate, now, latest, self.lane(clock))
        };
        match turn {
            Ok(at) => Ok(Token { at: Time::from_nanos(at.max(now)), waits: at > now }),
            Err(at) => Err(Refused::until(Time::from_nanos(at), Time::from_nanos(now))),
        }
    }

    /// Fails with the time of the next turn, or with `u64::MAX` if none is in sight.
    fn take_from_share(&self, gate: u8, now: u64, latest: u64, lane: &Lane) -> Result<u64, u64> {
        let expiry = self.expiry.load(Relaxed);
        let latest = latest.min(expiry);
        let turn = if now >= expiry {
            Err(expiry)
        } else if gate & COUNTED != 0 && self.bucket.ready_at() <= latest {
            self.locked.lock().limiter.take(&self.bucket, now, latest)
        } else if gate & COUNTED != 0 {
            Err(self.bucket.ready_at())
        } else {
            self.bucket.take(now, latest)
        };
        if turn.is_ok() { &lane.taken } else { &lane.refused }.fetch_add(1, Relaxed);
        turn.map_err(|at| if now < expiry && self.bucket.is_running() { at } else { u64::MAX })
    }

    /// Takes back the turn of a call that never began. Give each token back once at most.
    pub fn return_token(&self, token: Token) {
        if token.at == Time::NEVER {
            return;
        }
        self.bucket.put(1);
        self.lanes[0].returned.fetch_add(1, Relaxed);
        if self.gate.load(Acquire) & COUNTED != 0 {
            self.locked.lock().limiter.forget(token.at.as_nanos());
        }
    }

    /// Notes a call's first attempt, which earns a part of a repeat.
    #[inline]
    pub fn first_attempt(&self, clock: &impl Clock) {
        if self.gate.load(Relaxed) & BUDGETED != 0 {
            self.lane(clock).first_attempts.fetch_add(1, Relaxed);
        }
    }

    /// Asks for one retry or hedge. Without a budget the answer is yes.
    pub fn take_repeat(&self, now: Time) -> bool {
        self.lock(now).purse.spend()
    }

    /// Takes the server's latest shares, and says whether to report without waiting for the tick.
    pub fn follow(&self, shares: Divided<Share>, now: Time) -> bool {
        self.step(now, |Locked { limiter, purse }| {
            let rate = shares.rate.filter(|_| limiter.holding.is_divided());
            let floor = shares.floor.filter(|_| purse.holding.is_divided());
            rate.is_some_and(|share| limiter.follow(share, &self.bucket, now))
                | floor.is_some_and(|share| purse.holding.follow(share, now))
        })
    }

    /// The demand since the last report, where the server needs to hear of it.
    pub fn take_usage(&self, now: Time) -> Divided<Usage> {
        let Locked { limiter, purse } = &mut *self.lock(now);
        // Others may use what a strict agent leaves over only while it is known to leave it.
        if limiter.is_strict() {
            limiter.holding.announce();
        }
        let taken = self.drain(|lane| &lane.taken).saturating_sub(self.drain(|l| &l.returned));
        let asked = taken + self.drain(|lane| &lane.refused);
        let mut rate = limiter.holding.usage(asked, taken, now);
        if let Some(usage) = rate.as_mut().filter(|_| now >= limiter.expiry()) {
            usage.held = usage.held.map(|share| Share { fraction: 0.0, ..share });
        }
        Divided { rate, floor: purse.usage(now) }
    }

    /// Starts reporting to a new stream: drops the demand counted without one, and has the next
    /// report claim the shares in hand.
    pub fn reconnect(&self, now: Time) {
        self.take_usage(now);
        let Locked { limiter, purse } = &mut *self.lock(now);
        limiter.holding.announce();
        purse.holding.announce();
    }

    /// The last report's part, which gives the shares back. A strict limit then refuses every call.
    pub fn leave(&self, now: Time) -> Divided<Usage> {
        self.step(now, |Locked { limiter, purse }| {
            limiter.heard = None;
            let leaving = Usage { leaving: true, ..Usage::default() };
            Divided {
                rate: limiter.holding.is_divided().then_some(leaving),
                floor: purse.holding.is_divided().then_some(leaving),
            }
        })
    }

    /// Whether the fleet's rate limit runs on a guess here, or has stopped for want of a share.
    pub fn is_degraded(&self, connected: bool, now: Time) -> bool {
        let limiter = &self.locked.lock().limiter;
        limiter.holding.is_divided()
            && (!connected || limiter.holding.share().is_none() || now >= limiter.expiry())
    }

    #[inline]
    fn lane(&self, clock: &impl Clock) -> &Lane {
        &self.lanes[clock.lane() % self.lanes.len()]
    }

    fn drain(&self, counter: impl Fn(&Lane) -> &AtomicU64) -> u64 {
        self.lanes.iter().map(|lane| counter(lane).swap(0, Relaxed)).sum()
    }

    /// The exact state, with the budget's earnings up to date.
    fn lock(&self, now: Time) -> parking_lot::MutexGuard<'_, Locked> {
        let mut locked = self.locked.lock();
        locked.purse.earn(self.drain(|lane| &lane.first_attempts), now);
        locked
    }

    /// Changes the exact state, and publishes what calls read of it.
    fn step<R>(&self, now: Time, step: impl FnOnce(&mut Locked) -> R) -> R {
        let mut locked = self.lock(now);
        let result = step(&mut locked);
        let Locked { limiter, purse } = &*locked;
        self.max_wait.store(limiter.rules.map_or(0, |rules| nanos(rules.max_wait)), Relaxed);
        self.expiry.store(limiter.expiry().as_nanos(), Relaxed);
        let flag = |flag: u8, set: bool| if set { flag } else { 0 };
        let gate = flag(LIMITED, limiter.rules.is_some())
            | flag(DIVIDED, limiter.holding.is_divided())
            | flag(COUNTED, limiter.counts_calls())
            | flag(BUDGETED, purse.rules.is_some());
        self.gate.store(gate, Release);
        result
    }
}
