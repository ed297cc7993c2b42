//! One route's settings, with the contents of its files.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use fuseboard_agent::layer::ClientTls;
use fuseboard_agent::trust;

use super::Origin;

/// One dependency, and the address that stands for it.
#[derive(Clone, PartialEq, Eq)]
pub struct Route {
    pub listen: SocketAddr,
    pub to: Origin,
    pub resource: String,
    pub per_method: bool,
    /// The response's header that has a call's real cost.
    pub cost_header: Option<http::HeaderName>,
    /// CA certificates to trust beside the system's.
    pub upstream_ca: Option<Pem>,
    /// The certificate to show the upstream, and its key.
    pub upstream_identity: Option<(Pem, Pem)>,
    /// Whether plain HTTP goes over HTTP/2 without negotiation, as gRPC always does.
    pub upstream_http2: bool,
}

/// A file's text, and its name for messages.
#[derive(Clone, PartialEq, Eq)]
pub struct Pem {
    pub name: String,
    pub text: String,
}

impl Route {
    /// One with no options.
    pub fn new(listen: SocketAddr, to: Origin, resource: &str) -> Self {
        let (per_method, cost_header, upstream_ca, upstream_identity, upstream_http2) =
            Default::default();
        let resource = resource.to_owned();
        Self {
            listen,
            to,
            resource,
            per_method,
            cost_header,
            upstream_ca,
            upstream_identity,
            upstream_http2,
        }
    }

    /// Routes whose ports the system picks are told apart by their resources.
    pub(super) fn has_same_port(&self, other: &Self) -> bool {
        self.listen == other.listen && (self.listen.port() != 0 || self.resource == other.resource)
    }

    pub(super) fn check_not_at(&self, addr: SocketAddr) -> anyhow::Result<()> {
        ensure!(!self.to.is_at(addr), "{} is the proxy's own address", self.to);
        Ok(())
    }

    pub(super) fn tls(&self) -> anyhow::Result<ClientTls> {
        let Self { to, upstream_ca, upstream_identity, .. } = self;
        // Any instance of a service may speak TLS, now or later.
        ensure!(
            to.is_tls()
                || to.service().is_some()
                || (upstream_ca.is_none() && upstream_identity.is_none()),
            "{to} is not https, so certificates would protect nothing"
        );
        ensure!(
            !to.is_tls() || upstream_ca.is_some() || !trust::system_roots().is_empty(),
            "the system has no root certificates; name a CA file"
        );
        let mut tls = ClientTls::new().system_roots();
        if let Some(Pem { name, text }) = upstream_ca {
            tls = tls.ca(text).with_context(|| format!("cannot use {name} as a CA file"))?;
        }
        if let Some((cert, key)) = upstream_identity {
            let failed =
                || format!("cannot use {} and {} as a client certificate", cert.name, key.name);
            tls = tls.identity(&cert.text, &key.text).with_context(failed)?;
        }
        Ok(tls)
    }
}
