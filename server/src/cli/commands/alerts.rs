//! `fuseboard alerts`: what is firing, what has ended, and whether the receivers have heard of it.

use std::collections::BTreeSet;

use fuseboard_proto::v1::incident::delivery::State;
use fuseboard_proto::v1::incident::{Delivery, Tally};
use fuseboard_proto::v1::{Incident, ListAlertsRequest, ReceiverStatus, TestReceiverRequest};
use serde_json::{Value, json};

use crate::cli::connection::CommonOptions;
use crate::cli::output;
use crate::cli::queries;
use crate::cli::values::{self, or_dash};
use crate::words::count;

/// The most ended incidents in the tables, apart from those with a message that waits.
const RECENT_ROWS: usize = 10;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard alerts
  fuseboard alerts --test ops")]
pub(crate) struct Args {
    /// Send a test message to this receiver instead, and say whether it was taken
    #[arg(long, value_name = "RECEIVER", value_parser = values::name)]
    test: Option<String>,
    #[command(flatten)]
    common: CommonOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = args.common.connect().await?;
    let namespace = server.namespace.clone();
    if let Some(receiver) = args.test {
        let request = TestReceiverRequest { namespace, receiver: receiver.clone() };
        server.read(server.alerts().test(request)).await?;
        let view = json!({"receiver": receiver, "delivered": true});
        return args.common.output.print(&view, || format!("`{receiver}` took the test message."));
    }
    let mut request = ListAlertsRequest { namespace, ..Default::default() };
    let mut incidents = Vec::new();
    let (rules, receivers, recent) = loop {
        let page = server.read(server.alerts().list(request.clone())).await?;
        incidents.extend(page.incidents);
        if page.next_page_token.is_empty() {
            break (page.rules, page.receivers, page.recent);
        }
        request.page_token = page.next_page_token;
    };
    if incidents.is_empty() {
        let rules = count(rules, "alert rule", "alert rules");
        output::notef!("Nothing is firing. The namespace `{}` has {rules}.", server.namespace);
        queries::warn_of_unknown_namespace(&server).await;
    }
    receivers.iter().for_each(warn_of_failed_deliveries);
    warn_of_missing_receivers(incidents.iter().chain(&recent), &receivers);
    let view = json!({
        "alerts": incidents.iter().map(view).collect::<Vec<_>>(),
        "recent": recent.iter().map(view).collect::<Vec<_>>(),
        "rules": rules,
        "receivers": receivers.iter().map(receiver_view).collect::<Vec<_>>(),
    });
    args.common.output.print(&view, || text(&incidents, &recent))
}

fn warn_of_failed_deliveries(receiver: &ReceiverStatus) {
    let ReceiverStatus { name, pending, dropped, last_error, .. } = receiver;
    if !last_error.is_empty() {
        let waiting = count(*pending, "alert waits", "alerts wait");
        output::warnf!("the latest post to `{name}` failed, and {waiting}: {last_error}");
    }
    if *dropped > 0 {
        output::warnf!("`{name}` never got {}", count(*dropped, "alert", "alerts"));
    }
}

/// A rule outlives its receiver when the server is restarted with another configuration.
fn warn_of_missing_receivers<'a>(
    incidents: impl Iterator<Item = &'a Incident>,
    receivers: &[ReceiverStatus],
) {
    let owed = incidents.filter(|incident| incident.ended_at.is_none() || is_waiting(incident));
    let named: BTreeSet<_> = owed.flat_map(|incident| &incident.notify).collect();
    for name in named.into_iter().filter(|name| receivers.iter().all(|it| it.name != **name)) {
        output::warnf!(
            "alerts for `{name}` wait: the server has no such receiver; \
             name it in the file for `serve --config`"
        );
    }
}

fn is_waiting(incident: &Incident) -> bool {
    incident.deliveries.iter().any(|delivery| delivery.state() == State::Waiting)
}

fn status(incident: &Incident) -> &'static str {
    match incident.ended_at {
        Some(_) if incident.withdrawn => "withdrawn",
        Some(_) => "recovered",
        None if incident.recovering => "recovering",
        None => "firing",
    }
}

fn delivery_state(delivery: &Delivery) -> &'static str {
    match delivery.state() {
        State::Waiting => "waiting",
        State::Taken => "taken",
        State::GivenUp => "given_up",
        State::Unspecified => "unknown",
    }
}

fn view(incident: &Incident) -> Value {
    let tallies = |tallies: &[Tally]| -> Vec<Value> {
        tallies.iter().map(|tally| json!({"name": tally.name, "errors": tally.errors})).collect()
    };
    json!({
        "rule": incident.rule,
        "resource": incident.resource,
        "status": status(incident),
        "condition": incident.condition,
        "since": values::system_time(incident.since).map(values::timestamp),
        "ended_at": values::system_time(incident.ended_at).map(values::timestamp),
        "errors": incident.errors,
        "classes": tallies(&incident.classes),
        "services": tallies(&incident.services),
        "resources": tallies(&incident.resources),
        "notify": incident.notify,
        "notices": incident.notices,
        "deliveries": incident.deliveries.iter().map(delivery_view).collect::<Vec<_>>(),
    })
}

fn delivery_view(delivery: &Delivery) -> Value {
    json!({
        "receiver": delivery.receiver,
        "event": delivery.event,
        "state": delivery_state(delivery),
        "at": values::system_time(delivery.at).map(values::timestamp),
        "error": Some(&delivery.error).filter(|error| !error.is_empty()),
    })
}

fn receiver_view(receiver: &ReceiverStatus) -> Value {
    json!({
        "name": receiver.name,
        "kind": receiver.kind,
        "pending": receiver.pending,
        "dropped": receiver.dropped,
        "last_error": Some(&receiver.last_error).filter(|error| !error.is_empty()),
    })
}

fn text(incidents: &[Incident], recent: &[Incident]) -> String {
    let shown: Vec<_> = (recent.iter().enumerate())
        .filter_map(|(nth, it)| (nth < RECENT_ROWS || is_waiting(it)).then_some(it))
        .collect();
    let ended = match shown.len() {
        all if all == recent.len() => "Ended:\n".to_owned(),
        some => format!("Ended ({some} of {}; `-o json` has all):\n", recent.len()),
    };
    let sections = [
        ("", lasting_table(incidents)),
        (&*ended, recent_table(&shown)),
        ("Deliveries:\n", deliveries_table(incidents.iter().chain(shown))),
    ];
    let sections = sections.into_iter().filter(|(_, table)| !table.is_empty());
    sections.map(|(title, table)| format!("{title}{table}")).collect::<Vec<_>>().join("\n\n")
}

fn lasting_table(incidents: &[Incident]) -> String {
    output::table(
        ["RULE", "RESOURCE", "STATUS", "STARTED", "ERRORS", "CLASSES", "SERVICES", "CONDITION"],
        incidents.iter().map(|incident| {
            [
                incident.rule.clone(),
                incident.resource.clone(),
                status(incident).to_owned(),
                age(incident.since),
                incident.errors.to_string(),
                names(&incident.classes),
                names(&incident.services),
                condition(incident),
            ]
        }),
    )
}

fn recent_table(incidents: &[&Incident]) -> String {
    output::table(
        ["RULE", "RESOURCE", "STATUS", "STARTED", "ENDED", "ERRORS", "CLASSES", "CONDITION"],
        incidents.iter().map(|incident| {
            [
                incident.rule.clone(),
                incident.resource.clone(),
                status(incident).to_owned(),
                age(incident.since),
                age(incident.ended_at),
                incident.errors.to_string(),
                names(&incident.classes),
                condition(incident),
            ]
        }),
    )
}

fn deliveries_table<'a>(incidents: impl Iterator<Item = &'a Incident>) -> String {
    let row = |incident: &Incident, delivery: &Delivery| {
        [
            incident.rule.clone(),
            incident.resource.clone(),
            age(incident.since),
            delivery.event.clone(),
            delivery.receiver.clone(),
            delivery_state(delivery).replace('_', " "),
            age(delivery.at),
            or_dash(Some(delivery.error.clone())),
        ]
    };
    output::table(
        ["RULE", "RESOURCE", "STARTED", "MESSAGE", "RECEIVER", "STATE", "SINCE", "ERROR"],
        incidents.flat_map(|it| it.deliveries.iter().map(move |delivery| row(it, delivery))),
    )
}

fn age(at: Option<prost_types::Timestamp>) -> String {
    values::age(values::system_time(at))
}

fn names(tallies: &[Tally]) -> String {
    let names: Vec<_> = tallies.iter().take(3).map(|tally| &*tally.name).collect();
    or_dash(Some(names.join(", ")))
}

fn condition(incident: &Incident) -> String {
    [std::slice::from_ref(&incident.condition), &incident.notices].concat().join("; ")
}
