//! What one agent's rate limiter promises, without a server.

use super::*;
use crate::policy::PolicySet;

const AT: fn(u64) -> Time = Time::from_millis;

fn apply(limiter: &RateLimiter, limit: &str, now: Time) {
    let text = format!("policies: {{ api: {{ rate_limit: {{ {limit} }} }} }}");
    limiter.configure(&PolicySet::parse(&text, "test").unwrap().resolve("api"), now);
}

fn give(limiter: &RateLimiter, serial: u64, fraction: f64, now: Time) {
    limiter.follow(Share { serial, fraction, ..Share::default() }, now);
}

fn take(limiter: &RateLimiter, start_by: Time, now: Time) -> Option<Grant<Token>> {
    limiter.acquire(Request { start_by, shadow: false, needs_thread: false }, &now).ok()
}

fn burst(limiter: &RateLimiter, now: Time) -> usize {
    std::iter::from_fn(|| take(limiter, Time::ZERO, now)).count()
}

#[test]
fn a_new_limit_neither_gives_tokens_nor_takes_those_that_fit() {
    let limiter = RateLimiter::new(1, 0);
    apply(&limiter, "limit: 100, per: 1s, scope: agent", AT(0));
    assert_eq!((burst(&limiter, AT(0)), burst(&limiter, AT(5_000))), (1, 11));
    apply(&limiter, "limit: 1000, per: 1s, scope: agent", AT(5_000));
    assert_eq!(burst(&limiter, AT(5_000)), 0);
    apply(&limiter, "limit: 50, per: 1s, scope: agent", AT(9_000));
    assert_eq!(burst(&limiter, AT(9_000)), 6);
}

#[test]
fn a_small_share_bursts_once_in_a_window_even_as_it_grows() {
    let limiter = RateLimiter::new(1, 0);
    apply(&limiter, "limit: 1000, per: 1s, scope: fleet", AT(0));
    give(&limiter, 1, 0.025, AT(0));
    assert_eq!((burst(&limiter, AT(5_000)), burst(&limiter, AT(5_500))), (28, 0));
    give(&limiter, 2, 0.04, AT(5_500));
    let more: usize = (5_500..6_000).map(|at| burst(&limiter, AT(at))).sum();
    assert!((1..=45 - 28).contains(&more), "{more}");
}

#[test]
fn a_lower_share_is_confirmed_once_the_calls_that_wait_have_started() {
    let limiter = RateLimiter::new(1, 0);
    apply(&limiter, "limit: 60, per: 1m, scope: fleet, max_wait: 3s", AT(0));
    give(&limiter, 1, 1.0, AT(0));
    let waits = std::iter::from_fn(|| take(&limiter, Time::NEVER, AT(0)));
    let waits: Vec<_> = waits.map(|grant| grant.wait_until).collect();
    assert_eq!(waits, [None, Some(AT(1_000)), Some(AT(2_000)), Some(AT(3_000))]);
    give(&limiter, 2, 0.5, AT(0));
    let confirmed = |at| limiter.take_usage(false, AT(at)).unwrap().held.unwrap().serial;
    assert_eq!([confirmed(1_000), confirmed(3_000)], [1, 2]);
}
