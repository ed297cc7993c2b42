//! The rules and incidents of one namespace.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::take;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use super::evidence::ErrorWindow;
use super::rule::{OPEN_RULE_WINDOW, Rule, Trigger};
use super::{Evidence, Incident, MAX_INCIDENTS, Notice, Step, Subject};
use crate::link::{GuardKind, OVERFLOW_RESOURCE, Traffic};
use crate::policy::{AlertRule, PolicySet, Resolved};
use crate::{Time, name};

/// How often the rules are evaluated while there are errors or incidents.
const EVALUATION_INTERVAL: Duration = Duration::from_millis(200);
/// How often an incident's growing counts are offered for storing.
const CHECKPOINT: Duration = Duration::from_secs(30);
/// The most classes per watched name between evaluations. Further ones count as `other`.
const MAX_PENDING_CLASSES: usize = 256;
/// The failing resources whose errors are remembered in case their breakers open.
const MAX_FAILING_RESOURCES: usize = 10_000;

/// The rules that watch one name.
#[derive(Debug, Default)]
struct RulesByKind {
    of_errors: Vec<Arc<str>>,
    of_refusals: Vec<Arc<str>>,
    of_breakers: Vec<Arc<str>>,
}

/// What was reported since the last evaluation, at or below one watched name.
#[derive(Debug, Default)]
struct PendingCounts {
    by_class: BTreeMap<String, Evidence>,
    /// With the guards as classes.
    refused: Evidence,
    attempts: u64,
}

impl PendingCounts {
    /// What a rule counts of it, and out of how many attempts if that matters.
    fn counted_by(&self, trigger: &Trigger, firing: bool) -> (Evidence, u64) {
        let Trigger::Errors { classes, .. } = trigger else {
            return (self.refused.clone(), self.attempts);
        };
        let mut sum = Evidence::default();
        for (class, evidence) in &self.by_class {
            // A restart forgets why a breaker opened, and that must not end the incident.
            if classes.matches(class) || (firing && class == GuardKind::Breaker.as_str()) {
                sum.merge(evidence);
            }
        }
        (sum, 0)
    }
}

/// Evaluates a namespace's alert rules.
#[derive(Debug, Default)]
pub struct Monitor {
    rules: BTreeMap<Arc<str>, Rule>,
    watching: HashMap<Arc<str>, RulesByKind>,
    /// Whether any rule needs the reports that hold no errors.
    counts_attempts: bool,
    /// By watched name.
    pending: BTreeMap<Arc<str>, PendingCounts>,
    /// By resource: the errors since the last evaluation, and those before it.
    recent_errors: HashMap<String, (Evidence, ErrorWindow)>,
    /// They say which breakers are in shadow mode. Those never count as open.
    policies: PolicySet,
    /// The fleet breakers that are open.
    open: BTreeSet<Arc<str>>,
    /// The resources that their callers' own breakers have cut off.
    cut_off: BTreeSet<Arc<str>>,
    /// Those that count as cut off from a later time, if they still are.
    cut_off_from: BTreeMap<Arc<str>, Time>,
    /// Breakers that opened since the last evaluation, or that new rules have not seen.
    opened: BTreeSet<Arc<str>>,
    incidents: BTreeMap<Subject, Incident>,
    grown: BTreeSet<Subject>,
    checkpoint: Time,
    due: Option<Time>,
}

impl Monitor {
    /// Replaces the rules. An incident goes on as long as its rule still watches its resource.
    pub fn set_rules<'a>(
        &mut self,
        rules: impl IntoIterator<Item = (&'a str, &'a AlertRule)>,
        now: Time,
    ) {
        let mut earlier = take(&mut self.rules);
        self.watching.clear();
        for (name, written) in rules {
            let (rule, name) = (Rule::new(written, earlier.remove(name)), Arc::<str>::from(name));
            let watching = self.watching.entry(Arc::clone(&rule.resource)).or_default();
            let of_its_kind = match rule.trigger {
                Trigger::Errors { .. } => &mut watching.of_errors,
                Trigger::Refused { .. } => &mut watching.of_refusals,
                Trigger::Open => &mut watching.of_breakers,
            };
            of_its_kind.push(Arc::clone(&name));
            // A lower threshold may be passed already.
            self.pending.entry(Arc::clone(&rule.resource)).or_default();
            self.rules.insert(name, rule);
        }
        self.counts_attempts = self.watching.values().any(|all| !all.of_refusals.is_empty());
        self.opened.extend(self.open.union(&self.cut_off).cloned());
        self.schedule(now);
    }

    /// Replaces the policies. A breaker that they put in shadow mode no longer counts as open.
    pub fn set_policies(&mut self, policies: PolicySet) {
        for names in [&mut self.open, &mut self.cut_off, &mut self.opened] {
            names.retain(|name| !is_only_shadowed(&policies, name));
        }
        self.cut_off_from.retain(|name, _| !is_only_shadowed(&policies, name));
        self.policies = policies;
    }

    /// Resumes a stored incident. Its recovery time starts again.
    pub fn restore(&mut self, subject: Subject, incident: Incident, now: Time) {
        self.incidents.insert(subject, Incident { quiet_since: None, ..incident });
        self.schedule(now);
    }

    /// Counts the traffic that an agent of `service` has reported. `refused_errors` are the errors
    /// that its refusals stand for, from [`Fleet::report`](crate::fleet::Fleet::report).
    pub fn count(
        &mut self,
        resource: &str,
        service: &str,
        traffic: &Traffic,
        refused_errors: &[(String, u64)],
        now: Time,
    ) {
        let failures = || traffic.failures.iter().chain(refused_errors).filter(|(_, n)| *n > 0);
        let failed = failures().next().is_some();
        if self.rules.is_empty() || !(failed || self.counts_attempts) {
            return;
        }
        let resource = if name::check(resource).is_ok() { resource } else { OVERFLOW_RESOURCE };
        let (mut counted, mut keep_errors) = (false, false);
        for (scope, watching) in
            name::lineage(resource).filter_map(|above| self.watching.get_key_value(above))
        {
            keep_errors |= failed && !watching.of_breakers.is_empty();
            if failed && !watching.of_errors.is_empty() {
                counted = true;
                let pending = &mut self.pending.entry(Arc::clone(scope)).or_default().by_class;
                for (class, errors) in failures() {
                    let fits = pending.len() < MAX_PENDING_CLASSES || pending.contains_key(class);
                    let class = if fits { class } else { "other" };
                    pending
                        .entry(class.to_owned())
                        .or_default()
                        .add(resource, service, class, *errors);
                }
            }
            if !watching.of_refusals.is_empty() {
                counted = true;
                let pending = self.pending.entry(Arc::clone(scope)).or_default();
                pending.attempts = pending.attempts.saturating_add(traffic.attempts());
                for guard in GuardKind::ALL.into_iter().filter(|&it| traffic.refused[it] > 0) {
                    pending.refused.add(resource, service, guard.as_str(), traffic.refused[guard]);
                }
            }
        }
        if keep_errors
            && (self.recent_errors.len() < MAX_FAILING_RESOURCES
                || self.recent_errors.contains_key(resource))
        {
            let (pending, _) = self.recent_errors.entry(resource.to_owned()).or_default();
            failures().for_each(|(class, errors)| pending.add(resource, service, class, *errors));
        }
        if counted || keep_errors {
            self.schedule(now);
        }
    }

    /// Notes whether a fleet breaker is open. A half-open one still is.
    pub fn set_open(&mut self, resource: &str, open: bool, now: Time) {
        if !open || is_only_shadowed(&self.policies, resource) {
            self.open.remove(resource);
        } else if self.open.insert(resource.into()) {
            self.opened.insert(resource.into());
            self.schedule(now);
        }
    }

    /// Notes from when, if at all, a resource counts as cut off by its callers' own breakers.
    pub fn set_cut_off(&mut self, resource: &str, from: Option<Time>, now: Time) {
        if let Some(from) = from.filter(|_| !is_only_shadowed(&self.policies, resource)) {
            self.cut_off_from.insert(resource.into(), from);
            self.schedule(now);
        } else {
            self.cut_off_from.remove(resource);
            self.cut_off.remove(resource);
        }
    }

    /// The incidents under way.
    pub fn incidents(&self) -> &BTreeMap<Subject, Incident> {
        &self.incidents
    }

    /// When [`Self::tick`] next has work, or [`Time::NEVER`]. Any other call may move it.
    pub fn next_tick(&self) -> Time {
        self.due.unwrap_or(Time::NEVER)
    }

    /// Evaluates the rules if that is due, and returns the changes to incidents, in order.
    pub fn tick(&mut self, now: Time) -> Vec<Notice> {
        let mut notices = Vec::new();
        if self.due.take_if(|due| *due <= now).is_none() {
            return notices;
        }
        self.evaluate_counts(&mut notices, now);
        self.evaluate_breakers(&mut notices, now);
        self.end_incidents(&mut notices, now);
        if now >= self.checkpoint {
            self.checkpoint = now + CHECKPOINT;
            for subject in take(&mut self.grown) {
                let incident = self.incidents.get(&subject).cloned();
                notices.extend(incident.map(|incident| Notice {
                    subject,
                    step: Step::Grew,
                    incident,
                }));
            }
        }
        if !self.incidents.is_empty()
            || !self.recent_errors.is_empty()
            || !self.cut_off_from.is_empty()
        {
            self.schedule(now);
        }
        notices
    }

    fn schedule(&mut self, now: Time) {
        self.due.get_or_insert(now + EVALUATION_INTERVAL);
    }

    fn evaluate_counts(&mut self, notices: &mut Vec<Notice>, now: Time) {
        for (resource, pending) in take(&mut self.pending) {
            let Some(watching) = self.watching.get(&resource) else { continue };
            for name in watching.of_errors.iter().chain(&watching.of_refusals) {
                let Some(rule) = self.rules.get_mut(name) else { continue };
                let subject = Subject { rule: Arc::clone(name), resource: Arc::clone(&resource) };
                let incident = self.incidents.get_mut(&subject);
                let (counted, attempts) = pending.counted_by(&rule.trigger, incident.is_some());
                rule.add(&counted, attempts, now);
                if let Some(incident) = incident {
                    incident.evidence.merge(&counted);
                    self.grown.extend((counted.errors > 0).then_some(subject));
                } else if rule.is_exceeded(now) {
                    let evidence = rule.window.evidence(rule.within, now);
                    let incident = rule.incident(evidence);
                    self.incidents.insert(subject.clone(), incident.clone());
                    notices.push(Notice { subject, step: Step::Started, incident });
                }
            }
        }
    }

    fn evaluate_breakers(&mut self, notices: &mut Vec<Notice>, now: Time) {
        for (subject, incident) in &mut self.incidents {
            if let Some((pending, _)) = self.recent_errors.get(&*subject.resource)
                && pending.errors > 0
                && self.rules.get(&subject.rule).is_some_and(|rule| rule.trigger == Trigger::Open)
            {
                incident.evidence.merge(pending);
                self.grown.insert(subject.clone());
            }
        }
        self.recent_errors.retain(|_, (pending, window)| {
            if pending.errors > 0 {
                window.add(&take(pending), OPEN_RULE_WINDOW, now);
            }
            window.errors(OPEN_RULE_WINDOW, now) > 0
        });
        for (resource, _) in self.cut_off_from.extract_if(.., |_, from| *from <= now) {
            self.cut_off.insert(Arc::clone(&resource));
            self.opened.insert(resource);
        }
        for resource in take(&mut self.opened) {
            let watching = name::lineage(&resource).filter_map(|above| self.watching.get(above));
            for name in watching.flat_map(|all| &all.of_breakers) {
                let Some(rule) = self.rules.get(name) else { continue };
                let mut subject =
                    Subject { rule: Arc::clone(name), resource: Arc::clone(&resource) };
                if self.incidents.len() >= MAX_INCIDENTS && !self.incidents.contains_key(&subject) {
                    subject.resource = OVERFLOW_RESOURCE.into();
                }
                if let Some(incident) = self.incidents.get_mut(&subject) {
                    incident.quiet_since = None;
                    continue;
                }
                let recent_errors = self.recent_errors.get_mut(&*resource);
                let evidence =
                    recent_errors.map(|(_, window)| window.evidence(OPEN_RULE_WINDOW, now));
                let incident = rule.incident(evidence.unwrap_or_default());
                self.incidents.insert(subject.clone(), incident.clone());
                notices.push(Notice { subject, step: Step::Started, incident });
            }
        }
    }

    fn end_incidents(&mut self, notices: &mut Vec<Notice>, now: Time) {
        self.incidents.retain(|subject, incident| {
            let rule =
                self.rules.get_mut(&subject.rule).filter(|rule| rule.owns(&subject.resource));
            let step = if let Some(rule) = rule {
                incident.condition.clone_from(&rule.condition);
                let mut open = [&self.open, &self.cut_off].into_iter();
                let holds = match rule.trigger {
                    Trigger::Open if *subject.resource == *OVERFLOW_RESOURCE => {
                        open.any(|names| any_below(names, &rule.resource))
                    }
                    Trigger::Open => open.any(|names| names.contains(&subject.resource)),
                    _ => rule.is_exceeded(now),
                };
                incident.quiet_since = (!holds).then(|| incident.quiet_since.unwrap_or(now));
                if incident.quiet_since.is_none_or(|since| now.since(since) < rule.within) {
                    return true;
                }
                Step::Recovered
            } else {
                Step::Withdrawn
            };
            notices.push(Notice { subject: subject.clone(), step, incident: take(incident) });
            false
        });
    }
}

/// Whether the resource's breaker is in shadow mode for every caller that has one.
fn is_only_shadowed(policies: &PolicySet, resource: &str) -> bool {
    let shadowed = |rules: &Resolved| rules.is_shadowed(GuardKind::Breaker);
    let layers = name::lineage(resource).filter_map(|above| policies.get(above));
    let mut callers = (layers.flat_map(|layer| layer.callers.keys()))
        .map(|service| policies.resolve_for(resource, service, &PolicySet::default()));
    shadowed(&policies.resolve(resource)) && callers.all(|it| it.breaker.is_none() || shadowed(&it))
}

fn any_below(names: &BTreeSet<Arc<str>>, scope: &str) -> bool {
    let prefix = if scope == name::ALL { "" } else { scope };
    let from = names.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from.take_while(|name| name.starts_with(prefix)).any(|name| name::covers(scope, name))
}
