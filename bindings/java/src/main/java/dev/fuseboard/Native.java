package dev.fuseboard;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.function.BiConsumer;

/**
 * The native methods. None of them blocks or calls Java. Rust's values are known by handles, which
 * find nothing once they are freed.
 */
final class Native {

  /** In place of a time in nanoseconds. */
  static final long NO_LIMIT = Long.MAX_VALUE >> 2;

  static final long EXPIRED = -1;

  private static boolean isLoaded;

  private Native() {}

  /** A class initialiser would fail once with the reason, and ever after without it. */
  static synchronized void load() {
    if (!isLoaded) {
      NativeLibrary.load();
      isLoaded = true;
    }
  }

  static native boolean begin(long call, boolean repeatable);

  static native boolean succeed(long call);

  static native long poll(long call);

  static native long ticket(long call);

  static native long left(long call, int attempt);

  static native long check(long call, int attempt);

  static native void success(long call, int attempt);

  static native void close(long call);

  static native void free(long call);

  static native boolean notices();

  private static native byte[] invoke(long handle, byte[] request);

  /**
   * Runs an operation of {@code objects.rs} or {@code calls.rs}. A list among the values stands for its
   * elements.
   */
  static Reply invoke(long handle, String operation, Object... values) {
    ByteBuffer request = write(ByteBuffer.allocate(128), operation);
    for (Object value : values) {
      request = write(request, value);
    }
    byte[] bytes = Arrays.copyOf(request.array(), request.position());
    Reply reply = new Reply(ByteBuffer.wrap(invoke(handle, bytes)));
    String error = reply.text();
    if (error != null) {
      throw new IllegalArgumentException(error);
    }
    return reply;
  }

  /** Appends a value, and gives the buffer, or a larger one in its place. */
  private static ByteBuffer write(ByteBuffer request, Object value) {
    if (value instanceof List<?> list) {
      for (Object element : list) {
        request = write(request, element);
      }
      return request;
    }
    Object plain = value instanceof Duration time ? nanos(time) : value;
    byte[] bytes =
      plain == null
        ? null
        : plain instanceof byte[] raw
          ? raw
          : plain.toString().getBytes(StandardCharsets.UTF_8);
    int size = Integer.BYTES + (bytes == null ? 0 : bytes.length);
    if (request.remaining() < size) {
      request = ByteBuffer.allocate(2 * request.capacity() + size).put(request.flip());
    }
    return bytes == null ? request.putInt(-1) : request.putInt(bytes.length).put(bytes);
  }

  /** A negative time is none at all, and one too long to count is just short of no limit. */
  static long nanos(Duration time) {
    return Math.max(0, Math.min(TimeUnit.NANOSECONDS.convert(time), NO_LIMIT - 1));
  }

  /** The fields of a reply, in order. Past its end they are null. */
  record Reply(ByteBuffer fields) {
    boolean hasMore() {
      return fields.hasRemaining();
    }

    String text() {
      int length = hasMore() ? fields.getInt() : -1;
      if (length < 0) {
        return null;
      }
      byte[] bytes = new byte[length];
      fields.get(bytes);
      return new String(bytes, StandardCharsets.UTF_8);
    }

    long number() {
      return Long.parseUnsignedLong(text());
    }

    boolean flag() {
      return Boolean.parseBoolean(text());
    }

    List<String> rest() {
      var rest = new ArrayList<String>();
      while (hasMore()) {
        rest.add(text());
      }
      return rest;
    }

    void forEachPair(BiConsumer<String, String> action) {
      while (hasMore()) {
        action.accept(text(), text());
      }
    }
  }
}
