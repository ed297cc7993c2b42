//! The names in a client's certificate, and the roles that the configuration gives to them.

use der::asn1::AnyRef;
use der::{Decode, Reader, SliceReader};
use fuseboard_core::name;
use rustls::pki_types::CertificateDer;

use super::caller::Grant;
use super::{AccessError, Role};

/// The object identifier 2.5.4.3, as DER writes it.
const COMMON_NAME: &[u8] = &[0x55, 0x04, 0x03];

/// What the holder of a client certificate with a certain name may do where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateRole(pub(super) Grant);

impl CertificateRole {
    /// `name` is the certificate's common name, or one of its DNS or URI names. `"*"` stands for
    /// every certificate that has no role of its own, and among `namespaces` for all.
    pub fn new(
        name: impl Into<String>,
        role: Role,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, AccessError> {
        Grant::new(name.into(), role, namespaces).map(Self)
    }

    /// Limits an agent to these services, as [`Token::services`](super::Token::services) does.
    pub fn services(
        self,
        services: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, AccessError> {
        self.0.services(services).map(Self)
    }
}

/// The first of `roles` that has one of these names, or else the one for `"*"`.
pub(super) fn grant(roles: &[CertificateRole], names: &[String]) -> Option<Grant> {
    let mut grants = roles.iter().map(|role| &role.0);
    let own = grants.clone().find(|grant| names.contains(&grant.name)).cloned();
    own.or_else(|| Some(grants.find(|grant| grant.name == name::ALL)?.named(display_name(names))))
}

/// What errors and history call a certificate that has no role of its own.
pub(super) fn display_name(names: &[String]) -> String {
    names.first().map_or("unnamed", String::as_str).to_owned()
}

/// The common names, then the DNS and URI names, of a certificate that TLS has verified.
pub(super) fn names(certificate: &CertificateDer<'_>) -> Vec<String> {
    let Ok(parsed) = webpki::EndEntityCert::try_from(certificate) else { return Vec::new() };
    let common = common_names(parsed.subject()).unwrap_or_default().into_iter();
    let all = common.chain(parsed.valid_dns_names()).chain(parsed.valid_uri_names());
    all.filter(|&it| it != name::ALL && name::check(it).is_ok()).map(str::to_owned).collect()
}

/// A subject is a run of sets, each of pairs of a type and a value (RFC 5280, 4.1.2.4).
fn common_names(subject: &[u8]) -> der::Result<Vec<&str>> {
    let mut found = Vec::new();
    for set in contents(subject)? {
        for pair in contents(set)? {
            if let [COMMON_NAME, value] = contents(pair)?[..] {
                found.extend(str::from_utf8(value));
            }
        }
    }
    Ok(found)
}

/// The content of each DER value in a run of them.
fn contents(run: &[u8]) -> der::Result<Vec<&[u8]>> {
    let (mut reader, mut all) = (SliceReader::new(run)?, Vec::new());
    while !reader.is_finished() {
        all.push(AnyRef::decode(&mut reader)?.value());
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use rustls::pki_types::pem::PemObject;

    use super::*;

    /// It also has an organisation, a unit, an email address, an IP address, and its issuer's names.
    const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----
MIIBzDCCAXKgAwIBAgIUJ0pPB9a447o3ACFKoTEAaD6H/g8wCgYIKoZIzj0EAwIw
HTEbMBkGA1UEAwwSVGVzdCBhdXRob3JpdHkgb25lMB4XDTI2MTIyOTIyMDAxNloX
DTI2MTIzMTIyMDAxNlowKzEOMAwGA1UECgwFYWRtaW4xGTAKBgNVBAsMA29wczAL
BgNVBAMMBHpvw6swKjAFBgMrZXADIQAIr4+2lekYs/o1K52xZtsBQ195EQ1prGAN
E/ClBwsxoaOBsDCBrTAdBgNVHQ4EFgQU+/EV6Zmaa5nE3LBoCjWSyu9FeHAwHwYD
VR0jBBgwFoAUsMZLYyYng2FIKLKk0iApPZ4quuUwDwYDVR0TAQH/BAUwAwEB/zAW
BgNVHRIEDzANggtpc3N1ZXIudGVzdDBCBgNVHREBAf8EODA2gQhhQGIudGVzdIYZ
c3BpZmZlOi8vZXhhbXBsZS5jb20vc2hvcIcEQUJDRIIJc2hvcC50ZXN0MAoGCCqG
SM49BAMCA0gAMEUCIQD3xBI/C23utoZ474X1gC5bHCwS3joVaWUk3D1jTcJyOgIg
NtCoevDCUyi6q5pZE/h6++6sixM8gqehE2jwuPGgzV4=
-----END CERTIFICATE-----";

    #[test]
    fn a_certificates_names_are_its_common_uri_and_dns_names_and_no_others() {
        let certificate = CertificateDer::from_pem_slice(CERTIFICATE.as_bytes()).unwrap();
        assert_eq!(names(&certificate), ["zoë", "shop.test", "spiffe://example.com/shop"]);
        for length in 0..certificate.len() {
            assert_eq!(names(&certificate[..length].into()), [""; 0]);
        }
    }
}
