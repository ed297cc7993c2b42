use std::time::Duration;

use fuseboard_proto::v1::agent_message::Kind as Sent;
use fuseboard_proto::v1::states_client::StatesClient;
use fuseboard_proto::v1::watch_response::{Kind, Snapshot};
use fuseboard_proto::v1::*;
use tonic::transport::Channel;
use tonic::{Code, Streaming};

use crate::support::{Board, force, soon};

struct Watch(Streaming<WatchResponse>);

impl Watch {
    async fn start(channel: Channel, resource: &str) -> (Self, Snapshot) {
        let request = WatchRequest { resource: resource.into(), ..Default::default() };
        let mut watch = Self(StatesClient::new(channel).watch(request).await.unwrap().into_inner());
        let Kind::Snapshot(first) = watch.next().await else { panic!("no snapshot") };
        let whole = watch.rest_of(first).await;
        (watch, whole)
    }

    async fn next(&mut self) -> Kind {
        soon(self.0.message()).await.unwrap().unwrap().kind.unwrap()
    }

    async fn rest_of(&mut self, mut snapshot: Snapshot) -> Snapshot {
        while snapshot.more {
            let Kind::Snapshot(part) = self.next().await else { panic!("a broken snapshot") };
            snapshot.resources.extend(part.resources);
            snapshot.more = part.more;
        }
        snapshot
    }

    async fn expect(&mut self, resource: &str, state: State, cause: Cause) -> StateEvent {
        let Kind::Event(event) = self.next().await else { panic!("no event") };
        assert_eq!((&*event.resource, event.state(), event.cause()), (resource, state, cause));
        event
    }
}

#[tokio::test]
async fn a_watch_that_began_before_its_namespace_sees_a_trip_and_the_recovery() {
    let board = Board::start().await;
    let (mut watch, snapshot) = Watch::start(board.channel.clone(), "").await;
    assert_eq!(snapshot, Snapshot::default());
    board.apply("{db: {breaker: {open_for: 1s, probes: 2}}}").await;
    let agents = board.trip("db").await;

    let evidence = watch.expect("db", State::Open, Cause::Tripped).await.evidence.unwrap();
    assert_eq!((evidence.suffering, evidence.callers, evidence.failure_rate), (2, 2, 50.0));
    assert_eq!(evidence.window, Some(Counts { calls: 100, failures: 100, slow: 0 }));
    watch.expect("db", State::HalfOpen, Cause::WaitEnded).await;
    let probes = agents.map(async |mut agent| {
        while !matches!(agent.verdicts["db"].phase, Some(verdict::Phase::HalfOpen(half)) if half.leases > 0) {
            agent.obey().await;
        }
        let reports = vec![Report { probes_taken: 1, ..agent.calls("db", 1, 0) }];
        agent.send(Sent::Reports(Reports { reports })).await;
        std::future::pending::<()>().await;
    });
    tokio::select! {
        _ = futures_util::future::join_all(probes) => {}
        _ = watch.expect("db", State::Closed, Cause::ProbesSucceeded) => {}
    }
}

#[tokio::test]
async fn a_force_covers_the_names_below_it_until_it_expires() {
    let board = Board::start().await;
    let mut agent = board.agent(&["db/a", "other"]).await;
    let (mut watch, snapshot) = Watch::start(board.channel.clone(), "db/a").await;
    assert_eq!((snapshot.resources.len(), snapshot.resources[0].has_policy), (1, false));

    let status = board.force("db", Some(Duration::from_secs(2))).await;
    assert!(status.force.unwrap().remaining.is_some());
    assert_eq!(agent.obey().await.forces.unwrap().forces[0].name, "db");
    let event = watch.expect("db/a", State::ForcedOpen, Cause::Forced).await;
    assert_eq!((&*event.who, &*event.message), ("al", "maintenance"));
    watch.expect("db/a", State::Closed, Cause::ForceExpired).await;
}

#[tokio::test]
async fn a_reset_lifts_the_force_and_closes_the_breaker_beneath_it_for_good() {
    let board = Board::start().await;
    board.apply("{db: {breaker: {open_for: 1m}}}").await;
    let [mut agent, _other] = board.trip("db").await;
    let (mut watch, _) = Watch::start(board.channel.clone(), "").await;
    for _ in 0..2 {
        board.force("db", None).await;
        watch.expect("db", State::ForcedOpen, Cause::Forced).await;
    }
    let status = board.reset("db").await.unwrap();
    assert_eq!(status.state(), State::Closed);
    assert!(!status.trouble.contains("restart"), "{}", status.trouble);
    assert_eq!(watch.expect("db", State::Closed, Cause::Reset).await.who, "bo");
    while agent.verdicts["db"].reset_at == 0 {
        agent.obey().await;
    }
    assert!(!agent.sees_open("db"));
    assert_eq!(board.reset("typo").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(board.restart().await.statuses().await[0].state(), State::Closed);
}

#[tokio::test]
async fn a_force_needs_a_forced_state_an_end_and_plain_text() {
    let board = Board::start().await;
    let good = force("db", None);
    for bad in [
        ForceRequest { end: None, ..good.clone() },
        ForceRequest { state: State::Open.into(), ..good.clone() },
        ForceRequest { message: "\u{1b}[2J".into(), ..good.clone() },
        ForceRequest { message: "x".repeat(1_001), ..good.clone() },
        force("db", Some(Duration::ZERO)),
        force("db", Some(Duration::MAX)),
        force("", None),
    ] {
        assert_eq!(board.states().force(bad).await.unwrap_err().code(), Code::InvalidArgument);
    }
    assert_eq!(board.statuses().await, []);
}

#[tokio::test]
async fn a_watcher_that_falls_behind_gets_a_marked_snapshot_and_others_every_event() {
    let board = Board::start().await;
    let names: Vec<_> = (0..500).map(|n| format!("db/{n:0190}")).collect();
    let _agent = board.agent(&names.iter().map(String::as_str).collect::<Vec<_>>()).await;
    let (mut slow, _) = Watch::start(board.narrow(), "db").await;
    let (mut quick, _) = Watch::start(board.channel.clone(), &names[0]).await;
    for _ in 0..5 {
        board.force("*", None).await;
        quick.expect(&names[0], State::ForcedOpen, Cause::Forced).await;
        board.reset("*").await.unwrap();
        quick.expect(&names[0], State::Closed, Cause::Reset).await;
    }
    board.force("*", None).await;

    let mut in_order = names.iter().cycle();
    let snapshot = loop {
        match slow.next().await {
            Kind::Event(event) => assert_eq!(Some(&event.resource), in_order.next()),
            Kind::Snapshot(first) => break slow.rest_of(first).await,
        }
    };
    assert!(snapshot.resync && snapshot.resources.len() == 500);
    assert!(snapshot.resources.iter().all(|status| status.state() == State::ForcedOpen));
    board.reset("*").await.unwrap();
    slow.expect(&names[0], State::Closed, Cause::Reset).await;
}

#[tokio::test]
async fn long_lists_come_whole_in_pages_and_in_parts() {
    let board = Board::start().await;
    let names: Vec<_> = (0..1_500).map(|n| format!("r{n:04}")).collect();
    let agent = board.agent(&names.iter().map(String::as_str).collect::<Vec<_>>()).await;
    assert_eq!(agent.verdicts.len(), 1_500);

    let list = async |page_token| {
        let request = ListStatesRequest { page_token, ..Default::default() };
        board.states().list(request).await.unwrap().into_inner()
    };
    let first = list(String::new()).await;
    let second = list(first.next_page_token).await;
    assert_eq!((first.resources.len(), &*second.next_page_token), (1_000, ""));
    assert!(first.resources.iter().chain(&second.resources).map(|status| &status.name).eq(&names));
    let (_, snapshot) = Watch::start(board.channel.clone(), "").await;
    assert!(snapshot.resources.iter().map(|status| &status.name).eq(&names));
}
