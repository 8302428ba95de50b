//! Someone who types examples: a directory with what they take for granted, and a cell with one large node.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use super::ROOT;
use super::shell::Statement;
use crate::cluster::*;

/// The programs that an example may run here.
const HARMLESS: [&str; 16] = [
    "ohm", "cargo", "cat", "curl", "echo", "eval", "export", "grep", "gzip", "head", "jq", "ls", "mkdir",
    "printf", "seq", "tar",
];
/// The reader's own programs, which tasks run.
const PROGRAMS: [&str; 4] = ["bin/make", "bin/python", "bin/render", "render.sh"];
/// The reader's own files, and what stands in for each.
const FILES: [(&str, &str); 6] = [
    ("README.md", "README.md"),
    ("pipeline.toml", "examples/mix.toml"),
    ("cell.toml", "examples/cell.toml"),
    ("current.toml", "examples/cell.toml"),
    ("today.toml", "examples/cell.toml"),
    ("proposed.toml", "examples/cell.toml"),
];
const YARN: &str = "<configuration>
    <property><name>yarn.scheduler.capacity.root.queues</name><value>default</value></property>
    <property><name>yarn.scheduler.capacity.root.default.capacity</name><value>100</value></property>
</configuration>";

pub struct Reader {
    c: Cluster,
    agents: Vec<Process>,
}

impl Reader {
    pub fn new() -> Self {
        let c = Cluster::serving("");
        let agents = vec![c.agent("--name desk --cpu 64 --memory 256Gi --gpu 8")];
        fs::create_dir(c.path("bin")).unwrap();
        symlink(format!("{ROOT}/examples"), c.path("examples")).unwrap();
        symlink(env!("CARGO_BIN_EXE_ohm"), c.path("bin/ohm")).unwrap();
        for program in PROGRAMS {
            c.write(program, "#!/bin/sh\necho done\n");
            fs::set_permissions(c.path(program), fs::Permissions::from_mode(0o755)).unwrap();
        }
        for (name, source) in FILES {
            fs::copy(format!("{ROOT}/{source}"), c.path(name)).unwrap();
        }
        c.write("capacity-scheduler.xml", YARN);
        c.write("variables", "");
        // So that there is a `last`, and a history to export.
        c.ok("run -n 2 -- true");
        Self { c, agents }
    }

    /// Why it is not safe or not possible to run it in a test.
    pub fn hindrance(&self, statement: &Statement) -> Option<&'static str> {
        let Statement { text, commands, .. } = statement;
        let code = text.split("  #").next().unwrap();
        let is_outside = |word: &str| {
            word.starts_with(['/', '~']) && word != "/dev/null"
                || word.contains("://")
                || word.contains("../")
        };
        let is_other = |words: &Vec<String>| match &*words[0] {
            "cargo" => words[1] != "run" || words.contains(&"--example".into()),
            "curl" => !code.contains("jq -r .url"),
            program => !HARMLESS.contains(&program),
        };
        let calls = |test: &dyn Fn(&[String]) -> bool| statement.calls().any(test);
        let lacks_trace = |words: &[String]| {
            let is_missing =
                |name: &String| !self.c.path(name).exists() && !code.contains(&format!("> {name}"));
            words.windows(2).any(|pair| pair[0] == "--trace" && is_missing(&pair[1]))
        };
        [
            (commands.iter().any(is_other), "runs another program"),
            (code.split([' ', '=', '>', '"', '\'']).any(is_outside), "names a place outside the test"),
            (calls(&|words| words[0] == "bench"), "is a benchmark"),
            (calls(&|words| words.contains(&"--kubernetes".into())), "needs Kubernetes"),
            (calls(&lacks_trace), "needs a public trace"),
        ]
        .into_iter()
        .find_map(|(holds, cause)| holds.then_some(cause))
    }

    /// If it fails, what it said.
    pub fn run(&mut self, statement: &Statement) -> Result<(), String> {
        match statement.calls().next() {
            Some(words) if words[0] == "serve" => self.serve(words),
            Some(words) if words[0] == "agent" => self.agents.push(self.c.daemon(&words.join(" "))),
            _ => return self.type_in(&statement.text),
        }
        Ok(())
    }

    /// In place of the one that runs, and on a free port of loopback whatever the example says.
    fn serve(&mut self, words: &[String]) {
        let is_address = |word: &String| ["--listen", "--probes"].contains(&&**word);
        let kept = (0..words.len()).filter(|at| !words[at.saturating_sub(1)..=*at].iter().any(is_address));
        let line = String::from_iter(kept.map(|at| format!("{} ", words[at])));
        self.c.server = None;
        self.c.server = Some(self.c.daemon(&format!("{line} --listen 127.0.0.1:0")));
    }

    fn type_in(&self, line: &str) -> Result<(), String> {
        let (model, mut bash) = (self.c.command(""), Command::new("bash"));
        for (name, value) in model.get_envs() {
            match value {
                Some(value) => bash.env(name, value),
                None => bash.env_remove(name),
            };
        }
        let path = format!("{}:{}", self.c.path("bin").display(), std::env::var("PATH").unwrap());
        bash.current_dir(self.c.path("")).env("PATH", path).env("HOME", self.c.path("")).env("no_proxy", "*");
        bash.env_remove("XDG_CONFIG_HOME").stdin(std::process::Stdio::null());
        // bash goes on after a failure on the left of `&&`, so the line's own status is checked too.
        let script = format!(
            r#"set -eao pipefail; . ./variables
            cargo() {{ while [ "$1" != -- ]; do shift; done; shift; ohm "$@"; }}
            curl() {{ command curl --silent --show-error --fail "$@"; }}
            {line}
            test $? = 0; export -p > variables"#
        );
        let ran = self.c.finish(bash.arg("-c").arg(script));
        if ran.status == 0 { Ok(()) } else { Err(ran.stdout + &ran.stderr) }
    }
}
