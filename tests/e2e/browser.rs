//! A headless Chromium, driven by the DevTools protocol over a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);
const FLAGS: &str = "--headless --remote-debugging-pipe --window-size=1400,1000 --no-first-run --disable-gpu \
    --disable-quic --disable-background-networking --disable-component-update --disable-sync --no-proxy-server";

pub struct Browser {
    process: std::process::Child,
    commands: ChildStdin,
    messages: mpsc::Receiver<Value>,
    last_id: u64,
    /// The tab that commands go to, and the session with it.
    tab: Value,
    session: Value,
    events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    /// The program is `$OHM_TEST_CHROMIUM`, or else `chromium`.
    pub fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut process = Command::new("sh")
            .args([
                "-c",
                r#"exec "${OHM_TEST_CHROMIUM:-chromium}" "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#,
                "sh",
            ])
            .args(FLAGS.split_whitespace())
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (commands, answers) = (process.stdin.take().unwrap(), process.stdout.take().unwrap());
        let (sender, messages) = mpsc::channel();
        std::thread::spawn(move || {
            let mut answers = BufReader::new(answers).split(0).map_while(Result::ok);
            answers.try_for_each(|message| sender.send(serde_json::from_slice(&message).unwrap()))
        });
        let (last_id, tab, session, events) = Default::default();
        let mut browser =
            Self { process, commands, messages, last_id, tab, session, events, _profile: profile };
        browser.tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let attach = json!({ "targetId": browser.tab, "flatten": true });
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].take();
        for domain in ["Runtime", "Log", "Network", "Page"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({ "id": self.last_id, "method": method, "params": params });
        if !method.starts_with("Target.") {
            command["sessionId"] = self.session.clone();
        }
        write!(self.commands, "{command}\0").expect("Chromium is not installed, or has stopped");
        loop {
            let mut message =
                self.messages.recv_timeout(PATIENCE).expect("Chromium is not installed, or has stopped");
            if message["id"] == self.last_id {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({ "url": url }));
    }

    /// Goes to another view of the page.
    pub fn go(&mut self, fragment: &str) {
        self.eval(&format!("location.hash = {}", json!(fragment)));
    }

    pub fn eval(&mut self, script: &str) -> Value {
        let params = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        let mut answer = self.call("Runtime.evaluate", params);
        assert!(answer["exceptionDetails"].is_null(), "{script}: {answer}");
        answer["result"]["value"].take()
    }

    /// Waits until an expression is true, or at least something, and gives its value.
    pub fn until(&mut self, script: &str) -> Value {
        let began = Instant::now();
        loop {
            let value = self.eval(&format!("({script}) || null"));
            if !value.is_null() {
                return value;
            }
            if began.elapsed() > PATIENCE {
                panic!("this never held: {script}\n{}\n{:#?}", self.text("body"), self.faults());
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    /// Of all that match, with any white space as one space.
    pub fn text(&mut self, selector: &str) -> String {
        self.eval(&text_of(selector)).as_str().unwrap().into()
    }

    pub fn count(&mut self, selector: &str) -> u64 {
        self.eval(&format!("{}.length", all(selector))).as_u64().unwrap()
    }

    pub fn await_text(&mut self, selector: &str, text: &str) {
        self.until(&format!("{}.includes({})", text_of(selector), json!(text)));
    }

    /// Presses Enter on the link or button with this text, once there is one.
    pub fn choose(&mut self, text: &str) {
        let control = format!("{}.find(own => own.innerText === {})", all("a, button"), json!(text));
        self.until(&format!("({control})?.focus() ?? ({control}) === document.activeElement"));
        self.press("Enter");
    }

    pub fn focus(&mut self, selector: &str) {
        self.until(&format!("{}.some(own => own.focus() ?? true)", all(selector)));
    }

    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Enter" => (13, "\r"),
            "Escape" => (27, ""),
            "Tab" => (9, ""),
            _ => (0, ""),
        };
        for kind in ["keyDown", "keyUp"] {
            let event = json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text });
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    pub fn type_in(&mut self, selector: &str, text: &str) {
        self.focus(selector);
        self.call("Input.insertText", json!({ "text": text }));
    }

    /// Runs `meanwhile` with another tab in front.
    pub fn hidden(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        self.call("Target.createTarget", json!({ "url": "about:blank" }));
        self.until("document.hidden");
        meanwhile(self);
        self.call("Target.activateTarget", json!({ "targetId": self.tab }));
    }

    /// The addresses that the page has asked for.
    pub fn requests(&mut self) -> Vec<String> {
        let requests = self.events_of("Network.requestWillBeSent");
        requests.iter().map(|event| event["request"]["url"].as_str().unwrap().into()).collect()
    }

    /// Errors of scripts, breaches of the page's security policy, and dialogs that a script opened.
    pub fn faults(&mut self) -> Vec<Value> {
        let mut faults = self.events_of("Log.entryAdded");
        faults.retain(|event| event["entry"]["level"] == "error" && event["entry"]["source"] != "network");
        [faults, self.events_of("Runtime.exceptionThrown"), self.events_of("Page.javascriptDialogOpening")]
            .concat()
    }

    fn events_of(&mut self, method: &str) -> Vec<Value> {
        // Events are read only on the way to an answer.
        self.eval("0");
        self.events
            .iter()
            .filter(|event| event["method"] == method)
            .map(|event| event["params"].clone())
            .collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // A kill would leave its helpers writing to the profile while that is being deleted.
        _ = write!(self.commands, "{}\0", json!({ "id": 0, "method": "Browser.close" }));
        while self.messages.recv_timeout(PATIENCE).is_ok() {}
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn all(selector: &str) -> String {
    format!("[...document.querySelectorAll({})]", json!(selector))
}

fn text_of(selector: &str) -> String {
    format!(r"{}.map(own => own.innerText).join(' ').replace(/\s+/g, ' ')", all(selector))
}
