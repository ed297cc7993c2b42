//! The agent as a guest in a process: its thread, forks, and the service's log subscriber.

use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use fuseboard_agent::registry::Registration;
use fuseboard_agent::{Agent, Error, Guard, State};
use fuseboard_tests::{PATIENCE, Plane, soon, until};
use tokio::process::Command;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

const SERVER: &str = "TEST_SERVER";

/// Runs the current test again, alone in a process that finds the server in [`SERVER`].
fn run_alone(plane: &Plane) -> impl Future<Output = ()> + use<> {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &test]).env(SERVER, plane.relay.url());
    let child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    async {
        let output = soon("the process ends", child.wait_with_output()).await.unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }
}

fn start(server: &str) -> Agent {
    let agent = Agent::builder("shop").no_cache().server(server).start().unwrap();
    block_until("the agent is connected", || agent.is_connected());
    agent
}

fn block_until(what: &str, holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `work` in a forked child, and returns a function that says whether it succeeded.
#[cfg(unix)]
#[expect(unsafe_code, reason = "the standard library cannot fork")]
fn fork(work: impl FnOnce()) -> impl FnOnce() -> bool {
    // SAFETY: The child runs only `work`, and never returns to the test harness.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: These take plain numbers. The alarm ends a child that hangs.
        unsafe {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err().into(),
            )
        }
    }
    move || {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        unsafe { libc::waitpid(child, &mut status, 0) == child && status == 0 }
    }
}

#[cfg(unix)]
#[test]
fn forked_children_have_their_own_links_and_timers() {
    if let Ok(server) = std::env::var(SERVER) {
        let agent = start(&server);
        let guard = agent.guard("db").unwrap();
        let register = || agent.register(Registration::new("127.0.0.1", 80));
        let listing = std::cell::Cell::new(Some(register().unwrap()));
        let work = || {
            let never = guard.call(std::future::pending::<Result<(), ()>>());
            assert!(matches!(never.wait(), Err(Error::Timeout(_))));
            block_until("the second revision has come", || agent.revision() == Some(2));
        };
        let child = || {
            let _own = register().unwrap();
            drop(listing.take());
            assert!(register().is_err(), "the parent's handle cancelled the child's registration");
            work();
        };
        let children = [fork(child), fork(child)];
        work();
        return assert!(children.into_iter().all(|succeeded| succeeded()));
    }
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let plane = Plane::start().await;
        plane.apply("policies: { db: { timeout: 10ms } }").await;
        let process = run_alone(&plane);
        until("the parent and both children are connected", async || {
            plane.agents().await.len() == 3
        })
        .await;
        let agents = plane.agents().await;
        let instances: std::collections::HashSet<_> =
            agents.iter().map(|it| &it.instance).collect();
        assert_eq!(instances.len(), 3);
        plane.apply("policies: { db: { timeout: 20ms } }").await;
        process.await;
    });
}

#[cfg(unix)]
#[test]
fn a_forked_child_has_the_slots_and_probes_that_were_taken_at_the_fork() {
    if std::env::var(SERVER).is_err() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        return runtime.block_on(async { run_alone(&Plane::start().await).await });
    }
    let policies = "policies:
      db: { bulkhead: { max_concurrent: 2 } }
      api: { breaker: { minimum_calls: 1, open_for: 10ms, probes: 1 } }";
    let agent = Agent::local(policies).unwrap();
    let [db, api] = ["db", "api"].map(|name| agent.guard(name).unwrap());
    api.try_acquire().unwrap().failure("connect");
    block_until("a probe runs", || api.try_acquire().map(std::mem::forget).is_ok());
    let [_never_ends, ends] = [(); 2].map(|()| db.try_acquire().unwrap());
    let child = fork(|| {
        db.try_acquire().unwrap().success();
        ends.success();
        let _both = [(); 2].map(|()| db.try_acquire().unwrap());
        assert!(db.try_acquire().is_err());
        api.try_acquire().unwrap().success();
    });
    assert!(child());
}

#[cfg(target_os = "linux")]
#[test]
fn the_background_thread_ends_with_the_last_agent_and_starts_with_the_next() {
    if let Ok(server) = std::env::var(SERVER) {
        let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm"));
        let names = || std::fs::read_dir("/proc/self/task").unwrap().flatten().flat_map(name);
        let is_running = || names().any(|name| name == "fuseboard\n");
        for _ in 0..2 {
            let agent = start(&server);
            assert!(is_running());
            drop(agent);
            block_until("the thread has ended", || !is_running());
        }
        return;
    }
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async { run_alone(&Plane::start().await).await });
}

/// Ships each log line through a guard, as a subscriber that posts to a collector would.
struct Shipper(Guard, mpsc::Sender<State>);

impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for Shipper {
    fn on_event(&self, _: &tracing::Event<'_>, _: Context<'_, S>) {
        drop(self.0.try_acquire());
        // This takes the breaker's lock.
        self.0.set_override(None);
        self.1.send(self.0.state()).unwrap();
    }
}

#[test]
fn a_log_subscriber_may_use_the_guard_that_logs() {
    let agent = Agent::local("policies: { logs: { breaker: { minimum_calls: 1 } } }").unwrap();
    let (guard, (sender, states)) = (agent.guard("logs").unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        let _logs =
            tracing_subscriber::registry().with(Shipper(guard.clone(), sender)).set_default();
        guard.try_acquire().unwrap().failure("io");
    });
    assert_eq!(states.recv_timeout(PATIENCE), Ok(State::Open));
}
