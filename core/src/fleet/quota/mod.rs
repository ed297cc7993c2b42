//! The server's side of fleet limits: a divider for each rate limit and each retry floor in use.

mod allocator;
mod demand;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::AgentId;
use super::resource::Outbox;
use crate::Time;
use crate::link::{Divided, Share, Usage};
use crate::policy::{PolicySet, Resolved, Scope};
use crate::share::{RESERVED_FOR, Relief};
use allocator::Divider;

/// How often shares are worked out again.
const ROUND: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Rate,
    Floor,
}

/// What is divided, and how carefully.
#[derive(Clone, Copy, Debug)]
struct Terms {
    calls: f64,
    per: Duration,
    strict: bool,
    /// How long a share that is given up goes to nobody else.
    hold: Duration,
    refunds: bool,
}

impl Terms {
    fn of(kind: Kind, policy: &Resolved) -> Option<Self> {
        let (per, hold) = (Duration::from_secs(1), Duration::ZERO);
        match kind {
            Kind::Floor => {
                let calls = policy.budget()?.min_per_second;
                Some(Self { calls, per, strict: false, hold, refunds: false })
            }
            Kind::Rate => {
                let rules = policy.rate_limit.filter(|rules| rules.scope == Scope::Fleet)?;
                let relief = Relief::of(rules.per);
                Some(Self {
                    calls: rules.limit.into(),
                    per: rules.per,
                    strict: rules.strict,
                    hold: if relief == Relief::Window { rules.per } else { hold },
                    refunds: relief == Relief::Refund,
                })
            }
        }
    }

    fn per_second(&self) -> f64 {
        self.calls / self.per.as_secs_f64()
    }
}

type Key = (Arc<str>, Kind);

#[derive(Debug)]
pub(super) struct Shares {
    epoch: u64,
    started: Time,
    dividers: HashMap<Key, Divider>,
    /// The next round of each divider.
    rounds: BTreeSet<(Time, Key)>,
}

impl Shares {
    pub(super) fn new(epoch: u64, started: Time) -> Self {
        Self { epoch, started, dividers: HashMap::new(), rounds: BTreeSet::new() }
    }

    /// Shares are fractions, so they outlive a change of what they divide. They outlive its removal
    /// too, until their agents have heard of that: it may be rolled back before they do.
    pub(super) fn configure(&mut self, policies: &PolicySet) {
        for ((name, kind), divider) in &mut self.dividers {
            divider.terms = Terms::of(*kind, &policies.resolve(name)).unwrap_or(divider.terms);
        }
    }

    pub(super) fn report(
        &mut self,
        (agent, name): (AgentId, &Arc<str>),
        usage: &Divided<Usage>,
        policies: &PolicySet,
        out: &mut Outbox,
        now: Time,
    ) {
        for (kind, usage) in [(Kind::Rate, &usage.rate), (Kind::Floor, &usage.floor)] {
            let Some(usage) = usage else { continue };
            let key = (Arc::clone(name), kind);
            if !self.dividers.contains_key(&key)
                && let Some(terms) = Terms::of(kind, &policies.resolve(name))
            {
                let restarted = (self.epoch > 1).then_some(self.started);
                self.dividers.insert(key.clone(), Divider::new(terms, restarted, now));
                self.rounds.insert((now, key.clone()));
            }
            if let Some(divider) = self.dividers.get_mut(&key) {
                // Streams are numbered afresh in each epoch.
                divider.report(agent, self.epoch.rotate_right(24) ^ agent.0, usage, now);
                pass_on(divider, name, out);
            }
        }
    }

    pub(super) fn disconnect(&mut self, agent: AgentId, name: &Arc<str>, now: Time) {
        for kind in [Kind::Rate, Kind::Floor] {
            if let Some(divider) = self.dividers.get_mut(&(Arc::clone(name), kind)) {
                divider.leave(agent, RESERVED_FOR, now);
            }
        }
    }

    pub(super) fn of(&self, agent: AgentId, name: &Arc<str>) -> Divided<Share> {
        let share = |kind| self.dividers.get(&(Arc::clone(name), kind))?.share(agent);
        Divided { rate: share(Kind::Rate), floor: share(Kind::Floor) }
    }

    pub(super) fn next_tick(&self) -> Time {
        self.rounds.first().map_or(Time::NEVER, |&(at, _)| at)
    }

    pub(super) fn tick(&mut self, out: &mut Outbox, now: Time) {
        while self.next_tick() <= now
            && let Some((_, key)) = self.rounds.pop_first()
        {
            let Some(divider) = self.dividers.get_mut(&key) else { continue };
            divider.round(now);
            pass_on(divider, &key.0, out);
            if divider.is_spent() {
                self.dividers.remove(&key);
            } else {
                self.rounds.insert((divider.next_round(now), key));
            }
        }
    }
}

fn pass_on(divider: &mut Divider, name: &Arc<str>, out: &mut Outbox) {
    let stale = std::mem::take(&mut divider.stale);
    out.for_one.extend(stale.into_iter().map(|agent| (agent, Arc::clone(name))));
}
