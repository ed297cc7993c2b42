package dev.fuseboard;

import jakarta.servlet.AsyncEvent;
import jakarta.servlet.AsyncListener;
import jakarta.servlet.DispatcherType;
import jakarta.servlet.Filter;
import jakarta.servlet.FilterChain;
import jakarta.servlet.ServletException;
import jakarta.servlet.ServletRequest;
import jakarta.servlet.ServletResponse;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletRequestWrapper;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import java.util.Locale;
import java.util.Objects;
import java.util.function.Function;
import java.util.function.ToIntFunction;

/**
 * Sheds load in a servlet container, and gives each request its {@link CallContext}. It is immutable.
 *
 * <p>It answers the requests that its guard refuses, and those whose handler throws a {@link GuardException}. A
 * handler that passes its timeout counts as one, and is not cut short.
 */
public final class GuardFilter implements Filter {

  private final Layer layer;
  private final Function<HttpServletRequest, String> key;
  private final ToIntFunction<HttpServletRequest> cost;

  /**
   * A filter with the default options.
   *
   * @param guard the guard
   */
  public GuardFilter(Guard guard) {
    this(guard, LayerOptions.defaults());
  }

  /**
   * A filter.
   *
   * @param guard the guard
   * @param options the options
   */
  public GuardFilter(Guard guard, LayerOptions options) {
    this(new Layer(guard, false, true, options), null, null);
  }

  private GuardFilter(
    Layer layer,
    Function<HttpServletRequest, String> key,
    ToIntFunction<HttpServletRequest> cost
  ) {
    this.layer = layer;
    this.key = key;
    this.cost = cost;
  }

  /**
   * {@return the same, with keys} Requests without a key share one.
   *
   * @param key says whose {@code key_limit} a request counts against
   */
  public GuardFilter keyBy(Function<HttpServletRequest, String> key) {
    Objects.requireNonNull(key, "key");
    return new GuardFilter(layer, key, cost);
  }

  /**
   * {@return the same, with costs}
   *
   * @param cost says how many tokens a request takes
   */
  public GuardFilter costBy(ToIntFunction<HttpServletRequest> cost) {
    Objects.requireNonNull(cost, "cost");
    return new GuardFilter(layer, key, cost);
  }

  @Override
  public void doFilter(ServletRequest request, ServletResponse response, FilterChain chain)
    throws IOException, ServletException {
    if (
      request.getDispatcherType() == DispatcherType.REQUEST &&
      request instanceof HttpServletRequest http &&
      response instanceof HttpServletResponse answer
    ) {
      new Served(http, answer).serve(chain);
    } else {
      chain.doFilter(request, response);
    }
  }

  private long begin(HttpServletRequest request) {
    var headers = new ArrayList<String>();
    for (String name : Collections.list(request.getHeaderNames())) {
      Collections.list(request.getHeaders(name)).forEach(value ->
        headers.addAll(List.of(name, value))
      );
    }
    boolean hasUpload =
      request.getContentLengthLong() > 0 || request.getHeader("transfer-encoding") != null;
    String ownKey = key == null ? null : Objects.requireNonNullElse(key.apply(request), "");
    Integer ownCost = cost == null ? null : CallOptions.checkCost(cost.applyAsInt(request));
    return layer.begin(request.getMethod(), headers, hasUpload, null, ownKey, ownCost);
  }

  private static GuardException guardCause(Throwable error) {
    Throwable cause = error;
    for (
      int depth = 0;
      depth < 10 && cause != null && !(cause instanceof GuardException);
      depth++
    ) {
      cause = cause.getCause();
    }
    return cause instanceof GuardException found ? found : null;
  }

  private final class Served extends Exchange<HttpServletResponse> implements AsyncListener {

    private final HttpServletRequest request;
    private final HttpServletResponse response;
    private int attempt;

    Served(HttpServletRequest request, HttpServletResponse response) {
      super(begin(request));
      this.request = request;
      this.response = response;
    }

    void serve(FilterChain chain) throws IOException, ServletException {
      boolean isAsync = false;
      try {
        attempt = Blocking.admit(this);
        CallContext.Scope scope = handlerContext(attempt).open();
        try {
          chain.doFilter(new WithoutHeaders(request, droppedHeaders()), response);
        } finally {
          scope.close();
        }
        isAsync = request.isAsyncStarted();
        if (isAsync) {
          request.getAsyncContext().addListener(this);
        } else {
          end();
        }
      } catch (IOException | ServletException | RuntimeException error) {
        GuardException stop = guardCause(error);
        if (stop == null || response.isCommitted()) {
          // The container's own `IOException` says that the client has gone.
          boolean isClients =
            error instanceof IOException &&
            error.getClass().getName().matches(".*(ClientAbort|Eof)Exception");
          report(
            "call.report",
            attempt,
            isClients ? Outcome.ignored() : Outcome.failure(error),
            List.of(),
            null
          );
          throw error;
        }
        answer(stop);
        end();
      } finally {
        if (!isAsync) {
          free();
        }
      }
    }

    private void answer(GuardException error) throws IOException {
      Native.Reply answer = Native.invoke(
        0,
        "http_answer",
        error.guard(),
        error.retryAfter().orElse(null),
        error.getMessage()
      );
      if (attempt != 0) {
        // A request that was shed keeps the headers of earlier filters, such as those for CORS.
        response.reset();
      }
      response.setStatus((int) answer.number());
      String body = answer.text();
      answer.forEachPair(response::setHeader);
      response.getOutputStream().write(body.getBytes(StandardCharsets.UTF_8));
    }

    private void end() {
      if (attempt != 0) {
        report("call.report", attempt, Outcome.ofStatus(status(response)), headers(response), null);
      }
      free();
    }

    @Override
    int status(HttpServletResponse answer) {
      return answer.getStatus();
    }

    @Override
    List<String> headers(HttpServletResponse answer) {
      return answer
        .getHeaderNames()
        .stream()
        .flatMap(name -> List.of(name, answer.getHeader(name)).stream())
        .toList();
    }

    @Override
    public void onComplete(AsyncEvent event) {
      end();
    }

    @Override
    public void onStartAsync(AsyncEvent event) {
      event.getAsyncContext().addListener(this);
    }

    @Override
    public void onTimeout(AsyncEvent event) {}

    @Override
    public void onError(AsyncEvent event) {}
  }

  /** Hides the headers that were not accepted, so that a handler does not send them on as its own. */
  private static final class WithoutHeaders extends HttpServletRequestWrapper {

    private final List<String> dropped;

    WithoutHeaders(HttpServletRequest request, List<String> dropped) {
      super(request);
      this.dropped = dropped;
    }

    private boolean isDropped(String name) {
      return dropped.contains(name.toLowerCase(Locale.ROOT));
    }

    @Override
    public String getHeader(String name) {
      return isDropped(name) ? null : super.getHeader(name);
    }

    @Override
    public Enumeration<String> getHeaders(String name) {
      return isDropped(name) ? Collections.emptyEnumeration() : super.getHeaders(name);
    }

    @Override
    public Enumeration<String> getHeaderNames() {
      List<String> names = Collections.list(super.getHeaderNames());
      names.removeIf(this::isDropped);
      return Collections.enumeration(names);
    }
  }
}
