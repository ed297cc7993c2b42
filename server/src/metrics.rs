//! `/metrics`, in Prometheus's text format. It is worked out at each scrape, so reports cost nothing
//! extra, and its series are bounded whatever names and classes agents make up.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::extract::State as Shared;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use fuseboard_core::fleet::{Concern, Status};
use fuseboard_core::link::{Admissions, GuardKind, Level};
use fuseboard_core::{State, Tier, registry};
use http::{StatusCode, header};
use prometheus::proto::{Bucket, Histogram, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};

use crate::access::Caller;
use crate::namespace::{Directory, Namespace};
use crate::store::StoreHealth;
use crate::transport;

/// Resources with series of their own, shared evenly among the namespaces.
const MAX_RESOURCES: usize = 1_000;
/// Error classes with series of their own, for one resource: the first that it saw.
const MAX_CLASSES: usize = 10;
/// The upper bounds of the latency histogram, in seconds.
const BUCKETS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];

pub(crate) fn router(directory: Arc<Directory>) -> Router {
    Router::new().route("/metrics", get(scrape)).with_state(directory)
}

async fn scrape(
    Shared(directory): Shared<Arc<Directory>>,
    caller: Extension<Arc<Caller>>,
) -> Response {
    match tokio::task::spawn_blocking(move || render(&directory, &caller)).await {
        Ok(Ok(text)) => ([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Makes the metrics of one scrape.
#[derive(Default)]
struct Scrape(Registry);

impl Scrape {
    fn gauge(&self, name: &str, labels: &[&str], help: &str) -> prometheus::Result<GaugeVec> {
        let gauge = GaugeVec::new(Opts::new(name, help).namespace("fuseboard"), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    fn counter(&self, name: &str, labels: &[&str], help: &str) -> prometheus::Result<CounterVec> {
        let counter = CounterVec::new(Opts::new(name, help).namespace("fuseboard"), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }
}

fn render(directory: &Directory, caller: &Caller) -> prometheus::Result<String> {
    let page = Scrape::default();
    let version = page.gauge("build_info", &["version"], "The server's version.")?;
    version.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1.0);
    add_server_health(&page, directory)?;

    let revision =
        page.gauge("revision", &["namespace"], "The latest revision of the policies.")?;
    let not_following = page.gauge(
        "agents_not_following",
        &["namespace"],
        "Agents that refuse this server, or keep the policies of another store.",
    )?;
    let known =
        page.gauge("resources", &["namespace"], "Resources that have callers or are not closed.")?;
    let omitted =
        page.gauge("resources_omitted", &["namespace"], "Resources without series of their own.")?;
    let attention = page.gauge(
        "needs_attention",
        &["namespace", "resource"],
        "1 unless the resource is closed and healthy.",
    )?;
    let mut resources = Vec::new();
    let mut namespaces = directory.all();
    namespaces.retain(|namespace| caller.allows_namespace(&namespace.name));
    for namespace in &namespaces {
        let labels = [&*namespace.name];
        let (names, count) = namespace.with_state(|state, _| {
            revision.with_label_values(&labels).set(state.policies.revision().number() as f64);
            not_following.with_label_values(&labels).set(state.agent_list().not_following() as f64);
            state.breakers.fleet.top_resources((MAX_RESOURCES / namespaces.len()).max(1))
        });
        known.with_label_values(&labels).set(count as f64);
        omitted.with_label_values(&labels).set((count - names.len()) as f64);
        // One at a time, so that reports get the lock in between.
        for name in &names {
            let (concern, status) = namespace.with_state(|state, now| {
                let status = state.breakers.fleet.status(name, now);
                (state.concern(&status), status)
            });
            let is_troubled = concern != Concern::Healthy;
            attention.with_label_values(&[labels[0], name]).set(is_troubled.into());
            resources.push((labels[0], status));
        }
    }
    add_resources(&page, &resources)?;
    add_calls(&page, &resources)?;
    add_throttles(&page, &resources)?;
    add_trials(&page, &namespaces)?;
    add_registries(&page, &namespaces)?;
    let mut families = page.0.gather();
    families.extend(durations(&resources));
    families.extend(prometheus::default_registry().gather());
    TextEncoder::new().encode_to_string(&families)
}

fn add_server_health(page: &Scrape, directory: &Directory) -> prometheus::Result<()> {
    let StoreHealth { write_failure, not_compacted } = directory.coordinator.health();
    let unlabelled =
        |name, help| page.gauge(name, &[], help).map(|it| it.with_label_values::<&str>(&[]));
    let server = &directory.server;
    unlabelled("agents", "Connected agents.")?.set(server.agent_streams.taken() as f64);
    unlabelled("cluster_servers", "The cluster's servers, or 0 for one alone.")?
        .set(server.servers.borrow().len() as f64);
    unlabelled("store_writable", "0 while the store takes no writes.")?
        .set(write_failure.is_none().into());
    unlabelled("etcd_not_compacted", "1 while etcd's history grows towards its quota.")?
        .set(not_compacted.is_some().into());
    unlabelled("connections", "Open connections from clients.")?
        .set(transport::OPEN.load(Relaxed) as f64);
    unlabelled("connections_max", "The most connections that the limit on open files allows.")?
        .set(transport::max_connections() as f64);
    let refused =
        page.counter("connections_refused_total", &[], "Connections closed at that bound.")?;
    refused.with_label_values::<&str>(&[]).inc_by(transport::REFUSED.load(Relaxed) as f64);
    Ok(())
}

/// Nothing here is by service, since instances make those names up.
fn add_registries(page: &Scrape, namespaces: &[Arc<Namespace>]) -> prometheus::Result<()> {
    let by = ["namespace"];
    let instances = page.gauge("instances", &["namespace", "status"], "Registered instances.")?;
    let late = page.gauge("instances_late", &by, "Instances whose renewal is overdue.")?;
    let stale = page.gauge("instances_stale", &by, "Instances kept past their lease.")?;
    let preserving = page.gauge("self_preservation", &by, "1 while eviction is paused.")?;
    let evictions = page.counter("evictions_total", &by, "Instances whose lease ran out.")?;
    for namespace in namespaces {
        let name = &*namespace.name;
        let (counts, health): (Vec<_>, _) = namespace.with_state(|state, _| {
            (state.registry.table.counts().collect(), state.registry.table.health())
        });
        for (status, count) in registry::Status::ALL.map(|it| (it, 0)).into_iter().chain(counts) {
            instances.with_label_values(&[name, status.as_str()]).set(count as f64);
        }
        late.with_label_values(&[name]).set(health.late as f64);
        stale.with_label_values(&[name]).set(health.stale as f64);
        preserving.with_label_values(&[name]).set(health.self_preservation.into());
        evictions.with_label_values(&[name]).inc_by(health.evictions as f64);
    }
    Ok(())
}

fn add_resources(page: &Scrape, resources: &[(&str, Status)]) -> prometheus::Result<()> {
    let by = |label| ["namespace", "resource", label];
    let states =
        page.gauge("breaker_state", &by("state"), "1 for the fleet's state, forces included.")?;
    let callers = page.gauge(
        "callers",
        &by("kind"),
        "All callers, those that suffer, and those open locally.",
    )?;
    let latency =
        page.gauge("latency_seconds", &by("percentile"), "Attempts' durations in the last 10 s.")?;
    let calls = page.counter("calls_total", &by("outcome"), "Attempts that ran.")?;
    let failures =
        page.counter("failures_total", &by("class"), "Failed attempts, by error class.")?;
    let slow = page.counter(
        "slow_calls_total",
        &by("")[..2],
        "Attempts that took longer than slow_call.",
    )?;
    let refused = page.counter("refusals_total", &by("guard"), "Attempts that a guard refused.")?;
    let shadowed = page.counter(
        "shadowed_total",
        &by("guard"),
        "Attempts that shadow mode would have stopped.",
    )?;

    for (namespace, status) in resources {
        let (with, total) = (|value| [*namespace, &*status.name, value], &status.total);
        for state in State::ALL {
            states.with_label_values(&with(state.as_str())).set((state == status.state).into());
        }
        for (kind, count) in [
            ("all", status.callers),
            ("suffering", status.suffering_now),
            ("locally_open", status.locally_open),
        ] {
            callers.with_label_values(&with(kind)).set(count as f64);
        }
        for (label, percent) in [("50", 50.0), ("90", 90.0), ("99", 99.0)] {
            if let Some(time) = status.recent.latency.percentile(percent) {
                latency.with_label_values(&with(label)).set(time.as_secs_f64());
            }
        }
        for (outcome, count) in
            [("success", total.successes), ("failure", total.failed()), ("ignored", total.ignored)]
        {
            calls.with_label_values(&with(outcome)).inc_by(count as f64);
        }
        for (nth, (class, count)) in total.failures.iter().enumerate() {
            failures
                .with_label_values(&with(if nth < MAX_CLASSES { class } else { "other" }))
                .inc_by(*count as f64);
        }
        slow.with_label_values(&with("")[..2]).inc_by(total.slow as f64);
        for kind in GuardKind::ALL.into_iter().filter(|&kind| kind != GuardKind::Injected) {
            if kind != GuardKind::Timeout {
                refused.with_label_values(&with(kind.as_str())).inc_by(total.refused[kind] as f64);
            }
            shadowed.with_label_values(&with(kind.as_str())).inc_by(total.shadowed[kind] as f64);
        }
    }
    Ok(())
}

/// Calls as their callers saw them end, where `add_resources` has attempts.
fn add_calls(page: &Scrape, resources: &[(&str, Status)]) -> prometheus::Result<()> {
    let by = ["namespace", "resource", "caller", "outcome"];
    let calls =
        page.counter("caller_calls_total", &by, "Calls after any retries, by calling service.")?;
    let retries =
        page.counter("retries_total", &by[..2], "Failed attempts that another followed.")?;
    for (namespace, status) in resources {
        let labels = [*namespace, &*status.name];
        retries.with_label_values(&labels).inc_by(status.total.retried as f64);
        for (service, total) in &status.by_service {
            for (outcome, count) in [
                ("success", total.succeeded),
                ("failure", total.failed),
                ("refused", total.refused),
            ] {
                calls
                    .with_label_values(&[labels[0], labels[1], service, outcome])
                    .inc_by(count as f64);
            }
        }
    }
    Ok(())
}

/// The agents' histograms have other bounds, so the counts are interpolated.
fn durations(resources: &[(&str, Status)]) -> Option<MetricFamily> {
    let metrics = resources.iter().map(|(namespace, status)| {
        let latency = &status.total.latency;
        let count = latency.buckets().fold(0, |sum: u64, (_, calls)| sum.saturating_add(calls));
        let buckets = BUCKETS.map(|bound| {
            let mut bucket = Bucket::default();
            let within = 1.0 - latency.part_above(Duration::from_secs_f64(bound));
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count((within * count as f64).round() as u64);
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.into());
        histogram.set_sample_count(count);
        histogram.set_sample_sum(latency.total_seconds() + 0.0);
        let labels =
            [("namespace", *namespace), ("resource", &status.name)].map(|(name, value)| {
                let mut label = LabelPair::default();
                label.set_name(name.to_owned());
                label.set_value(value.to_owned());
                label
            });
        let mut metric = Metric::from_label(labels.into());
        metric.set_histogram(histogram);
        metric
    });
    let mut family = MetricFamily::default();
    family.set_name("fuseboard_attempt_duration_seconds".to_owned());
    family.set_help("How long attempts took.".to_owned());
    family.set_field_type(MetricType::HISTOGRAM);
    family.set_metric(metrics.collect());
    (!resources.is_empty()).then_some(family)
}

/// What operators are trying.
fn add_trials(page: &Scrape, namespaces: &[Arc<Namespace>]) -> prometheus::Result<()> {
    let drills = page.gauge("drills", &["namespace"], "Drills that are on.")?;
    let rollout =
        page.gauge("rollout_running", &["namespace"], "1 while a canary has a change.")?;
    for namespace in namespaces {
        let labels = [&*namespace.name];
        namespace.with_state(|state, _| {
            drills.with_label_values(&labels).set(state.policies.drills.all().len() as f64);
            rollout.with_label_values(&labels).set(state.rollouts.running.is_some().into());
        });
    }
    Ok(())
}

/// Only resources with a throttle have these series, in the policy or in a caller.
fn add_throttles(page: &Scrape, resources: &[(&str, Status)]) -> prometheus::Result<()> {
    let by = ["namespace", "resource", "priority"];
    let wanted = page.counter("throttle_wanted_total", &by, "Attempts that met a throttle.")?;
    let admitted =
        page.counter("throttle_admitted_total", &by, "Attempts that a throttle let through.")?;
    let gauge = |name, help| page.gauge(name, &by[..2], help);
    let level = gauge("throttle_level", "The fleet throttle's level, from 0 to 4, which is all.")?;
    let limit = gauge("throttle_limit", "The most calls a second that the fleet throttle admits.")?;
    let capacity = gauge("throttle_capacity", "Calls a second that the dependency can serve.")?;

    for (namespace, status) in resources {
        let (labels, total) = ([*namespace, &*status.name], &status.total.admissions);
        if status.throttle_rules.is_some() || *total != Admissions::default() {
            for tier in Tier::ALL {
                let labels = [labels[0], labels[1], tier.as_str()];
                wanted.with_label_values(&labels).inc_by(total.wanted[tier as usize] as f64);
                admitted.with_label_values(&labels).inc_by(total.admitted[tier as usize] as f64);
            }
        }
        let Some(found) = status.throttle else { continue };
        level.with_label_values(&labels).set(found.level.unwrap_or(Level::FULL).get());
        for (gauge, rate) in [(&limit, found.limit), (&capacity, found.capacity)] {
            if let Some(rate) = rate {
                gauge.with_label_values(&labels).set(rate);
            }
        }
    }
    Ok(())
}
