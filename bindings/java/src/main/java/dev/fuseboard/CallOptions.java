package dev.fuseboard;

import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.Executor;
import java.util.function.Function;
import java.util.function.Supplier;

/** A guard with options for its calls. It is immutable, so keep it and share it. {@link Guard#options} makes it. */
public final class CallOptions {

  private final Guard guard;
  private final Classifier classifier;
  private final Priority priority;
  private final String key;
  private final Integer cost;
  private final Duration deadline;
  private final Executor executor;

  CallOptions(Guard guard) {
    this(guard, null, null, null, null, null, null);
  }

  private CallOptions(
    Guard guard,
    Classifier classifier,
    Priority priority,
    String key,
    Integer cost,
    Duration deadline,
    Executor executor
  ) {
    this.guard = guard;
    this.classifier = classifier;
    this.priority = priority;
    this.key = key;
    this.cost = cost;
    this.deadline = deadline;
    this.executor = executor;
  }

  static int checkCost(int tokens) {
    if (tokens < 0) {
      throw new IllegalArgumentException("a cost cannot be negative, but is " + tokens);
    }
    return tokens;
  }

  /**
   * {@return the same, with a classifier}
   *
   * @param classifier says what each attempt counts as
   */
  public CallOptions classify(Classifier classifier) {
    Objects.requireNonNull(classifier, "classifier");
    return new CallOptions(guard, classifier, priority, key, cost, deadline, executor);
  }

  /**
   * {@return the same, at a priority}
   *
   * @param priority stands in place of the context's and the policy's
   */
  public CallOptions priority(Priority priority) {
    Objects.requireNonNull(priority, "priority");
    return new CallOptions(guard, classifier, priority, key, cost, deadline, executor);
  }

  /**
   * {@return the same, with a key}
   *
   * @param key whose {@code key_limit} a call counts against, such as a tenant's name
   */
  public CallOptions key(String key) {
    Objects.requireNonNull(key, "key");
    return new CallOptions(guard, classifier, priority, key, cost, deadline, executor);
  }

  /**
   * {@return the same, with a cost}
   *
   * @param tokens what each attempt takes from the limits, in place of 1
   */
  public CallOptions cost(int tokens) {
    return new CallOptions(guard, classifier, priority, key, checkCost(tokens), deadline, executor);
  }

  /**
   * {@return the same, with a deadline} The shortest of this, the context's and the policy's holds.
   *
   * @param limit the time that each call has in all
   */
  public CallOptions deadline(Duration limit) {
    Objects.requireNonNull(limit, "limit");
    return new CallOptions(guard, classifier, priority, key, cost, limit, executor);
  }

  /**
   * {@return the same, with blocking work on the agent's own threads} A timeout then frees the caller and
   * interrupts the work, and a repeatable call may be hedged.
   */
  public CallOptions isolated() {
    return isolated(guard.workers.pool);
  }

  /**
   * {@return the same as {@link #isolated()}, on other threads}
   *
   * @param executor runs each attempt; one that it rejects is not a failure of the resource
   */
  public CallOptions isolated(Executor executor) {
    Objects.requireNonNull(executor, "executor");
    return new CallOptions(guard, classifier, priority, key, cost, deadline, executor);
  }

  /**
   * {@return the same, with a fallback} This comes last. It does not run for an interrupt or a cancellation.
   *
   * @param <T> the calls' result
   * @param fallback gives the result of a call that would throw an exception
   */
  public <T> WithFallback<T> fallback(Function<Exception, ? extends T> fallback) {
    Objects.requireNonNull(fallback, "fallback");
    return new WithFallback<>(this, fallback);
  }

  /**
   * {@return the result, as from {@link Guard#call}}
   *
   * @param <T> the result
   * @param <E> what the work throws
   * @param work runs at most once
   * @throws E if it does
   */
  public <T, E extends Exception> T call(Work<T, E> work) throws E {
    return run(false, work);
  }

  /**
   * {@return the result, as from {@link Guard#callRepeatable}}
   *
   * @param <T> the result
   * @param <E> what the work throws
   * @param work may run again
   * @throws E if its last attempt does
   */
  public <T, E extends Exception> T callRepeatable(Work<T, E> work) throws E {
    return run(true, work);
  }

  /**
   * {@return the result, as from {@link Guard#callAsync}}
   *
   * @param <T> the result
   * @param work starts the one attempt
   */
  public <T> CompletableFuture<T> callAsync(Supplier<? extends CompletionStage<T>> work) {
    return runAsync(false, work);
  }

  /**
   * {@return the result, as from {@link Guard#callRepeatableAsync}}
   *
   * @param <T> the result
   * @param work starts each attempt
   */
  public <T> CompletableFuture<T> callRepeatableAsync(Supplier<? extends CompletionStage<T>> work) {
    return runAsync(true, work);
  }

  /** {@return a permit, as from {@link Guard#acquire}} */
  public Permit acquire() {
    return new Permit(new OwnedJob<>(begin(guard.newCall(), false, true, false), null));
  }

  <T, E extends Exception> T run(boolean repeatable, Work<T, E> work) throws E {
    Objects.requireNonNull(work, "work");
    if (executor != null) {
      long call = begin(guard.newCall(), repeatable, true, true);
      return new IsolatedCall<>(call, classifier, executor, work).run(guard.workers);
    }
    boolean hasFields =
      priority != null ||
      key != null ||
      cost != null ||
      deadline != null ||
      CallContext.isInScope();
    if (!hasFields && classifier == null) {
      return guard.runPlain(repeatable, work);
    }
    long call = guard.takeCall();
    try {
      if (hasFields) {
        begin(call, repeatable, false, false);
      } else {
        Native.begin(call, repeatable);
      }
      return Blocking.run(new Job<>(call, classifier), attempt -> work.run());
    } finally {
      guard.returnCall(call);
    }
  }

  <T> CompletableFuture<T> runAsync(
    boolean repeatable,
    Supplier<? extends CompletionStage<T>> work
  ) {
    Objects.requireNonNull(work, "work");
    var job = new OwnedJob<T>(begin(guard.newCall(), repeatable, true, false), classifier);
    return AsyncCall.run(job, guard.workers, attempt -> work.get());
  }

  private long begin(long call, boolean repeatable, boolean cancellable, boolean needsThread) {
    Native.invoke(
      call,
      "call.begin",
      repeatable,
      cancellable,
      needsThread,
      fields(priority, deadline, key, cost)
    );
    return call;
  }

  /** A call's own options with what it inherits, as {@code calls.rs} reads them. */
  static List<Object> fields(Priority own, Duration deadline, String key, Integer cost) {
    CallContext context = CallContext.current();
    Priority priority = own != null ? own : context.priority().orElse(null);
    long left = Math.min(
      context.nanosLeft(),
      deadline == null ? Native.NO_LIMIT : Native.nanos(deadline)
    );
    return Arrays.asList(
      priority == null ? null : priority.text(),
      left == Native.NO_LIMIT ? null : left,
      key,
      cost
    );
  }
}
