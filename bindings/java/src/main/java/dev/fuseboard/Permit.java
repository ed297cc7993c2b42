package dev.fuseboard;

import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.Optional;

/**
 * One admitted attempt, for code of any shape. Say how it ended, and close it. One that is only closed counts as
 * a timeout if the dependency had its usual time to answer, and otherwise as nothing.
 */
public final class Permit implements AutoCloseable {

  private final Job<Void> job;
  private final int attempt;

  Permit(Job<Void> job) {
    this.job = job;
    try {
      attempt = Blocking.admit(job);
    } catch (RuntimeException error) {
      job.close();
      throw error;
    }
  }

  /** {@return the time until its timeout} Give this to your client, since nothing cuts a permit short. */
  public Optional<Duration> timeLeft() {
    long nanos = Native.left(job.call, attempt);
    return Optional.ofNullable(nanos == Native.NO_LIMIT ? null : Duration.ofNanos(nanos));
  }

  /**
   * Ends it, unless that has been done.
   *
   * @param outcome what it counts as
   */
  public void end(Outcome outcome) {
    Objects.requireNonNull(outcome, "outcome");
    job.report("call.report", attempt, outcome, List.of(), null);
    close();
  }

  @Override
  public void close() {
    job.close();
  }
}
