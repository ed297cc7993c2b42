//! What an attempt counts as for its instance, and what a layer tells the balancer to that end.

use std::sync::Arc;

use fuseboard_core::Time;
use fuseboard_core::balance::{Endpoint, Pick};
use fuseboard_core::breaker::Outcome;
use fuseboard_core::policy::Judgement;
use fuseboard_core::protocol::{grpc_class, http_class};
use fuseboard_core::retry::TIMEOUT;
use http::Response;
use parking_lot::Mutex;

use super::super::BoxError;
use super::super::client::{TIMER_SLACK, classify_error};
use super::super::request_body::ReplayBody;
use super::super::settings::{Settings, grpc_code};
use crate::Guard;
use crate::registry::Discovery;

/// What all the attempts of a guarded request share.
pub(in super::super) struct RequestContext {
    settings: Arc<Settings>,
    guard: Guard,
    body: ReplayBody,
    pub(super) tried: Mutex<Vec<Endpoint>>,
}

impl RequestContext {
    pub(in super::super) fn new(
        settings: &Arc<Settings>,
        guard: &Guard,
        body: &ReplayBody,
    ) -> Arc<Self> {
        let (settings, guard, body) = (Arc::clone(settings), guard.clone(), body.clone());
        Arc::new(Self { settings, guard, body, tried: Mutex::default() })
    }
}

/// The extension that a layer puts on each attempt's request.
#[derive(Clone)]
pub(in super::super) struct AttemptContext {
    pub(in super::super) context: Arc<RequestContext>,
    /// When the attempt is cut short.
    pub(in super::super) ends: Time,
}

impl AttemptContext {
    /// The layer's policy has the last word, and a cut at the attempt's end is a timeout.
    fn apply_policy<'a>(&self, outcome: Outcome<'a>) -> Outcome<'a> {
        let RequestContext { guard, body, .. } = &*self.context;
        let class = match outcome {
            Outcome::Error(class) => class,
            Outcome::Ignored | Outcome::Abandoned if guard.now() + TIMER_SLACK >= self.ends => {
                TIMEOUT
            }
            _ => return outcome,
        };
        match guard.rules().failures.judge(class) {
            Judgement::Success => Outcome::Success,
            Judgement::Failure if !body.has_failed() => Outcome::Error(class),
            _ => Outcome::Ignored,
        }
    }
}

/// An attempt at an instance, until its response's head. Dropped, it is abandoned.
pub(super) struct InFlight<'a> {
    pub(super) pick: Option<Pick>,
    pub(super) attempt: Option<AttemptContext>,
    pub(super) discovery: &'a Discovery,
}

impl InFlight<'_> {
    pub(super) fn judge<R>(mut self, result: &Result<Response<R>, BoxError>) {
        let outcome = match (result, &self.attempt) {
            (Err(error), _) => Some(classify_error(&**error)),
            (Ok(head), Some(attempt)) => {
                attempt.context.settings.classify_head(head.status(), head.headers())
            }
            (Ok(head), None) => match grpc_code(head.headers()) {
                Some(code) => grpc_class(code).map(crate::Outcome::failure),
                None => http_class(head.status().as_u16()).map(crate::Outcome::failure),
            },
        };
        self.end(outcome.as_ref().map_or(Outcome::Success, crate::Outcome::for_breaker));
    }

    fn end(&mut self, outcome: Outcome<'_>) {
        let Some(pick) = self.pick.take() else { return };
        let outcome =
            self.attempt.as_ref().map_or(outcome, |attempt| attempt.apply_policy(outcome));
        let instance = pick.endpoint().instance().clone();
        if pick.finish(outcome, self.discovery.agent().table.now()) {
            let (service, instance) = (self.discovery.service(), instance.id());
            tracing::warn!(service, instance, "an instance is failing; calls prefer the others");
        }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.end(Outcome::Abandoned);
    }
}
