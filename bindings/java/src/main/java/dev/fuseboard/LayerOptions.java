package dev.fuseboard;

import java.util.Arrays;
import java.util.List;
import java.util.Objects;

/** The options of an HTTP or gRPC integration. It is immutable. */
public final class LayerOptions {

  private static final LayerOptions DEFAULTS = new LayerOptions(false, false, null);

  private final boolean perMethod;
  private final boolean trustsCallers;
  private final String costHeader;

  private LayerOptions(boolean perMethod, boolean trustsCallers, String costHeader) {
    this.perMethod = perMethod;
    this.trustsCallers = trustsCallers;
    this.costHeader = costHeader;
  }

  /** {@return the options with nothing set} */
  public static LayerOptions defaults() {
    return DEFAULTS;
  }

  /** {@return the same, with each HTTP or gRPC method as a resource below the guard's} */
  public LayerOptions perMethod() {
    return new LayerOptions(true, trustsCallers, costHeader);
  }

  /** {@return the same, for a server whose callers may raise their priority, and give their key and cost} */
  public LayerOptions trustCallers() {
    return new LayerOptions(perMethod, true, costHeader);
  }

  /**
   * {@return the same, with a source of each call's real cost}
   *
   * @param name the response's header or gRPC trailer that has it
   */
  public LayerOptions costHeader(String name) {
    Objects.requireNonNull(name, "name");
    return new LayerOptions(perMethod, trustsCallers, name);
  }

  List<Object> fields() {
    return Arrays.asList(perMethod, trustsCallers, costHeader);
  }
}
