//! `fuseboard watch` and `events`: changes of state, as they happen and afterwards.
//!
//! A watch is left running through an incident, so it outlives a restart of the server, and says
//! so whenever it may have missed something.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::time::{Duration, SystemTime};

use fuseboard_proto::v1::watch_response::{Kind, Snapshot};
use fuseboard_proto::v1::{Cause, EventsRequest, ResourceStatus, State, StateEvent, WatchRequest};
use serde_json::json;

use crate::cli::connection::{CommonOptions, Connection, RequestError};
use crate::cli::output::{self, Escaped, Output};
use crate::cli::{queries, resources, values};
use crate::describe::{self, why};
use crate::words::enum_value;

const RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// A longer name overflows its column, and does not widen it.
const MAX_NAME_WIDTH: usize = 40;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard watch
  fuseboard watch payments -o json")]
pub(crate) struct WatchArgs {
    /// Only this name and those below it
    #[arg(value_parser = values::name)]
    resource: Option<String>,
    #[command(flatten)]
    common: CommonOptions,
}

pub(crate) async fn watch(args: WatchArgs) -> anyhow::Result<()> {
    let mut server = args.common.connect().await?;
    let mut watch = EventPrinter::new(args.common.output, args.resource.unwrap_or_default());
    loop {
        let Err(error) = watch.follow(&server).await;
        if !matches!(error.downcast_ref(), Some(RequestError::Indeterminate(_))) {
            return Err(error);
        }
        if watch.connected.replace(false) != Some(false) {
            output::warnf!("{error}; trying again");
        }
        server = loop {
            tokio::time::sleep(RECONNECT_DELAY).await;
            if let Ok(server) = args.common.connect().await {
                break server;
            }
        };
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard events
  fuseboard events payments --since 2h -o json")]
pub(crate) struct EventsArgs {
    /// Only this name and those below it
    #[arg(value_parser = values::name)]
    resource: Option<String>,
    /// Only those of the last so long, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    since: Option<Duration>,
    /// At most so many, the newest [default: 100, or all with --since]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    #[command(flatten)]
    common: CommonOptions,
}

pub(crate) async fn events(args: EventsArgs) -> anyhow::Result<()> {
    let server = args.common.connect().await?;
    let default = if args.since.is_some() { usize::MAX } else { 100 };
    let limit = args.limit.map_or(default, NonZeroUsize::get);
    let from = args.since.and_then(|since| SystemTime::now().checked_sub(since));
    let resource = args.resource.unwrap_or_default();
    let mut request =
        EventsRequest { namespace: server.namespace.clone(), resource, ..Default::default() };
    let mut events = Vec::new();
    loop {
        let page = server.read(server.states().events(request.clone())).await?;
        let offered = events.len() + page.events.len();
        events.extend(
            page.events.into_iter().take_while(|event| values::system_time(event.at) >= from),
        );
        // Pages run from newest to oldest, so one that --since cut short is the last.
        if page.next_page_token.is_empty() || events.len() < offered || events.len() > limit {
            break;
        }
        request.page_token = page.next_page_token;
    }
    if events.is_empty() {
        output::notef!("There are no such events in the namespace `{}`.", server.namespace);
        queries::warn_of_unknown_namespace(&server).await;
    } else if events.len() > limit {
        output::notef!("These are the newest {limit}; --limit or --since shows more.");
        events.truncate(limit);
    }
    let mut lines = EventPrinter::new(args.common.output, request.resource);
    events.iter().for_each(|event| lines.widen_name_column(&event.resource));
    events.iter().rev().try_for_each(|event| lines.event(event))
}

struct EventPrinter {
    output: Output,
    resource: String,
    /// `None` before the first stream.
    connected: Option<bool>,
    name_width: usize,
    /// Resources whose last line was not `closed`: at most those of one namespace.
    not_closed: BTreeSet<String>,
}

impl EventPrinter {
    fn new(output: Output, resource: String) -> Self {
        Self { output, resource, connected: None, name_width: 0, not_closed: BTreeSet::new() }
    }

    async fn follow(&mut self, server: &Connection) -> anyhow::Result<Infallible> {
        let request =
            WatchRequest { namespace: server.namespace.clone(), resource: self.resource.clone() };
        let mut stream = server.read(server.states().watch(request)).await?;
        let mut resources = Vec::new();
        loop {
            let message = stream.message().await.map_err(|status| server.failure(&status))?;
            match message.ok_or_else(|| server.lost("it ended the watch"))?.kind {
                Some(Kind::Snapshot(Snapshot { resources: part, more, resync })) => {
                    resources.extend(part);
                    if !more {
                        self.announce(server, resync);
                        if resources.is_empty() {
                            output::note(queries::describe_unknown(server, &self.resource).await);
                        }
                        self.snapshot(std::mem::take(&mut resources))?;
                    }
                }
                Some(Kind::Event(event)) => self.event(&event)?,
                None => {}
            }
        }
    }

    fn announce(&mut self, server: &Connection, resync: bool) {
        let Connection { address, namespace, .. } = server;
        match self.connected.replace(true) {
            _ if resync => output::warn("fell behind and missed changes; the states now are:"),
            None => output::notef!("Watching the namespace `{namespace}` at {address}."),
            Some(_) => output::notef!("Back with {address}. Changes meanwhile are not shown."),
        }
    }

    fn snapshot(&mut self, mut resources: Vec<ResourceStatus>) -> anyhow::Result<()> {
        // A resource that the server forgot in the gap would otherwise look open for ever.
        let mut gone = std::mem::take(&mut self.not_closed);
        for status in &resources {
            gone.remove(&status.name);
            self.widen_name_column(&status.name);
        }
        let closed =
            |name| ResourceStatus { name, state: State::Closed.into(), ..Default::default() };
        resources.extend(gone.into_iter().map(closed));
        let now = SystemTime::now();
        resources.iter().try_for_each(|status| {
            let mut details = json!({"snapshot": true});
            if let Some(throttle) = &status.throttle {
                details["throttle"] = resources::throttle_view(throttle);
            }
            self.line(
                now,
                &status.name,
                status.state(),
                details,
                &describe::notes(status).join("; "),
            )
        })
    }

    fn event(&mut self, event: &StateEvent) -> anyhow::Result<()> {
        let mut details = json!({
            "snapshot": false,
            "previous": values::state(event.previous()),
            "cause": enum_value(event.cause().as_str_name()),
        });
        if let Some(evidence) = &event.evidence {
            let window = evidence.window.unwrap_or_default();
            details["evidence"] = json!({
                "calls": window.calls,
                "failures": window.failures,
                "slow": window.slow,
                "callers": evidence.callers,
                "suffering": evidence.suffering,
                "failure_rate": evidence.failure_rate,
            });
        }
        if let Some(throttle) = &event.throttle {
            details["throttle"] = resources::throttle_view(throttle);
        }
        if let Some(change) = &event.change {
            let at = values::system_time(change.at).map(values::timestamp);
            details["change"] = json!({"revision": change.revision, "who": change.who, "at": at});
        }
        if event.rounds > 0 {
            details["rounds"] = json!(event.rounds);
        }
        details["why"] = json!(why(event));
        if matches!(event.cause(), Cause::Forced | Cause::Reset) || !event.detail.is_empty() {
            details["who"] = json!(event.who);
            details["message"] = json!(event.message);
        }
        let at = values::system_time(event.at).unwrap_or_else(SystemTime::now);
        self.widen_name_column(&event.resource);
        self.line(at, &event.resource, event.state(), details, &why(event))
    }

    fn widen_name_column(&mut self, name: &str) {
        self.name_width = self.name_width.max(name.chars().count().min(MAX_NAME_WIDTH));
    }

    fn line(
        &mut self,
        at: SystemTime,
        resource: &str,
        state: State,
        details: serde_json::Value,
        why: &str,
    ) -> anyhow::Result<()> {
        if state == State::Closed {
            self.not_closed.remove(resource);
        } else {
            self.not_closed.insert(resource.to_owned());
        }
        let (at, state, width) = (&values::timestamp(at), values::state(state), self.name_width);
        let mut view = json!({"resource": resource, "state": state, "at": at});
        for (key, value) in details.as_object().into_iter().flatten() {
            view[key] = value.clone();
        }
        self.output.print_item(&view, || {
            let line = format!("{at}  {resource:width$}  {state:11}  {why}");
            Escaped(line.trim_end()).to_string()
        })
    }
}
