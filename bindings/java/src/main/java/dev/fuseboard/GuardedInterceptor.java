package dev.fuseboard;

import java.lang.reflect.Method;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;
import org.aopalliance.intercept.MethodInterceptor;
import org.aopalliance.intercept.MethodInvocation;

/** Puts {@link Guarded} into effect as an AOP Alliance interceptor, which Spring and Guice take. */
public final class GuardedInterceptor implements MethodInterceptor {

  private final GuardedMethods methods;
  private final Map<Class<?>, Optional<Method>> copiers = new ConcurrentHashMap<>();

  /**
   * An interceptor, which lets methods without the annotation pass.
   *
   * @param agent gives the guards
   */
  public GuardedInterceptor(Agent agent) {
    methods = new GuardedMethods(agent);
  }

  @Override
  public Object invoke(MethodInvocation invocation) throws Throwable {
    return methods.invoke(
      invocation.getThis(),
      invocation.getMethod(),
      invocation.getArguments(),
      () -> copy(invocation).proceed()
    );
  }

  /**
   * Spring's invocation remembers how far along its chain it is, so a retry would skip the interceptors after this
   * one, such as that of a transaction. Each attempt gets a copy.
   */
  private MethodInvocation copy(MethodInvocation invocation) throws Throwable {
    Method copier = copiers
      .computeIfAbsent(invocation.getClass(), GuardedInterceptor::copier)
      .orElse(null);
    return copier == null
      ? invocation
      : (MethodInvocation) GuardedMethods.call(copier, invocation, new Object[0]);
  }

  private static Optional<Method> copier(Class<?> type) {
    try {
      return Optional.of(type.getMethod("invocableClone"));
    } catch (NoSuchMethodException notSpring) {
      return Optional.empty();
    }
  }
}
