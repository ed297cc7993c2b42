//! What an apply or a rollback changed, or would change, key by key as a policy file has them.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use fuseboard_core::policy::{Policy, PolicyError, PolicyFile};
use fuseboard_proto::v1::{self, ApplyResponse, ChangeKind};
use serde::Serialize;
use serde_json::Value;

use super::output::{self, Escaped};
use crate::words::count;

#[derive(Serialize)]
pub(super) struct Diff {
    pub(super) revision: u64,
    dry_run: bool,
    policies: Vec<Change>,
    alerts: Vec<Change>,
    resolved: Vec<Resolved>,
    resolved_incomplete: bool,
    impact: Vec<Impact>,
    /// The policies that have no traffic to judge by.
    idle: Vec<Idle>,
    /// The rollout that tries the change, which is then no revision yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rollout: Option<Value>,
}

#[derive(Serialize)]
struct Impact {
    resource: String,
    guard: String,
    calls: u64,
    stopped_percent: Option<f64>,
    summary: String,
}

#[derive(Serialize)]
struct Idle {
    name: String,
    similar: Vec<String>,
}

#[derive(Serialize)]
struct Change {
    name: String,
    change: Kind,
    keys: Vec<KeyChange>,
}

#[derive(Serialize)]
struct Resolved {
    name: String,
    service: Option<String>,
    keys: Vec<KeyChange>,
    /// The guards that acted, and are now off or in shadow mode.
    unenforced: Vec<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Added,
    Changed,
    Deleted,
    Unchanged,
}

impl From<ChangeKind> for Kind {
    fn from(kind: ChangeKind) -> Self {
        match kind {
            ChangeKind::Added => Self::Added,
            ChangeKind::Deleted => Self::Deleted,
            ChangeKind::Unchanged => Self::Unchanged,
            ChangeKind::Changed | ChangeKind::Unspecified => Self::Changed,
        }
    }
}

impl Kind {
    pub(super) fn sign(self) -> char {
        match self {
            Self::Added => '+',
            Self::Changed => '~',
            Self::Deleted => '-',
            Self::Unchanged => '=',
        }
    }
}

impl Change {
    fn new<T: Serialize + TryFrom<W, Error = PolicyError>, W>(
        name: String,
        change: Kind,
        [before, after]: [Option<W>; 2],
        sent: Option<&T>,
        [old_owner, new_owner]: [String; 2],
    ) -> anyhow::Result<Self> {
        let mut keys = Vec::new();
        if change != Kind::Unchanged {
            let after = value::<W, T>(after)?.or(sent.map(serde_json::to_value).transpose()?);
            if old_owner != new_owner {
                let (before, after) = (Some(old_owner.into()), Some(new_owner.into()));
                keys.push(KeyChange { key: "owner".to_owned(), before, after });
            }
            keys.extend(changed_keys(value::<W, T>(before)?.as_ref(), after.as_ref()));
        }
        Ok(Self { name, change, keys })
    }
}

/// A policy or an alert rule from the wire, with the keys of a policy file.
fn value<W, T: Serialize + TryFrom<W, Error = PolicyError>>(
    wire: Option<W>,
) -> anyhow::Result<Option<Value>> {
    Ok(wire.map(T::try_from).transpose()?.map(serde_json::to_value).transpose()?)
}

impl Diff {
    /// `sent` has the new values that the server does not repeat.
    pub(super) fn new(
        response: ApplyResponse,
        sent: &PolicyFile,
        dry_run: bool,
    ) -> anyhow::Result<Self> {
        let policies = response.policies.into_iter().map(|it| {
            let (kind, sent) = (it.kind().into(), sent.policies.get(&it.name));
            Change::new(it.name, kind, [it.before, it.after], sent, [it.old_owner, it.new_owner])
        });
        let alerts = response.alerts.into_iter().map(|it| {
            let (kind, sent) = (it.kind().into(), sent.alerts.get(&it.name));
            Change::new(it.name, kind, [it.before, it.after], sent, [it.old_owner, it.new_owner])
        });
        let resolved = response.resolved.into_iter().map(|it| {
            let before = Policy::try_from(it.before.unwrap_or_default())?;
            let after = Policy::try_from(it.after.unwrap_or_default())?;
            let unenforced = before.guards_lost_in(&after);
            let (before, after) = (serde_json::to_value(before)?, serde_json::to_value(after)?);
            let keys = changed_keys(Some(&before), Some(&after));
            let service = Some(it.service).filter(|it| !it.is_empty());
            Ok(Resolved { name: it.name, service, keys, unenforced })
        });
        let impact = response.impact.into_iter().map(|it| {
            let v1::Impact { resource, guard, calls, stopped_percent, summary } = it;
            Impact { resource, guard, calls, stopped_percent, summary }
        });
        Ok(Self {
            revision: response.revision,
            dry_run,
            policies: policies.collect::<anyhow::Result<_>>()?,
            alerts: alerts.collect::<anyhow::Result<_>>()?,
            resolved: resolved.collect::<anyhow::Result<_>>()?,
            resolved_incomplete: response.resolved_incomplete,
            impact: impact.collect(),
            idle: response
                .idle
                .into_iter()
                .map(|it| Idle { name: it.name, similar: it.similar })
                .collect(),
            rollout: None,
        })
    }

    fn changes(&self) -> impl Iterator<Item = &Change> {
        self.policies.iter().chain(&self.alerts)
    }

    pub(super) fn differs(&self) -> bool {
        self.changes().any(|it| it.change != Kind::Unchanged)
    }

    pub(super) fn describe(&self) -> String {
        let mut lines = describe_changes(&self.policies, &self.alerts);
        if !self.resolved.is_empty() {
            lines.push("\nAfter inheritance and defaults, agents would see:".to_owned());
        }
        for Resolved { name, service, keys, unenforced } in &self.resolved {
            let caller = service.as_ref().map(|it| format!(", called by {}", Escaped(it)));
            lines.push(format!("  {}{}", Escaped(name), caller.unwrap_or_default()));
            lines.extend(keys.iter().map(|key| format!("    {key}")));
            if !unenforced.is_empty() {
                lines.push(format!("    ! no longer enforced: {}", unenforced.join(", ")));
            }
        }
        if self.resolved_incomplete {
            lines.push("  The change reaches too many names and callers to show all.".to_owned());
        }
        if !self.impact.is_empty() {
            lines.push("\nIn the last five minutes:".to_owned());
        }
        lines.extend(
            self.impact
                .iter()
                .map(|it| format!("  {}: {}", Escaped(&it.resource), Escaped(&it.summary))),
        );
        lines.push(self.summary());
        lines.join("\n")
    }

    /// Says which policies have no traffic to judge by, and which may have the wrong name.
    pub(super) fn note_idle(&self) {
        let slips = self.idle.iter().filter(|it| !it.similar.is_empty());
        output::warn_each(slips.map(|it| {
            format!("no agent uses `{}`; did you mean `{}`?", it.name, it.similar.join("` or `"))
        }));
        let names = match &self.idle[..] {
            [] => return,
            [only] => format!("`{}` has", only.name),
            [first, rest @ ..] => {
                format!("`{}` and {} have", first.name, count(rest.len(), "other", "others"))
            }
        };
        output::notef!(
            "There is no traffic to judge by: {names} had no calls in the last five minutes."
        );
    }

    fn summary(&self) -> String {
        let revision = self.revision;
        if !self.differs() {
            return format!("Nothing to change in revision {revision}.");
        }
        let (lead, words) = match self.dry_run {
            true => ("Dry run on", ["to add", "to change", "to delete", "unchanged"]),
            false if self.rollout.is_some() => {
                ("Trying on", ["to add", "to change", "to delete", "unchanged"])
            }
            false => ("Applied", ["added", "changed", "deleted", "unchanged"]),
        };
        let kinds = [Kind::Added, Kind::Changed, Kind::Deleted, Kind::Unchanged];
        let counts = kinds.into_iter().zip(words).filter_map(|(kind, word)| {
            let count = self.changes().filter(|it| it.change == kind).count();
            (count > 0 || kind != Kind::Deleted).then(|| format!("{count} {word}"))
        });
        format!("{lead} revision {revision}: {}.", counts.collect::<Vec<_>>().join(", "))
    }
}

fn describe_changes(policies: &[Change], alerts: &[Change]) -> Vec<String> {
    let mut lines = Vec::new();
    for (noun, changes) in [("policy", policies), ("alert", alerts)] {
        for it in changes.iter().filter(|it| it.change != Kind::Unchanged) {
            lines.push(format!("{} {noun} {}", it.change.sign(), Escaped(&it.name)));
            lines.extend(it.keys.iter().map(|key| format!("    {key}")));
        }
    }
    lines
}

/// How two revisions differ.
#[derive(Serialize)]
pub(super) struct Difference {
    from: u64,
    to: u64,
    policies: Vec<Change>,
    alerts: Vec<Change>,
}

impl Difference {
    pub(super) fn new(
        (from, before): (u64, PolicyFile),
        (to, after): (u64, PolicyFile),
    ) -> anyhow::Result<Self> {
        let (before, after) = (serde_json::to_value(before)?, serde_json::to_value(after)?);
        let changes = |section: &str| {
            let (before, after) = (&before[section], &after[section]);
            let names: BTreeSet<_> = [before, after]
                .into_iter()
                .flat_map(Value::as_object)
                .flat_map(|it| it.keys())
                .collect();
            let each =
                names.into_iter().filter(|name| before.get(name) != after.get(name)).map(|name| {
                    let change = match (before.get(name), after.get(name)) {
                        (None, _) => Kind::Added,
                        (_, None) => Kind::Deleted,
                        _ => Kind::Changed,
                    };
                    Change {
                        name: name.clone(),
                        change,
                        keys: changed_keys(before.get(name), after.get(name)),
                    }
                });
            each.collect()
        };
        Ok(Self { from, to, policies: changes("policies"), alerts: changes("alerts") })
    }

    pub(super) fn describe(&self) -> String {
        match describe_changes(&self.policies, &self.alerts) {
            lines if lines.is_empty() => {
                format!("Revisions {} and {} are the same.", self.from, self.to)
            }
            lines => lines.join("\n"),
        }
    }
}

/// One key that was added, changed or removed.
#[derive(Debug, Serialize)]
struct KeyChange {
    /// The path from the policy, such as `breaker.open_for`.
    key: String,
    before: Option<Value>,
    after: Option<Value>,
}

/// The keys that differ, in the order of the file.
fn changed_keys(before: Option<&Value>, after: Option<&Value>) -> Vec<KeyChange> {
    compare(&[], before, after)
}

fn compare<'a>(
    path: &[&str],
    before: Option<&'a Value>,
    after: Option<&'a Value>,
) -> Vec<KeyChange> {
    if before == after {
        return Vec::new();
    }
    let keys = |side: Option<&'a Value>| {
        side.and_then(Value::as_object).into_iter().flat_map(|map| map.keys().map(String::as_str))
    };
    let child = |side: Option<&'a Value>, key: &str| side.and_then(|value| value.get(key));
    let removed = keys(before).filter(|key| child(after, key).is_none());
    let children: Vec<_> = keys(after).chain(removed).collect();
    let sections = [before, after].into_iter().flatten().all(Value::is_object);
    // `breaker: {}` switches a guard on, so a section without keys is a value of its own.
    if !path.is_empty() && (!sections || children.is_empty()) {
        let (before, after) = (before.cloned(), after.cloned());
        return vec![KeyChange { key: path.join("."), before, after }];
    }
    // Both sides are sections or absent, so compare their keys.
    let below = |key| compare(&[path, &[key]].concat(), child(before, key), child(after, key));
    children.into_iter().flat_map(below).collect()
}

impl Display for KeyChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let (sign, values) = match (self.before.as_ref().map(plain), self.after.as_ref().map(plain))
        {
            (Some(before), Some(after)) => ('~', format!("{before} -> {after}")),
            (Some(before), None) => ('-', before),
            (None, after) => ('+', after.unwrap_or_default()),
        };
        write!(f, "{sign} {}: {}", Escaped(&self.key), Escaped(&values))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lines(before: Value, after: Value) -> Vec<String> {
        changed_keys(Some(&before), Some(&after)).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn only_the_keys_that_differ_are_listed() {
        let before = json!({"timeout": "2s", "breaker": {"probes": 3, "ramp": "1s", "quorum": 50}});
        let after = json!({"timeout": "1s", "breaker": {"probes": 3, "quorum": 60}, "retry": {}});
        assert_eq!(
            lines(before, after),
            [
                "~ timeout: 2s -> 1s",
                "~ breaker.quorum: 50 -> 60",
                "- breaker.ramp: 1s",
                "+ retry: {}"
            ]
        );
    }

    #[test]
    fn a_section_that_gains_its_first_key_is_not_shown_as_removed() {
        let lines = lines(json!({"breaker": {}}), json!({"breaker": {"probes": 1}}));
        assert_eq!(lines, ["+ breaker.probes: 1"]);
    }

    #[test]
    fn a_section_that_is_switched_off_is_one_change() {
        let lines = lines(json!({"retry": {"on": ["timeout"]}}), json!({"retry": "off"}));
        assert_eq!(lines, [r#"~ retry: {"on":["timeout"]} -> off"#]);
    }
}
