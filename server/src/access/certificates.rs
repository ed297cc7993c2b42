//! The names in a client's certificate, and the roles that the configuration gives to them.

use fuseboard_core::name;
use rustls::pki_types::CertificateDer;

use super::caller::Grant;
use super::{AccessError, Role};

/// The object identifiers 2.5.4.3 and 2.5.29.17, as DER writes them.
const COMMON_NAME: &[u8] = &[0x55, 0x04, 0x03];
const SUBJECT_ALT_NAME: &[u8] = &[0x55, 0x1d, 0x11];
/// The tags of a certificate's extensions, and of two kinds of alternative name.
const EXTENSIONS: u8 = 0xa3;
const DNS_NAME: u8 = 0x82;
const URI: u8 = 0x86;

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
    own.or_else(|| Some(grants.find(|grant| grant.name == name::ALL)?.named(shown(names))))
}

/// What errors and history call a certificate that has no role of its own.
pub(super) fn shown(names: &[String]) -> String {
    names.first().map_or("unnamed", String::as_str).to_owned()
}

/// The common names, then the DNS and URI names, of a certificate that TLS has verified.
pub(super) fn names(certificate: &CertificateDer<'_>) -> Vec<String> {
    let found = raw_names(certificate).unwrap_or_default();
    let all = found.into_iter().filter_map(|bytes| str::from_utf8(bytes).ok());
    all.filter(|&it| it != name::ALL && name::check(it).is_ok()).map(str::to_owned).collect()
}

/// Follows RFC 5280, section 4.1. TLS accepts only version 3, so the fields have fixed places.
fn raw_names(certificate: &[u8]) -> Option<Vec<&[u8]>> {
    let first = |run| values(run).next().map(|(_, content)| content);
    // An attribute and an extension both start with their identifier, and end with their value.
    let value_of =
        |id, item| values(item).last().filter(|_| first(item) == Some(id)).map(|(_, value)| value);
    let mut fields = values(first(first(certificate)?)?);
    // It follows the version, the serial number, the algorithm, the issuer and the validity.
    let (_, subject) = fields.nth(5)?;
    let attributes = values(subject).flat_map(|(_, set)| values(set));
    let common = attributes.filter_map(|(_, attribute)| value_of(COMMON_NAME, attribute));

    let extensions = fields.find(|&(tag, _)| tag == EXTENSIONS).and_then(|(_, all)| first(all));
    let alternatives = values(extensions.unwrap_or_default())
        .filter_map(|(_, extension)| first(value_of(SUBJECT_ALT_NAME, extension)?))
        .flat_map(values)
        .filter_map(|(tag, name)| [DNS_NAME, URI].contains(&tag).then_some(name));
    Some(common.chain(alternatives).collect())
}

/// The tag and the content of each DER value in a run of them.
fn values(mut run: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (tag, length, rest) = match *run {
            [tag, length @ 0..=0x7f, ref rest @ ..] | [tag, 0x81, length, ref rest @ ..] => {
                (tag, length.into(), rest)
            }
            [tag, 0x82, high, low, ref rest @ ..] => (tag, u16::from_be_bytes([high, low]), rest),
            _ => return None,
        };
        let content;
        (content, run) = rest.split_at_checked(length.into())?;
        Some((tag, content))
    })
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
        assert_eq!(names(&certificate), ["zoë", "spiffe://example.com/shop", "shop.test"]);
        for length in 0..certificate.len() {
            assert_eq!(names(&certificate[..length].into()), [""; 0]);
        }
    }
}
