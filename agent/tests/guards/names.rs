//! Names, their limits, and mistakes in setting an agent up.

use std::collections::HashSet;
use std::time::Duration;

use fuseboard_agent::{Agent, Forced, State};

#[test]
fn names_past_the_limit_share_a_guard_and_one_with_a_policy_still_trips() {
    let agent =
        Agent::local("policies: { '*': { breaker: { minimum_calls: 1 } }, payments: {} }").unwrap();
    let name_of = |n| agent.guard(&format!("/orders/{n}")).unwrap().name().to_owned();
    let names: HashSet<_> = (1..=100_000).map(name_of).collect();
    assert_eq!(names.len(), 2_001);

    let overflow = agent.guard("/orders/100000").unwrap();
    let payments = agent.guard("payments").unwrap();
    overflow.try_acquire().unwrap().failure("error");
    payments.try_acquire().unwrap().failure("error");
    assert_eq!((overflow.name(), overflow.state()), ("(overflow)", State::Closed));
    assert_eq!((payments.name(), payments.state()), ("payments", State::Open));
}

fn fill(agent: &Agent) {
    (0..2_000).for_each(|n| drop(agent.guard(&format!("orders/{n}"))));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_does_not_fit_shares_the_guard_of_its_nearest_parent() {
    let agent = Agent::local("policies: { payments: { timeout: 1s } }").unwrap();
    fill(&agent);
    let names = ["payments/x/y", "orders/7/lines", "stock/1"];
    let [payments, order, stock] = names.map(|name| agent.guard(name).unwrap());
    assert_eq!(
        [payments.name(), order.name(), stock.name()],
        ["payments", "orders/7", "(overflow)"]
    );
    let hung = payments.call(std::future::pending::<Result<(), ()>>()).await;
    assert!(matches!(hung, Err(fuseboard_agent::Error::Timeout(_))));
}

#[tokio::test(start_paused = true)]
async fn idle_guards_make_room_unless_they_are_held_or_still_decide_calls() {
    let agent = Agent::local(
        "policies: { db: { breaker: { minimum_calls: 1, open_for: 1h } },
                     mail: { rate_limit: { limit: 1, per: 1h, scope: agent } } }",
    )
    .unwrap();
    let guard = |name: &str| agent.guard(name).unwrap();
    let held = guard("held");
    guard("db/open").try_acquire().unwrap().failure("error");
    guard("db/forced").set_override(Some(Forced::Open));
    guard("mail/spent").try_acquire().unwrap().success();
    fill(&agent);
    assert_eq!(guard("db/new").name(), "db");

    tokio::time::advance(Duration::from_secs(600)).await;
    let own = |n: &u32| guard(&format!("db/{n}")).name() != "db";
    assert_eq!((0..2_000).filter(own).count(), 2_000 - 4);
    held.set_override(Some(Forced::Open));
    for name in ["held", "db/open", "db/forced", "mail/spent"] {
        assert_eq!(guard(name).name(), name);
        assert!(guard(name).try_acquire().is_err(), "{name}");
    }
}

#[cfg(feature = "tower")]
#[tokio::test]
async fn an_invalid_name_in_a_layer_gets_the_breaker_of_its_parent() {
    use tower::{Layer, ServiceExt, service_fn};

    let agent = Agent::local("policies: { db: { breaker: { minimum_calls: 1 } } }").unwrap();
    let layer = fuseboard_agent::layer::GuardLayer::new(&agent, "db/shard\n");
    let failing = service_fn(|()| std::future::ready(Err::<(), _>(std::io::Error::other("down"))));
    assert!(layer.layer(failing).oneshot(()).await.is_err());
    assert_eq!(agent.guard("db").unwrap().state(), State::Open);
}

#[test]
fn each_name_under_one_policy_has_its_own_breaker() {
    let agent = Agent::local("policies: { db: { breaker: { minimum_calls: 1 } } }").unwrap();
    for name in ["db/shard-7", "cache"] {
        agent.guard(name).unwrap().try_acquire().unwrap().failure("error");
    }
    let states =
        ["db/shard-7", "db/shard-8", "db", "cache"].map(|name| agent.guard(name).unwrap().state());
    assert_eq!(states, [State::Open, State::Closed, State::Closed, State::Closed]);
}

#[test]
fn a_mistake_in_setup_names_its_cause() {
    let builder = |service| Agent::builder(service).server("ftp://nowhere.invalid");
    let errors = [
        (
            builder("shop").start().unwrap_err(),
            "\"ftp://nowhere.invalid\" is not a server's address",
        ),
        (builder("shop").namespace("").start().unwrap_err(), "cannot name the namespace"),
        (Agent::local("policies:\n  db:\n    timeuot: 1s").unwrap_err(), "`timeout`"),
        (
            Agent::local("policies: {}").unwrap().guard("a\nb").unwrap_err(),
            "\"a\\nb\" cannot name the resource",
        ),
    ];
    for (error, cause) in errors {
        assert!(error.to_string().contains(cause), "{error}");
    }
}
