//! Steady load over three real processes, one of which stops or is killed.

use std::collections::HashMap;
use std::env;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fuseboard_agent::Agent;
use fuseboard_agent::registry::Registration;
use fuseboard_tests::{Plane, soon, until};
use http::Method;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use super::rig::Caller;

const SERVER: &str = "INSTANCE_OF_SERVER";

/// Serves HTTP and gRPC until its input ends, then shuts its agent down and exits without draining.
#[tokio::test]
#[ignore = "it is the program that the other tests here start"]
async fn instance() {
    let server = env::var(SERVER).expect("the tests in this module set it");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let own = Registration::new("127.0.0.1", listener.local_addr().unwrap().port());
    let router = tonic::service::Routes::new(tonic_health::server::health_reporter().1)
        .into_axum_router()
        .route("/", axum::routing::any(|| tokio::time::sleep(Duration::from_millis(5))));
    tokio::spawn(axum::serve(listener, router).into_future());
    let agent =
        Agent::builder("payments").no_cache().server(server).namespace("default").start().unwrap();
    let listing = agent.register(own.id(std::process::id().to_string())).unwrap();
    listing.up();
    tokio::io::stdin().read_to_end(&mut Vec::new()).await.unwrap();
    agent.shutdown().await;
}

/// Calls by the port that answered them, or by their error.
type Tally = Arc<Mutex<HashMap<Result<u16, String>, usize>>>;

struct Scene {
    children: Vec<Child>,
    callers: Vec<Caller>,
    tally: Tally,
    _load: JoinSet<()>,
    _plane: Plane,
}

impl Scene {
    /// Three callers, each with two HTTP calls and one gRPC call under way at a time.
    async fn start(policy: &str, method: Method) -> Self {
        let plane = Plane::start().await;
        let spawn = |_| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--ignored", "--exact", "registry::processes::instance"]);
            command.env(SERVER, plane.addr().to_string()).kill_on_drop(true);
            command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap()
        };
        let children = (0..3).map(spawn).collect();
        let callers: Vec<_> = (0..3).map(|_| Caller::new(plane.builder("shop"), policy)).collect();
        until("all are up", async || callers.iter().all(|it| it.found.preferred().len() == 3))
            .await;
        let (tally, mut load) = (Tally::default(), JoinSet::new());
        for (caller, grpc) in callers.iter().flat_map(|it| [(it, false), (it, false), (it, true)]) {
            let (caller, method, tally) = (caller.clone(), method.clone(), Arc::clone(&tally));
            load.spawn(async move {
                loop {
                    let result = match grpc {
                        true => caller.check().await.map_err(|status| status.to_string()),
                        false => caller.send(method.clone()).await,
                    };
                    *tally.lock().unwrap().entry(result).or_default() += 1;
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
            });
        }
        let scene = Self { children, callers, tally, _load: load, _plane: plane };
        scene.more_calls().await;
        scene
    }

    /// Waits for 500 more calls, and checks that all so far went well, at three instances.
    async fn more_calls(&self) {
        let total = || self.tally.lock().unwrap().values().sum::<usize>();
        let enough = total() + 500;
        until("more calls have ended", async || total() >= enough).await;
        let tally = self.tally.lock().unwrap();
        assert!(tally.len() == 3 && tally.keys().all(Result::is_ok), "{tally:?}");
    }
}

#[tokio::test]
async fn a_clean_stop_fails_no_call_even_without_retries() {
    let mut scene = Scene::start("{}", Method::POST).await;
    // Waiting closes its input.
    assert!(soon("it has stopped", scene.children[0].wait()).await.unwrap().success());
    assert!(scene.callers.iter().all(|caller| caller.found.instances().len() == 2));
    scene.more_calls().await;
}

#[tokio::test]
async fn a_kill_fails_no_idempotent_call_and_leaves_every_rotation() {
    let mut scene = Scene::start("{ retry: {}, idempotent: ['*'] }", Method::GET).await;
    let (id, killed) = (scene.children[0].id().unwrap().to_string(), Instant::now());
    scene.children[0].start_kill().unwrap();
    for Caller { found, .. } in &mut scene.callers {
        while found.preferred().iter().any(|instance| instance.id() == id) {
            soon("the caller hears", found.changed()).await;
        }
        assert!(found.instances().iter().any(|it| it.id() == id && it.is_suspect()));
    }
    println!("out of every rotation after {:.1?}", killed.elapsed());
    scene.more_calls().await;
}
