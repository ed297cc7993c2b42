//! What a write means for agents. Through inheritance it reaches names and callers that it never
//! mentions, and a key that it removes falls back to some other value.

use std::collections::BTreeSet;

use super::Revision;
use crate::name::lineage;
use crate::policy::{Policy, PolicySet};

/// Names times callers can run to millions, which nobody would wait for.
const MAX_COMPARISONS: usize = 50_000;

/// A name whose resolved policy differs between two revisions.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reached<'a> {
    /// A name that has a policy in either revision.
    pub name: &'a str,
    /// The caller that this holds for, if it has rules of its own here.
    pub service: Option<&'a str>,
    /// What agents obey in the earlier revision.
    pub before: Policy,
    /// What they obey in the later.
    pub after: Policy,
}

impl Revision {
    /// Gives `keep` each difference to `next`, by name, for as long as it returns true. The result
    /// is false if there may be more.
    pub fn reach<'a>(&'a self, next: &'a Self, mut keep: impl FnMut(Reached<'a>) -> bool) -> bool {
        let sets = [&self.set, &next.set];
        let names: BTreeSet<_> = self.policies.keys().chain(next.policies.keys()).collect();
        let changed: BTreeSet<_> = (names.iter().map(|name| name.as_str()))
            .filter(|name| self.set.get(name) != next.set.get(name))
            .collect();
        let mut comparisons = 0;
        for name in names.into_iter().filter(|name| lineage(name).any(|it| changed.contains(it))) {
            let layers =
                sets.into_iter().flat_map(|set| lineage(name).filter_map(|it| set.get(it)));
            let services: BTreeSet<_> = layers.flat_map(|layer| layer.callers.keys()).collect();
            let common = sets.map(|set| Policy::from(&set.resolve(name)));
            let own = services.into_iter().map(|service| {
                let resolve =
                    |set: &PolicySet| set.resolve_for(name, service, &PolicySet::default());
                (Some(service.as_str()), sets.map(|set| Policy::from(&resolve(set))))
            });
            for (service, pair) in [(None, common.clone())].into_iter().chain(own) {
                comparisons += 1;
                let differs = pair[0] != pair[1] && (service.is_none() || pair != common);
                let [before, after] = pair;
                if comparisons > MAX_COMPARISONS
                    || (differs && !keep(Reached { name, service, before, after }))
                {
                    return false;
                }
            }
        }
        true
    }
}
