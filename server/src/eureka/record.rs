//! What only Eureka knows of an instance, and its spelling of statuses.

use std::collections::BTreeMap;

use fuseboard_core::registry::{Registration, Status};
use serde::{Deserialize, Serialize};

pub(super) const VIP: &str = "vipAddress";
pub(super) const SECURE_VIP: &str = "secureVipAddress";
/// The metadata key in which Eureka's clients keep their zone.
pub(super) const ZONE: &str = "zone";
/// Java's clients put this key in an empty map, and it is no data.
pub(super) const CLASS: &str = "@class";

/// The content of `Registration::eureka`. It is stored, so its field names must stay.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// The fields that are only passed on, by Eureka's names.
    pub(super) texts: BTreeMap<String, String>,
    pub(super) port: Port,
    pub(super) secure_port: Port,
    pub(super) country: u32,
    pub(super) data_center: DataCenter,
    pub(super) data_center_metadata: BTreeMap<String, String>,
    /// The client's `lastDirtyTimestamp`, if it sent one.
    pub(super) dirty: Option<u64>,
    /// If the status came by the status route, the client's latest `lastDirtyTimestamp` then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) status_dirty: Option<u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Port {
    pub(super) number: u16,
    pub(super) enabled: bool,
}

/// Java's clients cannot read a list that holds any other.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum DataCenter {
    #[default]
    MyOwn,
    Amazon,
    Netflix,
}

impl Record {
    /// What the instance sent, if it registered through this API.
    pub(super) fn sent(by: &Registration) -> Option<Self> {
        serde_json::from_str(&by.eureka).ok()
    }

    /// What the instance sent, or what a Eureka client in its place would have.
    pub(super) fn of(instance: &Registration) -> Self {
        Self::sent(instance).unwrap_or_else(|| {
            let Registration { key, host, port, tls, .. } = instance;
            let scheme = if *tls { "https" } else { "http" };
            let home = format!("{scheme}://{}/", instance.authority());
            let texts = [
                ("hostName", &**host),
                ("ipAddr", host),
                ("homePageUrl", &home),
                (VIP, key.service()),
                (SECURE_VIP, key.service()),
            ];
            let port = |enabled| Port { number: *port, enabled: enabled && *port != 0 };
            Self {
                texts: texts.map(|(name, text)| (name.to_owned(), text.to_owned())).into(),
                port: port(!tls),
                secure_port: port(*tls),
                country: 1,
                ..Self::default()
            }
        })
    }

    /// The zone of an instance with this record and this metadata.
    pub(super) fn zone(&self, metadata: &BTreeMap<String, String>) -> String {
        let zone = self.data_center_metadata.get("availability-zone").or(metadata.get(ZONE));
        zone.map_or("", |zone| zone.trim()).to_owned()
    }
}

pub(super) fn status_name(status: Status) -> String {
    status.as_str().to_ascii_uppercase()
}

pub(super) fn status_named(name: &str) -> Option<Status> {
    Status::ALL.into_iter().find(|status| status.as_str().eq_ignore_ascii_case(name.trim()))
}
