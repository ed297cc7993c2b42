//! What an agent sends: its hello, then acknowledgements, reports and registrations.
//!
//! Reading has a task of its own, so that an agent which is slow to listen is still heard.

use std::sync::Arc;

use axum::body::Body;
use bytes::Buf;
use fuseboard_core::fleet::AgentId;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::{self, AgentMessage, Hello};
use prost::Message;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;
use tonic::codec::{BufferSettings, DecodeBuf, Decoder};
use tonic::{Status, Streaming};

use super::outbound::Outbound;
use crate::access::Caller;
use crate::namespace::Namespace;
use crate::request::{self, Scope};

/// The first size of a stream's read buffer. Most reports fit, and it grows for the others.
const BUFFER_BYTES: usize = 1024;

/// tonic's own decoder makes a call into its buffer for every field.
struct FromSlice;

impl Decoder for FromSlice {
    type Item = AgentMessage;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<AgentMessage>, Status> {
        let message = AgentMessage::decode(&*from.copy_to_bytes(from.remaining()));
        message.map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, BUFFER_BYTES)
    }
}

/// An agent's place in its namespace, given up however the stream ends.
struct SessionGuard {
    namespace: Arc<Namespace>,
    id: AgentId,
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.namespace.with_state(|state, now| state.disconnect(self.id, now));
    }
}

/// Reads the hello, and returns the stream's other direction, which starts with the snapshot.
pub(super) async fn accept(
    Scope { namespace, caller }: Scope,
    body: Body,
) -> Result<Outbound, Status> {
    let context = &namespace.context;
    let permit = context.server.agent_streams.take()?;
    let mut messages = Streaming::new_request(FromSlice, body, None, None);
    let hello = hello(&mut messages).await?;
    let refused = |why: &Status| tracing::warn!(why = why.message(), "an agent is refused");
    caller.check_service(&hello.service).inspect_err(refused)?;

    let (current, replacement) = oneshot::channel();
    let (id, snapshot) = namespace.with_state(|state, now| state.connect(&hello, current, now))?;
    let session = SessionGuard { namespace: Arc::clone(&namespace), id };

    let Hello { service, instance, .. } = hello;
    tracing::debug!(namespace = &*namespace.name, service, instance, "agent connected");
    // Its own token, or every report of every agent would take one shared lock.
    let stopping = context.stopping.child_token();
    let reader = tokio::spawn(async move {
        let end = tokio::select! {
            // No report counts once a stop has begun, or the last two to leave would be a quorum.
            biased;
            () = stopping.cancelled() => request::stopping(),
            _ = replacement => replaced(),
            end = listen(&session, &caller, &service, &mut messages) => end.err().unwrap_or_else(|| Status::ok("")),
        };
        tracing::debug!(service, instance, why = end.message(), "agent left");
        end
    });
    Ok(Outbound::new(namespace, id, snapshot, AbortOnDropHandle::new(reader), permit))
}

async fn hello(messages: &mut Streaming<AgentMessage>) -> Result<Hello, Status> {
    let Some(AgentMessage { kind: Some(Kind::Hello(hello)) }) = messages.message().await? else {
        return Err(Status::invalid_argument("the first message of a stream must be Hello"));
    };
    request::name("service", &hello.service)?;
    request::name_or("instance", &hello.instance, "")?;
    request::name_or("version", &hello.version, "")?;
    request::name_or("store_id", hello.held.as_ref().map_or("", |held| &held.store_id), "")?;
    Ok(hello)
}

async fn listen(
    session: &SessionGuard,
    caller: &Caller,
    service: &str,
    messages: &mut Streaming<AgentMessage>,
) -> Result<(), Status> {
    let SessionGuard { namespace, id } = session;
    while let Some(message) = messages.message().await? {
        match message.kind {
            Some(Kind::Reports(v1::Reports { reports })) => {
                let reports: Vec<_> = reports.into_iter().map(v1::Report::into_parts).collect();
                namespace.with_state(|state, now| {
                    for (resource, report) in &reports {
                        let errors = state.fleet.report(*id, resource, report, now);
                        state.alerts.monitor.count(
                            resource,
                            service,
                            &report.traffic,
                            &errors,
                            now,
                        );
                    }
                });
            }
            Some(Kind::Ack(ack)) => namespace.with_state(|state, _| state.acknowledge(*id, ack)),
            Some(Kind::Registry(request)) => {
                namespace.with_state(|state, now| state.use_registry(*id, caller, request, now));
            }
            Some(Kind::Hello(_)) => return Err(Status::invalid_argument("a stream has one Hello")),
            None => {}
        }
        // Messages that are already buffered would never yield to other agents.
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

pub(super) fn replaced() -> Status {
    Status::aborted("this process has a newer stream")
}
