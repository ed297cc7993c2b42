package dev.fuseboard;

import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;

/**
 * A blocking call whose attempts run on other threads, so that a timeout frees its caller. An attempt keeps its
 * bulkhead slot until it really ends.
 */
final class IsolatedCall<T, E extends Exception> extends Job<T> {

  private final Executor executor;
  private final Work<T, E> work;

  /** The driver, and each attempt that has not ended. The last of them frees the call. */
  private final AtomicInteger holders = new AtomicInteger(1);

  IsolatedCall(long call, Classifier classifier, Executor executor, Work<T, E> work) {
    super(call, classifier);
    this.executor = executor;
    this.work = work;
  }

  T run(Workers workers) throws E {
    CompletableFuture<T> result = AsyncCall.run(this, workers, this::start);
    try {
      return result.get();
    } catch (InterruptedException error) {
      result.cancel(true);
      throw Blocking.interrupted(error);
    } catch (ExecutionException error) {
      Throwable cause = error.getCause();
      throw Blocking.<E>rethrow(cause instanceof Thrown thrown ? thrown.error : cause);
    }
  }

  @Override
  boolean reportError(int attempt, Exception error) {
    if (!(error instanceof Thrown thrown)) {
      return super.reportError(attempt, error);
    }
    return thrown.isLocal
      ? report("call.report", attempt, Outcome.ignored(), List.of(), thrown.error)
      : super.reportError(attempt, thrown.error);
  }

  private CompletableFuture<T> start(int attempt) {
    Native.invoke(call, "call.keep_slot", attempt);
    holders.incrementAndGet();
    CallContext context = CallContext.current();
    var result = new CompletableFuture<T>();
    // Whoever sets this frees the slot: the work, or else its cancellation before it began.
    var isClaimed = new AtomicBoolean();
    Runnable attemptWork = () -> {
      if (!isClaimed.compareAndSet(false, true)) {
        return;
      }
      T value;
      try {
        value = context.call(work);
      } catch (Exception | Error error) {
        release(attempt, false);
        result.completeExceptionally(
          error instanceof Exception exception
            ? new Thrown(exception, exception instanceof InterruptedException)
            : error
        );
        return;
      }
      release(attempt, true);
      result.complete(value);
    };
    var task = new FutureTask<Void>(attemptWork, null);
    result.whenComplete((value, error) -> {
      if (result.isCancelled()) {
        task.cancel(true);
      }
      if (isClaimed.compareAndSet(false, true)) {
        release(attempt, false);
      }
    });
    try {
      executor.execute(task);
    } catch (RuntimeException error) {
      result.completeExceptionally(new Thrown(error, true));
    }
    return result;
  }

  private void release(int attempt, boolean succeeded) {
    Native.invoke(call, "call.release_slot", attempt, succeeded);
    leave();
  }

  @Override
  void close() {
    super.close();
    leave();
  }

  private void leave() {
    if (holders.decrementAndGet() == 0) {
      Native.free(call);
    }
    Notices.deliver();
  }

  /** Carries an exception through futures, which would unwrap an {@link ExecutionException} and its like. */
  private static final class Thrown extends Exception {

    private static final long serialVersionUID = 1;

    final Exception error;

    /** The executor refused the work or interrupted it, which says nothing about the dependency. */
    final boolean isLocal;

    Thrown(Exception error, boolean isLocal) {
      super(null, null, false, false);
      this.error = error;
      this.isLocal = isLocal;
    }
  }
}
