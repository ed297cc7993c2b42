//! Arbitrary messages to a real agent that is making calls.

use std::collections::VecDeque;
use std::time::Duration;

use fuseboard_agent::registry::Registration;
use fuseboard_agent::{Agent, Guard};
use fuseboard_proto::v1::agents_server::{Agents, AgentsServer};
use fuseboard_proto::v1::{self, AgentMessage, ServerMessage};
use fuseboard_tests::{soon, until};
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::for_each_seed;
use crate::messages::Generator;
use crate::server::POLICIES;
use crate::values::{RESOURCES, SERVICES, pick};

const MESSAGES: usize = 150;
const LAST_REVISION: u64 = 123_456;

type Line = mpsc::Sender<Result<ServerMessage, Status>>;

#[test]
fn an_agent_survives_any_message_and_then_obeys_a_good_one() {
    for_each_seed(8, 48, async |seed| {
        let mut generator = Generator::new(seed);
        let (opened, mut lines) = mpsc::channel(1);
        let incoming =
            TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let url = format!("http://{}", incoming.local_addr().unwrap());
        let server = tonic::transport::Server::builder();
        tokio::spawn(server.serve_with_incoming(AgentsServer::new(Mouthpiece(opened)), incoming));
        let mut line: Line = mpsc::channel(1).0;
        let mut say = async |message: ServerMessage| {
            while line.send(Ok(message.clone())).await.is_err() {
                line = soon("the agent connects", lines.recv()).await.unwrap();
            }
        };

        let builder = Agent::builder(SERVICES[0]).no_cache().server(&url).defaults(POLICIES);
        let agent = builder.runtime(tokio::runtime::Handle::current()).start().unwrap();
        let guards = RESOURCES.map(|name| agent.guard(name).unwrap());
        let _listing = agent.register(Registration::new("host.invalid", 1).id("a")).unwrap();
        // A discovery only lists instances, and connects to none.
        let discovery = agent.discover(SERVICES[1]).unwrap();
        let (mut calls, mut permits) = (JoinSet::new(), VecDeque::new());
        for _ in 0..MESSAGES {
            let message = generator.encoded(".fuseboard.v1.ServerMessage");
            let mut message = ServerMessage::decode(&*message).unwrap();
            // The agent would connect to these, so each is this server or no address at all.
            for server in &mut message.servers {
                *server = pick(&mut generator.random, &[&*url, "", "http://[", "not a url"]).into();
            }
            soon("the agent reads", say(message)).await;
            for guard in &guards {
                calls.spawn(call(guard.clone(), generator.random.bool()));
                permits.extend(guard.try_acquire().map(|permit| permit.into_owned()));
                let _ = (guard.state(), guard.is_degraded(), discovery.preferred());
            }
            permits.drain(..permits.len().saturating_sub(2)).for_each(|permit| permit.success());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }

        until("the agent obeys a good snapshot", async || {
            say(snapshot(LAST_REVISION)).await;
            agent.revision() == Some(LAST_REVISION)
        })
        .await;
        calls.shutdown().await;
        soon("the agent stops", agent.shutdown()).await;
    });
}

async fn call(guard: Guard, works: bool) {
    let attempt = move || async move {
        tokio::task::yield_now().await;
        if works { Ok(()) } else { Err(std::io::Error::other("it failed")) }
    };
    let _ = guard.call_repeatable(attempt).await;
}

fn snapshot(revision: u64) -> ServerMessage {
    ServerMessage {
        welcome: Some(v1::Welcome { store_id: "mouthpiece".into(), epoch: 1, replaced: false }),
        policies: Some(v1::PolicyUpdate { revision, complete: true, ..Default::default() }),
        ..Default::default()
    }
}

/// A server that sends a snapshot, and then hands the stream to the test.
struct Mouthpiece(mpsc::Sender<Line>);

#[tonic::async_trait]
impl Agents for Mouthpiece {
    type AttachStream = ReceiverStream<Result<ServerMessage, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let mut heard = request.into_inner();
        tokio::spawn(async move { while let Ok(Some(_)) = heard.message().await {} });
        let (line, messages) = mpsc::channel(1);
        line.try_send(Ok(snapshot(0))).unwrap();
        self.0.send(line).await.map_err(|_| Status::unavailable("the test is over"))?;
        Ok(Response::new(ReceiverStream::new(messages)))
    }

    async fn list(
        &self,
        _: Request<v1::ListAgentsRequest>,
    ) -> Result<Response<v1::ListAgentsResponse>, Status> {
        Err(Status::unimplemented("a mouthpiece lists nobody"))
    }
}
