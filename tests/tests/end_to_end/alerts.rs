//! Alerts see what the agents' guards refuse.

use fuseboard::{Options, Receiver};
use fuseboard_agent::{Guard, State};
use fuseboard_proto::v1::alerts_client::AlertsClient;
use fuseboard_proto::v1::{Incident, ListAlertsRequest};
use fuseboard_tests::{Plane, until};

/// The policy and the rules of the manual.
const MANUAL: &str = r#"
policies:
  payments: { timeout: 2s, breaker: { failure_rate: 25, open_for: 10s } }
alerts:
  errors:
    resource: payments
    errors: { more_than: 100, within: 1m, classes: ["http.5*"] }
    notify: [ops]
  open: { resource: "*", state: open, notify: [ops] }
"#;

/// A server with this file, and a receiver `ops` that takes every message.
async fn plane(file: &str) -> Plane {
    let plane = Plane::start_with(|options: Options| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}/hook", listener.local_addr().unwrap());
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        let routes = axum::Router::new().fallback(async |_: String| ());
        tokio::spawn(axum::serve(listener, routes).into_future());
        options.receiver("ops", Receiver::webhook(&url).unwrap())
    })
    .await;
    plane.apply(file).await;
    plane
}

async fn incidents(plane: &Plane) -> Vec<Incident> {
    let list = AlertsClient::new(plane.channel()).list(ListAlertsRequest::default()).await;
    list.unwrap().into_inner().incidents
}

fn call(guard: &Guard, works: bool) {
    if let Ok(permit) = guard.try_acquire() {
        if works { permit.success() } else { permit.failure("http.503") }
    }
}

/// Fails every call until both rules fire, with far more errors than the breakers let through.
async fn outage(file: &str, callers: usize) {
    let plane = plane(file).await;
    let mut agents = Vec::new();
    for _ in 0..callers {
        agents.push(plane.agent("checkout").await);
    }
    let guards: Vec<_> = agents.iter().map(|agent| agent.guard("payments").unwrap()).collect();
    until("both rules fire", async || {
        guards.iter().for_each(|guard| call(guard, false));
        let all = incidents(&plane).await;
        all.len() == 2 && all[0].errors > 300
    })
    .await;
    for incident in incidents(&plane).await {
        assert!(!incident.recovering && incident.resource == "payments", "{incident:?}");
        assert_eq!(incident.classes.iter().map(|it| &it.name).collect::<Vec<_>>(), ["http.503"]);
    }

    plane.reset("payments").await;
    until("the breaker's incident waits to end", async || {
        guards.iter().for_each(|guard| call(guard, true));
        incidents(&plane).await[1].recovering
    })
    .await;
}

#[tokio::test]
async fn an_outage_behind_the_fleets_breaker_fires_the_manuals_rules() {
    outage(MANUAL, 3).await;
}

#[tokio::test]
async fn an_outage_with_one_caller_fires_the_manuals_rules() {
    outage(MANUAL, 1).await;
}

#[tokio::test]
async fn an_outage_behind_breakers_with_agent_scope_fires_the_manuals_rules() {
    outage(&MANUAL.replace("open_for", "scope: agent, open_for"), 3).await;
}

#[tokio::test]
async fn one_sick_caller_beside_a_healthy_one_has_errors_but_no_open_resource() {
    let plane = plane(MANUAL).await;
    let agents = [plane.agent("sick").await, plane.agent("healthy").await];
    let [sick, healthy] = agents.each_ref().map(|agent| agent.guard("payments").unwrap());
    until("the server knows both", async || plane.status("payments").await.callers == 2).await;
    // A later resource with the sick caller alone shows when an alert for the first would be due.
    let alone = agents[0].guard("payments/Refund").unwrap();
    let open = async || {
        let all = incidents(&plane).await.into_iter();
        all.filter(|it| it.rule == "open").map(|it| it.resource).collect::<Vec<_>>()
    };
    until("a resource is open", async || {
        call(&healthy, true);
        call(&sick, false);
        call(&alone, false);
        !open().await.is_empty()
    })
    .await;
    assert_ne!(sick.state(), State::Closed);
    assert_eq!(open().await, ["payments/Refund"]);
    assert_eq!(incidents(&plane).await[0].rule, "errors");
}

#[tokio::test]
async fn a_rate_limit_with_the_wrong_unit_fires_a_refused_rule() {
    let plane = plane(
        "
policies:
  search: { rate_limit: { limit: 50, per: 1h, scope: agent } }
alerts:
  refusals: { resource: search, refused: { percent: 20, within: 1m }, notify: [ops] }
  errors: { resource: search, errors: { more_than: 0, within: 1m }, notify: [ops] }",
    )
    .await;
    let agent = plane.agent("web").await;
    let guard = agent.guard("search").unwrap();
    (0..900).for_each(|_| call(&guard, true));
    until("a rule fires", async || !incidents(&plane).await.is_empty()).await;
    let [incident] = &incidents(&plane).await[..] else { panic!("a refusal counted as an error") };
    assert_eq!(incident.condition, "at least 20% of calls refused within 1m");
    assert_eq!((&*incident.classes[0].name, &*incident.services[0].name), ("rate_limit", "web"));
}
