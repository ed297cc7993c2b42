//! Which instances may get a caller's next attempt, and which its own calls have ejected.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::Instance;
use super::instance::{Tier, best_tier};
use crate::breaker::{Change, Circuit, Observer, Outcome, Ticket};
use crate::policy::{BreakerRules, Resolved, Scope, Window};
use crate::{State, Time};

/// How long an instance stays out while its probes are under way, before it is asked again.
const PROBE_WAIT: Duration = Duration::from_millis(100);

/// One caller's view of a service's instances.
#[derive(Default)]
pub struct Balancer {
    entries: Vec<Entry>,
}

struct Entry {
    endpoint: Endpoint,
    tier: Tier,
    ejected_until: Time,
}

/// An instance that takes calls. Two are equal if they have one address.
#[derive(Clone)]
pub struct Endpoint {
    instance: Instance,
    health: Arc<Health>,
}

struct Health {
    breaker: Circuit<NoObserver>,
    in_flight: AtomicUsize,
}

struct NoObserver;

impl Observer for NoObserver {
    fn changed(&self, _: Change) {}
}

/// One attempt at one instance.
#[must_use = "it counts as in flight until it is finished"]
pub struct Pick {
    endpoint: Endpoint,
    /// `None` if the breaker refused, and too many were ejected already.
    ticket: Option<Ticket>,
}

impl Balancer {
    /// Takes a new list, for a caller in `zone`. An address that stays keeps its breaker.
    pub fn set<'a>(
        &mut self,
        instances: impl IntoIterator<Item = &'a Instance>,
        zone: Option<&str>,
        now: Time,
    ) {
        let before = self.entries.drain(..).map(|entry| entry.endpoint);
        let mut known: HashMap<_, _> =
            before.map(|endpoint| (endpoint.instance.authority(), endpoint.health)).collect();
        // Ejections begin afresh, under the new cap: a breaker that is still open refuses again.
        let entry = |instance: &Instance| {
            let tier = instance.tier(zone)?;
            let health = known.entry(instance.authority()).or_insert_with(|| Health::new(now));
            let endpoint = Endpoint { instance: instance.clone(), health: Arc::clone(health) };
            Some(Entry { endpoint, tier, ejected_until: Time::ZERO })
        };
        self.entries = instances.into_iter().filter_map(entry).collect();
    }

    /// The best tier among those that are neither ejected nor `tried`.
    pub fn candidates(&self, tried: &[Endpoint], now: Time) -> Vec<Endpoint> {
        let open = |entry: &&Entry| entry.ejected_until <= now && !tried.contains(&entry.endpoint);
        let ranked = self.entries.iter().filter(open).map(|entry| (entry.tier, &entry.endpoint));
        best_tier(ranked).into_iter().cloned().collect()
    }

    /// When the next ejection ends, and with it the present [`Self::candidates`].
    pub fn next_ejection_end(&self, now: Time) -> Time {
        let ends = self.entries.iter().map(|entry| entry.ejected_until);
        ends.filter(|&end| end > now).min().unwrap_or(Time::NEVER)
    }

    /// Starts an attempt at a member, or else ejects it, which changes the choices.
    pub fn admit(&mut self, endpoint: &Endpoint, now: Time) -> Option<Pick> {
        let ticket = endpoint.health.breaker.admit(&now);
        if let Err(refused) = ticket {
            let wait = refused.retry_after().filter(|wait| !wait.is_zero()).unwrap_or(PROBE_WAIT);
            if self.eject(endpoint, now, now + wait) {
                return None;
            }
        }
        endpoint.health.in_flight.fetch_add(1, Relaxed);
        Some(Pick { endpoint: endpoint.clone(), ticket: ticket.ok() })
    }

    /// At most half are out. The doubted are counted apart, so that instances which may be dead
    /// neither use up the ejections nor let all the trusted ones be ejected.
    fn eject(&mut self, endpoint: &Endpoint, now: Time, until: Time) -> bool {
        let is_it = |entry: &Entry| entry.endpoint.instance.id() == endpoint.instance.id();
        let Some(at) = self.entries.iter().position(is_it) else { return false };
        let untrusted = |entry: &Entry| entry.tier == Tier::Untrusted;
        let peers =
            self.entries.iter().filter(|entry| untrusted(entry) == untrusted(&self.entries[at]));
        let out = peers.clone().filter(|entry| entry.ejected_until > now).count();
        let room = out < peers.count() / 2;
        if room {
            self.entries[at].ejected_until = until;
        }
        room
    }
}

impl Health {
    fn new(now: Time) -> Arc<Self> {
        let rules = BreakerRules {
            window: Window::Calls(10),
            minimum_calls: 5,
            open_multiplier: 2.0,
            max_open_for: Duration::from_secs(60),
            scope: Scope::Agent,
            ..BreakerRules::default()
        };
        let breaker = Circuit::new(NoObserver, 1, 0);
        breaker.configure(&Resolved { breaker: Some(rules), ..Resolved::default() }, now);
        Arc::new(Self { breaker, in_flight: AtomicUsize::new(0) })
    }
}

impl Endpoint {
    /// The instance.
    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    /// This caller's attempts at it that are under way.
    pub fn in_flight(&self) -> usize {
        self.health.in_flight.load(Relaxed)
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.health, &other.health)
    }
}

impl Pick {
    /// Where the attempt goes.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Records how the attempt ended. True if that opened the instance's breaker.
    pub fn finish(self, outcome: Outcome<'_>, now: Time) -> bool {
        let Health { breaker, in_flight } = &*self.endpoint.health;
        in_flight.fetch_sub(1, Relaxed);
        let Some(ticket) = self.ticket else { return false };
        let may_open = matches!(outcome, Outcome::Error(_)) && breaker.state(now) != State::Open;
        breaker.finish(ticket, outcome, &now);
        may_open && breaker.state(now) == State::Open
    }
}
