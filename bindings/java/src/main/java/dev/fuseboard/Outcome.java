package dev.fuseboard;

import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Objects;

/** What a result counts as. A {@link Classifier} gives one for each attempt. It is immutable. */
public final class Outcome {

  private static final Outcome SUCCESS = of("success", "");

  /** Parts a class from its aliases, as in the native library. */
  private static final char ALIAS = 0x1f;

  private final String kind;
  private final String detail;
  private final Duration retryAfter;
  private final boolean noRetry;
  private final Integer cost;

  private Outcome(String kind, String detail, Duration retryAfter, boolean noRetry, Integer cost) {
    this.kind = kind;
    this.detail = detail;
    this.retryAfter = retryAfter;
    this.noRetry = noRetry;
    this.cost = cost;
  }

  private static Outcome of(String kind, String detail) {
    return new Outcome(kind, detail, null, false, null);
  }

  /** {@return the outcome of a resource that works, also for an error that is the caller's own mistake} */
  public static Outcome success() {
    return SUCCESS;
  }

  /**
   * {@return an error, which the policy may record and retry}
   *
   * @param errorClass its class, such as {@code connect} or {@code http.503}
   */
  public static Outcome failure(String errorClass) {
    return of("failure", Objects.requireNonNull(errorClass));
  }

  /**
   * {@return an error whose class is the name of the exception's type} A policy may also name a supertype,
   * and each without its package.
   *
   * @param error the exception
   */
  public static Outcome failure(Throwable error) {
    var names = new StringBuilder();
    for (Class<?> type = error.getClass(); type != Object.class; type = type.getSuperclass()) {
      names.append(type.getName()).append(ALIAS).append(type.getSimpleName()).append(ALIAS);
    }
    return failure(names.toString());
  }

  /** {@return the outcome of a result that says nothing about the resource} */
  public static Outcome ignored() {
    return of("ignored", "");
  }

  /** What the layers make of an HTTP status or a gRPC code. */
  static Outcome ofStatus(int status) {
    return of("status", Integer.toString(status));
  }

  static Outcome of(Failure failure) {
    return of("client", failure.text());
  }

  /**
   * {@return the same, from a resource that asked not to be called again for a time}
   *
   * @param delay that time
   */
  public Outcome retryAfter(Duration delay) {
    Objects.requireNonNull(delay, "delay");
    return new Outcome(kind, detail, delay, noRetry, cost);
  }

  /** {@return the same, for an attempt that must not be retried} */
  public Outcome noRetry() {
    return new Outcome(kind, detail, retryAfter, true, cost);
  }

  /**
   * {@return the same, with the attempt's real cost} The difference is given back or owed.
   *
   * @param tokens that cost
   */
  public Outcome cost(int tokens) {
    return new Outcome(kind, detail, retryAfter, noRetry, CallOptions.checkCost(tokens));
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof Outcome outcome && fields().equals(outcome.fields());
  }

  @Override
  public int hashCode() {
    return fields().hashCode();
  }

  @Override
  public String toString() {
    return (
      "Outcome[" +
      kind +
      (detail.isEmpty() ? "" : " " + detail.split(String.valueOf(ALIAS), 2)[0]) +
      (retryAfter == null ? "" : ", retryAfter=" + retryAfter) +
      (noRetry ? ", noRetry" : "") +
      (cost == null ? "" : ", cost=" + cost) +
      "]"
    );
  }

  List<Object> fields() {
    return Arrays.asList(kind, detail, retryAfter, noRetry, cost);
  }

  /** How a client failed to get an answer, as {@code foreign.rs} explains. */
  enum Failure {
    UNSENT,
    CONNECT,
    TRANSPORT,
    TIMED_OUT,
    LOCAL;

    String text() {
      return name().toLowerCase(Locale.ROOT);
    }
  }
}
