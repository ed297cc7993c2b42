//! A server on loopback, and an agent that does only what a test tells it to.

use std::collections::BTreeMap;
use std::time::Duration;

use fuseboard::{Options, Server};
use fuseboard_core::policy::PolicyFile;
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_client::AgentsClient;
use fuseboard_proto::v1::policies_client::PoliciesClient;
use fuseboard_proto::v1::states_client::StatesClient;
use fuseboard_proto::v1::*;
use prost::Message;
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Status, Streaming};

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it never happened")
}

pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

pub(crate) struct Board {
    pub(crate) server: Server,
    pub(crate) options: Options,
    pub(crate) data: TempDir,
    pub(crate) channel: Channel,
}

impl Board {
    pub(crate) async fn start() -> Self {
        Self::start_with(|options| options).await
    }

    pub(crate) async fn start_with(adjust: impl FnOnce(Options) -> Options) -> Self {
        let data = tempfile::tempdir().unwrap();
        let options = Options::new(data.path()).listen("127.0.0.1:0".parse().unwrap());
        Self::serve(adjust(options), data).await
    }

    async fn serve(options: Options, data: TempDir) -> Self {
        let server = Server::start(options.clone()).await.unwrap();
        let channel = endpoint(&server).connect_lazy();
        Self { options: options.listen(server.addr()), server, data, channel }
    }

    /// Starts again on the same port and folder.
    pub(crate) async fn restart(self) -> Self {
        self.server.stop().await;
        Self::serve(self.options, self.data).await
    }

    /// A connection whose streams stall as soon as they are not read.
    pub(crate) fn narrow(&self) -> Channel {
        endpoint(&self.server).initial_stream_window_size(4_096).connect_lazy()
    }

    pub(crate) fn policies(&self) -> PoliciesClient<Channel> {
        PoliciesClient::new(self.channel.clone())
    }

    pub(crate) fn states(&self) -> StatesClient<Channel> {
        StatesClient::new(self.channel.clone())
    }

    pub(crate) async fn send(&self, request: ApplyRequest) -> Result<ApplyResponse, Status> {
        Ok(self.policies().apply(request).await?.into_inner())
    }

    pub(crate) async fn apply(&self, policies: &str) -> u64 {
        self.send(request(policies)).await.unwrap().revision
    }

    pub(crate) async fn get(&self) -> GetResponse {
        self.policies().get(GetRequest::default()).await.unwrap().into_inner()
    }

    pub(crate) async fn statuses(&self) -> Vec<ResourceStatus> {
        self.states().list(ListStatesRequest::default()).await.unwrap().into_inner().resources
    }

    pub(crate) async fn agents(&self) -> Vec<AgentInfo> {
        let mut client = AgentsClient::new(self.channel.clone());
        client.list(ListAgentsRequest::default()).await.unwrap().into_inner().agents
    }

    pub(crate) async fn force(&self, resource: &str, lasts: Option<Duration>) -> ResourceStatus {
        let request = force(resource, lasts);
        self.states().force(request).await.unwrap().into_inner().status.unwrap()
    }

    pub(crate) async fn reset(&self, resource: &str) -> Result<ResourceStatus, Status> {
        let request =
            ResetRequest { resource: resource.into(), who: "bo".into(), ..Default::default() };
        Ok(self.states().reset(request).await?.into_inner().status.unwrap())
    }

    /// An agent that has taken its snapshot.
    pub(crate) async fn agent(&self, resources: &[&str]) -> Agent {
        let mut agent = Agent::connect(self.channel.clone(), hello(resources)).await.unwrap();
        agent.obey().await;
        agent
    }

    /// Two agents whose failures have opened the resource's breaker.
    pub(crate) async fn trip(&self, resource: &str) -> [Agent; 2] {
        let mut agents = [self.agent(&[resource]).await, self.agent(&[resource]).await];
        for agent in &agents {
            agent.report(resource, 50, 50).await;
        }
        for agent in &mut agents {
            while !agent.sees_open(resource) {
                agent.obey().await;
            }
        }
        agents
    }
}

pub(crate) fn endpoint(server: &Server) -> Endpoint {
    Endpoint::from_shared(format!("http://{}", server.addr())).unwrap()
}

pub(crate) fn request(policies: &str) -> ApplyRequest {
    let file = PolicyFile::parse(&format!("policies: {policies}"), "test").unwrap();
    ApplyRequest {
        policies: file
            .policies
            .iter()
            .map(|(name, policy)| (name.clone(), policy.into()))
            .collect(),
        alerts: file.alerts.iter().map(|(name, rule)| (name.clone(), rule.into())).collect(),
        capabilities: fuseboard_core::policy::keys::capabilities(),
        ..ApplyRequest::default()
    }
}

/// Policies of about 4 KiB, which differ from one `version` to the next.
pub(crate) fn bulky(names: std::ops::Range<usize>, version: usize) -> ApplyRequest {
    let classes: Vec<_> = (0..50).map(|n| format!("c{version}-{n:075}")).collect();
    let mut request = request(&format!("{{p: {{failures: {{ignore: {classes:?}}}}}}}"));
    let policy = request.policies.remove("p").unwrap();
    request.policies = names.map(|n| (format!("p{n}"), policy.clone())).collect();
    request
}

pub(crate) fn force(resource: &str, lasts: Option<Duration>) -> ForceRequest {
    use force_request::End;
    ForceRequest {
        resource: resource.into(),
        state: State::ForcedOpen.into(),
        end: Some(lasts.map_or(End::Forever(true), |lasts| End::Duration(duration(lasts)))),
        who: "al".into(),
        message: "maintenance".into(),
        ..ForceRequest::default()
    }
}

pub(crate) fn hello(resources: &[&str]) -> Hello {
    Hello {
        service: "checkout".into(),
        process_id: fastrand::u64(1..),
        resources: resources.iter().map(ToString::to_string).collect(),
        ..Hello::default()
    }
}

#[derive(Debug)]
pub(crate) struct Agent {
    outbox: mpsc::Sender<AgentMessage>,
    pub(crate) inbox: Streaming<ServerMessage>,
    pub(crate) welcome: Welcome,
    pub(crate) revision: u64,
    pub(crate) policies: BTreeMap<String, Policy>,
    pub(crate) verdicts: BTreeMap<String, Verdict>,
}

impl Agent {
    pub(crate) async fn connect(channel: Channel, hello: Hello) -> Result<Self, Status> {
        let (outbox, outgoing) = mpsc::channel(16);
        outbox.send(AgentMessage { kind: Some(Kind::Hello(hello)) }).await.unwrap();
        let inbox = AgentsClient::new(channel).attach(ReceiverStream::new(outgoing)).await?;
        let (welcome, revision, policies, verdicts) = Default::default();
        Ok(Self { outbox, inbox: inbox.into_inner(), welcome, revision, policies, verdicts })
    }

    pub(crate) async fn send(&self, kind: Kind) {
        self.outbox.send(AgentMessage { kind: Some(kind) }).await.unwrap();
    }

    /// The next update, with all its parts joined.
    pub(crate) async fn next(&mut self) -> Result<ServerMessage, Status> {
        let mut whole = ServerMessage::default();
        loop {
            let part = soon(self.inbox.message()).await?.expect("the stream ended");
            whole.merge(&*part.encode_to_vec()).unwrap();
            if !part.more {
                return Ok(whole);
            }
        }
    }

    /// Applies the next update, and acknowledges it.
    pub(crate) async fn obey(&mut self) -> ServerMessage {
        let message = self.next().await.unwrap();
        self.apply(message.clone()).await;
        message
    }

    pub(crate) async fn apply(&mut self, message: ServerMessage) {
        self.welcome = message.welcome.unwrap_or(self.welcome.clone());
        self.verdicts
            .extend(message.verdicts.into_iter().map(|word| (word.resource.clone(), word)));
        if let Some(update) = message.policies {
            self.policies.retain(|name, _| !update.complete && !update.deleted.contains(name));
            self.policies.extend(update.policies);
            self.revision = update.revision;
            self.send(Kind::Ack(Ack { revision: self.revision, refusal: String::new() })).await;
        }
    }

    pub(crate) async fn reach(&mut self, revision: u64) {
        while self.revision < revision {
            self.obey().await;
        }
    }

    pub(crate) fn sees_open(&self, resource: &str) -> bool {
        let phase = self.verdicts.get(resource).and_then(|verdict| verdict.phase);
        matches!(phase, Some(verdict::Phase::Open(_)))
    }

    pub(crate) fn calls(&self, resource: &str, calls: u64, failures: u64) -> Report {
        let first = Generation { epoch: self.welcome.epoch, counter: 0 };
        Report {
            resource: resource.into(),
            generation: self.verdicts.get(resource).map_or(Some(first), |word| word.generation),
            local_state: State::Closed.into(),
            evidence: Some(Counts { calls, failures, slow: 0 }),
            traffic: Some(Traffic {
                successes: calls - failures,
                failures: (failures > 0).then(|| ("error".into(), failures)).into_iter().collect(),
                ..Traffic::default()
            }),
            ..Report::default()
        }
    }

    pub(crate) async fn report(&self, resource: &str, calls: u64, failures: u64) {
        let reports = vec![self.calls(resource, calls, failures)];
        self.send(Kind::Reports(Reports { reports })).await;
    }

    /// Waits until the server has taken in all that was sent, by naming one more resource.
    pub(crate) async fn flush(&mut self, new_name: &str) {
        self.report(new_name, 0, 0).await;
        while !self.verdicts.contains_key(new_name) {
            self.obey().await;
        }
    }
}
