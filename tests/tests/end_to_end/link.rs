//! The link under dead connections, absent servers and servers that misbehave.

use std::time::{Duration, Instant};

use fuseboard_agent::{Agent, Event};
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::ServerMessage;
use fuseboard_tests::{Plane, Relay, soon, until};

use crate::impostor::{Impostor, snapshot};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test]
async fn both_ends_notice_a_connection_that_went_silent() {
    let plane = Plane::start_with(|options| options.keepalive(SECOND / 2, SECOND)).await;
    let start =
        |service, timeout| plane.builder(service).keepalive(SECOND / 2, timeout).start().unwrap();
    let (alert, _patient) = (start("alert", SECOND), start("patient", 3_600 * SECOND));
    until("both are connected", async || plane.agents().await.len() == 2).await;
    plane.relay.freeze();
    let revision = plane.apply("policies: { db: {} }").await;
    until("the agent has the change over a new stream", async || {
        alert.revision() == Some(revision)
    })
    .await;
    until("the server has dropped the other", async || {
        plane.agents().await.iter().all(|it| it.service == "alert")
    })
    .await;
}

/// Starts a crowd of agents at `plane`, and lets it reach the server once `down` is over.
async fn crowd_comes_back(plane: &Plane, down: impl Future<Output = ()>) {
    let revision = plane.apply("policies: { db: {} }").await;
    let agents: Vec<_> = (0..CROWD).map(|_| plane.builder("shop").start().unwrap()).collect();
    down.await;
    plane.relay.point_at(Some(plane.addr()));
    until("all are current", async || {
        agents.iter().all(|agent| agent.revision() == Some(revision))
    })
    .await;
}

/// Four sockets each, and a test must fit the usual limit of open files.
const CROWD: usize = 25;

#[tokio::test]
async fn a_crowd_backs_off_from_an_absent_server() {
    let plane = Plane::start().await;
    plane.relay.point_at(None);
    crowd_comes_back(&plane, async {
        let began = Instant::now();
        until("each has tried about six times", async || plane.relay.accepted() >= 6 * CROWD).await;
        assert!(began.elapsed() > SECOND, "the waits did not grow");
    })
    .await;
}

#[tokio::test]
async fn a_crowd_backs_off_with_jitter_from_a_server_that_accepts_and_hangs_up() {
    let (plane, impostor) = (Plane::start().await, Impostor::default());
    impostor.script.lock().unwrap().push(snapshot(1, 99));
    plane.relay.point_at(Some(impostor.serve()));
    crowd_comes_back(&plane, async {
        let fifth_waits = || -> Vec<_> {
            impostor
                .hellos
                .lock()
                .unwrap()
                .values()
                .filter_map(|at| Some(*at.get(5)? - at[4]))
                .collect()
        };
        until("each has tried six times", async || fifth_waits().len() == CROWD).await;
        let (least, most) =
            (fifth_waits().into_iter().min().unwrap(), fifth_waits().into_iter().max().unwrap());
        assert!(most > SECOND / 2 && most - least > SECOND / 4, "{least:?} to {most:?}");
    })
    .await;
}

#[tokio::test]
async fn a_deposed_server_and_half_a_snapshot_change_nothing() {
    let impostor = Impostor::default();
    let say = |message| *impostor.script.lock().unwrap() = vec![message];
    say(snapshot(5, 40));
    let agent =
        Agent::builder("shop").no_cache().server(impostor.serve().to_string()).start().unwrap();
    soon("the agent is ready", agent.ready()).await;
    for message in [snapshot(4, 41), ServerMessage { more: true, ..snapshot(6, 42) }] {
        say(message);
        let hellos = impostor.hellos();
        until("it has heard that, and hung up", async || impostor.hellos() >= hellos + 2).await;
        assert_eq!(agent.revision(), Some(40));
    }
}

#[tokio::test]
async fn a_snapshot_is_answered_at_once_and_an_update_after_the_servers_gap() {
    let (long, short) = (Duration::from_secs(3_600), Duration::from_millis(200));
    let impostor = Impostor { patient: true, ..Impostor::default() };
    *impostor.script.lock().unwrap() = vec![
        ServerMessage { report_gap: Some(duration(long)), ..snapshot(1, 1) },
        ServerMessage { report_gap: Some(duration(short)), welcome: None, ..snapshot(1, 2) },
    ];
    let _agent =
        Agent::builder("shop").no_cache().server(impostor.serve().to_string()).start().unwrap();
    until("both are answered", async || impostor.waits.lock().unwrap().len() >= 2).await;
    assert!(impostor.waits.lock().unwrap()[1] >= short * 9 / 10);
}

#[tokio::test]
async fn an_agent_that_stops_gives_the_answer_that_it_was_holding() {
    let impostor = Impostor { patient: true, ..Impostor::default() };
    let report_gap = Some(duration(Duration::from_secs(3_600)));
    *impostor.script.lock().unwrap() =
        vec![snapshot(1, 1), ServerMessage { report_gap, welcome: None, ..snapshot(1, 2) }];
    let agent =
        Agent::builder("shop").no_cache().server(impostor.serve().to_string()).start().unwrap();
    until("it has the update", async || agent.revision() == Some(2)).await;
    agent.shutdown().await;
    until("both are answered", async || impostor.waits.lock().unwrap().len() >= 2).await;
}

#[tokio::test]
async fn a_ready_agent_has_already_told_of_its_connection() {
    let plane = Plane::start().await;
    for _ in 0..50 {
        let agent = plane.agent("shop").await;
        let mut events = agent.events();
        assert!(agent.is_connected());
        agent.shutdown().await;
        assert!(matches!(events.recv().await, Some(Event::Disconnected)));
    }
}

#[tokio::test]
async fn an_agent_moves_on_to_its_next_server() {
    let (dead, plane) = (Relay::start(None).await, Plane::start().await);
    let agent = Agent::builder("shop")
        .no_cache()
        .server(dead.url())
        .server(plane.relay.url())
        .start()
        .unwrap();
    soon("the agent is ready", agent.ready()).await;
    assert_eq!((dead.accepted(), agent.is_connected()), (1, true));
}

#[tokio::test]
async fn an_agent_learns_of_other_servers_and_passes_over_a_paused_one() {
    let (plane, impostor) = (Plane::start().await, Impostor::default());
    let paused = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let servers = vec![format!("http://{}", paused.local_addr().unwrap()), plane.relay.url()];
    impostor.script.lock().unwrap().push(ServerMessage { servers, ..snapshot(1, 99) });
    let builder =
        Agent::builder("shop").no_cache().server(impostor.serve().to_string()).namespace("default");
    let _agent = builder.keepalive(3_600 * SECOND, 2 * SECOND).start().unwrap();
    until("it has joined the third", async || plane.agents().await.len() == 1).await;
}

#[tokio::test]
async fn the_link_lasts_as_long_as_any_guard() {
    let plane = Plane::start().await;
    let agent = plane.agent("shop").await;
    let (guard, mut events) = (agent.guard("db").unwrap(), agent.events());
    drop(agent);
    plane.apply("policies: { db: {} }").await;
    assert!(matches!(
        soon("the change arrives", events.recv()).await,
        Some(Event::PoliciesApplied { .. })
    ));
    drop(guard);
    assert_eq!(soon("the link ends", events.recv()).await, Some(Event::Disconnected));
    assert_eq!(soon("all is freed", events.recv()).await, None);
}
