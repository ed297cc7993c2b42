//! What Spring adds to the libraries: conditions on documents, Zuul, Feign and Gateway.

use fuseboard_core::policy::{PolicySet, Window};

use super::import;
use super::rules::{try_yaml, yaml};

fn timeouts<const N: usize>(set: &PolicySet, names: [&str; N]) -> [Option<u128>; N] {
    names.map(|name| set.resolve(name).timeout.map(|time| time.as_millis()))
}

fn slots<const N: usize>(set: &PolicySet, names: [&str; N]) -> [u32; N] {
    names.map(|name| set.resolve(name).bulkhead.expect("a bulkhead").max_concurrent)
}

fn windows<const N: usize>(set: &PolicySet, names: [&str; N]) -> [Option<Window>; N] {
    names.map(|name| set.resolve(name).breaker.map(|it| it.window))
}

/// Whether a document with `condition` counts, after a first one that holds `general`.
fn counts(general: &str, condition: &str, options: &[&str]) -> bool {
    let text = format!(
        "{general}\n---\nspring.config.activate: {{{condition}}}\nresilience4j.retry.instances.a: {{}}"
    );
    let (set, warnings) = import("a.yml", text.as_bytes(), options).expect("an import");
    assert_eq!(set.is_empty(), warnings.contains("left out the document"), "{warnings}");
    !set.is_empty()
}

#[test]
fn a_document_for_a_cloud_platform_counts_only_there() {
    let (condition, there) = ("on-cloud-platform: KUBERNETES", ["--cloud-platform", "kubernetes"]);
    assert!(!counts("", condition, &[]));
    assert!(counts("", condition, &there));
    assert!(counts("spring.main.cloud-platform: kubernetes", condition, &[]));
    assert!(!counts("spring.main.cloud-platform: heroku", condition, &[]));
    assert!(!counts("", &format!("{condition}, on-profile: prod"), &there));
    assert!(counts("", "on-cloud-platform: none", &[]));
}

#[test]
fn profiles_are_evaluated_as_spring_does() {
    let grouped = "spring.profiles: {active: prod, include: [eu], group: {prod: [db], db: prod}}";
    for (general, expression, expected) in [
        ("", "default", true),
        ("", "!test", true),
        ("spring.profiles.default: local", "local & !default", true),
        (grouped, "default", false),
        (grouped, "db & eu", true),
        (grouped, "!(test | db)", false),
        (grouped, "(us | eu) & (prod | test)", true),
    ] {
        assert_eq!(counts(general, &format!("on-profile: '{expression}'"), &[]), expected);
    }
    let error = try_yaml("spring.config.activate.on-profile: (a").unwrap_err();
    assert!(error.contains("a.yml:1: `(a` is not a Spring profile expression"), "{error}");
}

#[test]
fn an_unknown_condition_and_an_imported_file_get_a_warning() {
    let (set, warnings) = yaml(
        "spring.config: {activate.on-profiles: a, import: b.yml}\nresilience4j.retry.instances.a: {}",
    );
    assert_eq!(set.len(), 1);
    assert!(warnings.contains("on-profiles: Spring knows only"), "{warnings}");
    assert!(warnings.contains("import: not followed"), "{warnings}");
}

#[test]
fn zuul_gives_each_service_a_semaphore_and_ribbons_time() {
    let (set, _) = yaml("zuul.routes.a: /a/**");
    assert_eq!((slots(&set, ["a"]), timeouts(&set, ["a"])), ([100], [Some(4_000)]));
    let (set, warnings) = yaml(
        "
zuul: {semaphore.max-semaphores: 300, eureka.a.semaphore.maxSemaphores: 40}
ribbon: {ReadTimeout: 2000, MaxAutoRetriesNextServer: 0}
c.ribbon.MaxAutoRetries: 2
hystrix.command:
  default.execution.isolation: {strategy: THREAD, semaphore.maxConcurrentRequests: 7}
  b.execution.isolation: {semaphore.maxConcurrentRequests: 50, thread.timeoutInMilliseconds: 80}
  Client#get().circuitBreaker.enabled: true",
    );
    let names = ["a", "b", "c", "other", "Client#get()"];
    assert_eq!(slots(&set, names), [40, 50, 300, 300, 10]);
    assert_eq!(timeouts(&set, names), [3_000, 80, 9_000, 3_000, 1_000].map(Some));
    assert_eq!(warnings.matches("does not hold for Zuul's").count(), 2, "{warnings}");
    assert!(warnings.contains("c.ribbon.MaxAutoRetries: not carried over"), "{warnings}");
}

#[test]
fn zuul_on_threads_uses_one_pool_or_one_for_each_service() {
    let text = "
hystrix.threadpool: {RibbonCommand.coreSize: 30, gw-a.coreSize: 5, default.coreSize: 12}
hystrix.command.a.circuitBreaker.enabled: true
zuul.ribbon-isolation-strategy: thread
";
    let (set, warnings) = yaml(text);
    assert_eq!(slots(&set, ["a", "b"]), [30, 30]);
    assert!(warnings.contains("shared one pool"), "{warnings}");
    let pools = "zuul.threadPool: {useSeparateThreadPools: true, threadPoolKeyPrefix: gw-}";
    assert_eq!(slots(&yaml(&format!("{text}{pools}")).0, ["a", "b"]), [5, 12]);
}

#[test]
fn feign_gives_every_call_a_breaker_and_a_time_limit() {
    let breakers = "resilience4j.circuitbreaker.instances: {a: {}, b: {}, c: {}}";
    let names = ["a", "b", "c", "other"];
    for key in ["feign", "spring.cloud.openfeign"] {
        let (set, _) = yaml(&format!("{key}.circuitbreaker.enabled: true\n{breakers}"));
        assert_eq!(timeouts(&set, names), [Some(1_000); 4]);
        assert!(set.resolve("other").breaker.is_some());
    }
    let (set, warnings) = yaml(&format!("feign.circuitbreaker.enabled: false\n{breakers}"));
    assert_eq!(timeouts(&set, names), [None; 4]);
    assert!(warnings.contains("if the code uses Spring Cloud"), "{warnings}");
    let text = format!(
        "feign.circuitbreaker.enabled: true\n{breakers}
resilience4j.timelimiter:
  configs: {{default.timeoutDuration: 5s, b.timeoutDuration: 3s}}
  instances.a.timeoutDuration: 2s
spring.cloud.circuitbreaker.resilience4j:
  disable-time-limiter"
    );
    let (set, _) = yaml(&format!("{text}-map.c: true"));
    assert_eq!(timeouts(&set, names), [Some(2_000), Some(3_000), None, Some(5_000)]);
    let (set, _) = yaml(&format!("{text}: true\n  disableTimeLimiterMap.b: false"));
    assert_eq!(timeouts(&set, names), [None, Some(3_000), None, None]);
}

#[test]
fn each_gateway_filter_is_a_breaker_with_a_time_limit_and_other_guards_get_a_warning() {
    let (set, warnings) = yaml(
        "
spring.cloud.gateway.server.webflux:
  httpclient.response-timeout: 5s
  default-filters: [CircuitBreaker=all]
  routes:
    - {id: first, filters: [{name: CircuitBreaker, args.name: a}, {name: Retry, args.retries: 2}]}
    - {id: second, filters: [StripPrefix=1, name: CircuitBreaker, name: RequestRateLimiter]}",
    );
    let names = ["all", "a", "second", "first"];
    assert_eq!(timeouts(&set, names), [Some(1_000), Some(1_000), Some(1_000), None]);
    assert_eq!(names.map(|name| set.resolve(name).breaker.is_some()), [true, true, true, false]);
    assert_eq!(warnings.matches("not carried over").count(), 3, "{warnings}");
}

#[test]
fn under_feign_a_config_that_is_no_base_is_a_breaker_of_its_name() {
    let configs = "
resilience4j.timelimiter.configs:
  {default.timeoutDuration: 5s, slow.timeoutDuration: 30s, quick.timeoutDuration: 2s}
resilience4j.circuitbreaker.configs: {slow.baseConfig: shared, shared.slidingWindowSize: 7}";
    let (set, warnings) = yaml(&format!("feign.circuitbreaker.enabled: true{configs}"));
    assert_eq!(Vec::from_iter(set.iter().map(|(name, _)| name.as_str())), ["*", "quick", "slow"]);
    let names = ["slow", "quick", "other"];
    assert_eq!(timeouts(&set, names), [30_000, 2_000, 5_000].map(Some));
    assert_eq!(windows(&set, names), [7, 100, 100].map(|size| Some(Window::Calls(size))));
    assert!(!warnings.contains("not carried over"), "{warnings}");
    assert_eq!(yaml(configs).0.len(), 1);
}

#[test]
fn feign_keeps_its_guards_on_a_name_that_only_another_module_lists() {
    let listed = "
resilience4j.timelimiter.instances.a.timeoutDuration: 3s
resilience4j.retry.instances.b.maxAttempts: 3";
    for (library, window) in [
        ("circuitbreaker", Window::Calls(100)),
        ("hystrix", Window::Time(std::time::Duration::from_secs(10))),
    ] {
        let (set, _) = yaml(&format!("feign.{library}.enabled: true{listed}"));
        assert_eq!(timeouts(&set, ["a", "b"]), [Some(3_000), Some(1_000)]);
        assert_eq!(windows(&set, ["a", "b"]), [Some(window); 2]);
    }
    assert_eq!(windows(&yaml(listed).0, ["a", "b"]), [None; 2]);
}

#[test]
fn a_default_filter_without_a_name_takes_each_routes_id() {
    let text = "
resilience4j.timelimiter.configs.default.timeoutDuration: 4s
resilience4j.retry.instances.other.maxAttempts: 2
spring.cloud.gateway:
  default-filters: [{name: CircuitBreaker, args.fallbackUri: 'forward:/sorry'}]";
    let (set, warnings) =
        yaml(&format!("{text}\n  routes: [{{id: a, metadata.id: c}}, {{id: b}}]"));
    assert_eq!(timeouts(&set, ["a", "b", "c"]), [Some(4_000), Some(4_000), None]);
    assert_eq!(windows(&set, ["a", "b"]), [Some(Window::Calls(100)); 2]);
    assert!(!warnings.contains("not carried over"), "{warnings}");
    assert!(yaml(text).1.contains("this breaker has no name"));
}

#[test]
fn a_hystrix_filter_gets_a_warning_only_if_its_command_is_not_imported() {
    let command = "hystrix.command.cmd.execution.isolation.thread.timeoutInMilliseconds: 5000";
    for (filter, warns) in
        [("Hystrix=cmd", false), ("{name: Hystrix, args.name: cmd}", false), ("Hystrix=b", true)]
    {
        let routes = format!("spring.cloud.gateway.routes: [{{id: a, filters: [{filter}]}}]");
        let (set, warnings) = yaml(&format!("{routes}\n{command}"));
        assert_eq!(timeouts(&set, ["cmd"]), [Some(5_000)]);
        assert_eq!(warnings.contains("not carried over"), warns, "{warnings}");
    }
}

#[test]
fn feign_with_hystrix_implies_the_default_command() {
    let (set, _) = yaml("feign.hystrix.enabled: true");
    assert_eq!((slots(&set, ["a"]), timeouts(&set, ["a"])), ([10], [Some(1_000)]));
    assert!(set.resolve("a").breaker.is_some());
    assert!(yaml("feign.hystrix.enabled: false").0.is_empty());
}

#[test]
fn what_zuuls_semaphores_displace_gets_a_warning() {
    let text = "
zuul.routes.users: /users/**
hystrix.threadpool.default.coreSize: 40
feign.hystrix.enabled: true";
    let (_, warnings) = yaml(text);
    assert!(warnings.contains("default.coreSize: not carried over"), "{warnings}");
    assert!(warnings.contains("list Feign's methods"), "{warnings}");
    let (set, warnings) =
        yaml(&format!("{text}\nhystrix.command.Client#get().circuitBreaker.enabled: true"));
    assert_eq!(slots(&set, ["users", "Client#get()"]), [100, 40]);
    assert!(!warnings.contains("coreSize"), "{warnings}");
}
