//! Everything that bears on one resource's state, in its wire form.

use std::collections::BTreeMap;
use std::time::Duration;

use fuseboard_core::fleet::Tally;
use fuseboard_core::policy::{Mode, Policy};
use fuseboard_core::{State, Time};
use fuseboard_proto::convert::remaining;
use fuseboard_proto::v1::{self, CallerInfo, ExplainResponse, ForceInfo, ServiceTraffic};

use crate::namespace::NamespaceState;

/// The most callers, and the most services, in one answer.
const MAX_LISTED: usize = 200;

impl NamespaceState {
    pub(super) fn explain(&mut self, resource: &str, now: Time) -> ExplainResponse {
        let status = self.status(resource, now);
        let rules = self.published.revision.set().resolve(resource);
        let mut reasons: Vec<_> =
            status.force.iter().map(|force| why_forced(resource, force)).collect();
        if rules.mode == Mode::Shadow {
            reasons.push("Its policy is in shadow mode, so no call is refused.".to_owned());
        }
        reasons.extend(super::reasons::reasons(&self.fleet.status(resource, now), now));

        let mut callers = self.fleet.callers(resource, now);
        let mut services = BTreeMap::<_, (u32, Tally)>::new();
        for caller in &callers {
            let (count, tally) = services.entry(caller.service.to_string()).or_default();
            (*count, *tally) = (*count + 1, tally.plus(caller.lately));
        }
        let mut services: Vec<_> = services.into_iter().collect();
        services.sort_by_key(|(_, (_, tally))| {
            std::cmp::Reverse((tally.refused, tally.failures, tally.shadowed))
        });
        callers.sort_by_key(|caller| {
            (caller.suffering_since.unwrap_or(Time::NEVER), caller.local_state == State::Closed)
        });

        let services = services.into_iter().take(MAX_LISTED).map(|(service, (callers, tally))| {
            ServiceTraffic {
                service,
                callers,
                successes: tally.successes.into(),
                failures: tally.failures.into(),
                refused: tally.refused.into(),
                shadowed: tally.shadowed.into(),
            }
        });
        let callers = callers.into_iter().take(MAX_LISTED).map(|caller| CallerInfo {
            service: caller.service.to_string(),
            instance: caller.instance.to_string(),
            local_state: v1::State::from(caller.local_state).into(),
            suffering: caller.suffering_since.is_some(),
            votes: caller.votes,
            window: Some(caller.window.into()),
        });
        ExplainResponse {
            status: Some(status),
            reasons,
            callers: callers.collect(),
            services: services.collect(),
            policy: rules.covered.then(|| (&Policy::from(&rules)).into()),
            revision: self.published.revision.number(),
        }
    }
}

fn why_forced(resource: &str, force: &ForceInfo) -> String {
    let who = if force.who.is_empty() { "An operator" } else { &force.who };
    let what = if force.name == resource {
        "it".to_owned()
    } else {
        format!("`{}`, which covers it,", force.name)
    };
    let did = match force.state() {
        v1::State::Disabled => {
            format!("disabled the breaker of {what} and so lets every call through")
        }
        _ => format!("forced {what} open"),
    };
    let end = force.remaining.map_or("until a reset".to_owned(), |left| {
        format!(
            "for another {}",
            humantime::format_duration(Duration::from_secs(remaining(Some(left)).as_secs() + 1))
        )
    });
    let why =
        if force.message.is_empty() { ".".to_owned() } else { format!(": {}", force.message) };
    format!("{who} {did} {end}{why}")
}
