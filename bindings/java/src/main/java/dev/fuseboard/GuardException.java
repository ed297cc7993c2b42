package dev.fuseboard;

import java.io.IOException;
import java.net.ConnectException;
import java.net.SocketTimeoutException;
import java.time.Duration;
import java.util.Optional;

/** A guard ended a call. It has no stack trace, so that refusing is cheap. */
public abstract sealed class GuardException
  extends RuntimeException
  permits CallTimeoutException, RefusedException
{

  private static final long serialVersionUID = 1;

  /** The resource. */
  private final String resource;

  /** The guard. */
  private final String guard;

  GuardException(String message, String resource, String guard, Throwable cause) {
    super(message, cause, true, false);
    this.resource = resource;
    this.guard = guard;
  }

  /** The exception that the rest of a reply describes, or null if it has no more. */
  static GuardException read(Native.Reply reply, Throwable cause) {
    if (!reply.hasMore()) {
      return null;
    }
    String message = reply.text(),
      resource = reply.text(),
      guard = reply.text(),
      nanos = reply.text();
    Duration time = nanos == null ? null : Duration.ofNanos(Long.parseLong(nanos));
    return guard.equals("timeout")
      ? new CallTimeoutException(message, resource, time, reply.flag(), cause)
      : new RefusedException(message, resource, guard, time, reply.flag(), cause);
  }

  /** {@return the resource that the call was for} */
  public String resource() {
    return resource;
  }

  /**
   * {@return {@code breaker_open}, {@code throttle}, {@code key_limit}, {@code rate_limit}, {@code injected},
   * {@code bulkhead} or {@code timeout}}
   */
  public String guard() {
    return guard;
  }

  /** {@return when another call may pass, if the guard knows} */
  public Optional<Duration> retryAfter() {
    return Optional.empty();
  }

  /** The same, as the exception that an HTTP client would throw. */
  IOException toIoException() {
    IOException error =
      this instanceof RefusedException
        ? new ConnectException(getMessage())
        : new SocketTimeoutException(getMessage());
    error.initCause(this);
    return error;
  }
}
