use fuseboard::{Access, Role};
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_client::AgentsClient;
use fuseboard_proto::v1::policies_client::PoliciesClient;
use fuseboard_proto::v1::registry_client::RegistryClient;
use fuseboard_proto::v1::states_client::StatesClient;
use fuseboard_proto::v1::*;
use tokio_stream::StreamExt;
use tonic::transport::Channel;
use tonic::{Code, Streaming};

use super::{access, bearer};
use crate::support::{Board, bulky, hello, soon, until};

const ADMIN: (&str, Role, &str) = ("admin", Role::Admin, "*");
const KEPT: (&str, Role, &str) = ("kept", Role::Agent, "default");

async fn board() -> Board {
    let tokens = [ADMIN, KEPT, ("leaving", Role::Admin, "default")];
    Board::start_with(|options| options.access(access(&tokens))).await
}

async fn join(channel: Channel, token: &str) -> Streaming<ServerMessage> {
    let hello =
        AgentMessage { kind: Some(Kind::Hello(Hello { service: token.into(), ..hello(&[]) })) };
    let messages = tokio_stream::once(hello).chain(tokio_stream::pending());
    AgentsClient::with_interceptor(channel, bearer(token))
        .attach(messages)
        .await
        .unwrap()
        .into_inner()
}

async fn services(board: &Board) -> Vec<String> {
    let mut client = AgentsClient::with_interceptor(board.channel.clone(), bearer("admin"));
    let list = client.list(ListAgentsRequest::default()).await.unwrap().into_inner();
    list.agents.into_iter().map(|agent| agent.service).collect()
}

async fn end<T>(mut stream: Streaming<T>) -> Code {
    loop {
        if let Err(status) = soon(stream.next()).await.expect("it ended as if all were well") {
            return status.code();
        }
    }
}

#[tokio::test]
async fn the_streams_of_a_token_that_is_removed_or_narrowed_end_and_others_go_on() {
    for after in [&[ADMIN, KEPT][..], &[ADMIN, KEPT, ("leaving", Role::Admin, "other")]] {
        let board = board().await;
        let channel = || board.channel.clone();
        let (agent, _kept) = (join(channel(), "leaving").await, join(channel(), "kept").await);
        let mut states = StatesClient::with_interceptor(channel(), bearer("leaving"));
        let watch = states.watch(WatchRequest::default()).await.unwrap().into_inner();
        let mut registry = RegistryClient::with_interceptor(channel(), bearer("leaving"));
        let instances =
            registry.watch(WatchInstancesRequest::default()).await.unwrap().into_inner();

        board.server.set_access(access(after)).unwrap();
        let refusal = states.list(ListStatesRequest::default()).await.unwrap_err().code();
        for code in [end(agent).await, end(watch).await, end(instances).await, refusal] {
            assert!([Code::Unauthenticated, Code::PermissionDenied].contains(&code), "{code:?}");
        }
        until(async || services(&board).await == ["kept"]).await;
    }
}

#[tokio::test]
async fn a_revoked_agent_that_does_not_read_leaves_the_fleet_too() {
    let board = board().await;
    let mut policies = PoliciesClient::with_interceptor(board.channel.clone(), bearer("admin"));
    policies.apply(bulky(0..400, 0)).await.unwrap();
    let _deaf = join(board.narrow(), "leaving").await;
    assert_eq!(services(&board).await, ["leaving"]);
    board.server.set_access(access(&[ADMIN])).unwrap();
    until(async || services(&board).await.is_empty()).await;
}

#[tokio::test]
async fn a_running_server_cannot_lose_all_its_tokens() {
    let board = board().await;
    board.server.set_access(Access::default()).unwrap_err();
    let refusal = board.policies().get(GetRequest::default()).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unauthenticated);
}
