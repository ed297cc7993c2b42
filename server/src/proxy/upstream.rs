//! The HTTP client below the layers. It picks each attempt's host, whatever the request names.

use std::fs;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use fuseboard_agent::layer::{Balanced, BalancedBody};
use fuseboard_agent::registry::Discovery;
use futures_util::future::{self, BoxFuture, Either, ErrInto, MapOk};
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use http_body_util::Either as EitherBody;
use hyper::body::{Body, Incoming};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::{ClientConfig, RootCertStore};
use tower::{BoxError, Service, ServiceExt};

use super::{Origin, Route};
use crate::trust;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// TCP's own probes find a host that has vanished. gRPC servers hang up on frequent HTTP/2 pings.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);
const MAX_IDLE_CONNECTIONS: usize = 256;

type Pool<B> = Client<HttpsConnector<HttpConnector>, B>;
type UpstreamResponse = Response<EitherBody<Incoming, BalancedBody<Incoming>>>;

/// A pool of connections to one origin, or to the instances of one service. Cheap to clone.
pub(super) struct Upstream<B>(Arc<(Origin, Routing<B>)>);

enum Routing<B> {
    Direct(Pool<B>),
    Balanced(Balanced<Pool<B>>),
}

impl<B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static> Upstream<B> {
    /// Without `http2_only`, TLS negotiates the version and a plain connection speaks HTTP/1.1.
    pub(super) fn new(
        origin: &Origin,
        instances: Option<&Discovery>,
        tls: ClientConfig,
        http2_only: bool,
    ) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(TCP_KEEPALIVE));
        tcp.set_keepalive_interval(Some(TCP_KEEPALIVE));
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let connector = match http2_only {
            true => connector.enable_http2().wrap_connector(tcp),
            false => connector.enable_all_versions().wrap_connector(tcp),
        };
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .http2_only(http2_only)
            .build(connector);
        let routing = match instances {
            Some(instances) => Routing::Balanced(instances.balance(client)),
            None => Routing::Direct(client),
        };
        Self(Arc::new((origin.clone(), routing)))
    }
}

// Deriving it would ask for a body that can be cloned.
impl<B> Clone for Upstream<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B> Service<Request<B>> for Upstream<B>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = UpstreamResponse;
    type Error = BoxError;
    type Future = Either<
        MapOk<ErrInto<ResponseFuture, BoxError>, fn(Response<Incoming>) -> UpstreamResponse>,
        BoxFuture<'static, Result<Self::Response, BoxError>>,
    >;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let (origin, routing) = &*self.0;
        match origin.upstream_uri(request.uri()) {
            Ok(uri) => *request.uri_mut() = uri,
            Err(error) => return Either::Right(future::err(error.into()).boxed()),
        }
        match routing {
            Routing::Direct(pool) => {
                let wrap: fn(Response<Incoming>) -> UpstreamResponse =
                    |it| it.map(EitherBody::Left);
                Either::Left(pool.request(request).err_into().map_ok(wrap))
            }
            Routing::Balanced(pool) => {
                let response = pool.clone().oneshot(request);
                Either::Right(response.map_ok(|it| it.map(EitherBody::Right)).boxed())
            }
        }
    }
}

/// Trusts the system's authorities and the route's own. A plain upstream needs neither.
pub(super) fn tls_config(route: &Route) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    // Any instance of a service may speak TLS, now or later.
    let may_be_tls = route.to.is_tls() || route.to.service().is_some();
    if let Some(path) = &route.upstream_ca {
        ensure!(may_be_tls, "{} is not https, so a CA file would protect nothing", route.to);
        let read = || trust::roots(&fs::read(path)?).map_err(anyhow::Error::msg);
        roots = read().with_context(|| format!("cannot use {} as a CA file", path.display()))?;
    }
    if may_be_tls {
        roots.extend(trust::system_roots().roots.iter().cloned());
    }
    ensure!(
        !route.to.is_tls() || !roots.is_empty(),
        "the system has no root certificates; name a CA file"
    );
    Ok(ClientConfig::builder_with_provider(trust::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}
