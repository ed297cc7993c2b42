package dev.fuseboard;

import java.lang.ref.Reference;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.OptionalLong;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;

/**
 * A service's end of Fuseboard: it hands out {@link Guard}s and keeps them current. No call waits for the server.
 *
 * <pre>{@code
 * try (Agent agent = Agent.builder("checkout").start()) {
 *   Guard payments = agent.guard("payments");
 *   Receipt receipt = payments.call(() -> client.charge(order));
 * }
 * }</pre>
 *
 * <p>A name or a setting that cannot work throws {@link IllegalArgumentException}.
 */
public final class Agent implements AutoCloseable {

  /** How often logs and events are pulled. */
  private static final long TICK_NANOS = 100_000_000;

  /** Longer than a link takes to end. */
  private static final Duration SHUTDOWN = Duration.ofSeconds(3);

  /** The guards that are kept for {@link #guard}. Each other one lives for as long as it is held. */
  private static final int MAX_KEPT = 500;

  final Workers workers = new Workers();
  private final long handle;
  private final Map<String, Guard> guards = new ConcurrentHashMap<>();
  private final List<Consumer<Event>> listeners = new CopyOnWriteArrayList<>();
  private final long events;
  private final AtomicBoolean isTicking = new AtomicBoolean();
  private final AtomicBoolean isClosed = new AtomicBoolean();
  private volatile Future<?> tick = CompletableFuture.completedFuture(null);
  private volatile Runnable unregister = () -> {};

  private Agent(Native.Reply made) {
    handle = Cleanup.own(this, made);
    events = Cleanup.own(this, invoke("events"));
  }

  /**
   * {@return a builder of an agent}
   *
   * @param service the name of the service that it is for
   */
  public static Builder builder(String service) {
    return new Builder(service);
  }

  /**
   * {@return an agent for tests, which has no server and reads no environment}
   *
   * @param policies the text of the policy file that it obeys
   */
  public static Agent local(String policies) {
    Objects.requireNonNull(policies, "policies");
    Native.load();
    return new Agent(Native.invoke(0, "local", policies));
  }

  /**
   * {@return an agent for tests, on a clock that they move}
   *
   * @param policies the text of the policy file that it obeys
   * @param clock the clock
   */
  public static Agent local(String policies, ManualClock clock) {
    Objects.requireNonNull(policies, "policies");
    try {
      return new Agent(Native.invoke(clock.handle, "local", policies));
    } finally {
      Reference.reachabilityFence(clock);
    }
  }

  /**
   * {@return the guard of a resource}
   *
   * @param resource its name, such as {@code payments} or {@code db/shard-7}
   */
  public Guard guard(String resource) {
    Guard guard = guards.get(resource);
    if (guard == null) {
      guard = new Guard(this, invoke("guard", resource));
      if (guards.size() < MAX_KEPT) {
        guards.put(resource, guard);
      }
    }
    return guard;
  }

  /**
   * Waits for the server's policies. Guards work before that. An interrupt ends the wait, and the
   * thread stays interrupted.
   *
   * @param timeout the longest wait
   * @return whether they have come
   */
  public boolean ready(Duration timeout) {
    Objects.requireNonNull(timeout, "timeout");
    return (
      await(() -> invoke("is_ready").flag(), timeout) && (!isClosed.get() || revision().isPresent())
    );
  }

  /**
   * Counts an error that no guard saw, for the server's alerts and metrics.
   *
   * @param resource the resource, which needs no policy
   * @param errorClass the error's class
   */
  public void countError(String resource, String errorClass) {
    Objects.requireNonNull(resource, "resource");
    Objects.requireNonNull(errorClass, "errorClass");
    invoke("count_error", resource, errorClass);
  }

  /**
   * Replaces the defaults that the agent started with. Guards keep their states.
   *
   * @param policies the text of a policy file
   */
  public void setDefaults(String policies) {
    Objects.requireNonNull(policies, "policies");
    invoke("set_defaults", policies);
  }

  /** {@return whether the agent has a stream to the server now} */
  public boolean isConnected() {
    return invoke("is_connected").flag();
  }

  /** {@return why the agent has no stream to the server, once an attempt to open one has failed} */
  public Optional<String> connectionError() {
    return Optional.ofNullable(invoke("connection_error").text());
  }

  /** {@return the revision of the server's policies that the guards obey, once there is one} */
  public OptionalLong revision() {
    String revision = invoke("revision").text();
    return revision == null ? OptionalLong.empty() : OptionalLong.of(Long.parseLong(revision));
  }

  /** {@return the value of each series, by its name and labels as Prometheus writes them} */
  public Map<String, Double> metrics() {
    var metrics = new TreeMap<String, Double>();
    for (Native.Reply reply = invoke("metrics"); reply.hasMore(); ) {
      String name = reply.text(),
        value = reply.text();
      var labels = new ArrayList<String>();
      for (long left = reply.number(); left > 0; left--) {
        labels.add(
          reply.text() + "=\"" + reply.text().replace("\\", "\\\\").replace("\"", "\\\"") + '"'
        );
      }
      metrics.put(name + "{" + String.join(",", labels) + "}", Double.valueOf(value));
    }
    return metrics;
  }

  /**
   * Tells a listener of changes of states, policies and the link, on a thread of the agent's.
   *
   * @param listener the listener, which holds up no call
   */
  public void addListener(Consumer<Event> listener) {
    Objects.requireNonNull(listener, "listener");
    listeners.add(listener);
    startTicking();
  }

  /**
   * Sends the last counts, and ends the link and the agent's threads. Guards go on working, on their own. It waits
   * for a few seconds at most, even if the thread is interrupted.
   */
  @Override
  public void close() {
    if (isClosed.getAndSet(true)) {
      return;
    }
    unregister.run();
    tick.cancel(false);
    workers.stopIdle();
    awaitUninterruptibly(() -> invoke("poll_shutdown").flag(), SHUTDOWN);
    awaitUninterruptibly(workers::haveEnded, Duration.ofMillis(500));
  }

  private void startTicking() {
    if (!isTicking.getAndSet(true)) {
      scheduleTick();
    }
  }

  private void scheduleTick() {
    if (!isClosed.get()) {
      tick = workers.schedule(this::pull, TICK_NANOS);
    }
  }

  private void pull() {
    try {
      Cleanup.sweep();
      Notices.deliver();
      for (Native.Reply next; (next = Native.invoke(events, "next")).hasMore(); ) {
        Event event = Event.of(next);
        listeners.forEach(listener -> tell(listener, event));
      }
    } finally {
      scheduleTick();
    }
  }

  private static void tell(Consumer<Event> listener, Event event) {
    try {
      listener.accept(event);
    } catch (Exception error) {
      Notices.LOG.log(System.Logger.Level.WARNING, "a listener has failed", error);
    }
  }

  private static boolean await(BooleanSupplier isOver, Duration timeout) {
    long began = System.nanoTime();
    while (!isOver.getAsBoolean()) {
      if (
        System.nanoTime() - began >= Native.nanos(timeout) || Thread.currentThread().isInterrupted()
      ) {
        return false;
      }
      LockSupport.parkNanos(5_000_000);
    }
    return true;
  }

  private static void awaitUninterruptibly(BooleanSupplier isOver, Duration timeout) {
    long began = System.nanoTime();
    boolean wasInterrupted = false;
    while (!await(isOver, timeout.minusNanos(System.nanoTime() - began)) && Thread.interrupted()) {
      wasInterrupted = true;
    }
    if (wasInterrupted) {
      Thread.currentThread().interrupt();
    }
  }

  Native.Reply invoke(String operation, Object... values) {
    try {
      return Native.invoke(handle, operation, values);
    } finally {
      Reference.reachabilityFence(this);
      Notices.deliver();
    }
  }

  /** Sets up an {@link Agent}. What is set here wins over the {@code FUSEBOARD_*} variables. */
  public static final class Builder {

    private final String service;
    private final List<String> settings = new ArrayList<>();
    private boolean hasBean = true;

    private Builder(String service) {
      this.service = Objects.requireNonNull(service, "service");
    }

    private Builder set(String name, Object value) {
      settings.addAll(List.of(name, Objects.requireNonNull(value, name).toString()));
      return this;
    }

    /**
     * {@return this builder}
     *
     * @param url a server, or several with commas between them
     */
    public Builder server(String url) {
      return set("server", url);
    }

    /**
     * {@return this builder}
     *
     * @param token the token to show the server
     */
    public Builder token(String token) {
      return set("token", token);
    }

    /**
     * {@return this builder}
     *
     * @param file a file that holds the token, which is read for each connection
     */
    public Builder tokenFile(Path file) {
      return set("token_file", file);
    }

    /**
     * {@return this builder}
     *
     * @param file PEM certificates that verify an {@code https} server
     */
    public Builder caFile(Path file) {
      return set("ca_file", file);
    }

    /**
     * {@return this builder}
     *
     * @param namespace the namespace to join
     */
    public Builder namespace(String namespace) {
      return set("namespace", namespace);
    }

    /**
     * {@return this builder}
     *
     * @param instance what operators see this process as
     */
    public Builder instance(String instance) {
      return set("instance", instance);
    }

    /**
     * {@return this builder}
     *
     * @param zone where this process runs
     */
    public Builder zone(String zone) {
      return set("zone", zone);
    }

    /**
     * {@return this builder}
     *
     * @param policies the text of a policy file that holds until the server says otherwise
     */
    public Builder defaults(String policies) {
      return set("defaults", policies);
    }

    /**
     * {@return this builder}
     *
     * @param folder where to keep the last policies, for a start without the server
     */
    public Builder cacheDir(Path folder) {
      return set("cache_dir", folder);
    }

    /**
     * {@return this builder}
     *
     * @param cert a PEM certificate for mutual TLS
     * @param key its key
     */
    public Builder certFiles(Path cert, Path key) {
      return set("cert_file", cert).set("key_file", key);
    }

    /** {@return this builder, whose agent reads and writes no cache} */
    public Builder noCache() {
      return set("no_cache", "");
    }

    /** {@return this builder, whose agent registers no {@link AgentMXBean}} */
    public Builder noJmx() {
      hasBean = false;
      return this;
    }

    /** {@return the agent, at once, server or no server} */
    public Agent start() {
      Native.load();
      var agent = new Agent(Native.invoke(0, "start", service, settings));
      if (hasBean) {
        agent.unregister = AgentBean.register(agent, service);
      }
      agent.startTicking();
      return agent;
    }
  }
}
