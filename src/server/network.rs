//! Where the server listens, what others call it, and the certificate that it shows them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use http::uri::Authority;
use ohm_cellstate::Invalid;
use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio_rustls::TlsAcceptor;

use crate::agent::host_name;
use crate::files::read_text;
use crate::home::{self, Endpoint, Home};
use crate::tls;

#[derive(Clone, Debug, clap::Args)]
pub struct Network {
    /// Off loopback it speaks TLS; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7460")]
    pub listen: SocketAddr,
    /// What other machines call the server; turns TLS on [default: the address that it listens on, or the host's name]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = host_and_port)]
    advertise: Option<Authority>,
    /// Your own certificate and its chain, in PEM [default: one that the server makes and keeps]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Have clients and agents trust this authority, and not pin the certificate, which can then be renewed
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
}

fn host_and_port(text: &str) -> Result<Authority, &'static str> {
    let bracketed = text.parse::<std::net::Ipv6Addr>().map(|address| format!("[{address}]"));
    let is_plain = |authority: &Authority| {
        let port = authority.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
        tls::server_name(authority.host()).is_ok()
            && format!("{}{port}", authority.host()) == authority.as_str()
    };
    let authority = bracketed.as_deref().unwrap_or(text).parse().ok();
    authority.filter(is_plain).ok_or("is not a host's name or address, with or without a port")
}

/// What follows from the address that the server has got.
pub struct Exposure {
    pub tls: Option<TlsAcceptor>,
    /// For programs on this machine.
    pub local: Endpoint,
    pub public: Endpoint,
}

impl Network {
    /// On a free port.
    pub fn loopback() -> Self {
        let listen = (Ipv4Addr::LOCALHOST, 0).into();
        Self { listen, advertise: None, tls_cert: None, tls_key: None, tls_ca: None }
    }

    pub fn expose(&self, bound: SocketAddr, home: &Home) -> Result<Exposure> {
        let (ip, port) = (bound.ip().to_canonical(), bound.port());
        let plain =
            |ip: IpAddr| Endpoint { url: format!("http://{}", SocketAddr::new(ip, port)), certificate: None };
        if ip.is_loopback() && self.advertise.is_none() && self.tls_cert.is_none() {
            return Ok(Exposure { tls: None, local: plain(ip), public: plain(ip) });
        }
        let name: Authority = match &self.advertise {
            Some(name) => format!("{}:{}", name.host(), name.port_u16().unwrap_or(port)),
            None if ip.is_unspecified() => format!("{}:{port}", host_name()),
            None => bound.to_string(),
        }
        .parse()?;
        let (cert_file, key_file) = match self.tls_cert.clone().zip(self.tls_key.clone()) {
            Some(files) => files,
            None => generated(home, name.host()).map(|file| (file.clone(), file))?,
        };
        let (chain, key) = (read_certificates(&cert_file)?, read_text(&key_file)?);
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| {
            Invalid::new(key_file.display(), "holds no private key in PEM, or an encrypted one")
        })?;
        let pinned = tls::to_pem(&chain[..1]);
        let trusted = match &self.tls_ca {
            Some(file) => {
                let authorities = tls::to_pem(&read_certificates(file)?);
                tls::verify(&chain, &authorities, name.host()).map_err(|error| {
                    let cause = format!("clients that trust {} would refuse it: {error}", file.display());
                    Invalid::new(cert_file.display(), cause)
                })?;
                authorities
            }
            None => pinned.clone(),
        };
        let config = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .map_err(|error| {
                Invalid::new(
                    cert_file.display(),
                    format_args!("cannot be used with {}: {error}", key_file.display()),
                )
            })?;
        let local = match ip {
            _ if ip.is_loopback() => plain(ip),
            _ if ip.is_unspecified() => plain(Ipv4Addr::LOCALHOST.into()),
            _ => Endpoint { url: format!("https://{bound}"), certificate: Some(pinned) },
        };
        let public = Endpoint { url: format!("https://{name}"), certificate: Some(trusted) };
        Ok(Exposure { tls: Some(Arc::new(config).into()), local, public })
    }
}

fn read_certificates(file: &Path) -> Result<Vec<rustls::pki_types::CertificateDer<'static>>, Invalid> {
    tls::certificates(file.display(), &read_text(file)?)
}

/// The file with a key and its certificate. It is made once and never expires, since every node pins it.
fn generated(home: &Home, host: &str) -> Result<PathBuf> {
    let file = home.server_dir().join("tls.pem");
    if !file.exists() {
        // ohm heeds no names in a pinned certificate; they are for curl, Prometheus and browsers.
        let mut names = [host.trim_matches(['[', ']']), &host_name(), "localhost", "127.0.0.1"]
            .map(String::from)
            .to_vec();
        names.retain(|name| name.is_ascii());
        let (mut params, key) = (CertificateParams::new(names)?, KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, "ohm");
        home::create_private_dir(&home.server_dir())?;
        home::replace_file(&file, (key.serialize_pem() + &params.self_signed(&key)?.pem()).as_bytes())?;
    }
    Ok(file)
}
