package dev.fuseboard;

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpConnectTimeoutException;
import java.net.http.HttpHeaders;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.net.http.HttpTimeoutException;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Flow;
import java.util.concurrent.Future;
import java.util.concurrent.locks.ReentrantLock;
import javax.net.ssl.SSLSession;

/** One request of the JDK's client. Only the response that is the call's result reaches the caller's body handler. */
final class JdkExchange<T> extends Exchange<HttpResponse<Flow.Publisher<List<ByteBuffer>>>> {

  private final HttpClient client;
  private final Workers workers;
  private final HttpRequest request;
  private final HttpResponse.BodyHandler<T> handler;
  private final CompletableFuture<HttpResponse<T>> result;

  JdkExchange(
    HttpClient client,
    Layer layer,
    HttpRequest request,
    HttpResponse.BodyHandler<T> handler,
    CompletableFuture<HttpResponse<T>> result
  ) {
    super(
      layer.begin(
        request.method(),
        Layer.flatten(request.headers().map()),
        hasUpload(request),
        null,
        null,
        null
      )
    );
    this.client = client;
    this.workers = layer.workers;
    this.request = request;
    this.handler = handler;
    this.result = result;
  }

  private static boolean hasUpload(HttpRequest request) {
    return request
      .bodyPublisher()
      .filter(body -> body.contentLength() < 0)
      .isPresent();
  }

  /** Completes the result. Whoever completes that first ends the request. */
  void send(HttpResponse.PushPromiseHandler<T> pushes) {
    // The type is that of the pushed responses' bodies, which have nothing to do with this one's.
    @SuppressWarnings("unchecked")
    var anyPushes = (HttpResponse.PushPromiseHandler<Flow.Publisher<List<ByteBuffer>>>) pushes;
    var head = AsyncCall.run(this, workers, attempt -> {
      List<String> dropped = droppedHeaders();
      var copy = HttpRequest.newBuilder(
        request,
        (name, value) -> !dropped.contains(name.toLowerCase(Locale.ROOT))
      );
      prepare(attempt, name -> {}, copy::header);
      return client.sendAsync(copy.build(), HttpResponse.BodyHandlers.ofPublisher(), anyPushes);
    });
    head.thenAccept(this::readBody).exceptionally(this::fail);
    result.whenComplete((response, error) -> head.cancel(true));
  }

  private Void fail(Throwable error) {
    free();
    result.completeExceptionally(asClientError(AsyncCall.unwrap(error)));
    return null;
  }

  private static Throwable asClientError(Throwable error) {
    if (error instanceof CallTimeoutException) {
      return new HttpTimeoutException(error.getMessage()).initCause(error);
    }
    return error instanceof GuardException refusal ? refusal.toIoException() : error;
  }

  private void readBody(HttpResponse<Flow.Publisher<List<ByteBuffer>>> head) {
    HttpResponse.BodySubscriber<T> reader;
    try {
      reader = handler.apply(new Response<>(head, request, null));
    } catch (RuntimeException error) {
      discard(head);
      throw error;
    }
    var body = new Body(reader);
    head.body().subscribe(body);
    result.exceptionally(error -> body.abort(error));
    // A mapping subscriber may block in `getBody`. So may the caller's callbacks, which must not run on the
    // client's own thread.
    CompletableFuture.supplyAsync(reader::getBody, workers.pool)
      .thenCompose(stage -> stage)
      .whenCompleteAsync((value, error) -> {
        if (error == null) {
          result.complete(new Response<>(head, request, value));
        } else {
          fail(error);
        }
      }, workers.pool);
  }

  @Override
  int status(HttpResponse<Flow.Publisher<List<ByteBuffer>>> response) {
    return response.statusCode();
  }

  @Override
  List<String> headers(HttpResponse<Flow.Publisher<List<ByteBuffer>>> response) {
    return Layer.flatten(response.headers().map());
  }

  @Override
  Outcome.Failure failure(Exception error) {
    if (isConnectFailure(error) || error instanceof HttpConnectTimeoutException) {
      boolean mayBeRedirected = client.followRedirects() != HttpClient.Redirect.NEVER;
      return mayBeRedirected ? Outcome.Failure.CONNECT : Outcome.Failure.UNSENT;
    }
    return error instanceof HttpTimeoutException ? Outcome.Failure.TIMED_OUT : super.failure(error);
  }

  @Override
  void discard(HttpResponse<Flow.Publisher<List<ByteBuffer>>> response) {
    response.body().subscribe(
      new Flow.Subscriber<>() {
        @Override
        public void onSubscribe(Flow.Subscription subscription) {
          subscription.cancel();
        }

        @Override
        public void onNext(List<ByteBuffer> data) {}

        @Override
        public void onError(Throwable error) {}

        @Override
        public void onComplete() {}
      }
    );
  }

  /** Passes the body on, and ends the call with it. The lock keeps the timer's signal apart from the client's. */
  private final class Body implements Flow.Subscriber<List<ByteBuffer>>, Flow.Subscription {

    private final Flow.Subscriber<List<ByteBuffer>> reader;
    private final ReentrantLock lock = new ReentrantLock();
    private volatile Flow.Subscription source;
    private volatile Future<?> timer;
    private volatile boolean hasEnded;

    Body(Flow.Subscriber<List<ByteBuffer>> reader) {
      this.reader = reader;
    }

    @Override
    public void onSubscribe(Flow.Subscription subscription) {
      source = subscription;
      reader.onSubscribe(this);
      check();
    }

    private void check() {
      long left = Native.check(call, winner);
      if (left == Native.EXPIRED) {
        abort(failBody(Outcome.Failure.TIMED_OUT, null));
      } else if (left != Native.NO_LIMIT && !hasEnded) {
        timer = workers.schedule(this::check, left);
      }
    }

    <V> V abort(Throwable error) {
      if (error != null) {
        signal(true, () -> {
          reader.onError(asClientError(error));
          cancel();
        });
      }
      return null;
    }

    @Override
    public void request(long count) {
      GuardException late = handleRead();
      if (late == null) {
        source.request(count);
      }
      abort(late);
    }

    @Override
    public void cancel() {
      hasEnded = true;
      stopTimer();
      free();
      if (source != null) {
        source.cancel();
      }
    }

    @Override
    public void onNext(List<ByteBuffer> data) {
      handleData();
      signal(false, () -> reader.onNext(data));
      abort(handleRead());
    }

    @Override
    public void onError(Throwable error) {
      GuardException late = failBody(Outcome.Failure.TRANSPORT, error);
      signal(true, () -> reader.onError(late == null ? error : asClientError(late)));
    }

    @Override
    public void onComplete() {
      endBody(null, List.of());
      signal(true, reader::onComplete);
    }

    private void signal(boolean isLast, Runnable signal) {
      lock.lock();
      try {
        if (!hasEnded) {
          hasEnded = isLast;
          signal.run();
        }
      } finally {
        lock.unlock();
      }
      if (isLast) {
        stopTimer();
      }
    }

    private void stopTimer() {
      if (timer != null) {
        timer.cancel(false);
      }
    }
  }

  private record Response<T>(
    HttpResponse<?> head,
    HttpRequest original,
    T body
  ) implements HttpResponse<T>, HttpResponse.ResponseInfo {
    @Override
    public HttpRequest request() {
      return head.previousResponse().isEmpty() ? original : head.request();
    }

    @Override
    public Optional<HttpResponse<T>> previousResponse() {
      return head.previousResponse().map(previous -> new Response<>(previous, original, null));
    }

    @Override
    public int statusCode() {
      return head.statusCode();
    }

    @Override
    public HttpHeaders headers() {
      return head.headers();
    }

    @Override
    public Optional<SSLSession> sslSession() {
      return head.sslSession();
    }

    @Override
    public URI uri() {
      return head.uri();
    }

    @Override
    public HttpClient.Version version() {
      return head.version();
    }
  }
}
