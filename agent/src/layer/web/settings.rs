//! What a layer was told, and so which guard a request goes through and what a reply counts as.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuseboard_core::protocol::{self, grpc_class, http_class};
use fuseboard_core::retry::TIMEOUT;
use http::header::RETRY_AFTER;
use http::{HeaderMap, Method, StatusCode, Uri};
use parking_lot::RwLock;

use crate::{Agent, Guard, Outcome};

pub(super) const GRPC_STATUS: &str = "grpc-status";
pub(super) const PUSHBACK: &str = "grpc-retry-pushback-ms";
const CANCELLED: i32 = 1;
const UNKNOWN: i32 = 2;
/// A server's callers choose these names, and must not use up the agent's.
const MAX_METHODS: usize = 200;

/// The user's own word on an HTTP status or a gRPC code.
type Classifier = Arc<dyn Fn(i32, &HeaderMap) -> Option<Outcome> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) agent: Agent,
    pub(super) guard: Guard,
    pub(super) methods: Arc<RwLock<HashMap<String, Guard>>>,
    pub(super) grpc: bool,
    pub(super) per_method: bool,
    pub(super) replay_limit: usize,
    pub(super) classifier: Option<Classifier>,
}

impl Settings {
    pub(super) fn new(agent: &Agent, resource: &str, grpc: bool) -> Self {
        let guard = crate::layer::guard_for(agent, resource);
        Self {
            agent: agent.clone(),
            guard,
            methods: Arc::default(),
            grpc,
            per_method: false,
            replay_limit: 64 << 10,
            classifier: None,
        }
    }

    pub(super) fn classify_http(
        &mut self,
        by: impl Fn(StatusCode, &HeaderMap) -> Option<Outcome> + Send + Sync + 'static,
    ) {
        self.classifier = Some(Arc::new(move |status, headers| {
            by(StatusCode::from_u16(status as u16).ok()?, headers)
        }));
    }

    pub(super) fn guard(&self, method: &Method, uri: &Uri) -> Guard {
        let method = if self.grpc {
            uri.path().rsplit('/').next().unwrap_or_default()
        } else {
            method.as_str()
        };
        let own = || {
            if let Some(known) = self.methods.read().get(method) {
                return Some(known.clone());
            }
            let mut methods =
                Some(self.methods.write()).filter(|methods| methods.len() < MAX_METHODS)?;
            let guard = self.agent.guard(&format!("{}/{method}", self.guard.name())).ok()?;
            methods.insert(method.to_owned(), guard.clone());
            Some(guard)
        };
        (self.per_method && !method.is_empty())
            .then(own)
            .flatten()
            .unwrap_or_else(|| self.guard.clone())
    }

    /// What a response's head says, or `None` for gRPC whose status is still to come.
    pub(super) fn classify_head(&self, status: StatusCode, headers: &HeaderMap) -> Option<Outcome> {
        if self.grpc && (status == StatusCode::OK || headers.contains_key(GRPC_STATUS)) {
            return headers.contains_key(GRPC_STATUS).then(|| self.classify_grpc(headers));
        }
        let own = self.classifier.as_ref().filter(|_| !self.grpc);
        let outcome = own.and_then(|classify| classify(status.as_u16().into(), headers));
        let outcome = outcome.unwrap_or_else(|| {
            http_class(status.as_u16()).map_or(Outcome::success(), Outcome::failure)
        });
        Some(match retry_after(headers) {
            Some(delay) => outcome.or_retry_after(Some(delay)),
            None => outcome,
        })
    }

    /// What a final gRPC status says. It reads the code alone, since tonic's own reader panics on
    /// malformed details.
    pub(super) fn classify_grpc(&self, headers: &HeaderMap) -> Outcome {
        let code = grpc_code(headers).unwrap_or(UNKNOWN);
        let outcome = self.classifier.as_ref().and_then(|classify| classify(code, headers));
        let outcome = outcome.unwrap_or_else(|| match code {
            // This is how a tonic server tells of its own timeout.
            CANCELLED
                if headers.get("grpc-message").is_some_and(|it| it == "Timeout%20expired") =>
            {
                Outcome::failure(TIMEOUT)
            }
            CANCELLED => Outcome::ignored(),
            _ => grpc_class(code).map_or(Outcome::success(), Outcome::failure),
        });
        match headers.get(PUSHBACK) {
            // A negative or unreadable pushback means "do not retry".
            Some(millis) => outcome.or_retry_after(number(millis).map(Duration::from_millis)),
            None => outcome,
        }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.guard.fmt(f)
    }
}

pub(super) fn is_cancelled(headers: &HeaderMap) -> bool {
    grpc_code(headers) == Some(CANCELLED)
}

pub(super) fn grpc_code(headers: &HeaderMap) -> Option<i32> {
    number(headers.get(GRPC_STATUS)?)
}

fn number<N: std::str::FromStr>(value: &http::HeaderValue) -> Option<N> {
    value.to_str().ok()?.trim().parse().ok()
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = headers.get(RETRY_AFTER)?.as_bytes();
    protocol::retry_after(header, SystemTime::now(), httpdate::parse_http_date)
}
