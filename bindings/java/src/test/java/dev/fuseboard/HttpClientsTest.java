package dev.fuseboard;

import static dev.fuseboard.Rig.ONE_SLOT;
import static dev.fuseboard.Rig.RETRY;
import static dev.fuseboard.Rig.TOUCHY;
import static dev.fuseboard.Rig.failures;
import static dev.fuseboard.Rig.guarded;
import static dev.fuseboard.Rig.hasRoom;
import static dev.fuseboard.Rig.until;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.sun.net.httpserver.Headers;
import java.io.IOException;
import java.io.InputStream;
import java.net.ConnectException;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CountDownLatch;
import java.util.stream.Stream;
import org.apache.hc.client5.http.impl.classic.HttpClients;
import org.apache.hc.core5.http.io.support.ClassicRequestBuilder;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.RepeatedTest;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIf;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;

/** The same requests through each HTTP client. */
class HttpClientsTest {

  private final Rig.Dependency dependency = new Rig.Dependency();

  record Answer(int status, InputStream body) {}

  /** Headers are names and values in turn. A request has a body unless it is a GET. */
  enum Client {
    JDK {
      @Override
      Answer open(Guard guard, String method, String url, String... headers) throws Exception {
        var body = method.equals("GET")
          ? HttpRequest.BodyPublishers.noBody()
          : HttpRequest.BodyPublishers.ofString("row");
        var request = HttpRequest.newBuilder(URI.create(url))
          .version(HttpClient.Version.HTTP_1_1)
          .method(method, body);
        var client = new GuardedHttpClient(HttpClient.newHttpClient(), guard, OPTIONS);
        var response = client.send(
          (headers.length > 0 ? request.headers(headers) : request).build(),
          HttpResponse.BodyHandlers.ofInputStream()
        );
        return new Answer(response.statusCode(), response.body());
      }
    },
    OKHTTP {
      @Override
      Answer open(Guard guard, String method, String url, String... headers) throws Exception {
        var body = method.equals("GET") ? null : okhttp3.RequestBody.create(null, "row");
        var request = new okhttp3.Request.Builder()
          .url(url)
          .method(method, body)
          .headers(okhttp3.Headers.of(headers));
        var builder = new okhttp3.OkHttpClient.Builder().connectionSpecs(
          List.of(okhttp3.ConnectionSpec.CLEARTEXT)
        );
        var response = OkHttpGuard.install(builder, guard, OPTIONS)
          .build()
          .newCall(request.build())
          .execute();
        return new Answer(response.code(), response.body().byteStream());
      }
    },
    APACHE {
      @Override
      Answer open(Guard guard, String method, String url, String... headers) throws Exception {
        var request = ClassicRequestBuilder.create(method).setUri(url);
        for (int at = 0; at < headers.length; at += 2) {
          request.addHeader(headers[at], headers[at + 1]);
        }
        var client = ApacheHttpGuard.install(HttpClients.custom(), guard, OPTIONS).build();
        var response = client.executeOpen(
          null,
          (method.equals("GET") ? request : request.setEntity("row")).build(),
          null
        );
        return new Answer(response.getCode(), response.getEntity().getContent());
      }
    };

    static final LayerOptions OPTIONS = LayerOptions.defaults().costHeader("x-tokens");

    abstract Answer open(Guard guard, String method, String url, String... headers)
      throws Exception;

    int send(Guard guard, String method, String url, String... headers) throws Exception {
      Answer answer = open(guard, method, url, headers);
      try (InputStream body = answer.body) {
        assertEquals("done", new String(body.readAllBytes(), StandardCharsets.UTF_8));
      }
      return answer.status;
    }
  }

  @AfterEach
  void stop() {
    dependency.close();
  }

  @ParameterizedTest
  @EnumSource
  void onlyWhatIsSafeToRepeatIsRetried(Client client) throws Exception {
    for (String row : List.of("GET,,200", "PUT,,200", "POST,,503", "POST,POST,200")) {
      String[] cells = row.split(",");
      dependency.script.add("503");
      Guard db = guarded(RETRY, "idempotent: [" + cells[1] + "]");
      assertEquals(Integer.parseInt(cells[2]), client.send(db, cells[0], dependency.url), row);
      assertEquals(Map.of("http.503", 1), failures(db));
    }
  }

  @ParameterizedTest
  @EnumSource
  void aPostIsRetriedOnlyIfItWasNeverSent(Client client) throws Exception {
    dependency.script.add("drop");
    Guard dropped = guarded(RETRY),
      refused = guarded(RETRY);
    assertThrows(IOException.class, () -> client.send(dropped, "POST", dependency.url));
    try (var closed = new Socket()) {
      closed.bind(new InetSocketAddress("127.0.0.1", 0));
      assertThrows(ConnectException.class, () ->
        client.send(refused, "POST", "http://127.0.0.1:" + closed.getLocalPort())
      );
    }
    assertEquals(
      List.of(Map.of("transport", 1), Map.of("connect", 3)),
      List.of(failures(dropped), failures(refused))
    );
  }

  @ParameterizedTest
  @EnumSource
  void aRefusalIsAConnectException(Client client) throws Exception {
    Guard db = guarded(TOUCHY);
    dependency.script.addAll(List.of("404", "500"));
    assertEquals(
      List.of(404, 500),
      List.of(client.send(db, "GET", dependency.url), client.send(db, "GET", dependency.url))
    );
    var error = assertThrows(ConnectException.class, () -> client.send(db, "GET", dependency.url));
    assertEquals("breaker_open", ((RefusedException) error.getCause()).guard());
  }

  @ParameterizedTest
  @EnumSource
  void theTimeoutCoversTheHeadAndTheBody(Client client) {
    for (String step : List.of("hang", "stall")) {
      Guard db = guarded("timeout: 1s", ONE_SLOT);
      dependency.script.add(step);
      Throwable error = assertThrows(IOException.class, () ->
        client.send(db, "GET", dependency.url)
      );
      assertTrue(
        Stream.iterate(error, Objects::nonNull, Throwable::getCause).anyMatch(
          it -> it instanceof CallTimeoutException
        ),
        step
      );
      assertEquals(Map.of("timeout", 1), failures(db), step);
      assertTrue(hasRoom(db));
    }
  }

  @ParameterizedTest
  @EnumSource
  void aBodyHoldsTheSlotAndOneThatBreaksIsAFailure(Client client) throws Exception {
    Guard db = guarded(ONE_SLOT);
    dependency.script.addAll(List.of("stall", "cut"));
    Answer answer = client.open(db, "GET", dependency.url);
    assertFalse(hasRoom(db));
    dependency.released.complete(null);
    answer.body.close();
    until(() -> hasRoom(db));
    assertThrows(IOException.class, () -> client.send(db, "GET", dependency.url));
    assertEquals(Map.of("transport", 1), failures(db));
  }

  @ParameterizedTest
  @EnumSource
  void priorityAndTimeLeftGoOnAndKeyAndCostDoNot(Client client) throws Exception {
    Guard db = guarded("key_limit: { limit: 10, per: 1h, scope: agent }");
    dependency.headers.put("x-tokens", "50");
    Work<Integer, Exception> send = () ->
      client.send(db, "GET", dependency.url, "Fuseboard-Key", "acme");
    CallContext.empty()
      .withPriority(Priority.CRITICAL)
      .withDeadline(Duration.ofSeconds(50))
      .call(send);
    Headers seen = dependency.seen.get(0);
    assertEquals("critical", seen.getFirst("fuseboard-priority"));
    assertTrue(
      Integer.parseInt(seen.getFirst("fuseboard-timeout-ms")) <= 50_000 &&
        !seen.containsKey("fuseboard-key")
    );
    assertThrows(ConnectException.class, send::run);
    assertEquals(200, client.send(db, "GET", dependency.url));
  }

  private CompletableFuture<HttpResponse<String>> get(HttpClient client) {
    return client.sendAsync(
      HttpRequest.newBuilder(URI.create(dependency.url)).build(),
      HttpResponse.BodyHandlers.ofString()
    );
  }

  private static void assertClosed(CompletableFuture<?> response) {
    assertEquals(
      "the client is closed",
      assertThrows(CompletionException.class, response::join).getCause().getMessage()
    );
  }

  @Test
  void aShutdownLetsEarlierRequestsEndWithTheirRetries() throws Exception {
    Guard db = guarded(RETRY, "bulkhead: { max_concurrent: 1, max_wait: 1h }");
    var client = new GuardedHttpClient(HttpClient.newHttpClient(), db);
    dependency.script.add("503");
    Permit held = db.acquire();
    var queued = get(client);
    client.shutdown();
    assertClosed(get(client));
    assertFalse(client.awaitTermination(Duration.ZERO) || client.isTerminated());
    held.end(Outcome.success());
    assertEquals("done", queued.join().body());
    assertTrue(client.awaitTermination(Rig.PATIENCE) && client.isTerminated());
    assertEquals(Map.of("http.503", 1), failures(db));
  }

  @RepeatedTest(10)
  void aResponsesCallbackMayCloseTheClient() throws Exception {
    Guard db = guarded("bulkhead: { max_concurrent: 1, max_wait: 1h }");
    var client = new GuardedHttpClient(HttpClient.newHttpClient(), db);
    var closed = new CountDownLatch(1);
    Permit held = db.acquire();
    get(client).thenRun(client::close).thenRun(closed::countDown);
    held.end(Outcome.success());
    closed.await();
    assertTrue(client.isTerminated());
  }

  @Test
  void anInterruptedCloseEndsRequestsAndCountsNoFailure() throws Exception {
    Guard db = guarded(RETRY, ONE_SLOT);
    var client = new GuardedHttpClient(HttpClient.newHttpClient(), db);
    dependency.script.add("hang");
    var hanging = get(client);
    until(() -> !dependency.seen.isEmpty());
    Thread.currentThread().interrupt();
    client.close();
    assertTrue(Thread.interrupted());
    assertClosed(hanging);
    assertTrue(client.awaitTermination(Rig.PATIENCE));
    until(() -> hasRoom(db));
    assertEquals(Map.of(), failures(db));
  }

  @ParameterizedTest
  @ValueSource(strings = { "close", "shutdown", "shutdownNow" })
  @EnabledIf("canCloseClients")
  void theWrappedClientEndsWithTheGuardedOne(String method) throws Exception {
    HttpClient wrapped = HttpClient.newHttpClient(),
      client = new GuardedHttpClient(wrapped, guarded());
    assertEquals("done", get(client).join().body());
    HttpClient.class.getMethod(method).invoke(client);
    assertEquals(
      true,
      HttpClient.class.getMethod("awaitTermination", Duration.class).invoke(client, Rig.PATIENCE)
    );
    assertEquals(true, HttpClient.class.getMethod("isTerminated").invoke(wrapped));
  }

  static boolean canCloseClients() {
    return AutoCloseable.class.isAssignableFrom(HttpClient.class);
  }

  @Test
  void theJdksClientHedgesAndItsHandlerSeesOneResponse() {
    dependency.script.addAll(List.of("503", "hang"));
    var client = new GuardedHttpClient(
      HttpClient.newHttpClient(),
      guarded(RETRY, "hedge: { after: 300ms, max_attempts: 3 }")
    );
    var statuses = new CopyOnWriteArrayList<Integer>();
    HttpResponse<String> response = client
      .sendAsync(HttpRequest.newBuilder(URI.create(dependency.url)).build(), head -> {
        statuses.add(head.statusCode());
        return HttpResponse.BodySubscribers.ofString(StandardCharsets.UTF_8);
      })
      .join();
    assertEquals(List.of("done", List.of(200)), List.of(response.body(), statuses));
  }
}
