//! Balanced clients that are ready to use.

use std::fmt;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower::{BoxError, Service};

use super::{Balanced, BalancedBody, BoxFuture, RequestBody};
use crate::registry::Discovery;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// TCP keepalive detects a host that is gone.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);
const MAX_IDLE_CONNECTIONS: usize = 256;

/// What [`Discovery::http_channel`] makes: a [`Balanced`] client. `B` is the body of its requests.
pub struct HttpChannel<B = RequestBody>(Balanced<Client<HttpConnector, B>>);

impl<B> Service<Request<B>> for HttpChannel<B>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = Response<BalancedBody<Incoming>>;
    type Error = BoxError;
    type Future = BoxFuture<Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Service::<Request<B>>::poll_ready(&mut self.0, cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.0.call(request)
    }
}

// Deriving these would require `B: Clone` and `B: Debug`.
impl<B> Clone for HttpChannel<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> fmt::Debug for HttpChannel<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What [`Discovery::grpc_channel`] makes.
#[cfg(feature = "grpc")]
pub type GrpcChannel = HttpChannel<tonic::body::Body>;

impl Discovery {
    /// Spreads requests over the instances through a client of your own, such as one with TLS.
    ///
    /// The client must go where each request's URI says, as hyper-util's does. The scheme is
    /// `https` for an instance that speaks TLS.
    pub fn balance<S>(&self, client: S) -> Balanced<S> {
        Balanced::new(self, client, true)
    }

    /// An HTTP/1.1 client of the instances that do not speak TLS.
    pub fn http_channel<B: Body<Data: Send> + Send>(&self) -> HttpChannel<B> {
        HttpChannel(Balanced::new(self, plain_client(false), false))
    }

    /// A channel for tonic's clients, to the instances that do not speak TLS.
    #[cfg(feature = "grpc")]
    pub fn grpc_channel(&self) -> GrpcChannel {
        HttpChannel(Balanced::new(self, plain_client(true), false))
    }
}

fn plain_client<B: Body<Data: Send> + Send>(http2: bool) -> Client<HttpConnector, B> {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(TCP_KEEPALIVE));
    tcp.set_keepalive_interval(Some(TCP_KEEPALIVE));
    Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
        .http2_only(http2)
        .build(tcp)
}
