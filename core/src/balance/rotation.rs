//! Which instances may get a caller's next attempt, and which its own calls have ejected.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::Instance;
use super::instance::{Tier, best};
use crate::breaker::{Change, Circuit, Observer, Outcome, Ticket};
use crate::policy::{BreakerRules, Resolved, Scope, Window};
use crate::{State, Time};

/// How long an instance stays out while its probes are under way, before it is asked again.
const PROBING: Duration = Duration::from_millis(100);

/// One caller's view of a service's instances.
#[derive(Default)]
pub struct Rotation {
    places: Vec<Place>,
}

struct Place {
    member: Member,
    tier: Tier,
    out_until: Time,
}

/// An instance that takes calls. Two are equal if they have one address.
#[derive(Clone)]
pub struct Member {
    instance: Instance,
    health: Arc<Health>,
}

struct Health {
    breaker: Circuit<Unobserved>,
    running: AtomicUsize,
}

struct Unobserved;

impl Observer for Unobserved {
    fn changed(&self, _: Change) {}
}

/// One attempt at one instance.
#[must_use = "it counts as running until it is finished"]
pub struct Turn {
    member: Member,
    /// `None` if the breaker refused, and too many were ejected already.
    ticket: Option<Ticket>,
}

impl Rotation {
    /// Takes a new list, for a caller in `zone`. An address that stays keeps its breaker.
    pub fn set<'a>(
        &mut self,
        instances: impl IntoIterator<Item = &'a Instance>,
        zone: Option<&str>,
        now: Time,
    ) {
        let before = self.places.drain(..).map(|place| place.member);
        let mut known: HashMap<_, _> =
            before.map(|member| (member.instance.authority(), member.health)).collect();
        // Ejections begin afresh, under the new cap: a breaker that is still open refuses again.
        let place = |instance: &Instance| {
            let tier = instance.tier(zone)?;
            let health = known.entry(instance.authority()).or_insert_with(|| Health::new(now));
            let member = Member { instance: instance.clone(), health: Arc::clone(health) };
            Some(Place { member, tier, out_until: Time::ZERO })
        };
        self.places = instances.into_iter().filter_map(place).collect();
    }

    /// The best tier among those that are neither ejected nor `tried`.
    pub fn choices(&self, tried: &[Member], now: Time) -> Vec<Member> {
        let open = |place: &&Place| place.out_until <= now && !tried.contains(&place.member);
        let ranked = self.places.iter().filter(open).map(|place| (place.tier, &place.member));
        best(ranked).into_iter().cloned().collect()
    }

    /// When the next ejection ends, and with it the present [`Self::choices`].
    pub fn next_return(&self, now: Time) -> Time {
        let ends = self.places.iter().map(|place| place.out_until);
        ends.filter(|&end| end > now).min().unwrap_or(Time::NEVER)
    }

    /// Starts an attempt at a member, or else ejects it, which changes the choices.
    pub fn admit(&mut self, member: &Member, now: Time) -> Option<Turn> {
        let ticket = member.health.breaker.admit(&now);
        if let Err(refused) = ticket {
            let wait = refused.retry_after().filter(|wait| !wait.is_zero()).unwrap_or(PROBING);
            if self.eject(member, now, now + wait) {
                return None;
            }
        }
        member.health.running.fetch_add(1, Relaxed);
        Some(Turn { member: member.clone(), ticket: ticket.ok() })
    }

    /// At most half are out. The doubted are counted apart, so that instances which may be dead
    /// neither use up the ejections nor let all the trusted ones be ejected.
    fn eject(&mut self, member: &Member, now: Time, until: Time) -> bool {
        let is_it = |place: &Place| place.member.instance.id() == member.instance.id();
        let Some(at) = self.places.iter().position(is_it) else { return false };
        let doubted = |place: &Place| place.tier == Tier::Doubted;
        let peers = self.places.iter().filter(|place| doubted(place) == doubted(&self.places[at]));
        let out = peers.clone().filter(|place| place.out_until > now).count();
        let room = out < peers.count() / 2;
        if room {
            self.places[at].out_until = until;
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
        let breaker = Circuit::new(Unobserved, 1, 0);
        breaker.configure(&Resolved { breaker: Some(rules), ..Resolved::default() }, now);
        Arc::new(Self { breaker, running: AtomicUsize::new(0) })
    }
}

impl Member {
    /// The instance.
    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    /// This caller's attempts at it that are under way.
    pub fn running(&self) -> usize {
        self.health.running.load(Relaxed)
    }
}

impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.health, &other.health)
    }
}

impl Turn {
    /// Where the attempt goes.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// Records how the attempt ended. True if that opened the instance's breaker.
    pub fn finish(self, outcome: Outcome<'_>, now: Time) -> bool {
        let Health { breaker, running } = &*self.member.health;
        running.fetch_sub(1, Relaxed);
        let Some(ticket) = self.ticket else { return false };
        let may_open = matches!(outcome, Outcome::Error(_)) && breaker.state(now) != State::Open;
        breaker.finish(ticket, outcome, &now);
        may_open && breaker.state(now) == State::Open
    }
}
