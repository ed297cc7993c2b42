package dev.fuseboard;

import java.io.IOException;
import java.lang.reflect.InvocationTargetException;
import java.net.Authenticator;
import java.net.CookieHandler;
import java.net.ProxySelector;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.net.http.WebSocket;
import java.time.Duration;
import java.util.HashSet;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.stream.Stream;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLParameters;

/**
 * The JDK's {@code HttpClient}, with a guard around each request.
 *
 * <p>A refusal is a {@link java.net.ConnectException}, and a timeout an {@code HttpTimeoutException}. Each has the
 * {@link GuardException} as its cause. WebSockets are not guarded.
 *
 * <p>Closing it closes the client that it wraps, from Java 21. Before that, no client can be closed.
 */
public final class GuardedHttpClient extends HttpClient implements AutoCloseable {

  private final HttpClient client;
  private final Layer layer;

  /** The responses that have yet to come. Its lock also covers {@link #isShutDown}. */
  private final Set<CompletableFuture<?>> pending = new HashSet<>();

  private boolean isShutDown;

  /** Completes after a shutdown, once no request can need another attempt. */
  private final CompletableFuture<Void> drained = new CompletableFuture<>();

  /**
   * Guards a client with the default options.
   *
   * @param client sends the requests
   * @param guard the guard
   */
  public GuardedHttpClient(HttpClient client, Guard guard) {
    this(client, guard, LayerOptions.defaults());
  }

  /**
   * Guards a client.
   *
   * @param client sends the requests
   * @param guard the guard
   * @param options the options
   */
  public GuardedHttpClient(HttpClient client, Guard guard, LayerOptions options) {
    this.client = Objects.requireNonNull(client, "client");
    layer = new Layer(guard, false, false, options);
  }

  @Override
  public <T> HttpResponse<T> send(HttpRequest request, HttpResponse.BodyHandler<T> handler)
    throws IOException, InterruptedException {
    CompletableFuture<HttpResponse<T>> response = sendAsync(request, handler);
    try {
      return response.get();
    } catch (InterruptedException error) {
      response.cancel(true);
      throw error;
    } catch (ExecutionException error) {
      throw Blocking.<IOException>rethrow(error.getCause());
    }
  }

  @Override
  public <T> CompletableFuture<HttpResponse<T>> sendAsync(
    HttpRequest request,
    HttpResponse.BodyHandler<T> handler
  ) {
    return sendAsync(request, handler, null);
  }

  @Override
  public <T> CompletableFuture<HttpResponse<T>> sendAsync(
    HttpRequest request,
    HttpResponse.BodyHandler<T> handler,
    HttpResponse.PushPromiseHandler<T> pushes
  ) {
    Objects.requireNonNull(request, "request");
    Objects.requireNonNull(handler, "handler");
    var result = new CompletableFuture<HttpResponse<T>>();
    synchronized (pending) {
      if (isShutDown) {
        return CompletableFuture.failedFuture(new IOException("the client is closed"));
      }
      pending.add(result);
    }
    result.whenComplete((response, error) -> {
      synchronized (pending) {
        pending.remove(result);
      }
      shutDownIfDrained();
    });
    try {
      new JdkExchange<>(client, layer, request, handler, result).send(pushes);
    } catch (RuntimeException | Error error) {
      result.completeExceptionally(error);
      throw error;
    }
    return result;
  }

  // The next five methods override those that `HttpClient` has from Java 21.

  /** Rejects new requests. Earlier ones run to their end, with their retries. It does not wait for them. */
  public void shutdown() {
    synchronized (pending) {
      isShutDown = true;
    }
    shutDownIfDrained();
  }

  /** Rejects new requests, and ends earlier ones with an {@link IOException}. */
  public void shutdownNow() {
    List<CompletableFuture<?>> responses;
    synchronized (pending) {
      isShutDown = true;
      responses = List.copyOf(pending);
    }
    // First, so that the attempts do not count as failures of the dependency.
    responses.forEach(it -> it.completeExceptionally(new IOException("the client is closed")));
    shutDownIfDrained();
    forward("shutdownNow");
  }

  /**
   * Waits for all requests to end after a shutdown.
   *
   * @param duration the longest wait
   * @return whether they have ended
   * @throws InterruptedException if the thread is interrupted
   */
  public boolean awaitTermination(Duration duration) throws InterruptedException {
    long began = System.nanoTime(),
      nanos = Native.nanos(duration);
    try {
      drained.get(nanos, TimeUnit.NANOSECONDS);
    } catch (ExecutionException | TimeoutException error) {
      return false;
    }
    return forward("awaitTermination", Duration.ofNanos(nanos - (System.nanoTime() - began)));
  }

  /** {@return whether all requests have ended after a shutdown} */
  public boolean isTerminated() {
    return drained.isDone() && forward("isTerminated");
  }

  /** Shuts down, and waits for all requests to end. An interrupt ends them at once, and the thread stays interrupted. */
  @Override
  public void close() {
    shutdown();
    try {
      drained.get();
    } catch (InterruptedException | ExecutionException error) {
      shutdownNow();
      Thread.currentThread().interrupt();
    }
    forward("close");
  }

  /** The wrapped client stays open until then, since it would reject a retry. */
  private void shutDownIfDrained() {
    synchronized (pending) {
      // A response is still listed while its caller's callbacks run, and one of those may close the client.
      if (!isShutDown || !pending.stream().allMatch(CompletableFuture::isDone)) {
        return;
      }
    }
    try {
      forward("shutdown");
    } finally {
      drained.complete(null);
    }
  }

  /** Calls a method that the wrapped client has from Java 21. It gives false only if that method does. */
  private boolean forward(String name, Object... arguments) {
    try {
      Class<?>[] types = Stream.of(arguments)
        .map(Object::getClass)
        .toArray(Class<?>[]::new);
      return !Boolean.FALSE.equals(
        HttpClient.class.getMethod(name, types).invoke(client, arguments)
      );
    } catch (NoSuchMethodException beforeJava21) {
      return true;
    } catch (InvocationTargetException error) {
      throw Blocking.<RuntimeException>rethrow(error.getCause());
    } catch (IllegalAccessException error) {
      throw new AssertionError("the method is public", error);
    }
  }

  @Override
  public Optional<CookieHandler> cookieHandler() {
    return client.cookieHandler();
  }

  @Override
  public Optional<Duration> connectTimeout() {
    return client.connectTimeout();
  }

  @Override
  public Redirect followRedirects() {
    return client.followRedirects();
  }

  @Override
  public Optional<ProxySelector> proxy() {
    return client.proxy();
  }

  @Override
  public SSLContext sslContext() {
    return client.sslContext();
  }

  @Override
  public SSLParameters sslParameters() {
    return client.sslParameters();
  }

  @Override
  public Optional<Authenticator> authenticator() {
    return client.authenticator();
  }

  @Override
  public Version version() {
    return client.version();
  }

  @Override
  public Optional<Executor> executor() {
    return client.executor();
  }

  @Override
  public WebSocket.Builder newWebSocketBuilder() {
    return client.newWebSocketBuilder();
  }
}
