//! Runs the binary in a folder of its own, against a server or a port that the test holds.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fuseboard_agent::{Agent, Guard};
use serde_json::Value;
use tempfile::TempDir;
use tokio::net::TcpSocket;

/// Reached only when a test is failing.
pub(crate) const DEADLINE: Duration = Duration::from_secs(90);

/// A folder, and a port that stays this test's own while its server is stopped or restarted.
pub(crate) struct Site {
    pub(crate) folder: TempDir,
    pub(crate) address: String,
    port: TcpSocket,
}

impl Site {
    /// Nothing listens yet, so connections are refused.
    pub(crate) fn new() -> Self {
        let port = TcpSocket::new_v4().unwrap();
        // Linux lets the server bind beside a socket that is bound and does not listen.
        port.set_reuseaddr(true).unwrap();
        port.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = port.local_addr().unwrap().to_string();
        let port = if cfg!(target_os = "linux") { port } else { TcpSocket::new_v4().unwrap() };
        Self { folder: tempfile::tempdir().unwrap(), address, port }
    }

    /// A site whose port takes connections and never says a word.
    pub(crate) fn silent() -> (Self, TcpListener) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let Self { folder, port, .. } = Self::new();
        (Self { folder, port, address: listener.local_addr().unwrap().to_string() }, listener)
    }

    /// A site with its server running.
    pub(crate) fn serving() -> (Self, Process) {
        let site = Self::new();
        let server = site.serve("");
        (site, server)
    }

    pub(crate) fn serve(&self, options: &str) -> Process {
        let server = self.spawn(&format!("serve {options}"));
        assert_eq!(server.stdout.next(), format!("listening on {}", self.address));
        server
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    /// `arguments` are split at spaces, except between single quotes.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fuseboard"));
        for (at, part) in arguments.split('\'').enumerate() {
            match at % 2 {
                0 => command.args(part.split_whitespace()),
                _ => command.arg(part),
            };
        }
        self.confine(command)
    }

    /// Leaves `command` no default and no inherited setting that could lead to another server.
    pub(crate) fn confine(&self, mut command: Command) -> Command {
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("FUSEBOARD_") {
                command.env_remove(name);
            }
        }
        command
            .current_dir(self.folder.path())
            .env("FUSEBOARD_SERVER", self.url())
            .env("FUSEBOARD_LISTEN", &self.address)
            .env("FUSEBOARD_CONNECT_TIMEOUT", "60s")
            .env("XDG_CACHE_HOME", self.folder.path().join("cache"))
            .env("NO_COLOR", "1")
            .env("USER", "oncall")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub(crate) fn spawn(&self, arguments: &str) -> Process {
        Process::start(self.command(arguments))
    }

    pub(crate) fn run(&self, arguments: &str) -> Ended {
        self.spawn(arguments).wait()
    }

    /// What a command that must succeed printed.
    #[track_caller]
    pub(crate) fn ok(&self, arguments: &str) -> String {
        let ended = self.run(arguments);
        assert_eq!(ended.code, Some(0), "{arguments}: {}", ended.stderr);
        ended.stdout
    }

    /// The message of a command that must end with `code` and no result.
    #[track_caller]
    pub(crate) fn fails(&self, code: i32, arguments: &str) -> String {
        let ended = self.run(arguments);
        assert_eq!((ended.code, &*ended.stdout), (Some(code), ""), "{arguments}: {}", ended.stderr);
        ended.stderr
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{arguments} -o json"))).unwrap()
    }

    #[track_caller]
    pub(crate) fn apply(&self, yaml: &str) -> String {
        self.write("policies.yaml", yaml);
        self.ok("apply policies.yaml")
    }

    /// The entry of `status` for one resource, or null.
    pub(crate) fn status(&self, resource: &str) -> Value {
        self.json(&format!("status '{resource}'"))["resources"][0].clone()
    }
}

/// A running process, killed when it is dropped.
pub(crate) struct Process {
    child: Child,
    pub(crate) stdout: Lines,
    pub(crate) stderr: Lines,
}

pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Process {
    pub(crate) fn start(mut command: Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (Lines::of(child.stdout.take()), Lines::of(child.stderr.take()));
        Self { child, stdout, stderr }
    }

    /// Sends the signal of this name, and waits for the end.
    pub(crate) fn signal(self, name: &str) -> Ended {
        self.send(name);
        self.wait()
    }

    /// Sends the signal of this name.
    pub(crate) fn send(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// SIGKILL, with no delay in which the process could finish a write.
    pub(crate) fn kill(self) {
        drop(self);
    }

    pub(crate) fn wait(mut self) -> Ended {
        let (stdout, stderr) = (self.stdout.rest(), self.stderr.rest());
        Ended { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// One output of a process, a line at a time.
pub(crate) struct Lines(Receiver<String>);

impl Lines {
    fn of(pipe: Option<impl Read + Send + 'static>) -> Self {
        let (sender, receiver) = mpsc::channel();
        if let Some(pipe) = pipe {
            let mut lines = BufReader::new(pipe).lines();
            thread::spawn(move || lines.try_for_each(|line| sender.send(line.unwrap())));
        }
        Self(receiver)
    }

    #[track_caller]
    pub(crate) fn next(&self) -> String {
        self.0.recv_timeout(DEADLINE).expect("another line")
    }

    /// `None` if the process ends first.
    pub(crate) fn next_or_end(&self) -> Option<String> {
        let line = self.0.recv_timeout(DEADLINE);
        assert_ne!(line, Err(mpsc::RecvTimeoutError::Timeout), "it neither speaks nor ends");
        line.ok()
    }

    /// Skips to the next line that holds `text`.
    #[track_caller]
    pub(crate) fn find(&self, text: &str) -> String {
        loop {
            let line = self.next();
            if line.contains(text) {
                return line;
            }
        }
    }

    fn rest(&self) -> String {
        let mut text = String::new();
        loop {
            match self.0.recv_timeout(DEADLINE) {
                Ok(line) => text += &(line + "\n"),
                Err(mpsc::RecvTimeoutError::Disconnected) => return text,
                Err(mpsc::RecvTimeoutError::Timeout) => panic!("it did not end, after: {text}"),
            }
        }
    }
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Real agents of the service `checkout`, each with a guard for `payments`.
pub(crate) struct Callers {
    pub(crate) guards: Vec<Guard>,
    _agents: Vec<Agent>,
}

impl Callers {
    pub(crate) fn connect(site: &Site, count: usize) -> Self {
        // Every setting is given, so that none comes from the environment.
        let start = |number| {
            let instance = format!("checkout-{number}");
            let builder = Agent::builder("checkout").server(site.url()).namespace("default");
            builder.no_cache().instance(instance).start().unwrap()
        };
        let agents: Vec<_> = (1..=count).map(start).collect();
        let guards = agents.iter().map(|agent| agent.guard("payments").unwrap()).collect();
        eventually("the agents have policies", || agents.iter().all(|it| it.revision().is_some()));
        eventually("the server knows the callers", || site.status("payments")["callers"] == count);
        Self { guards, _agents: agents }
    }

    /// Fails every call that is let through, until the fleet's breaker is open.
    pub(crate) fn trip(&self, site: &Site) {
        eventually("the fleet trips", || {
            for permit in self.guards.iter().filter_map(|guard| guard.try_acquire().ok()) {
                permit.failure("http.503");
            }
            site.status("payments")["state"] == "open"
        });
    }
}

/// Asserts that a text holds another, and shows it if not.
#[track_caller]
pub(crate) fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
