package dev.fuseboard;

import static org.junit.jupiter.api.Assertions.assertTrue;

import com.sun.net.httpserver.Headers;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Queue;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;

/** Guards, waits, a scripted dependency and real processes. */
final class Rig {

  static final Duration PATIENCE = Duration.ofSeconds(60);
  static final String JAVA = System.getProperty("java.home") + "/bin/java";
  static final String RETRY = "retry: { wait: 1ms, budget: off }";
  static final String ONE_SLOT = "bulkhead: { max_concurrent: 1 }";
  static final String TOUCHY = "breaker: { minimum_calls: 1, open_for: 1h }";

  private Rig() {}

  static String file(String... sections) {
    return "policies: { db: { " + String.join(", ", sections) + " } }";
  }

  static Guard guarded(String... sections) {
    return Agent.local(file(sections)).guard("db");
  }

  /** A counter's values that are not zero, by its last label. */
  static Map<String, Integer> counts(Guard guard, String name) {
    var counts = new HashMap<String, Integer>();
    guard.agent.metrics().forEach((series, value) -> {
      if (series.startsWith("fuseboard_agent_" + name + "_total") && value > 0) {
        counts.put(series.replaceAll(".*=\"(.*)\"}", "$1"), value.intValue());
      }
    });
    return counts;
  }

  static Map<String, Integer> failures(Guard guard) {
    return counts(guard, "failures");
  }

  static boolean hasRoom(Guard guard) {
    try (Permit permit = guard.acquire()) {
      permit.end(Outcome.ignored());
      return true;
    } catch (RefusedException refusal) {
      return false;
    }
  }

  static void until(Callable<Boolean> holds) throws Exception {
    long began = System.nanoTime();
    while (!holds.call()) {
      assertTrue(System.nanoTime() - began < PATIENCE.toNanos(), "gave up waiting");
      Thread.sleep(20);
    }
  }

  /**
   * Answers with the statuses in its script, and then with the usual one. It also knows {@code hang}, {@code drop}, and
   * {@code stall} and {@code cut}, which send half a body.
   */
  static final class Dependency implements AutoCloseable {

    final Queue<String> script = new ConcurrentLinkedQueue<>();
    final List<Headers> seen = new CopyOnWriteArrayList<>();
    final Map<String, String> headers = new ConcurrentHashMap<>();
    final CompletableFuture<Void> released = new CompletableFuture<>();
    final String url;
    volatile String usual = "200";
    private final HttpServer server;

    Dependency() {
      try {
        server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
      } catch (IOException error) {
        throw new UncheckedIOException(error);
      }
      server.createContext("/", this::answer);
      server.setExecutor(
        CompletableFuture.delayedExecutor(0, TimeUnit.SECONDS, work -> new Thread(work).start())
      );
      server.start();
      url = "http://127.0.0.1:" + server.getAddress().getPort();
    }

    private void answer(HttpExchange exchange) throws IOException {
      try (exchange) {
        exchange.getRequestBody().readAllBytes();
        seen.add(exchange.getRequestHeaders());
        String step = Objects.requireNonNullElse(script.poll(), usual);
        if (step.equals("hang")) {
          released.join();
        }
        if (step.equals("hang") || step.equals("drop")) {
          throw new IOException("as scripted");
        }
        headers.forEach(exchange.getResponseHeaders()::set);
        exchange.sendResponseHeaders(step.matches("\\d+") ? Integer.parseInt(step) : 200, 4);
        exchange.getResponseBody().write("do".getBytes(StandardCharsets.UTF_8));
        exchange.getResponseBody().flush();
        if (step.equals("stall")) {
          released.join();
        } else if (step.equals("cut")) {
          throw new IOException("as scripted");
        }
        exchange.getResponseBody().write("ne".getBytes(StandardCharsets.UTF_8));
      }
    }

    @Override
    public void close() {
      released.complete(null);
      server.stop(0);
    }
  }

  /** A real server, and the processes around it. */
  static final class Site implements AutoCloseable {

    final String url;
    private final List<Process> processes = new ArrayList<>();
    private final Path folder;

    Site(Path folder) throws IOException {
      this.folder = folder;
      url = listening("serve", "--listen=127.0.0.1:0", "--log-level=error");
    }

    Process spawn(Stream<String> command) throws IOException {
      var builder = new ProcessBuilder(command.toList())
        .directory(folder.toFile())
        .redirectErrorStream(true);
      builder.environment().put("FUSEBOARD_SERVER", Objects.requireNonNullElse(url, ""));
      builder.environment().put("PYTHONPATH", Path.of("target/python").toAbsolutePath().toString());
      processes.add(builder.start());
      return processes.get(processes.size() - 1);
    }

    private Process fuseboard(String... arguments) throws IOException {
      return spawn(Stream.concat(Stream.of(System.getenv("FUSEBOARD")), Stream.of(arguments)));
    }

    String listening(String... arguments) throws IOException {
      return fuseboard(arguments).inputReader().readLine().replace("listening on ", "http://");
    }

    String run(String... arguments) throws IOException {
      return output(fuseboard(arguments));
    }

    String java(String... arguments) throws IOException {
      return output(spawn(Stream.concat(Stream.of(JAVA), Stream.of(arguments))));
    }

    private static String output(Process process) throws IOException {
      return new String(process.getInputStream().readAllBytes(), StandardCharsets.UTF_8);
    }

    void apply(String... sections) throws IOException {
      run("apply", Files.writeString(folder.resolve("policies.yaml"), file(sections)).toString());
    }

    @Override
    public void close() {
      processes.forEach(process -> process.destroyForcibly().onExit().join());
    }
  }
}
