//! What an agent is sent, as a response body that asks for the next update only when polled.
//!
//! Protobuf messages that are joined decode as one. So a message is the agent's own few bytes,
//! followed by a part of the policies that all agents share and nobody copies.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::response::Response;
use bytes::{BufMut, Bytes};
use fuseboard_core::fleet::AgentId;
use fuseboard_core::registry::News;
use fuseboard_proto::v1::{RegistryUpdate, ServerMessage};
use http::header;
use hyper::body::{Body, Frame};
use prost::Message;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::namespace::Namespace;
use crate::policies::Published;
use crate::registry;
use crate::request::{task_failure, trailers};

/// Even with the longest names, this many take about 256 KiB.
const VERDICTS_PER_MESSAGE: usize = 1_000;
/// Copying fewer shared bytes than this is cheaper than a frame of their own.
const COPY_BELOW: usize = 4 * 1024;

/// What an agent lacks at one moment.
pub(super) struct Update {
    /// The revision to send, and the one that the agent holds.
    pub(super) policies: Option<(Arc<Published>, Option<u64>)>,
    /// News of instances, which makes an update by itself.
    pub(super) news: Option<News>,
    /// Everything else.
    pub(super) message: ServerMessage,
}

pub(super) struct Outbound {
    namespace: Arc<Namespace>,
    id: AgentId,
    /// The rest of the one update that is being sent.
    frames: VecDeque<Bytes>,
    /// Ends with the stream's status. `None` once that is sent.
    reader: Option<AbortOnDropHandle<Status>>,
    _permit: OwnedSemaphorePermit,
}

impl Outbound {
    pub(super) fn new(
        namespace: Arc<Namespace>,
        id: AgentId,
        snapshot: Update,
        reader: AbortOnDropHandle<Status>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let mut outbound =
            Self { namespace, id, frames: VecDeque::new(), reader: Some(reader), _permit: permit };
        outbound.encode(snapshot);
        outbound
    }

    pub(super) fn into_response(self) -> Response {
        let mut response = Response::new(axum::body::Body::new(self));
        response.headers_mut().insert(header::CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
        response
    }

    /// Splits an update into messages that each stay well under gRPC's usual cap.
    fn encode(&mut self, Update { policies, news, mut message }: Update) {
        if let Some(News { mut snapshot_of, instances }) = news {
            for (instances, more) in registry::parts(instances, self.namespace.context.clock) {
                let snapshot_of = snapshot_of.take().as_deref().unwrap_or_default().to_owned();
                let registry =
                    Some(RegistryUpdate { snapshot_of, instances, ..Default::default() });
                self.push(&ServerMessage { registry, more, ..Default::default() }, Bytes::new());
            }
            return;
        }
        let parts = policies.map(|(published, held)| published.update(held));
        let mut parts = parts.iter().flat_map(|parts| parts.iter()).peekable();
        let mut verdicts = std::mem::take(&mut message.verdicts).into_iter();
        loop {
            let shared = parts.next().cloned().unwrap_or_default();
            message.verdicts.extend(verdicts.by_ref().take(VERDICTS_PER_MESSAGE));
            message.more = parts.peek().is_some() || verdicts.len() > 0;
            self.push(&message, shared);
            if !std::mem::take(&mut message).more {
                return;
            }
        }
    }

    /// Frames one message as gRPC does: not compressed, then its length, then its bytes.
    fn push(&mut self, own: &ServerMessage, shared: Bytes) {
        let own = own.encode_to_vec();
        let copied = if shared.len() < COPY_BELOW { &shared[..] } else { &[] };
        let mut frame = Vec::with_capacity(5 + own.len() + copied.len());
        frame.put_u8(0);
        frame.put_u32((own.len() + shared.len()) as u32);
        frame.put_slice(&own);
        frame.put_slice(copied);
        self.frames.push_back(frame.into());
        self.frames.extend((shared.len() >= COPY_BELOW).then_some(shared));
    }
}

impl Body for Outbound {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let this = self.get_mut();
        loop {
            if let Some(frame) = this.frames.pop_front() {
                return Poll::Ready(Some(Ok(Frame::data(frame))));
            }
            let Some(reader) = &mut this.reader else { return Poll::Ready(None) };
            if let Poll::Ready(end) = Pin::new(reader).poll(cx) {
                this.reader = None;
                return Poll::Ready(Some(Ok(Frame::trailers(trailers(
                    end.unwrap_or_else(task_failure),
                )))));
            }
            let next =
                this.namespace.with_state(|state, now| state.poll_update(this.id, cx.waker(), now));
            this.encode(std::task::ready!(next));
        }
    }
}
