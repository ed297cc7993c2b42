package dev.fuseboard;

import java.lang.ref.Reference;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.function.Supplier;

/**
 * Guards the calls to one resource, under whatever policy covers it now. Any number of threads may share it.
 *
 * <p>A call throws {@link RefusedException} if a guard says no. Its own exception passes unchanged. If its thread
 * is interrupted while it waits, it throws {@link java.util.concurrent.CancellationException}, and the thread
 * stays interrupted.
 */
public final class Guard {

  private static final int STRIPES = 16;

  /** The longs in two cache lines. */
  private static final int STRIDE = 16;

  final Agent agent;
  final Workers workers;
  private final long handle;
  private final String name;
  private final CallOptions options = new CallOptions(this);

  /** Native calls that are not in use, so that a thread need not make one. Zero is none. */
  private final AtomicLongArray spare = new AtomicLongArray((STRIPES + 1) * STRIDE);

  Guard(Agent agent, Native.Reply made) {
    this.agent = agent;
    workers = agent.workers;
    handle = Cleanup.own(this, made);
    name = invoke("name").text();
    AtomicLongArray calls = spare;
    Cleanup.register(this, () -> {
      for (int at = 0; at < calls.length(); at += STRIDE) {
        Native.free(calls.getAndSet(at, 0));
      }
    });
  }

  /**
   * Runs work at most once, whatever the policy says. It cannot be cut short, unless it is {@linkplain
   * CallOptions#isolated() isolated}: past its timeout it counts as one, and its result stands.
   *
   * @param <T> the result
   * @param <E> what the work throws
   * @param work the work
   * @return its result
   * @throws E if it does
   */
  public <T, E extends Exception> T call(Work<T, E> work) throws E {
    return run(false, work);
  }

  /**
   * Like {@link #call}, for work that is safe to run twice, so that the policy's retry applies.
   *
   * @param <T> the result
   * @param <E> what the work throws
   * @param work the work
   * @return its result
   * @throws E if its last attempt does
   */
  public <T, E extends Exception> T callRepeatable(Work<T, E> work) throws E {
    return run(true, work);
  }

  /**
   * Starts work at most once, and never blocks. A timeout cancels its future, and so does cancelling the result.
   *
   * @param <T> the result
   * @param work starts the attempt
   * @return its result
   */
  public <T> CompletableFuture<T> callAsync(Supplier<? extends CompletionStage<T>> work) {
    return options.runAsync(false, work);
  }

  /**
   * Like {@link #callAsync}, for work that is safe to run twice, so that the policy's retry and hedge apply.
   *
   * @param <T> the result
   * @param work starts each attempt
   * @return its result
   */
  public <T> CompletableFuture<T> callRepeatableAsync(Supplier<? extends CompletionStage<T>> work) {
    return options.runAsync(true, work);
  }

  /** {@return a permit for one attempt, after any wait for a token or a slot} */
  public Permit acquire() {
    return options.acquire();
  }

  /** {@return a builder of calls with a fallback, a classifier, a priority, a key, a cost or a deadline} */
  public CallOptions options() {
    return options;
  }

  /** {@return the resource's name} */
  public String name() {
    return name;
  }

  /** {@return the state of the breaker or the throttle} */
  public State state() {
    return State.of(invoke("state").text());
  }

  /** {@return whether a fleet limit is running without the server} */
  public boolean isDegraded() {
    return invoke("is_degraded").flag();
  }

  /**
   * Forces the breaker in this process, whatever the server says.
   *
   * @param state {@link State#FORCED_OPEN} or {@link State#DISABLED}, or null to stop
   */
  public void setOverride(State state) {
    if (state != null && state != State.FORCED_OPEN && state != State.DISABLED) {
      throw new IllegalArgumentException(
        "an override is FORCED_OPEN, DISABLED or null, not " + state
      );
    }
    invoke("override", state == null ? null : state == State.FORCED_OPEN);
  }

  @Override
  public String toString() {
    return "Guard[" + name + "]";
  }

  private <T, E extends Exception> T run(boolean repeatable, Work<T, E> work) throws E {
    Objects.requireNonNull(work, "work");
    return CallContext.isInScope() ? options.run(repeatable, work) : runPlain(repeatable, work);
  }

  /** Runs a call without options or a context. One that has no limit and works at once allocates nothing. */
  <T, E extends Exception> T runPlain(boolean repeatable, Work<T, E> work) throws E {
    long call = takeCall();
    try {
      if (!Native.begin(call, repeatable)) {
        return goOn(call, work, null);
      }
      T value;
      try {
        value = work.run();
      } catch (Throwable error) {
        return goOn(call, work, error);
      }
      if (Native.succeed(call)) {
        Notices.deliver();
      }
      return value;
    } finally {
      returnCall(call);
    }
  }

  /** Takes the long way. {@code thrown} is from a first attempt that has already run, or null. */
  private static <T, E extends Exception> T goOn(long call, Work<T, E> work, Throwable thrown)
    throws E {
    return Blocking.<T, E>run(new Job<>(call, null), attempt -> {
      if (attempt == 1 && thrown != null) {
        throw Blocking.<E>rethrow(thrown);
      }
      return work.run();
    });
  }

  long newCall() {
    return invoke("call").number();
  }

  long takeCall() {
    long call = spare.getAndSet(stripe(), 0);
    return call != 0 ? call : newCall();
  }

  void returnCall(long call) {
    if (!spare.compareAndSet(stripe(), 0, call)) {
      Native.free(call);
    }
    Reference.reachabilityFence(this);
  }

  @SuppressWarnings("deprecation") // JDK 17 has no `threadId`.
  private static int stripe() {
    return (((int) Thread.currentThread().getId() & (STRIPES - 1)) + 1) * STRIDE;
  }

  private Native.Reply invoke(String operation, Object... values) {
    try {
      return Native.invoke(handle, operation, values);
    } finally {
      Reference.reachabilityFence(this);
      Notices.deliver();
    }
  }
}
