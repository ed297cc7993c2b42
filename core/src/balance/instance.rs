//! An instance as its callers see it, and which instances they prefer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::registry::{Registration, Status};

/// One instance of a service, as the registry last listed it. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    registration: Arc<Registration>,
    status: Status,
    suspect: bool,
    stale: bool,
}

/// Priority groups, best first. Calls go to the best one that has an instance, except
/// for those that spill over: see [`local_share`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    SameZone,
    OtherZone,
    /// Suspect or stale.
    Untrusted,
}

impl Instance {
    #[doc(hidden)]
    pub fn new(registration: Registration, status: Status, suspect: bool, stale: bool) -> Self {
        Self { registration: Arc::new(registration), status, suspect, stale }
    }

    #[doc(hidden)]
    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// Its id, unique within the service.
    pub fn id(&self) -> &str {
        self.registration.key.id()
    }

    /// A host name, or an IP address without brackets.
    pub fn host(&self) -> &str {
        &self.registration.host
    }

    /// With 0 it takes no calls.
    pub fn port(&self) -> u16 {
        self.registration.port
    }

    /// `HOST:PORT`, as a URL has it.
    pub fn authority(&self) -> String {
        self.registration.authority()
    }

    /// Whether its port speaks TLS.
    pub fn is_tls(&self) -> bool {
        self.registration.tls
    }

    /// Its zone, if it has one.
    pub fn zone(&self) -> Option<&str> {
        Some(self.registration.zone.as_str()).filter(|zone| !zone.is_empty())
    }

    /// The metadata that it registered with.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.registration.metadata
    }

    /// The status in force, with any override.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Whether its agent's stream has broken.
    pub fn is_suspect(&self) -> bool {
        self.suspect
    }

    /// Whether its lease has ended and self-preservation keeps it, or it is from the agent's cache.
    pub fn is_stale(&self) -> bool {
        self.stale
    }

    /// Whether it is up and has a port.
    pub fn takes_calls(&self) -> bool {
        self.status == Status::Up && self.registration.port != 0
    }

    /// Its tier for a caller in `zone`, or `None` if it takes no calls.
    pub(super) fn tier(&self, zone: Option<&str>) -> Option<Tier> {
        self.takes_calls().then(|| match self.suspect || self.stale {
            true => Tier::Untrusted,
            false if zone.is_some() && self.zone() == zone => Tier::SameZone,
            false => Tier::OtherZone,
        })
    }
}

/// The instances that a caller in `zone` should call: the trusted ones in its zone if they can take
/// at least half of its calls, or else all the trusted ones, or else the suspect and the stale.
pub fn preferred<'a>(instances: &'a [Instance], zone: Option<&str>) -> Vec<&'a Instance> {
    let ranked = |zone| instances.iter().filter_map(move |it| Some((it.tier(zone)?, it)));
    best_tier(ranked(zone.filter(|_| local_share(ranked(zone)) >= 0.5)))
}

/// The share of a caller's calls that its own zone takes, given the instances that can be called.
///
/// This is zone-aware routing, on the assumption that each zone sends as many calls: a zone with
/// fewer instances than the average keeps only what loads them as much as the others.
pub(super) fn local_share<'a>(ranked: impl Iterator<Item = (Tier, &'a Instance)>) -> f64 {
    let (mut local, mut all, mut zones) = (0, 0, BTreeSet::new());
    for (tier, instance) in ranked.filter(|(tier, _)| *tier != Tier::Untrusted) {
        local += usize::from(tier == Tier::SameZone);
        all += 1;
        zones.insert(instance.zone());
    }
    ((local * zones.len()) as f64 / f64::from(all.max(1))).min(1.0)
}

pub(super) fn best_tier<T>(ranked: impl Iterator<Item = (Tier, T)> + Clone) -> Vec<T> {
    let first = ranked.clone().map(|(tier, _)| tier).min();
    ranked.filter(|(tier, _)| Some(*tier) == first).map(|(_, it)| it).collect()
}
