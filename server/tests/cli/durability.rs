//! One server's folder under crashes, damage, a full disk and a lack of file descriptors.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use fuseboard_proto::v1::HistoryRequest;
use fuseboard_proto::v1::policies_client::PoliciesClient;
use http_body_util::BodyExt;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;

use crate::harness::{Callers, Process, Site, assert_has, eventually};
use crate::ledger::{Ledger, RUNTIME, channel};

fn write(ledger: &Ledger, site: &Site, count: usize) {
    let channel = channel(&site.url());
    (0..count).for_each(|n| RUNTIME.block_on(ledger.write(n % 3, channel.clone())).unwrap());
}

pub(crate) fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

#[test]
fn a_hundred_kills_during_concurrent_writes_lose_nothing_and_leave_no_half_of_a_file() {
    let (site, ledger, mut random) = (Site::new(), Ledger::default(), fastrand::Rng::with_seed(9));
    let mut server = site.serve("");
    for _ in 0..100 {
        let before = ledger.acknowledged();
        let writers = ledger.start(&vec![site.url(); 4], Duration::from_millis(1));
        eventually("a write is acknowledged", || ledger.acknowledged() > before);
        std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
        server.kill();
        writers.finish();
        server = site.serve("");
        ledger.check(&site.url());
    }
    println!("{} writes were acknowledged", ledger.acknowledged());
}

#[test]
fn a_second_server_and_a_newer_format_are_refused_and_do_no_harm() {
    let ((site, server), ledger) = (Site::serving(), Ledger::default());
    write(&ledger, &site, 5);
    let error = site.fails(1, "serve --listen 127.0.0.1:0");
    assert_has(&error, "another server is using fuseboard-data");
    write(&ledger, &site, 5);
    server.kill();

    site.write("fuseboard-data/FORMAT", "fuseboard store format 2\n");
    assert_has(&site.fails(1, "serve"), "in format 2, and this server reads format 1; upgrade");
    site.write("fuseboard-data/FORMAT", "fuseboard store format 1\n");
    let _server = site.serve("");
    ledger.check(&site.url());
}

/// A folder with 40 writes from before its server's last start, and 40 from after.
fn used_folder() -> (Site, Ledger) {
    let (site, ledger) = (Site::new(), Ledger::default());
    for _ in 0..2 {
        let _server = site.serve("");
        write(&ledger, &site, 40);
    }
    (site, ledger)
}

#[test]
fn a_damaged_store_is_refused_unless_nothing_acknowledged_was_in_the_damage() {
    let (original, ledger) = used_folder();
    let original = original.folder.path().join("fuseboard-data");
    let log = fs::read(original.join("sled/db")).unwrap();
    let mut cases = Vec::new();
    for at in (0..12).map(|twelfth| log.len() * twelfth / 12) {
        let mut overwritten = log.clone();
        overwritten[at..at + 512].fill(0x55);
        cases.push((format!("cut at {at}"), "db".into(), log[..at].to_vec()));
        cases.push((format!("overwritten at {at}"), "db".into(), overwritten));
    }
    for entry in fs::read_dir(original.join("sled")).unwrap().map(Result::unwrap) {
        if entry.path().is_file() {
            cases.push((format!("{entry:?} replaced"), entry.file_name(), vec![0x55; 100]));
        }
    }

    let mut refused = 0;
    for (case, file, bytes) in cases {
        println!("{case}");
        let site = Site::new();
        let folder = site.folder.path().join("fuseboard-data");
        copy(&original, &folder);
        fs::write(folder.join("sled").join(file), bytes).unwrap();
        let server = site.spawn("serve");
        if server.stdout.next_or_end().is_some() {
            ledger.fork().check(&site.url());
            continue;
        }
        // The first try must not have made the damage look whole.
        for error in [server.wait().stderr, site.fails(1, "serve")] {
            print!("{error}");
            assert_has(&error, "the store is damaged: fuseboard-data: ");
            assert_has(&error, "restore a backup");
        }
        refused += 1;
    }
    assert!(refused >= 12, "only {refused} cases did harm");
}

#[test]
fn a_store_that_fell_back_opens_once_its_loss_is_accepted() {
    let (site, server) = Site::serving();
    site.apply("policies: { early: {} }");
    server.signal("TERM");
    let [sled, old] = ["fuseboard-data/sled", "old"].map(|name| site.folder.path().join(name));
    copy(&sled, &old);
    let server = site.serve("");
    site.apply("policies: { late: {} }");
    server.kill();
    fs::remove_dir_all(&sled).unwrap();
    fs::rename(old, sled).unwrap();
    assert_has(&site.fails(1, "serve"), "writes that were acknowledged");

    fs::remove_file(site.folder.path().join("fuseboard-data/ACKNOWLEDGED")).unwrap();
    let _server = site.serve("");
    assert_eq!(site.json("get")["policies"], serde_json::json!({"early": {}}));
}

/// Starts a server after the shell commands `limits`, and returns its process id too.
fn limited(site: &Site, limits: &str) -> (Process, i32) {
    let mut shell = Command::new("sh");
    let script = format!("echo $$; ulimit -c 0; {limits}; exec \"$0\" serve");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_fuseboard")]);
    let server = Process::start(site.confine(shell));
    let id = server.stdout.next().parse().unwrap();
    (server, id)
}

/// A new site with a copy of `original`'s data, if it has any.
fn site_like(original: &Site) -> Site {
    let site = Site::new();
    let [from, to] = [original, &site].map(|site| site.folder.path().join("fuseboard-data"));
    if from.exists() {
        copy(&from, &to);
    }
    site
}

/// Ends a start that met a fault, and checks that the next finds everything and takes writes.
fn check_next_start(site: &Site, ledger: &Ledger, faulty: Process) {
    if faulty.stdout.next_or_end().is_some() {
        faulty.kill();
    } else {
        let error = faulty.wait().stderr;
        assert!(!error.contains("damaged"), "{error}");
    }
    let server = site.spawn("serve");
    assert!(server.stdout.next_or_end().is_some(), "{}", server.wait().stderr);
    let ledger = ledger.fork();
    ledger.check(&site.url());
    write(&ledger, site, 1);
}

#[test]
fn a_start_that_runs_out_of_space_or_descriptors_does_no_harm() {
    for (original, ledger) in [(Site::new(), Ledger::default()), used_folder()] {
        // Passing the limit on a file's size kills a process, unless it ignores the signal.
        let sizes = [0, 1, 1_000].into_iter().flat_map(|blocks| {
            [format!("ulimit -f {blocks}"), format!("trap '' XFSZ; ulimit -f {blocks}")]
        });
        for limits in sizes.chain((10..22).map(|files| format!("ulimit -n {files}"))) {
            println!("{limits}");
            let site = site_like(&original);
            check_next_start(&site, &ledger, limited(&site, &limits).0);
        }
    }
}

#[test]
#[ignore = "needs strace"]
fn strace_kills_a_start_or_fills_its_disk_at_every_system_call_and_it_does_no_harm() {
    const CALLS: &str =
        "/^mkdir openat write pwrite64 fsync fdatasync sync_file_range /^rename /^unlink";
    let mut points = 0;
    for (original, ledger) in [(Site::new(), Ledger::default()), used_folder()] {
        // Only calls on the store's files count. A start on a copy shows its snapshot's name.
        let mut files = Vec::from(
            ["", "/LOCK", "/FORMAT", "/FORMAT.new", "/ACKNOWLEDGED", "/sled"].map(String::from),
        );
        let started = site_like(&original);
        started.serve("").kill();
        for site in [&original, &started] {
            for entry in
                fs::read_dir(site.folder.path().join("fuseboard-data/sled")).into_iter().flatten()
            {
                let name = entry.unwrap().file_name().into_string().unwrap();
                files.extend([format!("/sled/{name}"), format!("/sled/{name}.generating")]);
            }
        }
        for (call, fault) in
            CALLS.split(' ').flat_map(|call| [(call, "signal=KILL"), (call, "error=ENOSPC")])
        {
            for nth in 1.. {
                let site = site_like(&original);
                let [data, trace] =
                    ["fuseboard-data", "trace"].map(|name| site.folder.path().join(name));
                let mut strace = Command::new("strace");
                // With -D the server is this test's own child.
                strace.args(["-D", "-f", "-o"]).arg(&trace);
                strace.args(files.iter().map(|file| format!("-P{}{file}", data.display())));
                strace.args([
                    format!("-etrace={call}"),
                    format!("-einject={call}:{fault}:when={nth}+"),
                ]);
                strace.args([env!("CARGO_BIN_EXE_fuseboard"), "serve", "--data"]).arg(data);
                println!("{fault} at {call} {nth}");
                let server = Process::start(site.confine(strace));
                let listens = server.stdout.next_or_end().is_some();
                let (ended, trace) = (server.signal("KILL"), fs::read_to_string(trace).unwrap());
                if listens && !trace.contains("INJECTED") {
                    break;
                }
                assert!(
                    trace.contains("INJECTED") || trace.contains("SIGKILL"),
                    "{}",
                    ended.stderr
                );
                assert!(!ended.stderr.contains("damaged"), "{}", ended.stderr);
                let _server = site.serve("");
                let ledger = ledger.fork();
                ledger.check(&site.url());
                write(&ledger, &site, 1);
                points += 1;
            }
        }
    }
    println!("{points} faults were injected");
    assert!(points >= 60);
}

fn is_serving(channel: &Channel, service: &str) -> bool {
    let (mut client, service) = (HealthClient::new(channel.clone()), service.to_owned());
    let answer = RUNTIME.block_on(client.check(HealthCheckRequest { service })).unwrap();
    answer.get_ref().status() == ServingStatus::Serving
}

/// `/metrics`, over a connection that is already open.
fn metrics(site: &Site, channel: &Channel) -> String {
    let request = http::Request::get(format!("{}/metrics", site.url()));
    let response = channel.clone().oneshot(request.body(tonic::body::Body::empty()).unwrap());
    let body = RUNTIME.block_on(async { response.await.unwrap().into_body().collect().await });
    String::from_utf8(body.unwrap().to_bytes().into()).unwrap()
}

/// Lowers a limit of a running server until writes fail with `cause`, then raises it again.
#[cfg(target_os = "linux")]
fn writes_resume_after(resource: rlimit::Resource, low: u64, cause: &str) {
    let (site, ledger) = (Site::new(), Ledger::default());
    let (server, id) = limited(&site, "trap '' XFSZ");
    server.stdout.find("listening on");
    let (channel, callers) = (channel(&site.url()), Callers::connect(&site, 1));
    let try_write = || RUNTIME.block_on(ledger.write(0, channel.clone()));
    let revision = || {
        let mut policies = PoliciesClient::new(channel.clone());
        RUNTIME
            .block_on(policies.history(HistoryRequest::default()))
            .unwrap()
            .into_inner()
            .revisions[0]
            .revision
    };
    (0..6).for_each(|_| try_write().unwrap());
    let (mut soft, mut hard) = (0, 0);
    rlimit::prlimit(id, resource, None, Some((&mut soft, &mut hard))).unwrap();
    for _ in 0..2 {
        rlimit::prlimit(id, resource, Some((low, hard)), None).unwrap();
        let refusal = (0..500).find_map(|_| try_write().err()).unwrap();
        assert_has(refusal.message(), cause);
        assert_has(refusal.message(), "writes resume by themselves");
        eventually("health follows the store", || !is_serving(&channel, ""));
        assert!(is_serving(&channel, "fuseboard.v1.Agents"));
        assert_has(&metrics(&site, &channel), "fuseboard_store_writable 0");
        assert_has(&metrics(&site, &channel), "fuseboard_agents 1");
        assert_has(try_write().unwrap_err().message(), cause);
        let latest = revision();

        rlimit::prlimit(id, resource, Some((soft, hard)), None).unwrap();
        eventually("it recovers with no write", || is_serving(&channel, ""));
        assert_has(&metrics(&site, &channel), "fuseboard_store_writable 1");
        assert_eq!(revision(), latest);
        ledger.fork().check(&site.url());
    }
    site.ok("force payments open --forever");
    eventually("the agent obeys", || callers.guards[0].try_acquire().is_err());
    server.kill();
    let _server = site.serve("");
    ledger.check(&site.url());
}

#[test]
#[cfg(target_os = "linux")]
fn writes_resume_by_themselves_after_a_full_disk() {
    writes_resume_after(rlimit::Resource::FSIZE, 700_000, "File too large");
}

#[test]
#[cfg(target_os = "linux")]
fn writes_resume_by_themselves_after_a_moment_without_descriptors() {
    writes_resume_after(rlimit::Resource::NOFILE, 5, "Too many open files");
}

#[test]
fn connections_cannot_use_up_the_descriptors_that_the_store_needs() {
    let (site, ledger) = (Site::new(), Ledger::default());
    let (server, _) = limited(&site, "ulimit -n 80");
    server.stdout.find("listening on");
    let channel = channel(&site.url());
    assert_has(&metrics(&site, &channel), "fuseboard_connections_max 48\n");
    let crowd: Vec<_> = (0..100).map(|_| TcpStream::connect(&site.address).unwrap()).collect();
    eventually("the rest are refused", || {
        metrics(&site, &channel).contains("fuseboard_connections_refused_total 53\n")
    });
    (0..10).for_each(|_| RUNTIME.block_on(ledger.write(0, channel.clone())).unwrap());
    assert!(is_serving(&channel, ""));

    drop(crowd);
    eventually("there is room", || metrics(&site, &channel).contains("fuseboard_connections 1\n"));
    ledger.check(&site.url());
}
