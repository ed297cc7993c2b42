//! A client's `instance`, as a registration. Numbers and booleans come with or without quotes.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use fuseboard_core::registry::{DEFAULT_LEASE, Invalid, Key, Registration, Status};
use serde_json::{Value, json};

use super::Refusal;
use super::record::{CLASS, DataCenter, Port, Record, SECURE_VIP, VIP, status_named};

const PASSED_ON: [&str; 10] = [
    "hostName",
    "ipAddr",
    VIP,
    SECURE_VIP,
    "homePageUrl",
    "statusPageUrl",
    "healthCheckUrl",
    "secureHealthCheckUrl",
    "appGroupName",
    "asgName",
];

/// Reads the body of a registration that was posted to `app`.
pub(super) fn read(app: &str, body: &Value) -> Result<Registration, Refusal> {
    let Some(instance) = body.get("instance").filter(|it| it.is_object()).map(Fields) else {
        return Err(Refusal::Invalid("the body must hold one `instance`".into()));
    };
    let (host, ip) = (instance.required("hostName")?, instance.required("ipAddr")?);
    let record = record(instance)?;
    let id = instance.text("instanceId");
    let amazon = record.data_center_metadata.get("instance-id");
    let amazon = amazon.filter(|_| record.data_center == DataCenter::Amazon);
    let id = id.as_ref().or(amazon).unwrap_or(&host);
    super::path::check_id(id).map_err(Refusal::Invalid)?;
    let named = instance.required("app")?;
    if !named.eq_ignore_ascii_case(app) {
        let why = format!("app: it is {named:?} in the body, and {app:?} in the path");
        return Err(Refusal::Invalid(why));
    }

    // As in Spring Cloud, callers take the secure port whenever it is on.
    let port = [record.secure_port, record.port].into_iter().find(|port| port.enabled);
    let mut own = Registration::new(Key::new(app, id), host, port.map_or(0, |port| port.number));
    let ip = ip.trim_matches(['[', ']']);
    if own.check() == Err(Invalid::Host) {
        own.host = ip.to_owned();
    }
    own.fallback_ip = ip.parse().ok().filter(|_| own.host != ip);
    own.tls = record.secure_port.enabled;
    own.metadata = instance.map("metadata")?;
    own.zone = record.zone(&own.metadata);
    let status = |name| instance.text(name).map(|it| status_named(&it).unwrap_or(Status::Unknown));
    // Only an operator sets an override, so this is one more way to state the instance's own status.
    let overridden = status("overriddenStatus").or(status("overriddenstatus"));
    let overridden = overridden.filter(|&status| status != Status::Unknown);
    own.status = status("status").unwrap_or(Status::Up).overridden(overridden);
    own.lease = instance.seconds("leaseInfo/durationInSecs")?.unwrap_or(DEFAULT_LEASE);
    let renew_every = instance.seconds("leaseInfo/renewalIntervalInSecs")?;
    own.renew_every = renew_every.unwrap_or(own.renew_every.min(own.lease));
    own.lease = own.lease.max(own.renew_every);
    own.eureka = json!(record).to_string();
    own.check().map_err(crate::registry::refusal)?;
    Ok(own)
}

fn record(instance: Fields<'_>) -> Result<Record, Refusal> {
    let texts = PASSED_ON.iter().filter_map(|&name| Some((name.to_owned(), instance.text(name)?)));
    Ok(Record {
        texts: texts.collect(),
        port: instance.port("port", true)?,
        secure_port: instance.port("securePort", false)?,
        country: instance.parse("countryId", "a number")?.map_or(1, u16::into),
        data_center: match &*instance.required("dataCenterInfo/name")?.to_ascii_lowercase() {
            "amazon" => DataCenter::Amazon,
            "netflix" => DataCenter::Netflix,
            _ => DataCenter::MyOwn,
        },
        data_center_metadata: instance.map("dataCenterInfo/metadata")?,
        dirty: timestamp(instance.text("lastDirtyTimestamp").as_deref())?,
        status_dirty: None,
    })
}

/// A `lastDirtyTimestamp`, which Java's clients must be able to read back.
pub(super) fn timestamp(text: Option<&str>) -> Result<Option<u64>, Refusal> {
    let read = |text| parse::<i64>("lastDirtyTimestamp", text, "whole milliseconds");
    Ok(text.map(read).transpose()?.and_then(|millis| millis.try_into().ok()))
}

fn parse<T: FromStr>(path: &str, text: &str, wanted: &str) -> Result<T, Refusal> {
    let why = |_| Refusal::Invalid(format!("{path}: it must be {wanted}, and this is {text:?}"));
    text.strip_suffix(".0").unwrap_or(text).to_ascii_lowercase().parse().map_err(why)
}

/// An object, whose fields are found by paths such as `port/$`.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Value);

impl<'a> Fields<'a> {
    fn at(self, path: &str) -> &'a Value {
        path.split('/').fold(self.0, |value, name| &value[name])
    }

    /// Blank is the same as absent.
    fn text(self, path: &str) -> Option<String> {
        Some(scalar(self.at(path))?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn required(self, path: &str) -> Result<String, Refusal> {
        self.text(path).ok_or_else(|| Refusal::Invalid(format!("{path}: it is missing")))
    }

    fn parse<T: FromStr>(self, path: &str, wanted: &str) -> Result<Option<T>, Refusal> {
        self.text(path).map(|text| parse(path, &text, wanted)).transpose()
    }

    /// Eureka takes zero or less to mean the default.
    fn seconds(self, path: &str) -> Result<Option<Duration>, Refusal> {
        let seconds = self.parse::<i64>(path, "whole seconds")?.filter(|&seconds| seconds > 0);
        Ok(seconds.map(|seconds| Duration::from_secs(seconds.unsigned_abs())))
    }

    /// `8080`, `{"$": 8080, "@enabled": true}` or `{"port": 8080, "enabled": true}`.
    fn port(self, name: &str, usually_enabled: bool) -> Result<Port, Refusal> {
        let either =
            |keys: [&str; 2]| keys.iter().find_map(|key| self.text(&format!("{name}/{key}")));
        let enabled = either(["@enabled", "enabled"])
            .map(|text| parse(&format!("{name}/@enabled"), &text, "true or false"));
        match (self.text(name).or_else(|| either(["$", "port"])), enabled.transpose()?) {
            (None, Some(true)) => Err(Refusal::Invalid(format!("{name}: its number is missing"))),
            (None, _) => Ok(Port::default()),
            (Some(number), enabled) => Ok(Port {
                number: parse(name, &number, "a number from 0 to 65535")?,
                enabled: enabled.unwrap_or(usually_enabled),
            }),
        }
    }

    fn map(self, path: &str) -> Result<BTreeMap<String, String>, Refusal> {
        let Some(entries) = self.at(path).as_object() else {
            let why = || Refusal::Invalid(format!("{path}: it must hold keys and their values"));
            let empty = !self.at(path).is_array() && self.text(path).is_none();
            return empty.then(BTreeMap::new).ok_or_else(why);
        };
        let entries = entries.iter().filter(|(key, value)| *key != CLASS && !value.is_null());
        let text = |value: &Value| scalar(value).unwrap_or_else(|| value.to_string());
        Ok(entries.map(|(key, value)| (key.clone(), text(value))).collect())
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
