//! Which policy keys an agent can obey. One that is too old for a key skips it without noticing,
//! so the server must know, and tell the operator.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::value::Value;
use super::{Policy, PolicySet};
use crate::name;

/// An agent lists each key that it knows as a capability, after this.
const PREFIX: &str = "policy.";

/// The keys of an agent that lists none.
const ORIGINAL: &str = "mode timeout deadline idempotent callers failures failures.record \
    failures.ignore breaker breaker.window_calls breaker.window breaker.minimum_calls \
    breaker.failure_rate breaker.slow_call breaker.slow_call_rate breaker.open_for \
    breaker.open_multiplier breaker.max_open_for breaker.probes breaker.probe_timeout breaker.ramp \
    breaker.scope breaker.quorum retry retry.max_attempts retry.wait retry.multiplier \
    retry.max_wait retry.jitter retry.on retry.except retry.budget retry.budget.percent \
    retry.budget.min_per_second hedge hedge.after hedge.max_attempts rate_limit rate_limit.limit \
    rate_limit.per rate_limit.scope rate_limit.max_wait rate_limit.strict bulkhead \
    bulkhead.max_concurrent bulkhead.max_wait bulkhead.max_queue bulkhead.adaptive";

static KNOWN: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut keys = Vec::new();
    Policy::list_keys(None, "", &mut keys);
    keys
});

/// The capabilities of an agent of this release, such as `policy.breaker.probes`.
pub fn capabilities() -> Vec<String> {
    KNOWN.iter().map(|key| format!("{PREFIX}{key}")).collect()
}

/// The keys that an agent or a command with these capabilities does not know.
pub fn unknown_to(capabilities: &[String]) -> Vec<&'static str> {
    let mut listed: Vec<_> = capabilities.iter().filter_map(|it| it.strip_prefix(PREFIX)).collect();
    if listed.is_empty() {
        listed.extend(ORIGINAL.split(' '));
    }
    KNOWN.iter().map(String::as_str).filter(|key| !listed.contains(key)).collect()
}

/// A key that `after` drops from `before`, among the `unknown` ones of the client that wrote it.
/// That client cannot have seen the key, so it did not mean to.
pub fn dropped_unseen<'a>(before: &Policy, after: &Policy, unknown: &[&'a str]) -> Option<&'a str> {
    let [before, after] = [before, after].map(|policy| {
        let mut keys = Vec::new();
        for part in policy.callers.values().chain([policy]) {
            Policy::list_keys(Some(part), "", &mut keys);
        }
        keys
    });
    let has = |keys: &[String], key: &str| keys.iter().any(|it| it == key);
    unknown.iter().copied().find(|key| has(&before, key) && !has(&after, key))
}

/// Where each key is set in a set of policies.
#[derive(Debug, Default)]
pub struct KeyUses(BTreeMap<String, BTreeMap<String, Vec<Option<String>>>>);

impl KeyUses {
    /// Indexes `policies` by key, then by name. `None` stands for all callers.
    pub fn new(policies: &PolicySet) -> Self {
        let mut uses = Self::default();
        for (name, policy) in policies.as_map() {
            let callers = policy.callers.iter().map(|(service, its)| (Some(service), its));
            for (service, policy) in callers.chain([(None, &**policy)]) {
                let mut keys = Vec::new();
                Policy::list_keys(Some(policy), "", &mut keys);
                for key in keys {
                    let names = uses.0.entry(key).or_default();
                    names.entry(name.clone()).or_default().push(service.cloned());
                }
            }
        }
        uses
    }

    /// Whether `key` is set for this service's calls to this resource.
    pub fn applies(&self, key: &str, service: &str, resource: &str) -> bool {
        let Some(names) = self.0.get(key) else { return false };
        let mut callers = name::lineage(resource).filter_map(|name| names.get(name)).flatten();
        callers.any(|caller| caller.as_ref().is_none_or(|caller| caller == service))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_lacks_the_keys_that_it_does_not_list() {
        let mut listed = capabilities();
        assert_eq!(unknown_to(&listed), [""; 0]);
        listed.retain(|it| it != "policy.retry.budget.percent");
        assert_eq!(unknown_to(&listed), ["retry.budget.percent"]);
    }

    #[test]
    fn an_agent_that_lists_no_keys_knows_the_original_ones() {
        let unknown = unknown_to(&["something else".to_owned()]);
        assert_eq!(KNOWN.len() - unknown.len(), ORIGINAL.split(' ').count());
    }

    #[test]
    fn an_agent_that_lists_no_keys_is_too_old_for_a_throttle_and_a_priority() {
        let file =
            "policies: { db: { throttle: {}, callers: { batch: { priority: sheddable } } } }";
        let uses = KeyUses::new(&PolicySet::parse(file, "test").unwrap());
        let mut unknown = unknown_to(&[]);
        unknown.retain(|key| uses.applies(key, "batch", "db"));
        assert_eq!(unknown, ["priority", "throttle"]);
    }

    #[test]
    fn a_key_applies_below_its_name_and_to_its_caller() {
        let file =
            "policies: { db: { timeout: 1s, callers: { batch: { breaker: { probes: 2 } } } } }";
        let uses = KeyUses::new(&PolicySet::parse(file, "test").unwrap());
        assert!(uses.applies("timeout", "shop", "db/orders"));
        assert!(uses.applies("breaker.probes", "batch", "db"));
        assert!(!uses.applies("breaker.probes", "shop", "db"));
        assert!(!uses.applies("timeout", "shop", "mail") && !uses.applies("hedge", "shop", "db"));
    }
}
