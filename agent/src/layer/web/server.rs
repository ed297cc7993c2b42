//! What the HTTP and gRPC serving layers share. They differ only in how they answer a refusal or a
//! timeout.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower::{BoxError, Service, ServiceExt};

use super::context::{RequestContext, Settings};
use super::{BoxFuture, ResponseBody, exchange};
use crate::{Error, Outcome};

/// Guards a server's own handler, which gets the request untouched and once. `respond` turns a
/// refusal or a timeout into a response, and returns the handler's own error.
pub(super) fn serve<S, B, R>(
    settings: &Arc<Settings>,
    inner: S,
    request: Request<B>,
    respond: impl FnOnce(Error<S::Error>) -> Result<Response<String>, S::Error> + Send + 'static,
) -> BoxFuture<Result<Response<ResponseBody<R>>, S::Error>>
where
    S: Service<Request<B>, Response = Response<R>, Future: Send, Error: Send> + Send + 'static,
    B: Send + 'static,
    R: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let guard = settings.guard(request.method(), request.uri());
    let context = Arc::new(RequestContext::once(settings, guard));
    let may_upload = !request.method().is_safe();
    let mut attempt = Some(async move {
        let response =
            inner.oneshot(request).await.map_err(|error| (error, Outcome::failure("error")))?;
        Ok(response.map(ResponseBody::new))
    });
    Box::pin(async move {
        let result = exchange::run_with(&context, may_upload, move |_| attempt.take()).await;
        result.or_else(|error| Ok(respond(error)?.map(ResponseBody::local)))
    })
}

/// Declares a public layer and its service, which call [`serve`] with what `$responder` makes of
/// the request's headers.
macro_rules! serving_layer {
    ($(#[$doc:meta])* $layer:ident, $service:ident, $responder:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer(Arc<Settings>);

        impl<S> Layer<S> for $layer {
            type Service = $service<S>;

            fn layer(&self, inner: S) -> $service<S> {
                $service { inner, settings: Arc::clone(&self.0) }
            }
        }

        #[doc = concat!("The service that [`", stringify!($layer), "`] makes.")]
        #[derive(Clone, Debug)]
        pub struct $service<S> {
            inner: S,
            settings: Arc<Settings>,
        }

        impl<S, B, R> Service<Request<B>> for $service<S>
        where
            S: Service<Request<B>, Response = Response<R>, Future: Send, Error: Send>
                + Clone
                + Send
                + 'static,
            B: Send + 'static,
            R: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        {
            type Response = Response<ResponseBody<R>>;
            type Error = S::Error;
            type Future = BoxFuture<Result<Self::Response, S::Error>>;

            fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
                Poll::Ready(Ok(()))
            }

            fn call(&mut self, request: Request<B>) -> Self::Future {
                let respond = $responder(request.headers());
                super::server::serve(&self.settings, self.inner.clone(), request, respond)
            }
        }
    };
}
pub(super) use serving_layer;
