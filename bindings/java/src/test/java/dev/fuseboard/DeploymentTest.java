package dev.fuseboard;

import static dev.fuseboard.Rig.file;
import static dev.fuseboard.Rig.until;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.lang.module.ModuleDescriptor;
import java.lang.module.ModuleFinder;
import java.lang.ref.WeakReference;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.jar.JarEntry;
import java.util.jar.JarFile;
import java.util.jar.JarInputStream;
import java.util.jar.JarOutputStream;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.catalina.core.StandardHost;
import org.apache.catalina.startup.Tomcat;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Containers, class loaders, exits and fleets, with the real programs. */
@Tag("slow")
class DeploymentTest {

  private static final Path JAR = Path.of("target/fuseboard.jar").toAbsolutePath();
  private static final String CLASSES = Path.of("target/test-classes").toAbsolutePath().toString();
  private static final HttpClient HTTP = HttpClient.newBuilder()
    .version(HttpClient.Version.HTTP_1_1)
    .build();

  @TempDir
  Path folder;

  private Rig.Site site;

  @BeforeEach
  void start() throws IOException {
    site = new Rig.Site(folder);
  }

  @AfterEach
  void stop() {
    site.close();
  }

  private static HttpResponse<String> get(String url, String... headers) throws Exception {
    var request = HttpRequest.newBuilder(URI.create(url)).header("accept", "*/*");
    return HTTP.send(
      (headers.length > 0 ? request.headers(headers) : request).build(),
      HttpResponse.BodyHandlers.ofString()
    );
  }

  private static long nativeThreads() throws IOException {
    try (Stream<Path> threads = Files.list(Path.of("/proc/self/task"))) {
      return threads
        .filter(thread -> {
          try {
            return Files.readString(thread.resolve("comm")).equals("fuseboard\n");
          } catch (IOException ended) {
            return false;
          }
        })
        .count();
    }
  }

  private org.apache.catalina.Context deploy(Tomcat tomcat) throws IOException {
    Path app = Files.createTempDirectory(folder, "app");
    Files.copy(JAR, Files.createDirectories(app.resolve("WEB-INF/lib")).resolve("fuseboard.jar"));
    Path classes = Files.createDirectories(app.resolve("WEB-INF/classes/dev/fuseboard"));
    for (String name : List.of("WebApp.class", "WebApp$Shop.class")) {
      Files.copy(Path.of(CLASSES, "dev/fuseboard", name), classes.resolve(name));
    }
    var context = tomcat.addContext("", app.toString());
    context.addParameter("server", site.url);
    context.addApplicationListener(WebApp.class.getName());
    return context;
  }

  /** A stopped context keeps its filters, so no variable of the test may hold it. */
  private static WeakReference<ClassLoader> undeploy(Tomcat tomcat) {
    var context = (org.apache.catalina.Context) tomcat.getHost().findChild("");
    var loader = new WeakReference<>(context.getLoader().getClassLoader());
    tomcat.getHost().removeChild(context);
    return loader;
  }

  @Test
  void aFilterShedsLoadInTomcatAndARedeployLeavesNothingBehind() throws Exception {
    site.apply("timeout: 30s", "key_limit: { limit: 1, per: 1h, scope: agent }");
    var tomcat = new Tomcat();
    tomcat.setBaseDir(folder.toString());
    tomcat.setSilent(true);
    tomcat.setPort(0);
    tomcat.getConnector().setProperty("address", "127.0.0.1");
    deploy(tomcat);
    tomcat.start();
    String url = "http://127.0.0.1:" + tomcat.getConnector().getLocalPort();
    try {
      assertEquals(
        "SHEDDABLE sheddable true",
        get(url + "/?a", "fuseboard-priority", "sheddable", "fuseboard-timeout-ms", "9000").body()
      );
      assertEquals("null null false", get(url + "/?b", "fuseboard-priority", "critical").body());
      var shed = get(url + "/?b").headers();
      assertEquals(Optional.of("key_limit"), shed.firstValue("fuseboard-refused"));
      assertEquals(Optional.of("*"), shed.firstValue("access-control-allow-origin"));
      assertEquals(
        List.of(500, 502, 504),
        List.of(
          get(url + "/throw?c").statusCode(),
          get(url + "/later?d").statusCode(),
          get(url + "/refused?e").statusCode()
        )
      );
      until(() ->
        Stream.of("IllegalStateException", "http.502", "http.504").allMatch(
          site.run("explain", "db")::contains
        )
      );

      WeakReference<ClassLoader> oldLoader = undeploy(tomcat);
      ((StandardHost) tomcat.getHost()).setStartChildren(false);
      deploy(tomcat).start();
      assertEquals(200, get(url + "/?b").statusCode());
      until(() -> {
        System.gc();
        return oldLoader.get() == null;
      });
    } finally {
      tomcat.stop();
      tomcat.destroy();
    }
    until(() -> nativeThreads() == 0);
  }

  @Test
  void theExampleRunsWithTheJarAloneAndItsJvmEndsWithoutAClose() throws IOException {
    String example = Files.readString(Path.of("examples/src/main/java/Checkout.java"));
    String unclosed = example.replaceAll("try \\((Agent agent = .*)\\) \\{", "{ $1;");
    assertNotEquals(example, unclosed);
    String output = site.java(
      "-Xcheck:jni",
      "-cp",
      JAR.toString(),
      Files.writeString(folder.resolve("Checkout.java"), unclosed).toString()
    );
    assertTrue(
      output.matches("(?s).*dead: .*refused=.*alive: .*a quote=.*") &&
        !output.contains("WARNING in native"),
      output
    );
  }

  /** Loads the agent from a jar inside another, with no file of its own, as Spring Boot's launcher does. */
  private static final class NestedLoader extends ClassLoader {

    private final Map<String, byte[]> entries = new HashMap<>();

    NestedLoader(Path outer) throws IOException {
      super(getPlatformClassLoader());
      try (var jars = new JarInputStream(Files.newInputStream(outer))) {
        jars.getNextEntry();
        var inner = new JarInputStream(jars);
        for (JarEntry entry; (entry = inner.getNextJarEntry()) != null; ) {
          entries.put(entry.getName(), inner.readAllBytes());
        }
      }
    }

    @Override
    protected Class<?> findClass(String name) throws ClassNotFoundException {
      byte[] code = entries.get(name.replace('.', '/') + ".class");
      return code == null ? super.findClass(name) : defineClass(name, code, 0, code.length);
    }

    @Override
    public InputStream getResourceAsStream(String name) {
      return entries.containsKey(name) ? new ByteArrayInputStream(entries.get(name)) : null;
    }

    Object start() throws Throwable {
      return GuardedMethods.call(
        loadClass(Agent.class.getName()).getMethod("local", String.class),
        null,
        new Object[] { file() }
      );
    }
  }

  @Test
  void theLibraryLoadsFromANestedJarOrANamedFileInEachClassLoader() throws Throwable {
    Path outer = folder.resolve("app.jar"),
      named = folder.resolve("library.so");
    try (var jar = new JarOutputStream(Files.newOutputStream(outer))) {
      jar.putNextEntry(new JarEntry("lib/fuseboard.jar"));
      Files.copy(JAR, jar);
    }
    var loaders = List.of(
      new NestedLoader(outer),
      new NestedLoader(outer),
      new NestedLoader(outer)
    );
    assertNotNull(loaders.get(0).start());

    String library = loaders
      .get(1)
      .entries.keySet()
      .stream()
      .filter(it -> it.endsWith(".so"))
      .findAny()
      .orElseThrow();
    Files.write(named, loaders.get(1).entries.remove(library));
    String message = assertThrows(IllegalStateException.class, loaders.get(1)::start).getMessage();
    assertTrue(
      message.contains("the jar has none for linux-") &&
        message.contains("-Ddev.fuseboard.library=PATH"),
      message
    );
    System.setProperty("dev.fuseboard.library", named.toString());
    try {
      assertNotEquals(loaders.get(1).start().getClass(), loaders.get(2).start().getClass());
    } finally {
      System.clearProperty("dev.fuseboard.library");
    }
  }

  @Test
  void aTemporaryFolderThatCannotBeUsedIsNamedWithTheWayOut() throws IOException {
    String output = site.java(
      "-Djava.io.tmpdir=/proc/self",
      "-cp",
      JAR + ":" + CLASSES,
      "Checkout"
    );
    assertTrue(
      output.contains("/proc/self") && output.contains("-Ddev.fuseboard.library=PATH"),
      output
    );
  }

  @Test
  void javaPythonAndRustOpenAndCloseAsOne() throws Exception {
    String script = """
    import fuseboard, sys, urllib.request
    db = fuseboard.Agent("python").guard("db")
    call = db(lambda: urllib.request.urlopen(sys.argv[1]).status, fallback=lambda error: type(error).__name__)
    for _ in sys.stdin:
        print(call(), flush=True)
    """;
    site.apply("breaker: { window_calls: 10, minimum_calls: 10, open_for: 2s }");
    try (
      var dependency = new Rig.Dependency();
      Agent agent = Agent.builder("java").server(site.url).start()
    ) {
      String proxy = site.listening(
        "proxy",
        "--listen=127.0.0.1:0",
        "--to=" + dependency.url,
        "--resource=db",
        "--log-level=error"
      );
      Process python = site.spawn(
        Stream.of(
          "python3",
          "-B",
          "-c",
          "import logging; logging.disable()\n" + script,
          dependency.url
        )
      );
      Callable<String> others = () -> {
        python.outputWriter().append('\n').flush();
        return python.inputReader().readLine() + " " + get(proxy).statusCode();
      };
      Guard db = agent.guard("db");
      until(
        () ->
          others.call().equals("200 200") &&
          site.run("status", "db", "-o", "json").contains("\"callers\": 3")
      );
      dependency.usual = "500";
      until(() -> others.call() != null && db.state() != State.CLOSED);
      dependency.usual = "200";
      var calls = db.options().fallback(error -> 0);
      until(
        () ->
          (calls.call(() -> get(dependency.url).statusCode()) == 200) &
            others.call().equals("200 200") &&
          db.state() == State.CLOSED
      );
    }
  }

  private static Stream<String> blocks(String page, String language) throws IOException {
    return Pattern.compile("```" + language + "\n(.*?)```", Pattern.DOTALL)
      .matcher(Files.readString(Path.of("../..", page)))
      .results()
      .map(it -> it.group(1));
  }

  /** Only the dependency's port differs from the page. */
  @Test
  void theServiceOfGettingStartedPaysUntilItsDependencyStops() throws Exception {
    String page = "docs/getting-started.md";
    Files.writeString(
      folder.resolve("policies.yaml"),
      blocks(page, "yaml").findFirst().orElseThrow()
    );
    String applied = site.run("apply", "policies.yaml");
    assertTrue(applied.contains("Applied revision 1"), applied);
    String code = blocks(page, "java").findFirst().orElseThrow();
    assertTrue(code.contains("\"127.0.0.1\", 8080"), code);
    List<List<String>> outputs = Stream.<List<String>>generate(CopyOnWriteArrayList::new)
      .limit(3)
      .toList();
    try (var dependency = new Rig.Dependency()) {
      String port = Integer.toString(URI.create(dependency.url).getPort());
      Files.writeString(folder.resolve("Checkout.java"), code.replace("8080", port));
      for (List<String> lines : outputs) {
        Process service = site.spawn(Stream.of(Rig.JAVA, "-cp", JAR.toString(), "Checkout.java"));
        var reading = CompletableFuture.runAsync(
          () -> service.inputReader().lines().forEach(lines::add),
          work -> new Thread(work).start()
        );
        until(() -> lines.contains("paid") || reading.isDone());
        assertTrue(lines.contains("paid"), lines.toString());
      }
    }
    until(() -> site.run("status").matches("(?s).*payments +open.*"));
    String refusal = "the call to `payments` was refused: its breaker is open";
    for (List<String> lines : outputs) {
      until(() -> lines.stream().anyMatch(line -> line.startsWith(refusal)));
    }
  }

  @Test
  void theJarIsAModuleThatNeedsTheJdksHttpClientOnlyToGuardIt() throws IOException {
    ModuleDescriptor module = ModuleFinder.of(JAR).findAll().iterator().next().descriptor();
    assertEquals("dev.fuseboard", module.name());
    try (var jar = new JarFile(JAR.toFile())) {
      Native.load();
      assertEquals(
        Native.invoke(0, "version").text(),
        jar.getManifest().getMainAttributes().getValue("Implementation-Version")
      );
      assertNotNull(jar.getEntry("META-INF/LICENSE-MIT"));
    }
    String output = site.java(
      "--limit-modules",
      "java.base,java.logging",
      "-cp",
      classpath(),
      WithOkHttp.class.getName()
    );
    assertTrue(output.endsWith("CallTimeoutException"), output);
  }

  /** Makes a request that gets no answer. */
  static final class WithOkHttp {

    public static void main(String[] none) throws IOException {
      var builder = new okhttp3.OkHttpClient.Builder().connectionSpecs(
        List.of(okhttp3.ConnectionSpec.CLEARTEXT)
      );
      Guard db = Agent.local("policies: { db: { timeout: 1s } }").guard("db");
      try (var silent = new ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"))) {
        var request = new okhttp3.Request.Builder().url(
          "http://127.0.0.1:" + silent.getLocalPort()
        );
        OkHttpGuard.install(builder, db).build().newCall(request.build()).execute();
      } catch (IOException error) {
        System.out.print(error.getCause().getClass().getSimpleName());
      }
      System.exit(0);
    }
  }

  private static String classpath() {
    return Stream.of(System.getProperty("java.class.path").split(":"))
      .map(it -> Path.of(it).toAbsolutePath().toString())
      .collect(Collectors.joining(":"));
  }

  @ParameterizedTest
  @ValueSource(strings = { "README.md", "docs/java.md", "docs/migration.md" })
  void theManualsExamplesRun(String page) throws IOException {
    var imports = new StringBuilder(
      "import dev.fuseboard.*; import java.io.*; import java.time.*; import java.util.concurrent.*;"
    );
    var code = new StringBuilder();
    blocks(page, "java")
      .flatMap(String::lines)
      .forEach(line -> (line.startsWith("import ") ? imports : code).append(line).append('\n'));
    assertFalse(code.isEmpty());
    String program =
      "%s class Main { public static void main(String[] none) throws Exception { %s System.out.print(\"the end\"); System.exit(0); } }".formatted(
        imports,
        code
      );
    String output = site.java(
      "-cp",
      classpath(),
      Files.writeString(folder.resolve("Main.java"), program).toString()
    );
    assertTrue(output.endsWith("the end"), output);
  }
}
