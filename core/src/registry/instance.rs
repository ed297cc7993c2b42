//! One instance: its registration, its validation, and who may change its status.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::Time;
use crate::name::{self, NameError};

/// How long an instance lasts without a renewal, unless it asks for another time.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(90);
/// The most text in one registration.
pub const MAX_BYTES: usize = 8 << 10;
/// The most keys in one instance's metadata.
pub const MAX_METADATA_KEYS: usize = 64;
const SHORTEST_RENEWAL: Duration = Duration::from_millis(10);
const LONGEST_LEASE: Duration = Duration::from_secs(24 * 3_600);

/// Whether an instance wants calls. Only [`Status::Up`] gets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// Not ready yet.
    Starting,
    /// Ready for calls.
    Up,
    /// Unhealthy, or stopping.
    Down,
    /// Taken out on purpose.
    OutOfService,
    /// What a Eureka client reports when it cannot tell.
    Unknown,
}

impl Status {
    /// Every status. Hidden, because a new status would change the array's type.
    #[doc(hidden)]
    pub const ALL: [Self; 5] =
        [Self::Starting, Self::Up, Self::Down, Self::OutOfService, Self::Unknown];

    /// The status in force when this one is reported. No override sends calls to an instance that
    /// says it cannot take them.
    #[doc(hidden)]
    #[must_use]
    pub fn overridden(self, by: Option<Self>) -> Self {
        by.filter(|_| matches!(self, Self::Up | Self::OutOfService)).unwrap_or(self)
    }

    /// Its spelling in commands and metrics, such as `out_of_service`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Up => "up",
            Self::Down => "down",
            Self::OutOfService => "out_of_service",
            Self::Unknown => "unknown",
        }
    }
}

/// A service's name as the registry keeps it. Eureka's clients write it in either case.
pub fn service_name(written: &str) -> Arc<str> {
    written.to_ascii_lowercase().into()
}

/// Names one instance. Keys sort by service, then id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub(super) service: Arc<str>,
    pub(super) id: Arc<str>,
}

impl Key {
    /// The key of this instance of a service, whose name may be in any case.
    pub fn new(service: &str, id: &str) -> Self {
        Self { service: service_name(service), id: id.into() }
    }

    /// The service, in lower case.
    pub fn service(&self) -> &str {
        &self.service
    }

    /// What tells it from the service's other instances.
    pub fn id(&self) -> &str {
        &self.id
    }
}

/// The fields that an instance registers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registration {
    /// Its service and id.
    pub key: Key,
    /// A host name, or an IP address without brackets.
    pub host: String,
    /// The address for callers that cannot resolve `host`.
    pub fallback_ip: Option<IpAddr>,
    /// With 0 it is listed, but takes no calls.
    pub port: u16,
    /// Whether the port speaks TLS.
    pub tls: bool,
    /// Empty if it has none.
    pub zone: String,
    /// Whatever it wants its callers to know.
    pub metadata: BTreeMap<String, String>,
    /// The status that it reports.
    pub status: Status,
    /// How often it means to renew.
    pub renew_every: Duration,
    /// How long it asks to last without a renewal. See [`Self::expires_after`].
    pub lease: Duration,
    /// What a Eureka client sent beyond these fields, in a form that only that API reads.
    pub eureka: String,
}

/// Why a registration cannot be taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Invalid {
    /// This field does not hold a name.
    #[error("{0}: {1}")]
    Name(&'static str, NameError),
    /// The host could not stand in a URL.
    #[error("host: it must be a host name or an IP address, without a scheme, port or brackets")]
    Host,
    /// The fallback is no IP address.
    #[error("fallback_ip: it must be an IP address, without a port or brackets")]
    FallbackIp,
    /// The port is above 65,535.
    #[error("port: it is at most 65535, and this is {0}")]
    Port(u32),
    /// The status is none that this release knows.
    #[error("status: {0} is not a status")]
    Status(i32),
    /// There are too many metadata keys.
    #[error("metadata: it has at most {MAX_METADATA_KEYS} keys, and this has {0}")]
    TooManyKeys(usize),
    /// There is too much text.
    #[error("an instance with its metadata is at most {MAX_BYTES} bytes, and this one is {0}")]
    TooLarge(usize),
    /// The times are out of range or out of order.
    #[error("lease: it is at most a day, and no shorter than the renewal interval of 10ms or more")]
    Lease,
}

impl Registration {
    /// An instance that is up, with the default lease.
    pub fn new(key: Key, host: impl Into<String>, port: u16) -> Self {
        Self {
            key,
            host: host.into(),
            fallback_ip: None,
            port,
            tls: false,
            zone: String::new(),
            metadata: BTreeMap::new(),
            status: Status::Up,
            renew_every: DEFAULT_LEASE / 3,
            lease: DEFAULT_LEASE,
            eureka: String::new(),
        }
    }

    /// `HOST:PORT`, as a URL has it.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// When its agent renews: never so late that a little delay would end the lease.
    pub fn renews_after(&self) -> Duration {
        self.renew_every.min(self.lease / 2)
    }

    /// How long it lasts without a renewal: at least two intervals, or a renewal that is sent on
    /// time could arrive too late.
    pub fn expires_after(&self) -> Duration {
        self.lease.max(self.renew_every.saturating_mul(2))
    }

    /// Says what is wrong with it, if anything.
    pub fn check(&self) -> Result<(), Invalid> {
        let named = |field, text: &str| name::check(text).map_err(|why| Invalid::Name(field, why));
        named("service", self.key.service())?;
        named("id", self.key.id())?;
        if !self.zone.is_empty() {
            named("zone", &self.zone)?;
        }
        let plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let is_name = (1..=253).contains(&self.host.len()) && self.host.chars().all(plain);
        if !is_name && self.host.parse::<Ipv6Addr>().is_err() {
            return Err(Invalid::Host);
        }
        if self.metadata.len() > MAX_METADATA_KEYS {
            return Err(Invalid::TooManyKeys(self.metadata.len()));
        }
        self.metadata.keys().try_for_each(|key| named("metadata key", key))?;
        let own = [self.key.service(), self.key.id(), &self.host, &self.zone, &self.eureka];
        let bytes = own.iter().map(|text| text.len()).sum::<usize>()
            + self.metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        if bytes > MAX_BYTES {
            return Err(Invalid::TooLarge(bytes));
        }
        let in_order = [SHORTEST_RENEWAL, self.renew_every, self.lease, LONGEST_LEASE].is_sorted();
        in_order.then_some(()).ok_or(Invalid::Lease)
    }
}

/// A status that an operator set for an instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Override {
    /// The status to list it with.
    pub status: Status,
    /// Who set it.
    pub who: String,
    /// Why.
    pub message: String,
    /// When, for people to read.
    pub at: SystemTime,
    /// When it runs out, for people to read and for the store.
    pub until: Option<SystemTime>,
    /// The same on the registry's clock, or [`Time::NEVER`].
    pub ends_at: Time,
}

/// A registered instance at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// The fields that it registered.
    pub registration: Arc<Registration>,
    /// An operator's override of its status.
    pub status_override: Option<Arc<Override>>,
    /// Its agent's stream has broken.
    pub suspect: bool,
    /// Its lease has ended, and self-preservation keeps it.
    pub stale: bool,
    /// It was cancelled or evicted.
    pub removed: bool,
    /// When its override is forgotten, if it was removed with one.
    pub override_until: Option<Time>,
    /// When it first registered, or was loaded.
    pub registered_at: Time,
    /// When any of this last changed.
    pub changed_at: Time,
}

impl Instance {
    /// Its service and id.
    pub fn key(&self) -> &Key {
        &self.registration.key
    }

    /// The status in force.
    pub fn status(&self) -> Status {
        self.registration
            .status
            .overridden(self.status_override.as_ref().map(|status_override| status_override.status))
    }
}

/// The `who` of an override that was set through the status route on a server without tokens.
pub const ANONYMOUS: &str = "Eureka API";

/// Who calls Eureka's status route. Instances and operators both use it, and an instance must never
/// change an operator's override.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusCaller {
    /// It has the role `agent`, or the server has no tokens and the request has the form that
    /// client libraries send.
    Instance,
    /// It has the role `operator` or `admin`.
    Operator,
    /// The server has no tokens, and the request has any other form.
    Anonymous,
}

/// What a call on the status route may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusEffect {
    /// The status that the instance reports.
    Report,
    /// The override.
    Override,
    /// Nothing, since an operator's override is in the way.
    Refuse,
}

impl StatusCaller {
    /// What its call does to this instance.
    pub fn effect(self, instance: &Instance) -> StatusEffect {
        let by_operator = |status_override: &Override| status_override.who != ANONYMOUS;
        match (self, instance.status_override.as_deref().map(by_operator)) {
            (Self::Instance, _) => StatusEffect::Report,
            (Self::Anonymous, Some(true)) => StatusEffect::Refuse,
            (Self::Operator | Self::Anonymous, _) => StatusEffect::Override,
        }
    }
}
