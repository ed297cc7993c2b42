//! A real server on loopback, behind a relay so that its address outlives a restart.

use std::net::SocketAddr;
use std::time::Duration;

use fuseboard::{Options, Server};
use fuseboard_agent::{Agent, Builder};
use fuseboard_core::policy::PolicyFile;
use fuseboard_proto::v1;
use fuseboard_proto::v1::agents_client::AgentsClient;
use fuseboard_proto::v1::policies_client::PoliciesClient;
use fuseboard_proto::v1::states_client::StatesClient;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};

use crate::{Relay, soon};

/// A control plane for one test.
pub struct Plane {
    /// What agents connect through. The test's own requests go around it.
    pub relay: Relay,
    running: Option<(Server, Channel)>,
    tune: fn(Options) -> Options,
    data: TempDir,
}

impl Plane {
    /// Starts a server with an empty store.
    pub async fn start() -> Self {
        Self::start_with(|options| options).await
    }

    /// Starts a server with an empty store and options of the test's own.
    pub async fn start_with(tune: fn(Options) -> Options) -> Self {
        let mut plane = Self {
            relay: Relay::start(None).await,
            running: None,
            tune,
            data: TempDir::new().unwrap(),
        };
        plane.restart().await;
        plane
    }

    /// Stops the server, and keeps its store.
    pub async fn stop(&mut self) {
        if let Some((server, _)) = self.running.take() {
            server.stop().await;
        }
        self.relay.point_at(None);
    }

    /// Starts the server on the same store, after stopping it if it runs.
    pub async fn restart(&mut self) {
        self.stop().await;
        let options = Options::new(self.data.path()).listen(SocketAddr::from(([127, 0, 0, 1], 0)));
        let server = Server::start((self.tune)(options)).await.unwrap();
        let channel =
            Endpoint::from_shared(format!("http://{}", server.addr())).unwrap().connect_lazy();
        self.relay.point_at(Some(server.addr()));
        self.running = Some((server, channel));
    }

    /// The running server's own address.
    pub fn addr(&self) -> SocketAddr {
        self.running.as_ref().unwrap().0.addr()
    }

    /// A channel straight to the running server.
    pub fn channel(&self) -> Channel {
        self.running.as_ref().unwrap().1.clone()
    }

    /// An agent of this server, not yet started.
    pub fn builder(&self, service: &str) -> Builder {
        Agent::builder(service).no_cache().server(self.relay.url()).namespace("default")
    }

    /// An agent that has its snapshot.
    pub async fn agent(&self, service: &str) -> Agent {
        let agent = self.builder(service).start().unwrap();
        soon("the agent is ready", agent.ready()).await;
        agent
    }

    /// Applies a policy file, and returns the revision.
    pub async fn apply(&self, file: &str) -> u64 {
        let file = PolicyFile::parse(file, "test").unwrap();
        let request = v1::ApplyRequest {
            policies: file
                .policies
                .iter()
                .map(|(name, policy)| (name.clone(), policy.into()))
                .collect(),
            alerts: file.alerts.iter().map(|(name, alert)| (name.clone(), alert.into())).collect(),
            capabilities: fuseboard_core::policy::keys::capabilities(),
            ..Default::default()
        };
        PoliciesClient::new(self.channel()).apply(request).await.unwrap().into_inner().revision
    }

    /// Forces a state for a time, or until a reset.
    pub async fn force(&self, resource: &str, state: v1::State, time: Option<Duration>) {
        use v1::force_request::End;
        let end =
            Some(time.map_or(End::Forever(true), |time| End::Duration(time.try_into().unwrap())));
        let request = v1::ForceRequest {
            resource: resource.into(),
            state: state.into(),
            end,
            ..Default::default()
        };
        StatesClient::new(self.channel()).force(request).await.unwrap();
    }

    /// Removes a force and closes the breaker.
    pub async fn reset(&self, resource: &str) {
        let request = v1::ResetRequest { resource: resource.into(), ..Default::default() };
        StatesClient::new(self.channel()).reset(request).await.unwrap();
    }

    /// What the server knows of a resource, which is nothing for one that it has not heard of.
    pub async fn status(&self, resource: &str) -> v1::ResourceStatus {
        let request = v1::ListStatesRequest { resource: resource.into(), ..Default::default() };
        let list = StatesClient::new(self.channel()).list(request).await.unwrap().into_inner();
        list.resources.into_iter().find(|status| status.name == resource).unwrap_or_default()
    }

    /// The connected agents.
    pub async fn agents(&self) -> Vec<v1::AgentInfo> {
        AgentsClient::new(self.channel())
            .list(v1::ListAgentsRequest::default())
            .await
            .unwrap()
            .into_inner()
            .agents
    }
}
