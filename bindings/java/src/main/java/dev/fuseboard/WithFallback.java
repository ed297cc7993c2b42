package dev.fuseboard;

import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.function.Function;
import java.util.function.Supplier;

/**
 * A guard with options and a fallback. It is immutable. {@link CallOptions#fallback} makes it.
 *
 * @param <T> the calls' result
 */
public final class WithFallback<T> {

  private final CallOptions options;
  private final Function<Exception, ? extends T> fallback;

  WithFallback(CallOptions options, Function<Exception, ? extends T> fallback) {
    this.options = options;
    this.fallback = fallback;
  }

  /**
   * {@return the work's result, or else the fallback's}
   *
   * @param work runs at most once
   */
  public T call(Work<T, ?> work) {
    return run(false, work);
  }

  /**
   * {@return the work's result, or else the fallback's}
   *
   * @param work may run again
   */
  public T callRepeatable(Work<T, ?> work) {
    return run(true, work);
  }

  /**
   * {@return the work's result, or else the fallback's}
   *
   * @param work starts the one attempt
   */
  public CompletableFuture<T> callAsync(Supplier<? extends CompletionStage<T>> work) {
    return recover(options.runAsync(false, work), error ->
      CompletableFuture.completedFuture(fallback.apply(error))
    );
  }

  /**
   * {@return the work's result, or else the fallback's}
   *
   * @param work starts each attempt
   */
  public CompletableFuture<T> callRepeatableAsync(Supplier<? extends CompletionStage<T>> work) {
    return recover(options.runAsync(true, work), error ->
      CompletableFuture.completedFuture(fallback.apply(error))
    );
  }

  private T run(boolean repeatable, Work<T, ?> work) {
    Objects.requireNonNull(work, "work");
    try {
      return options.run(repeatable, work);
    } catch (Exception error) {
      if (!Blocking.isInterrupt(error)) {
        return fallback.apply(error);
      }
      throw Blocking.interrupted(error);
    }
  }

  /** Cancelling the result cancels the call. */
  static <T> CompletableFuture<T> recover(
    CompletableFuture<T> call,
    Function<Exception, CompletionStage<T>> fallback
  ) {
    var result = new CompletableFuture<T>();
    call
      .exceptionallyCompose(error ->
        !result.isDone() && AsyncCall.unwrap(error) instanceof Exception cause
          ? fallback.apply(cause)
          : CompletableFuture.failedFuture(error)
      )
      .whenComplete((value, error) -> {
        if (error == null) {
          result.complete(value);
        } else {
          result.completeExceptionally(AsyncCall.unwrap(error));
        }
      });
    result.whenComplete((value, error) -> call.cancel(true));
    return result;
  }
}
