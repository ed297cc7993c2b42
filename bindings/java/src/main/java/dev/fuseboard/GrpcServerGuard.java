package dev.fuseboard;

import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.ForwardingServerCall.SimpleForwardingServerCall;
import io.grpc.Metadata;
import io.grpc.ServerCall;
import io.grpc.ServerCallHandler;
import io.grpc.ServerInterceptor;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import java.util.Objects;
import java.util.concurrent.Future;
import java.util.function.Function;
import java.util.function.ToIntFunction;

/**
 * Sheds load in a gRPC server, and gives each handler its {@link CallContext}. It is immutable.
 *
 * <p>At the timeout it answers {@code DEADLINE_EXCEEDED}, and cancels the handler's gRPC context. A call that waits
 * for a token or a slot holds a thread of the server's executor.
 */
public final class GrpcServerGuard implements ServerInterceptor {

  private final Layer layer;
  private final Function<Metadata, String> key;
  private final ToIntFunction<Metadata> cost;

  /**
   * An interceptor with the default options.
   *
   * @param guard the guard
   */
  public GrpcServerGuard(Guard guard) {
    this(guard, LayerOptions.defaults());
  }

  /**
   * An interceptor.
   *
   * @param guard the guard
   * @param options the options
   */
  public GrpcServerGuard(Guard guard, LayerOptions options) {
    this(new Layer(guard, true, true, options), null, null);
  }

  private GrpcServerGuard(
    Layer layer,
    Function<Metadata, String> key,
    ToIntFunction<Metadata> cost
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
  public GrpcServerGuard keyBy(Function<Metadata, String> key) {
    Objects.requireNonNull(key, "key");
    return new GrpcServerGuard(layer, key, cost);
  }

  /**
   * {@return the same, with costs}
   *
   * @param cost says how many tokens a request takes
   */
  public GrpcServerGuard costBy(ToIntFunction<Metadata> cost) {
    Objects.requireNonNull(cost, "cost");
    return new GrpcServerGuard(layer, key, cost);
  }

  @Override
  public <Q, R> ServerCall.Listener<Q> interceptCall(
    ServerCall<Q, R> call,
    Metadata headers,
    ServerCallHandler<Q, R> next
  ) {
    Deadline deadline = Context.current().getDeadline();
    String ownKey = key == null ? null : Objects.requireNonNullElse(key.apply(headers), "");
    Integer ownCost = cost == null ? null : CallOptions.checkCost(cost.applyAsInt(headers));
    var exchange = new GrpcExchange<Void>(
      layer,
      call.getMethodDescriptor(),
      headers,
      deadline,
      ownKey,
      ownCost
    );
    try {
      exchange.hold(Blocking.admit(exchange));
    } catch (GuardException error) {
      StatusRuntimeException status = GrpcExchange.statusOf(error, deadline);
      call.close(status.getStatus(), status.getTrailers());
      return new ServerCall.Listener<>() {};
    } finally {
      exchange.close();
    }
    exchange.droppedHeaders().forEach(name -> headers.discardAll(GrpcExchange.key(name)));
    return new Served<>(call, exchange).serve(headers, next);
  }

  /** The handler's end of a call. Its lock keeps the timer's answer apart from the handler's. */
  private final class Served<Q, R> extends SimpleForwardingServerCall<Q, R> {

    private final GrpcExchange<Void> exchange;
    private final CallContext inherited;
    private final Context.CancellableContext context = Context.current().withCancellation();
    private boolean isClosed;
    private Future<?> timer;

    Served(ServerCall<Q, R> call, GrpcExchange<Void> exchange) {
      super(call);
      this.exchange = exchange;
      inherited = exchange.handlerContext(exchange.winner);
    }

    ServerCall.Listener<Q> serve(Metadata headers, ServerCallHandler<Q, R> next) {
      check();
      ServerCall.Listener<Q> handler = Objects.requireNonNullElse(
        inScope(() -> next.startCall(this, headers)),
        new ServerCall.Listener<>() {}
      );
      return new ServerCall.Listener<>() {
        @Override
        public void onMessage(Q message) {
          tell(() -> handler.onMessage(message));
        }

        @Override
        public void onHalfClose() {
          tell(handler::onHalfClose);
        }

        @Override
        public void onReady() {
          tell(handler::onReady);
        }

        @Override
        public void onCancel() {
          leave();
          tell(handler::onCancel);
        }

        @Override
        public void onComplete() {
          leave();
          tell(handler::onComplete);
        }
      };
    }

    private void tell(Runnable news) {
      inScope(() -> {
        news.run();
        return null;
      });
    }

    private <T> T inScope(Work<T, RuntimeException> work) {
      Context outer = context.attach();
      try {
        return inherited.call(work);
      } catch (GuardException error) {
        // A handler whose own call was refused passes that on.
        answer(error);
        return null;
      } catch (RuntimeException error) {
        exchange.end(Status.UNKNOWN, new Metadata());
        leave();
        throw error;
      } finally {
        context.detach(outer);
      }
    }

    private synchronized void check() {
      long left = Native.check(exchange.call, exchange.winner);
      if (left == Native.EXPIRED) {
        GuardException late = exchange.failBody(Outcome.Failure.TIMED_OUT, null);
        if (late != null) {
          answer(late);
          layer.workers.pool.execute(() -> context.cancel(late));
        }
      } else if (left != Native.NO_LIMIT && !isClosed) {
        timer = layer.workers.schedule(this::check, left);
      }
    }

    private void answer(GuardException error) {
      StatusRuntimeException status = GrpcExchange.statusOf(error, context.getDeadline());
      close(status.getStatus(), status.getTrailers());
    }

    private void leave() {
      synchronized (this) {
        if (timer != null) {
          timer.cancel(false);
        }
      }
      exchange.free();
      context.cancel(null);
    }

    @Override
    public synchronized void sendHeaders(Metadata headers) {
      if (!isClosed) {
        super.sendHeaders(headers);
      }
    }

    @Override
    public synchronized void sendMessage(R message) {
      if (!isClosed) {
        exchange.handleData();
        super.sendMessage(message);
      }
    }

    @Override
    public synchronized void close(Status status, Metadata trailers) {
      if (!isClosed) {
        isClosed = true;
        exchange.end(status, trailers);
        super.close(status, trailers);
      }
    }
  }
}
