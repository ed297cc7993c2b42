//! A resource's status in its wire form.

use fuseboard_core::fleet::{RECENT, TREND_STEP};
use fuseboard_core::{State, Time};
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::{self, ForceInfo, ResourceStatus};

use crate::namespace::NamespaceState;

impl NamespaceState {
    pub(super) fn trend(&self, resource: &str, now: Time) -> v1::Trend {
        let points = self.fleet.trend(resource, now).into_iter().map(Into::into).collect();
        v1::Trend { step: Some(duration(TREND_STEP)), points }
    }

    pub(super) fn status(&mut self, resource: &str, now: Time) -> ResourceStatus {
        let status = self.fleet.status(resource, now);
        let force = status.force.map(|(name, force)| {
            let record = self.forces.record(&name).cloned().unwrap_or_default();
            ForceInfo {
                name,
                state: v1::State::from(State::from(force.state)).into(),
                remaining: (force.until != Time::NEVER).then(|| duration(force.until.since(now))),
                who: record.who,
                message: record.message,
                at: record.at,
            }
        });
        ResourceStatus {
            name: resource.to_owned(),
            state: v1::State::from(status.state).into(),
            // A force's own date holds through restarts.
            since: (force.as_ref().and_then(|force| force.at))
                .or_else(|| status.cause.map(|_| self.clock.date(status.since))),
            has_policy: status.covered,
            callers: status.callers as u32,
            suffering: status.suffering as u32,
            locally_open: status.locally_open as u32,
            window: Some(status.window.into()),
            traffic: Some(status.recent.into()),
            traffic_span: Some(duration(RECENT)),
            force,
            retry_after: status.next_probe.map(|at| duration(at.since(now))),
        }
    }
}
