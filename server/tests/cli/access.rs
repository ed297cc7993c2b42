//! Tokens and TLS as an operator sets them up, changes them and gets them wrong.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use fuseboard_agent::{Agent, Builder};

use crate::harness::{Process, Site, assert_has, eventually};

const ADMIN: &str = "marker-0123456789-admin";
const TOKENS: &str = "tokens:
  - { name: deploy, token: marker-0123456789-admin, role: admin, namespaces: ['*'] }
  - { name: shop, token_file: shop.token, role: agent, namespaces: [default] }
";
const TLS: &str = "tls: { cert: server.pem, key: server.key }\n";
const MUTUAL: &str = "tls: { cert: server.pem, key: server.key, client_ca: two-ca.pem }\n";

fn role(name: &str, role: &str) -> String {
    format!("certificates: [{{ name: '{name}', role: {role}, namespaces: [default] }}]\n")
}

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
    let site = site(&format!("{MUTUAL}{}", role("two", "admin")));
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

/// A site whose server takes the certificates of both authorities.
fn site_of_both(roles: &str) -> Site {
    let site = site(&format!("{MUTUAL}{roles}"));
    let read = |name| fs::read_to_string(site.folder.path().join(name)).unwrap();
    site.write("both-ca.pem", &(read("one-ca.pem") + &read("two-ca.pem")));
    site.write("etc/two-ca.pem", &read("both-ca.pem"));
    site
}

/// A command to a server, with the certificate of this name.
fn with_certificate(name: &str, address: &str, command: &str) -> String {
    let files = format!("--ca-file both-ca.pem --cert-file {name}.pem --key-file {name}.key");
    format!("{command} --server https://{address} {files}")
}

#[test]
fn a_certificate_is_an_agent_unless_one_of_its_names_has_a_role() {
    let site = site_of_both(&role("one", "admin"));
    let server = serve(&site);
    let by = |name, command| with_certificate(name, &site.address, command);
    let reload = |roles: &str| {
        site.write("etc/server.yaml", &format!("{MUTUAL}{roles}"));
        server.stderr.find("reloaded");
    };
    site.write("policies.yaml", "policies: { db: {} }");
    let refusal = site.fails(1, &by("two", "apply policies.yaml"));
    assert_has(&refusal, "the certificate `two` has the role agent");
    site.ok(&by("two", "instances -n other"));
    site.ok(&by("one", "apply policies.yaml"));
    assert_has(&site.ok(&by("one", "history")), "oncall (one)");
    assert_has(&site.fails(1, &by("one", "get -n other")), "`other`");

    let file = |name| site.folder.path().join(name);
    let agent = agent(&site, "https").ca_file(file("one-ca.pem"));
    let agent = agent.cert_files(file("two.pem"), file("two.key")).start().unwrap();
    eventually("it connects", || agent.is_connected());
    // That is the DNS name of both.
    reload(&role("localhost", "viewer"));
    eventually("it is no longer an agent", || !agent.is_connected());
    site.ok(&by("two", "history"));

    reload(&role("*", "operator"));
    site.ok(&by("two", "force db open --forever"));
    assert_has(&site.ok(&by("two", "status db")), "oncall (two)");

    // With tokens, a certificate needs a role to do without one, and a token overrides it.
    reload(&(role("one", "viewer") + TOKENS));
    site.ok(&by("one", "history"));
    assert_has(&site.fails(1, &by("two", "instances")), "token");
    site.ok(&by("one", "reset db --token-file admin.token"));
}

#[test]
#[ignore = "needs etcd"]
fn a_certificate_keeps_its_own_role_through_an_etcd_clusters_forwarding() {
    let roles = |one, two| {
        let entry = |name, role| format!("{{ name: {name}, role: {role}, namespaces: ['*'] }}");
        format!("certificates: [{}, {}]", entry("one", one), entry("two", two))
    };
    // The servers show `one`, so a request that took on its forwarder's rights would be an admin's.
    let site = site_of_both(&roles("admin", "operator"));
    let (client, peer) = (Site::new(), Site::new());
    let (etcd_url, peer_url) = (client.url(), peer.url());
    let mut etcd = Command::new("etcd");
    etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
    etcd.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
    etcd.args(["--initial-cluster", &format!("default={peer_url}")]);
    let mut etcd = client.confine(etcd);
    etcd.stderr(Stdio::null());
    let _etcd = Process::start(etcd);
    let curl = |options: &[&str], url: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-q", "--silent", "--noproxy", "*", "--max-time", "60"]).args(options).arg(url);
        Process::start(site.confine(curl)).wait().stdout
    };
    eventually("etcd is up", || curl(&[], &format!("{etcd_url}/health")).contains("true"));
    let serve = format!("serve --listen 127.0.0.1:0 --config etc/server.yaml --etcd {etcd_url}");
    let servers = [(); 2].map(|()| site.spawn(&serve));
    let addresses = servers.each_ref().map(|it| it.stdout.next().replace("listening on ", ""));

    let acts_as_itself = |name: &str| {
        for address in &addresses {
            let by = |command| with_certificate(name, address, command);
            eventually("it may force", || site.run(&by("force db open --forever")).code == Some(0));
            assert_has(&site.ok(&by("status db")), &format!("oncall ({name})"));
            // Only the owner can refuse this, since the token check admits dry runs.
            let refusal = site.fails(1, &by("apply policies.yaml"));
            assert_has(&refusal, &format!("`{name}` has the role operator"));
        }
    };
    site.write("policies.yaml", "policies: { db: {} }");
    acts_as_itself("two");

    let pem = fs::read_to_string(site.folder.path().join("one.pem")).unwrap();
    let admin: String = pem.lines().filter(|line| !line.starts_with("-----")).collect();
    for (address, claimed) in
        addresses.iter().flat_map(|to| addresses.iter().map(move |it| (to, it)))
    {
        let header = format!("fuseboard-client-certificate: https://{claimed} {admin}");
        let body = r#"{"resource": "mail", "state": "open", "seconds": 600}"#;
        let mut options = vec!["--cacert", "one-ca.pem", "--cert", "two.pem", "--key", "two.key"];
        options.extend(["-H", &header, "-H", "content-type: application/json", "--data", body]);
        let url = format!("https://{address}/api/force");
        curl(&options, &url);
        assert_has(&site.ok(&with_certificate("two", address, "status mail")), "(two)");
        options.extend(["-H", "fuseboard-forwarded: 1"]);
        assert_has(&curl(&options, &url), "only a server of the cluster may forward");
    }

    // The servers change their certificate, while their connections to each other are open.
    install(&site, "two.pem", "etc/server.pem");
    install(&site, "two.key", "etc/server.key");
    site.write("etc/server.yaml", &format!("{MUTUAL}{}", roles("operator", "admin")));
    servers.iter().for_each(|server| drop(server.stderr.find("reloaded")));
    acts_as_itself("one");
}

#[test]
fn a_token_whose_file_is_deleted_or_spoilt_is_revoked_and_the_others_stay() {
    let site = site(TOKENS);
    let mut server = serve(&site);
    let works = || site.run("instances --token-file shop.token").code == Some(0);
    let delete = || fs::remove_file(site.folder.path().join("etc/shop.token")).unwrap();
    let restore = || {
        site.write("etc/shop.token", "marker-0123456789-shop");
        eventually("it works again", works);
    };
    let revocations: [&dyn Fn(); 3] = [&delete, &|| site.write("etc/shop.token", ""), &|| {
        site.write("etc/shop.token", "revoked")
    }];
    for revoke in revocations {
        revoke();
        assert_has(&server.stderr.find("a token is revoked"), "tokens[2]");
        assert!(!works());
        site.ok("status --token-file admin.token");
        restore();
    }

    site.write("etc/server.yaml", "tokens: [");
    server.stderr.find("cannot reload");
    delete();
    eventually("it is revoked in spite of the mistake", || !works());

    site.write("etc/server.yaml", TOKENS);
    server.signal("TERM");
    server = serve(&site);
    server.stderr.find("a token is revoked");
    site.ok("status --token-file admin.token");
    assert!(!works());
}

#[test]
fn a_token_whose_entry_or_file_is_gone_is_revoked_whatever_else_is_broken() {
    let entry = |secret| format!("  - {{ name: other, {secret}, role: agent, namespaces: [a] }}\n");
    for broken in [
        entry(format!("token: {ADMIN}")),
        entry("token_file: .".into()),
        entry("misspelt: key".into()),
        "receivers: { ops: { slack: { file: absent } } }\n".into(),
        "tls: { cert: absent, key: absent }\n".into(),
        TLS.into(),
        "misspelt: key\n".into(),
    ] {
        let site = site(TOKENS);
        let server = serve(&site);
        let reload = |tokens: &str, works: bool| {
            site.write("etc/server.yaml", &format!("{tokens}{broken}"));
            server.send("HUP");
            eventually(&format!("works is {works} beside {broken}"), || {
                (site.run("instances --token-file shop.token").code == Some(0)) == works
            });
            site.ok("status --token-file admin.token");
        };
        reload(TOKENS.split("  - { name: shop").next().unwrap(), false);
        reload(TOKENS, true);
        fs::remove_file(site.folder.path().join("etc/shop.token")).unwrap();
        reload(TOKENS, false);
    }
}

#[test]
fn removing_every_entry_revokes_all_tokens_but_misspelling_their_key_does_not() {
    let site = site(TOKENS);
    let server = serve(&site);
    site.write("etc/server.yaml", &TOKENS.replace("tokens:", "tokns:"));
    server.stderr.find("unknown key");
    site.ok("status --token-file admin.token");
    site.write("etc/server.yaml", "{}");
    server.stderr.find("every token is revoked");
    site.fails(1, "status --token-file admin.token");
    site.fails(1, "status");
}

#[test]
fn a_receiver_that_fails_keeps_its_settings_while_the_others_change() {
    let config = |other: &str| {
        format!(
            "receivers: {{ ops: {{ slack: {{ file: url }} }}, {other}: {{ slack: 'http://127.0.0.1:1' }} }}"
        )
    };
    let site = site(&config("old"));
    site.write("etc/url", "http://127.0.0.1:1");
    let server = serve(&site);
    fs::remove_file(site.folder.path().join("etc/url")).unwrap();
    server.stderr.find("receivers.ops");
    site.write("etc/server.yaml", &config("new"));
    eventually("it has both", || site.fails(1, "alerts --test none").contains("it has new, ops"));
}

#[test]
fn deleting_the_last_tokens_file_lets_nobody_in() {
    let site =
        site("tokens: [{ name: shop, token_file: shop.token, role: admin, namespaces: ['*'] }]");
    let server = serve(&site);
    fs::remove_file(site.folder.path().join("etc/shop.token")).unwrap();
    server.stderr.find("a token is revoked");
    site.fails(1, "status --token-file shop.token");
    site.fails(1, "status");
}

#[test]
fn a_viewer_may_do_a_dry_run_and_an_operator_may_roll_back() {
    let entry = |role| {
        format!(
            "  - {{ name: {role}, token_file: ../{role}.token, role: {role}, namespaces: [default] }}\n"
        )
    };
    let site = site(&format!("{TOKENS}{}{}", entry("viewer"), entry("operator")));
    site.write("viewer.token", "marker-0123456789-viewer");
    site.write("operator.token", "marker-0123456789-operator");
    let _server = serve(&site);
    for timeout in ["1s", "2s"] {
        site.write("policies.yaml", &format!("policies: {{ db: {{ timeout: {timeout} }} }}"));
        site.ok("apply policies.yaml --token-file admin.token");
    }
    site.write("policies.yaml", "policies: { db: { timeout: 3s } }");
    assert_has(&site.ok("apply policies.yaml --dry-run --token-file viewer.token"), "3s");
    assert_has(&site.ok("rollback 1 --dry-run --token-file viewer.token"), "1s");
    for (command, needs) in [
        ("apply policies.yaml --token-file viewer.token", "needs admin"),
        ("apply policies.yaml --token-file operator.token", "needs admin"),
        ("rollback 1 --token-file viewer.token", "needs operator or admin"),
        ("apply policies.yaml --dry-run --token-file shop.token", "has the role agent"),
    ] {
        assert_has(&site.fails(1, command), needs);
    }
    assert_has(&site.ok("get --token-file viewer.token"), "2s");
    site.ok("rollback 1 --token-file operator.token");
    assert_has(&site.ok("get --token-file viewer.token"), "1s");
}

#[test]
fn a_token_that_names_its_services_registers_no_other() {
    let site = site(&TOKENS.replace("[default]", "[default], services: [shop]"));
    let _server = serve(&site);
    for (app, status) in [("SHOP", "204"), ("TILL", "403")] {
        let body = format!(
            r#"{{"instance": {{"app": "{app}", "hostName": "web", "ipAddr": "127.0.0.1", "dataCenterInfo": {{"name": "MyOwn"}}}}}}"#
        );
        let request = format!(
            "POST /eureka/apps/{app} HTTP/1.0\r\nhost: localhost\r\ncontent-type: application/json\r\n\
             authorization: Bearer marker-0123456789-shop\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        assert_has(&ask(&site, &request), &format!("HTTP/1.0 {status}"));
    }
}

fn ask(site: &Site, request: &str) -> String {
    let mut socket = TcpStream::connect(&site.address).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    io::read_to_string(socket).unwrap()
}

#[test]
fn further_hosts_are_named_without_a_port() {
    let site = Site::new();
    assert_has(&site.fails(2, "serve --allow-host board.test:7117"), "without a scheme, a port");
    let _server = site.serve("--allow-host one.test,two.test");
    assert_has(&ask(&site, "GET /metrics HTTP/1.0\r\nhost: two.test:1\r\n\r\n"), "HTTP/1.0 200");
}

#[test]
fn tokens_in_plain_text_and_a_proxy_need_insecure_beyond_loopback() {
    let site = site(TOKENS);
    // No machine has this address, so the test opens no port beyond loopback.
    let (listen, to) = ("203.0.113.1:0", site.url());
    site.write(
        "routes.yaml",
        &format!("routes: [{{ resource: db, listen: '{listen}', to: '{to}' }}]"),
    );
    for command in [
        &format!("serve --config etc/server.yaml --listen {listen}"),
        &format!("proxy --listen {listen} --to {to} --resource db"),
        "proxy --routes routes.yaml",
    ] {
        assert_has(&site.fails(1, command), "--insecure");
        assert_has(&site.fails(1, &format!("{command} --insecure")), "cannot listen");
    }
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
        (changed("[default]", "[default], services: []"), "services: name at least one"),
        (changed("[default]", "[default], services: "), "`services` must be a list"),
        (changed("['*']", "['*'], services: [shop]"), "only the role agent"),
        (format!("{TLS}{}", role("two", "admin")), "without `tls.client_ca`"),
        (format!("{MUTUAL}{}", role("two", "marker")), "certificates[1]: a role is"),
        (changed("shop.token", "server.pem"), "tokens[2]: token_file: a token is at least"),
        ("tokens: []".to_owned(), "one token or more"),
        (changed("token: ", "token "), "tokens[1]: its key number 2 is unknown"),
        (changed("-0123456789-admin", ""), "16"),
        (changed("-admin", "-shop"), "tokens[2]"),
        (changed("token: ", "token_env: "), "`token_env` names is not set"),
        (changed("role: admin", "role: marker"), "a role is agent"),
        (changed(", namespaces: ['*']", ""), "`namespaces` must be a list"),
        (
            changed("token: marker-0123456789-admin", "token_file: absent")
                .replace("shop.token", "gone"),
            "etc/absent",
        ),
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
