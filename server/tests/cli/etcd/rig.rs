//! An etcd and the servers on it, each a process on a loopback port of its own.

use std::process::{Command, Stdio};

use serde_json::Value;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::{Process, Site, eventually};
use crate::ledger::{RUNTIME, channel};

/// The body of a successful answer. Files are those of the site's folder.
pub(super) fn curl(site: &Site, options: &[&str], url: &str) -> Result<String, String> {
    let mut curl = Command::new("curl");
    curl.args(["-q", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*"]);
    curl.args(["--max-time", "60"]).args(options).arg(url);
    let ended = Process::start(site.confine(curl)).wait();
    if ended.code == Some(0) { Ok(ended.stdout) } else { Err(ended.stderr + &ended.stdout) }
}

/// Writes `ca.pem`, and `cert.pem` with `key.pem`, which serves 127.0.0.1 and its clients alike.
pub(super) fn certify(site: &Site) {
    let script = "set -e
        new='openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -subj /O=authority -keyout ca.key -out ca.pem
        $new -subj /O=holder -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
          -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    let mut shell = Command::new("sh");
    shell.args(["-c", script]);
    let ended = Process::start(site.confine(shell)).wait();
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
}

pub(super) struct Member {
    /// `None` once it has been killed.
    pub(super) process: Option<Process>,
    pub(super) site: Site,
    pub(super) url: String,
    peer: Site,
}

impl Member {
    /// The sum of the samples of etcd's own metrics whose lines start with `start`.
    pub(super) fn metric(&self, start: &str) -> f64 {
        let metrics = curl(&self.site, &[], &format!("{}/metrics", self.url)).unwrap();
        let lines = metrics.lines().filter(|line| line.starts_with(start));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub(super) fn is_leader(&self) -> bool {
        self.metric("etcd_server_is_leader ") == 1.0
    }
}

pub(super) struct Etcd {
    pub(super) members: Vec<Member>,
    options: &'static str,
}

impl Etcd {
    pub(super) fn start(size: usize) -> Self {
        let mut etcd = Self::new(size, "http", "");
        etcd.run(&[]);
        etcd
    }

    pub(super) fn new(size: usize, scheme: &str, options: &'static str) -> Self {
        let member = |_| {
            let site = Site::new();
            let url = format!("{scheme}://{}", site.address);
            Member { process: None, site, url, peer: Site::new() }
        };
        Self { members: (0..size).map(member).collect(), options }
    }

    /// Starts the members that are not running, and waits until curl finds all healthy.
    pub(super) fn run(&mut self, curl_options: &[&str]) {
        let peers =
            self.members.iter().enumerate().map(|(n, it)| format!("m{n}={}", it.peer.url()));
        let peers = peers.collect::<Vec<_>>().join(",");
        for (n, Member { process, site, url, peer }) in self.members.iter_mut().enumerate() {
            let (peer, options) = (peer.url(), self.options);
            let arguments = format!(
                "--name m{n} --listen-client-urls {url} --advertise-client-urls {url} \
                 --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} \
                 --initial-cluster {peers} {options}"
            );
            let mut etcd = Command::new("etcd");
            etcd.args(arguments.split_whitespace());
            let mut etcd = site.confine(etcd);
            etcd.stderr(Stdio::null());
            process.get_or_insert_with(|| Process::start(etcd));
        }
        for Member { site, url, .. } in &self.members {
            eventually("etcd is up", || curl(site, curl_options, &format!("{url}/health")).is_ok());
        }
    }

    pub(super) fn urls(&self) -> String {
        self.members.iter().map(|member| &*member.url).collect::<Vec<_>>().join(",")
    }

    /// Calls the first member through its JSON gateway, in which keys and values are base64.
    pub(super) fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let Member { site, url, .. } = &self.members[0];
        site.write("body.json", &body.to_string());
        let answer = curl(site, &["--data", "@body.json"], &format!("{url}/v3/{path}"))?;
        Ok(serde_json::from_str(&answer).unwrap())
    }

    pub(super) fn kill_leader(&mut self) {
        eventually("etcd has a leader", || {
            let leader = self.members.iter_mut().find(|member| member.is_leader());
            leader.and_then(|leader| leader.process.take()).is_some()
        });
    }
}

pub(super) struct Node {
    /// `None` once it has been killed.
    pub(super) process: Option<Process>,
    pub(super) site: Site,
}

impl Node {
    pub(super) fn start(site: Site, etcd: &Etcd) -> Self {
        let process = Some(site.serve(&format!("--config server.yaml --etcd {}", etcd.urls())));
        Self { process, site }
    }

    pub(super) fn owns(&self, namespace: &str) -> bool {
        self.process.is_some() && owns(&self.site, &[], &self.site.url(), namespace)
    }
}

/// Shows the server's log beside a failure.
impl Drop for Node {
    fn drop(&mut self) {
        if let Some(process) = self.process.take().filter(|_| std::thread::panicking()) {
            println!("the log of {}:\n{}", self.site.address, process.signal("KILL").stderr);
        }
    }
}

pub(super) fn has_metric(site: &Site, line: &str) -> bool {
    curl(site, &[], &format!("{}/metrics", site.url())).unwrap().lines().any(|it| it == line)
}

pub(super) fn is_serving(site: &Site) -> bool {
    let mut health = HealthClient::new(channel(&site.url()));
    let answer = RUNTIME.block_on(health.check(HealthCheckRequest::default()));
    answer.unwrap().into_inner().status() == ServingStatus::Serving
}

pub(super) fn owns(site: &Site, options: &[&str], url: &str, namespace: &str) -> bool {
    let metrics = curl(site, options, &format!("{url}/metrics")).unwrap();
    metrics.contains(&format!("fuseboard_revision{{namespace=\"{namespace}\"}}"))
}
