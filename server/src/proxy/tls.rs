//! Whom the proxy trusts to vouch for an upstream.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use rustls::{ClientConfig, RootCertStore};

use super::Route;
use crate::trust;

/// Trusts the system's authorities and the route's own. A plain upstream needs neither.
pub(super) fn config(route: &Route) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    // Any instance of a service may speak TLS, now or later.
    let may_be_tls = route.to.is_tls() || route.to.service().is_some();
    if let Some(path) = &route.upstream_ca {
        ensure!(may_be_tls, "{} is not https, so a CA file would protect nothing", route.to);
        roots =
            read(path).with_context(|| format!("cannot use {} as a CA file", path.display()))?;
    }
    if may_be_tls {
        roots.extend(trust::system_roots().roots.iter().cloned());
    }
    ensure!(
        !route.to.is_tls() || !roots.is_empty(),
        "the system has no root certificates; name a CA file"
    );
    Ok(ClientConfig::builder_with_provider(trust::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

fn read(path: &Path) -> anyhow::Result<RootCertStore> {
    trust::roots(&fs::read(path)?).map_err(anyhow::Error::msg)
}
