//! Headless Chromium, controlled with the DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{ChildGuard, ProcessGroupGuard, configure_process_group, wait_until};

const CHROMIUM_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run \
    --no-proxy-server --disable-background-networking --disable-component-update --disable-sync \
    --remote-debugging-pipe";

/// A Chromium process with one attached page. It is killed on drop.
pub struct Browser {
    process_group: ProcessGroupGuard,
    message_reader: BufReader<ChildStdout>,
    session_id: Option<Value>,
    _profile_directory: TempDir,
}

fn get_leader(process_group: &mut ProcessGroupGuard) -> &mut Child {
    &mut process_group.leader.child
}

impl Browser {
    /// Starts Chromium with an empty profile and opens `url`. Only `127.*` hosts resolve.
    pub fn open_url(url: &str) -> Self {
        let profile_directory = TempDir::new().unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"exec chromium "$@" 3<&0 4>&1 >/dev/null"#, "chromium"])
            .args(CHROMIUM_FLAGS.split_whitespace());
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*");
        command.arg(format!("--user-data-dir={}", profile_directory.path().display()));
        if rustix::process::geteuid().is_root() {
            command.arg("--no-sandbox");
        }
        configure_process_group(&mut command).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process_group = ProcessGroupGuard { leader: ChildGuard::spawn(&mut command) };
        let message_reader = BufReader::new(get_leader(&mut process_group).stdout.take().unwrap());
        let mut browser = Self {
            process_group,
            message_reader,
            session_id: None,
            _profile_directory: profile_directory,
        };
        browser.open_tab(url);
        browser
    }

    /// Opens `url` in a new tab and switches to it. Returns the previous tab.
    pub fn open_tab(&mut self, url: &str) -> Option<Value> {
        let previous_tab = self.session_id.take();
        let target_id =
            self.call_method("Target.createTarget", json!({ "url": url }))["targetId"].take();
        let parameters = json!({ "targetId": target_id, "flatten": true });
        self.session_id =
            Some(self.call_method("Target.attachToTarget", parameters)["sessionId"].take());
        previous_tab
    }

    /// Sends the following calls to a `tab` that [`Self::open_tab`] has returned.
    pub fn switch_to_tab(&mut self, tab: Option<Value>) {
        self.session_id = tab;
    }

    /// Calls a DevTools protocol `method` and returns its result. Events are discarded.
    pub fn call_method(&mut self, method: &str, parameters: Value) -> Value {
        let mut request = json!({ "id": 1, "method": method, "params": parameters });
        if let Some(session_id) = &self.session_id {
            request["sessionId"] = session_id.clone();
        }
        let stdin = get_leader(&mut self.process_group).stdin.as_mut().unwrap();
        write!(stdin, "{request}\0").unwrap();
        let mut response = (&mut self.message_reader)
            .split(0)
            .map(|bytes| serde_json::from_slice::<Value>(&bytes.unwrap()).unwrap())
            .find(|message| message["id"] == 1)
            .unwrap_or_else(|| panic!("Chromium exited before it responded to {method}"));
        response["result"].take()
    }

    /// Evaluates the JavaScript expression `script` in the page, and returns its value.
    pub fn evaluate_script(&mut self, script: &str) -> Value {
        let parameters = json!({ "expression": script, "returnByValue": true });
        self.call_method("Runtime.evaluate", parameters)["result"]["value"].take()
    }

    /// Waits until the rendered text of the page contains `text`.
    #[track_caller]
    pub fn wait_for_text(&mut self, text: &str) {
        let script = format!("document.body?.innerText.includes({})", json!(text));
        wait_until(&format!("the page contains {text:?}"), || {
            self.evaluate_script(&script) == true
        });
    }

    /// Waits until the button with `label` can be focused, then activates it with the Enter key.
    #[track_caller]
    pub fn press_button(&mut self, label: &str) {
        let focus_script = format!(
            "[...document.querySelectorAll('button')].some(button => \
             (button.ariaLabel ?? button.innerText) === {} \
             && (button.focus(), button === document.activeElement))",
            json!(label)
        );
        wait_until(&format!("button {label:?} has the focus"), || {
            self.evaluate_script(&focus_script) == true
        });
        self.submit_text("");
    }

    /// Inserts `text` into the focused element, and presses Enter.
    pub fn submit_text(&mut self, text: &str) {
        self.call_method("Input.insertText", json!({ "text": text }));
        for event_type in ["keyDown", "keyUp"] {
            let event = json!({
                "type": event_type, "key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13
            });
            self.call_method("Input.dispatchKeyEvent", event);
        }
    }
}
