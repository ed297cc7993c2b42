package dev.fuseboard;

import java.io.FilterInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.InterruptedIOException;
import java.net.ConnectException;
import java.net.NoRouteToHostException;
import java.net.UnknownHostException;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.CancellationException;
import java.util.function.BiConsumer;
import java.util.function.Consumer;
import javax.net.ssl.SSLHandshakeException;
import javax.net.ssl.SSLPeerUnverifiedException;

/**
 * The call of one request. After a good response, it lasts until the body ends. It names nothing from
 * {@code java.net.http}, which an application on the module path may lack.
 */
abstract class Exchange<T> extends OwnedJob<T> {

  private volatile boolean hasResponse;

  /** The attempt that gave the response. */
  volatile int winner;

  Exchange(long call) {
    super(call, null);
  }

  abstract int status(T response);

  /** Names and values in turn. */
  abstract List<String> headers(T response);

  /** What an exception of the client says about the request. */
  Outcome.Failure failure(Exception error) {
    if (isConnectFailure(error)) {
      return Outcome.Failure.UNSENT;
    }
    return error instanceof InterruptedIOException
      ? Outcome.Failure.TIMED_OUT
      : error instanceof IOException
        ? Outcome.Failure.TRANSPORT
        : Outcome.Failure.LOCAL;
  }

  static boolean isConnectFailure(Exception error) {
    return (
      error instanceof ConnectException ||
      error instanceof UnknownHostException ||
      error instanceof NoRouteToHostException ||
      error instanceof SSLHandshakeException ||
      error instanceof SSLPeerUnverifiedException
    );
  }

  /** Whether this process has run out of something. Java gives the system's error only as text. */
  private static boolean isExhaustion(Throwable error) {
    Throwable cause = error;
    for (int depth = 0; depth < 10 && cause != null; depth++, cause = cause.getCause()) {
      String text = String.valueOf(cause.getMessage());
      if (text.contains("Too many open files") || text.contains("No buffer space")) {
        return true;
      }
    }
    return false;
  }

  @Override
  CallContext context(CallContext outer, int attempt) {
    return outer;
  }

  /** The headers to take off the request, in lower case. */
  final List<String> droppedHeaders() {
    return Native.invoke(call, "call.dropped_headers").rest();
  }

  /** Gives a request the headers of an attempt. */
  final void prepare(int attempt, Consumer<String> remove, BiConsumer<String, String> add) {
    droppedHeaders().forEach(remove);
    Native.invoke(call, "call.added_headers", attempt).forEachPair(add);
  }

  /** A client's timeout for an attempt in milliseconds, where zero is none. */
  final int limit(int attempt, long own) {
    long nanos = Native.left(call, attempt);
    long left = nanos == Native.NO_LIMIT ? own : Math.max(1, (nanos + 999_999) / 1_000_000);
    return (int) Math.min(own > 0 ? Math.min(own, left) : left, Integer.MAX_VALUE);
  }

  /** What the handler of a request that is served passes on. */
  final CallContext handlerContext(int attempt) {
    String priority = Native.invoke(call, "call.priority").text();
    CallContext context = CallContext.current().within(Native.left(call, attempt));
    return priority == null
      ? context
      : context.withPriority(Priority.valueOf(priority.toUpperCase(Locale.ROOT)));
  }

  @Override
  boolean reportValue(int attempt, T response) {
    return reportHead(attempt, Outcome.ofStatus(status(response)), headers(response));
  }

  final boolean reportHead(int attempt, Outcome outcome, List<String> headers) {
    winner = attempt;
    hasResponse = report("call.report_head", attempt, outcome, headers, null);
    return hasResponse;
  }

  /** Throws the timeout, if that is why the call is done. */
  @Override
  boolean reportError(int attempt, Exception error) {
    Outcome.Failure failure = isExhaustion(error) ? Outcome.Failure.LOCAL : failure(error);
    boolean isDone = report("call.report", attempt, Outcome.of(failure), List.of(), error);
    if (isDone && timeout != null) {
      throw timeout;
    }
    return isDone;
  }

  @Override
  void close() {
    Native.close(call);
    if (!hasResponse) {
      free();
    }
    Notices.deliver();
  }

  /** Notes that the body's reader is about to wait. Gives the timeout if that has passed, or else null. */
  final GuardException handleRead() {
    return GuardException.read(Native.invoke(call, "call.handle_read"), null);
  }

  final void handleData() {
    Native.invoke(call, "call.handle_data");
  }

  /** Ends the body well, or for gRPC with this final status. */
  final void endBody(Integer code, List<String> metadata) {
    Native.invoke(call, "call.end_body", code, metadata);
    free();
  }

  /** Ends the body with a failure. Gives the timeout if that is the cause, or else null. */
  final GuardException failBody(Outcome.Failure failure, Throwable cause) {
    GuardException late = GuardException.read(
      Native.invoke(call, "call.fail_body", failure.text()),
      cause
    );
    free();
    return late;
  }

  /** Makes a blocking client's attempts, and throws a refusal or a timeout as that client would. */
  final <E extends Exception> T send(Blocking.Start<T, E> start) throws E, IOException {
    try {
      return Blocking.run(this, start);
    } catch (GuardException error) {
      throw error.toIoException();
    } catch (CancellationException error) {
      throw (IOException) new InterruptedIOException(error.getMessage()).initCause(error);
    }
  }

  /** A response's body, with which the call ends. */
  final InputStream follow(InputStream body) {
    return new FilterInputStream(body) {
      @Override
      public int read() throws IOException {
        byte[] one = new byte[1];
        return read(one, 0, 1) < 0 ? -1 : one[0] & 0xff;
      }

      @Override
      public int read(byte[] buffer, int offset, int length) throws IOException {
        GuardException late = handleRead();
        try {
          if (late == null) {
            int count = in.read(buffer, offset, length);
            if (count < 0) {
              endBody(null, List.of());
            } else {
              handleData();
            }
            return count;
          }
        } catch (IOException error) {
          late = failBody(
            error instanceof InterruptedIOException
              ? Outcome.Failure.TIMED_OUT
              : Outcome.Failure.TRANSPORT,
            error
          );
          if (late == null) {
            throw error;
          }
        }
        free();
        throw late.toIoException();
      }

      @Override
      public void close() throws IOException {
        free();
        in.close();
      }
    };
  }
}
