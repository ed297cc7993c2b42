package dev.fuseboard;

import java.lang.ref.Reference;
import java.time.Duration;

/** A clock for tests. It moves when it is told to, and leaps over the waits for a retry or a token. */
public final class ManualClock {

  final long handle;

  /** A clock at zero. */
  public ManualClock() {
    Native.load();
    handle = Cleanup.own(this, Native.invoke(0, "clock"));
  }

  /**
   * Moves it on.
   *
   * @param time by how much
   * @return the time since it was made
   * @throws IllegalArgumentException if the time is negative
   */
  public Duration advance(Duration time) {
    if (time.isNegative()) {
      throw new IllegalArgumentException("a clock cannot go back, but the time is " + time);
    }
    try {
      return Duration.ofNanos(Native.invoke(handle, "advance", time).number());
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  /** {@return the time since it was made} */
  public Duration elapsed() {
    return advance(Duration.ZERO);
  }
}
