//! Bodies that end early, when their token is revoked or their namespace moves.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tonic::Status;

use crate::request::trailers;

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
    /// `None` once the body has been cut.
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
