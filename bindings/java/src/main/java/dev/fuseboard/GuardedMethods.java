package dev.fuseboard;

import java.lang.reflect.AnnotatedElement;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Stream;

/** Runs the methods that are {@link Guarded}, for a proxy of any kind. */
final class GuardedMethods {

  private final Agent agent;
  private final Map<Map.Entry<Class<?>, Method>, Optional<Plan>> plans = new ConcurrentHashMap<>();

  GuardedMethods(Agent agent) {
    this.agent = Objects.requireNonNull(agent, "agent");
  }

  interface Invocation {
    Object proceed() throws Throwable;
  }

  /** {@code fallbacks} has the most specific first. */
  private record Plan(
    CallOptions options,
    boolean repeatable,
    boolean isAsync,
    List<Method> fallbacks
  ) {}

  Object invoke(Object target, Method method, Object[] arguments, Invocation invocation)
    throws Throwable {
    Plan plan = plan(target.getClass(), method).orElse(null);
    if (plan == null) {
      return invocation.proceed();
    }
    if (plan.isAsync) {
      CompletableFuture<Object> call = plan.options.runAsync(plan.repeatable, () ->
        stage(invocation)
      );
      return WithFallback.recover(call, error ->
        stage(() -> fallBack(plan, target, arguments, error))
      );
    }
    try {
      return plan.options.run(plan.repeatable, () -> {
        try {
          return invocation.proceed();
        } catch (Throwable error) {
          throw Blocking.<Exception>rethrow(error);
        }
      });
    } catch (Exception error) {
      if (Blocking.isInterrupt(error)) {
        throw error;
      }
      return fallBack(plan, target, arguments, error);
    }
  }

  @SuppressWarnings("unchecked") // The method's own signature says what the stage holds.
  private static CompletionStage<Object> stage(Invocation invocation) {
    try {
      return (CompletionStage<Object>) invocation.proceed();
    } catch (Throwable error) {
      return CompletableFuture.failedFuture(error);
    }
  }

  private static Object fallBack(Plan plan, Object target, Object[] arguments, Exception error)
    throws Throwable {
    for (Method fallback : plan.fallbacks) {
      if (fallback.getParameterCount() == arguments.length) {
        return call(fallback, target, arguments);
      }
      if (fallback.getParameterTypes()[arguments.length].isInstance(error)) {
        Object[] all = Arrays.copyOf(arguments, arguments.length + 1);
        all[arguments.length] = error;
        return call(fallback, target, all);
      }
    }
    throw error;
  }

  static Object call(Method method, Object target, Object[] arguments) throws Throwable {
    try {
      method.trySetAccessible();
      return method.invoke(target, arguments);
    } catch (InvocationTargetException error) {
      throw error.getCause();
    }
  }

  /** Throws {@link IllegalArgumentException} if the annotation cannot work. */
  Optional<Plan> plan(Class<?> type, Method method) {
    return plans.computeIfAbsent(Map.entry(type, method), key -> {
      var hierarchy = new Hierarchy(type);
      return annotation(hierarchy, method).map(guarded -> {
        CallOptions options = agent.guard(guarded.value()).options();
        options = guarded.isolated() ? options.isolated() : options;
        options = guarded.priority().length > 0 ? options.priority(guarded.priority()[0]) : options;
        Class<?> result = method.getReturnType();
        boolean isAsync = result == CompletableFuture.class || result == CompletionStage.class;
        return new Plan(
          options,
          guarded.repeatable(),
          isAsync,
          fallbacks(hierarchy, method, guarded.fallback())
        );
      });
    });
  }

  /**
   * That of the nearest declaration of the method, or else that of the class, or else that of the nearest type that
   * declares the method. A proxy of a class gives the class's method, and a proxy of an interface the interface's.
   */
  private static Optional<Guarded> annotation(Hierarchy type, Method method) {
    if (isObjects(method)) {
      return Optional.empty();
    }
    List<Method> declarations = type
      .methods(method.getName())
      .filter(
        it ->
          type.startsWithParametersOf(it, method) &&
          it.getParameterCount() == method.getParameterCount()
      )
      .toList();
    return Stream.<Stream<? extends AnnotatedElement>>of(
      declarations.stream(),
      Stream.of(method, type.type, method.getDeclaringClass()),
      declarations.stream().map(Method::getDeclaringClass)
    )
      .flatMap(places -> places)
      .map(it -> it.getAnnotation(Guarded.class))
      .filter(Objects::nonNull)
      .findFirst();
  }

  /** Whether it is one of {@link Object}'s methods, or overrides one. */
  private static boolean isObjects(Method method) {
    return Arrays.stream(Object.class.getDeclaredMethods()).anyMatch(
      it ->
        it.getName().equals(method.getName()) &&
        Arrays.equals(it.getParameterTypes(), method.getParameterTypes())
    );
  }

  private static List<Method> fallbacks(Hierarchy type, Method method, String name) {
    int count = method.getParameterCount();
    List<Method> found = type
      .methods(name)
      .filter(it -> {
        boolean takesError =
          it.getParameterCount() == count + 1 &&
          Throwable.class.isAssignableFrom(it.getParameterTypes()[count]);
        return (
          (takesError || it.getParameterCount() == count) &&
          method.getReturnType().isAssignableFrom(it.getReturnType()) &&
          type.startsWithParametersOf(it, method)
        );
      })
      .sorted(
        Comparator.comparingLong(it ->
          it.getParameterCount() == count ? 0 : -supertypes(it.getParameterTypes()[count]).count()
        )
      )
      .toList();
    if (found.isEmpty() && !name.isEmpty()) {
      throw new IllegalArgumentException(
        "%s has no fallback `%s` with the result and the parameters of %s".formatted(
          type.type.getName(),
          name,
          method
        )
      );
    }
    return found;
  }

  private static Stream<Class<?>> supertypes(Class<?> type) {
    return Stream.iterate(type, Objects::nonNull, Class::getSuperclass);
  }
}
