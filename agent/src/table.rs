//! An agent's guards by name, and the policies, forces and verdicts that configure them.
//!
//! No call takes this lock: a guard holds all that it needs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use fuseboard_core::Time;
use fuseboard_core::link::{
    Divided, Force, Forces, Generation, MAX_RESOURCES_PER_AGENT, OVERFLOW_RESOURCE, Phase, Share,
    Verdict,
};
use fuseboard_core::policy::{MAX_POLICIES, PolicyError, PolicySet, Scope};
use parking_lot::RwLock;

use crate::Guard;
use crate::clock::Clock;
use crate::error::{Name, SetupError, check_name};
use crate::guard::Signals;

/// Names with policies of their own come and go, and a guard outlives its policy.
const MAX_GUARDS: usize = MAX_RESOURCES_PER_AGENT + 2 * MAX_POLICIES;

pub(crate) struct Table {
    service: String,
    clock: Clock,
    signals: Arc<Signals>,
    inner: RwLock<Inner>,
}

#[derive(Default)]
struct Inner {
    guards: HashMap<Name, Guard>,
    /// Guards that had no policy of their own when they were taken.
    plain: usize,
    defaults: PolicySet,
    policies: PolicySet,
    revision: Option<u64>,
    /// The server's policies are known, or never will be.
    settled: bool,
    /// The stronger first.
    forces: [Forces; 2],
    epoch: u64,
    /// By resource, how many agents divided its fleet limit when last heard.
    share_holders: BTreeMap<String, u32>,
    /// The snapshot's verdicts for names not taken yet, each with when it was heard.
    spare: HashMap<String, (Verdict, Time)>,
}

impl Table {
    pub(crate) fn new(service: String, defaults: PolicySet, clock: Clock) -> Self {
        let inner = RwLock::new(Inner { defaults, ..Inner::default() });
        Self { service, clock, signals: Arc::default(), inner }
    }

    pub(crate) fn service(&self) -> &str {
        &self.service
    }

    pub(crate) fn signals(&self) -> &Signals {
        &self.signals
    }

    pub(crate) fn now(&self) -> Time {
        self.clock.now()
    }

    pub(crate) fn revision(&self) -> Option<u64> {
        self.inner.read().revision
    }

    pub(crate) fn guard(&self, name: &str) -> Result<Guard, SetupError> {
        check_name("resource", name).map(|()| self.take(name))
    }

    /// The guard of a valid name.
    pub(crate) fn take(&self, name: &str) -> Guard {
        let find = |inner: &Inner| inner.guards.get(inner.place_of(name)).cloned();
        if let Some(guard) = find(&self.inner.read()) {
            return guard;
        }
        let mut inner = self.inner.write();
        find(&inner).unwrap_or_else(|| self.add(&mut inner, name))
    }

    fn add(&self, inner: &mut Inner, wanted: &str) -> Guard {
        let name = Name::from(inner.place_of(wanted));
        if *name != *wanted {
            tracing::warn!(
                resource = wanted,
                "more than {MAX_RESOURCES_PER_AGENT} resources: further names share one guard without a breaker"
            );
        }
        let closed = Verdict {
            generation: Generation { epoch: inner.epoch, counter: 0 },
            ..Verdict::default()
        };
        let now = self.now();
        let spare = inner.spare.remove(&*name).filter(|spare| is_live(spare, now));
        let (verdict, heard) = spare.unwrap_or((closed, now));

        let guard = Guard::new(Arc::clone(&name), self.clock.clone(), Arc::clone(&self.signals));
        guard
            .allowances()
            .expect_holders(inner.share_holders.get(&*name).copied().unwrap_or(0), heard);
        self.configure(inner, &guard, heard);
        guard.circuit().follow(verdict, heard);
        guard.circuit().set_forces(inner.forces_on(&name), now);
        inner.plain += usize::from(!inner.has_own_policy(&name));
        inner.guards.insert(Arc::clone(&name), guard.clone());
        self.signals.report_soon(&name);
        guard
    }

    fn configure(&self, inner: &Inner, guard: &Guard, now: Time) {
        let mut rules = inner.policies.resolve_for(guard.name(), &self.service, &inner.defaults);
        if guard.name() == OVERFLOW_RESOURCE {
            rules.breaker = None;
            // The server divides nothing for it.
            rules.fleet_floor = false;
            rules.rate_limit.iter_mut().for_each(|limit| limit.scope = Scope::Agent);
        } else if inner.settled && !rules.covered {
            guard.warn_uncovered();
        }
        guard.configure(rules, now);
        self.ask_for_share(guard);
    }

    fn ask_for_share(&self, guard: &Guard) {
        if guard.is_degraded() {
            self.signals.report_soon(guard.shared_name());
        }
    }

    fn change(
        &self,
        change: impl FnOnce(&mut Inner) -> Result<(), PolicyError>,
    ) -> Result<(), PolicyError> {
        let mut inner = self.inner.write();
        change(&mut inner)?;
        // Lookups go on while thousands of guards take their rules.
        let inner = parking_lot::RwLockWriteGuard::downgrade(inner);
        inner.guards.values().for_each(|guard| self.configure(&inner, guard, self.now()));
        Ok(())
    }

    /// Notes that no further policies are expected soon, so a guard without one is worth a warning.
    pub(crate) fn settle(&self) {
        if !self.inner.read().settled {
            let _ = self.change(|inner| {
                inner.settled = true;
                Ok(())
            });
        }
    }

    pub(crate) fn set_defaults(&self, defaults: PolicySet) -> Result<(), PolicyError> {
        self.change(|inner| {
            inner.policies.check_with(&defaults, &self.service)?;
            inner.defaults = defaults;
            Ok(())
        })
    }

    /// Obeys a revision, unless it does not merge with the defaults.
    pub(crate) fn set_policies(
        &self,
        revision: u64,
        policies: PolicySet,
    ) -> Result<(), PolicyError> {
        self.change(|inner| {
            policies.check_with(&inner.defaults, &self.service)?;
            (inner.policies, inner.revision, inner.settled) = (policies, Some(revision), true);
            Ok(())
        })
    }

    pub(crate) fn set_forces(&self, forces: [Forces; 2]) {
        let mut inner = self.inner.write();
        if inner.forces != forces {
            inner.forces = forces;
            for (name, guard) in &inner.guards {
                guard.circuit().set_forces(inner.forces_on(name), self.now());
            }
        }
    }

    /// For guards that are taken from now on.
    pub(crate) fn set_share_holders(&self, holders: BTreeMap<String, u32>) {
        self.inner.write().share_holders = holders;
    }

    /// For the cache: the revision in force, its policies, and the holders of each fleet limit.
    pub(crate) fn remembered(&self) -> Option<(u64, PolicySet, BTreeMap<String, u32>)> {
        let inner = self.inner.read();
        Some((inner.revision?, inner.policies.clone(), inner.share_holders.clone()))
    }

    /// Starts over with a new stream. A resource without a verdict is closed.
    pub(crate) fn reconnect(&self, epoch: u64, verdicts: impl Iterator<Item = (String, Verdict)>) {
        let now = self.now();
        let inner = &mut *self.inner.write();
        inner.epoch = epoch;
        inner.spare = verdicts.map(|(name, verdict)| (name, (verdict, now))).collect();
        let closed = Verdict { generation: Generation { epoch, counter: 0 }, ..Verdict::default() };
        for (name, guard) in &inner.guards {
            // The server must not hear these counts, but the agent's own figures keep them.
            guard.take_report();
            guard.circuit().reconnect(now);
            guard.allowances().reconnect(now);
            self.ask_for_share(guard);
            guard
                .circuit()
                .follow(inner.spare.remove(&**name).map_or(closed, |(verdict, _)| verdict), now);
        }
    }

    /// True if the number of agents that divide the resource's fleet limit has changed.
    pub(crate) fn follow(&self, name: &str, verdict: Verdict, shares: Divided<Share>) -> bool {
        let Some(guard) = self.find(name) else { return false };
        guard.circuit().follow(verdict, self.now());
        if guard.allowances().follow(shares, self.now()) {
            self.signals.report_soon(guard.shared_name());
        }
        let Some(Share { holders, .. }) = shares.rate else { return false };
        let changed = self.inner.read().share_holders.get(name) != Some(&holders);
        if changed {
            self.inner.write().share_holders.insert(name.to_owned(), holders);
        }
        changed
    }

    /// Frees the spare verdicts once none of them holds any more.
    pub(crate) fn sweep(&self) {
        let now = self.now();
        let spent = |spare: &HashMap<_, _>| {
            !spare.is_empty() && !spare.values().any(|spare| is_live(spare, now))
        };
        if spent(&self.inner.read().spare) {
            self.inner.write().spare = HashMap::new();
        }
    }

    pub(crate) fn find(&self, name: &str) -> Option<Guard> {
        self.inner.read().guards.get(name).cloned()
    }

    pub(crate) fn guards(&self) -> Vec<Guard> {
        self.inner.read().guards.values().cloned().collect()
    }

    /// Whether the service still holds any guard.
    pub(crate) fn is_in_use(&self) -> bool {
        self.inner.read().guards.values().any(Guard::is_shared)
    }
}

impl Inner {
    fn forces_on<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Force> + 'a {
        self.forces.iter().flat_map(move |forces| forces.covering(name)).map(|(_, force)| force)
    }

    fn has_own_policy(&self, name: &str) -> bool {
        self.policies.get(name).is_some() || self.defaults.get(name).is_some()
    }

    /// The name itself, or the overflow's if there is no room for it.
    fn place_of<'a>(&self, name: &'a str) -> &'a str {
        let room = || {
            self.guards.len() < MAX_GUARDS
                && (self.plain < MAX_RESOURCES_PER_AGENT || self.has_own_policy(name))
        };
        if self.guards.contains_key(name) || room() { name } else { OVERFLOW_RESOURCE }
    }
}

/// The server renews only the verdicts of guards that it knows of, so a spare one runs out.
fn is_live(&(verdict, heard): &(Verdict, Time), now: Time) -> bool {
    match verdict.phase {
        Phase::Open { lifetime, .. } | Phase::HalfOpen { lifetime, .. } => now < heard + lifetime,
        Phase::Ramping { remaining, .. } => now < heard + remaining,
        Phase::Closed => false,
    }
}
