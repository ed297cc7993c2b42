//! Tokens and TLS as an operator sets them up, changes them and gets them wrong.

use std::fs;
use std::path::Path;

use fuseboard_agent::{Agent, Builder};

use crate::harness::{Process, Site, assert_has, eventually};

const ADMIN: &str = "marker-0123456789-admin";
const TOKENS: &str = "tokens:
  - { name: deploy, token: marker-0123456789-admin, role: admin, namespaces: ['*'] }
  - { name: shop, token_file: shop.token, role: agent, namespaces: [default] }
";
const TLS: &str = "tls: { cert: server.pem, key: server.key }\n";
const MUTUAL: &str = "tls: { cert: server.pem, key: server.key, client_ca: two-ca.pem }\n";

/// The server's files are in `etc`, with a certificate of the authority `one`. Clients' are beside it.
fn site(config: &str) -> Site {
    let site = Site::new();
    fs::create_dir(site.folder.path().join("etc")).unwrap();
    for name in ["one-ca.pem", "one.pem", "one.key", "two-ca.pem", "two.pem", "two.key"] {
        install(&site, name, name);
    }
    install(&site, "one.pem", "etc/server.pem");
    install(&site, "one.key", "etc/server.key");
    install(&site, "two-ca.pem", "etc/two-ca.pem");
    site.write("admin.token", &format!("\u{feff}{ADMIN}\r\n"));
    site.write("shop.token", "marker-0123456789-shop\n");
    site.write("etc/shop.token", "marker-0123456789-shop\n");
    site.write("etc/server.yaml", config);
    site
}

fn install(site: &Site, name: &str, to: &str) {
    let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/certificates").join(name);
    fs::copy(from, site.folder.path().join(to)).unwrap();
}

fn serve(site: &Site) -> Process {
    site.serve("--config etc/server.yaml")
}

fn agent(site: &Site, scheme: &str) -> Builder {
    let builder = Agent::builder("shop").no_cache().server(format!("{scheme}://{}", site.address));
    builder.credentials(Default::default()).namespace("default")
}

#[test]
fn commands_say_what_a_token_lacks_and_no_output_shows_one() {
    let site = site(TOKENS);
    let server = site.serve("--config etc/server.yaml --log-level trace");
    site.write("wrong.token", "marker-0123456789-wrong");
    site.write("two-lines.token", "marker-0123456789\nmarker");
    site.write("policies.yaml", "policies: { db: {} }");
    let mut seen = String::new();
    for (command, words) in [
        ("status", "FUSEBOARD_TOKEN"),
        ("watch --token-file wrong.token", "FUSEBOARD_TOKEN"),
        ("apply policies.yaml --token-file shop.token", "`shop`"),
        ("instances -n other --token-file shop.token", "`other`"),
        ("status --token-file two-lines.token", "two-lines.token must be one line"),
        ("status --token-file absent", "cannot use absent as the token file"),
        (
            "proxy --listen 127.0.0.1:0 --to http://127.0.0.1:1 --resource db --token-file absent",
            "absent",
        ),
    ] {
        let error = site.fails(1, command);
        assert_has(&error, words);
        seen += &error;
    }
    for arguments in ["apply policies.yaml", "status --help", "force db open --forever", "history"]
    {
        let mut command = site.command(arguments);
        command.env("FUSEBOARD_TOKEN", ADMIN);
        let ended = Process::start(command).wait();
        assert_eq!(ended.code, Some(0), "{}", ended.stderr);
        seen += &(ended.stdout + &ended.stderr);
    }
    assert_has(&seen, "oncall (deploy)");

    let proxy =
        "proxy --listen 127.0.0.1:0 --to http://127.0.0.1:1 --resource db --log-level trace";
    let proxy = site.spawn(&format!("{proxy} --token-file shop.token"));
    proxy.stdout.next();
    eventually("the proxy joins", || site.ok("agents --token-file admin.token").contains("proxy"));
    seen += &(proxy.signal("TERM").stderr + &server.signal("TERM").stderr);
    seen += &format!("{:?}", agent(&site, "http").token(ADMIN));
    seen += &agent(&site, "http")
        .server(format!("http://a:{ADMIN}@{}", site.address))
        .start()
        .unwrap_err()
        .to_string();
    assert_eq!(seen.lines().find(|line| line.contains("marker")), None);
}

#[test]
fn a_rotated_token_ends_the_old_stream_and_the_agent_comes_back_with_the_new() {
    let site = site(TOKENS);
    let server = serve(&site);
    let agent =
        agent(&site, "http").token_file(site.folder.path().join("shop.token")).start().unwrap();
    eventually("it connects", || agent.is_connected());
    site.write("etc/shop.token", "marker-0123456789-next");
    eventually("its stream ends", || !agent.is_connected());
    site.write("shop.token", "marker-0123456789-next");
    eventually("it connects again", || agent.is_connected());

    for (config, why) in
        [("tokens: [marker", "not valid YAML"), ("", ""), (&format!("{TOKENS}{TLS}"), "TLS")]
    {
        site.write("etc/server.yaml", config);
        assert_has(&server.stderr.find("cannot reload"), why);
        site.ok("status --token-file admin.token");
        site.fails(1, "status");
    }
    site.write("etc/server.yaml", TOKENS);
    server.stderr.find("reloaded");
    server.send("HUP");
    server.stderr.find("reloaded");
    assert!(agent.is_connected());
}

#[test]
fn clients_check_the_servers_certificate_which_changes_without_a_restart() {
    let site = site(TLS);
    let server = serve(&site);
    let status = |options: &str| format!("status --server https://{} {options}", site.address);
    site.ok(&status("--ca-file one-ca.pem"));
    for (command, words) in [
        (status("--ca-file two-ca.pem"), "--ca-file"),
        (status("--ca-file one.key"), "no PEM certificate"),
        ("status".into(), "with https://"),
        ("status --ca-file one-ca.pem".into(), "is not https"),
    ] {
        assert_has(&site.fails(1, &command), words);
    }
    let trusting = |ca| agent(&site, "https").ca_file(site.folder.path().join(ca)).start().unwrap();
    let (old, new) = (trusting("one-ca.pem"), trusting("two-ca.pem"));
    eventually("it connects", || old.is_connected());

    install(&site, "two.pem", "etc/server.pem");
    server.stderr.find("cannot reload");
    site.ok(&status("--ca-file one-ca.pem"));
    assert!(!new.is_connected());
    install(&site, "two.key", "etc/server.key");
    eventually("the new certificate is served", || new.is_connected());
    assert!(old.is_connected());
    site.fails(1, &status("--ca-file one-ca.pem"));
}

#[test]
fn a_server_that_shows_an_authoritys_certificate_is_explained() {
    let site = site(TLS);
    install(&site, "one-ca.pem", "etc/server.pem");
    install(&site, "one-ca.key", "etc/server.key");
    let _server = serve(&site);
    let status = format!("status --server https://{} --ca-file one-ca.pem", site.address);
    assert_has(&site.fails(1, &status), "CA:FALSE");
}

#[test]
fn mutual_tls_admits_only_its_authoritys_certificates_and_with_tokens_needs_both() {
    let site = site(MUTUAL);
    let _server = serve(&site);
    let force = |options: &str| {
        format!(
            "force db open --forever --server https://{} --ca-file one-ca.pem {options}",
            site.address
        )
    };
    let trusted = "--cert-file two.pem --key-file two.key";
    site.ok(&force(trusted));
    assert_has(&site.fails(1, &force("")), "--cert-file");
    assert_has(&site.fails(1, &force("--cert-file one.pem --key-file one.key")), "--cert-file");
    let mismatched = site.fails(1, &force("--cert-file two.pem --key-file one.key"));
    assert_has(&mismatched, "TLS cannot be set up");
    assert_has(&mismatched, "two.pem, one.key");

    let file = |name| site.folder.path().join(name);
    let agent = agent(&site, "https").ca_file(file("one-ca.pem"));
    let agent = agent.cert_files(file("two.pem"), file("two.key")).start().unwrap();
    eventually("it connects", || agent.is_connected());

    install(&site, "one-ca.pem", "etc/two-ca.pem");
    eventually("its authority is no longer trusted", || !agent.is_connected());
    install(&site, "two-ca.pem", "etc/two-ca.pem");
    eventually("it is back", || agent.is_connected());

    site.write("etc/server.yaml", &format!("{MUTUAL}{TOKENS}"));
    eventually("a certificate is no longer enough", || !agent.is_connected());
    site.fails(1, &force(trusted));
    site.fails(1, &force("--token-file admin.token"));
    site.ok(&force(&format!("{trusted} --token-file admin.token")));
}

#[test]
fn tls_alone_does_not_protect_an_address_beyond_loopback() {
    assert_has(
        &site(TLS).fails(1, "serve --config etc/server.yaml --listen 0.0.0.0:0"),
        "--insecure",
    );
}

#[test]
fn a_wrong_token_or_certificate_is_refused_at_the_start_without_being_quoted() {
    let changed = |from, to| TOKENS.replacen(from, to, 1);
    for (config, why) in [
        ("tokens: []".to_owned(), "one token or more"),
        (changed("token: ", "token "), "tokens[1]: its key number 2 is unknown"),
        (changed("-0123456789-admin", ""), "16"),
        (changed("-admin", "-shop"), "tokens[2]"),
        (changed("token: ", "token_env: "), "`token_env` names is not set"),
        (changed("role: admin", "role: marker"), "a role is agent"),
        (changed(", namespaces: ['*']", ""), "`namespaces` must be a list"),
        (changed("shop.token", "absent"), "etc/absent"),
        (TLS.replace("server.key", "../two.key"), "tls: "),
        (TLS.replace("server.key", "'-----BEGIN marker'"), "path of a file"),
        (MUTUAL.replace("two-ca.pem", "shop.token"), "client_ca"),
        (MUTUAL.replace("two-ca.pem", ""), "`client_ca` has no value"),
    ] {
        let error = site(&config).fails(1, "serve --config etc/server.yaml");
        assert_has(&error, why);
        assert!(!error.contains("marker"), "{error}");
    }
}
