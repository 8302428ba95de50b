//! TLS and `ohm login`, on loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::cluster::*;

fn serving(flags: &str) -> Cluster {
    let mut c = Cluster::empty();
    restart(&mut c, flags);
    c
}

fn restart(c: &mut Cluster, flags: &str) {
    c.server = None;
    c.server = Some(c.daemon(&format!("serve --no-agent --listen 127.0.0.1:0 {flags}")));
}

fn join_file(c: &Cluster) -> Value {
    serde_json::from_str(&c.read("state/join.json")).unwrap()
}

/// As from another machine, which has a directory of its own.
fn afar(c: &Cluster, line: &str, token: &str) -> Ran {
    c.write("stdin", token);
    let stdin = std::fs::File::open(c.path("stdin")).unwrap();
    c.finish(c.command(line).env("OHM_DIR", c.path("afar")).stdin(stdin))
}

fn assert_fails(ran: Ran, status: i32, cause: &str) {
    assert!(ran.status == status && ran.stderr.contains(cause), "{}: {}", ran.status, ran.stderr);
}

const UNTRUSTED: &str = "neither the pinned one nor from a trusted authority";

#[test]
fn clients_and_agents_pin_a_generated_certificate() {
    let mut c = serving("--advertise localhost");
    let (url, pinned) = (c.access("join.json").0, join_file(&c)["certificate"].as_str().unwrap().to_owned());
    assert!(url.starts_with("https://localhost:") && !pinned.contains("PRIVATE"));
    assert!(c.access("access.json").0.starts_with("http://127.0.0.1:"), "local commands need no handshake");

    // Connections that never finish their handshakes.
    let stall = |first: &[u8]| {
        let mut stream = TcpStream::connect(&c.access("access.json").0["http://".len()..]).unwrap();
        stream.write_all(first).map(|()| stream).unwrap()
    };
    let stalled = Vec::from_iter([&[][..], &[22, 3, 1, 2, 0, 1]].into_iter().cycle().take(200).map(stall));

    let _agent = c.agent("--name n1 --cpu 1 --join-file state/join.json");
    let owner = c.json("whoami")["name"].as_str().unwrap().to_owned();
    c.ok(&format!("token create {owner} --role admin --out mine.json"));
    // As a mail program may leave it.
    c.write("sent.json", format!("\u{feff}{}\r\n", c.read("mine.json").replace("\\n", "\\r\\n")));
    assert!(
        afar(&c, "login sent.json", "").stdout.starts_with(&format!("logged in to {url} as {owner} (admin)"))
    );
    assert_eq!(afar(&c, "run -- echo over tls", "").stdout, "over tls\n");
    let mode = |name| c.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["mine.json", "afar/access.json", "state/server/tls.pem"].map(mode), [0o600; 3]);
    for mut stream in stalled {
        stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0, "the server closes it");
    }

    let (token, stored) = (c.token("ann"), c.read("afar/access.json"));
    let other = serving("--advertise localhost");
    c.write("other.pem", join_file(&other)["certificate"].as_str().unwrap());
    c.write("pinned.pem", &pinned);
    assert_fails(afar(&c, &format!("login {url} --certificate other.pem"), &token), 1, UNTRUSTED);
    assert_fails(
        afar(&c, &format!("login {url} --certificate pinned.pem"), "wrong"),
        1,
        "the token is wrong",
    );
    assert_fails(afar(&c, &format!("login {url} --certificate pinned.pem"), ""), 2, "the token: is missing");
    assert_fails(
        afar(&c, &format!("login {url} --certificate stdin"), &token),
        2,
        "stdin: holds no certificate",
    );
    assert_fails(afar(&c, "login http://ohm.invalid:7460", &token), 2, "plain HTTP is only for loopback");
    assert_fails(afar(&c, "login ohm.invalid:7460", ""), 2, "is neither a file nor an address");
    assert_eq!(afar(&c, &format!("login {url}"), &token).status, 1, "no authority vouches for it");
    c.fails("login mine.json", 2, "holds a server");
    assert_eq!(c.read("afar/access.json"), stored);
    assert_eq!(afar(&c, &format!("login {url} --certificate pinned.pem"), &format!("{token}\r\n")).status, 0);
    assert!(afar(&c, "whoami", "").stdout.starts_with("ann (user)"));

    let mut forged = join_file(&c);
    forged["certificate"] = json!(c.read("other.pem"));
    c.write("forged.json", forged.to_string());
    c.fails("agent --name n2 --join-file forged.json", 1, UNTRUSTED);

    restart(&mut c, "--advertise 127.0.0.1");
    assert_eq!(join_file(&c)["certificate"], pinned);
    c.await_node("n1", "ready");
    let mut by_environment = c.command("whoami");
    by_environment.env("OHM_SERVER", c.access("join.json").0).env("OHM_TOKEN", token);
    assert!(c.finish(by_environment.env("OHM_CERTIFICATE", "pinned.pem")).stdout.starts_with("ann (user)"));
}

#[test]
fn a_team_s_own_certificate_can_be_renewed_under_its_authority() {
    let mut c = Cluster::empty();
    let authority = |name| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        c.write(&format!("{name}.pem"), issuer.pem());
        issuer
    };
    let (ours, _) = (authority("ours"), authority("theirs"));
    for name in ["first", "second"] {
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &ours).unwrap();
        c.write(&format!("{name}.pem"), format!("\u{feff}{}", certificate.pem().replace('\n', "\r\n")));
        c.write(&format!("{name}.key"), key.serialize_pem());
    }
    let first = "--tls-cert first.pem --tls-key first.key";
    for (flags, cause) in [
        ("--tls-cert first.pem --tls-key second.key", "first.pem: cannot be used with second.key"),
        ("--tls-cert first.key --tls-key first.key", "first.key: holds no certificate"),
        ("--tls-cert first.pem --tls-key first.pem", "first.pem: holds no private key"),
        (
            &format!("{first} --advertise localhost --tls-ca theirs.pem"),
            "clients that trust theirs.pem would refuse it",
        ),
        (&format!("{first} --advertise 127.0.0.1 --tls-ca ours.pem"), "not valid for name"),
        ("--advertise https://localhost", "is not a host's name or address"),
        ("--advertise localhost:99999", "is not a host's name or address"),
    ] {
        c.fails(&format!("serve --no-agent --listen 127.0.0.1:0 {flags}"), 2, cause);
    }

    restart(&mut c, first);
    c.ok("token create ann --out pinned.json");
    assert_eq!(afar(&c, "login pinned.json", "").status, 0);
    restart(&mut c, &format!("{first} --advertise localhost --tls-ca ours.pem"));
    c.ok("token create ann --out trusting.json");
    restart(&mut c, "--tls-cert second.pem --tls-key second.key --advertise localhost --tls-ca ours.pem");
    let url = c.access("join.json").0;
    let login = |file: &str, url: &str| {
        let mut access: Value = serde_json::from_str(&c.read(file)).unwrap();
        access["url"] = url.into();
        c.write("moved.json", access.to_string());
        afar(&c, "login moved.json", "")
    };
    assert_eq!(login("trusting.json", &url).status, 0);
    assert_fails(login("trusting.json", &url.replace("localhost", "127.0.0.1")), 1, "not valid for name");
    assert_fails(login("pinned.json", &url), 1, UNTRUSTED);

    // With no certificate given, the system's authorities decide.
    let mut login = c.command(&format!("login {url}"));
    login.env("OHM_DIR", c.path("afar")).env("OHM_TOKEN", c.token("bob")).env("SSL_CERT_FILE", "ours.pem");
    assert_eq!(c.finish(&mut login).status, 0);
}

#[test]
fn the_service_can_be_measured_over_tls() {
    let measured = Cluster::empty().json("bench service --tls --nodes 2 --jobs 4 --tasks 5 --probes 1");
    assert_eq!([&measured["tls"], &measured["placements"]], [&json!(true), &json!(20)]);
}
