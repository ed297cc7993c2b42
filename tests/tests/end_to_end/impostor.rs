//! A server that says what the test tells it to, and then hangs up.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_server::{Agents, AgentsServer};
use fuseboard_proto::v1::{self, AgentMessage, ServerMessage};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

#[derive(Clone, Default)]
pub(crate) struct Impostor {
    pub(crate) script: Arc<Mutex<Vec<ServerMessage>>>,
    /// When each process said hello.
    pub(crate) hellos: Arc<Mutex<HashMap<u64, Vec<Instant>>>>,
    /// Whether it waits for an `Ack` after each message.
    pub(crate) patient: bool,
    /// How long each `Ack` took.
    pub(crate) waits: Arc<Mutex<Vec<Duration>>>,
}

impl Impostor {
    pub(crate) fn serve(&self) -> SocketAddr {
        let incoming =
            TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let addr = incoming.local_addr().unwrap();
        tokio::spawn(
            tonic::transport::Server::builder()
                .serve_with_incoming(AgentsServer::new(self.clone()), incoming),
        );
        addr
    }

    pub(crate) fn hellos(&self) -> usize {
        self.hellos.lock().unwrap().values().map(Vec::len).sum()
    }
}

pub(crate) fn snapshot(epoch: u64, revision: u64) -> ServerMessage {
    ServerMessage {
        welcome: Some(v1::Welcome { store_id: "impostor".into(), epoch, replaced: false }),
        policies: Some(v1::PolicyUpdate { revision, complete: true, ..Default::default() }),
        ..Default::default()
    }
}

#[tonic::async_trait]
impl Agents for Impostor {
    type AttachStream = BoxStream<'static, Result<ServerMessage, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let mut heard = request.into_inner();
        let first = heard.message().await?.and_then(|message| message.kind);
        let Some(Kind::Hello(hello)) = first else { panic!("no hello: {first:?}") };
        let script: Vec<_> = self.script.lock().unwrap().iter().cloned().map(Ok).collect();
        self.hellos.lock().unwrap().entry(hello.process_id).or_default().push(Instant::now());
        if !self.patient {
            return Ok(Response::new(stream::iter(script).boxed()));
        }
        let (sender, said) = tokio::sync::mpsc::unbounded_channel();
        let waits = Arc::clone(&self.waits);
        tokio::spawn(async move {
            for message in script {
                let sent = Instant::now();
                sender.send(message).unwrap();
                while !matches!(heard.message().await.unwrap().unwrap().kind, Some(Kind::Ack(_))) {}
                waits.lock().unwrap().push(sent.elapsed());
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(said).boxed()))
    }

    async fn list(
        &self,
        _: Request<v1::ListAgentsRequest>,
    ) -> Result<Response<v1::ListAgentsResponse>, Status> {
        Err(Status::unimplemented("an impostor lists nobody"))
    }
}
