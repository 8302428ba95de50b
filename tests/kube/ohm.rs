//! A replica of ohm, with no rights but those of the service account in `deploy/`.

use std::net::SocketAddr;
use std::ops::Deref;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::binary;
use crate::cluster::{Cluster, DEPLOY, eventually};
use crate::manifests::With;
use crate::servers::free_address;

/// It has the commands of the command line, such as `ok("jobs")`. It is killed when it is dropped.
pub struct Ohm {
    home: binary::Cluster,
    probes: SocketAddr,
}

impl Cluster {
    /// `config` is TOML, laid over the shipped settings.
    /// Returns once it schedules or stands by. One that is killed keeps the lease for 15 s, so prefer [`Ohm::stop`].
    pub fn ohm(&self, config: &str) -> Ohm {
        let mut ohm = Ohm { home: binary::Cluster::empty(), probes: free_address() };
        let shipped = std::fs::read_to_string(format!("{DEPLOY}/ohm.toml")).unwrap();
        let [shipped, config] = [&shipped, config].map(|text| toml::from_str::<Value>(text).unwrap());
        ohm.write("config.json", shipped.with(config).to_string());
        ohm.write("token", self.token());
        ohm.write(
            "kubeconfig",
            self.servers.kubeconfig(json!({ "tokenFile": ohm.path("token") }), "ohm-system"),
        );
        let command = ohm.command(&format!(
            "serve --kubernetes --kubeconfig kubeconfig --config config.json --listen 127.0.0.1:0 --probes {}",
            ohm.probes
        ));
        ohm.home.server = Some(self.servers.spawn(&command, ohm.path("daemons.log")));
        eventually("ohm is ready", || {
            assert!(ohm.is_running(), "ohm has exited");
            ohm.probe("/readyz").is_some()
        });
        ohm
    }

    pub fn token(&self) -> String {
        let request = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {} });
        let answer = self.post("/api/v1/namespaces/ohm-system/serviceaccounts/ohm/token", &request);
        answer["status"]["token"].as_str().unwrap().into()
    }
}

impl Ohm {
    /// The body, if the answer is a success.
    pub fn probe(&self, path: &str) -> Option<String> {
        let client = binary::http_client();
        client.get(format!("http://{}{path}", self.probes)).send().ok()?.error_for_status().ok()?.text().ok()
    }

    /// The sum of the series that start with `prefix`. A standby has them too.
    pub fn metric(&self, prefix: &str) -> f64 {
        binary::sum_of_series(&self.probe("/metrics").unwrap(), prefix)
    }

    pub fn is_running(&mut self) -> bool {
        self.home.server.as_mut().unwrap().0.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        self.home.server.as_ref().unwrap().signal(signal);
    }

    /// A clean exit, which gives up the lease.
    pub fn stop(mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.home.server.as_mut().unwrap().exit_status(), Some(0));
    }

    pub fn log(&self) -> String {
        self.read("daemons.log")
    }
}

impl Deref for Ohm {
    type Target = binary::Cluster;

    fn deref(&self) -> &binary::Cluster {
        &self.home
    }
}
