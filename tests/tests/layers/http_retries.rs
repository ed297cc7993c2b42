//! Which HTTP requests are sent again, when, and with what.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fuseboard_agent::layer::ReqwestMiddleware;
use fuseboard_tests::until;

use crate::rig::http::{
    Client, Library, Payload, Reply, Stopped, listen, router, serve, with_each_library,
};
use crate::rig::{ONE_SLOT, Port, RETRY, Script, agent, ms, spans};

with_each_library!(
    only_idempotent_methods_are_sent_twice,
    the_last_failure_comes_back_as_it_is,
    a_post_that_times_out_is_not_sent_again,
    a_post_that_was_never_sent_is_retried_with_its_whole_body,
    a_body_within_the_replay_limit_is_sent_again_byte_for_byte,
    a_body_past_the_replay_limit_is_sent_once,
    retry_after_in_seconds_is_waited_for,
    retry_after_as_a_date_is_waited_for,
    retry_after_past_the_deadline_ends_the_call_and_nonsense_is_passed_over,
    a_slow_get_is_hedged_and_a_slow_post_is_not,
);

const FAILS_ONCE: &[Reply] = &[Reply::Status(503), Reply::Status(200)];
const PATIENT: &[&str] = &["deadline: 50s", "retry: { wait: 50ms, budget: off }"];

fn noise(length: usize) -> Bytes {
    let mut random = fastrand::Rng::with_seed(7);
    (0..length).map(|_| random.u8(..)).collect()
}

async fn only_idempotent_methods_are_sent_twice(library: Library) {
    for (method, marked, status) in [
        ("GET", "", 200),
        ("PUT", "", 200),
        ("DELETE", "", 200),
        ("POST", "", 503),
        ("PATCH", "POST", 503),
        ("POST", "POST", 200),
        ("PATCH", "'*'", 200),
    ] {
        let agent = agent(&[RETRY, ONE_SLOT, &format!("idempotent: [{marked}]")]);
        let (url, server) = serve(FAILS_ONCE);
        let result = Client::new(library, &agent, &url).status(method).await;
        let sent = if status == 200 { 2 } else { 1 };
        assert_eq!((result, server.count()), (Ok(status), sent), "{method} with [{marked}]");
    }
}

async fn the_last_failure_comes_back_as_it_is(library: Library) {
    let (agent, (url, _)) = (agent(&[RETRY]), serve(&[503, 500, 502, 200].map(Reply::Status)));
    assert_eq!(Client::new(library, &agent, &url).status("GET").await, Ok(502));
    assert_eq!(spans::field("attempt"), ["1", "2", "3"]);
    assert_eq!(spans::outcomes(), ["http.503", "http.500", "http.502"]);
}

async fn a_post_that_times_out_is_not_sent_again(library: Library) {
    let (agent, (url, server)) = (agent(&[RETRY, "timeout: 30s"]), serve(&[Reply::Never]));
    let client = Client::new(library, &agent, &url);
    let (result, ()) = tokio::join!(client.status("POST"), async {
        until("the request has arrived", async || server.count() == 1).await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(31)).await;
    });
    assert_eq!((result, server.count()), (Err(Stopped::Timeout), 1));
    assert_eq!(spans::field("attempt"), ["1"]);
}

async fn a_post_that_was_never_sent_is_retried_with_its_whole_body(library: Library) {
    for payload in [Payload::Whole, Payload::Streamed] {
        let agent =
            agent(&["retry: { max_attempts: 1000, wait: 20ms, multiplier: 1, budget: off }"]);
        let (port, server) = (Port::new(), Script::new(FAILS_ONCE));
        let client = Client::new(library, &agent, &port.url()).replay_limit(1_000);
        let (result, _) = tokio::join!(client.send("POST", payload(noise(5_000))), async {
            until("an attempt has failed", async || !spans::outcomes().is_empty()).await;
            listen(port, router(&server))
        });
        assert_eq!((result, server.count()), (Ok(503), 1));
        assert_eq!(server.seen()[0].body, noise(5_000));
        assert_eq!(spans::outcomes()[0], "connect");
    }
}

#[tokio::test]
async fn a_post_that_reqwest_follows_to_a_closed_port_is_not_sent_again() {
    let (agent, closed) = (agent(&[RETRY]), Port::new());
    let (url, server) = serve(&[Reply::SeeOther(closed.url())]);
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let guards = ReqwestMiddleware::new(&agent, "shop");
    let client = reqwest_middleware::ClientBuilder::new(client).with(guards).build();
    assert!(client.post(url).body("order").send().await.unwrap_err().is_connect());
    assert_eq!(server.count(), 1);
}

async fn a_body_within_the_replay_limit_is_sent_again_byte_for_byte(library: Library) {
    for payload in [Payload::Whole, Payload::Streamed] {
        let (agent, (url, server)) = (agent(&[RETRY]), serve(FAILS_ONCE));
        let client = Client::new(library, &agent, &url).replay_limit(64 << 10);
        assert_eq!(client.send("PUT", payload(noise(1 << 10))).await, Ok(200));
        let seen = server.seen();
        assert_eq!([&seen[0].body, &seen[1].body], [&noise(1 << 10); 2]);
        assert_eq!(seen[0].headers, seen[1].headers);
        assert_eq!(seen[1].headers["x-order"], "7");
    }
}

async fn a_body_past_the_replay_limit_is_sent_once(library: Library) {
    let (agent, (url, server)) = (agent(&[RETRY]), serve(FAILS_ONCE));
    let client = Client::new(library, &agent, &url).replay_limit(64 << 10);
    let body = noise(1 << 20);
    assert_eq!(client.send("PUT", Payload::Streamed(body.clone())).await, Ok(503));
    assert_eq!(server.count(), 1);
    assert!(server.seen()[0].body == body);
}

/// The status of a call whose first answer has this `Retry-After`, and the wait before its second.
async fn after_pushback(library: Library, value: &str) -> (u16, Option<Duration>) {
    let (url, server) = serve(&[Reply::Busy(value.to_owned()), Reply::Status(200)]);
    let status = Client::new(library, &agent(PATIENT), &url).status("GET").await.unwrap();
    (status, (server.count() > 1).then(|| server.gap()))
}

async fn retry_after_in_seconds_is_waited_for(library: Library) {
    let (status, wait) = after_pushback(library, "1").await;
    assert!(status == 200 && wait >= Some(ms(1_000)), "{status} after {wait:?}");
}

async fn retry_after_as_a_date_is_waited_for(library: Library) {
    let date = httpdate::fmt_http_date(SystemTime::now() + ms(1_500));
    assert_eq!(after_pushback(library, &date).await.0, 200);
    assert!(SystemTime::now() >= httpdate::parse_http_date(&date).unwrap());
}

async fn retry_after_past_the_deadline_ends_the_call_and_nonsense_is_passed_over(library: Library) {
    for far in ["3600", "99999999999999999999999", "Fri, 31 Dec 9999 23:59:59 GMT"] {
        assert_eq!(after_pushback(library, far).await, (503, None), "{far}");
    }
    for unusable in ["soon", "-1", "", "Sun, 06 Nov 1994 08:49:37 GMT"] {
        let (status, wait) = after_pushback(library, unusable).await;
        assert!(status == 200 && wait >= Some(ms(25)), "{unusable}: {status} after {wait:?}");
    }
}

async fn a_slow_get_is_hedged_and_a_slow_post_is_not(library: Library) {
    let hedged = ["hedge: { after: 20ms }", "retry: { max_attempts: 1, budget: off }"];
    let replies = [Reply::Never, Reply::Status(200)];
    let (url, server) = serve(&replies);
    assert_eq!(Client::new(library, &agent(&hedged), &url).status("GET").await, Ok(200));
    assert_eq!(server.count(), 2);

    let (url, _) = serve(&replies);
    let client = Client::new(library, &agent(&[hedged[0], hedged[1], "deadline: 200ms"]), &url);
    assert_eq!(client.status("POST").await, Err(Stopped::Timeout));
    assert_eq!(spans::field("attempt"), ["1"]);
}
