//! An agent's guards by name, and the policies, forces and verdicts that configure them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Guard;
use crate::Time;
use crate::link::{
    Force, Forces, Generation, MAX_RESOURCES_PER_AGENT, OVERFLOW_RESOURCE, PerQuota, Phase, Report,
    Share, Verdict,
};
use crate::policy::{MAX_POLICIES, PolicyError, PolicySet, Scope};

/// Names with policies of their own come and go, and a guard outlives its policy.
const MAX_GUARDS: usize = MAX_RESOURCES_PER_AGENT + 2 * MAX_POLICIES;

/// One agent's guards. `G` is a [`Guard`] with whatever its driver keeps beside it. Calls hold their
/// guard and never use the set, so a driver may put it behind a lock.
#[derive(Debug)]
pub struct GuardSet<G> {
    service: String,
    guards: HashMap<Arc<str>, Arc<G>>,
    /// How many guards had no policy of their own when they were made.
    unlisted: usize,
    defaults: PolicySet,
    policies: PolicySet,
    revision: Option<u64>,
    /// The stronger first.
    forces: [Forces; 2],
    epoch: u64,
    /// By resource, how many agents divided its fleet limit when last heard.
    pub share_holders: BTreeMap<String, u32>,
    /// True if no server will ever divide a limit, because this agent is its whole fleet.
    pub standalone: bool,
    /// The snapshot's verdicts for names that have no guard yet, each with when it was heard.
    unclaimed: HashMap<String, (Verdict, Time)>,
}

impl<G: AsRef<Guard>> GuardSet<G> {
    /// An empty set, for an agent of `service` with these policies in its code.
    pub fn new(service: String, defaults: PolicySet) -> Self {
        let (guards, policies, forces, share_holders, unclaimed) = Default::default();
        let (unlisted, revision, epoch) = (0, None, 0);
        Self {
            service,
            guards,
            unlisted,
            defaults,
            policies,
            revision,
            forces,
            epoch,
            share_holders,
            standalone: false,
            unclaimed,
        }
    }

    /// The revision in force, with its policies.
    pub fn revision(&self) -> Option<(u64, &PolicySet)> {
        Some((self.revision?, &self.policies))
    }

    /// Every guard.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<G>> {
        self.guards.values()
    }

    /// The guard that serves a name: its own, or the overflow's if there is no room for it.
    pub fn get(&self, name: &str) -> Option<&Arc<G>> {
        self.guards.get(self.place_of(name))
    }

    /// Adds the guard for a valid name that [`Self::get`] does not find.
    pub fn insert(&mut self, name: &str, make: impl FnOnce(Arc<str>) -> G, now: Time) -> Arc<G> {
        let name = Arc::<str>::from(self.place_of(name));
        let made = Arc::new(make(Arc::clone(&name)));
        let guard = (*made).as_ref();
        let unclaimed = self.unclaimed.remove(&*name).filter(|verdict| still_holds(verdict, now));
        // A verdict's times count from when it was heard, so the guard's life starts there.
        let (verdict, heard_at) = unclaimed.unwrap_or((self.closed(), now));
        guard.reset_shares(self.holders_of(&name), heard_at);
        self.configure(&name, guard, heard_at);
        guard.follow(verdict, PerQuota::default(), heard_at);
        guard.set_forces(self.forces_on(&name), now);
        guard.report_soon(now);
        self.unlisted += usize::from(!self.has_own_policy(&name));
        self.guards.insert(name, Arc::clone(&made));
        made
    }

    /// Takes new defaults, unless the policies do not merge with them. [`Self::configure_all`] follows.
    pub fn set_defaults(&mut self, defaults: PolicySet) -> Result<(), PolicyError> {
        self.policies.check_with(&defaults, &self.service)?;
        self.defaults = defaults;
        Ok(())
    }

    /// Takes a revision, unless it does not merge with the defaults. [`Self::configure_all`] follows.
    pub fn set_policies(&mut self, revision: u64, policies: PolicySet) -> Result<(), PolicyError> {
        policies.check_with(&self.defaults, &self.service)?;
        (self.policies, self.revision) = (policies, Some(revision));
        Ok(())
    }

    /// Gives every guard its rules. It is a step of its own, so that lookups can go on meanwhile.
    pub fn configure_all(&self, now: Time) {
        self.each().for_each(|(name, guard)| self.configure(name, guard, now));
    }

    /// Takes the forces, the stronger set first.
    pub fn set_forces(&mut self, forces: [Forces; 2], now: Time) {
        if self.forces != forces {
            self.forces = forces;
            self.each().for_each(|(name, guard)| guard.set_forces(self.forces_on(name), now));
        }
    }

    /// Starts over with a new stream's snapshot, in which a resource without a verdict is closed.
    /// `dropped` gets the counts that were gathered without a stream.
    pub fn reconnect(
        &mut self,
        epoch: u64,
        verdicts: impl Iterator<Item = (String, Verdict)>,
        dropped: impl Fn(&G, Report),
        now: Time,
    ) {
        self.epoch = epoch;
        self.unclaimed = verdicts.map(|(name, verdict)| (name, (verdict, now))).collect();
        let closed = self.closed();
        for (name, made) in &self.guards {
            let guard = (**made).as_ref();
            guard.reconnect(now).into_iter().for_each(|report| dropped(made, report));
            let verdict = self.unclaimed.remove(&**name).map_or(closed, |(verdict, _)| verdict);
            guard.follow(verdict, PerQuota::default(), now);
        }
    }

    /// Drops every share, in a process that was forked from the one which holds them.
    pub fn reset_shares(&self, now: Time) {
        self.each().for_each(|(name, guard)| guard.reset_shares(self.holders_of(name), now));
    }

    /// Passes on a verdict. Returns its guard, and the number of holders if that is not yet recorded.
    pub fn follow(
        &self,
        name: &str,
        (verdict, shares): (Verdict, PerQuota<Share>),
        now: Time,
    ) -> Option<(&Arc<G>, Option<u32>)> {
        let made = self.guards.get(name)?;
        (**made).as_ref().follow(verdict, shares, now);
        Some((made, shares.rate.map(|it| it.holders).filter(|&it| it != self.holders_of(name))))
    }

    /// Frees the unclaimed verdicts that have run out. The server renews only those of guards.
    pub fn sweep(&mut self, now: Time) {
        self.unclaimed.retain(|_, verdict| still_holds(verdict, now));
        self.unclaimed.shrink_to_fit();
    }

    fn each(&self) -> impl Iterator<Item = (&str, &Guard)> {
        self.guards.iter().map(|(name, made)| (&**name, (**made).as_ref()))
    }

    fn configure(&self, name: &str, guard: &Guard, now: Time) {
        let mut rules = self.policies.resolve_for(name, &self.service, &self.defaults);
        if name == OVERFLOW_RESOURCE {
            // Unrelated resources share it, and the server divides nothing for it.
            (rules.breaker, rules.fleet_floor) = (None, false);
        }
        if name == OVERFLOW_RESOURCE || self.standalone {
            rules.rate_limit.iter_mut().for_each(|limit| limit.scope = Scope::Agent);
        }
        guard.configure(rules, now);
        if guard.is_degraded(true, now) {
            guard.report_soon(now);
        }
    }

    fn closed(&self) -> Verdict {
        Verdict { generation: Generation { epoch: self.epoch, counter: 0 }, ..Verdict::default() }
    }

    fn holders_of(&self, name: &str) -> u32 {
        self.share_holders.get(name).copied().unwrap_or(0)
    }

    fn forces_on<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Force> + 'a {
        self.forces.iter().flat_map(move |forces| forces.covering(name)).map(|(_, force)| force)
    }

    fn has_own_policy(&self, name: &str) -> bool {
        self.policies.get(name).is_some() || self.defaults.get(name).is_some()
    }

    fn place_of<'a>(&self, name: &'a str) -> &'a str {
        let has_room = || {
            self.guards.len() < MAX_GUARDS
                && (self.unlisted < MAX_RESOURCES_PER_AGENT || self.has_own_policy(name))
        };
        if self.guards.contains_key(name) || has_room() { name } else { OVERFLOW_RESOURCE }
    }
}

fn still_holds(&(verdict, heard_at): &(Verdict, Time), now: Time) -> bool {
    match verdict.phase {
        Phase::Open { lifetime, .. } | Phase::HalfOpen { lifetime, .. } => {
            now < heard_at + lifetime
        }
        Phase::Ramping { remaining, .. } => now < heard_at + remaining,
        Phase::Closed => false,
    }
}
