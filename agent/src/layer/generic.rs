//! The layer for any tower service.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower::util::Oneshot;
use tower::{BoxError, Layer, Service};

use crate::call::attempt::AttemptState;
use crate::call::source::GuardRef;
use crate::call::{Attempts, ByResult, Call, Classify};
use crate::copies::Copies;
use crate::{Agent, Error, Guard, Key, Outcome};

/// Guards any [`Service`] that is `Clone`.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use fuseboard_agent::{Agent, layer::GuardLayer};
/// use tower::{ServiceBuilder, ServiceExt};
///
/// let agent = Agent::local("policies: { parser: { breaker: {} } }")?;
/// let parser = ServiceBuilder::new()
///     .layer(GuardLayer::new(&agent, "parser"))
///     .service_fn(|text: &'static str| async move { text.parse::<u32>() });
/// assert_eq!(parser.oneshot("7").await?, 7);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GuardLayer<C = ByResult, R = AtMostOnce, K = NoKey> {
    copies: Copies<Guard>,
    classifier: C,
    repetition: PhantomData<R>,
    keys: K,
}

/// Marks a [`GuardLayer`] that sends each request at most once.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AtMostOnce;

/// Marks a [`GuardLayer`] that may retry and hedge.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MayRepeat;

/// Whether requests are retried: [`AtMostOnce`] or [`MayRepeat`]. It is sealed.
pub trait Repetition<Request>: sealed::Repetition<Request> {
    #[doc(hidden)]
    const COPY: Option<fn(&Request) -> Request>;
}

impl<Request> Repetition<Request> for AtMostOnce {
    const COPY: Option<fn(&Request) -> Request> = None;
}

impl<Request: Clone> Repetition<Request> for MayRepeat {
    const COPY: Option<fn(&Request) -> Request> = Some(Request::clone);
}

/// Marks a [`GuardLayer`] whose requests have no key, and cost 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NoKey;

/// Gives a request its key and its cost: [`NoKey`], or any `Fn(&Request) -> (Option<Key>, u32)`. It is sealed.
pub trait KeyAndCost<Request>: sealed::KeyAndCost<Request> {
    #[doc(hidden)]
    fn of(&self, request: &Request) -> (Option<Key>, u32);
}

impl<Request> KeyAndCost<Request> for NoKey {
    #[inline]
    fn of(&self, _: &Request) -> (Option<Key>, u32) {
        (None, 1)
    }
}

impl<Request, F: Fn(&Request) -> (Option<Key>, u32)> KeyAndCost<Request> for F {
    fn of(&self, request: &Request) -> (Option<Key>, u32) {
        self(request)
    }
}

mod sealed {
    pub trait KeyAndCost<Request> {}

    impl<Request> KeyAndCost<Request> for super::NoKey {}
    impl<Request, F: Fn(&Request) -> (Option<super::Key>, u32)> KeyAndCost<Request> for F {}

    pub trait Repetition<Request> {}

    impl<Request> Repetition<Request> for super::AtMostOnce {}
    impl<Request: Clone> Repetition<Request> for super::MayRepeat {}
}

impl GuardLayer {
    /// Guards calls as `resource`. An invalid name is logged, and shares its nearest parent's guard.
    pub fn new(agent: &Agent, resource: &str) -> Self {
        let copies = Copies::new(&super::guard_for(agent, resource));
        Self { copies, classifier: ByResult, repetition: PhantomData, keys: NoKey }
    }
}

impl<C, R, K> GuardLayer<C, R, K> {
    /// Says what each result counts as. By default `Err` is a failure of the class `error`.
    pub fn classify<F, T, E>(self, classifier: F) -> GuardLayer<F, R, K>
    where
        F: FnMut(&Result<T, E>) -> Outcome + Clone,
    {
        GuardLayer { copies: self.copies, classifier, repetition: PhantomData, keys: self.keys }
    }

    /// Says whose `key_limit` each request counts against, and how many tokens it takes. Those
    /// without a key share one.
    pub fn key_and_cost_by<F, Request>(self, keys: F) -> GuardLayer<C, R, F>
    where
        F: Fn(&Request) -> (Option<Key>, u32) + Clone,
    {
        GuardLayer {
            copies: self.copies,
            classifier: self.classifier,
            repetition: PhantomData,
            keys,
        }
    }

    /// Declares every request safe to send twice, so that the policy's retry and hedge apply.
    pub fn repeatable(self) -> GuardLayer<C, MayRepeat, K> {
        GuardLayer {
            copies: self.copies,
            classifier: self.classifier,
            repetition: PhantomData,
            keys: self.keys,
        }
    }
}

impl<S, C: Clone, R: Clone, K: Clone> Layer<S> for GuardLayer<C, R, K> {
    type Service = GuardService<S, C, R, K>;

    fn layer(&self, inner: S) -> Self::Service {
        GuardService { inner, layer: self.clone() }
    }
}

/// The service that a [`GuardLayer`] makes.
#[derive(Clone, Debug)]
pub struct GuardService<S, C = ByResult, R = AtMostOnce, K = NoKey> {
    inner: S,
    layer: GuardLayer<C, R, K>,
}

pin_project! {
    /// The future of a [`GuardService`].
    #[must_use = "a call does nothing until it is awaited"]
    pub struct ResponseFuture<S: Service<Request>, Request, C = ByResult> {
        #[pin]
        call: Call<'static, Requests<S, Request>, Oneshot<S, Request>, S::Error, C>,
    }
}

impl<S, Request, C> Future for ResponseFuture<S, Request, C>
where
    S: Service<Request> + Clone,
    C: Classify<S::Response, S::Error>,
{
    type Output = Result<S::Response, Error<S::Error>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().call.poll(cx)
    }
}

impl<S: Service<Request>, Request, C> fmt::Debug for ResponseFuture<S, Request, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.call.fmt(f)
    }
}

impl<S, Request, C, R, K> Service<Request> for GuardService<S, C, R, K>
where
    S: Service<Request> + Clone,
    C: Classify<S::Response, S::Error> + Clone,
    R: Repetition<Request>,
    K: KeyAndCost<Request>,
{
    type Response = S::Response;
    type Error = Error<S::Error>;
    type Future = ResponseFuture<S, Request, C>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request) -> Self::Future {
        let (key, cost) = self.layer.keys.of(&request);
        let requests = Requests { next: Some((self.inner.clone(), request)), copy: R::COPY };
        let mut call = Call::new(GuardRef::Copied(self.layer.copies.take()), requests).cost(cost);
        if let Some(key) = key {
            call = call.key(key);
        }
        ResponseFuture { call: call.classified_by(self.layer.classifier.clone()) }
    }
}

// `BoxError` is not itself a standard error, so `?` cannot box an `Error` around one.
impl<E: Into<BoxError>> Error<E> {
    /// The call's own error, the [`Refusal`](crate::Refusal) or the [`Timeout`](crate::Timeout),
    /// boxed so that it downcasts to that type.
    ///
    /// Over a service whose error is a `BoxError`, this lets other middleware stack on a guard:
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower::BoxError> {
    /// use fuseboard_agent::{Agent, Error, layer::GuardLayer};
    /// use tower::{BoxError, ServiceBuilder, ServiceExt};
    ///
    /// let agent = Agent::local("policies: { parser: { breaker: {} } }")?;
    /// let parser = ServiceBuilder::new()
    ///     .map_err(Error::into_boxed)
    ///     .layer(GuardLayer::new(&agent, "parser"))
    ///     .service_fn(|text: &'static str| async { text.parse::<u32>().map_err(BoxError::from) });
    /// assert!(parser.oneshot("seven").await.unwrap_err().is::<std::num::ParseIntError>());
    /// # Ok(()) }
    /// ```
    pub fn into_boxed(self) -> BoxError {
        match self {
            Self::Call(error) => error.into(),
            Self::Refused(refusal) => refusal.into(),
            Self::Timeout(timeout) => timeout.into(),
        }
    }
}

/// The attempts of a [`GuardService`].
struct Requests<S, Request> {
    next: Option<(S, Request)>,
    copy: Option<fn(&Request) -> Request>,
}

impl<S: Service<Request> + Clone, Request> Attempts for Requests<S, Request> {
    type Ok = S::Response;
    type Err = S::Error;
    type Future = Oneshot<S, Request>;

    const TRACED: bool = true;

    fn can_repeat(&self) -> bool {
        self.copy.is_some()
    }

    fn start(&mut self, _: &Guard, _: &mut AttemptState) -> Option<Self::Future> {
        let (service, request) = match self.copy {
            Some(copy) => {
                self.next.as_ref().map(|(service, request)| (service.clone(), copy(request)))?
            }
            None => self.next.take()?,
        };
        Some(Oneshot::new(service, request))
    }
}
