//! The processes of a control plane.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::binary::Process;

pub struct Servers {
    api_server: Option<Process>,
    etcd: Option<Process>,
    api_address: SocketAddr,
    etcd_address: SocketAddr,
    pub runtime: Runtime,
    dir: TempDir,
}

pub fn program(name: &str) -> Command {
    let prefix =
        std::env::var_os("OHM_TEST_KUBE").expect("OHM_TEST_KUBE names the directory that holds bin/etcd");
    let path = PathBuf::from(prefix).join("bin").join(name);
    assert!(path.exists(), "{} is missing", path.display());
    Command::new(path)
}

/// Each is on a loopback address of its own, so no other connection takes its port while it is not in use.
pub fn free_address() -> SocketAddr {
    let [b, c, d] = [(); 3].map(|()| rand::random_range(1..255));
    TcpListener::bind((Ipv4Addr::new(127, b, c, d), 0)).unwrap().local_addr().unwrap()
}

impl Servers {
    /// The API server is not ready yet.
    pub fn start() -> Self {
        let mut servers = Self {
            api_server: None,
            etcd: None,
            api_address: free_address(),
            etcd_address: free_address(),
            runtime: tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()
                .unwrap(),
            dir: tempfile::tempdir().unwrap(),
        };
        let token = format!("{:032x}", rand::random::<u128>());
        fs::write(servers.path("tokens.csv"), format!("{token},admin,admin,system:masters\n")).unwrap();
        fs::write(servers.path("admin.kubeconfig"), servers.kubeconfig(json!({ "token": token }), "default"))
            .unwrap();
        let [client, peer] =
            [servers.etcd_address, free_address()].map(|address| format!("http://{address}"));
        let flags = format!(
            "--data-dir=etcd --unsafe-no-fsync --listen-client-urls={client} --advertise-client-urls={client}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}
            --heartbeat-interval=20 --election-timeout=100"
        );
        servers.etcd = Some(servers.launch("etcd", &flags));
        servers.start_api_server();
        servers
    }

    pub fn start_api_server(&mut self) {
        let (ip, port) = (self.api_address.ip(), self.api_address.port());
        // The key of the certificate that it makes for itself also signs tokens.
        // No controller creates default service accounts, or lifts the taint of a new node.
        let flags = format!(
            "--etcd-servers=http://{} --bind-address={ip} --advertise-address={ip} --secure-port={port}
            --cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC
            --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --service-account-key-file=certs/apiserver.key --service-account-signing-key-file=certs/apiserver.key
            --service-account-issuer=https://{ip}:{port}
            --disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            self.etcd_address
        );
        self.api_server = Some(self.launch("kube-apiserver", &flags));
    }

    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn kubeconfig(&self, user: Value, namespace: &str) -> String {
        let cluster = json!({
            "server": format!("https://{}", self.api_address),
            "certificate-authority": self.path("certs/apiserver.crt"),
        });
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": "test", "user": user }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test", "namespace": namespace } }],
        })
        .to_string()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn launch(&self, name: &str, flags: &str) -> Process {
        let mut command = program(name);
        // Go collects less often, which spares the few cores that all tests share.
        command.args(flags.split_whitespace()).current_dir(self.dir.path()).env("GOGC", "300");
        self.spawn(&command, self.path(&format!("{name}.log")))
    }

    /// The kernel kills the process when the thread that started it ends, so it dies even if the test is killed.
    /// That thread is the runtime's, which lasts as long as the servers do.
    pub fn spawn(&self, command: &Command, log: PathBuf) -> Process {
        let log = File::options().create(true).append(true).open(log).unwrap();
        let mut tied = Command::new("setpriv");
        tied.args(["--pdeathsig", "KILL"]).arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => tied.env(name, value),
                None => tied.env_remove(name),
            };
        }
        tied.current_dir(command.get_current_dir().unwrap_or(self.dir.path()));
        tied.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let child = self.runtime.block_on(self.runtime.spawn(async move { tied.spawn() }));
        Process(child.unwrap().expect("setpriv, of util-linux, is installed"))
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for name in ["etcd.log", "kube-apiserver.log"] {
                let log = fs::read_to_string(self.path(name)).unwrap_or_default();
                log.lines()
                    .skip(log.lines().count().saturating_sub(3))
                    .for_each(|line| eprintln!("{name}: {line}"));
            }
        }
    }
}
