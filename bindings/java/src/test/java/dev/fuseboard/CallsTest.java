package dev.fuseboard;

import static dev.fuseboard.Rig.ONE_SLOT;
import static dev.fuseboard.Rig.PATIENCE;
import static dev.fuseboard.Rig.RETRY;
import static dev.fuseboard.Rig.TOUCHY;
import static dev.fuseboard.Rig.failures;
import static dev.fuseboard.Rig.file;
import static dev.fuseboard.Rig.guarded;
import static dev.fuseboard.Rig.hasRoom;
import static dev.fuseboard.Rig.until;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.FileNotFoundException;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.lang.ref.Reference;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.net.BindException;
import java.net.ConnectException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.Semaphore;
import java.util.stream.Stream;
import javax.management.ObjectName;
import org.aopalliance.intercept.MethodInvocation;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** What is particular to Java in a guarded call. */
class CallsTest {

  private static final String QUEUE =
    "bulkhead: { max_concurrent: 1, max_wait: 1h, max_queue: 10000 }";

  private static <E extends Exception> Work<String, E> fail(E error) {
    return () -> {
      throw error;
    };
  }

  @Test
  void aCheckedExceptionPassesUnchangedAndItsClassIsItsTypesName() {
    Guard db = guarded(RETRY);
    var error = new ConnectException();
    assertSame(error, assertThrows(ConnectException.class, () -> db.callRepeatable(fail(error))));
    assertEquals(Map.of("java.net.ConnectException", 3), failures(db));
  }

  @Test
  void anUndeclaredCheckedExceptionFailsAFutureAndFreesItsSlot() {
    Guard db = guarded(RETRY, ONE_SLOT);
    var error = new ConnectException();
    CompletableFuture<Throwable> result = db
      .callRepeatableAsync(() -> {
        throw Blocking.<RuntimeException>rethrow(error);
      })
      .handle((value, thrown) -> thrown);
    assertSame(error, result.join());
    assertEquals(Map.of("java.net.ConnectException", 3), failures(db));
    assertTrue(hasRoom(db));
  }

  @ParameterizedTest
  @ValueSource(strings = { "java.io.IOException", "IOException", "java.net.*" })
  void aPolicyMayNameASupertype(String name) {
    Guard db = guarded(
      TOUCHY,
      "failures: { record: ['" + name + "'], ignore: [java.lang.*, java.net.BindException] }"
    );
    for (Exception error : List.of(new IllegalStateException(), new BindException())) {
      assertThrows(error.getClass(), () -> db.call(fail(error)));
    }
    assertEquals(State.CLOSED, db.state());
    assertThrows(ConnectException.class, () -> db.call(fail(new ConnectException())));
    var refusal = assertThrows(RefusedException.class, () -> db.call(() -> "ran"));
    assertEquals(
      List.of("db", "breaker_open", 0),
      List.of(refusal.resource(), refusal.guard(), refusal.getStackTrace().length)
    );
  }

  @Test
  void aFallbackAnswersForAnExceptionAndForARefusal() {
    var db = guarded(TOUCHY)
      .options()
      .fallback(error -> error.getClass().getSimpleName());
    assertEquals("IOException", db.call(fail(new IOException())));
    assertEquals("RefusedException", db.callAsync(CompletableFuture::new).join());
  }

  @Test
  void anErrorGivesTheSlotBackAndCountsAsNothing() {
    Guard db = guarded(ONE_SLOT, TOUCHY, RETRY);
    assertThrows(StackOverflowError.class, () ->
      db.callRepeatable(() -> {
        throw new StackOverflowError();
      })
    );
    assertThrows(ArithmeticException.class, () ->
      db
        .options()
        .classify((result, error) -> Outcome.success().cost(1 / (int) result))
        .call(() -> 0)
    );
    assertTrue(hasRoom(db));
    assertEquals(Map.of(), failures(db));
  }

  @ParameterizedTest
  @ValueSource(strings = { QUEUE, "rate_limit: { limit: 1, per: 1h, scope: agent, max_wait: 2h }" })
  void anInterruptEndsAWaitAndIsKept(String policy) {
    Guard db = guarded(policy);
    try (Permit held = db.acquire()) {
      Thread.currentThread().interrupt();
      assertThrows(CancellationException.class, () ->
        db
          .options()
          .fallback(error -> "fallback")
          .call(() -> "ran")
      );
      assertTrue(Thread.interrupted());
      held.end(Outcome.success());
    }
  }

  @Test
  void aTimeoutFreesAnIsolatedCallerAndTheWorkKeepsItsSlot() throws Exception {
    var clock = new ManualClock();
    Guard db = Agent.local(file("timeout: 1s", ONE_SLOT), clock).guard("db");
    var stuck = new Semaphore(0);
    var wasInterrupted = new CompletableFuture<Boolean>();
    var timeout = assertThrows(CallTimeoutException.class, () ->
      db
        .options()
        .isolated()
        .call(() -> {
          clock.advance(Duration.ofSeconds(1));
          stuck.acquireUninterruptibly();
          return wasInterrupted.complete(Thread.interrupted());
        })
    );
    assertEquals(Duration.ofSeconds(1), timeout.limit());
    assertFalse(hasRoom(db));
    stuck.release();
    assertTrue(wasInterrupted.get());
    until(() -> hasRoom(db));
  }

  @Test
  void aBlockingCallThatEndsLateKeepsItsResultAndCountsAsATimeout() {
    var clock = new ManualClock();
    Guard db = Agent.local(file("timeout: 1h", RETRY), clock).guard("db");
    long minutes = db.callRepeatable(() -> {
      clock.advance(Duration.ofHours(2));
      return CallContext.current().timeLeft().orElseThrow().toMinutes();
    });
    assertEquals(List.of(59L, Map.of("timeout", 1)), List.of(minutes, failures(db)));
    assertEquals(Optional.empty(), CallContext.current().timeLeft());
  }

  @Test
  void cancellingAFutureCancelsItsAttemptAndHandsItsSlotOn() {
    Guard db = guarded(QUEUE);
    var attempt = new CompletableFuture<String>();
    CompletableFuture<String> first = db
      .options()
      .fallback(error -> "fallback")
      .callAsync(() -> attempt);
    CompletableFuture<String> left = db.callAsync(CompletableFuture::new);
    CompletableFuture<String> next = db.callAsync(() -> CompletableFuture.completedFuture("ran"));
    assertFalse(next.isDone());
    left.cancel(true);
    first.cancel(true);
    assertEquals("ran", next.join());
    assertTrue(attempt.isCancelled());
  }

  @Test
  void callsInheritTheContextInScope() {
    Guard db = guarded();
    CallContext late = CallContext.empty().withDeadline(Duration.ZERO);
    assertThrows(CallTimeoutException.class, () -> late.call(() -> db.call(() -> "ran")));
    assertEquals("ran", late.call(() -> CallContext.empty().call(() -> db.call(() -> "ran"))));
  }

  @Test
  void aPermitMayBeClosedTwiceAndOneThatIsLostIsFreed() throws Exception {
    Guard db = guarded(ONE_SLOT);
    Permit first = db.acquire();
    first.close();
    Permit second = db.acquire();
    first.close();
    first.end(Outcome.failure("connect"));
    assertFalse(hasRoom(db));
    Reference.reachabilityFence(second);
    second = null;
    until(() -> {
      System.gc();
      return hasRoom(db);
    });
    assertEquals(Map.of(), failures(db));
  }

  @Test
  void aCallWhoseGuardPanicsRunsUnguarded() {
    Guard db = guarded(ONE_SLOT);
    var job = new OwnedJob<String>(db.newCall(), null);
    Native.begin(job.call, false);
    Native.invoke(job.call, "call.panic_for_a_test");
    assertEquals("ran", Blocking.run(job, attempt -> "ran"));
    assertTrue(hasRoom(db));
  }

  @Test
  void mistakesAreNamedAtOnce() {
    assertTrue(
      assertThrows(IllegalArgumentException.class, () -> guarded("timeout: 5"))
        .getMessage()
        .contains("timeout")
    );
    assertThrows(IllegalArgumentException.class, () ->
      Agent.builder("shop").server("ftp://host").start()
    );
    assertThrows(IllegalArgumentException.class, () -> guarded().agent.guard(""));
    assertThrows(IllegalArgumentException.class, () -> guarded().options().cost(-1));
    assertThrows(IllegalArgumentException.class, () ->
      new ManualClock().advance(Duration.ofSeconds(-1))
    );
  }

  @Test
  void aNullIsRejectedAtOnceAndIsNoFailureOfTheDependency() {
    Guard db = guarded(TOUCHY);
    CallOptions options = db.options();
    Stream.<Executable>of(
      () -> db.call(null),
      () -> db.callAsync(null),
      () -> options.isolated().call(null),
      () -> options.fallback(error -> "fallback").call(null),
      () -> options.fallback(null),
      () -> options.classify(null),
      () -> options.priority(null),
      () -> options.key(null),
      () -> options.deadline(null),
      () -> options.isolated(null),
      () -> db.agent.guard(null),
      () -> db.agent.ready(null),
      () -> db.agent.addListener(null),
      () -> db.agent.countError("db", null),
      () -> db.agent.setDefaults(null),
      () -> Agent.local(null),
      () -> CallContext.empty().withPriority(null),
      () -> Outcome.failure("connect").retryAfter(null),
      () -> LayerOptions.defaults().costHeader(null),
      () -> new ManualClock().advance(null),
      () -> new GuardedInterceptor(null),
      () -> new GuardedHttpClient(null, db),
      () -> new GuardFilter(db).keyBy(null),
      () -> new GuardFilter(db).costBy(null),
      () -> new GrpcServerGuard(db).keyBy(null),
      () -> new GrpcServerGuard(db).costBy(null)
    ).forEach(mistake -> assertThrows(NullPointerException.class, mistake));
    assertEquals(Map.of(), failures(db));
  }

  @Test
  void outcomesAreValues() {
    Outcome busy = Outcome.failure(new IOException()).retryAfter(Duration.ofSeconds(1));
    assertEquals(
      Set.of(Outcome.ignored(), busy.cost(2)),
      new HashSet<>(List.of(Outcome.ignored(), busy.cost(2)))
    );
    assertNotEquals(busy, busy.noRetry());
    assertEquals(
      "Outcome[failure java.io.IOException, retryAfter=PT1S, noRetry, cost=2]",
      busy.noRetry().cost(2).toString()
    );
  }

  @Test
  void anIsolatedCallsExceptionIsNotUnwrapped() {
    var cause = new IOException();
    for (Exception error : List.of(new ExecutionException(cause), new CompletionException(cause))) {
      Guard db = guarded(RETRY);
      assertSame(
        error,
        assertThrows(Exception.class, () -> db.options().isolated().callRepeatable(fail(error)))
      );
      assertEquals(Map.of(error.getClass().getName(), 3), failures(db));
    }
  }

  @Test
  void anExecutorThatRejectsOrInterruptsWorkIsNoFailureOfTheDependency() {
    Guard db = guarded(TOUCHY, ONE_SLOT, RETRY);
    ExecutorService stopped = Executors.newSingleThreadExecutor();
    stopped.shutdown();
    assertThrows(RejectedExecutionException.class, () ->
      db
        .options()
        .isolated(stopped)
        .callRepeatable(() -> "ran")
    );
    assertThrows(InterruptedException.class, () ->
      db.options().isolated().callRepeatable(fail(new InterruptedException()))
    );
    assertEquals(Map.of(), failures(db));
    assertTrue(hasRoom(db));
  }

  @Test
  void aListenerThatThrowsAnUndeclaredExceptionCostsTheOthersNoEvent() throws Exception {
    Guard db = guarded(TOUCHY);
    var events = new CopyOnWriteArrayList<Event>();
    try (Agent agent = db.agent) {
      agent.addListener(event -> Blocking.<RuntimeException>rethrow(new IOException()));
      agent.addListener(events::add);
      db.acquire().end(Outcome.failure("connect"));
      until(() -> events.stream().anyMatch(event -> event.state() == State.OPEN));
    }
  }

  @Test
  void anInterruptedThreadStillWaitsForTheAgentToClose(@TempDir Path folder) throws Exception {
    try (var site = new Rig.Site(folder)) {
      Agent agent = Agent.builder("shop").server(site.url).start();
      assertTrue(agent.ready(PATIENCE));
      Thread.currentThread().interrupt();
      agent.close();
      assertTrue(Thread.interrupted());
      assertFalse(agent.isConnected());
    }
  }

  @Test
  void eventsLogsAndJmxTellOfATrip(@TempDir Path folder) throws Exception {
    var events = new CopyOnWriteArrayList<Event>();
    var lines = new CopyOnWriteArrayList<String>();
    var logger = java.util.logging.Logger.getLogger("dev.fuseboard");
    logger.setFilter(line -> !lines.add(line.getLevel() + " " + line.getMessage()));
    var beans = ManagementFactory.getPlatformMBeanServer();
    var pattern = new ObjectName("dev.fuseboard:service=\"a,b\",*");
    try (
      var site = new Rig.Site(folder);
      Agent agent = Agent.builder("a,b").server(site.url).defaults(file(TOUCHY)).start()
    ) {
      assertTrue(agent.ready(PATIENCE));
      agent.addListener(events::add);
      assertThrows(IOException.class, () -> agent.guard("db").call(fail(new IOException())));
      agent.countError("db", "disk_full");
      until(() ->
        events.contains(new Event("state_changed", "db", State.CLOSED, State.OPEN, null, null))
      );
      until(() ->
        lines.stream().anyMatch(it -> it.startsWith("WARNING the breaker refuses calls"))
      );
      ObjectName name = beans.queryNames(pattern, null).iterator().next();
      until(() -> beans.getAttribute(name, "Metrics").toString().contains("class=\"disk_full\""));
    } finally {
      logger.setFilter(null);
    }
    assertEquals(Set.of(), beans.queryNames(pattern, null));
  }

  @Test
  @Tag("virtual-threads")
  void virtualThreadsThatWaitHoldNoCarrier() throws Exception {
    Guard db = guarded(QUEUE);
    var threads = (ExecutorService) Executors.class
      .getMethod("newVirtualThreadPerTaskExecutor")
      .invoke(null);
    List<Future<String>> calls;
    try (Permit held = db.acquire()) {
      calls = Stream.generate(() -> threads.submit(() -> db.call(() -> "ran")))
        .limit(500)
        .toList();
      until(() -> Notices.WAITERS.size() >= 500);
      assertEquals("free", threads.submit(() -> "free").get());
      held.end(Outcome.success());
    }
    for (Future<String> call : calls) {
      assertEquals("ran", call.get());
    }
  }

  interface Prices {
    int price(String item) throws IOException;

    @Guarded(value = "db", fallback = "later")
    CompletableFuture<Integer> priceLater(String item);
  }

  static final class Shop implements Prices {

    int calls;

    @Override
    @Guarded(value = "db", repeatable = true, fallback = "cached")
    public int price(String item) throws IOException {
      calls++;
      throw item.isEmpty() ? new FileNotFoundException() : new ConnectException();
    }

    @Override
    public CompletableFuture<Integer> priceLater(String item) {
      return CompletableFuture.failedFuture(new IOException());
    }

    private int cached(String item, ConnectException error) {
      return item.length();
    }

    CompletableFuture<Integer> later(String item) {
      return CompletableFuture.completedFuture(-1);
    }
  }

  @Test
  void anAnnotatedMethodIsGuardedThroughAProxy() throws IOException {
    var shop = new Shop();
    Prices prices = GuardedProxy.of(guarded(RETRY).agent, Prices.class, shop);
    assertEquals(
      List.of(3, 3, -1),
      List.of(prices.price("tea"), shop.calls, prices.priceLater("tea").join())
    );
    assertThrows(FileNotFoundException.class, () -> prices.price(""));
    assertEquals(prices, prices);
  }

  @Test
  void aFallbackThatIsNotThereIsNamedAtOnce() {
    @Guarded(value = "db", fallback = "missing")
    class Task implements Runnable {

      @Override
      public void run() {}
    }
    var error = assertThrows(IllegalArgumentException.class, () ->
      GuardedProxy.of(guarded().agent, Runnable.class, new Task())
    );
    assertTrue(error.getMessage().contains("`missing`"));
  }

  private static Object intercept(Guard db, Object target, Method method, Object... arguments)
    throws Throwable {
    Object invocation = Proxy.newProxyInstance(
      CallsTest.class.getClassLoader(),
      new Class<?>[] { MethodInvocation.class },
      (proxy, asked, none) ->
        switch (asked.getName()) {
          case "getThis" -> target;
          case "getMethod" -> method;
          case "getArguments" -> arguments;
          default -> GuardedMethods.call(method, target, arguments);
        }
    );
    return new GuardedInterceptor(db.agent).invoke((MethodInvocation) invocation);
  }

  @Test
  void anAnnotatedMethodIsGuardedThroughAnInterceptor() throws Throwable {
    var shop = new Shop();
    assertEquals(
      3,
      intercept(guarded(RETRY), shop, Prices.class.getMethod("price", String.class), "tea")
    );
    assertEquals(3, shop.calls);
  }

  @Guarded("db")
  interface Store<K> {
    @Guarded(value = "db", fallback = "cached")
    String find(K key);

    int size();
  }

  static final class Names implements Store<String> {

    @Override
    public String find(String key) {
      return "found";
    }

    public String find(Integer row) {
      return "not guarded";
    }

    String cached(String key) {
      return "cached";
    }

    @Override
    public int size() {
      return 1;
    }
  }

  @Test
  void anInterfacesAnnotationsHoldForAProxyOfTheClass() throws Throwable {
    Guard db = guarded(TOUCHY);
    db.setOverride(State.FORCED_OPEN);
    var names = new Names();
    assertThrows(RefusedException.class, () -> intercept(db, names, Names.class.getMethod("size")));
    assertEquals("cached", intercept(db, names, Names.class.getMethod("find", String.class), "a"));
    assertEquals(
      "not guarded",
      intercept(db, names, Names.class.getMethod("find", Integer.class), 1)
    );
  }

  @Test
  void aFallbackMayTakeTheTypeArgumentOfAGenericInterface() {
    Guard db = guarded(TOUCHY);
    db.setOverride(State.FORCED_OPEN);
    @SuppressWarnings("unchecked")
    Store<String> names = GuardedProxy.of(db.agent, Store.class, new Names());
    assertEquals("cached", names.find("a"));
  }

  @Test
  void aClasssAnnotationDoesNotGuardItsToString() throws Throwable {
    @Guarded("db")
    record Task(int id) {}
    Guard db = guarded(TOUCHY);
    db.setOverride(State.FORCED_OPEN);
    assertThrows(RefusedException.class, () ->
      intercept(db, new Task(1), Task.class.getMethod("id"))
    );
    assertEquals("Task[id=1]", intercept(db, new Task(1), Task.class.getMethod("toString")));
  }
}
