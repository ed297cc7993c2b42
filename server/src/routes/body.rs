//! What the token check does to bodies: it peeks at the first message for the namespace, and aborts
//! a stream when its token is revoked or its namespace moves.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, Request};
use axum::response::Response;
use bytes::{Buf, Bytes, BytesMut};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use prost::Message;
use tokio::time::timeout;
use tonic::Status;

use crate::access::rules::NamespaceSource;
use crate::eureka;
use crate::request::trailers;

/// gRPC's usual cap.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// A flag for compression, and the length.
const HEAD_BYTES: usize = 5;

/// Every request of the API, and a hello, begin so.
#[derive(Message, serde::Deserialize)]
struct Named {
    #[prost(string, tag = "1")]
    #[serde(default)]
    namespace: String,
}

#[derive(Message)]
struct FirstMessage {
    #[prost(message, optional, tag = "1")]
    hello: Option<Named>,
}

/// The namespace that a request names. The request is left as it came.
pub(super) async fn read_namespace(
    source: NamespaceSource,
    request: &mut Request,
    hello_within: Duration,
) -> Result<String, Status> {
    let malformed = |why: prost::DecodeError| Status::invalid_argument(why.to_string());
    let named = match source {
        NamespaceSource::Nowhere => Named::default(),
        NamespaceSource::Message => {
            Named::decode(peek(request.body_mut()).await?).map_err(malformed)?
        }
        NamespaceSource::Hello => {
            let late = |_| Status::deadline_exceeded(format!("no Hello within {hello_within:?}"));
            let first = timeout(hello_within, peek(request.body_mut())).await.map_err(late)??;
            FirstMessage::decode(first).map_err(malformed)?.hello.unwrap_or_default()
        }
        NamespaceSource::Query => {
            let query = Query::try_from_uri(request.uri());
            query.map_err(|why| Status::invalid_argument(why.body_text()))?.0
        }
        NamespaceSource::EurekaPath => {
            let (namespace, _) = eureka::split(request.uri().path()).unwrap_or_default();
            Named { namespace: namespace.into() }
        }
    };
    Ok(named.namespace)
}

/// The first gRPC message of a body.
async fn peek(body: &mut Body) -> Result<Bytes, Status> {
    let (mut rest, mut seen) = (std::mem::take(body).into_data_stream(), BytesMut::new());
    let end = loop {
        if let Some(mut head) = seen.get(..HEAD_BYTES) {
            if head.get_u8() != 0 {
                return Err(Status::unimplemented("this server takes no compressed messages"));
            }
            let length = head.get_u32() as usize;
            if length > MAX_MESSAGE_BYTES {
                return Err(Status::out_of_range(format!(
                    "a message is at most {MAX_MESSAGE_BYTES} bytes, and this one is {length}"
                )));
            }
            if seen.len() >= HEAD_BYTES + length {
                break HEAD_BYTES + length;
            }
        }
        let more = rest.next().await;
        let more =
            more.ok_or_else(|| Status::invalid_argument("the request has no whole message"))?;
        seen.extend_from_slice(&more.map_err(|why| Status::from_error(why.into()))?);
    };
    let seen = seen.freeze();
    let first = seen.slice(HEAD_BYTES..end);
    *body = Body::from_stream(stream::iter([Ok(seen)]).chain(rest));
    Ok(first)
}

/// The request's body fails with the status, once there is one.
pub(super) fn abort_request(
    request: Request,
    end: impl Future<Output = Status> + Send + 'static,
) -> Request {
    request.map(|body| Body::new(AbortableBody { body, end: Some(Box::pin(end)), last: Err }))
}

/// The gRPC response ends with the status, once there is one.
pub(super) fn abort_response(
    response: Response,
    end: impl Future<Output = Status> + Send + 'static,
) -> Response {
    let last = |status| Ok(Frame::trailers(trailers(status)));
    response.map(|body| Body::new(AbortableBody { body, end: Some(Box::pin(end)), last }))
}

struct AbortableBody {
    body: Body,
    /// `None` once the body has been aborted.
    end: Option<BoxFuture<'static, Status>>,
    last: fn(Status) -> Result<Frame<Bytes>, Status>,
}

impl hyper::body::Body for AbortableBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(end) = &mut self.end else { return Poll::Ready(None) };
        let status = match end.as_mut().poll(cx) {
            Poll::Ready(status) => status,
            Poll::Pending => match ready!(std::pin::pin!(self.body.frame()).poll(cx)).transpose() {
                Ok(frame) => return Poll::Ready(frame.map(Ok)),
                Err(error) => Status::unavailable(format!("the stream broke: {error}")),
            },
        };
        (self.end, self.body) = (None, Body::empty());
        Poll::Ready(Some((self.last)(status)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
