//! Policies reach running agents, and stay when the server does not.

use std::future::pending;
use std::time::Duration;

use fuseboard_agent::{Agent, Error, Event, State};
use fuseboard_proto::v1;
use fuseboard_tests::{Plane, soon, until};

/// The timeout that an agent's guard really applies.
async fn timeout_of(agent: &Agent, resource: &str) -> Duration {
    match soon(
        "the call times out",
        agent.guard(resource).unwrap().call(pending::<Result<(), ()>>()),
    )
    .await
    {
        Err(Error::Timeout(timeout)) => timeout.limit(),
        other => panic!("{other:?}"),
    }
}

async fn has(agent: &Agent, revision: u64) {
    until("the agent has the revision", async || agent.revision() == Some(revision)).await;
}

#[tokio::test]
async fn a_change_reaches_running_agents_with_each_callers_own_values() {
    let plane = Plane::start().await;
    plane.apply("policies: { db: { timeout: 3ms } }").await;
    let (shop, batch) = (plane.agent("shop").await, plane.agent("batch").await);
    assert_eq!(timeout_of(&batch, "db/orders").await.as_millis(), 3);

    let revision = plane
        .apply("policies: { db: { timeout: 5ms, callers: { batch: { timeout: 9ms } } } }")
        .await;
    for (agent, millis) in [(&shop, 5), (&batch, 9)] {
        has(agent, revision).await;
        assert_eq!(timeout_of(agent, "db/orders").await.as_millis(), millis);
    }
    until("both have acknowledged", async || {
        plane.agents().await.iter().all(|it| it.revision == revision)
    })
    .await;
}

#[tokio::test]
async fn an_agent_works_before_during_and_after_the_server() {
    let mut plane = Plane::start().await;
    let revision = plane.apply("policies: { db: { timeout: 7ms } }").await;
    plane.force("mail", v1::State::ForcedOpen, None).await;
    plane.stop().await;
    let folder = tempfile::tempdir().unwrap();
    let builder = plane.builder("shop").defaults("policies: { db: { timeout: 2ms } }");
    let cached = builder.clone().cache_file(folder.path().join("shop.cache"));

    let agent = cached.clone().start().unwrap();
    assert_eq!(timeout_of(&agent, "db").await.as_millis(), 2);
    plane.restart().await;
    has(&agent, revision).await;
    plane.stop().await;
    until("the agent has lost the server", async || !agent.is_connected()).await;
    assert!((0..100).all(|_| agent.guard("db").unwrap().try_acquire().is_ok()));
    assert_eq!(timeout_of(&agent, "db").await.as_millis(), 7);
    agent.shutdown().await;

    let restarted = cached.start().unwrap();
    assert_eq!(timeout_of(&restarted, "db").await.as_millis(), 7);
    assert_eq!(restarted.guard("mail").unwrap().state(), State::ForcedOpen);
    assert_eq!(timeout_of(&builder.start().unwrap(), "db").await.as_millis(), 2);
}

#[tokio::test]
async fn a_revision_that_breaks_the_defaults_is_refused_once_and_the_next_applies() {
    let plane = Plane::start().await;
    let good = plane.apply("policies: { db: { timeout: 3ms } }").await;
    let defaults = "policies:
      db: { rate_limit: { limit: 900, per: 1s, scope: agent } }
      db/orders: { rate_limit: { limit: 500 } }";
    let agent = plane.builder("shop").defaults(defaults).start().unwrap();
    soon("the agent is ready", agent.ready()).await;
    let mut events = agent.events();

    let bad = plane.apply("policies: { db: { timeout: 4ms, rate_limit: off } }").await;
    until("the operator sees why", async || {
        let refused = plane.agents().await.remove(0).refused;
        refused.is_some_and(|ack| ack.revision == bad && ack.refusal.contains("db/orders"))
    })
    .await;
    assert_eq!((agent.revision(), timeout_of(&agent, "db").await.as_millis()), (Some(good), 3));

    let next = plane.apply("policies: { db: { timeout: 5ms } }").await;
    has(&agent, next).await;
    assert!(
        matches!(events.recv().await, Some(Event::PoliciesRefused { revision, .. }) if revision == bad)
    );
    assert!(
        matches!(events.recv().await, Some(Event::PoliciesApplied { revision, .. }) if revision == next)
    );
}

#[tokio::test]
async fn a_snapshot_of_many_chunks_arrives_whole() {
    let plane = Plane::start().await;
    let policy = |n| format!("  {n:0>190}: {{ timeout: 1ms, idempotent: [{n:x>100}] }}\n");
    let revision =
        plane.apply(&format!("policies:\n{}", (0..4_000).map(policy).collect::<String>())).await;
    let agent = plane.agent("shop").await;
    assert_eq!(agent.revision(), Some(revision));
    for n in [0, 2_000, 3_999] {
        assert_eq!(timeout_of(&agent, &format!("{n:0>190}")).await.as_millis(), 1);
    }
}

#[tokio::test]
async fn revisions_go_on_rising_after_a_restart_and_another_store_with_a_later_change_wins() {
    let mut plane = Plane::start().await;
    plane.apply("policies: { db: { timeout: 1ms } }").await;
    let before = plane.apply("policies: { db: { timeout: 2ms } }").await;
    let agent = plane.agent("shop").await;
    plane.restart().await;
    let after = plane.apply("policies: { db: { timeout: 3ms } }").await;
    assert!(after > before);
    has(&agent, after).await;

    let other = Plane::start().await;
    let first = other.apply("policies: { db: { timeout: 4ms } }").await;
    plane.relay.point_at(Some(other.addr()));
    has(&agent, first).await;
    assert_eq!(timeout_of(&agent, "db").await.as_millis(), 4);
}

#[tokio::test]
async fn another_store_that_was_last_changed_long_ago_is_refused() {
    let (forgotten, plane) = (Plane::start().await, Plane::start().await);
    forgotten.apply("policies: { db: { timeout: 1ms } }").await;
    plane.apply("policies: { db: { timeout: 2ms } }").await;
    let agent = plane.agent("shop").await;
    plane.relay.point_at(Some(forgotten.addr()));
    until("the operator sees why", async || {
        let refused = forgotten.agents().await.pop().and_then(|agent| agent.refused);
        refused.is_some_and(|ack| ack.refusal.contains("another, older store"))
    })
    .await;
    assert_eq!(timeout_of(&agent, "db").await.as_millis(), 2);

    plane.relay.point_at(Some(plane.addr()));
    has(&agent, plane.apply("policies: { db: { timeout: 3ms } }").await).await;
}
