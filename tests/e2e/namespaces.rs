//! A machine as a network and a mount namespace, with its own /etc/passwd, so nothing on the real one is changed.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use crate::cluster::*;

const PASSWD: &str = "root:x:0:0::/root:/bin/sh
svc:x:900:900::/:/bin/sh
ann:x:61001:61001::HOMES/ann:/bin/sh
bob:x:61002:61002::HOMES/bob:/bin/sh
";
const GROUP: &str = "root:x:0:\nsvc:x:900:\nann:x:61001:\nbob:x:61002:\nteam:x:61100:ann\n";

pub struct Host<'a> {
    c: &'a Cluster,
    pub name: String,
    /// It keeps the namespaces, and ends by itself if the test is killed.
    holder: Process,
}

impl<'a> Host<'a> {
    pub fn new(c: &'a Cluster, name: &str) -> Self {
        fs::set_permissions(c.path(""), Permissions::from_mode(0o755)).unwrap();
        c.write(&format!("{name}.passwd"), PASSWD.replace("HOMES/", &c.path("").to_string_lossy()));
        c.write("group", GROUP);
        let script = format!(
            "mount --bind {name}.passwd /etc/passwd && mount --bind group /etc/group && ip link set lo up &&
            echo > {name}.up && exec sleep 300"
        );
        let holder = Command::new("unshare")
            .args(["--net", "--mount", "sh", "-c", &script])
            .current_dir(c.path(""))
            .spawn();
        let host = Self { c, name: name.into(), holder: Process(holder.unwrap()) };
        c.lines(&format!("{name}.up"), 1);
        host
    }

    fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--mount", "--target", &self.holder.0.id().to_string()]);
        command.arg(format!("--wd={}", self.c.path("").display())).stdin(Stdio::null());
        command
    }

    pub fn shell(&self, script: &str) -> String {
        let ran = self.c.finish(self.enter().args(["sh", "-ec", script]));
        assert_eq!(ran.status, 0, "{script}: {}", ran.stderr);
        ran.stdout
    }

    /// With a state directory of its own, unless `dir` names another.
    pub fn command(&self, dir: Option<&str>, line: &str) -> Command {
        let (mut outer, inner) = (self.enter(), self.c.command(line));
        outer
            .arg(inner.get_program())
            .args(inner.get_args())
            .env_remove("OHM_SERVER")
            .env_remove("OHM_TOKEN");
        outer.env("OHM_DIR", self.c.path(&format!("state-{}", dir.unwrap_or(&self.name))));
        outer
    }

    pub fn run(&self, dir: Option<&str>, line: &str) -> Ran {
        self.c.finish(&mut self.command(dir, line))
    }

    pub fn ok(&self, dir: Option<&str>, line: &str) -> String {
        let ran = self.run(dir, line);
        assert_eq!(ran.status, 0, "{line}: {}{}", ran.stdout, ran.stderr);
        ran.stdout
    }

    pub fn daemon(&self, line: &str) -> Process {
        let log = File::options().create(true).append(true).open(self.c.path("daemons.log")).unwrap();
        let said = format!("{}.said", self.name);
        let mut command = self.command(None, &format!("--json {line}"));
        let process =
            Process(command.stdout(File::create(self.c.path(&said)).unwrap()).stderr(log).spawn().unwrap());
        assert!(!self.c.lines(&said, 1)[0].contains("\"error\""), "{line}: {}", self.c.read(&said));
        process
    }

    pub fn log_in(&self, server: &Host<'_>, user: &str) {
        server.ok(None, &format!("token create {user} --out {user}.json"));
        self.ok(Some(user), &format!("login {user}.json"));
    }

    /// Joins the nodes to a bridge here, at 10.0.0.10. Each has a port of its name on it, and the next address from 10.0.0.1.
    pub fn connect(&self, nodes: &[Host<'_>]) {
        self.shell("ip link add cell type bridge; ip address add 10.0.0.10/24 dev cell; ip link set cell up");
        for (node, number) in nodes.iter().zip(1..) {
            let (name, pid) = (&node.name, node.holder.0.id());
            self.shell(&format!(
                "ip link add {name} type veth peer name uplink netns {pid}; ip link set {name} master cell up"
            ));
            node.shell(&format!("ip address add 10.0.0.{number}/24 dev uplink; ip link set uplink up"));
        }
    }
}
