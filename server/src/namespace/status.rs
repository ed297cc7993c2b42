//! A resource's status, which is all that the commands, the dashboard and the metrics show of it.

use std::sync::Arc;

use fuseboard_core::fleet::{Concern, Status};
use fuseboard_core::link::GuardKind;
use fuseboard_core::{State, Time, name};
use fuseboard_proto::v1::{self, ResourceStatus};

use super::state::{NamespaceState, notices};
use crate::words::{count, percent};

impl NamespaceState {
    pub(crate) fn status(&mut self, resource: &str, now: Time) -> ResourceStatus {
        let names = self.breakers.fleet.names(resource);
        self.status_among(resource, &names, now)
    }

    /// `names` are in order, and include those below `resource`.
    pub(crate) fn status_among(
        &mut self,
        resource: &str,
        names: &[Arc<str>],
        now: Time,
    ) -> ResourceStatus {
        let fleet = self.breakers.fleet.status(resource, now);
        let (mut concern, mut trouble) = (v1::Concern::from(self.concern(&fleet)), trouble(&fleet));
        trouble.extend(self.state_before_restart(&fleet).map(|was| {
            format!(
                "it was {was} before a restart, and its callers have yet to say whether it still is"
            )
        }));
        let mut status = self.breakers.status(fleet, &self.policies.forces, now);
        for child in below(resource, names) {
            let child = self.breakers.fleet.status(child, now);
            status.below += u32::from(child.callers > 0 || child.state != State::Closed);
            status.troubled_below += u32::from(self.concern(&child) != Concern::Healthy);
        }
        if let Some(episode) = self.events.episodes.get(resource)
            && status.force.is_none()
            && episode.includes(status.state())
        {
            status.since = episode.since;
        }
        if status.troubled_below > 0 && status.state() == v1::State::Closed {
            let troubled = count(status.troubled_below, "name", "names");
            trouble.push(format!("{troubled} below it, of {}", status.below));
            concern = concern.min(v1::Concern::TroubleBelow);
        }
        ResourceStatus {
            drills: self.policies.drills.on(resource).map(|drill| drill.describe(now)).collect(),
            notices: notices(&self.policies, &self.rollouts, resource, Some(now)),
            concern: concern.into(),
            trouble: trouble.join("; "),
            ..status
        }
    }

    /// The worst that holds for the resource itself, whatever is below it.
    pub(crate) fn concern(&self, status: &Status) -> Concern {
        let unconfirmed = self.state_before_restart(status).map(|_| Concern::Suffering);
        status.concern().min(unconfirmed.unwrap_or(Concern::Healthy))
    }

    /// The trouble that the last server recorded, while the agents have yet to confirm or deny it.
    fn state_before_restart(&self, status: &Status) -> Option<State> {
        let episode = self.events.episodes.get(&status.name).filter(|_| status.force.is_none())?;
        let is_unconfirmed =
            episode.state != v1::State::Closed && !episode.includes(status.state.into());
        is_unconfirmed.then(|| episode.state.into())
    }
}

/// Those of the ordered `names` that are below `resource`.
pub(crate) fn below<'a>(resource: &'a str, names: &'a [Arc<str>]) -> impl Iterator<Item = &'a str> {
    let prefix = if resource == name::ALL { String::new() } else { format!("{resource}/") };
    let from = names[names.partition_point(|name| **name < *prefix)..].iter().map(|name| &**name);
    from.take_while(move |name| name.starts_with(&prefix)).filter(move |name| *name != resource)
}

/// Why a resource needs attention although no breaker or throttle of the fleet acts.
fn trouble(status: &Status) -> Vec<String> {
    if !matches!(status.state, State::Closed | State::Disabled)
        || status.concern() == Concern::Healthy
    {
        return Vec::new();
    }
    let (recent, calls) = (&status.recent, status.recent.calls());
    let share = |part: u64| percent(part.min(calls), calls).filter(|_| part > 0);
    let guards = GuardKind::ALL.into_iter().max_by_key(|&guard| recent.refused[guard]);
    let refused = share(recent.refused.total()).zip(guards);
    let ran = calls.saturating_sub(recent.refused.total());
    let failed = percent(recent.failed_calls().min(ran), ran).filter(|_| recent.failed_calls() > 0);
    let which = if refused.is_some() { "the calls that run" } else { "calls" };
    let unguarded = match status.rules {
        _ if failed.is_none()
            || status.state == State::Disabled
            || status.throttle_rules.is_some() =>
        {
            None
        }
        None if status.covered => Some("no fleet breaker"),
        Some(_) if status.voters == 1 => {
            Some("only one caller follows the fleet, and cannot trip it")
        }
        _ => None,
    };
    let mut reasons: Vec<_> = [
        failed.map(|share| format!("{share} of {which} fail")),
        refused.map(|(share, guard)| format!("{share} of calls are refused ({})", guard.as_str())),
        unguarded.map(str::to_owned),
    ]
    .into_iter()
    .flatten()
    .collect();
    if reasons.is_empty() && status.concern() == Concern::Suffering {
        reasons.push("its callers' last calls went badly".to_owned());
    }
    reasons
}
