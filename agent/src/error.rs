//! Why a call did not give its result, and why an agent or a guard could not be made.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fuseboard_core::link::GuardKind;
use fuseboard_core::mechanism::Refused;
use fuseboard_core::name::NameError;

use crate::copies::Label;

/// Why a guarded call did not give its result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error<E> {
    /// The call ran, and this is its own error.
    #[error(transparent)]
    Call(E),
    /// A guard did not let the call run.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The call ran out of time. It may have taken effect.
    #[error(transparent)]
    Timeout(Timeout),
}

impl<E> Error<E> {
    /// Changes the call's own error, and keeps a refusal or a timeout as it is.
    pub fn map<F>(self, change: impl FnOnce(E) -> F) -> Error<F> {
        match self {
            Self::Call(error) => Error::Call(change(error)),
            Self::Refused(refusal) => Error::Refused(refusal),
            Self::Timeout(timeout) => Error::Timeout(timeout),
        }
    }
}

/// A guard refused the attempt, which never ran.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub(crate) resource: Label,
    pub(crate) guard: GuardKind,
    pub(crate) refused: Refused,
}

impl Refusal {
    /// The resource that the call was for.
    pub fn resource(&self) -> &str {
        self.resource.as_str()
    }

    /// The guard that refused. It is [`GuardKind::Timeout`] for a permit whose caller has no time left.
    pub fn guard(&self) -> GuardKind {
        self.guard
    }

    /// When to try again, if the guard knows.
    pub fn retry_after(&self) -> Option<Duration> {
        self.refused.retry_after()
    }

    /// Whether the call costs more than the whole limit, so that no wait would help.
    pub fn is_too_costly(&self) -> bool {
        self.refused.is_too_costly()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self.guard {
            GuardKind::RateLimit if self.is_too_costly() => {
                "it costs more than the whole rate limit"
            }
            GuardKind::KeyLimit if self.is_too_costly() => {
                "it costs more than its key's whole limit"
            }
            GuardKind::RateLimit => "its rate limit is used up",
            GuardKind::KeyLimit => "its key's limit is used up",
            GuardKind::Bulkhead => "its bulkhead is full",
            GuardKind::Breaker => "its breaker is open",
            GuardKind::Throttle => "it is overloaded, and its throttle is shedding calls",
            GuardKind::Timeout => "its caller has no time left",
            GuardKind::Injected => "a drill injected this failure",
            other => other.as_str(),
        };
        write!(f, "the call to `{}` was refused: {why}", self.resource())?;
        match self.retry_after() {
            Some(wait) => write!(f, "; try again in {wait:.1?}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Refusal {}

/// A call that ran out of time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeout {
    pub(crate) resource: Arc<str>,
    pub(crate) limit: Duration,
    pub(crate) deadline: bool,
}

impl Timeout {
    /// The resource that the call was for.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// The time that it had.
    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// True if the whole call's `deadline` passed, false if one attempt's `timeout` did.
    pub fn is_deadline(&self) -> bool {
        self.deadline
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, limit, deadline } = self;
        if limit.is_zero() {
            return write!(f, "the call to `{resource}` was not made: its caller has no time left");
        }
        let kind = if *deadline { "deadline" } else { "timeout" };
        write!(f, "the call to `{resource}` passed its {kind} of {limit:?}")
    }
}

impl std::error::Error for Timeout {}

/// Why an agent has no stream to its server. It displays the server's address and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConnectionError(pub(crate) String);

/// Why an agent, a guard, a registration or a discovery could not be made. An absent server is never the reason.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct SetupError(Box<Problem>);

/// The message itself, since `main` and `unwrap` show errors this way.
impl fmt::Debug for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{shown:?} cannot name the {what}: {why}")]
    Name { what: &'static str, shown: String, why: NameError },
    #[error("{address:?} is not a server's address: {why}; write it as http://HOST:PORT")]
    Server { address: String, why: &'static str },
    #[error(
        "{0} is not https, so certificates would protect nothing; write it as https://HOST:PORT"
    )]
    NotTls(tonic::transport::Uri),
    #[error("TLS cannot be set up: {0}")]
    Tls(String),
    #[error("cannot use {} as the {what} file: {why}", path.display())]
    File { what: &'static str, path: std::path::PathBuf, why: String },
    #[error("{0} must be one line of printable ASCII")]
    Token(String),
    #[error(transparent)]
    Defaults(fuseboard_core::policy::PolicyError),
    #[error("the instance cannot be registered: {0}")]
    Registration(fuseboard_core::registry::Invalid),
    #[error("this agent has already registered the instance `{}` of `{}`", .0.id(), .0.service())]
    Registered(fuseboard_core::registry::Key),
    #[error("an agent keeps at most {most} {what} at a time")]
    Full { what: &'static str, most: usize },
    #[error("the agent's background thread cannot start: {0}")]
    Thread(std::io::Error),
}

impl From<Problem> for SetupError {
    fn from(problem: Problem) -> Self {
        Self(Box::new(problem))
    }
}

pub(crate) fn check_name(what: &'static str, name: &str) -> Result<(), SetupError> {
    let shown = || name.chars().take(60).collect();
    fuseboard_core::name::check(name)
        .map_err(|why| Problem::Name { what, shown: shown(), why }.into())
}
