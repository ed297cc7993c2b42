//! Limits as a client meets them that checks nothing for itself.

use std::time::Duration;

use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code;

use crate::dashboard::ask;
use crate::support::{Agent, Board, bulky, force, hello, request, soon};

async fn status(board: &Board, resource: &str) -> ResourceStatus {
    let request = ListStatesRequest { resource: resource.into(), ..Default::default() };
    board.states().list(request).await.unwrap().into_inner().resources.remove(0)
}

fn named(names: impl IntoIterator<Item = String>) -> ApplyRequest {
    let policies = names.into_iter().map(|name| (name, Policy::default())).collect();
    ApplyRequest { policies, ..Default::default() }
}

#[tokio::test]
async fn a_write_at_a_limit_is_taken_and_one_past_it_is_refused_by_name() {
    let board = Board::start().await;
    let window = |calls, seconds: Option<u64>| {
        let mut request = request("{db: {breaker: {}}}");
        let breaker = request.policies.get_mut("db").unwrap().breaker.as_mut().unwrap();
        breaker.window_calls = calls;
        breaker.window = seconds.map(|seconds| duration(Duration::from_secs(seconds)));
        request
    };
    for (fits, exceeds, limit) in [
        (named(["x".repeat(200)]), named(["x".repeat(201)]), "200"),
        (window(Some(100_000), None), window(Some(100_001), None), "100000"),
        (window(None, Some(3_600)), window(None, Some(3_601)), "1h"),
        (named((2..5_000).map(|n| n.to_string())), named(["more".into()]), "5000"),
        (named([]), bulky(0..1_200, 0), "4194304"),
    ] {
        let revision = board.send(fits).await.unwrap().revision;
        let refusal = board.send(exceeds).await.unwrap_err();
        assert!(refusal.message().replace(',', "").contains(limit), "{limit}: {refusal}");
        assert_eq!(board.get().await.revision, revision);
    }
    let long = "x".repeat(201);
    for request in
        [force(&long, None), ForceRequest { namespace: long.clone(), ..force("db", None) }]
    {
        assert_eq!(board.states().force(request).await.unwrap_err().code(), Code::InvalidArgument);
    }
}

#[tokio::test]
async fn reported_classes_and_names_past_their_limits_count_together() {
    let board = Board::start().await;
    let mut agent = board.agent(&[]).await;
    for round in 0..2 {
        let failures = (0..500).map(|n| (format!("class-{round}-{n}"), 1)).collect();
        let traffic = Some(Traffic { failures, ..Default::default() });
        let reports = vec![Report { traffic, ..agent.calls("db", 0, 0) }];
        agent.send(Kind::Reports(Reports { reports })).await;
    }
    agent.report(&"x".repeat(201), 1, 0).await;
    agent.flush("last").await;
    let failures = status(&board, "db").await.traffic.unwrap().failures;
    assert_eq!((failures.len(), failures["other"]), (65, 1_000 - 64));
    assert!(board.statuses().await.iter().all(|status| status.name.len() <= 200));
}

#[tokio::test]
async fn hellos_cannot_name_more_resources_than_an_agent_or_a_namespace_holds() {
    let (board, mut agents) = (Board::start().await, Vec::new());
    for agent in 0..26 {
        let resources = (0..2_100).map(|n| format!("{agent}-{n}")).collect();
        agents.push(
            Agent::connect(board.channel.clone(), Hello { resources, ..hello(&[]) }).await.unwrap(),
        );
    }
    let mut held: Vec<_> = board.agents().await.iter().map(|agent| agent.resources).collect();
    held.sort_unstable();
    // Each has the overflow resource too, which is itself one of the namespace's 50,000.
    assert_eq!((held[0], held[25]), (1, 2_001));
    assert!((49_999..=50_000).contains(&(held.iter().sum::<u32>() - 26)), "{held:?}");
}

#[tokio::test]
async fn absurd_counts_from_one_agent_cannot_trip_the_fleet() {
    let board = Board::start().await;
    board
        .apply("{db: {breaker: {open_for: 1m, quorum: 1, slow_call: 1s}, retry: {}, rate_limit: {limit: 9, per: 1s, scope: fleet}}}")
        .await;
    let (mut liar, mut honest) = (board.agent(&["db"]).await, board.agent(&["db"]).await);
    honest.report("db", 50, 1).await;
    honest.flush("first").await;
    for count in [u64::MAX, u64::MAX, 1 << 63, u32::MAX.into()] {
        let mut report = liar.calls("db", count, count);
        report.set_local_state(State::Open);
        (report.probes_taken, report.probes_returned) = (u32::MAX, u32::MAX);
        report.evidence = Some(Counts { calls: count, failures: u64::MAX, slow: u64::MAX });
        report.traffic = Some(Traffic {
            successes: count,
            slow: count,
            ignored: count,
            failures: [("a".into(), count), ("b".into(), count)].into(),
            latency: vec![count, 0, count],
            latency_from: u32::MAX,
            ..Default::default()
        });
        liar.send(Kind::Reports(Reports { reports: vec![report; 100] })).await;
    }
    liar.flush("second").await;
    honest.report("db", 50, 1).await;
    honest.flush("third").await;
    assert_eq!(status(&board, "db").await.state(), State::Closed);
    board
        .states()
        .explain(ExplainRequest { resource: "db".into(), ..Default::default() })
        .await
        .unwrap();
    for line in ["GET /metrics", "GET /api/resources", "GET /api/resource?name=db"] {
        assert_eq!(ask(&board, line, &["Host: localhost"], b"").await.0, 200, "{line}");
    }

    // It was only the second caller that was missing.
    honest.report("db", 500, 500).await;
    honest.flush("fourth").await;
    assert_eq!(status(&board, "db").await.state(), State::Open);
}

#[tokio::test]
async fn idle_and_half_open_connections_are_closed() {
    let (board, mut sockets) = (Board::start().await, Vec::new());
    for sent in [
        "",
        "GET / HTTP/1.1\r\nHo",
        "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "POST /api/reset HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
         Content-Length: 9\r\n\r\n{",
        "PRI * HTTP/2.0\r\n",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
    ] {
        let mut socket = TcpStream::connect(board.server.addr()).await.unwrap();
        socket.write_all(sent.as_bytes()).await.unwrap();
        sockets.push((sent, socket));
    }
    // Connections are accepted in order, so by this answer the server has all the others.
    ask(&board, "GET /", &["Host: localhost"], b"").await;
    tokio::time::pause();
    for (sent, mut socket) in sockets {
        let (limit, mut answer) = (Duration::from_mins(10), Vec::new());
        let read = tokio::time::timeout(limit, socket.read_to_end(&mut answer)).await;
        assert!(read.is_ok(), "still open after {sent:?}");
    }
}

#[tokio::test]
async fn a_quiet_stream_outlasts_idle_connections() {
    let board = Board::start_with(|options| options.idle_timeout(Duration::from_millis(500))).await;
    let mut quiet = board.agent(&[]).await;
    for _ in 0..4 {
        let mut idle = TcpStream::connect(board.server.addr()).await.unwrap();
        soon(idle.read_to_end(&mut Vec::new())).await.unwrap();
    }
    quiet.reach(board.apply("{db: {}}").await).await;
}
