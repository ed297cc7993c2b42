//! Which gRPC calls are sent again, when, and with how much time.

use std::time::Duration;

use fuseboard_tests::until;
use tonic::{Code, Request};

use crate::rig::grpc::{Client, Reply, layer, listen, order, serve};
use crate::rig::{Port, RETRY, Seen, agent, ms, spans};

const SAFE: &str = "idempotent: [Quote]";
const FAILS_ONCE: &[Reply] = &[Reply::Fail(Code::Unavailable), Reply::Ok];

fn time_given(request: &Seen) -> Option<Duration> {
    let value = request.headers.get("grpc-timeout")?.to_str().unwrap();
    let (digits, unit) = value.split_at(value.len() - 1);
    assert!(digits.len() <= 8, "{value} is too long for gRPC");
    let unit = match unit {
        "n" => Duration::from_nanos(1),
        "u" => Duration::from_micros(1),
        "m" => ms(1),
        "S" => ms(1_000),
        _ => panic!("{value} is too coarse"),
    };
    Some(unit * digits.parse().unwrap())
}

#[tokio::test]
async fn only_methods_marked_idempotent_are_sent_twice() {
    for (marked, code, sent) in [
        ("", Code::Unavailable, 1),
        ("Quote, POST, other.Till/Charge", Code::Unavailable, 1),
        ("Charge", Code::Ok, 2),
        ("shop.v1.Till/Charge", Code::Ok, 2),
        ("/shop.v1.Till/Charge", Code::Ok, 2),
        ("'*'", Code::Ok, 2),
    ] {
        let agent = agent(&[RETRY, &format!("idempotent: [{marked}]")]);
        let (url, server) = serve(FAILS_ONCE);
        let got = Client::new(layer(&agent), &url).code("Charge").await;
        assert_eq!((got, server.count()), (code, sent), "with [{marked}]");
    }
}

#[tokio::test]
async fn an_unmarked_call_that_times_out_is_not_sent_again() {
    let (agent, (url, server)) = (agent(&[RETRY, "timeout: 30s"]), serve(&[Reply::Never]));
    let client = Client::new(layer(&agent), &url);
    let (code, ()) = tokio::join!(client.code("Charge"), async {
        until("the request has arrived", async || server.count() == 1).await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(31)).await;
    });
    assert_eq!((code, server.count()), (Code::DeadlineExceeded, 1));
    assert_eq!(spans::field("attempt"), ["1"]);
}

#[tokio::test]
async fn nothing_is_retried_once_the_response_has_begun() {
    let (url, server) = serve(&[Reply::FailLate(Code::Unavailable), Reply::Ok]);
    let client = Client::new(layer(&agent(&[RETRY, SAFE])), &url);
    let mut stream = client.open("Quote", order()).await.unwrap();
    assert_eq!(stream.message().await.unwrap().unwrap(), "order");
    assert_eq!(stream.message().await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(server.count(), 1);
}

#[tokio::test]
async fn a_call_that_was_never_sent_is_retried_though_it_is_not_idempotent() {
    let agent = agent(&["retry: { max_attempts: 1000, wait: 20ms, multiplier: 1, budget: off }"]);
    let port = Port::new();
    let client = Client::new(layer(&agent), &port.url());
    let (reply, server) = tokio::join!(client.call("Charge"), async {
        until("an attempt has failed", async || !spans::outcomes().is_empty()).await;
        listen(port, &[Reply::Ok], None)
    });
    assert_eq!((reply.unwrap().as_str(), server.count()), ("order", 1));
    assert_eq!(spans::outcomes()[0], "connect");
}

#[tokio::test]
async fn a_dependency_that_cannot_be_reached_is_unavailable() {
    let port = Port::new();
    let client = Client::new(layer(&agent(&[RETRY])), &port.url());
    assert_eq!(client.code("Charge").await, Code::Unavailable);
    assert_eq!(spans::outcomes(), ["connect"; 3]);
}

#[tokio::test]
async fn a_stream_of_requests_is_sent_again_only_within_the_replay_limit() {
    for (count, sent) in [(4, 2), (4_096, 1)] {
        let messages: Vec<_> = (0..count).map(|number| format!("{number:256}")).collect();
        let (url, server) = serve(FAILS_ONCE);
        let client = Client::new(layer(&agent(&[RETRY, SAFE])).replay_limit(64 << 10), &url);
        let reply = client.send("Quote", Request::new(messages.clone())).await;
        assert_eq!(
            reply.err().map(|status| status.code()),
            (sent == 1).then_some(Code::Unavailable)
        );
        assert_eq!(server.count(), sent);
        assert!(server.seen().iter().all(|request| request.body == messages.concat()));
    }
}

#[tokio::test]
async fn pushback_delays_the_retry_or_forbids_it() {
    for (value, wait) in [("300", Some(ms(300))), ("-1", None), ("soon", None), ("3600000", None)] {
        let (url, server) = serve(&[Reply::FailWith("grpc-retry-pushback-ms", value), Reply::Ok]);
        let code = Client::new(layer(&agent(&[RETRY, SAFE])), &url).code("Quote").await;
        match wait {
            Some(wait) => assert!(code == Code::Ok && server.gap() >= wait),
            None => assert_eq!((code, server.count()), (Code::Unavailable, 1), "{value}"),
        }
    }
}

#[tokio::test]
async fn the_server_is_told_the_shortest_of_the_limits() {
    for (policy, callers, seconds) in [
        ("mode: enforce", None, None),
        ("timeout: 100s, deadline: 200s", None, Some(100)),
        ("timeout: 300s, deadline: 200s", Some(400), Some(200)),
        ("timeout: 300s", Some(100), Some(100)),
        ("timeout: 24h", None, Some(86_400)),
        ("mode: shadow, timeout: 100s", Some(400), Some(400)),
    ] {
        let ((url, server), mut request) = (serve(&[Reply::Ok]), order());
        if let Some(seconds) = callers {
            request.set_timeout(Duration::from_secs(seconds));
        }
        Client::new(layer(&agent(&[policy])), &url).send("Quote", request).await.unwrap();
        let (given, limit) = (time_given(&server.seen()[0]), seconds.map(Duration::from_secs));
        assert!(given <= limit && given >= limit.map(|limit| limit / 2), "{policy}: {given:?}");
    }
}

#[tokio::test]
async fn a_retry_gets_only_the_time_that_is_left_and_none_starts_past_the_deadline() {
    let retry = "retry: { max_attempts: 5, wait: 900ms, multiplier: 1, jitter: 0, budget: off }";
    let (url, server) = serve(&[Reply::FailAfter(ms(300))]);
    let client = Client::new(layer(&agent(&[retry, SAFE, "deadline: 2300ms"])), &url);
    assert_ne!(client.code("Quote").await, Code::Ok);
    assert_eq!(server.count(), 2);
    assert!(time_given(&server.seen()[1]).unwrap() <= ms(1_100));
}

#[tokio::test]
async fn a_slow_idempotent_call_is_hedged_and_another_is_not() {
    let hedged = "hedge: { after: 20ms }, retry: { max_attempts: 1, budget: off }";
    let (url, server) = serve(&[Reply::Never, Reply::Ok]);
    let reply = Client::new(layer(&agent(&[hedged, SAFE])), &url).call("Quote").await;
    assert_eq!((reply.unwrap().as_str(), server.count()), ("order", 2));

    let (url, _) = serve(&[Reply::Never, Reply::Ok]);
    let client = Client::new(layer(&agent(&[hedged, SAFE, "deadline: 200ms"])), &url);
    assert_eq!(client.code("Charge").await, Code::DeadlineExceeded);
    assert_eq!(spans::field("attempt"), ["1"]);
}
