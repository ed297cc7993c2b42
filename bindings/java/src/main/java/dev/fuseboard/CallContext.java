package dev.fuseboard;

import java.time.Duration;
import java.util.Objects;
import java.util.Optional;

/**
 * The priority and the deadline that a thread's calls inherit. It is immutable.
 *
 * <p>{@link GuardFilter} and {@link GrpcServerGuard} put one in scope for each request, and a guard does for
 * each attempt that has a time limit. Another thread starts with none, so {@link #open} it there for work that
 * the caller waits for.
 */
public final class CallContext {

  private static final CallContext EMPTY = new CallContext(null, null);
  private static final ThreadLocal<CallContext> CURRENT = new ThreadLocal<>();

  private final Priority priority;

  /** By {@link System#nanoTime}. */
  private final Long deadline;

  private CallContext(Priority priority, Long deadline) {
    this.priority = priority;
    this.deadline = deadline;
  }

  /** {@return one that leaves everything to the policy} */
  public static CallContext empty() {
    return EMPTY;
  }

  /** {@return the one in scope, or an empty one} */
  public static CallContext current() {
    CallContext current = CURRENT.get();
    return current == null ? EMPTY : current;
  }

  static boolean isInScope() {
    return CURRENT.get() != null;
  }

  /**
   * {@return the same, at another priority}
   *
   * @param priority that priority
   */
  public CallContext withPriority(Priority priority) {
    Objects.requireNonNull(priority, "priority");
    return new CallContext(priority, deadline);
  }

  /**
   * {@return the same, with a deadline} An earlier one stays.
   *
   * @param limit the time from now
   */
  public CallContext withDeadline(Duration limit) {
    return within(Native.nanos(limit));
  }

  CallContext within(long nanos) {
    return nanos >= nanosLeft() ? this : new CallContext(priority, System.nanoTime() + nanos);
  }

  /** {@return its priority; without one, each call has that of its policy} */
  public Optional<Priority> priority() {
    return Optional.ofNullable(priority);
  }

  /** {@return the time until its deadline} A blocking call should give this to its client as a timeout. */
  public Optional<Duration> timeLeft() {
    return Optional.ofNullable(deadline == null ? null : Duration.ofNanos(nanosLeft()));
  }

  long nanosLeft() {
    return deadline == null ? Native.NO_LIMIT : Math.max(0, deadline - System.nanoTime());
  }

  /** {@return a scope in which this is the thread's context, until it is closed} */
  public Scope open() {
    CallContext outer = CURRENT.get();
    CURRENT.set(this == EMPTY ? null : this);
    return () -> CURRENT.set(outer);
  }

  /**
   * {@return the result of work that runs with this as the thread's context}
   *
   * @param <T> the result
   * @param <E> what the work throws
   * @param work the work
   * @throws E if it does
   */
  public <T, E extends Exception> T call(Work<T, E> work) throws E {
    Scope scope = open();
    try {
      return work.run();
    } finally {
      scope.close();
    }
  }

  /** Puts the earlier context back when it is closed. */
  public interface Scope extends AutoCloseable {
    @Override
    void close();
  }
}
