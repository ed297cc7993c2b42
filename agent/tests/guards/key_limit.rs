//! Limits for each key, and calls with a cost.

use std::future::ready;

use fuseboard_agent::layer::GuardLayer;
use fuseboard_agent::{Error, Guard, GuardKind, Key, Outcome, Priority};
use futures_util::future::join_all;
use tokio::time::advance;
use tower::{Layer, ServiceExt};

use crate::rig::{Backend, file, guarded, ms, refused_by, room};

const TEN: &str = "key_limit: { limit: 10, per: 10s, scope: agent }";

/// How many calls of this key go at once, up to 10,000.
fn left(guard: &Guard, key: impl AsRef<[u8]>) -> usize {
    let take = || guard.permit().key(&key).try_acquire().map(|permit| permit.success());
    (0..10_000).take_while(|_| take().is_ok()).count()
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_limit_or_its_override() {
    let (_, db) = guarded(&TEN.replace("agent", "agent, overrides: { acme: 30 }"));
    assert_eq!(["acme", "globex", "Globex"].map(|key| left(&db, key)), [30, 10, 10]);
    let refusal = db.permit().key("globex").try_acquire().unwrap_err();
    assert_eq!(refusal.guard(), GuardKind::KeyLimit);
    assert!((ms(999)..=ms(1_001)).contains(&refusal.retry_after().unwrap()));
    advance(ms(2_000)).await;
    assert_eq!(["acme", "globex"].map(|key| left(&db, key)), [6, 2]);
}

#[tokio::test(start_paused = true)]
async fn calls_without_a_key_share_one() {
    let (_, db) = guarded(TEN);
    assert_eq!((room(&db), left(&db, ""), left(&db, "acme")), (10, 0, 10));
}

#[tokio::test(start_paused = true)]
async fn a_key_may_be_any_bytes_of_any_length() {
    let (_, db) = guarded(TEN);
    let long = |last: u8| [&[0xff; 1 << 20][..], &[last]].concat();
    assert_eq!([long(0), long(1), long(0), vec![0]].map(|key| left(&db, key)), [10, 10, 0, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_real_cost_is_given_back_or_owed_to_both_limits() {
    for (real, key_left, all_left) in [(2, 8, 48), (8, 2, 42), (30, 0, 20)] {
        for (key, expected) in [("acme", key_left), ("globex", all_left.min(10))] {
            let (_, db) =
                guarded(&format!("{TEN}, rate_limit: {{ limit: 100, per: 10s, scope: agent }}"));
            let call = db.call(ready(Ok::<_, ()>(real))).key("acme").cost(5);
            call.classify(|result| Outcome::success().cost(result.unwrap())).await.unwrap();
            assert_eq!(left(&db, key), expected, "{real} {key}");
            let others: usize = (0..10u8).map(|other| left(&db, [other])).sum();
            assert_eq!(expected + others, all_left, "{real} {key}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_debt_is_paid_before_the_next_call_and_no_call_owes_more_than_the_limit() {
    let (_, db) = guarded(TEN);
    let permits =
        [5, 10, u32::MAX].map(|real| (db.permit().key("acme").try_acquire().unwrap(), real));
    for (mut permit, real) in permits {
        permit.settle(real);
        permit.success();
    }
    advance(ms(15_000)).await;
    assert_eq!(left(&db, "acme"), 0);
    advance(ms(1_001)).await;
    assert_eq!(left(&db, "acme"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_a_limit_is_refused_at_once_and_says_so() {
    for section in ["key_limit", "rate_limit"] {
        let limit = "limit: 10, per: 1s, scope: agent, max_wait: 1h";
        let (_, db) = guarded(&format!("{section}: {{ {limit} }}"));
        let backend = Backend::new();
        let Err(Error::Refused(refusal)) = db.call(backend.answer(0, Ok("up"))).cost(11).await
        else {
            panic!("{section} admitted it");
        };
        assert!(refusal.is_too_costly() && refusal.retry_after().is_none());
        assert!(refusal.to_string().contains("cost"), "{refusal}");
        db.call(backend.answer(0, Ok("up"))).cost(10).await.unwrap();
        assert_eq!(backend.calls(), [0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_its_own_tokens_and_delays_no_other() {
    let (_, db) = guarded("key_limit: { limit: 1, per: 1s, scope: agent, max_wait: 2500ms }");
    let backend = Backend::new();
    let keys = ["acme", "acme", "acme", "acme", "globex"];
    let results = join_all(keys.map(|key| db.call(backend.answer(0, Ok("up"))).key(key))).await;
    assert_eq!(
        results.into_iter().filter_map(refused_by).collect::<Vec<_>>(),
        [GuardKind::KeyLimit]
    );
    let seconds: Vec<_> = backend.calls().into_iter().map(|at| at / 1_000).collect();
    assert_eq!(seconds, [0, 0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_later_refusal_gives_the_key_its_tokens_back() {
    let (_, db) = guarded(&format!("{TEN}, bulkhead: {{ max_concurrent: 1 }}"));
    let busy = db.permit().key("globex").try_acquire().unwrap();
    for _ in 0..20 {
        assert_eq!(db.permit().key("acme").try_acquire().unwrap_err().guard(), GuardKind::Bulkhead);
    }
    drop(busy);
    assert_eq!(left(&db, "acme"), 10);
}

#[tokio::test(start_paused = true)]
async fn sheddable_calls_leave_tokens_for_critical_ones() {
    for section in ["key_limit", "rate_limit"] {
        let (_, db) = guarded(&format!("{section}: {{ limit: 100, per: 1m, scope: agent }}"));
        let take = |priority| db.permit().priority(priority).try_acquire().is_ok();
        assert!(take(Priority::Critical));
        while take(Priority::Sheddable) {}
        assert!(take(Priority::Normal), "{section}");
        while take(Priority::Normal) {}
        assert!(take(Priority::Critical), "{section}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_limit_in_shadow_mode_refuses_nothing() {
    let (_, db) = guarded(&TEN.replace("agent", "agent, mode: shadow"));
    assert_eq!(left(&db, "acme"), 10_000);
}

#[tokio::test(start_paused = true)]
async fn what_a_key_has_spent_stays_spent_under_a_new_policy() {
    let (agent, db) = guarded(TEN);
    assert_eq!(left(&db, "acme"), 10);
    agent.set_defaults(&file(&format!("timeout: 1s, {TEN}"))).unwrap();
    assert_eq!(left(&db, "acme"), 0);
    agent.set_defaults(&file(&TEN.replace("limit: 10", "limit: 15"))).unwrap();
    assert_eq!([left(&db, "acme"), left(&db, "globex")], [5, 15]);
}

#[tokio::test(start_paused = true)]
async fn a_tower_layer_takes_the_key_and_the_cost_from_its_request() {
    let (agent, db) = guarded(TEN);
    let layer = GuardLayer::new(&agent, "db")
        .key_and_cost_by(|&(tenant, rows): &(&str, u32)| (Some(Key::new(tenant)), rows));
    let service = layer.layer(tower::service_fn(|_| ready(Ok::<_, ()>(()))));
    service.oneshot(("acme", 7)).await.unwrap();
    assert_eq!([left(&db, "acme"), left(&db, "globex")], [3, 10]);
}
