//! The headers that the layers read and write, and the classes of a client's errors.

use std::error::Error;
use std::time::{Duration, SystemTime};

use fuseboard_core::cause::causes;
use fuseboard_core::protocol::{self, CONNECT, TRANSPORT};
use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderValue};

use crate::Outcome;

/// Names the guard that refused a request, in a response or a gRPC status.
pub(super) const REFUSED: &str = "fuseboard-refused";
pub(super) const GRPC_STATUS: &str = "grpc-status";
pub(super) const GRPC_TIMEOUT: &str = "grpc-timeout";
pub(super) const PUSHBACK: &str = "grpc-retry-pushback-ms";
pub(super) const CANCELLED: i32 = 1;
pub(super) const UNKNOWN: i32 = 2;

/// No instance of the service can take the call. A layer counts it as `connect`, and may retry it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{service}` has no instance to call: {why}")]
pub struct NoInstance {
    pub(super) service: String,
    pub(super) why: &'static str,
}

pub(super) fn classify_error(error: &(dyn Error + 'static)) -> Outcome {
    let never_sent = |error: &(dyn Error + 'static)| {
        error.is::<tonic::ConnectError>()
            || error.is::<NoInstance>()
            || error.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
    };
    match causes(error).any(never_sent) {
        true => Outcome::failure(CONNECT).unsent(),
        false => Outcome::failure(TRANSPORT),
    }
}

/// Renames a dependency's own refusal header, so that it is not mistaken for this process's.
pub(super) fn mark_upstream_refusal(headers: &mut HeaderMap) {
    if let Some(guard) = headers.remove(REFUSED) {
        headers.insert("fuseboard-upstream-refused", guard);
    }
}

pub(super) fn grpc_code(headers: &HeaderMap) -> Option<i32> {
    number(headers.get(GRPC_STATUS)?)
}

pub(super) fn number<N: std::str::FromStr>(value: &HeaderValue) -> Option<N> {
    value.to_str().ok()?.trim().parse().ok()
}

pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = headers.get(RETRY_AFTER)?.as_bytes();
    protocol::retry_after(header, SystemTime::now(), httpdate::parse_http_date)
}

const TIMEOUT_UNITS: [(char, u128); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];

/// Parses `grpc-timeout`, which is at most eight digits and a unit.
pub(super) fn read_timeout(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok().filter(|text| text.len() <= 9)?;
    let nanos = TIMEOUT_UNITS
        .iter()
        .find_map(|&(unit, nanos)| Some(text.strip_suffix(unit)?.parse::<u128>().ok()? * nanos))?;
    Some(Duration::from_nanos_u128(nanos))
}

pub(super) fn write_timeout(time: Duration) -> Option<HeaderValue> {
    let mut counts = TIMEOUT_UNITS.iter().map(|&(unit, nanos)| (time.as_nanos() / nanos, unit));
    let (count, unit) = counts.find(|&(count, _)| count < 100_000_000)?;
    HeaderValue::try_from(format!("{count}{unit}")).ok()
}
