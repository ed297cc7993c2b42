//! The least that a tonic server can do for agents: it decodes their reports, and when one holds
//! a failure it broadcasts an open verdict. It keeps no state and writes nothing.

use std::time::Duration;

use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_server::{Agents, AgentsServer};
use fuseboard_proto::v1::verdict::{Open, Phase};
use fuseboard_proto::v1::{
    AgentMessage, ListAgentsRequest, ListAgentsResponse, PolicyUpdate, Report, ServerMessage,
    Verdict, Welcome,
};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

/// The same as Fuseboard's server has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    println!("listening on {}", incoming.local_addr()?);
    let service = AgentsServer::new(Bare(watch::Sender::default()));
    Ok(Server::builder().serve_with_incoming(service, incoming).await?)
}

struct Bare(watch::Sender<ServerMessage>);

#[tonic::async_trait]
impl Agents for Bare {
    type AttachStream = BoxStream<'static, Result<ServerMessage, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let (mut messages, latest) = (request.into_inner(), self.0.clone());
        tokio::spawn(async move {
            while let Ok(Some(message)) = messages.message().await {
                let Some(Kind::Reports(all)) = message.kind else { continue };
                let failed = |report: &Report| report.evidence.is_some_and(|it| it.failures > 0);
                if let Some(report) = all.reports.into_iter().find(failed) {
                    latest.send_replace(open(report));
                }
            }
        });
        let snapshot = ServerMessage {
            welcome: Some(Welcome::default()),
            policies: Some(PolicyUpdate::default()),
            ..ServerMessage::default()
        };
        let news = WatchStream::from_changes(self.0.subscribe());
        Ok(Response::new(stream::iter([snapshot]).chain(news).map(Ok).boxed()))
    }

    async fn list(
        &self,
        _: Request<ListAgentsRequest>,
    ) -> Result<Response<ListAgentsResponse>, Status> {
        Err(Status::unimplemented("this server keeps no list"))
    }
}

fn open(Report { resource, generation, .. }: Report) -> ServerMessage {
    let wait = Some(duration(Duration::from_mins(5)));
    let phase = Some(Phase::Open(Open { retry_after: wait, lifetime: wait }));
    let verdict = Verdict { resource, generation, phase, ..Verdict::default() };
    ServerMessage { verdicts: vec![verdict], ..ServerMessage::default() }
}
