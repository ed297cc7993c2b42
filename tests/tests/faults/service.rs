//! A service with a real agent. It calls at every tick, and checks what its guards do.

use std::io;
use std::rc::Rc;

use anyhow::{Result, ensure};
use fuseboard_agent::simulation::{Connection, Connector};
use fuseboard_agent::{Agent, Guard, State};
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::time::sleep;
use turmoil::net::TcpStream;

use crate::world::{AGENTS, KEEPALIVE, PORT, Phase, SERVER, TICK, URL, View, World};

const DEFAULTS: &str = "
policies:
  tripped: { breaker: { scope: agent, minimum_calls: 1, open_for: 5m } }
  full: { bulkhead: { max_concurrent: 1 } }";

const CONNECTOR: Connector = |_| {
    Box::pin(async {
        Ok(Box::new(TcpStream::connect((SERVER, PORT)).await?) as Box<dyn Connection>)
    })
};

pub(crate) async fn run(number: usize, world: Rc<World>) -> Result<()> {
    let agent = Agent::builder("shop")
        .no_cache()
        .server(URL)
        .namespace("default")
        .instance(format!("agent-{number}"))
        .defaults(DEFAULTS)
        .keepalive(KEEPALIVE, KEEPALIVE)
        .runtime(Handle::current())
        .simulated(CONNECTOR)
        .start()?;
    let names = ["one-sick", "half-sick", "dead", "tripped", "full", "gauge"];
    let [one_sick, half_sick, dead, tripped, full, gauge] =
        names.map(|name| agent.guard(name).unwrap());
    call(&tripped, false)?;
    let _only_permit = full.try_acquire()?;

    let mut revision = None;
    loop {
        if number == 0 {
            (0..5).try_for_each(|_| call(&one_sick, false).map(drop))?;
        } else {
            ensure!(call(&one_sick, true)?, "promise 1 or 2: a healthy caller was refused");
        }
        if world.phase.get() == Phase::Outage {
            let is_sick = number < AGENTS / 2;
            ensure!(call(&half_sick, !is_sick)? || is_sick, "promise 2: half opened it for all");
            world.dead_calls.set(world.dead_calls.get() + u64::from(call(&dead, false)?));
        }
        if agent.revision() != revision {
            ensure!(agent.revision() > revision, "promise 4: revision {revision:?} was undone");
            revision = agent.revision();
            ensure!(tripped.state() == State::Open, "promise 5: a change closed a breaker");
            ensure!(full.try_acquire().is_err(), "promise 5: a change forgot a permit");
            world.count("revisions obeyed");
        }
        if world.phase.get() == Phase::Calm {
            let permits: Vec<_> = (0..100).map_while(|_| gauge.try_acquire().ok()).collect();
            let holds = |name: &&String| agent.guard(name).unwrap().state() == State::ForcedOpen;
            let forces = world.forces.borrow().iter().filter(holds).count();
            let connected = agent.is_connected();
            world.views[number].set(View { connected, revision, gauge: permits.len(), forces });
        }
        sleep(TICK).await;
    }
}

/// Makes a call that takes no time, and says whether it ran.
fn call(guard: &Guard, works: bool) -> Result<bool> {
    let mut ran = false;
    let attempt = async {
        ran = true;
        if works { Ok(()) } else { Err(io::Error::other("it failed")) }
    };
    let ended = guard.call(attempt).into_future().now_or_never().is_some();
    ensure!(ended, "promise 1: a call waited");
    Ok(ran)
}
