//! How a client or an agent knows that it has reached its server.

use std::sync::Arc;

use anyhow::{Context, Result};
use ohm_cellstate::{Invalid, require};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};

pub fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().expect("`main` installs one").clone()
}

/// Whatever else the text holds, such as a key, is left out.
pub fn certificates(
    place: impl std::fmt::Display,
    pem: &str,
) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|error| Invalid::new(&place, format_args!("is damaged: {error}")))?;
    require!(!certificates.is_empty(), place, "holds no certificate in PEM");
    Ok(certificates)
}

pub fn to_pem(certificates: &[CertificateDer<'_>]) -> String {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let encode =
        |der: &CertificateDer<'_>| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), style);
    certificates.iter().map(encode).collect()
}

/// From a host as an address writes it.
pub fn server_name(host: &str) -> Result<ServerName<'static>> {
    Ok(ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?)
}

/// Trusts only the given certificates, or with none, the system's authorities.
pub fn client_config(trusted: Option<&str>) -> Result<ClientConfig> {
    let verifier = Arc::new(Trust::new(trusted)?);
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth())
}

/// Judges a server's chain as its clients will.
pub fn verify(chain: &[CertificateDer<'_>], trusted: &str, host: &str) -> Result<()> {
    let (own, rest) = chain.split_first().context("there is no certificate")?;
    Trust::new(Some(trusted))?.verify_server_cert(own, rest, &server_name(host)?, &[], UnixTime::now())?;
    Ok(())
}

/// A server passes with one of the pinned certificates themselves, under any name, or with one that an authority has
/// issued for its name. Either way it must prove that it has the key.
#[derive(Debug)]
struct Trust {
    pinned: Vec<CertificateDer<'static>>,
    authorities: Arc<WebPkiServerVerifier>,
}

#[derive(Debug, thiserror::Error)]
#[error("its certificate is neither the pinned one nor from a trusted authority")]
struct Untrusted;

impl Trust {
    fn new(trusted: Option<&str>) -> Result<Self> {
        let pinned = trusted.map(|pem| certificates("certificate", pem)).transpose()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            pinned.clone().unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
        );
        let authorities = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider())
            .build()
            .context("there is no usable certificate to trust")?;
        Ok(Self { pinned: pinned.unwrap_or_default(), authorities })
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.pinned.iter().any(|pinned| pinned == own) {
            return Ok(ServerCertVerified::assertion());
        }
        self.authorities.verify_server_cert(own, chain, name, ocsp, now).map_err(|error| match error {
            Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
                Error::Other(OtherError(Arc::new(Untrusted)))
            }
            other => other,
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authorities.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authorities.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.authorities.supported_verify_schemes()
    }
}
