//! Certificates and authorities from PEM or from the system.

use std::sync::{Arc, LazyLock};

use rustls::RootCertStore;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub(crate) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    let all = all.filter(|all| !all.is_empty());
    all.ok_or_else(|| "it holds no PEM certificate, or a broken one".to_owned())
}

pub(crate) fn roots(pem: &[u8]) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(pem)? {
        roots.add(certificate).map_err(|why| why.to_string())?;
    }
    Ok(roots)
}

/// They are read once.
pub(crate) fn system_roots() -> &'static Arc<RootCertStore> {
    static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let (system, mut roots) =
            (rustls_native_certs::load_native_certs(), RootCertStore::empty());
        for error in system.errors {
            tracing::warn!(%error, "cannot read some of the system's certificates");
        }
        roots.add_parsable_certificates(system.certs);
        Arc::new(roots)
    });
    &ROOTS
}
